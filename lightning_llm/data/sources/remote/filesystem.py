"""`s3://` and every other fsspec URL. Credentials come from where the file system's own package looks for them."""

import posixpath
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote.backend import append, changed, choose, key_beside
from lightning_llm.data.sources.source import Source, scheme_of
from lightning_llm.errors import UserError, import_extra

_BLOCK = 1 << 23
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "modify", "created")


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    system, pattern = _open(source)
    head = str(source).removesuffix("/").removesuffix(pattern.lstrip("/"))
    head = head if head.endswith("/") else f"{scheme_of(source)}://"
    files = [
        RemoteFile(source, head + key.lstrip("/"), info["size"], key, "", _checksum(system, info), _version(info))
        for key, info in _find(system, pattern).items()
        if info["type"] == "file" and not key.endswith("/")
    ]
    return choose(pattern, files, accept)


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


def fetch_named(beside: RemoteFile, path: str, folder: Path) -> Path:
    system, own = _open(beside.source)
    key = key_beside(beside, path) if path else own
    with system.open(key, "rb", block_size=_BLOCK) as remote, (folder / "download").open("wb") as copy:
        shutil.copyfileobj(remote, copy, _BLOCK)
    return folder / "download"


def etag_is_md5(file: RemoteFile) -> bool:
    """Whether an ETag is the content's MD5. It is not under the owner's own key, or in a directory bucket."""
    system, _ = _open(file.source)
    bucket, key, _ = system.split_path(file.key)
    head = system.call_s3("head_object", Bucket=bucket, Key=key, **system.req_kw)
    is_encrypted = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
    return not is_encrypted and not bucket.endswith("--x-s3")


def _open(source: Source) -> tuple[Any, str]:
    """A source's file system and its path there. It is looked up at each use, as it does not survive a fork."""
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


def _find(system: Any, pattern: str) -> dict[str, dict[str, Any]]:
    """All that `pattern` can match, and little more: a bucket may hold millions of other objects."""
    fixed = re.split(r"[*?\[]", pattern)[0]
    if fixed == pattern:
        # Whoever may read an object need not be allowed to list its bucket.
        with suppress(FileNotFoundError, PermissionError):
            if (info := system.info(pattern))["type"] == "file":
                return {pattern: info}
        return dict(system.find(pattern, detail=True))
    folder, _, prefix = fixed.rpartition("/")
    return dict(system.find(folder, detail=True, **({"prefix": prefix} if _is_s3(system) else {})))


def _is_s3(system: Any) -> bool:
    return hasattr(system, "call_s3")


def _checksum(system: Any, info: dict[str, Any]) -> str:
    """An ETag that looks like an MD5. Only `etag_is_md5` can tell, and it takes a request for each object."""
    return f"md5:{_version(info)}" if _is_s3(system) and re.fullmatch("[0-9a-f]{32}", _version(info)) else ""


def _require_unchanged(system: Any, file: RemoteFile) -> None:
    def is_as_listed(info: dict[str, Any]) -> bool:
        return (info["size"], _version(info)) == (file.size, file.version)

    system.invalidate_cache()
    if not is_as_listed(system.info(file.key)):
        # Some file systems write a time in one way for a file, and in another in a listing.
        beside = system.ls(posixpath.dirname(file.key), detail=True)
        if not any(is_as_listed(info) for info in beside if info["name"] == file.key):
            raise changed(file)
