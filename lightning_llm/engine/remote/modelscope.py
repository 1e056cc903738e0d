"""`ms://owner/dataset/GLOB`, through ModelScope's client.

It lists branches and tags, but not the commit of one. So a run pins each file's checksum, and notices a change.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_llm.engine.files import RemoteFile
from lightning_llm.engine.local import Accept
from lightning_llm.engine.remote.origin import choose
from lightning_llm.engine.secrets import redact_log_of
from lightning_llm.engine.sources import Source
from lightning_llm.errors import UserError, import_extra


@dataclass(frozen=True)
class Repositories:
    """ModelScope's repositories of one kind: `dataset` or `model`."""

    kind: str

    def list_files(self, source: Source, accept: Accept) -> list[RemoteFile]:
        name, pattern = _parts(source)
        revision = source.revision or "master"
        files = [
            RemoteFile(source, f"ms://{name}/{entry.path}", entry.size, entry.path, revision, _checksum(entry))
            for entry in _client().list_repo_files(name, self.kind, revision=revision)
            if not entry.is_dir
        ]
        return choose(pattern, files, accept)

    def fetch(self, file: RemoteFile, folder: Path) -> Path:
        name, _ = _parts(file.source)
        return Path(_client().download_file(name, self.kind, file.key, revision=file.revision, local_dir=folder))


list_files = Repositories("dataset").list_files
fetch = Repositories("dataset").fetch


def _client() -> Any:
    client = import_extra("modelscope_hub", "modelscope", "An ms:// name").HubApi()
    redact_log_of("modelscope_hub.download", "modelscope_hub.legacy_api", "urllib3.connectionpool")
    return client


def _checksum(entry: Any) -> str:
    return f"sha256:{entry.sha256}" if re.fullmatch("[0-9a-fA-F]{64}", entry.sha256 or "") else ""


def _parts(source: Source) -> tuple[str, str]:
    found = re.fullmatch(r"ms://([\w.-]+/[\w.-]+)(?:/(.*))?", source.path)
    if not found:
        raise UserError(f"{source} is not of the form ms://owner/name/GLOB.")
    return found[1], found[2] or ""
