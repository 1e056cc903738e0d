"""Models and tokenizers by `ms://` name, as verified local folders that transformers can load."""

import posixpath
from pathlib import Path

from lightning_llm.console import Meter, say
from lightning_llm.data.atomic import atomic, partial_name, remove
from lightning_llm.data.cache.folder import default_folder
from lightning_llm.data.cache.leases import advisory_lock
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.remote.modelscope import Repositories
from lightning_llm.data.sources.remote.once import once_a_job
from lightning_llm.data.sources.remote.retry import Unreachable, with_retries
from lightning_llm.data.sources.remote.transfer import download
from lightning_llm.data.sources.source import Source, identity_of, short_name
from lightning_llm.errors import UserError

_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_MODELS = Repositories("model")


def model_folder(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Fetched once into the default cache's `models/`, and reused from there when ModelScope cannot be reached."""
    source = Source(name, revision=revision)
    home = default_folder().expanduser() / "models"
    note = home / digest(identity_of(source), weights)

    def list_files() -> list[RemoteFile]:
        return with_retries(name, lambda: _MODELS.list_files(source, lambda _: True), patient=not note.is_file())

    try:
        files = once_a_job((name, revision), list_files)
    except Unreachable as error:
        if not note.is_file():
            raise
        say(f"{error} Going on with the copy that was fetched before.")
        return home / note.read_text()
    files = _needed(files, weights)
    if not files:
        raise UserError(f"{name} holds no transformers model or tokenizer.")
    folder = home / f"{short_name(source)}-{digest([(file.key, file.stamp) for file in files])[:16]}"
    with advisory_lock(home / f".{folder.name}.lock"):
        if not folder.is_dir():
            _fetch(name, files, folder)
    with atomic(note) as partial:
        partial.write_text(folder.name)
    return folder


def _needed(files: list[RemoteFile], weights: bool) -> list[RemoteFile]:
    """Repositories often hold the same weights in several formats."""
    read = [file for file in files if posixpath.dirname(file.key) in ("", "additional_chat_templates")]
    top = [file for file in read if not file.key.startswith("consolidated")]
    kind = ".safetensors" if any(file.key.endswith(".safetensors") for file in top) else ".bin"
    return [file for file in top if file.key.endswith((*_SMALL, kind) if weights else _SMALL)]


def _fetch(name: str, files: list[RemoteFile], folder: Path) -> None:
    scratch = partial_name(folder)
    try:
        with atomic(folder) as partial, Meter(f"Fetching {name}") as meter:
            for done, file in enumerate(files, 1):
                (partial / file.key).parent.mkdir(parents=True, exist_ok=True)
                download(file, scratch, _MODELS).rename(partial / file.key)
                meter.update(sum(file.size for file in files[:done]) / max(sum(file.size for file in files), 1))
    except OSError as error:
        raise UserError(f"{name} cannot be written to {folder.parent}: {error.strerror}.") from error
    finally:
        remove(scratch)
