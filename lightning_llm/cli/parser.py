"""jsonargparse's parser, with shorter help, one-line errors, and configs in any encoding."""

import argparse
import re
from contextlib import chdir
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import DefaultHelpFormatter
from lightning.pytorch.cli import LightningArgumentParser

from lightning_llm.cli.mistakes import Mistake, explain
from lightning_llm.data.formats import read_text
from lightning_llm.data.secrets import redact


class Parser(LightningArgumentParser):
    """jsonargparse makes one of this class for each class that a config names, too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A shortened option would hide a typo, and break when a later version adds one that begins alike.
        ours: dict[str, Any] = {"allow_abbrev": False, "formatter_class": _Help}
        kwargs.setdefault("usage", argparse.SUPPRESS)
        super().__init__(*args, **kwargs | ours)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """jsonargparse reads a config in the locale's encoding, whichever the file is in."""
        file = Path(path).absolute()
        try:
            if not file.is_file() or file.read_bytes().isascii():
                return super().parse_path(path, *args, **kwargs)
            with chdir(file.parent):
                return self.parse_string(read_text(file), file.name, *args, **kwargs)
        except Mistake as mistake:
            raise explain(str(mistake).replace('"<unicode string>"', str(path)), ()) from mistake

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise explain(redact(message), [action.dest for action in self._actions])


class _Help(DefaultHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """The known subclasses are whichever happen to be imported, private ones among them."""
        return super()._split_lines(re.sub(r", known subclasses: [^)]*", "", text), width)
