"""Direct preference optimisation and its relatives."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.core.module.causal import Sums, default_rate
from lightning_llm.core.module.reference import ReferenceModule
from lightning_llm.data.dataset import IGNORE
from lightning_llm.errors import UserError
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.packed.segments import Row, row_of
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.distributed import of_all_ranks
from lightning_llm.tasks.mlm_data import MLMDataModule
from lightning_llm.tasks.preference import LossType, PreferenceLoss

_Scores = dict[int, list[float]]
"""The reference's log-probabilities of the chosen and the rejected answer, by a hash of the pair."""


class DPOModule(ReferenceModule):
    """Raises the likelihood of chosen answers over rejected ones, with dropout off. Each pair counts once.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        ref_model: A Hub name or a folder. Default: `model` as it is before training.
        loss_type: `sigmoid`, `hinge`, `ipo` (on per-token means, as in TRL), `ipo_sum` (on sums), or without a
            reference `simpo` or `orpo`.
        beta: How strongly the policy is held to the reference. For `simpo` the scale of a reward, usually 2 or more;
            for `orpo` the weight of the odds ratio.
        label_smoothing: The share of preferences that are taken to be wrong. For `sigmoid` and `simpo`.
        nll_loss_coef: The weight of the chosen answer's per-token NLL. It adds to the 1 that `orpo` has.
        simpo_gamma: The margin of reward that `simpo` aims for.
        learning_rate: The peak rate. Default with the default optimiser: 1e-6, or 1e-5 with `lora`.
    """

    _chats = True
    _unfit_data = (MLMDataModule,)

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        ref_model: str | Path | None = None,
        loss_type: LossType = "sigmoid",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        nll_loss_coef: float = 0.0,
        simpo_gamma: float = 0.5,
        learning_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        learning_rate = default_rate(learning_rate, kwargs, full=1e-6, lora=1e-5)
        loss = PreferenceLoss(loss_type, beta, label_smoothing, nll_loss_coef, simpo_gamma)
        if ref_model is not None and not loss.needs_reference:
            raise UserError(f"ref_model is set, but {loss_type} uses no reference. Set it to null.")
        super().__init__(model, learning_rate=learning_rate, **kwargs)
        self._loss = loss
        if loss.needs_reference:
            self._use_reference(ref_model)
        self._known: _Scores = {}
        self._unshared: _Scores = {}
        self._unread: list[tuple[list[int], Tensor]] = []

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        if "shared" not in batch:
            raise UserError("DPOModule needs batches of pairs. Give it a DPODataModule.")
        row, shared = row_of(batch), batch["shared"]
        _, _, labels, lengths = row
        # The reference goes first, so that its buffers never add to the policy's activations.
        reference = self._reference_scores(row, shared) if self._loss.needs_reference else None
        policy = self._fast_path(scoring=True).log_probs(*row, shared)
        answers = send(_by_side(labels[0] != IGNORE, lengths), policy.of_tokens.device)
        of_pairs = self._loss(_by_side(policy.of_tokens, lengths), reference, answers)
        sums: Sums = {name: values.sum() for name, values in of_pairs.items()}
        return self._with_balancing(sums | {"targets": len(lengths) // 2}, policy.aux)

    def on_train_epoch_end(self) -> None:
        """A pair may fall to any rank in the next epoch, so the ranks pool what the reference said."""
        self._read_scores()
        for scores in of_all_ranks(self._unshared, self.trainer.world_size):
            self._known |= scores
        self._unshared = {}

    def on_validation_epoch_end(self) -> None:
        self._read_scores()
        super().on_validation_epoch_end()

    def _redraw(self, seed: int) -> None:
        self._known, self._unshared, self._unread = {}, {}, []
        super()._redraw(seed)

    def _reference_scores(self, row: Row, shared: Sequence[int]) -> Tensor:
        """[pairs, 2]. The reference runs only on pairs that it has not seen."""
        reference, keys = self._built_reference(), _pair_keys(row)
        is_new = [key not in self._known for key in keys]
        known = [self._known.get(key, [0.0, 0.0]) for key in keys]
        scores = send(torch.tensor(known, dtype=torch.float32), self.device)
        if any(is_new) or lockstep.is_sharded(reference.model):
            # A rank that knows all its pairs still takes part in a sharded model's pass.
            wanted = [new for new in (is_new if any(is_new) else [True, *is_new[1:]]) for _ in range(2)]
            part = _select(row, wanted)
            found = _by_side(reference.log_probs(part, list(compress(shared, wanted)), self), part[3]).float()
            self._unread.append((list(compress(keys, wanted[::2])), found))
            scores.index_copy_(0, send(torch.tensor(wanted[::2]).nonzero().flatten(), self.device), found)
        return scores

    def _read_scores(self) -> None:
        """They wait on the device until no step is under way, which a read would stall."""
        if self._unread:
            keys, scores = zip(*self._unread, strict=True)
            read = dict(zip(chain(*keys), torch.cat(scores).tolist(), strict=True))
            self._known |= read
            self._unshared |= read
            self._unread = []


def _by_side(of_tokens: Tensor, lengths: list[int]) -> Tensor:
    """Sums over each sequence of a row, as [pairs, 2]."""
    return torch.stack([part.sum() for part in of_tokens.split(lengths)]).view(-1, 2)


def _pair_keys(row: Row) -> list[int]:
    *tensors, lengths = row
    sizes = [chosen + rejected for chosen, rejected in zip(lengths[::2], lengths[1::2], strict=True)]
    return [xxhash.xxh3_128_intdigest(pair.numpy().tobytes()) for pair in torch.cat(tensors).split(sizes, 1)]


def _select(row: Row, wanted: list[bool]) -> Row:
    ids, positions, labels, lengths = row
    kept = torch.tensor(wanted).repeat_interleave(torch.tensor(lengths))
    return ids[:, kept], positions[:, kept], labels[:, kept], list(compress(lengths, wanted))
