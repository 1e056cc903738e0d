"""`hf://datasets/owner/name/GLOB`, through huggingface_hub, at the commit that the revision stood for."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import HfApi, RepoFile, hf_hub_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from lightning_llm.compat.huggingface_hub import DOWNLOAD_LOGGERS
from lightning_llm.data.secrets import redact_log_of
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.local import Accept
from lightning_llm.data.sources.remote.backend import choose, fixed_folder, key_beside, require_safe_name
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError

redact_log_of(*DOWNLOAD_LOGGERS)
disable_progress_bars("huggingface_hub.http_get")
disable_progress_bars("huggingface_hub.xet_get")

_TIMEOUT = 60


def list_files(source: Source, accept: Accept) -> list[RemoteFile]:
    pattern = _parts(source)[2]
    return choose(pattern, files_under(source, current_commit(source), fixed_folder(pattern)), accept)


def fetch(file: RemoteFile, folder: Path) -> Path:
    options = {"repo_type": "dataset", "revision": file.revision, "local_dir": folder}
    return Path(hf_hub_download(repository(file.source), file.key, **options))  # type: ignore[call-overload]


def fetch_named(beside: RemoteFile, path: str, folder: Path) -> Path:
    _, revision, own = _parts(beside.source)
    file = replace(
        beside, key=key_beside(beside, path) if path else own, revision=beside.revision or revision or "main"
    )
    require_safe_name(file)
    return fetch(file, folder)


def repository(source: Source) -> str:
    return _parts(source)[0]


def current_commit(source: Source) -> str:
    name, revision, _ = _parts(source)
    # Unasked, the Hub lists every file in its answer, and the client waits for that without end.
    return str(HfApi().dataset_info(name, revision=revision, expand=["sha"], timeout=_TIMEOUT).sha)


def files_under(source: Source, commit: str, folder: str) -> list[RemoteFile]:
    name = repository(source)
    entries = HfApi().list_repo_tree(name, folder or None, recursive=True, revision=commit, repo_type="dataset")
    return [
        RemoteFile(source, f"hf://datasets/{name}/{entry.path}", entry.size, entry.path, commit, _checksum(entry))
        for entry in entries
        if isinstance(entry, RepoFile)
    ]


def _checksum(entry: RepoFile) -> str:
    """A gated repository shows stars in place of a hash."""
    kind, value = ("sha256", entry.lfs.sha256) if entry.lfs else ("git", entry.blob_id)
    return f"{kind}:{value}" if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", value) else ""


def _parts(source: Source) -> tuple[str, str | None, str]:
    """The repository, the revision and the pattern."""
    url = source.path if "://" in source.path else f"hf://datasets/{source.path}"
    found = re.fullmatch(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/(.*))?", url)
    if not found:
        raise UserError(f"{source} is not of the form hf://datasets/owner/name/GLOB.")
    return found[1], source.revision or (unquote(found[2]) if found[2] else None), found[3] or ""
