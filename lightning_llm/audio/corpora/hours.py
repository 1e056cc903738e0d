"""How much audio a source's manifests name, so that a window holds so many hours and not so many lines."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from lightning_llm.audio import manifests
from lightning_llm.audio.corpora.shelf import Shelf, first_values, name_of
from lightning_llm.audio.fetching import on_disk
from lightning_llm.audio.manifests import Entry
from lightning_llm.audio.reading import SAMPLE_RATE, AudioReader, UnusableAudio
from lightning_llm.data.cache.references import References
from lightning_llm.data.formats import file_kind
from lightning_llm.data.sources.files import DataFile, RemoteFile
from lightning_llm.data.threads import map_in_threads

BYTES_A_SECOND = 16_000
"""What a second of audio takes of a window, whatever its format: about what it would in FLAC."""

_SAMPLE_BYTES = 8192
_SAMPLES = 16
_CLIPS = 24
_LONGEST = 600
_SHARDS = (".parquet", ".tar", ".tgz")
_T = TypeVar("_T")


def with_hours(shelf: Shelf, files: Sequence[DataFile]) -> list[DataFile]:
    """It is an estimate from a sample of the clips, which is the same on every machine."""
    kinds = [file_kind(name_of(file)) for file in files]
    alike = {kind: [file for file, own in zip(files, kinds, strict=True) if own == kind] for kind in set(kinds)}
    rates = {kind: _seconds_a_byte(shelf, own) * BYTES_A_SECOND for kind, own in alike.items()}
    return [
        replace(file, manifest=file.manifest and file.manifest._replace(named=int(file.size * rates[kind])))
        for file, kind in zip(files, kinds, strict=True)
    ]


def holds_audio(shelf: Shelf, file: DataFile) -> bool:
    """Whether its records have their audio inside them. A remote shard is taken to, as it would be costly to look."""
    kind = file_kind(file.name)
    if kind.startswith(_SHARDS) and (isinstance(file, RemoteFile) or kind != ".parquet"):
        return True
    located = (manifests.locate(value, "")[0] for value in first_values(shelf.reshaped(file)))
    return any(isinstance(each, Entry) and isinstance(each.clip.audio, bytes) for each in located)


def _seconds_a_byte(shelf: Shelf, files: Sequence[DataFile]) -> float:
    if holds_audio(shelf, min(files, key=lambda file: file.size)):
        return 0
    records, size, chosen = [], 0.0, _spread(files, _SAMPLES)
    for file in chosen:
        reader, count = shelf.reshaped(file), max(file.size // _SAMPLE_BYTES, 1)
        for part in _spread(range(count), _SAMPLES // len(chosen)):
            records += [
                (record.value, file.manifest and file.manifest.folder) for record in reader.records(count, part)
            ]
            size += file.size / count
    located = (manifests.locate(value, folder or "")[0] for value, folder in _spread(records, _CLIPS))
    entries = [each for each in located if isinstance(each, Entry)]

    def lengths() -> list[int]:
        return list(filter(None, map_in_threads(_samples_of, entries, _CLIPS)))

    (audio := References()).add(entry.name for entry in entries)
    stamps = [file.stamp for file in chosen], audio.table().schema.metadata[b"state"].decode()
    found = shelf.noted(([(entry.name, *entry.clip[1:]) for entry in entries], stamps), lengths)
    return len(records) * sum(found) / len(found) / SAMPLE_RATE / max(size, 1) if found else 0


def _samples_of(entry: Entry) -> int:
    """Zero if it cannot be read. The duration that a manifest states for a whole file may be in any unit."""
    if entry.clip.duration is not None:
        return round(min(entry.clip.duration, _LONGEST) * SAMPLE_RATE)
    with suppress(UnusableAudio), on_disk([entry]) as (local,), AudioReader() as reader:
        return len(reader.read(local.clip, _LONGEST))
    return 0


def _spread(items: Sequence[_T], count: int) -> list[_T]:
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]
