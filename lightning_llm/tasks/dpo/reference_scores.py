"""The reference's log-probabilities of each pair, computed once in a run."""

from itertools import chain, compress
from typing import Any

import torch
import xxhash
from torch import Tensor

from lightning_llm.core.module.packed import Reference
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.packed.segments import Row, row_of
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.batch_info import info_of
from lightning_llm.runtime.distributed import of_all_ranks

_Scores = dict[int, list[float]]
"""The log-probabilities of the chosen and the rejected answer, by a hash of the pair."""


class ReferenceScores:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._known: _Scores = {}
        self._unshared: _Scores = {}
        self._unread: list[tuple[list[int], Tensor]] = []

    def of(self, batch: Any, device: torch.device) -> Tensor:
        """Shape [pairs, 2]. The reference runs only on pairs that it has not seen."""
        if (info := info_of(batch)) and info.is_trial:
            return self._reference.log_probs(batch).of_sequences.view(-1, 2).float()
        keys = _pair_keys(row := row_of(batch))
        is_new = [key not in self._known for key in keys]
        scores = send(torch.tensor([self._known.get(key, [0.0, 0.0]) for key in keys], dtype=torch.float32), device)
        if any(is_new) or lockstep.is_sharded(self._reference.model):
            # A rank that knows all its pairs still takes part in a sharded model's pass.
            wanted = is_new if any(is_new) else [True, *is_new[1:]]
            found = self._reference.log_probs(_select(row, batch["shared"], wanted)).of_sequences.view(-1, 2).float()
            self._unread.append((list(compress(keys, wanted)), found))
            scores.index_copy_(0, send(torch.tensor(wanted).nonzero().flatten(), device), found)
        return scores

    def read(self) -> None:
        """New scores wait on the device until no step is under way, which a read would stall."""
        if self._unread:
            keys, scores = zip(*self._unread, strict=True)
            read = dict(zip(chain(*keys), torch.cat(scores).tolist(), strict=True))
            self._known |= read
            self._unshared |= read
            self._unread = []

    def share(self, world_size: int) -> None:
        """A pair may fall to any rank in the next epoch, so the ranks pool their scores."""
        self.read()
        for scores in of_all_ranks(self._unshared, world_size):
            self._known |= scores
        self._unshared = {}


def _pair_keys(row: Row) -> list[int]:
    *tensors, lengths = row
    sizes = [chosen + rejected for chosen, rejected in zip(lengths[::2], lengths[1::2], strict=True)]
    return [xxhash.xxh3_128_intdigest(pair.numpy().tobytes()) for pair in torch.cat(tensors).split(sizes, 1)]


def _select(row: Row, shared: list[int], pairs: list[bool]) -> dict[str, Any]:
    """A batch of some of a row's pairs."""
    ids, positions, labels, lengths = row
    sides = [wanted for wanted in pairs for _ in range(2)]
    kept = torch.tensor(sides).repeat_interleave(torch.tensor(lengths))
    batch = {"input_ids": ids[:, kept], "position_ids": positions[:, kept], "labels": labels[:, kept]}
    return batch | {"shared": list(compress(shared, sides))}
