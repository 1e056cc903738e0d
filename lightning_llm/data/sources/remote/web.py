"""`http(s)://` files. Credentials come from the URL or from `~/.netrc`."""

import base64
import re
import uuid
from pathlib import Path
from urllib.parse import quote, urljoin

import requests

from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote.backend import append, changed
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError

_TIMEOUTS = (15, 120)
_BLOCK = 1 << 16


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    if "*" in str(source):
        raise UserError(f"{source}: a web server cannot be searched with a glob. Give a list of the files' URLs.")
    response = _request("HEAD", source.path)
    if not response.ok or _size(response) is None:
        # A signed URL is often good for GET alone.
        with _request("GET", source.path, "bytes=0-0") as response:
            response.raise_for_status()
    if (size := _size(response)) is None:
        raise UserError(f"{source}: the server does not tell the file's size. Download it, and give its path.")
    # With nothing by which a change would show, what an earlier run fetched cannot be trusted.
    version = _version(response) or f"listed as {uuid.uuid4().hex}"
    return [RemoteFile(source, str(source), size, checksum=_checksum(response), version=version)]


def fetch(file: RemoteFile, folder: Path) -> Path:
    path = folder / "download"
    have = path.stat().st_size if path.exists() else 0
    with _request("GET", file.source.path, f"bytes={have}-" if 0 < have < file.size else None) as response:
        response.raise_for_status()
        if _size(response) not in (file.size, None) or _version(response) not in (file.version, ""):
            raise changed(file)
        if response.status_code != 206 or not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            path.unlink(missing_ok=True)
            if response.status_code == 206:
                raise ConnectionError("the server sent another part of the file than was asked for")
        # Undecoded, since servers label a stored .gz file as gzip-encoded.
        return append(path, response.raw.stream(_BLOCK, decode_content=False), file)


def fetch_named(beside: RemoteFile, path: str, folder: Path) -> Path:
    # With "./", no path can name another host.
    source = Source(urljoin(beside.source.path, f"./{quote(path)}")) if path else beside.source
    (file,) = list_files(source, bool)
    (folder / "download").unlink(missing_ok=True)
    return fetch(file, folder)


def _request(method: str, url: str, part: str | None = None) -> requests.Response:
    headers = {"Accept-Encoding": "identity"} | ({"Range": part} if part else {})
    return requests.request(method, url, headers=headers, stream=method == "GET", timeout=_TIMEOUTS)


def _size(response: requests.Response) -> int | None:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def _version(response: requests.Response) -> str:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified", "")


def _checksum(response: requests.Response) -> str:
    stated = response.headers.get("Repr-Digest") or response.headers.get("Digest", "")
    found = re.search(r"sha-256=:?([A-Za-z0-9+/]{43}=)", stated, re.IGNORECASE)
    return f"sha256:{base64.b64decode(found[1]).hex()}" if found else ""
