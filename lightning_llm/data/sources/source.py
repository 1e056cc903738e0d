"""What to read: one input with its options."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_llm.data.columns import require_columns
from lightning_llm.data.formats import SampleBy
from lightning_llm.data.hashing import digest
from lightning_llm.data.secrets import redact, unsigned
from lightning_llm.data.sizes import parse_size
from lightning_llm.data.sources.memory import InMemory, Records, hold, is_table
from lightning_llm.data.weights import Weight, require_weight
from lightning_llm.errors import UserError, require_choice, require_positive

# Deeper values would overflow Python's stack in a chat template, and orjson cannot write them.
_DEEPEST = 250

if TYPE_CHECKING:
    # It is given as a path or as data, and is text from then on.
    _Place = Any
else:
    _Place = str


class MemoryPath(str):
    """The `path` of data in memory. It reads as the name of the data's type."""

    records: Records

    @classmethod
    def of(cls, data: Any) -> "MemoryPath":
        name, records = hold(data)
        (path := cls(name)).records = records
        return path


@dataclass(frozen=True)
class Source:
    """One input with its options.

    Args:
        path: A file, a folder (searched at any depth) or a glob: local, or under `ms://owner/dataset/`,
            `hf://datasets/owner/name/`, `s3://` or another fsspec URL. Or an `http(s)://` file, a `demo://` name, or,
            with `config` or `split`, the name of a Hub dataset. Or the data itself: a list of records, a `Dataset` or a
            `DataFrame`.
        name: What reports and metrics call this source. Default: the end of its path.
        weight: Its share of the tokens, relative to the other weights. A source that runs out is repeated.
            Or a schedule of places in the run and weights, such as `[["80%", 1], ["90%", 5]]`.
        quota: Instead of a weight: exactly this many of its records an epoch, sampled or repeated.
        columns: From its names for fields to ours, such as `{body: text}`. Default: the DataModule's.
        transform: A function, or its import path, from a record to none, one or several. Default: the DataModule's.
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

    path: _Place
    _: KW_ONLY
    name: str | None = None
    weight: Weight | None = None
    quota: int | None = None
    columns: dict[str, str | None] | None = None
    transform: str | Callable[[Any], Any] | None = None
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
        object.__setattr__(self, "path", os.fspath(self.path) if _is_path(self.path) else MemoryPath.of(self.path))
        require_columns(self.columns)
        require_weight(self.weight)
        require_positive(quota=self.quota, max_records=self.max_records)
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
        return str(redact(self.path))

    def __repr__(self) -> str:
        options = {name: value for name, value in vars(self).items() if value != getattr(Source, name, self.path)}
        return f"Source({', '.join([repr(str(self)), *(f'{name}={value!r}' for name, value in options.items())])})"


Sources = str | Source | Path | Sequence[str | Source | Path] | InMemory


def as_sources(given: Sources) -> list[Source]:
    """A list is one of sources if it holds any, and else one of records."""
    items: Sequence[Any] = [given]
    if isinstance(given, list | tuple) and (not given or any(map(_is_source, given))):
        items = given
    if not items:
        raise UserError("The list of sources is empty. Give a file, a folder, a glob, a URL or some records.")
    if any(isinstance(item, Mapping) and not _is_source(item) for item in items) and items is given:
        raise UserError("A list holds both sources and records. Put the records in a Source of their own.")
    return list(map(_as_source, items))


def _as_source(item: Any) -> Source:
    return item if isinstance(item, Source) else Source(**item) if _is_options(item) else Source(item)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_options(value: Any) -> bool:
    """A source as a config writes it."""
    return isinstance(value, Mapping) and "path" in value and value.keys() <= Source.__dataclass_fields__.keys()


def _is_source(value: object) -> bool:
    return _is_path(value) or isinstance(value, Source) or is_table(value) or _is_options(value)


def distinct(names: Sequence[str]) -> list[str]:
    """Names that occur more than once get their place in the list added."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def is_hub_dataset(source: Source) -> bool:
    return (source.config, source.split, source.max_records) != (None, None, None)


def hub_repository(source: Source) -> str | None:
    """The `owner/name` of a source on the Hugging Face Hub."""
    found = re.match(r"(hf://datasets/)?([\w.-]+/[\w.-]+)", source.path) if scheme_of(source) == "hf" else None
    return found[2] if found else None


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
    return source.text_field, source.encoding, source.sample_by, *filter(None, [source.columns])


def transform_of(source: Source) -> str | None:
    """The key of a listed source's transform. A resume judges an edited one by the records that it gives."""
    return getattr(source.transform, "key", None)


def preferred(source: Source, names: Sequence[str]) -> tuple[str, ...]:
    """Of several names for one thing, those that `columns` has chosen, or else all."""
    chosen = {name.strip().lower() for name in (source.columns or {}).values() if name}
    return tuple(name for name in names if name in chosen) or tuple(names)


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
