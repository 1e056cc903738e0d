"""How much cache a corpus needs to rotate through, so that too small a limit is refused at the start."""

from collections.abc import Sequence

from lightning_llm.data.cache.prepare import TABLE_OVERHEAD, Preparer, download_size
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.source import is_mixed

# Prepared bytes for each stored byte, until a shard has been measured: that of a byte-level tokenizer on short texts.
_ASSUMED_GROWTH = 3.0
_MARGIN = 1.15
_NOTES = 10_000


def cache_needed(shards: Sequence[Shard], window_size: int, preparer: Preparer) -> int:
    """Two windows, since the next is prepared while this one trains, and the largest download with all of its parts."""
    stored, prepared = map(sum, zip((0, 0), *preparer.measured.values(), strict=True))
    growth = prepared / stored if prepared else _ASSUMED_GROWTH
    largest = max(shard.size for shard in shards)
    lanes = len({shard.label if is_mixed(shard.source) else None for shard in shards})
    whole_file = max((s.size * (s.count - 1) for s in shards if isinstance(s.files[0], RemoteFile)), default=0)
    everything = sum(shard.size for shard in shards)
    held = min(everything, 2 * window_size + lanes * (whole_file + largest * (2 if lanes > 1 else 1)))
    tables = held / everything * len(shards) * TABLE_OVERHEAD
    notes = _NOTES + 400 * sum(len(shard.files) for shard in shards if shard.index == 0)
    return int((held * growth + tables) * _MARGIN + notes + max(download_size(shard.files) for shard in shards))
