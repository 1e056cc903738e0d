"""The loss of a causal language model on a packed row, by the fastest route that gives the model's own result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from lightning_llm.modeling.attention import PackedMask
from lightning_llm.modeling.forward import Runner, at_rows, feeding, padded_batches
from lightning_llm.modeling.head import fused_cross_entropy, fused_log_probs
from lightning_llm.modeling.probe import probe
from lightning_llm.modeling.segments import IGNORED, Segments, pack_padded, share_prompts

__all__ = ["CausalLM", "CausalLoss", "LogProbs", "pack_padded"]


class CausalLoss(NamedTuple):
    """One micro-batch: summed cross-entropy, its number of targets, the unscaled balancing loss, and argmax hits."""

    total: Tensor
    targets: Tensor
    aux: Tensor | None
    correct: Tensor | None = None


class LogProbs(NamedTuple):
    """Each label's log-probability at the label's own place in the row [T], else 0; and the unscaled balancing loss."""

    of_tokens: Tensor
    aux: Tensor | None


class _Pass(NamedTuple):
    """One forward pass at the `places` that predict a label: hidden states for the fused head, or else logits."""

    states: Tensor
    targets: Tensor
    places: Tensor
    aux: Tensor | None


class CausalLM:
    """Computes the loss of `model`, which stays an ordinary transformers model between calls.

    Build it once the model is on its device and has its final layers. `fallback` is None on the full fast path, and
    otherwise one line that says what is slower and why. With `scoring`, dropout is off whatever the model's mode, and
    sequences may share their prompts.
    """

    def __init__(self, model: PreTrainedModel, torch_compile: bool = False, scoring: bool = False) -> None:
        self.model = model
        self._runner = Runner(model, dropout=not scoring)
        self.route = probe(model, self._runner, sharing=scoring)
        notes = list(self.route.notes)
        if torch_compile and not self._runner.compile():
            notes.append("torch_compile has no effect, as it has no standard transformers layers")
        self.fallback = f"{type(model).__name__}: {'; '.join(notes)}." if notes else None
        self.default_aux_coef = _aux_coefficient(model) if self.route.balanced else 0.0

    def loss(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        lengths: Sequence[int],
        count_correct: bool = False,
    ) -> CausalLoss:
        """The loss of sequences that lie end to end in tensors [1, T]. Labels are unshifted, and -100 is ignored."""
        states, targets, _, aux = self._pass(input_ids, position_ids, labels, lengths)
        if self.route.transform is None:
            total = functional.cross_entropy(states.float(), targets, reduction="sum")
            correct = (states.argmax(1) == targets).sum() if count_correct else None
        else:
            head = self.model.get_output_embeddings()
            total, correct = fused_cross_entropy(states, head, targets, self.route.transform, count_correct)
        return CausalLoss(total, targets.new_full((), len(targets)), aux, correct)

    def log_probs(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        lengths: Sequence[int],
        shared: Sequence[int] = (),
    ) -> LogProbs:
        """The same row, token by token. `shared` counts each sequence's leading tokens that need no computing.

        They equal those of the last sequence before it that shares none, and none of them predicts a label.
        """
        shared = shared if self.route.shares_prompts else ()
        states, targets, places, aux = self._pass(input_ids, position_ids, labels, lengths, shared)
        if self.route.transform is None:
            values = -functional.cross_entropy(states.float(), targets, reduction="none")
        else:
            values = fused_log_probs(states, self.model.get_output_embeddings(), targets, self.route.transform)
        return LogProbs(values.new_zeros(input_ids.shape[1]).index_copy(0, places + 1, values), aux)

    def _pass(
        self, ids: Tensor, positions: Tensor, labels: Tensor, lengths: Sequence[int], shared: Sequence[int] = ()
    ) -> _Pass:
        if not ids.shape == positions.shape == labels.shape == (1, sum(lengths)):
            shapes = [list(tensor.shape) for tensor in (ids, positions, labels)]
            raise ValueError(f"The lengths call for tensors of shape [1, {sum(lengths)}], but they have {shapes}.")
        segments = Segments(lengths, ids.device)
        next_labels = segments.next_labels(labels)
        if not self.route.packed:
            return self._forward_padded(ids[0], positions[0], next_labels, segments)
        inputs = {"input_ids": ids, "position_ids": positions}
        if not any(shared):
            return self._forward(inputs, next_labels, PackedMask(segments, self.route.kernels))
        segments, kept = share_prompts(lengths, shared, ids.device)
        inputs = {name: row[:, kept] for name, row in inputs.items()}
        result = self._forward(inputs, next_labels[kept], PackedMask(segments, self.route.branch_kernels))
        return result._replace(places=kept[result.places])

    def _forward(self, inputs: dict[str, Any], next_labels: Tensor, mask: PackedMask | None = None) -> _Pass:
        rows = (next_labels != IGNORED).nonzero().flatten()
        if self.route.balanced:
            inputs = inputs | {"output_router_logits": True}
        head = self.model.get_output_embeddings()
        if self.route.transform is not None:
            with feeding(head, lambda hidden: hidden.detach()[:, :0]) as collected:
                output = self._runner(inputs, mask)
            states = at_rows(collected[0], rows)
        elif self.route.selects_rows:
            with feeding(head, lambda hidden: at_rows(hidden, rows)[None]):
                output = self._runner(inputs, mask)
            states = output.logits.squeeze(0)
        else:
            output = self._runner(inputs, mask)
            states = at_rows(output.logits, rows)
        return _Pass(states, next_labels[rows], rows, output.aux_loss if self.route.balanced else None)

    def _forward_padded(self, ids: Tensor, positions: Tensor, next_labels: Tensor, segments: Segments) -> _Pass:
        if not self.route.padded:
            batches = padded_batches(segments.lengths, ids.device, most_padding=0)
        elif self.route.balanced:
            # A balancing loss is not a sum over sequences, so the model must see them all at once.
            batches = padded_batches(segments.lengths, ids.device, most_padding=torch.inf)
        else:
            batches = padded_batches(segments.lengths, ids.device)
        passes, balancing = [], []
        for index, real in batches:
            inputs = {"input_ids": ids[index]}
            if self.route.padded:
                inputs["attention_mask"] = real.long()
            if self.route.takes_positions:
                inputs["position_ids"] = positions[index]
            # Padding repeats a sequence's last position, which has no label.
            part = self._forward(inputs, next_labels[index].flatten())
            passes.append((part.states, part.targets, index.flatten()[part.places]))
            if part.aux is not None:
                balancing.append(part.aux * (real.sum() / len(ids)))
        states, targets, places = map(torch.cat, zip(*passes, strict=True))
        return _Pass(states, targets, places, torch.stack(balancing).sum() if balancing else None)


def _aux_coefficient(model: PreTrainedModel) -> float:
    config = model.config.get_text_config()
    for owner, name in ((config, "router_aux_loss_coef"), (config, "aux_loss_coef"), (model, "router_aux_loss_coef")):
        if (coefficient := getattr(owner, name, None)) is not None:
            return float(coefficient)
    return float(getattr(getattr(config, "ffn_config", None), "moe_loss_weight", 0.0))
