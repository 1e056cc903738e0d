"""Listing and downloading for every kind of remote source. Nothing is handed on before it is verified."""

import hashlib
from importlib import import_module
from pathlib import Path
from typing import cast

from lightning_llm.data.atomic import remove
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote.backend import Backend
from lightning_llm.data.sources.remote.filesystem import etag_is_md5
from lightning_llm.data.sources.remote.retry import NotFound, with_retries
from lightning_llm.data.sources.source import Source, is_hub_dataset, scheme_of
from lightning_llm.errors import UserError

_MODULES = {"hf": "huggingface", "ms": "modelscope", "http": "web", "https": "web"}
_MOST_WRONG_COPIES = 3


def list_remote(source: Source, accept: Accept, *, patient: bool = True) -> list[RemoteFile]:
    files = with_retries(str(source), lambda: _backend(source).list_files(source, accept), patient=patient)
    if not files:
        raise UserError(f"{source} matches no data file.")
    return files


def download(file: RemoteFile, folder: Path, origin: Backend | None = None) -> Path:
    """The whole file, somewhere under `folder`, with the size and the checksum that were listed."""
    origin = origin or _backend(file.source)
    for _ in range(_MOST_WRONG_COPIES):
        folder.mkdir(parents=True, exist_ok=True)
        path = with_retries(file.name, lambda: origin.fetch(file, folder), progress=lambda: _bytes_under(folder))
        if is_intact(path, file) or (path.stat().st_size == file.size and not _has_checksum(file)):
            return path
        remove(folder)
    raise UserError(
        f"{file.name} arrived {_MOST_WRONG_COPIES} times with another size or checksum than was listed. "
        "It is corrupt at its source, or has changed since the run began."
    )


def download_named(beside: RemoteFile, path: str, folder: Path) -> Path | None:
    """A file that another one names, as `Backend.fetch_named` takes it. Nothing if there is no such file."""
    name = f"{path}, which {beside.name} names," if path else beside.name
    origin = _backend(Source("hf://") if is_hub_dataset(beside.source) else beside.source)
    try:
        return with_retries(name, lambda: origin.fetch_named(beside, path, folder))
    except NotFound:
        return None


def is_intact(path: Path, file: RemoteFile) -> bool:
    if file.streamed_records is not None:
        return True
    if path.stat().st_size != file.size:
        return False
    kind, _, expected = file.checksum.partition(":")
    if not expected:
        return True
    hasher = hashlib.new("sha1" if kind == "git" else kind, usedforsecurity=False)
    if kind == "git":
        hasher.update(b"blob %d\0" % file.size)
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: hasher).hexdigest() == expected.lower()


def _has_checksum(file: RemoteFile) -> bool:
    """An MD5 comes from an ETag, and only stands for the content of some objects."""
    return not file.checksum.startswith("md5:") or with_retries(file.name, lambda: etag_is_md5(file))


def _backend(source: Source) -> Backend:
    module = "hub_dataset" if is_hub_dataset(source) else _MODULES.get(scheme_of(source), "filesystem")
    return cast(Backend, import_module(f"{__package__}.{module}"))


def _bytes_under(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
