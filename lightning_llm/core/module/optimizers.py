"""From a module's optimiser settings to a torch optimiser."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lightning_llm.errors import UserError, require_not_negative, require_positive, suggestion
from lightning_llm.modeling.loading.quantization import library, shape_of
from lightning_llm.modeling.muon import Muon
from lightning_llm.modeling.precision import holds_experts

_KEYS = {"class_path", "init_args"}
_NAMES = {
    "adamw": "torch.optim.AdamW",
    "adamw_8bit": "lightning_llm.compat.bitsandbytes.AdamW8bit",
    "muon": "lightning_llm.modeling.muon.Muon",
}
DEFAULT_LEARNING_RATE = 3e-4


class OptimizerRecipe:
    """Checks the settings at once, and builds the optimiser when there is a model."""

    def __init__(
        self, optimizer: object, learning_rate: float | None, weight_decay: float | None, rate_for_adamw: float
    ) -> None:
        """`rate_for_adamw` is the task's default, which suits the optimisers that have a name, and no other."""
        self._factory, self._arguments = _resolve(optimizer)
        self._name = optimizer.get("class_path") if isinstance(optimizer, Mapping) else optimizer
        rate = rate_for_adamw if self._name in (None, *_NAMES) else DEFAULT_LEARNING_RATE
        self.learning_rate = self._one_value("learning_rate", learning_rate, "lr", rate)
        self.weight_decay = self._one_value("weight_decay", weight_decay, "weight_decay", 0.0)
        require_positive(learning_rate=self.learning_rate)
        require_not_negative(weight_decay=self.weight_decay)

    def build(self, module: nn.Module, *, fused: bool) -> Optimizer:
        """Matrices decay; norms and biases do not. `fused` allows AdamW's single-kernel step."""
        arguments = self._arguments
        if self._factory is torch.optim.AdamW and fused and not arguments.keys() & {"fused", "foreach"}:
            arguments = arguments | {"fused": True}
        groups = self._groups(module)
        try:
            return self._factory(groups, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"optimizer cannot be built: {error}") from error

    def state_bytes(self, module: nn.Module, device: torch.device) -> float:
        """What the state of all weights will take, judged by a step on one small matrix for each group."""
        total = 0.0
        for group in self._groups(module):
            sample = nn.Parameter(torch.zeros(256, 256, dtype=group["params"][0].dtype, device=device))
            sample.grad = torch.zeros_like(sample)
            optimizer = self._factory([group | {"params": [sample]}], **self._arguments)
            optimizer.step(lambda: 0.0)
            size = sum(value.nbytes for value in optimizer.state[sample].values() if isinstance(value, torch.Tensor))
            total += size / sample.numel() * sum(math.prod(shape_of(weight)) for weight in group["params"])
        return total

    def _groups(self, module: nn.Module) -> list[dict[str, Any]]:
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        if not trained:
            raise UserError("Every parameter of the model is frozen, so there is nothing to train.")
        apart, own = self._set_apart(module)
        matrices, decaying = [weight for weight in trained if _is_matrix(weight)], {"weight_decay": self.weight_decay}
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in matrices if weight in apart], **decaying, **own},
            {"params": [weight for weight in matrices if weight not in apart], **decaying},
            {"params": [weight for weight in trained if not _is_matrix(weight)], "weight_decay": 0.0},
        ]
        return [group | {"lr": self.learning_rate} for group in groups if group["params"]]

    def _set_apart(self, module: nn.Module) -> tuple[set[nn.Parameter], dict[str, Any]]:
        """The matrices that the optimiser treats in another way than the rest, and the settings of their group."""
        if self._factory is Muon:
            return _hidden_matrices(module), {"use_muon": True}
        if self._name == "adamw_8bit":
            # The gradients of rare tokens are far smaller than their neighbours', and 8 bits would lose them.
            return _embeddings(module), {"optim_bits": 32}
        return set(), {}

    def _one_value(self, setting: str, value: float | None, argument: str, default: float) -> float:
        theirs = self._arguments.get(argument)
        if value is not None and theirs is not None and value != theirs:
            raise UserError(f"{setting} is {value}, but the optimizer's {argument} is {theirs}. Set only {setting}.")
        return float(next(choice for choice in (value, theirs, default) if choice is not None))


def place_counters(optimizer: Optimizer) -> None:
    """A fused step needs its counters beside the weights. A float16 run is not fused, and has them on the host."""
    if any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups):
        for weight, state in optimizer.state.items():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(weight.device)


def _embeddings(module: nn.Module) -> set[nn.Parameter]:
    """The tables that are looked up, with any adapter or trained rows of theirs."""
    tables = (part for part in module.modules() if isinstance(getattr(part, "base_layer", part), nn.Embedding))
    return {weight for table in tables for weight in table.parameters()}


def _hidden_matrices(module: nn.Module) -> set[nn.Parameter]:
    """Those between the embeddings and the head, experts' too. The last linear layer is taken for a head."""
    heads: list[Any] = [part.get_output_embeddings() for part in module.modules() if isinstance(part, PreTrainedModel)]
    heads += [part for part in module.modules() if isinstance(part, nn.Linear)][-1:]
    matrices = {
        weight
        for part in module.modules()
        for name, weight in part.named_parameters(recurse=False)
        if "bias" not in name and (weight.ndim == 2 or (weight.ndim == 3 and holds_experts(part)))
    }
    return matrices - _embeddings(module) - {weight for head in filter(None, heads) for weight in head.parameters()}


def _is_matrix(weight: nn.Parameter) -> bool:
    return len(shape_of(weight)) > 1


def _resolve(optimizer: Any) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    if optimizer is None:
        return torch.optim.AdamW, {}
    if isinstance(optimizer, partial) and not optimizer.args:
        return optimizer.func, dict(optimizer.keywords)
    if callable(optimizer):
        return optimizer, {}
    spec: Any = {"class_path": optimizer} if isinstance(optimizer, str) else optimizer
    if not isinstance(spec, Mapping) or "class_path" not in spec or spec.keys() - _KEYS:
        hints = (suggestion(str(key), _KEYS) for key in spec.keys() - _KEYS) if isinstance(spec, Mapping) else ()
        raise UserError(
            "optimizer takes a class_path, such as torch.optim.SGD or muon, and optionally its init_args."
            + "".join(hints)
        )
    factory, arguments = _import(spec["class_path"]), dict(spec.get("init_args") or {})
    known = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for name in arguments.keys() - known:
            raise UserError(f"optimizer: {factory.__name__} has no argument {name}.{suggestion(name, known)}")
    return factory, {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _import(class_path: str) -> type[Optimizer]:
    if class_path == "adamw_8bit":
        library()
    try:
        found = resolve_name(
            _NAMES.get(class_path) or (class_path if "." in class_path else f"torch.optim.{class_path}")
        )
    except (ImportError, AttributeError, ValueError):
        found = None
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        hint = suggestion(class_path.rpartition(".")[2], [*_NAMES, *torch.optim.__all__])
        raise UserError(f"optimizer: {class_path} is not a torch optimiser that can be imported.{hint}")
    return found
