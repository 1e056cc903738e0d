"""What is done with the text of training records while they are prepared, whatever their task makes of it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_llm.data.cleaning import minhash
from lightning_llm.data.cleaning.contamination import Benchmarks
from lightning_llm.data.cleaning.texts import Decode, strings_in
from lightning_llm.data.cleaning.words import Words
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.hashing import digest


class Screened(NamedTuple):
    signatures: minhash.Signatures | None
    dropped: dict[int, Dropped]
    """By the number of the record."""


@dataclass(frozen=True)
class Screen:
    signs: bool
    """Whether each record gets a signature, by which its near copies are found."""
    benchmarks: Benchmarks | None
    decode: Decode | None

    @property
    def key(self) -> str:
        return digest(self.signs and minhash.VERSION, self.benchmarks and self.benchmarks.key)

    def apply(self, values: Sequence[Any], fields: Container[str] | None) -> Screened:
        def texts(with_system: bool) -> list[str]:
            return ["\n".join(strings_in(value, fields, self.decode, with_system=with_system)) for value in values]

        words = Words.of(own := texts(with_system=not self.signs))
        signatures = minhash.signatures_of(words) if self.signs else None
        if self.benchmarks is None:
            return Screened(signatures, {})
        if self.signs and (whole := texts(with_system=True)) != own:
            words = Words.of(whole)
        return Screened(signatures, self.benchmarks.overlaps(words))
