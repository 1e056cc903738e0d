"""Where the sequences of a packed row lie, and how a padded batch becomes such a row."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from lightning_llm.data.dataset import IGNORE
from lightning_llm.errors import UserError
from lightning_llm.modeling.transfer import on_host, send

# A padded batch holds at most this many places for each real token.
_MOST_PADDING = 1.25

Row = tuple[Tensor, Tensor, Tensor, Sequence[int]]
"""Sequences end to end: `input_ids`, `position_ids` and `labels` of shape [1, T] on the host, and their lengths."""


class Segments:
    """Sequences that lie end to end in one row. Each attends only to itself: if `causal`, only to its past.

    A segment with a `shared` count is a branch: it also attends to that many leading tokens of its trunk, the last
    segment before it that has none. That is how several answers use one copy of their prompt.

    This is not a tuple, because torch.compile would look inside one and compile again for each set of lengths.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, shared: Sequence[int] = (), causal: bool = True
    ) -> None:
        self.causal = causal
        self.lengths = [length for length in lengths if length]
        self.shared = list(shared) if any(shared) else []
        self.device = device

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """Count and length of each stretch of equally long neighbours. A stretch is a batch without a copy."""
        return [(len(list(run)), length) for length, run in groupby(self.lengths)]

    @cached_property
    def offsets(self) -> Tensor:
        """Each segment's start and the row's end, as variable-length kernels take them."""
        return send(torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32), self.device)

    @cached_property
    def keys(self) -> "Segments":
        """The segments of the keys, in which each branch has its own copy of what it shares."""
        sizes = [own + shared for own, shared in zip(self.lengths, self.shared, strict=False)]
        return Segments(sizes, self.device) if sizes else self

    @cached_property
    def key_places(self) -> Tensor:
        """Where in the row each token of `keys` comes from."""
        return send(torch.cat(self._keys_of_each), self.device)

    @cached_property
    def _keys_of_each(self) -> list[Tensor]:
        own = torch.arange(sum(self.lengths)).split(self.lengths)
        # The number of each segment's trunk, which is its own unless it is a branch.
        trunks = accumulate((0 if size else number for number, size in enumerate(self.shared)), max)
        spans = zip(own, trunks, self.shared, strict=True)
        return [torch.cat([own[trunk][:size], places]) for places, trunk, size in spans]

    @cached_property
    def by_shape(self) -> tuple[Tensor, Tensor, Tensor, list[tuple[int, int, int]]]:
        """Segments with equally many queries and keys brought together, so that each lot is one batch.

        The places in the row of the sorted queries and keys, the way back, and each lot's count, queries and keys.
        """
        shapes = list(zip(self.lengths, self.keys.lengths, strict=True))
        order = sorted(range(len(shapes)), key=shapes.__getitem__)
        of_each = torch.arange(sum(self.lengths)).split(self.lengths), self._keys_of_each
        queries, keys = (torch.cat([places[number] for number in order]) for places in of_each)
        lots = [(len(list(lot)), *shape) for shape, lot in groupby(shapes[number] for number in order)]
        return send(queries, self.device), send(keys, self.device), send(queries.argsort(), self.device), lots

    def chunked(self, size: int) -> "Segments":
        """Every segment cut into pieces of `size`, counted from its own start."""
        pieces = [min(size, length - start) for length in self.lengths for start in range(0, length, size)]
        return Segments(pieces, self.device)

    def next_labels(self, labels: Tensor) -> Tensor:
        """What each position predicts, shape [T], on the host. The last position of a segment predicts nothing."""
        return labels.flatten().roll(-1).long().index_fill_(0, torch.tensor(self.lengths).cumsum(0) - 1, IGNORE)


def share_prompts(lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> tuple[Segments, Tensor]:
    """The segments of a row of whole sequences without their `shared` leading tokens, and the places that stay."""
    whole = torch.arange(sum(lengths)).split(list(lengths))
    kept = [places[size:] for places, size in zip(whole, shared, strict=True)]
    return Segments(list(map(len, kept)), device, shared), torch.cat(kept)


def shared_starts(sequences: Sequence[Tensor]) -> list[int]:
    """For `share_prompts`: the leading tokens that each sequence has in common with its trunk, short of its last.

    A sequence becomes a trunk itself where it has much more in common with the next than with the present one.
    """

    def common(first: Tensor, second: Tensor) -> int:
        size = min(len(first), len(second) - 1)
        return int((first[:size] == second[:size]).cumprod(0).sum())

    shared, trunk = [0], sequences[0]
    for number, own in enumerate(sequences[1:], 1):
        size, following = common(trunk, own), sequences[number + 1 : number + 2]
        shared.append(0 if following and common(own, following[0]) > 2 * size else size)
        trunk = trunk if shared[-1] else own
    return shared


def padded_batches(lengths: Sequence[int], most_padding: float = _MOST_PADDING) -> Iterator[tuple[Tensor, Tensor]]:
    """Group the sequences of a row by length. Yields indices into the row and which of them are real, both [B, L].

    Padding goes on the right, where no causal layer can see it, and repeats the sequence's last token.
    """
    spans = sorted(zip(lengths, accumulate(lengths, initial=0), strict=False), reverse=True)
    groups: list[list[tuple[int, int]]] = []
    tokens = 0
    for length, start in spans:
        if not groups or groups[-1][0][0] * (len(groups[-1]) + 1) > most_padding * (tokens + length):
            groups.append([])
            tokens = 0
        groups[-1].append((length, start))
        tokens += length
    for group in groups:
        sizes, starts = torch.tensor(group).T[:, :, None]
        places = torch.arange(group[0][0])
        yield starts + torch.minimum(places, sizes - 1), places < sizes


def pack_padded(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> Row:
    """Turn a batch [B, L], padded on either side, into `input_ids`, `position_ids`, `labels` [1, T] and lengths.

    Without labels every real token is one. A sequence starts at each row, and wherever `position_ids` do not
    rise. A batch of nothing but padding becomes a filler of two tokens without a label.
    """
    _check_shapes(input_ids, attention_mask=attention_mask, labels=labels, position_ids=position_ids)
    input_ids = on_host(input_ids)
    attention_mask, labels, position_ids = (
        None if tensor is None else on_host(tensor) for tensor in (attention_mask, labels, position_ids)
    )
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    if not real.any():
        filler = torch.zeros(1, 2, dtype=torch.long)
        return filler, torch.arange(2)[None], torch.full_like(filler, IGNORE), [2]
    place_in_row = real.cumsum(1) - 1
    positions = (place_in_row if position_ids is None else position_ids.expand_as(input_ids))[real].long()
    starts = place_in_row[real] == 0
    starts[1:] |= positions[1:] <= positions[:-1]
    edges = [*starts.nonzero().flatten().tolist(), len(positions)]
    targets = input_ids if labels is None else labels
    lengths = [end - start for start, end in pairwise(edges)]
    return input_ids[real].long()[None], positions[None], targets[real].long()[None], lengths


def row_of(batch: Mapping[str, Tensor]) -> Row:
    """A batch, padded or already packed, as `pack_padded` gives it."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        found = ", ".join(map(str, batch)) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise UserError(f"A batch must be a dict with input_ids, but the data gives {found or 'an empty one'}.")
    return pack_padded(batch["input_ids"], batch.get("attention_mask"), batch.get("labels"), batch.get("position_ids"))


def token_types_of(batch: Mapping[str, Tensor]) -> Tensor | None:
    """Which sentence of a pair each token of `row_of` belongs to, if any is not the first's."""
    if (types := batch.get("token_type_ids")) is None:
        return None
    _check_shapes(batch["input_ids"], token_type_ids=types)
    packed = pack_padded(types, batch.get("attention_mask"))[0]
    return packed if packed.any() else None


def weights_of(batch: Mapping[str, Tensor], weights: Tensor | None, lengths: Sequence[int]) -> Tensor | None:
    """One weight for each token of `row_of`, from one for each of its sequences or for each token of the batch."""
    if weights is None:
        return None
    if weights.requires_grad:
        raise UserError("The weights of a loss get no gradient. Detach them, or multiply packed.log_probs by them.")
    if weights.numel() == batch["input_ids"].numel():
        mask = batch.get("attention_mask")
        places = torch.arange(weights.numel()) if mask is None else on_host(mask).flatten().nonzero().flatten()
    elif weights.numel() == len(lengths):
        places = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    else:
        raise UserError(
            f"There are {weights.numel():,} weights, but the batch has {len(lengths):,} sequences and "
            f"{batch['input_ids'].numel():,} tokens. Give one for each of either."
        )
    return weights.flatten().index_select(0, send(places, weights.device))


def _check_shapes(input_ids: Tensor, **others: Tensor | None) -> None:
    if input_ids.ndim != 2:
        raise UserError(f"input_ids has shape {list(input_ids.shape)}, but a batch must be [rows, tokens].")
    for name, tensor in others.items():
        if tensor is None or tensor.shape == input_ids.shape:
            continue
        if name != "position_ids" or tensor.shape != (1, input_ids.shape[1]):
            raise UserError(
                f"{name} has shape {list(tensor.shape)}, but input_ids has {list(input_ids.shape)}. They must be equal."
            )
