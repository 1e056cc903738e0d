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

# Ten minutes of audio: enough clips to batch well, and soon enough to see progress.
_SAMPLES_AT_ONCE = 600 * 16_000


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    options = _parser(command, summary).parse_args(arguments)
    require_positive(max_seconds=options.max_seconds, max_hours=options.max_hours)

    with loading_libraries():
        from lightning_llm.audio.recordings import Skipped, read_recordings
        from lightning_llm.modeling.speech.recogniser import Recogniser
        from lightning_llm.modeling.speech.transcription import transcribe

    device = usable_device(options.device)
    model = Recogniser.load(options.model.expanduser(), options.encoder and _build(options.encoder)).to(device)
    skipped: list[Skipped] = []

    def readable() -> Iterator["Recording"]:
        for found in read_recordings(options.audio, options.max_hours * 3600, options.encoding):
            if isinstance(found, Skipped):
                skipped.append(found)
                say(f"Skipped {found}")
            else:
                yield found

    for group in _groups(readable()):
        heard = transcribe(model, [recording.samples for recording in group], options.max_seconds)
        for recording, segments in zip(group, heard, strict=True):
            print(_line(recording, segments, options.json), flush=True)
    if skipped:
        raise UserError(f"{len(skipped):,} recording(s) could not be transcribed. The first is {skipped[0]}")


def _parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("model", metavar="DIR", type=Path, help="An export or a finished run.")
    parser.add_argument("audio", metavar="AUDIO", nargs="+", help="Audio files, folders of them, manifests or shards.")
    parser.add_argument("--json", action="store_true", help="Print JSON lines, with the time of each segment.")
    parser.add_argument(
        "--max_seconds",
        type=float,
        help="A longer recording is cut at its pauses. Default: 20, or the longest clip of training if that is less.",
    )
    parser.add_argument("--max_hours", type=float, default=3, help="A longer recording is refused. Default: 3.")
    parser.add_argument("--encoding", help="The encoding of manifests that are not in UTF-8, such as gb18030.")
    parser.add_argument("--encoder", help="For a model with your own encoder: a class or function that builds it.")
    parser.add_argument("--device", help="Such as cpu or cuda:1. Without it, a GPU if there is one.")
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


def _line(recording: "Recording", segments: Sequence[Any], as_json: bool) -> str:
    from lightning_llm.modeling.speech.transcription import text_of

    name = recording.name.encode(errors="backslashreplace").decode()
    if not as_json:
        return printable(f"{name}\t{text_of(segments)}")
    timed = [
        {"start": round(recording.offset + start, 3), "end": round(recording.offset + end, 3), "text": text}
        for start, end, text in segments
    ]
    return printable_json({"audio_path": name, "transcription": text_of(segments), "segments": timed})
