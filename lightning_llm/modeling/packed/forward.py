"""Run a model's own forward pass on a packed row or on padded batches, changing the model only while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lightning_llm.compat.peft import merging_override, trains_rows
from lightning_llm.compat.transformers import ATTENTION_ATTRIBUTE, CHECKPOINT_ATTRIBUTE
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.packed.attention import IMPLEMENTATION, PackedMask, current_mask
from lightning_llm.modeling.packed.blocks import faster_forward
from lightning_llm.modeling.packed.mixers import Separation, Unpadded, mixers_of
from lightning_llm.modeling.precision import holds_experts, is_rotary, with_right_products, without_cudnn_attention
from lightning_llm.modeling.state import overridden
from lightning_llm.modeling.transfer import send

_Forwards = dict[nn.Module, Callable[..., Any]]
_Change = tuple[object, str, Any]


class Runner:
    """Switches a model to packed attention, and to faster or compiled blocks, for one call.

    Nothing stays on the model, so it saves, copies and generates as if we had never touched it. With `states`, the
    `logits` of its output are the last layer's states instead.
    """

    def __init__(self, model: PreTrainedModel, dropout: bool = True, states: bool = False) -> None:
        self.model = model
        self._dropout = dropout
        self._call = partial(_states_as_logits, model) if states else model
        self._modules = list(model.modules())
        found = (getattr(module, "config", None) for module in self._modules)
        self._configs = list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())
        self._imprecise = [module for module in self._modules if holds_experts(module) or is_rotary(module)]
        self._tables = [module for module in self._modules if trains_rows(module)]
        self._replaceable = [module for module in self._modules if faster_forward(module)]
        self._compiled: _Forwards = {}
        self.mixers = mixers_of(model.get_decoder())

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions are bound to this model, so a copy runs uncompiled rather than train the original."""
        return vars(self) | {"_compiled": {}}

    def compile(self) -> bool:
        """Compile the blocks inside each layer, and say whether there are any.

        They lie within a checkpoint, and all layers share their code. Experts and mixers stay as they are, because
        their shapes depend on the data; so do single torch operations, which have nothing to fuse.
        """
        for layer in self._modules:
            if isinstance(layer, GradientCheckpointingLayer):
                for block in layer.children():
                    routed = any("expert" in name for name, _ in block.named_modules())
                    if not routed and block not in self.mixers and not type(block).__module__.startswith("torch."):
                        self._compiled[block] = torch.compile(block.forward, dynamic=True)
        return bool(self._compiled)

    def __call__(self, inputs: dict[str, Any], mask: PackedMask | None = None) -> Any:
        """The model's output: with packed attention if `mask` is given, else with its own."""
        forwards = self._precise() | (self._compiled or self._faster())
        if mask is None:
            with self._switched(None, forwards):
                return self._call(**inputs, use_cache=False, return_dict=True)
        # With a padding mask transformers does not search the positions for sequences, which waits for the GPU.
        everything = torch.ones_like(inputs["input_ids"])
        if mask.segments.shared:
            # A balancing loss weighs each token by this mask, so a shared one counts for each of its sequences.
            places = mask.segments.key_places
            everything = torch.zeros_like(everything).index_add_(1, places, everything[:, places])
        if mask.mixing is not None:
            separation = Separation(mask.segments, mask.mixing, lockstep.is_sharded(self.model))
            forwards |= {mixer: partial(separation, mixer.forward) for mixer in self.mixers}
            everything = everything.as_subclass(Unpadded)
        token = current_mask.set(mask)
        try:
            with self._switched(IMPLEMENTATION, forwards):
                return self._call(**inputs, attention_mask=everything, use_cache=False, return_dict=True)
        finally:
            current_mask.reset(token)

    @contextmanager
    def attending(self, implementation: str | None, changes: Iterable[_Change] = ()) -> Iterator[None]:
        """Use another attention implementation within the block, with any other `changes`; None keeps the model's.

        Either way, nothing in it has cuDNN plan attention, or waits for the device to look up a trained row.
        """
        configs = self._configs if implementation else []
        settings = [(config, ATTENTION_ATTRIBUTE, implementation) for config in configs]
        tables = [merging_override(table, send) for table in self._tables]
        with without_cudnn_attention(), overridden([*settings, *tables, *changes]):
            yield

    def decoding(self, implementation: str | None) -> AbstractContextManager[None]:
        """Switch the model for direct calls. Its blocks stay uncompiled, as they are not made for those shapes."""
        forwards = [(module, "forward", forward) for module, forward in self._precise().items()]
        return self.attending(implementation, forwards)

    def _faster(self) -> _Forwards:
        return {module: forward for module in self._replaceable if (forward := faster_forward(module))}

    def _precise(self) -> _Forwards:
        return {module: partial(with_right_products, module.forward) for module in self._imprecise}

    def _switched(self, implementation: str | None, forwards: _Forwards) -> AbstractContextManager[None]:
        def checkpointed(checkpoint: Any, layer: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The backward pass runs a checkpointed layer again after our call has ended, so it switches for itself.
            blocks = [(block, "forward", forwards[block]) for block in layer.modules() if block in forwards]

            def switched(*args: Any, **kwargs: Any) -> Any:
                with self.attending(implementation, [*blocks, *self._modes(layer.modules())]):
                    return function(*args, **kwargs)

            return checkpoint(switched, *args, **kwargs)

        name = CHECKPOINT_ATTRIBUTE
        checkpoints = [(m, name, partial(checkpointed, vars(m)[name], m)) for m in self._modules if name in vars(m)]
        blocks = [(block, "forward", forward) for block, forward in forwards.items()]
        # A layer is only checkpointed in training mode, so it loses that mode inside its checkpoint.
        outside = (m for m in self._modules if not (isinstance(m, GradientCheckpointingLayer) and name in vars(m)))
        return self.attending(implementation, [*checkpoints, *blocks, *self._modes(outside)])

    def _modes(self, modules: Iterable[nn.Module]) -> list[_Change]:
        """Evaluation mode is the one switch that reaches functional dropout and a router's noise too."""
        return [] if self._dropout else [(module, "training", False) for module in modules]


def _states_as_logits(model: PreTrainedModel, **inputs: Any) -> Any:
    """The whole model runs, since that is what gathers sharded weights, but a language head gets no position."""
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for body in dict.fromkeys([model.base_model, model.get_decoder()]):
            if body is not model or model.base_model is model:
                hooks.enter_context(body.register_forward_hook(lambda _, __, output: states.append(output[0])))
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(feeding(head, lambda hidden: hidden.detach()[:, :0]))
        output = model(**inputs)
    return SimpleNamespace(logits=states[-1], aux_loss=getattr(output, "aux_loss", None))


@contextmanager
def feeding(head: nn.Module, choose: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Collect the hidden states that reach `head`, and let it see only what `choose` makes of them.

    The model's whole forward pass still runs, so its balancing loss and any step before the head are its own.
    """
    collected: list[Tensor] = []

    def intercept(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        collected.append(args[0])
        return choose(args[0]), *args[1:]

    with head.register_forward_pre_hook(intercept):
        yield collected


@contextmanager
def narrowing(encoder: nn.Module, rows: Tensor) -> Iterator[None]:
    """Let all that follows `encoder` see only the chosen positions. A masked model's head has layers of its own."""

    def narrow(_: nn.Module, __: Any, output: Any) -> None:
        output.last_hidden_state = at_rows(output.last_hidden_state, rows)[None]

    with encoder.register_forward_hook(narrow):
        yield


@contextmanager
def looking_up(model: PreTrainedModel) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the rows that the model reads from each of its tables other than the tokens', such as of positions."""
    read: dict[nn.Module, Tensor] = {}

    def collect(table: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            rows = output.detach().flatten()
            read[table] = torch.cat([read[table], rows]) if table in read else rows.clone()

    tokens = set(model.get_input_embeddings().modules())
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module not in tokens:
                hooks.enter_context(module.register_forward_hook(collect))
        yield read


@contextmanager
def tracing(model: PreTrainedModel) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields a function that says, for each token of the block's forward pass, whether some logits depend on it."""
    embedded: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        yield lambda logits: torch.autograd.grad(logits, embedded[0], torch.randn_like(logits))[0].any(-1)


def at_rows(states: Tensor, rows: Tensor) -> Tensor:
    """The chosen positions of [B, L, width], counted through all rows, as [N, width]."""
    return states.flatten(0, 1).index_select(0, rows)
