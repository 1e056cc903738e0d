"""A language model on a packed row, by the fastest route that gives the model's own result."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from lightning_llm.data.dataset import IGNORE
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.packed import head
from lightning_llm.modeling.packed.attention import PackedMask
from lightning_llm.modeling.packed.chunked_loss import Head, Teaching
from lightning_llm.modeling.packed.flops import Cost
from lightning_llm.modeling.packed.forward import Runner, at_rows, feeding, narrowing
from lightning_llm.modeling.packed.outputs import HiddenStates, LogProbs, Loss, Pass, joined
from lightning_llm.modeling.packed.probe import probe
from lightning_llm.modeling.packed.reverse_kl import plain_reverse_kl
from lightning_llm.modeling.packed.segments import Row, Segments, padded_batches, share_prompts
from lightning_llm.modeling.precision import product_dtype
from lightning_llm.modeling.transfer import on_host, send, send_ahead


class PackedModel:
    """Runs `model`, which stays an ordinary transformers model between calls.

    Build it once the model is on its device and has its final layers. `fallback` is None on the full fast path, and
    otherwise one line that says what is slower and why. With `scoring`, dropout is off whatever the model's mode, and
    sequences may share their prompts. With `states`, it gives `hidden_states` and nothing else, and the model may have
    any head or none. Rows come on the host, where their shapes cost the device no wait.
    """

    causal: ClassVar[bool]
    """Whether a position sees only its past and predicts the next label, or sees its sequence and predicts its own."""

    def __init__(
        self,
        model: PreTrainedModel,
        torch_compile: bool = False,
        scoring: bool = False,
        announce: Callable[[str], None] | None = None,
        states: bool = False,
    ) -> None:
        """`announce` is told, after the first pass that trains, which attention and which head it took."""
        self.model, self._announce = model, announce
        self._gives_states, self._has_dropout = states, not scoring
        self._runner = Runner(model, dropout=not scoring, states=states)
        self.route = probe(model, sharing=scoring, causal=self.causal, states=states)
        self.cost = Cost(model, self.route.attention, self.causal)
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        notes = list(self.route.notes)
        if torch_compile and not self._runner.compile():
            notes.append("torch_compile has no effect, as it has no standard transformers layers")
        self.fallback = f"{type(model).__name__}: {'; '.join(notes)}." if notes else None

    @property
    def default_aux_coef(self) -> float:
        """The weight that the model's own loss gives its balancing loss."""
        config = self.model.config.get_text_config()
        places: list[tuple[Any, str]] = [(config, "router_aux_loss_coef"), (config, "aux_loss_coef")]
        places += [(self.model, "router_aux_loss_coef"), (getattr(config, "ffn_config", None), "moe_loss_weight")]
        found = (getattr(owner, name, None) for owner, name in places)
        return float(next((value for value in found if value is not None), 0.0))

    def loss(
        self,
        row: Row,
        count_correct: bool = False,
        token_type_ids: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        smoothing: float = 0.0,
        teaching: Teaching | None = None,
    ) -> Loss:
        """The loss of a row's sequences. Labels are unshifted, and -100 is ignored.

        `weights` [T] lie at their labels' places.
        """
        found = self._pass(row, types=token_type_ids)
        states, targets, places, aux = found.in_order() if teaching else found
        if weights is not None:
            weights = send(weights, states.device).float().index_select(0, send(places + self.causal, states.device))
        if (transform := self.route.transform) is None:
            loss = head.soft_cross_entropy(states.float(), targets, teaching, count_correct, weights, smoothing)
        else:
            fused = states, self._linear(states), targets, transform, count_correct
            loss = head.fused_cross_entropy(*fused, weights=weights, smoothing=smoothing, teaching=teaching)
        return loss._replace(aux=aux, places=places + self.causal)

    def log_probs(
        self,
        row: Row,
        shared: Sequence[int] = (),
        temperature: float = 1.0,
        slopes: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        teaching: Teaching | None = None,
        kl_slopes: Tensor | None = None,
    ) -> LogProbs:
        """The same row, label by label. `shared` counts each sequence's leading tokens that need no computing.

        They equal those of the last sequence before it that shares none, and none of them predicts a label.
        `slopes`, one for each label, are as for `fused_log_probs`. So are `kl_slopes`, for the `kl` from a teacher.
        """
        shared = shared if self.route.shares_prompts else ()
        found = self._pass(row, shared, token_type_ids)
        states, targets, places, aux = found.in_order()
        if (transform := self.route.transform) is None:
            values = -functional.cross_entropy(states.float() / temperature, targets, reduction="none")
            kl = plain_reverse_kl(states.float(), teaching) if teaching else None
            return LogProbs(values, places + self.causal, row[3], aux, kl)

        def fused(given: Tensor | None, teaching: Teaching | None) -> Tensor:
            known, linear = None if given is None else send(given, states.device), self._linear(states)
            return head.fused_log_probs(states, linear, targets, transform.at(temperature), None, known, teaching)

        # Where only the teacher has a say, the labels' gradient is not formed.
        with torch.no_grad() if teaching and slopes is not None and not slopes.any() else nullcontext():
            values = fused(slopes, None)
        return LogProbs(values, places + self.causal, row[3], aux, -fused(kl_slopes, teaching) if teaching else None)

    def hidden_states(self, row: Row, shared: Sequence[int] = (), token_type_ids: Tensor | None = None) -> HiddenStates:
        """The last layer's state of every token. A token that is `shared` is computed once."""
        shared = shared if self.route.shares_prompts else ()
        ids, positions, _, lengths = row
        states, _, _, aux = self._pass((ids, positions, ids, lengths), shared, token_type_ids).in_order()
        if any(shared):
            states = states.index_select(0, share_prompts(lengths, shared, states.device)[0].key_places)
        return HiddenStates(states, lengths, aux)

    def _linear(self, states: Tensor) -> Head:
        return head.as_linear(self.model.get_output_embeddings(), states, self._has_dropout)

    def _predicted(self, segments: Segments, labels: Tensor) -> Tensor:
        """The label that each position predicts, shape [T]. Only positions that have one leave the model."""
        return segments.next_labels(labels) if self.causal and not self._gives_states else labels.flatten().long()

    def _pass(self, row: Row, shared: Sequence[int] = (), types: Tensor | None = None) -> Pass:
        ids, positions, labels, lengths = row
        if not ids.shape == positions.shape == labels.shape == (1, sum(lengths)):
            shapes = [list(tensor.shape) for tensor in (ids, positions, labels)]
            raise ValueError(f"The lengths call for tensors of shape [1, {sum(lengths)}], but they have {shapes}.")
        ids, positions, labels = map(on_host, (ids, positions, labels))
        segments = Segments(lengths, self.model.device, causal=self.causal)
        predicted = self._predicted(segments, labels)
        inputs = {"input_ids": ids}
        if self.route.packed or self.route.takes_positions:
            inputs["position_ids"] = positions + self.route.first_position
        if types is not None and self._takes_types:
            inputs["token_type_ids"] = types
        if not self.route.packed:
            result = self._forward_padded(inputs, predicted, segments)
        elif not any(shared):
            result = self._forward(inputs, predicted, PackedMask(segments, self.route.kernels, self.route.mixing))
        else:
            segments, kept = share_prompts(lengths, shared, segments.device)
            inputs = {name: values[:, kept] for name, values in inputs.items()}
            result = self._forward(inputs, predicted[kept], PackedMask(segments, self.route.branch_kernels))
            result = result._replace(places=kept[result.places])
        self.cost.add(segments, 0 if self._gives_states else len(result.places))
        return result

    def _forward(self, inputs: dict[str, Any], predicted: Tensor, mask: PackedMask | None = None) -> Pass:
        places, device = (predicted != IGNORE).nonzero().flatten(), self.model.device
        rows, targets = send(torch.stack([places, predicted[places]]), device)
        inputs = send_ahead(inputs, device)
        if self.route.balanced:
            inputs = inputs | {"output_router_logits": True}
        if self.route.narrows:
            with narrowing(self.model.base_model, rows):
                output, states = self._states(inputs, mask, torch.arange(len(rows), device=rows.device))
        else:
            output, states = self._states(inputs, mask, rows)
        if self._announce is not None and torch.is_grad_enabled():
            which = "its own" if self.route.transform is None else "the fused"
            self._announce(f"{self._attention_of(mask)} and {which} head")
            self._announce = None
        return Pass(states, targets, places, output.aux_loss if self.route.balanced else None)

    def _attention_of(self, mask: PackedMask | None) -> str:
        if mask is None:
            return "its own attention"
        dtype = product_dtype(self.model.device, self.model.dtype)
        kernels = dict.fromkeys(mask.kernels.get((shape, dtype)) for shape in mask.seen)
        ways = (f"by the {kernel.__name__} kernel" if kernel else "on each sequence in turn" for kernel in kernels)
        return f"packed attention {' or '.join(ways)}" if kernels else "no attention"

    def _states(self, inputs: dict[str, Any], mask: PackedMask | None, rows: Tensor) -> tuple[Any, Tensor]:
        """The model's output, and at `rows` the hidden states for the fused head, or else the logits."""
        layer = self.model.get_output_embeddings()
        if self.route.transform is not None:
            with feeding(layer, lambda hidden: hidden.detach()[:, :0]) as collected:
                return self._runner(inputs, mask), at_rows(collected[0], rows)
        if self.route.selects_rows:
            with feeding(layer, lambda hidden: at_rows(hidden, rows)[None]):
                output = self._runner(inputs, mask)
            return output, output.logits.squeeze(0)
        output = self._runner(inputs, mask)
        return output, at_rows(output.logits, rows)

    def _forward_padded(self, rows: dict[str, Tensor], predicted: Tensor, segments: Segments) -> Pass:
        ids = rows["input_ids"][0]
        if not self.route.padded:
            batches = padded_batches(segments.lengths, most_padding=0)
        elif self.route.balanced:
            # A balancing loss is not a sum over sequences, so the model must see them all at once.
            batches = padded_batches(segments.lengths, most_padding=torch.inf)
        else:
            batches = padded_batches(segments.lengths)
        planned = list(batches)
        # The ranks of a sharded model make equally many passes. A spare one has no targets.
        spare = lockstep.most(self.model, len(planned)) - len(planned)
        parts = []
        for number, (index, real) in enumerate(planned + planned[-1:] * spare):
            inputs = {name: row[0, index] for name, row in rows.items()}
            counted = real & (number < len(planned))
            if self.route.padded:
                inputs["attention_mask"] = real.long()
            part = self._forward(inputs, predicted[index].where(counted, IGNORE).flatten())
            parts.append((part._replace(places=index.flatten()[part.places]), int(counted.sum()) / len(ids)))
        return joined(parts)


class CausalLM(PackedModel):
    """Each position predicts the next label of its own sequence."""

    causal = True

    @torch.no_grad()
    def predictions(self, row: Row, chunk: int | None = None, shared: Sequence[int] = ()) -> Callable[[slice], Tensor]:
        """A function that gives the logits for a chunk of the row's labels, counted in their order."""
        states = self._pass(row, shared if self.route.shares_prompts else ()).in_order().states
        if self.route.transform is None:
            # A token that a model forbids would turn the divergence into 0 times infinity.
            return lambda rows: states[rows].float().clamp_min(-1e9)
        return head.chunked_logits(states, self._linear(states), self.route.transform, chunk)


class MaskedLM(PackedModel):
    """Each position sees its whole sequence, or its window of it, and predicts its own label."""

    causal = False
