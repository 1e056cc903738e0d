"""A folder of small files as plain values, so that a checkpoint can hold a tokenizer or a config."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lightning_llm.errors import UserError

# Maps every byte to one character and back, which makes any file a plain string.
_BYTES_AS_TEXT = "latin-1"


def pack_folder(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode(_BYTES_AS_TEXT) for path in files}


@contextmanager
def unpacked(files: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder with the files of `pack_folder`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for file, content in files.items():
            if "\0" in file or folder not in (path := (folder / file).resolve()).parents:
                raise UserError(f"This checkpoint names a file outside its model's folder: {file}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode(_BYTES_AS_TEXT))
        yield folder
