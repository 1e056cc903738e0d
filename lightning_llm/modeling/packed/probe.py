"""Find out at start-up which parts of the fast path give a model's own results.

Small weights hide most differences, so each check that can be is independent of them: leaks are gradients that
must be exactly zero, positions must read the very same rows of their table, and the head is examined on large logits
of our own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from lightning_llm.modeling.lockstep import on_whole
from lightning_llm.modeling.packed import kernels
from lightning_llm.modeling.packed.attention import HeadShape, Kernel, PackedMask, Unsupported
from lightning_llm.modeling.packed.chunked_loss import LogitTransform
from lightning_llm.modeling.packed.flops import Attending
from lightning_llm.modeling.packed.forward import Runner, at_rows, feeding, looking_up, narrowing, tracing
from lightning_llm.modeling.packed.head import as_linear, fused_cross_entropy
from lightning_llm.modeling.packed.mixers import Mixing, mixes
from lightning_llm.modeling.packed.segments import Segments, padded_batches, share_prompts
from lightning_llm.modeling.state import evaluating, quiet, seeded

_LENGTHS = (5, 5, 3)
_SHARED = (0, 3, 1)
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}
_LEAK = "its layers would mix packed sequences"
_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass
class Route:
    """How to compute a model's loss. The defaults are the slowest way, which suits every model."""

    packed: bool = False
    padded: bool = False
    shares_prompts: bool = False
    takes_positions: bool = False
    balanced: bool = False
    selects_rows: bool = False
    narrows: bool = False
    first_position: int = 0
    mixing: Mixing | None = None
    shapes: list[HeadShape] = field(default_factory=list)
    attention: list[Attending] = field(default_factory=list)
    transform: LogitTransform | None = None
    kernels: dict[tuple[HeadShape, torch.dtype], Kernel] = field(default_factory=dict)
    branch_kernels: dict[tuple[HeadShape, torch.dtype], Kernel] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def probe(model: PreTrainedModel, sharing: bool = False, causal: bool = True, states: bool = False) -> Route:
    """Choose the route, leaving random state, modes and gradients as they were."""
    with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False), quiet():
        # A check that fails half-way through a sharded model would leave its ranks waiting for each other.
        route = on_whole(model, partial(_examine, sharing=sharing, causal=causal, states=states))
        if route.packed:
            with torch.enable_grad():
                _choose_kernels(route, model.device, causal)
    return route


def _examine(model: PreTrainedModel, sharing: bool, causal: bool, states: bool) -> Route:
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False), seeded(0, model.device), evaluating(model):
        checks = _Probe(model, Runner(model, dropout=not sharing, states=states), causal)
        checks.choose_layout()
        if not states:
            checks.choose_head()
        if sharing and causal and checks.route.packed:
            checks.choose_sharing()
    return checks.route


def _choose_kernels(route: Route, device: torch.device, causal: bool) -> None:
    offered, shapes = kernels.offered_kernels(device), route.shapes
    route.kernels = kernels.trusted_kernels(shapes, offered, device, causal=causal)
    if offered and shapes and not route.kernels:
        route.notes.append("attention runs on each sequence in turn, as no variable-length kernel works here")
    if route.kernels and route.shares_prompts:
        route.branch_kernels = kernels.trusted_kernels(shapes, offered, device, branches=True)
        if not route.branch_kernels:
            route.notes.append("attention runs on each answer in turn, as no kernel here takes a shared prompt")


def failure_of(check: Callable[[], None]) -> str | None:
    """Why a check fails, if it does. Unknown model code may raise anything when it is run in an unknown way."""
    try:
        check()
    except Unsupported as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"trying it raised {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    return None


class _Probe:
    def __init__(self, model: PreTrainedModel, runner: Runner, causal: bool) -> None:
        self.causal = causal
        self.model, self.runner, self.route = model, runner, Route()
        self.config = model.config.get_text_config()
        self.head: Any = model.get_output_embeddings()
        vocabulary = self.config.vocab_size
        # Special tokens, which some models treat apart, lie at either end of a vocabulary.
        self.ids = torch.randint(vocabulary // 4, vocabulary // 2 + 1, (1, sum(_LENGTHS))).to(model.device)
        self.positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None].to(model.device)
        self.first = {"input_ids": self.ids[:, : _LENGTHS[0]]}
        self.mask = PackedMask(Segments(_LENGTHS, model.device, causal=causal))
        self.tolerance = tolerance_of(model)

    def choose_layout(self) -> None:
        route = self.route
        if self.causal and self.runner.mixers:
            route.mixing = self.mask.mixing = "batches" if failure_of(self._check_boundaries) else "boundaries"
        reason = failure_of(self._check_packed)
        if reason is not None and not self.causal and failure_of(self._check_packed_after_padding) is None:
            reason = None
        route.packed = reason is None
        if route.packed:
            route.attention = [Attending(s.heads * (s.width + s.value_width), s.window) for s in route.shapes]
        else:
            if getattr(self.config, "num_attention_heads", None):
                route.attention = [Attending(2 * self.config.hidden_size, None)] * self.config.num_hidden_layers
            route.takes_positions = failure_of(self._check_positions) is None
            route.padded = failure_of(self._check_padded) is None
            route.notes.append(f"sequences run {'in padded batches' if route.padded else 'one by one'}, as {reason}")
        if hasattr(self.config, "output_router_logits"):
            route.balanced = failure_of(self._check_balancing_loss) is None

    def choose_head(self) -> None:
        self.route.selects_rows = (reason := failure_of(self._check_rows)) is None
        reason = reason or failure_of(self._check_fused)
        self.route.narrows = not self.causal and failure_of(self._check_narrowing) is None
        if reason is not None:
            self.route.notes.append(f"logits come from the model's own head, as {reason}")

    def choose_sharing(self) -> None:
        self.route.shares_prompts = (reason := failure_of(self._check_sharing)) is None
        if reason is not None:
            self.route.notes.append(f"each answer has its own copy of its prompt, as {reason}")

    def _run(self, **options: Any) -> Any:
        """A forward pass in the chosen layout."""
        if self.route.packed:
            positions = self.positions + self.route.first_position
            return self.runner({"input_ids": self.ids, "position_ids": positions, **options}, self.mask)
        return self.runner(self.first | options)

    def _alone(self) -> Tensor:
        return torch.cat([self.runner({"input_ids": ids}).logits[0] for ids in self.ids.split(list(_LENGTHS), 1)])

    def _require_close(self, found: Tensor, expected: Tensor, complaint: str) -> None:
        if found.shape != expected.shape:
            raise Unsupported(complaint)
        errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp_min(1e-20)
        # Rounding can send a token to another expert, which is no fault of ours, so the worst quarter is excused.
        if not errors.quantile(0.75) <= self.tolerance:
            raise Unsupported(complaint)

    def _check_structure(self) -> None:
        """Refuse what no tiny batch shows: a recurrence behind zero weights, or an effect of long rows."""
        others = set(getattr(self.config, "layer_types", None) or ()) - _PLAIN_LAYERS
        kept_apart = {part for mixer in self.runner.mixers for part in mixer.modules()} if self.causal else set()
        if others := others - _MIXING_LAYERS if kept_apart else others:
            raise Unsupported(f"its {', '.join(sorted(others))} layers would mix packed sequences")
        if any(mixes(module) and module not in kept_apart for module in self.model.get_decoder().modules()):
            raise Unsupported("its recurrent or convolutional layers would mix packed sequences")
        if getattr(self.config, "attn_temperature_tuning", False):
            raise Unsupported("its attention temperature depends on a token's place in the row")

    def _check_packed(self, first_position: int = 0) -> None:
        self._check_structure()
        inputs = {"input_ids": self.ids, "position_ids": self.positions + first_position}
        with tracing(self.model) as sources_of, looking_up(self.model) as found:
            try:
                self.mask.seen.clear()
                logits = self.runner(inputs, self.mask).logits[0]
            except (TypeError, AttributeError, KeyError) as error:
                raise Unsupported("its attention cannot be replaced through transformers' interface") from error
            before, _, after = sources_of(logits.split(list(_LENGTHS))[1])[0].split(list(_LENGTHS))
        if before.any() or after.any():
            raise Unsupported(_LEAK)
        # RWKV and xLSTM build their recurrences from plain layers, which show no leak while their weights are zero.
        if not self.mask.seen and self.mask.mixing is None:
            raise Unsupported("it has no attention that could keep packed sequences apart")
        self.route.shapes = list(self.mask.seen)
        # Eager attention is the definition: SDPA drops a soft cap, and flash attention refuses float32.
        with self.runner.attending("eager"), looking_up(self.model) as expected:
            self._require_close(logits.detach(), self._alone(), "a packed row changes its output")
        _require_same_rows(found, expected)

    def _check_boundaries(self) -> None:
        """Whether the mixers heed the boundaries that they are told. That shows only if they leak when told none."""
        if failure_of(self._check_packed) != _LEAK:
            raise Unsupported("no leak would show")
        self.mask.mixing = "boundaries"
        self._check_packed()

    def _check_packed_after_padding(self) -> None:
        """RoBERTa's family counts positions from just after the padding id."""
        self._check_packed(self.config.pad_token_id + 1)
        self.route.first_position = self.config.pad_token_id + 1

    def _check_sharing(self) -> None:
        if self.route.mixing is not None:
            raise Unsupported("its recurrent or convolutional layers need each sequence whole")
        segments, kept = share_prompts(_LENGTHS, _SHARED, self.model.device)
        whole = {"input_ids": self.ids[:, kept][:, segments.key_places], "position_ids": self.positions}
        options = {"output_router_logits": True} if self.route.balanced else {}
        expected = self.runner(whole | options, self.mask)
        found = self.runner({name: row[:, kept] for name, row in whole.items()} | options, PackedMask(segments))
        self._require_close(found.logits[0], expected.logits[0, kept], "sharing one changes its output")
        if self.route.balanced:
            self._require_close(
                found.aux_loss.view(1, 1), expected.aux_loss.view(1, 1), "sharing one changes its balancing loss"
            )

    def _check_positions(self) -> None:
        """Some models refuse positions, and some count them from another number than zero."""
        with looking_up(self.model) as found:
            given = self.runner(self.first | {"position_ids": self.positions[:, : _LENGTHS[0]]}).logits
        with looking_up(self.model) as expected:
            self._require_close(given, self.runner(self.first).logits, "it counts positions in its own way")
        _require_same_rows(found, expected)

    def _check_padded(self) -> None:
        index, real = (part.to(self.model.device) for part in next(padded_batches(_LENGTHS, most_padding=torch.inf)))
        inputs = {"input_ids": self.ids[0, index], "attention_mask": real.long()}
        if self.route.takes_positions:
            inputs["position_ids"] = self.positions[0, index]
        if not self.causal:
            with tracing(self.model) as sources_of:
                if sources_of(self.runner(inputs).logits[real])[~real].any():
                    raise Unsupported("padding reaches its output")
        logits = self.runner(inputs).logits
        # Only the shortest sequence, the last in both orders, has any padding.
        self._require_close(logits[-1][real[-1]], self._alone()[-_LENGTHS[-1] :], "padding changes its output")

    def _check_balancing_loss(self) -> None:
        if not isinstance(self._run(output_router_logits=True).aux_loss, Tensor):
            raise Unsupported("it has no balancing loss")

    def _check_rows(self) -> None:
        """Whether the head can be given the labelled positions alone."""
        complaint = "it does not pass its hidden states through one output layer"
        if self.head is None:
            raise Unsupported(complaint)
        rows = torch.tensor([3, 1, 4], device=self.model.device)
        with feeding(self.head, lambda hidden: at_rows(hidden, rows)[None]) as collected:
            found = self._run().logits[0]
        logits = self._run().logits
        if len(collected) != 1 or collected[0].shape[:2] != logits.shape[:2]:
            raise Unsupported(complaint)
        self._require_close(found, at_rows(logits, rows), complaint)

    def _check_narrowing(self) -> None:
        rows = torch.tensor([3, 1, 4], device=self.model.device)
        with narrowing(self.model.base_model, rows):
            found = self._run().logits[0]
        self._require_close(found, at_rows(self._run().logits, rows), "its head looks at other positions")

    def _check_fused(self) -> None:
        with feeding(self.head, lambda hidden: hidden) as collected:
            logits = self._run().logits[0].float()
        linear, transform = as_linear(self.head, collected[0][0]), self._find_transform()
        with feeding(self.head, lambda hidden: hidden[:, :0]):
            self._run()
        targets = logits.argmin(1)
        total = fused_cross_entropy(collected[0][0], linear, targets, transform).total
        expected = functional.cross_entropy(logits, targets, reduction="sum")
        self._require_close(total.view(1, 1), expected.view(1, 1), "the fused head gives another loss")
        self.route.transform = transform

    def _find_transform(self) -> LogitTransform:
        """Replace the head's output by logits of every size, and see which setting explains what comes out."""
        planted: list[Tensor] = []

        def plant(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            noise = torch.randn(2, *output.shape, device=output.device)
            planted.append(noise[0].sign() * (2 * noise[1]).exp().clamp(0.1, 1000))
            return planted[-1].clone()

        with self.head.register_forward_hook(plant):
            found = self._run().logits
        factors = [factor for name in _SCALES if (factor := getattr(self.config, name, None))]
        caps = [cap for name in _CAPS if (cap := getattr(self.config, name, None))]
        for scale, cap in product([1.0, *factors, *(1 / factor for factor in factors)], [*caps, None]):
            expected = LogitTransform(scale, cap)(planted[0])
            if found.shape == expected.shape and torch.allclose(found, expected.to(found.dtype), rtol=1e-5):
                return LogitTransform(scale, cap)
        raise Unsupported("it changes its logits in an unknown way")


def _require_same_rows(found: dict[nn.Module, Tensor], expected: dict[nn.Module, Tensor]) -> None:
    """In half precision a wrong position changes the logits less than rounding may."""
    for table in found.keys() & expected.keys():
        if found[table].shape == expected[table].shape and not found[table].equal(expected[table]):
            raise Unsupported("it counts positions in its own way")


def tolerance_of(model: nn.Module) -> float:
    """The relative error that rounding alone can explain. Quantised weights are the same in any layout."""
    return max(_tolerance(weight) for weight in model.parameters() if weight.is_floating_point())


def _tolerance(weight: Tensor) -> float:
    if weight.itemsize < 4:
        return 0.02 if weight.dtype == torch.float16 else 0.08
    # A GPU may round the factors of a float32 product to ten bits.
    return 1e-4 if weight.is_cpu else 1e-2
