"""Kaldi's data folders: `text`, with `wav.scp` and perhaps `segments` and `utt2lang` beside it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning_llm.audio.corpora.clip_lists import Clips, as_list
from lightning_llm.audio.corpora.shelf import Shelf, name_of, parent_of
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.formats import Malformed, ReadOptions, place
from lightning_llm.data.formats.plain_text import TextReader
from lightning_llm.data.formats.stored import StoredFile
from lightning_llm.data.sources.files import DataFile, LocalFile
from lightning_llm.data.sources.source import Source, limits_of
from lightning_llm.errors import UserError

_COMPANIONS = ("wav.scp", "segments", "utt2lang")
NAMES = ("text", *_COMPANIONS)


def find(shelf: Shelf, files: Sequence[DataFile]) -> list[DataFile]:
    """A data folder within another, such as `split8/1`, repeats part of that and is passed over."""
    texts = {parent_of(file): file for file in files if name_of(file) == "text" and shelf.beside(file, "wav.scp")}
    found = []
    for folder, text in texts.items():
        if not any(folder.startswith(f"{other}/") for other in texts):
            others = {name: file for name in _COMPANIONS if (file := shelf.beside(text, name))}
            found.append(
                as_list(shelf, text, partial(_clips, shelf.source, shelf.local(text), others), [*others.values()])
            )
    return found


def refuse_parts(files: Sequence[DataFile]) -> None:
    for file in (file for file in files if name_of(file) in NAMES):
        raise UserError(f"{file.name} is part of a Kaldi data folder. Name a folder that holds both text and wav.scp.")


def _clips(source: Source, text: LocalFile, others: dict[str, LocalFile]) -> Clips:
    tables = {name: _table(source, file) for name, file in others.items()}
    for position, utterance, words in _lines(source, text):
        yield position, utterance if isinstance(utterance, Malformed) else _clip(utterance, words, tables)


def _clip(utterance: str, words: str, tables: dict[str, dict[str, str]]) -> dict[str, Any] | Dropped | Malformed:
    recording, stretch = utterance, {}
    if "segments" in tables:
        if utterance not in tables["segments"]:
            return Dropped("missing audio", f"{utterance} is not in segments")
        if len(fields := tables["segments"][utterance].split()) not in (3, 4):
            return Malformed(
                "bad segment", f"in segments, {utterance} must be followed by a recording, a start and an end"
            )
        recording, start, end, *channel = fields
        # An end of -1 stands for that of the recording.
        stretch = {"start": start, "end": None if end.startswith("-1") else end, "audio_channel": "".join(channel)}
    if not (audio := tables["wav.scp"].get(recording)):
        return Dropped("missing audio", f"{recording} is not in wav.scp")
    language = {"language": tables["utt2lang"].get(utterance)} if "utt2lang" in tables else {}
    return {"id": utterance, "audio": audio, "text": words} | {k: v for k, v in stretch.items() if v} | language


def _table(source: Source, file: LocalFile) -> dict[str, str]:
    table: dict[str, str] = {}
    for position, key, value in _lines(source, file):
        where = place(file.name, position)
        if isinstance(key, Malformed):
            raise UserError(f"{where}: {key.reason}. Save it as UTF-8, or set the source's encoding.")
        if table.setdefault(key, value) != value:
            raise UserError(f"{where}: {key} is listed twice, with different values. Keep one.")
        if value.endswith("|"):
            raise UserError(
                f'{where}: the audio of {key} is a command, "{value:.200}", and commands are never run. '
                "Give the path of the audio file in its place: FLAC, MP3 and other sample rates are read as they are."
            )
    return table


def _lines(source: Source, file: LocalFile) -> Iterator[tuple[int, Any, str]]:
    """Each line's number, its first word and the rest."""
    options = ReadOptions(source.encoding, "line", **limits_of(source))  # type: ignore[arg-type]
    for _, position, line in TextReader(StoredFile(Path(file.path), file.name, options)).records():
        key, *rest = [line] if isinstance(line, Malformed) else line.split(maxsplit=1)
        yield position, key, "".join(map(str, rest)).strip()
