"""The recordings that a user names for transcription, in order: audio files, folders of them, manifests and shards."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lightning_llm.audio import manifests
from lightning_llm.audio.corpora.finder import is_speech_file, manifests_among
from lightning_llm.audio.corpora.shelf import Shelf
from lightning_llm.audio.fetching import on_disk
from lightning_llm.audio.manifests import Entry, Located
from lightning_llm.audio.reading import AudioReader, Clip, Samples, UnusableAudio
from lightning_llm.data.cache.building import folder_of
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.formats import Malformed, place
from lightning_llm.data.sources.files import natural_order
from lightning_llm.data.sources.listing import Finder, list_sources
from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError


class Recording(NamedTuple):
    name: str
    offset: float
    samples: Samples
    language: object
    """As its manifest states it, if it does."""


class Skipped(str):
    """Names a recording that cannot be read, and the cause."""


def read_recordings(paths: Iterable[str], max_seconds: float, encoding: str | None) -> Iterator[Recording | Skipped]:
    with AudioReader() as reader:
        for where, entry in (found for path in paths for found in _entries(path, encoding)):
            if not isinstance(entry, Entry):
                yield Skipped(": ".join(filter(None, (where, *entry[:2]))))
                continue
            try:
                with on_disk([entry]) as (local,):
                    samples = reader.read(local.clip, max_seconds)
            except UnusableAudio as fault:
                yield Skipped(": ".join(filter(None, (where, entry.name, str(fault)))))
            else:
                yield Recording(entry.name or where, entry.clip.offset, samples, manifests.language_of(entry))


def read_file(path: str | os.PathLike[str], max_seconds: float) -> Samples:
    try:
        with AudioReader() as reader:
            return reader.read(Clip(str(expand_home(path))), max_seconds)
    except UnusableAudio as fault:
        raise UserError(f"{path}: {fault}.") from fault


def _entries(given: str, encoding: str | None) -> Iterator[tuple[str, Located | Dropped]]:
    """The clips that a path or a URL stands for, each with its place in a manifest, if it has one."""
    path = expand_home(given)
    if path.is_dir() and not (path / "wav.scp").exists():
        files = [str(file) for file in path.rglob("[!.]*") if file.suffix.lower() in manifests.SUFFIXES]
        if not files:
            raise UserError(f"{path} holds no audio file, such as WAV, FLAC, MP3, Ogg, m4a or webm.")
        yield from (("", Entry(Clip(file), file, {})) for file in sorted(files, key=natural_order))
    elif path.is_dir() or is_speech_file(path.name.partition("?")[0]):
        yield from _of_manifests(Source(given, encoding=encoding, sample_by="line"))
    elif "://" in given:
        yield "", manifests.locate({"audio": given}, manifests.Folder("."))[0]
    else:
        yield "", Entry(Clip(str(path)), str(path), {})


def _of_manifests(source: Source) -> Iterator[tuple[str, Located | Dropped]]:
    ((_, _, files),) = list_sources([source], cache := Cache(None), {}, Finder(is_speech_file))
    shelf = Shelf(source, files, cache)
    for file in manifests_among(shelf, files):
        for _, position, value in shelf.stored(file).records():
            entry = value if isinstance(value, Malformed | Dropped) else manifests.locate(value, folder_of(file))[0]
            yield place(file.name, position), entry
