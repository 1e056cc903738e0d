"""What the tasks of a causal language model share: the fast path, the balancing loss, and samples."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.core.module.paths import probed_path
from lightning_llm.core.module.task import TaskModule
from lightning_llm.demos.models import with_demo_folder, with_demo_model
from lightning_llm.errors import require_positive
from lightning_llm.modeling.generation.replies import complete, reply
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.vocabulary import add_stop_tokens
from lightning_llm.modeling.packed.causal import CausalLM
from lightning_llm.tasks.dpo_data import DPODataModule
from lightning_llm.tasks.mlm_data import MLMDataModule
from lightning_llm.text.chat.template import ChatTemplate

Sums = dict[str, Tensor | float]


class CausalModule(TaskModule):
    """Trains any transformers causal language model on packed rows.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        aux_loss_coef: The weight of a mixture-of-experts model's balancing loss. Default: the model's own.
        sample_prompts: Texts for the model to continue, or as a chat model to answer, at each validation. The results
            go into `samples.jsonl`.
        sample_max_new_tokens: The length of a sample.
        sample_temperature: The temperature of a sample. 0 is greedy.
    """

    _unfit_data: ClassVar[tuple[type, ...]] = (MLMDataModule, DPODataModule)
    _path_class: type[CausalLM] = CausalLM

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        aux_loss_coef: float | None = None,
        sample_prompts: list[str] | None = None,
        sample_max_new_tokens: int = 64,
        sample_temperature: float = 0.7,
        **kwargs: Any,
    ) -> None:
        require_positive(sample_max_new_tokens=sample_max_new_tokens)
        super().__init__(with_demo_folder(model), **kwargs)
        # This may train it, so a task checks its own settings before it calls this constructor.
        with_demo_model(model)
        self._aux_loss_coef = aux_loss_coef
        self._sample_prompts = sample_prompts or []
        self._sampling: dict[str, Any] = {"max_new_tokens": sample_max_new_tokens, "temperature": sample_temperature}
        self._causal: CausalLM | None = None

    def samples(self) -> list[dict[str, Any]]:
        return [{"prompt": prompt, "completion": self._sample(prompt)} for prompt in self._sample_prompts]

    def _forget_paths(self) -> None:
        self._causal = None

    def _on_built(self) -> None:
        super()._on_built()
        if self._chats and self.tokenizer.chat_template:
            ends = ChatTemplate(self.tokenizer, self._template_options()).end_ids()
            add_stop_tokens(base_of(self.model), self.tokenizer, ends)

    def _sample(self, prompt: str) -> str:
        model = base_of(self.model)
        if self._chats and self.tokenizer.chat_template:
            return reply(model, self.tokenizer, prompt, None, self._template_options(), **self._sampling)
        return complete(model, self.tokenizer, prompt, **self._sampling)

    def _fast_path(self, scoring: bool = False) -> CausalLM:
        if self._causal is None:
            self._causal = probed_path(self, self._path_class, scoring)
        return self._causal

    def _with_balancing(self, sums: Sums, aux: Tensor | None) -> Sums:
        """The balancing loss depends on how the tokens fall into batches, so validation leaves it out."""
        if aux is None or not self.training:
            return sums
        coefficient = self._fast_path().default_aux_coef if self._aux_loss_coef is None else self._aux_loss_coef
        weighted = aux * sums["targets"]
        return sums | {"loss": sums["loss"] + coefficient * weighted, "aux_loss": weighted}


def default_rate(given: float | None, settings: dict[str, Any], *, full: float, lora: float) -> float | None:
    """A task's own default learning rate. An optimiser of the user's may bring one, so it gets none."""
    if given is not None or settings.get("optimizer") is not None:
        return given
    return full if settings.get("lora") in (None, False) else lora
