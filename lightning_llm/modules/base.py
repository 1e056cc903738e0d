"""What every task's module shares: the model and its tokenizer, checkpoints and export."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.modeling.blueprint import describe, rebuild, save_model
from lightning_llm.modeling.loading import load_model, position_limit
from lightning_llm.modules.stepping import SteppingModule
from lightning_llm.runtime.checkpoints import FORMAT_VERSION, SECTION, is_plain, own_section, require_same_settings
from lightning_llm.text.tokenizer import load_tokenizer


class TaskModule(SteppingModule):
    """Trains `self.model`, a transformers model, with steps that do not depend on the hardware.

    A new task overrides `compute_loss`, sets `auto_class` if its model is no causal language model, and may override
    `samples`.

    Args:
        model: A Hub name, a folder or a model object to start from.
        model_config: Instead of `model`: a transformers config as a dict with a `model_type`, to start from scratch.
            The vocabulary comes from the tokenizer.
        model_kwargs: Passed to transformers, such as `dtype` (default float32), `attn_implementation`, `revision` and
            `trust_remote_code`.
        tokenizer: Only for data that brings none, such as your own DataLoader. Default: the DataModule's, else the
            model's, else `bytes`.
        gradient_checkpointing: Recompute activations in the backward pass: less memory, more arithmetic.
        torch_compile: Compile the model's layers.
    """

    auto_class: ClassVar[Any] = AutoModelForCausalLM
    model: PreTrainedModel

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        model_config: dict[str, Any] | None = None,
        model_kwargs: dict[str, Any] | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        gradient_checkpointing: bool = False,
        torch_compile: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if model is not None and model_config is not None:
            raise UserError("Both model and model_config are set. Keep one: set the other to null.")
        self.save_hyperparameters(ignore=["model", "tokenizer"] + [k for k, v in kwargs.items() if not is_plain(v)])
        self._origin = {"model": _name_of(model), "model_config": model_config}
        self._model_kwargs = model_kwargs or {}
        self._tokenizer = tokenizer
        self._gradient_checkpointing = gradient_checkpointing
        self._torch_compile = torch_compile
        self._blueprint: dict[str, Any] | None = None
        if model is not None and _name_of(model) is None:
            self.model = model  # type: ignore[assignment]

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        """Sums over the targets of one micro-batch: `loss`, and any other metric. Each is logged as a mean.

        Add `targets`, their number, unless the batch comes from a `TaskDataModule`, which has counted them.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compute_loss.")

    def samples(self) -> list[dict[str, Any]]:
        """What the model makes just now. A run adds them to `samples.jsonl` at each validation."""
        return []

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer as a folder that transformers' `from_pretrained` loads."""
        if self._trainer is None or self.trainer.is_global_zero:
            save_model(self.model, self.tokenizer, Path(folder).expanduser())

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):
            hub = {name: self._model_kwargs[name] for name in self._model_kwargs.keys() & _HUB_OPTIONS}
            own = self._origin["model"] or (self._is_built() and self.model.name_or_path)
            if self._tokenizer is None and own:
                self._tokenizer = load_tokenizer(str(own), **hub)
            else:
                self._tokenizer = load_tokenizer(self._tokenizer or "bytes")
        return self._tokenizer

    def __getattr__(self, name: str) -> Any:
        # The model is built as late as possible: its vocabulary depends on the DataModule's tokenizer.
        if name == "model" and not self._is_built():
            self._build()
        return super().__getattr__(name)

    def configure_model(self) -> None:
        if self._trainer is None:
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(tokenizer := getattr(data, "tokenizer", None), PreTrainedTokenizerBase):
            self._tokenizer = tokenizer
        self._build()
        limit, length = position_limit(self.model), getattr(data, "max_length", 0)
        if limit is not None and length > limit:
            raise UserError(f"max_length is {length}, but the model has only {limit} positions. Lower max_length.")
        if self.trainer.state.fn == "fit":
            self.model.train()
            if self._gradient_checkpointing:
                self._enable_gradient_checkpointing()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._blueprint = self._blueprint or describe(self.model, self.tokenizer, self.auto_class)
        origin = {name: value for name, value in self._origin.items() if is_plain(value)}
        checkpoint[SECTION] = {"version": FORMAT_VERSION, "origin": origin, "blueprint": self._blueprint}
        settings = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {k: v for k, v in settings.items() if is_plain(v)}
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        section = own_section(checkpoint)
        if self._trainer is None:
            trusted = bool(self._model_kwargs.get("trust_remote_code"))
            self.model, self._tokenizer = rebuild(section["blueprint"], trust_remote_code=trusted)
            self._origin = section["origin"]
            return
        if any(section["origin"].values()) and any(self._origin.values()):
            require_same_settings(section["origin"], self._origin, opaque=("model_config",))
        super().on_load_checkpoint(checkpoint)

    def _is_built(self) -> bool:
        return "model" in self._modules

    def _build(self) -> None:
        given = (self.model, None) if self._is_built() else (self._origin["model"], self._origin["model_config"])
        self.model = load_model(self.auto_class, *given, self.tokenizer, self._model_kwargs)
        self._blueprint = None

    def _enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{type(self.model).__name__} does not support gradient_checkpointing. Turn it off.")
        self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})


_HUB_OPTIONS = {"revision", "trust_remote_code"}


def _name_of(model: object) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None
