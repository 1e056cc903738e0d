"""Where `lightning-llm transcribe` puts its subtitles."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePath

from lightning_llm.audio.recordings import Recording
from lightning_llm.audio.subtitles import SubtitleFormat, Timed, cues_of, subtitles
from lightning_llm.console import printable
from lightning_llm.data.atomic import atomic
from lightning_llm.errors import UserError
from lightning_llm.modeling.speech.transcription import Segment


def write_subtitles(
    transcribed: Iterable[tuple[Recording, Sequence[Segment]]], form: SubtitleFormat, folder: Path | None
) -> None:
    """Without a folder they are printed. The stretches that a manifest names in one recording share its file."""
    words: dict[str, list[Timed]] = defaultdict(list)
    paths: dict[str, Path] = {}
    for (name, offset, *_), segments in transcribed:
        own = (word for segment in segments for word in segment.words)
        words[name] += [Timed(offset + start, offset + end, printable(text)) for start, end, text in own]
        if folder is None and len(words) > 1:
            raise UserError("Subtitles of several recordings need a file each. Add --output with a folder.")
        if folder is not None:
            paths[name] = paths.get(name) or _free_path(folder.expanduser(), name, form)
            _write(paths[name], _text(words[name], form))
    for name, timed in words.items():
        print(_text(timed, form) if folder is None else printable(f"Wrote {paths[name]}"))


def _text(words: list[Timed], form: SubtitleFormat) -> str:
    return subtitles(cues_of(sorted(words, key=lambda word: word.start)), form)


def _free_path(folder: Path, recording: str, form: str) -> Path:
    """Subtitles that are there already may have been written or corrected by hand, so they are never replaced."""
    stem = PurePath(recording.partition("?")[0] if "://" in recording else recording).stem or "recording"
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.{form}" for number in count(1))
    return next(path for path in paths if not path.exists())


def _write(path: Path, text: str) -> None:
    try:
        with atomic(path) as partial:
            partial.write_text(text, "utf-8")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from error
