"""The head's work between its matrix products, compiled into one kernel.

Step by step it moves 38 to 62 bytes for each logit, and on a GPU that takes as long as the products do. Compiled, it
reads the half-precision logits twice and writes their gradient over them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_llm.console import say
from lightning_llm.errors import one_line
from lightning_llm.modeling.fake import stands_for_gpu
from lightning_llm.modeling.packed.chunked_loss import ChunkedLoss, LogitTransform


def _elementwise(logits: Tensor, targets: Tensor, weights: Tensor | None, scale: float, cap: float | None) -> Any:
    """The targets' log-probabilities and the likeliest tokens. With `weights`, the gradient replaces the logits."""
    scores = LogitTransform(scale, cap)(logits.float())
    total = scores.logsumexp(1, keepdim=True)
    picked, best = scores.gather(1, targets) - total, scores.argmax(1, keepdim=True)
    if weights is not None:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        errors = torch.where(is_target, picked.expm1(), (scores - total).exp()) * weights
        logits.copy_(errors * (1 - (scores / cap).square()) if cap else errors)
    return picked, best


@cache
def compiled_kernel(device: torch.device) -> Callable[..., Any] | None:
    """Nothing where it cannot be compiled, as without a C compiler, or where it gives another result."""
    kernel = torch.compile(_elementwise, dynamic=True)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        logits = torch.linspace(-9, 9, 24 * 1000, device=device).sin().mul(4).view(24, -1).bfloat16()
        rest = torch.arange(24, device=device)[:, None], torch.ones(24, 1, device=device), 1.0, None
        try:
            picked, _ = kernel(errors := logits.clone(), *rest)
            torch.testing.assert_close((picked, errors), (_elementwise(logits, *rest)[0], logits))
        except Exception as error:  # Each of the compiler's stages raises its own type.
            say(f"The fused head runs uncompiled, which is slower: {one_line(error)[:200]}")
            return None
    return kernel


def kernel_for(device: torch.device) -> Callable[..., Any] | None:
    """On fake tensors it only takes the memory of its results, as the compiled one does."""
    if stands_for_gpu():
        return lambda logits, targets, *_: (logits[:, :1].float(), targets)
    return compiled_kernel(device)


class CompiledLoss(ChunkedLoss):
    """For half-precision products, on a device that has a `compiled_kernel`."""

    def _add(self, rows: slice, targets: Tensor, weights: Tensor | None) -> None:
        logits, kernel = self._product(rows), kernel_for(targets.device)
        assert kernel is not None
        if self.learns:
            weights = self.log_probs.new_full(targets.shape, self.boost) if weights is None else weights * self.boost
        # Compiled code is also chosen by the shape behind a view, which would follow the batch.
        picked, best = kernel(logits.detach(), targets.clone(), weights if self.learns else None, *self.transform)
        self.log_probs[rows] = picked[:, 0]
        if self.correct is not None:
            self.correct += (best == targets).sum()
        if self.bias_gradient is not None:
            self.bias_gradient += logits.sum(0, dtype=torch.float32)
        self._add_products(rows, logits)
