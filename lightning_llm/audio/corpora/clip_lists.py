"""Manifests of any form as JSON lines in the cache, one for each clip.

A shard is some minutes of audio. It can be read from such a list without reading all that comes before it, and without
joining Kaldi's or Lhotse's files again.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_llm.audio.corpora.shelf import Shelf, first_values, parent_of
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.formats import Malformed, Reader, ReadOptions, Record, open_reader
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.files import DataFile, LocalFile, Manifest, RemoteFile
from lightning_llm.data.sources.source import limits_of, reading_of

Clips = Iterable[tuple[int, Any]]
"""Records, or the reasons for leaving them out, each with its position in the manifest."""
Opener = Callable[[Path, str, ReadOptions], Reader]

_VERSION = 1
_REJECTIONS: dict[str, Any] = {"malformed": Malformed, "dropped": Dropped}


def as_manifest(shelf: Shelf, file: DataFile, open_with: Opener = open_reader, key: str = "") -> DataFile:
    """A file that is read as it is. Its hours are filled in later."""
    return replace(file, manifest=Manifest(0, shelf.folder(file), open_with, key + _pin_of(file)))


def as_list(
    shelf: Shelf, file: DataFile, clips: Callable[[], Clips], companions: Sequence[LocalFile] | None
) -> DataFile:
    """The list that `clips` gives. With `companions`, even none, its paths may start from a folder above the file's."""

    def write(path: Path) -> None:
        with path.open("w") as lines:
            lines.writelines(f"{json.dumps(_line(*clip), separators=(',', ':'))}\n" for clip in clips())

    source, content = shelf.source, shelf.cache.content_digest([shelf.local(file), *(companions or ())])
    key = digest(_VERSION, parent_of(file), content, reading_of(source), limits_of(source), source.transform is None)
    kept = shelf.kept(key, write, file.name)
    first = first_values(_ListReader(Path(kept.path), file.name, ReadOptions())) if companions is not None else []
    folder = shelf.folder(file, [record["audio"] for record in first])
    return replace(kept, manifest=Manifest(0, folder, _ListReader, _pin_of(file)))


def _pin_of(file: DataFile) -> str:
    """Nothing tells that remote audio has changed, but its manifest's version or commit."""
    return digest(file.stamp, file.revision) if isinstance(file, RemoteFile) else ""


def _line(position: int, value: Any) -> dict[str, Any]:
    kind = next((name for name, rejection in _REJECTIONS.items() if isinstance(value, rejection)), None)
    return {"at": position, "record": value} if kind is None else {"at": position, kind: value[:2]}


class _ListReader:
    seekable = True

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        own = replace(options, encoding=None, max_nesting=options.max_nesting + 1)
        self._lines = open_reader(path, f"{name}.jsonl", own)

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        for shard, position, line in self._lines.records(count, only):
            if isinstance(line, Malformed):
                yield Record(shard, position, line)
                continue
            (kind,) = line.keys() - {"at"}
            yield Record(shard, line["at"], line[kind] if kind == "record" else _REJECTIONS[kind](*line[kind]))
