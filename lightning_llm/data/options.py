"""The settings of a corpus."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.cleaning.minhash import Matcher
from lightning_llm.data.encoding import Encoder, JoinsRecords
from lightning_llm.data.planning.ordering import OrderSettings
from lightning_llm.data.sizes import parse_size
from lightning_llm.errors import UserError, require_positive, require_share

Dedup = bool | Literal["near"]

_SMALLEST_SHARD = 256
_BYTES_FOR_A_TOKEN_OF_A_CHUNK = 32


@dataclass(frozen=True)
class CorpusOptions:
    """The settings that all tasks share. `TaskDataModule` explains each."""

    seed: int
    shuffle: bool
    dedup: Dedup
    window_size: int
    cache_dir: str | os.PathLike[str] | None
    max_bad_fraction: float
    val_size: int | None = None
    cache_limit: int | None = field(default=None, kw_only=True)
    shuffle_buffer: int | None = field(default=None, kw_only=True)
    dedup_threshold: float = field(default=0.6, kw_only=True)
    decontaminate_words: int = field(default=13, kw_only=True)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "CorpusOptions":
        """The options among a public constructor's arguments, which give sizes as people write them."""
        given = {each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        sized = "window_size", "cache_limit", "shuffle_buffer"
        sizes = {name: parse_size(name, arguments[name]) for name in sized if arguments[name] is not None}
        settings: dict[str, Any] = given | sizes | {"val_size": given.get("val_size") or None}
        return cls(**settings)

    def __post_init__(self) -> None:
        require_positive(val_size=self.val_size)
        require_share(max_bad_fraction=self.max_bad_fraction)
        if self.dedup not in (True, False, "near"):
            raise UserError(f"dedup is {self.dedup!r}, but it must be true, false or near.")
        Matcher(self.dedup_threshold)
        if self.decontaminate_words < 2:
            raise UserError(f"decontaminate_words is {self.decontaminate_words}, but it must be at least 2.")

    @property
    def matcher(self) -> Matcher | None:
        return Matcher(self.dedup_threshold) if self.dedup == "near" else None

    def cache(self) -> Cache:
        return Cache(self.cache_dir, self.cache_limit)

    def for_ordering(self, encoder: Encoder) -> OrderSettings:
        # Each shard ends with a short chunk, so it should hold several.
        smallest = _BYTES_FOR_A_TOKEN_OF_A_CHUNK * encoder.room if isinstance(encoder, JoinsRecords) else 0
        sizes = self.window_size, self.shuffle_buffer, self.cache_limit
        return OrderSettings(self.seed, self.shuffle, *sizes, self.val_size is not None, max(smallest, _SMALLEST_SHARD))

    def for_evaluation(self) -> "CorpusOptions":
        return replace(self, shuffle=False, dedup=False, val_size=None, shuffle_buffer=self.window_size)
