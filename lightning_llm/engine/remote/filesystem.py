"""`s3://` and every other fsspec URL. Credentials come from where the file system's own package looks for them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec

from lightning_llm.engine.files import RemoteFile
from lightning_llm.engine.local import Accept
from lightning_llm.engine.remote.origin import append, changed, choose, fixed_folder
from lightning_llm.engine.sources import Source, scheme_of
from lightning_llm.errors import UserError, import_extra

_BLOCK = 1 << 23
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "modify", "created")


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    system, pattern = _open(source)
    root = fixed_folder(pattern) if re.search(r"[*?\[]", pattern) else pattern
    head = str(source).removesuffix("/").removesuffix(pattern.lstrip("/"))
    head = head if head.endswith("/") else f"{scheme_of(source)}://"
    found = system.find(root, detail=True).items()
    files = [
        RemoteFile(source, head + key.lstrip("/"), info["size"], key, version=_version(info))
        for key, info in found
        if info["type"] == "file" and not key.endswith("/")
    ]
    files = choose(pattern, files, accept)
    if files and hasattr(system, "call_s3") and _etag_is_md5(system, files[0]):
        return [
            replace(f, checksum=f"md5:{f.version}") if re.fullmatch("[0-9a-f]{32}", f.version) else f for f in files
        ]
    return files


def fetch(file: RemoteFile, folder: Path) -> Path:
    system, _ = _open(file.source)
    _require_unchanged(system, file)
    path = folder / "download"
    with system.open(file.key, "rb", block_size=_BLOCK) as remote:
        if path.exists() and remote.seekable():
            remote.seek(path.stat().st_size)
        else:
            path.unlink(missing_ok=True)
        append(path, iter(lambda: remote.read(_BLOCK), b""), file)
    _require_unchanged(system, file)
    return path


def _open(source: Source) -> tuple[Any, str]:
    """Looked up at each use: an instance does not survive a fork, and fsspec keeps one for each process."""
    if scheme_of(source) in ("s3", "s3a"):
        import_extra("s3fs", "s3", "An s3:// source")
    try:
        fsspec.get_filesystem_class(scheme_of(source).rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise UserError(f"{source}: {error}") from None
    system, path = fsspec.core.url_to_fs(source.path)
    system.invalidate_cache()
    return system, path


def _version(info: dict[str, Any]) -> str:
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), "")


def _require_unchanged(system: Any, file: RemoteFile) -> None:
    system.invalidate_cache()
    info = system.info(file.key)
    if (info["size"], _version(info)) != (file.size, file.version):
        raise changed(file)


def _etag_is_md5(system: Any, file: RemoteFile) -> bool:
    """It is for an object that was uploaded in one part, unless the bucket encrypts with its owner's keys."""
    bucket, key, _ = system.split_path(file.key)
    head = system.call_s3("head_object", Bucket=bucket, Key=key)
    return "kms" not in head.get("ServerSideEncryption", "") and "SSECustomerAlgorithm" not in head
