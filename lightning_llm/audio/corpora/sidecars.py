"""Transcripts beside their audio: `.txt`, `.srt` and `.vtt` files of the same name, and LibriSpeech's lists."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning_llm.audio.corpora.clip_lists import as_manifest
from lightning_llm.audio.corpora.shelf import Shelf, name_of, parent_of
from lightning_llm.audio.manifests import ANY_SUFFIX, SUFFIXES
from lightning_llm.audio.subtitles import cues_in
from lightning_llm.console import say
from lightning_llm.data.formats import Malformed, Reader, ReadOptions, Record, open_reader
from lightning_llm.data.formats.lines import TextFile
from lightning_llm.data.formats.records import Shards
from lightning_llm.data.formats.stored import StoredFile
from lightning_llm.data.sources.files import DataFile, LocalFile
from lightning_llm.errors import UserError

SUBTITLES = (".srt", ".vtt")
# Of several for one recording, the first of these is taken.
_KINDS = (*SUBTITLES, ".txt")


def is_sidecar(file: DataFile) -> bool:
    return _split(name_of(file))[1] in _KINDS


def of_librispeech(shelf: Shelf, files: Sequence[DataFile]) -> list[DataFile]:
    return [as_manifest(shelf, file, _by_line, "lines") for file in files if name_of(file).endswith(".trans.txt")]


def find(shelf: Shelf, files: Sequence[DataFile]) -> list[DataFile]:
    """In a folder where any transcript has its audio, those that lack theirs are kept too, and get counted."""
    folders: dict[str, list[DataFile]] = defaultdict(list)
    for file in filter(is_sidecar, files):
        if shelf.source.sample_by == "document" or _split(name_of(file))[1] in SUBTITLES:
            folders[parent_of(file)].append(file)
    found, untranscribed = [], []
    for folder, own in folders.items():
        audio = _audio_in(folder) if isinstance(own[0], LocalFile) else None
        chosen = _by_recording(own, audio)
        if audio is None or audio.keys() & chosen.keys() or not name_of(own[0]).lower().endswith(".txt"):
            for stem, file in chosen.items():
                name = stem + ANY_SUFFIX if audio is None else audio.get(stem, f"{stem}.wav")
                found.append(as_manifest(shelf, file, partial(_SidecarReader, name), name))
            untranscribed += [Path(folder, audio[stem]) for stem in audio.keys() - chosen.keys()] if audio else []
    if untranscribed and len(files) > 1:
        say(f"{len(untranscribed):,} audio file(s) have no transcript beside them, such as {min(untranscribed)}.")
    return found


def _split(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122  (A Path for each of a million files would take seconds.)
    return stem, suffix.lower()


def _audio_in(folder: str) -> dict[str, str]:
    """By their names without a suffix. Of several, the earliest in `SUFFIXES` wins."""
    audio = [(*_split(name), name) for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    ranked = sorted((-SUFFIXES.index(suffix), stem, name) for stem, suffix, name in audio if suffix in SUFFIXES)
    return {stem: name for _, stem, name in ranked}


def _by_recording(files: Sequence[DataFile], audio: dict[str, str] | None) -> dict[str, DataFile]:
    """`talk.en.srt` and `talk.wav.txt` belong to `talk.wav` too."""
    candidates: dict[str, list[tuple[int, DataFile]]] = defaultdict(list)
    for file in files:
        stem, suffix = _split(name_of(file))
        if audio is not None and stem not in audio and _split(stem)[0] in audio:
            stem = _split(stem)[0]
        candidates[stem].append((_KINDS.index(suffix), file))
    chosen = {}
    for stem, own in candidates.items():
        chosen[stem], *others = [file for rank, file in own if rank == min(rank for rank, _ in own)]
        if others:
            raise UserError(
                f"{chosen[stem].name} and {name_of(others[0])} are both transcripts of one recording. "
                f"Name one kind with a glob, such as **/*{name_of(others[0]).removeprefix(stem)}."
            )
    return chosen


def _by_line(path: Path, name: str, options: ReadOptions) -> Reader:
    return open_reader(path, name, replace(options, sample_by="line"))


class _SidecarReader:
    seekable = True

    def __init__(self, audio: str, path: Path, name: str, options: ReadOptions) -> None:
        self._audio, self._stored = audio, StoredFile(path, name, options)

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        clips = list(self._clips())
        shards = Shards(count, only, clips.__len__)
        for index in range(shards.start, min(shards.stop, len(clips))):
            yield Record(shards.of(index), *clips[index])

    def _clips(self) -> Iterator[tuple[int, object]]:
        file = TextFile(self._stored)
        try:
            text = b"".join(file.chunks()).decode()
        except UnicodeDecodeError as error:
            raise file.wrong_encoding() from error
        if _split(self._stored.name.partition("?")[0])[1] not in SUBTITLES:
            yield 1, {"audio": self._audio, "text": text}
            return
        for line, cue in cues_in(text):
            yield line, cue if isinstance(cue, Malformed) else {"audio": self._audio} | cue._asdict()
