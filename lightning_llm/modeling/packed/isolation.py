"""Whether a model's own forward pass keeps the sequences of a packed row apart. Only some do, by their positions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.lockstep import on_whole
from lightning_llm.modeling.packed.attention import Unsupported
from lightning_llm.modeling.packed.forward import Runner, tracing
from lightning_llm.modeling.packed.probe import failure_of
from lightning_llm.modeling.state import evaluating, quiet, seeded
from lightning_llm.modeling.transfer import on_host

_LEAK = "leak"
_USUAL = {"input_ids", "position_ids", "labels", "token_type_ids", "attention_mask", "num_items_in_batch"}


class _Call(NamedTuple):
    """What decides whether transformers looks for sequences in the positions."""

    has_mask: bool
    use_cache: bool | None


class Isolation:
    """Refuses a task that hands a packed row to a model in which its records would see each other."""

    def __init__(self) -> None:
        self._leaks: dict[_Call, bool] = {}

    @contextmanager
    def required(self, model: nn.Module, batch: Any) -> Iterator[None]:
        positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
        calls: list[_Call] = []

        def note(_: nn.Module, __: Any, given: dict[str, Any]) -> None:
            mask, tensors = given.get("attention_mask"), {name for name in given if isinstance(given[name], Tensor)}
            # A task that brings a mask of pairs, or boundaries for a kernel, has seen to it itself.
            if given.get("position_ids") is positions and tensors <= _USUAL and getattr(mask, "ndim", 2) == 2:
                calls.append(_Call(mask is not None, given.get("use_cache")))

        with model.register_forward_pre_hook(note, with_kwargs=True):
            yield
        for call in calls if isinstance(positions, Tensor) else ():
            if call not in self._leaks:
                self._leaks[call] = on_whole(base_of(model), partial(_leaks, call=call))
            if self._leaks[call] and _holds_several(batch):
                raise UserError(_complaint(type(base_of(model)).__name__, call))


def _holds_several(batch: Mapping[str, Tensor]) -> bool:
    """Whether the positions of some row begin again. Those of padding may be anything."""
    restarts = on_host(batch["position_ids"]).diff() <= 0
    if (mask := batch.get("attention_mask")) is not None:
        real = on_host(mask) != 0
        restarts = restarts & real[..., 1:] & real[..., :-1]
    return bool(restarts.any())


def _leaks(model: PreTrainedModel, call: _Call) -> bool:
    def check() -> None:
        ids = torch.arange(8, device=model.device)[None] + model.config.get_text_config().vocab_size // 4
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": torch.arange(8, device=model.device)[None] % 4}
        inputs |= {"attention_mask": torch.ones_like(ids)} if call.has_mask else {}
        inputs |= {} if call.use_cache is None else {"use_cache": call.use_cache}
        with tracing(model) as sources_of:
            if sources_of(model(**inputs)[0][0, 4:])[0, :4].any():
                raise Unsupported(_LEAK)

    with torch.inference_mode(False), quiet(), evaluating(model), seeded(0, model.device):
        return failure_of(check) == _LEAK


def is_causal(model: PreTrainedModel) -> bool:
    """Whether a token's state depends on no token after it, which a model's class and config do not always tell."""

    def examine(whole: PreTrainedModel) -> bool:
        ids = torch.arange(4, device=whole.device)[None] + whole.config.get_text_config().vocab_size // 4
        with torch.inference_mode(False), quiet(), evaluating(whole), seeded(0, whole.device):
            runner = Runner(whole, states=True)
            with tracing(whole) as sources_of:
                return not sources_of(runner({"input_ids": ids.clone()}).logits[0, 0])[0, 1:].any()

    return on_whole(model, examine)


def _complaint(name: str, call: _Call) -> str:
    advice = "Call it with use_cache=False and no attention_mask. If that is not enough, give"
    return (
        f"The records of a batch lie end to end in one row, and {name} lets them see each other. "
        f"{'Give' if call == _Call(False, False) else advice} each record a row of its own, by overriding collate. "
        "Or run the model through self.packed, which keeps records apart on any model."
    )
