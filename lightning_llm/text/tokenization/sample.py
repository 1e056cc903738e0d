"""A fair and bounded sample of the text of a mix, drawn as training draws its first windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.cleaning.texts import strings_in
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.encoding import Dropped, Example, Outcome
from lightning_llm.data.hashing import digest, permutation
from lightning_llm.data.levelling import with_mean_weights
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.planning.ordering import Ordering, OrderSettings
from lightning_llm.data.planning.shards import Listing
from lightning_llm.data.planning.window import Window
from lightning_llm.data.sources.files import extent_of
from lightning_llm.data.sources.listing import Listed
from lightning_llm.data.sources.source import Source
from lightning_llm.text.fields import find_text, starts_as_ids, text_fields

# A long document is drawn from in pieces of so many bytes, so that it counts by its size.
_PIECE = 8000
# A corpus is read in no more windows than this, since its list of shards grows with their number.
_MOST_WINDOWS = 3000


@dataclass(frozen=True)
class TextEncoder:
    """Keeps a record's text as bytes. Unless records are `documents`, that is all of their strings."""

    documents: bool
    normalize: Callable[[str], str] | None = None
    separator: None = None

    @property
    def key(self) -> str:
        return digest("text", self.documents, self.normalize and self.normalize.__name__)

    def fields(self, source: Source) -> tuple[str, ...] | None:
        return text_fields(source) if self.documents else None

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        return [self._outcome(value, source) for value in values]

    def _outcome(self, value: Any, source: Source) -> Outcome:
        if starts_as_ids(value) or (isinstance(value, dict) and "input_ids" in value and "text" not in value):
            return Dropped("token ids, which are no text")
        text = find_text(value, source) if self.documents else "\n".join(strings_in(value))
        if not isinstance(text, str):
            return text
        content = np.frombuffer((self.normalize(text) if self.normalize else text).encode(errors="replace"), np.uint8)
        return Example({"text": content}, len(content), 0) if len(content) else Dropped("empty")


def sample_of(
    listing: Sequence[Listed],
    encoder: TextEncoder,
    options: CorpusOptions,
    screen: Screen | None,
    scratch: Path,
    size: int,
    max_tokens: int | None,
) -> dict[str, list[str]]:
    """About `size` bytes, or one epoch if that is less, by source and in a random order. Weights count bytes."""
    stored = sum(extent_of(file) for entry in listing for file in entry.files)
    window_size = min(options.window_size, max(size, stored // _MOST_WINDOWS))
    options = replace(options, window_size=window_size, val_size=None, shuffle=True)
    corpus = Corpus(with_mean_weights(listing, max_tokens), encoder, options, scratch, _without_opening, screen)
    sample: dict[str, list[str]] = {entry.label: [] for entry in corpus.listing}
    for number, opened in enumerate(corpus.epoch()):
        for source, text in _drawn(opened.window, size, options.seed + number):
            sample[source].append(text)
        if (size := size - int(opened.window.lengths.sum())) <= 0:
            break
    return {source: texts for source, texts in sample.items() if texts}


def _drawn(window: Window, size: int, seed: int) -> list[tuple[str, str]]:
    counts = -(-window.lengths // _PIECE)
    records = np.repeat(np.arange(len(window)), counts)
    starts = (np.arange(len(records)) - np.repeat(counts.cumsum() - counts, counts)) * _PIECE
    order = permutation(len(records), seed, "sample")
    chosen = order[: 1 + np.minimum(window.lengths[records] - starts, _PIECE)[order].cumsum().searchsorted(size)]
    places = zip(records[chosen].tolist(), starts[chosen].tolist(), strict=True)
    pieces = ((record, window.columns(record)["text"][start : start + _PIECE]) for record, start in places)
    return [(window.source(record), content.tobytes().decode(errors="ignore")) for record, content in pieces]


def _without_opening(listing: Listing, settings: OrderSettings) -> Ordering:
    return Ordering(listing, settings._replace(may_open=False))
