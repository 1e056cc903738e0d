"""A mix whose weights are level, for a sample that must stand for a whole run."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_llm.data.sources.listing import Listed
from lightning_llm.data.weights import in_tokens, mean_weights


def with_mean_weights(listing: Sequence[Listed], max_tokens: int | None) -> list[Listed]:
    """A source that comes in only late in the run counts by its share of the whole run."""
    weighted = {place: entry.source for place, entry in enumerate(listing) if entry.source.weight}
    weights = [in_tokens(source.weight, max_tokens, source) for source in weighted.values()]
    if not any(isinstance(weight, list) for weight in weights):
        return list(listing)
    means = dict(zip(weighted, mean_weights(weights, max_tokens), strict=True))
    used = ((entry, means.get(place)) for place, entry in enumerate(listing) if means.get(place) != 0)
    return [entry._replace(source=replace(entry.source, weight=mean)) for entry, mean in used]
