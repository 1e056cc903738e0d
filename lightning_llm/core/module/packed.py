"""`self.packed` and `self.reference`: a task's models on a batch whose sequences never see each other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, PreTrainedModel

from lightning_llm.compat.lightning import attached_trainer
from lightning_llm.console import say
from lightning_llm.core.module.metrics import ByRecord
from lightning_llm.errors import UserError, require_positive, require_share
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.packed.chunked_loss import Teaching
from lightning_llm.modeling.packed.classifier import Classifier
from lightning_llm.modeling.packed.image_text import ImageTextLM, Shown
from lightning_llm.modeling.packed.isolation import is_causal
from lightning_llm.modeling.packed.model import MaskedLM, PackedModel
from lightning_llm.modeling.packed.outputs import HiddenStates, LogProbs, Loss
from lightning_llm.modeling.packed.segments import row_of, token_types_of, weights_of
from lightning_llm.modeling.state import exact_frequencies
from lightning_llm.runtime.batch_info import info_of

if TYPE_CHECKING:
    from lightning_llm.core.module.task import TaskModule

_Output = TypeVar("_Output", Loss, LogProbs, HiddenStates)


class Packed:
    """Runs a module's model by the fastest route that gives the model's own result, which it finds at the first batch.

    A batch is a dict of `input_ids` with any of `labels`, `position_ids`, `attention_mask` and `token_type_ids`: one
    packed row, or padded rows. Its `shared` prompts are computed once, and its `images` are shown.
    """

    def __init__(self, module: "TaskModule") -> None:
        self._module = module
        self._paths: dict[bool, PackedModel] = {}
        self._classifier: Classifier | None = None
        self._balancing: list[tuple[Tensor, float]] | None = None

    @property
    def model(self) -> PreTrainedModel:
        return base_of(self._module.model)

    def loss(
        self,
        batch: Any,
        *,
        weights: Tensor | None = None,
        label_smoothing: float = 0.0,
        teacher: "Reference | None" = None,
        distillation_weight: float = 1.0,
        temperature: float = 1.0,
    ) -> Tensor:
        """The summed cross-entropy of the batch's labels, in one pass that stores no logits.

        Args:
            weights: A constant factor for each sequence, or for each token.
            label_smoothing: The share of each label that is spread over the whole vocabulary.
            teacher: `self.reference`, to learn its predictions.
            distillation_weight: The share of the loss that is the KL from the teacher.
            temperature: Softens both models' predictions for the KL, which is multiplied by its square.
        """
        return self._loss(batch, False, weights, label_smoothing, teacher, distillation_weight, temperature).total

    def loss_with_metrics(self, batch: Any, *, accuracy: str | None = None, **options: Any) -> ByRecord:
        """`loss` with the same options, and all else that `compute_loss` may return from the same pass.

        That is `targets`, `tokens`, the right guesses under the name `accuracy`, and a teacher's `nll_loss` and `kl`.
        """
        found = self._loss(batch, accuracy is not None, **options)
        mask = batch.get("attention_mask")
        sums: dict[str, Any] = {"loss": found.total, "targets": found.targets}
        sums["tokens"] = batch["input_ids"].numel() if mask is None else mask.count_nonzero()
        sums |= {"nll_loss": found.nll, "kl": found.kl} if options.get("teacher") else {}
        sums |= {accuracy: found.correct} if accuracy else {}
        return ByRecord(sums, lambda: found.of_parts(_lengths_of_records(batch)))

    def log_probs(
        self,
        batch: Any,
        temperature: float = 1.0,
        *,
        slopes: Tensor | None = None,
        teacher: "Reference | None" = None,
        kl_slopes: Tensor | None = None,
    ) -> LogProbs:
        """Each label's log-probability (`of_labels`), their sums (`of_sequences`), and how many each has (`counts`).

        Args:
            slopes: One for each label. They promise that the loss's gradient is a multiple of them, which saves a pass.
            teacher: `self.reference`, to get KL(model || teacher) at each label as `kl`, with both at the temperature.
            kl_slopes: As `slopes`, for `kl`.
        """
        require_positive(temperature=temperature)
        row, path = row_of(batch), self.path()
        teaching = Teaching(teacher.predictions(batch), 1.0, temperature) if teacher else None
        with self._running(path, batch):
            shared, types = batch.get("shared", ()), token_types_of(batch)
            found = path.log_probs(row, shared, temperature, slopes, types, teaching, kl_slopes)
        return self._noted(path, found)

    def hidden_states(self, batch: Any) -> HiddenStates:
        """The last layer's states (`of_tokens`), and `pooled()` for one a sequence. The model may have any head."""
        row, path = row_of(batch), self.path(states=True)
        with self._running(path, batch):
            found = path.hidden_states(row, batch.get("shared", ()), token_types_of(batch))
        return self._noted(path, found)

    def logits(self, batch: Any) -> Tensor:
        """What a model with a head for whole sequences gives for each of them, shape [sequences, labels]."""
        if self._classifier is None:
            self._classifier = Classifier(self.model, dropout=not self._module.disable_dropout)
            if self._classifier.fallback:
                say(self._classifier.fallback)
        return self._classifier.logits(row_of(batch), token_types_of(batch), partial(self.hidden_states, batch))

    def path(self, states: bool = False) -> PackedModel:
        """The `PackedModel` behind these methods, whose `route` is what a probe found safe on this model."""
        if states not in self._paths:
            self._paths[states] = self._probe(self._kind_of_path(states), states)
        return self._paths[states]

    def forget_paths(self) -> None:
        self._paths, self._classifier = {}, None

    @contextmanager
    def collecting_balancing_losses(self) -> Iterator[list[tuple[Tensor, float]]]:
        """Those of a mixture of experts, one for each pass within the block, each with the model's own weight."""
        self._balancing = []
        try:
            yield self._balancing
        finally:
            self._balancing = None

    def _loss(
        self,
        batch: Any,
        count_correct: bool,
        weights: Tensor | None = None,
        label_smoothing: float = 0.0,
        teacher: "Reference | None" = None,
        distillation_weight: float = 1.0,
        temperature: float = 1.0,
    ) -> Loss:
        require_share(label_smoothing=label_smoothing, distillation_weight=distillation_weight)
        row, path = row_of(batch), self.path()
        # The teacher goes first, so that its buffers never add to the student's activations.
        teaching = Teaching(teacher.predictions(batch), distillation_weight, temperature) if teacher else None
        options: dict[str, Any] = {"weights": weights_of(batch, weights, lengths=row[3]), "smoothing": label_smoothing}
        with self._running(path, batch):
            found = path.loss(row, count_correct, token_types_of(batch), teaching=teaching, **options)
        return self._noted(path, found)

    def _kind_of_path(self, states: bool) -> type[PackedModel]:
        """`ImageTextLM` is the path of every causal model: without images, it packs text as its base class does."""
        if states:
            return ImageTextLM if is_causal(self.model) else MaskedLM
        if self._module.auto_class is AutoModelForMaskedLM:
            return MaskedLM
        if self.model.can_generate() or self.model.get_output_embeddings() is not None:
            return ImageTextLM
        raise UserError(f"{type(self.model).__name__} predicts no tokens. Compute its loss from packed.hidden_states.")

    def _probe(self, kind: type[PackedModel], states: bool) -> PackedModel:
        module, trainer = self._module, attached_trainer(self._module)
        announce = partial(_announce, type(self.model).__name__, trainer.precision) if trainer else None
        path = kind(self.model, module.torch_compile, module.disable_dropout, announce, states)
        if path.fallback:
            say(path.fallback)
        return path

    def _running(self, path: PackedModel, batch: Mapping[str, Any]) -> AbstractContextManager[Any]:
        if "pixel_values" in batch:
            raise UserError("Images need the batches of SFTDataModule, which say which sequence shows each.")
        if not isinstance(path, ImageTextLM) or (spare := self._module.spare_image()) is None:
            return nullcontext()
        return path.seeing(Shown(batch.get("images"), spare))

    def _noted(self, path: PackedModel, output: _Output) -> _Output:
        if output.aux is not None and self._balancing is not None and torch.is_grad_enabled():
            self._balancing.append((output.aux, path.default_aux_coef))
        return output


class Reference(Packed):
    """The same methods for the frozen model, with dropout off and without a gradient."""

    @property
    def model(self) -> PreTrainedModel:
        owners = self._module.model_owners()
        if len(owners) == 1:
            raise UserError(f"{type(self._module).__name__} has no reference. Call use_reference() in its __init__.")
        frozen: PreTrainedModel = owners[1].model
        return frozen

    def logits(self, batch: Any) -> Tensor:
        self.path(states=True)
        with torch.no_grad():
            return super().logits(batch)

    def predictions(self, batch: Any) -> Callable[[slice], Tensor]:
        """A function that gives the logits for a chunk of the batch's labels."""
        is_first, path = False not in self._paths, self.path()
        if not isinstance(path, ImageTextLM):
            raise UserError("A teacher must be a causal language model.")
        if is_first and path.route.transform is None:
            say(f"The teacher's logits are made whole, not in chunks. {path.fallback}")
        with self._running(path, batch):
            return path.predictions(row_of(batch), shared=batch.get("shared", ()))

    def path(self, states: bool = False) -> PackedModel:
        """In the policy's precision and on its device. Whoever shards a model has seen to both."""
        model, device = self.model, self._module.device
        if not lockstep.is_sharded(model) and (not self._paths or model.device != device):
            # Validation may come first, and weights that are moved in its inference mode could never train.
            with torch.inference_mode(False), exact_frequencies(model):
                if (trainer := attached_trainer(self._module)) is not None:
                    trainer.precision_plugin.convert_module(model)
                torch.nn.Module.to(model, device)
            self.forget_paths()
        return super().path(states)

    def _probe(self, kind: type[PackedModel], states: bool) -> PackedModel:
        return kind(self.model, scoring=True, states=states)

    @contextmanager
    def _running(self, path: PackedModel, batch: Mapping[str, Any]) -> Iterator[None]:
        with torch.no_grad(), super()._running(path, batch):
            yield


def _lengths_of_records(batch: Any) -> Sequence[int]:
    """Those of its sequences, unless the plan knows that several records make up one."""
    lengths, info = row_of(batch)[3], info_of(batch)
    planned = [piece.length for piece in info.micro_batch.pieces] if info else []
    return planned if len(planned) > len(lengths) and sum(planned) == sum(lengths) else lengths


def _announce(name: str, precision: str, parts: str) -> None:
    say(f"{name} runs in {precision} precision, with {parts}.")
