"""From sources to their files, with remote ones pinned as they were when a run began."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llm.console import say
from lightning_llm.data.atomic import atomic
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.formats import is_data_file
from lightning_llm.data.hashing import digest
from lightning_llm.data.reshaping import Transform
from lightning_llm.data.sources.files import DataFile, LocalFile, MemoryFile, RemoteFile
from lightning_llm.data.sources.local import Accept, list_local
from lightning_llm.data.sources.memory import Content, Records
from lightning_llm.data.sources.remote.retry import Unreachable
from lightning_llm.data.sources.remote.transfer import list_remote
from lightning_llm.data.sources.source import (
    MemoryPath,
    Source,
    distinct,
    identity_of,
    is_mixed,
    is_remote,
    limits_of,
    reading_of,
    scheme_of,
    short_name,
    transform_of,
)
from lightning_llm.data.threads import map_in_threads

Pins = dict[str, list[dict[str, Any]]]
"""Remote listings as plain values, by the source's identity. A checkpoint keeps them."""

_LISTINGS_AT_ONCE = 16
_DEMOS = "lightning_llm.demos.data"


class Listed(NamedTuple):
    source: Source
    label: str
    files: Sequence[DataFile]


class Finder(NamedTuple):
    """Which files a source consists of. A task whose corpora have layouts of their own brings another."""

    accept: Accept
    arrange: Callable[[Source, Sequence[DataFile], Cache], Sequence[DataFile]] | None = None
    """From the files that were accepted to those whose records are read."""


DATA_FILES = Finder(is_data_file)


def pin(sources: Sequence[Source], cache: Cache, pins: Pins, finder: Finder = DATA_FILES) -> Pins:
    """The listings of the remote sources that `pins` lacks."""
    wanted = {identity_of(s): s for s in sources if is_remote(s) and identity_of(s) not in pins}
    listings = map_in_threads(lambda s: _listing(s, cache, finder.accept), list(wanted.values()), _LISTINGS_AT_ONCE)
    return dict(zip(wanted, listings, strict=True))


def list_sources(sources: Sequence[Source], cache: Cache, pins: Pins, finder: Finder = DATA_FILES) -> list[Listed]:
    pins = pins | pin(sources, cache, pins, finder)
    labels = distinct([short_name(source) for source in sources])
    given = {id(source.transform): source.transform for source in sources}
    transforms = {key: Transform(function) for key, function in given.items() if function is not None}
    listing = []
    for each, label in zip(sources, labels, strict=True):
        source = replace(each, transform=transforms.get(id(each.transform)))
        files = _files(each, label, cache, pins, finder.accept)
        listing.append(Listed(source, label, finder.arrange(source, files, cache) if finder.arrange else files))
    return listing


def join_single_files(listing: Sequence[Listed]) -> list[Listed]:
    """Files that are named one by one become one source, so that a list trains as the folder that holds them does."""

    def kind(entry: Listed) -> object:
        alone = len(entry.files) > 1 or entry.source.name or is_mixed(entry.source)
        return entry.label if alone else [how(entry.source) for how in (reading_of, limits_of, transform_of)]

    joined = []
    for _, run in groupby(listing, key=kind):
        first, *others = run
        label = f"{first.label} and {len(others)} more" if others else first.label
        joined.append(Listed(first.source, label, [file for entry in (first, *others) for file in entry.files]))
    return joined


def _files(source: Source, label: str, cache: Cache, pins: Pins, accept: Accept) -> Sequence[DataFile]:
    if isinstance(source.path, MemoryPath):
        records, name = source.path.records, f"<{label}>"
        content, size = _content(records, cache)
        return [MemoryFile(name, size, content, 0, 0, str(Path.cwd() / "records"), records=records)]
    if is_remote(source):
        return [RemoteFile(source, **file) for file in pins[identity_of(source)]]
    if scheme_of(source) == "demo":
        with cache.writing():
            path = demo_file(source.path.partition("://")[2], cache.folder / "demo")
        return [replace(LocalFile.at(path, f"{source.path}{path.suffix}"), is_generated=True)]
    return list_local(source.path, accept)


def _content(records: Records, cache: Cache) -> Content:
    """Finding it takes a pass over the records, which a dataset that lies in files needs only once."""
    if (stamp := records.stamp()) is None:
        return records.content
    note = cache.folder / "digests" / stamp
    with suppress(OSError, ValueError, TypeError):
        return Content(*json.loads(note.read_bytes()))
    with suppress(OSError), atomic(note) as partial:
        partial.write_text(json.dumps(records.content))
    return records.content


def _listing(source: Source, cache: Cache, accept: Accept) -> list[dict[str, Any]]:
    """The cache keeps the last one, so that what has been prepared still trains when the source cannot be reached."""
    note = cache.folder / "listings" / f"{digest(identity_of(source), accept.__name__)}.json"
    last = _last_listing(note)
    try:
        files = list_remote(source, accept, patient=last is None)
    except Unreachable as error:
        if last is None:
            raise
        say(f"{error} Going on with its files as they were last listed.")
        return last
    plain = [{field.name: getattr(file, field.name) for field in fields(file)[1:] if field.compare} for file in files]
    if plain != last:
        with cache.writing(), atomic(note) as partial:
            partial.write_text(json.dumps(plain))
    return plain


def _last_listing(note: Path) -> list[dict[str, Any]] | None:
    try:
        return list(json.loads(note.read_bytes()))
    except (OSError, ValueError):
        return None


def demo_file(name: str, folder: Path) -> Path:
    """The demos are a layer above this one, and are imported only when they are asked for."""
    return Path(import_module(_DEMOS).write(name, folder))
