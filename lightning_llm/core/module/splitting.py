"""Cutting a micro-batch between its sequences, into two whose sums add up to its own."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from lightning_llm.data.stream import Piece
from lightning_llm.modeling.transfer import on_host
from lightning_llm.runtime.batch_info import BatchInfo, info_of

# Only a part has this key.
_PIECES = "own_pieces"


class _Uncuttable(Exception):
    """A value of the batch has no known relation to its sequences."""


def planned_counts(batch: Mapping[str, Any], info: BatchInfo) -> dict[str, Any]:
    """The plan's `targets` and `tokens`, unless the batch has its own `num_targets` and `num_tokens`."""
    return {name: batch.get(f"num_{name}", getattr(info.micro_batch, name)) for name in ("targets", "tokens")}


def pieces_of(batch: Mapping[str, Any], info: BatchInfo) -> Sequence[Piece]:
    """The pieces of records in a batch, or in a part of one."""
    pieces: Sequence[Piece] = batch.get(_PIECES, info.micro_batch.pieces)
    return pieces


def halves(batch: Any) -> list[Any]:
    """Of a packed row, or of padded rows. There are none if it is one record, or holds what cannot be cut."""
    values = batch.values() if isinstance(batch, Mapping) else ()
    if not (tensors := [value for value in values if isinstance(value, Tensor) and value.ndim]):
        return []
    is_row = isinstance(positions := batch.get("position_ids"), Tensor) and positions.shape[:-1] == (1,)
    try:
        if is_row and len(batch.get("input_ids", positions)) == 1:
            return _halves_of_row(batch)
        rows = len(batch.get("input_ids", tensors[0]))
        group = _group_size(batch, rows)
        first = rows // group // 2
        cuts = {rows // group: first, rows: first * group}
        return _cut(batch, cuts, None, first * group / rows) if first else []
    except _Uncuttable:
        return []


def _halves_of_row(batch: Mapping[str, Any]) -> list[Any]:
    """A record's sequences, such as a pair, stay together, and so do those that share a prompt.

    Where records differ in their number of sequences, the batch's `sequence_counts` has each one's.
    """
    positions = on_host(batch["position_ids"])[0]
    starts = [0, *((positions.diff() <= 0).nonzero().flatten() + 1).tolist()]
    if "sequence_counts" in batch:
        firsts = [0, *accumulate(batch["sequence_counts"][:-1])]
    else:
        firsts = list(range(0, len(starts), _group_size(batch, len(starts))))
    shared, tokens = batch.get("shared") or [0] * len(starts), len(positions)
    if not (places := [place for place in firsts[1:] if not shared[place]]):
        return []
    place = min(places, key=lambda place: abs(2 * starts[place] - tokens))
    cuts = {len(firsts): firsts.index(place), len(starts): place, tokens: starts[place]}
    return _cut(batch, cuts, tokens, starts[place] / tokens)


def _group_size(batch: Mapping[str, Any], sequences: int) -> int:
    """The sequences of each record. A `collate` that makes others than its `roles` say may have paired them."""
    if (info := info_of(batch)) is None:
        return 1
    if _PIECES not in batch and sequences / info.sequences_a_record not in (info.records, info.pieces):
        raise _Uncuttable
    return info.sequences_a_record


def _cut(batch: Mapping[str, Any], cuts: Mapping[int, int], tokens: int | None, share: float) -> list[Any]:
    """`cuts` says where to cut a value of each length. The first half has `share` of the plan's counts."""

    def parts_of(value: Any) -> tuple[Any, Any]:
        if isinstance(value, Tensor) and tokens and value.shape[:2] == (1, tokens):
            return value[:, : cuts[tokens]], value[:, cuts[tokens] :]
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            if len(value) not in cuts:
                raise _Uncuttable
            return value[: cuts[len(value)]], value[cuts[len(value)] :]
        if isinstance(value, Mapping):
            return _unzipped({name: parts_of(inner) for name, inner in value.items()})
        return value, value

    parts = {name: parts_of(value) for name, value in batch.items() if name != _PIECES}
    if (info := info_of(batch)) is not None:
        counts = planned_counts(batch, info).items()
        parts |= {f"num_{name}": (first := round(count * share), count - first) for name, count in counts}
        pieces = pieces_of(batch, info)
        parts[_PIECES] = parts_of(pieces) if len(pieces) in cuts else ((), ())
    return list(_unzipped(parts))


def _unzipped(parts: Mapping[str, tuple[Any, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    return {name: first for name, (first, _) in parts.items()}, {name: last for name, (_, last) in parts.items()}
