"""The logits of a model that judges whole sequences, for the sequences of a packed row.

Such a model pools its body's states over a row, and applies its head. So the body runs on the packed row, each
sequence is pooled here, and the model runs once more with a body that only hands over those states. That serves every
head, however many layers it has, if a probe finds that it pools in one of the usual ways.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.modeling import lockstep
from lightning_llm.modeling.fake import is_faking
from lightning_llm.modeling.packed.attention import Unsupported
from lightning_llm.modeling.packed.forward import Runner
from lightning_llm.modeling.packed.outputs import HiddenStates, Pooling
from lightning_llm.modeling.packed.probe import failure_of, tolerance_of
from lightning_llm.modeling.packed.segments import Row, padded_batches
from lightning_llm.modeling.state import evaluating, overridden, quiet, seeded
from lightning_llm.modeling.transfer import send, send_ahead

_LENGTH = 6


class _Body(NamedTuple):
    """The class of a body's output, and whether that holds BERT's pooled state too."""

    output: type
    has_pooler: bool


class _Route(NamedTuple):
    pooling: Pooling | None = None
    body: _Body | None = None
    padded: bool = False


class Classifier:
    """Build it once the model is on its device. `fallback` says why its rows cannot be packed, if they cannot."""

    def __init__(self, model: PreTrainedModel, dropout: bool) -> None:
        self._model, self._runner = model, Runner(model, dropout)
        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False), quiet():
            self._route = lockstep.on_whole(model, _probe)
        way = "in padded batches" if self._route.padded else "one by one"
        slower = f"{type(model).__name__}: sequences run {way}, as its head pools them in a way of its own."
        self.fallback = None if self._route.pooling else slower

    def logits(self, row: Row, types: Tensor | None, states_of: Callable[[], HiddenStates]) -> Tensor:
        """[sequences, labels], in float32 or more. `states_of` runs the body on the row."""
        pooling, body, _ = self._route
        if pooling is None or body is None:
            logits = self._unpacked(row, types)
        else:
            states = states_of()
            pooled = self._at_last_tokens(row, states) if pooling == "last" else states.pooled(pooling)
            logits = _through_head(self._runner, body, pooled[:, None])
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _at_last_tokens(self, row: Row, states: HiddenStates) -> Tensor:
        """transformers reads a decoder at the last token that is not its padding, which is often its EOS too."""
        ids, pad = row[0][0], _padding_of(self._model)
        places = torch.arange(len(ids))
        ends = torch.tensor(row[3]).cumsum(0)
        latest = places if pad is None else places.where(ids != pad, 0).cummax(0).values
        chosen = latest[ends - 1].maximum(ends - torch.tensor(row[3]))
        return states.of_tokens.index_select(0, send(chosen, states.of_tokens.device))

    def _unpacked(self, row: Row, types: Tensor | None) -> Tensor:
        planned = list(padded_batches(row[3]) if self._route.padded else padded_batches(row[3], most_padding=0))
        # The ranks of a sharded model make equally many passes.
        spare = lockstep.most(self._model, len(planned)) - len(planned)
        parts = []
        for index, real in planned + planned[-1:] * spare:
            inputs = _padded(self._model, row[0][0, index], real)
            inputs |= {} if types is None else {"token_type_ids": types[0, index]}
            parts.append(self._runner(send_ahead(inputs, self._model.device)).logits)
        order = torch.cat([index[:, 0] for index, _ in planned]).argsort()
        return torch.cat(parts).index_select(0, send(order, self._model.device))


def _padding_of(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _padded(model: PreTrainedModel, ids: Tensor, real: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids.where(real, _padding_of(model) or 0), "attention_mask": real.long()}


def _through_head(runner: Runner, body: _Body, states: Tensor) -> Tensor:
    """The model's logits if its body gave `states` [sequences, length, width]."""
    inner: Any = runner.model.base_model

    def handing_over(*_: object, **__: object) -> Any:
        if not body.has_pooler:
            return body.output(last_hidden_state=states)
        # ALBERT's pooler is a bare linear layer.
        is_bare = hasattr(inner, "pooler_activation")
        pooled = inner.pooler_activation(inner.pooler(states[:, 0])) if is_bare else inner.pooler(states)
        return body.output(last_hidden_state=states, pooler_output=pooled)

    real = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    with overridden([(inner, "forward", handing_over)]):
        logits: Tensor = runner({"input_ids": real * (_padding_of(runner.model) == 0), "attention_mask": real}).logits
    return logits


def _probe(model: PreTrainedModel) -> _Route:
    config, runner, routes = model.config.get_text_config(), Runner(model), []
    ids = torch.arange(_LENGTH)[None] + config.vocab_size // 4
    # BART and T5 judge a sequence at its EOS.
    ids[0, -1] = config.eos_token_id if model.config.is_encoder_decoder else ids[0, -1]

    def is_close(found: Tensor, expected: Tensor) -> bool:
        return bool((found.float() - expected.float()).norm() <= tolerance_of(model) * expected.float().norm())

    def check_pooling() -> None:
        outputs: list[Any] = []
        with model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            own = runner({"input_ids": ids.to(model.device)}).logits
        body = _Body(type(outputs[0]), outputs[0].get("pooler_output") is not None)
        # A body's states may be much alike, so the poolings are told apart on states of our own.
        planted = torch.randn(16, *outputs[0][0].shape[1:]).to(outputs[0][0])
        states, expected = (
            HiddenStates(planted.flatten(0, 1), [_LENGTH] * 16, None),
            _through_head(runner, body, planted),
        )
        results = {way: _through_head(runner, body, states.pooled(way)[:, None]) for way in get_args(Pooling)}
        fitting = [
            way for way, found in results.items() if is_close(found - found.mean(0), expected - expected.mean(0))
        ]
        # On fake tensors all of them fit, and they take the same memory.
        fitting = fitting[:1] if is_faking() else fitting
        if len(fitting) != 1 or not is_close(_through_head(runner, body, outputs[0][0]), own):
            raise Unsupported("no pooling fits")
        routes.append(_Route(fitting[0], body))

    def check_padding() -> None:
        real = torch.arange(_LENGTH + 2)[None] < _LENGTH
        inputs = _padded(model, torch.cat([ids, ids[:, :2]], 1), real)
        found = runner({name: values.repeat(2, 1).to(model.device) for name, values in inputs.items()}).logits
        routes.append(_Route(padded=is_close(found[:1], runner({"input_ids": ids.to(model.device)}).logits)))

    with torch.no_grad(), seeded(0, model.device), evaluating(model):
        if failure_of(check_pooling):
            failure_of(check_padding)
    return routes[0] if routes else _Route()
