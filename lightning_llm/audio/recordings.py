"""The recordings that a user names for transcription, in order: audio files, folders of them, manifests and shards."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_llm.audio import manifests
from lightning_llm.audio.manifests import Entry, Located
from lightning_llm.audio.reading import AudioReader, Clip, Samples, UnusableAudio
from lightning_llm.data.formats import Malformed, ReadOptions, is_data_file, open_reader, place
from lightning_llm.data.sources.files import natural_order
from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")


class Recording(NamedTuple):
    name: str
    offset: float
    samples: Samples


class Skipped(str):
    """Names a recording that cannot be read, and the cause."""


def read_recordings(paths: Iterable[str], max_seconds: float, encoding: str | None) -> Iterator[Recording | Skipped]:
    with AudioReader() as reader:
        for where, entry in (found for path in paths for found in _entries(expand_home(path), encoding)):
            if not isinstance(entry, Entry):
                yield Skipped(": ".join(filter(None, (where, *entry))))
                continue
            try:
                yield Recording(entry.name or where, entry.clip.offset, reader.read(entry.clip, max_seconds))
            except UnusableAudio as fault:
                yield Skipped(": ".join(filter(None, (where, entry.name, str(fault)))))


def _entries(path: Path, encoding: str | None) -> Iterator[tuple[str, Located]]:
    """The clips that `path` stands for, each with its place in a manifest, if it has one."""
    if path.is_dir():
        files = [str(file) for file in path.rglob("[!.]*") if file.suffix.lower() in _AUDIO_SUFFIXES]
        if not files:
            raise UserError(f"{path} holds no WAV, FLAC, MP3 or Ogg file.")
        yield from (("", Entry(Clip(file), file, {})) for file in sorted(files, key=natural_order))
    elif is_data_file(path.name):
        options = ReadOptions(encoding, "line", columns=manifests.wanted_fields(Source(str(path))))
        for _, position, value in open_reader(path, str(path), options).records():
            entry = value if isinstance(value, Malformed) else manifests.locate(value, str(path.parent))[0]
            yield place(str(path), position), entry
    else:
        yield "", Entry(Clip(str(path)), str(path), {})
