"""How large a cache a run needs."""

from collections.abc import Sequence

from lightning_llm.data.cache.prepare import Preparer, download_size
from lightning_llm.data.cache.prepared import TABLE_OVERHEAD
from lightning_llm.data.planning.ordering import Ordering
from lightning_llm.data.planning.shards import Shard
from lightning_llm.data.sources.files import RemoteFile

# Prepared bytes for each stored byte, until a shard has been measured: that of a byte-level tokenizer on short texts.
_ASSUMED_GROWTH = 3.0
_MARGIN = 1.15
_NOTES = 10_000


def cache_needed(ordering: Ordering, preparer: Preparer) -> int:
    """Two windows, since the next is prepared while this one trains, the files in use, and the largest download."""
    shards = ordering.shards
    growth = _growth(preparer)
    everything = sum(shard.size for shard in shards)
    waiting = sum(_waiting(lane, ordering, preparer.has_met_whole_files()) for lane in ordering.lanes)
    held = min(everything, 2 * ordering.window_size + waiting)
    tables = held / everything * len(shards) * TABLE_OVERHEAD
    notes = _NOTES + 400 * sum(len(shard.files) for shard in shards if shard.index == 0)
    return int((held * growth + tables) * _MARGIN + notes + max(download_size(shard.files) for shard in shards))


def prepared_size(ordering: Ordering, preparer: Preparer) -> int:
    """Of the whole corpus, judged by the shards that `preparer` has met."""
    return int(sum(shard.size for shard in ordering.shards) * _growth(preparer))


def _growth(preparer: Preparer) -> float:
    stored, prepared = map(sum, zip((0, 0), *preparer.measured.values(), strict=True))
    return prepared / stored if prepared else _ASSUMED_GROWTH


def _waiting(lane: Sequence[Shard], ordering: Ordering, also_local: bool) -> float:
    """The stored bytes of a lane that are prepared and lie outside the two windows."""
    whole = [shard for shard in lane if shard.count > 1 and (also_local or isinstance(shard.files[0], RemoteFile))]
    rest_of_file = max((shard.size * (shard.count - 1) for shard in whole), default=0)
    in_hand = max(shard.size for shard in lane) * (1 if lane[0].lane is None else 2 * ordering.group(lane))
    return min(sum(shard.size for shard in lane), rest_of_file + in_hand + (ordering.overlap(lane) if whole else 0))
