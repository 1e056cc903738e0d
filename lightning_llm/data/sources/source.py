"""What to read: one input with its options."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from lightning_llm.data.formats import SampleBy
from lightning_llm.data.hashing import digest
from lightning_llm.data.secrets import redact, unsigned
from lightning_llm.data.sizes import parse_size
from lightning_llm.errors import UserError, require_choice, require_positive

# Deeper values would overflow Python's stack in a chat template, and orjson cannot write them.
_DEEPEST = 250


@dataclass(frozen=True)
class Source:
    """One input with its options.

    Args:
        path: A file, a folder (searched at any depth) or a glob: local, or under `ms://owner/dataset/`,
            `hf://datasets/owner/name/`, `s3://` or another fsspec URL. Or an `http(s)://` file, a `demo://` name, or,
            with `config` or `split`, the name of a Hub dataset.
        name: What reports and metrics call this source. Default: the end of its path.
        weight: Its share of the tokens, relative to the other weights. A source that runs out is repeated.
        quota: Instead of a weight: exactly this many of its records an epoch, sampled or repeated.
        text_field: The field that holds the text. Default: `text`, else `content`.
        encoding: Of text and JSON files that are not in UTF-8, such as `gb18030`.
        sample_by: What one record of a plain text file is: the whole `document`, a `paragraph` or a `line`.
        revision: A hub's branch, tag or commit. Default: its main branch, as it is when the run starts.
        config: Of a Hub dataset, such as `sample-10BT`. Default: its default one.
        split: Of a Hub dataset. Default: `train`.
        max_records: Of a Hub dataset: use only this many, from its start.
        max_record_size: A larger record stops the run, before it can fill the memory.
        max_compression_ratio: A file that expands further stops the run.
        max_nesting: The most levels of lists and objects in a record, up to 250. Deeper JSON is skipped as malformed.
    """

    path: str
    _: KW_ONLY
    name: str | None = None
    weight: float | None = None
    quota: int | None = None
    text_field: str | None = None
    encoding: str | None = None
    sample_by: SampleBy = "document"
    revision: str | None = None
    config: str | None = None
    split: str | None = None
    max_records: int | None = None
    max_record_size: int | str = "256MB"
    max_compression_ratio: int = 1000
    max_nesting: int = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.fspath(self.path))
        require_positive(weight=self.weight, quota=self.quota, max_records=self.max_records)
        require_positive(**limits_of(self))
        if self.max_nesting > _DEEPEST:
            raise UserError(f"max_nesting is {self.max_nesting}, but it can be at most {_DEEPEST}.")
        if self.weight is not None and self.quota is not None:
            raise UserError(f"{self} has both a weight and a quota. Keep one.")
        require_choice(SampleBy, sample_by=self.sample_by)
        if is_hub_dataset(self) and not re.fullmatch(r"(hf://datasets/)?[\w-][\w.-]*/[\w.-]+/?", self.path):
            raise UserError(
                f"{self}: config, split and max_records belong to a Hub dataset, named as owner/name. "
                "To use part of any other source, give it a quota."
            )
        if self.revision is not None and scheme_of(self) not in ("hf", "ms"):
            raise UserError(f"{self}: only an hf:// or ms:// source has a revision.")

    def __str__(self) -> str:
        return redact(self.path)

    def __repr__(self) -> str:
        options = {name: value for name, value in vars(self).items() if value != getattr(Source, name, self.path)}
        return f"Source({', '.join([repr(str(self)), *(f'{name}={value!r}' for name, value in options.items())])})"


Sources = str | Source | Path | Sequence[str | Source | Path]


def as_sources(sources: Sources) -> list[Source]:
    items = [sources] if isinstance(sources, str | Source | os.PathLike) else sources
    if not items:
        raise UserError("The list of sources is empty. Give a file, a folder, a glob or a URL.")
    return [item if isinstance(item, Source) else Source(os.fspath(item)) for item in items]


def distinct(names: Sequence[str]) -> list[str]:
    """Names that occur more than once get their place in the list added."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def is_hub_dataset(source: Source) -> bool:
    return (source.config, source.split, source.max_records) != (None, None, None)


def scheme_of(source: Source) -> str:
    """The scheme of a source's URL, such as `s3`. Empty for a local path."""
    return "hf" if is_hub_dataset(source) else source.path.partition("://")[0].lower() if "://" in source.path else ""


def is_remote(source: Source) -> bool:
    return scheme_of(source) not in ("", "demo")


def is_mixed(source: Source) -> bool:
    return source.weight is not None or source.quota is not None


def identity_of(source: Source) -> str:
    """A digest of the options that decide which files a source has. Credentials have no part in it."""
    return digest(unsigned(source.path), source.revision, source.config, source.split, source.max_records)


def reading_of(source: Source) -> tuple[object, ...]:
    """The options that decide which records a file gives."""
    return source.text_field, source.encoding, source.sample_by


def limits_of(source: Source) -> dict[str, int]:
    """The limits on hostile files, named as in `ReadOptions`. Unlike `reading_of`, they may change on a resume."""
    return {
        "max_record_size": parse_size("max_record_size", source.max_record_size),
        "max_compression_ratio": source.max_compression_ratio,
        "max_nesting": source.max_nesting,
    }


def short_name(source: Source) -> str:
    """A source's name in reports and metrics. A path adds nothing to it that a terminal or a spreadsheet acts on."""
    parts = [part for part in re.split(r"[/\\]", str(source)) if part.strip(".") and not glob.has_magic(part)]
    stem = parts[-1].lstrip(".").split(".")[0] if parts else "data"
    return source.name or "".join(each if each.isprintable() and each != ";" else "_" for each in stem)
