"""Which of a source's files name its clips."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_llm.audio import manifests
from lightning_llm.audio.corpora import kaldi, lhotse, sidecars
from lightning_llm.audio.corpora.clip_lists import as_list, as_manifest
from lightning_llm.audio.corpora.hours import holds_audio, with_hours
from lightning_llm.audio.corpora.shelf import Shelf, first_values, name_of
from lightning_llm.console import say
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.formats import file_kind, is_data_file, is_packed, is_paperwork
from lightning_llm.data.sources.files import DataFile, MemoryFile, RemoteFile
from lightning_llm.data.sources.listing import Finder
from lightning_llm.data.sources.source import Source, is_hub_dataset
from lightning_llm.data.threads import map_in_threads
from lightning_llm.errors import UserError

_TABLES = (".json", ".ndjson", ".csv", ".tsv")
# Below this, a manifest that can only be read from its start is prepared in one pass.
_WORTH_A_LIST = 4096
_DOWNLOADS_AT_ONCE = 8


def is_speech_file(name: str) -> bool:
    is_subtitles = name.lower().endswith(sidecars.SUBTITLES) and not is_paperwork(name)
    return is_subtitles or name in kaldi.NAMES or is_data_file(name)


def manifests_among(shelf: Shelf, files: Sequence[DataFile]) -> list[DataFile]:
    """The first layout that fits decides, since a corpus often describes its clips in several ways at once."""
    if isinstance(files[0], MemoryFile) or is_hub_dataset(shelf.source):
        return [as_manifest(shelf, file) for file in files]
    if found := kaldi.find(shelf, files) or sidecars.of_librispeech(shelf, files):
        return found
    tables = _tables(shelf, files)
    kinds = [(file, kind) for file in tables.values() if (kind := lhotse.kind_of(_first(shelf, file)))]
    if found := lhotse.find(shelf, kinds):
        return found
    others = [file for file in files if not sidecars.is_sidecar(file)]
    if len(others) < len(files):
        naming = [f for f in filter(_is_manifest, others) if f.name not in tables or _names_audio(shelf, f)]
        if not naming and (found := sidecars.find(shelf, files)):
            return found
        others = naming if naming and shelf.source.sample_by == "document" else list(files)
    if not (others := list(filter(_is_manifest, others))):
        kaldi.refuse_parts(files)
    return [_readable_in_parts(shelf, file) if file.name in tables else as_manifest(shelf, file) for file in others]


def _arrange(source: Source, files: Sequence[DataFile], cache: Cache) -> list[DataFile]:
    shelf = Shelf(source, files, cache)
    found = manifests_among(shelf, files)
    used = shelf.companions | {file.name for file in found}
    if unused := [file.name for file in files if file.name not in used]:
        others = f"{len(unused):,} other file(s), such as {unused[0]}, are not read"
        say(f"The clips of {source} are taken from files such as {found[0].name}. {others}.")
    return with_hours(shelf, found)


SPEECH_FILES = Finder(is_speech_file, _arrange)


def _is_manifest(file: DataFile) -> bool:
    """One of an unknown kind has been named on purpose, and gets its message when it is read."""
    return is_data_file(name_of(file)) or not is_speech_file(name_of(file))


def _tables(shelf: Shelf, files: Sequence[DataFile]) -> dict[str, DataFile]:
    """The JSON and CSV files, which are fetched now. Remote ones with their audio inside are too large for that."""
    tables = [file for file in files if file_kind(name_of(file)).startswith(_TABLES)]
    if tables and isinstance(tables[0], RemoteFile):
        with suppress(UserError):
            if holds_audio(shelf, min(tables, key=lambda file: file.size)):
                return {}
        map_in_threads(shelf.local, tables, _DOWNLOADS_AT_ONCE)
    return {file.name: file for file in tables}


def _first(shelf: Shelf, file: DataFile) -> Any:
    """A file that cannot be read gets its message when it is prepared, if it turns out to be wanted."""
    with suppress(UserError):
        return next(iter(first_values(shelf.stored(file))), None)
    return None


def _names_audio(shelf: Shelf, file: DataFile) -> bool:
    with suppress(UserError):
        return any(map(manifests.has_audio, first_values(shelf.reshaped(file))))
    return False


def _readable_in_parts(shelf: Shelf, file: DataFile) -> DataFile:
    reader, is_small = shelf.stored(file), file.size < _WORTH_A_LIST and not is_packed(file.name)
    if isinstance(file, RemoteFile) or not (reader.seekable or is_small or holds_audio(shelf, file)):
        return as_list(shelf, file, lambda: (record[1:] for record in reader.records()), None)
    return as_manifest(shelf, file)
