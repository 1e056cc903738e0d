"""The folder of an export: it replaces an earlier one whole or not at all, and never anything else."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash

from lightning_llm.data.atomic import INSIDE, PARTIAL, atomic, flush_to_disk, partial_name, remove
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.card import Facts, card_of

NOTES = "lightning_llm.json"
"""What an export says of itself, with the list of its files."""
CARD = "README.md"
# What `save_pretrained` writes, which would load in place of a new export's files.
_OF_ANY_MODEL = ("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors", NOTES)
# What an export of the first release may hold, since it has no list.
_OF_UNLISTED = (
    *("config.json", "*_config.json", "*model*.safetensors*", "*model*.bin*", "lightning_llm*.json", "best.json"),
    *("tokenizer", "tokenizer.*", "vocab.*", "merges.txt", "*.model", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates"),
)
_LEFT_BY_SYSTEMS = (f".*{PARTIAL}", ".nfs*", ".DS_Store", "lost+found")


@contextmanager
def exporting(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into. If the block ends well, that is all that `folder` then holds."""
    try:
        require_replaceable(folder)
        with (_in_place if is_fixed(folder) else atomic)(folder.resolve()) as partial:
            partial.mkdir()
            yield partial
            add_notes(partial, contents=sorted(path.name for path in partial.iterdir()))
            # safetensors leaves its files to their owner alone, whatever the umask.
            for path in (path for path in partial.rglob("*.safetensors") if not path.is_symlink()):
                shutil.copymode(partial / NOTES, path)
            flush_to_disk(partial)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror or error}.") from error


def require_replaceable(folder: Path) -> None:
    if (obstacle := obstacle_in(folder)) is not None:
        raise UserError(f"{obstacle} Export to a new or an empty folder.")


def obstacle_in(folder: Path) -> str | None:
    """Why an export may not take the place of `folder`, if something would be lost by it."""
    if not folder.is_dir():
        return f"{folder} is a file, but a model is exported to a folder." if folder.exists() else None
    if (entries := _entries(folder)) and not is_export(folder):
        return f"{folder} is not empty, and is not an earlier export."
    listed: list[str] = []
    with suppress(UserError):
        listed = notes_of(folder).get("contents", [])
    ours = _OF_ANY_MODEL if listed else _OF_UNLISTED
    others = [path.name for path in entries if path.name not in listed and not _is_named(path, ours)]
    if others:
        return f"{folder} holds an earlier export, but also {others[0]}, which would be lost."
    return f"{folder / CARD} has been edited, which would be lost." if listed and _has_edited_card(folder) else None


def is_export(folder: Path) -> bool:
    return (folder / NOTES).is_file() or is_recogniser(folder)


def is_recogniser(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((folder / "config.json").read_bytes()).get("kind") == "speech")
    return False


def is_fixed(folder: Path) -> bool:
    """Whether no other folder can take this one's place, as with a container's volume or the working folder."""
    folder = folder.resolve()
    return folder.is_dir() and (folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK))


def notes_of(folder: Path) -> dict[str, Any]:
    path = folder / NOTES
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Export the model again.") from error


def add_notes(folder: Path, **notes: Any) -> None:
    (folder / NOTES).write_text(json.dumps(notes_of(folder) | notes) + "\n", encoding="utf-8")


def write_card(folder: Path, facts: Facts) -> None:
    """The notes keep the facts, so that scores can be added, and the card's digest, so that an edit is noticed."""
    content = card_of(facts).encode()
    (folder / CARD).write_bytes(content)
    add_notes(folder, card=facts, card_digest=xxhash.xxh3_64_hexdigest(content))


def add_to_card(folder: Path, **facts: Any) -> None:
    """Unless the export has no card, or its owner has edited it."""
    if (known := notes_of(folder).get("card")) and not _has_edited_card(folder):
        write_card(folder, known | facts)


def _has_edited_card(folder: Path) -> bool:
    path = folder / CARD
    return path.is_file() and xxhash.xxh3_64_hexdigest(path.read_bytes()) != notes_of(folder).get("card_digest")


@contextmanager
def _in_place(folder: Path) -> Iterator[Path]:
    """Replace the files one by one. The configs go first and come last, so that nothing loads it meanwhile."""
    partial = partial_name(folder / INSIDE)
    try:
        yield partial
        for path in sorted(_entries(folder), key=lambda path: not path.name.endswith("config.json")):
            if path.name != NOTES:
                remove(path)
        for path in sorted(partial.iterdir(), key=lambda path: (path.name.endswith("config.json"), path.name != NOTES)):
            path.replace(folder / path.name)
    finally:
        remove(partial)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_named(path, _LEFT_BY_SYSTEMS))


def _is_named(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)
