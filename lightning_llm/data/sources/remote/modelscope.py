"""`ms://owner/dataset/GLOB`, through ModelScope's client.

It lists branches and tags, but not the commit of one. So a run pins each file's checksum, and notices a change.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_llm.data.secrets import redact_log_of
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote.backend import changed, choose, fixed_folder, key_beside, require_safe_name
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, import_extra

_PAGE = 200


@dataclass(frozen=True)
class Repositories:
    """ModelScope's repositories of one kind: `dataset` or `model`."""

    kind: str

    def list_files(self, source: Source, accept: Accept) -> list[RemoteFile]:
        name, pattern = _parts(source)
        revision = source.revision or "master"
        files = [
            RemoteFile(source, f"ms://{name}/{entry['Path']}", entry["Size"], entry["Path"], revision, _checksum(entry))
            for entry in self._entries(name, revision, fixed_folder(pattern))
            if entry["Type"] != "tree"
        ]
        return choose(pattern, files, accept)

    def fetch(self, file: RemoteFile, folder: Path) -> Path:
        name, _ = _parts(file.source)
        # The client locks a file in `cache_dir`. In a shared home folder, machines would fetch it one after another.
        options = {"revision": file.revision, "file_size": file.size, "local_dir": folder, "cache_dir": folder}
        try:
            return Path(_client().download_file(name, self.kind, file.key, **options))
        except _library().errors.FileSizeMismatchError:
            raise changed(file) from None

    def fetch_named(self, beside: RemoteFile, path: str, folder: Path) -> Path:
        name, own = _parts(beside.source)
        require_safe_name(file := replace(beside, key=key_beside(beside, path) if path else own))
        options = {"revision": file.revision or "master", "local_dir": folder, "cache_dir": folder}
        return Path(_client().download_file(name, self.kind, file.key, **options))

    def _entries(self, name: str, revision: str, folder: str) -> list[dict[str, Any]]:
        """Only the client's `legacy` half can list a folder, and not the millions of files of a whole dataset."""
        listing = partial(_client().legacy.list_repo_files, name, self.kind, revision, root=folder or None)
        entries: list[dict[str, Any]] = listing()
        # The client takes a page that reports a failure in its body for the empty one after the last.
        if len(entries) % _PAGE == 0 and len(listing()) != len(entries):
            raise ConnectionError("two listings in a row differ in length")
        return entries


list_files = Repositories("dataset").list_files
fetch = Repositories("dataset").fetch
fetch_named = Repositories("dataset").fetch_named


def _library() -> Any:
    return import_extra("modelscope_hub", "modelscope", "An ms:// name")


def _client() -> Any:
    client = _library().HubApi()
    redact_log_of("modelscope_hub.download", "modelscope_hub.legacy_api", "urllib3.connectionpool")
    return client


def _checksum(entry: dict[str, Any]) -> str:
    return f"sha256:{entry['Sha256']}" if re.fullmatch("[0-9a-fA-F]{64}", entry.get("Sha256") or "") else ""


def _parts(source: Source) -> tuple[str, str]:
    found = re.fullmatch(r"ms://([\w.-]+/[\w.-]+)(?:/(.*))?", source.path)
    if not found:
        raise UserError(f"{source} is not of the form ms://owner/name/GLOB.")
    return found[1], found[2] or ""
