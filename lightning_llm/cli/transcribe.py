"""`lightning-llm transcribe`."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from lightning_llm.cli.terminal import loading_libraries, usable_device
from lightning_llm.console import printable, printable_json, say
from lightning_llm.errors import UserError, require_positive

if TYPE_CHECKING:
    from lightning_llm.audio.recordings import Recording
    from lightning_llm.modeling.speech.transcription import Segment

# Ten minutes of audio: enough clips to batch well, and soon enough to see progress.
_SAMPLES_AT_ONCE = 600 * 16_000


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    options = _parser(command, summary).parse_args(arguments)
    require_positive(max_seconds=options.max_seconds, max_hours=options.max_hours, beam_size=options.beam_size)
    is_subtitles = options.format in ("srt", "vtt")
    if options.output and not is_subtitles:
        raise UserError("--output is a folder for subtitles. Add --format srt or vtt, or send the output to a file.")
    form = "json" if options.words and options.format == "text" else options.format

    with loading_libraries():
        from lightning_llm.audio.recordings import Skipped, read_recordings
        from lightning_llm.cli.subtitles import write_subtitles
        from lightning_llm.modeling.speech.listener import Decoding
        from lightning_llm.modeling.speech.transcription import load_listener, transcribe

    encoder = options.encoder and _build(options.encoder)
    listener = load_listener(options.model, encoder, options.language, usable_device(options.device))
    decoding = Decoding(options.beam_size, options.words or is_subtitles)
    skipped: list[Skipped] = []

    def readable() -> Iterator["Recording"]:
        for found in read_recordings(options.audio, options.max_hours * 3600, options.encoding):
            if isinstance(found, Skipped):
                skipped.append(found)
                say(f"Skipped {found}")
            else:
                yield found

    def transcribed() -> Iterator[tuple["Recording", list["Segment"]]]:
        for group in _groups(readable()):
            samples, languages = [each.samples for each in group], [each.language for each in group]
            yield from zip(group, transcribe(listener, samples, decoding, options.max_seconds, languages), strict=True)

    if is_subtitles:
        write_subtitles(transcribed(), options.format, options.output)
    else:
        for recording, segments in transcribed():
            print(_line(recording, segments, form == "json", options.words), flush=True)
    if skipped:
        raise UserError(f"{len(skipped):,} recording(s) could not be transcribed. The first is {skipped[0]}")


def _parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", help="An export, a finished run or a Hub name.")
    add("audio", metavar="AUDIO", nargs="+", help="Audio files, folders of them, manifests or shards.")
    add("--format", choices=("text", "json", "srt", "vtt"), default="text", help="Default: a path, a tab and the text.")
    add("--json", action="store_const", const="json", dest="format", help="JSON lines, with the time of each segment.")
    add("--words", action="store_true", help="JSON lines, with the time of each word too.")
    add("--output", type=Path, metavar="DIR", help="A folder for subtitles, with a file for each recording.")
    add("--language", help="Whisper's. Default: a record's, else that of its training, else it is detected.")
    add("--beam_size", type=int, help="1 is greedy. Default: 5 for Whisper, and 1 for CTC.")
    add("--max_seconds", type=float, help="A longer recording is cut at its pauses. Default: 30 for Whisper, else 20.")
    add("--max_hours", type=float, default=3, help="A longer recording is refused. Default: 3.")
    add("--encoding", help="The encoding of manifests that are not in UTF-8, such as gb18030.")
    add("--encoder", help="For a model with your own encoder: a class or function that builds it.")
    add("--device", help="Such as cpu or cuda:1. Without it, a GPU if there is one.")
    return parser


def _build(name: str) -> Any:
    try:
        return resolve_name(name)()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"encoder {name} cannot be imported and called with no arguments: {error}") from error


def _groups(recordings: Iterable["Recording"]) -> Iterator[list["Recording"]]:
    group, size = [], 0
    for recording in recordings:
        group.append(recording)
        if (size := size + len(recording.samples)) >= _SAMPLES_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def _line(recording: "Recording", segments: Sequence["Segment"], as_json: bool, with_words: bool) -> str:
    from lightning_llm.modeling.speech.transcription import text_of

    def timed(part: Any) -> dict[str, Any]:
        times = {name: round(recording.offset + getattr(part, name), 3) for name in ("start", "end")}
        return times | {"text": part.text.strip()}

    name = recording.name.encode(errors="backslashreplace").decode()
    if not as_json:
        return printable(f"{name}\t{text_of(segments)}")
    parts = [timed(each) | ({"words": list(map(timed, each.words))} if with_words else {}) for each in segments]
    return printable_json({"audio_path": name, "transcription": text_of(segments), "segments": parts})
