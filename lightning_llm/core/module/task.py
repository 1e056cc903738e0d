"""What every task's module shares: the model and its tokenizer, checkpoints and export."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.core.module.base import SteppingModule
from lightning_llm.core.module.restoring import add_frozen_weights, frozen_fingerprint, frozen_weights, restore
from lightning_llm.data.secrets import without_secrets
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.blueprint import describe
from lightning_llm.modeling.loading.chat_rows import rows_to_add
from lightning_llm.modeling.loading.configs import require_known_kwargs, require_known_settings
from lightning_llm.modeling.loading.lora import (
    base_of,
    has_adapter,
    lora_settings,
    merged,
    trained_rows,
    with_trained_rows,
)
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.saving import Extras, save_model
from lightning_llm.modeling.loading.sharding import skeleton
from lightning_llm.modeling.loading.source import ModelSource, anchored, export_in
from lightning_llm.modeling.packed.isolation import Isolation
from lightning_llm.runtime.checkpoint_state import (
    FORMAT_VERSION,
    STATE_KEY,
    is_plain,
    module_state,
    require_same_settings,
)
from lightning_llm.runtime.strategies import sharding_weights, with_whole_weights
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


class TaskModule(SteppingModule):
    """Trains `self.model`, a transformers model, with steps that do not depend on the hardware.

    A new task overrides `compute_loss`, sets `auto_class` if its model is no causal language model, and may override
    `samples`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        model_config: Instead of `model`: a transformers config as a dict with a `model_type`, to start from scratch.
            The vocabulary comes from the tokenizer.
        model_kwargs: Passed to transformers, such as `dtype` (default float32), `attn_implementation`, `revision` and
            `trust_remote_code`.
        tokenizer: Only for data that brings none, such as your own DataLoader. Default: the DataModule's, else the
            model's, else `bytes`.
        lora: Train only a LoRA adapter: `true`, or settings of peft's `LoraConfig`. Defaults: `r` 16, `lora_alpha`
            twice `r`, on all linear layers but the head. If `model` is an adapter, that adapter trains on.
        gradient_checkpointing: Recompute activations in the backward pass: less memory, more arithmetic.
        torch_compile: Compile the model's layers.
    """

    auto_class: Any = AutoModelForCausalLM
    model: PreTrainedModel
    _chats: ClassVar[bool] = False
    _unfit_data: ClassVar[tuple[type, ...]] = ()
    """The DataModules of other tasks, whose batches would run and teach the wrong thing."""
    _reference: Any = None
    """What holds a frozen `model` beside the one that trains, if the task has one."""

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        model_config: dict[str, Any] | None = None,
        model_kwargs: dict[str, Any] | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        lora: bool | dict[str, Any] | None = None,
        gradient_checkpointing: bool = False,
        torch_compile: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if model is not None and model_config is not None:
            raise UserError("Both model and model_config are set. Keep one: set the other to null.")
        if model_config is not None:
            require_known_settings(model_config)
        require_known_kwargs("model_kwargs", model_kwargs)
        self.save_hyperparameters(ignore=["model", "tokenizer"] + [k for k, v in kwargs.items() if not is_plain(v)])
        if model_kwargs:
            self.hparams["model_kwargs"] = self._hparams_initial["model_kwargs"] = without_secrets(model_kwargs)
        settings = lora_settings(lora)
        self.hparams["lora"] = self._hparams_initial["lora"] = settings
        self._origin = ModelSource(_name_of(model), model_config, model_kwargs or {}, settings)
        self._is_drawn = self._is_loaded = False
        self._frozen_fingerprint = ""
        self._tokenizer = tokenizer
        self._gradient_checkpointing = gradient_checkpointing
        self._torch_compile = torch_compile
        self._isolation = Isolation()
        self._blueprint: dict[str, Any] | None = None
        self._files: Mapping[str, str] = {}
        self._template_variables: dict[str, Any] | None = None
        self._has_adapted = False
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

    def export(self, folder: str | os.PathLike[str], *, adapter: bool = False) -> None:
        """Write the model and its tokenizer as a folder that transformers' `from_pretrained` loads.

        A LoRA adapter is merged into the weights, unless `adapter` asks for it alone, in peft's format. The folder
        must be new, empty or an earlier export, which is replaced. While a Trainer runs, call it on every rank.
        """
        with_whole_weights(
            self._trainer,
            lambda: save_model(self.model, self.tokenizer, expand_home(folder), self._extras(), adapter=adapter),
        )

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):
            own = self._origin.model or (self._is_built() and self.model.name_or_path)
            if self._tokenizer is None and own:
                self._tokenizer = self._origin.tokenizer(str(own))
            else:
                self._tokenizer = load_tokenizer(self._tokenizer or "bytes")
        return self._tokenizer

    def __getattr__(self, name: str) -> Any:
        # The model is built as late as possible: its vocabulary depends on the DataModule's tokenizer.
        if name == "model" and not self._is_built():
            self._build()
        return super().__getattr__(name)

    def configure_model(self) -> None:
        self._forget_paths()
        if self._trainer is None:
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, self._unfit_data):
            raise UserError(
                f"{type(self).__name__} cannot learn from the batches of {type(data).__name__}, which are made for "
                "another loss. Choose the module and the DataModule of one task."
            )
        if isinstance(tokenizer := getattr(data, "tokenizer", None), PreTrainedTokenizerBase):
            self._tokenizer = tokenizer
        # Frozen weights and references are not copied between ranks, so every rank must draw the same.
        self._build_once(partial(self._build_for_trainer, self.trainer.strategy.broadcast(torch.initial_seed())))
        limit, length = position_limit(base_of(self.model)), self._of_data("max_length", 0)
        if limit is not None and length > limit:
            raise UserError(f"max_length is {length}, but the model has only {limit} positions. Lower max_length.")

    def on_train_end(self) -> None:
        """A later call of a Trainer may bring no data, and an export must still be that of this training."""
        _, self._template_variables, _, self._has_adapted = self._extras()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._blueprint = self._blueprint or describe(self.model, self.tokenizer, self.auto_class)
        origin = {
            name: value for name, value in vars(self._origin).items() if is_plain(value) and name != "model_kwargs"
        }
        section = {"version": FORMAT_VERSION, "origin": origin, "blueprint": self._blueprint} | self._extras()._asdict()
        checkpoint[STATE_KEY] = section | {
            "base": self._leave_out_base(checkpoint) if has_adapter(self.model) else None
        }
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        section = module_state(checkpoint)
        saved = ModelSource(**section["origin"], model_kwargs=self._origin.model_kwargs)
        self._is_loaded = True
        if self._trainer is None:
            self.model, self._tokenizer = restore(checkpoint, bool(saved.model_kwargs.get("trust_remote_code")))
            self._origin, self._is_drawn = saved, True
            _, self._template_variables, self._files, self._has_adapted = Extras.of(section)
            return
        require_same_settings({"lora": saved.lora}, {"lora": self._origin.lora})
        if saved.token_rows != self._origin.token_rows:
            self._build_once(partial(self._start_with_rows, saved.token_rows))
        if (saved.model or saved.model_config) and (self._origin.model or self._origin.model_config):
            now = {"model": self._origin.model, "model_config": self._origin.model_config}
            require_same_settings(section["origin"], now, opaque=("model_config",))
            if saved.seed != self._origin.seed:
                self._build_once(partial(self._start_as, saved.seed))
        add_frozen_weights(checkpoint, self.model, self._frozen_fingerprint)
        super().on_load_checkpoint(checkpoint)

    def _sums_of(self, batch: Any) -> dict[str, Tensor | float]:
        with self._isolation.required(self.model, batch):
            return super()._sums_of(batch)

    def _export_lightly(self, folder: Path) -> None:
        """For an export that the next validation may replace: only the adapter, if that is enough."""
        if has_adapter(self.model) and self.model.name_or_path and type(self).export is TaskModule.export:
            self.export(folder, adapter=True)
        else:
            self.export(folder)

    def _export_merged(self, adapter: Path, folder: Path) -> None:
        """What `export` would have written when `_export_lightly` wrote `adapter`. The model must be whole."""
        save_model(merged(self.model, adapter), self.tokenizer, folder, self._extras(), adapter=False)

    def _of_data(self, name: str, default: Any = None) -> Any:
        """An attribute of the DataModule, if there is one and it has that."""
        return getattr(getattr(self._trainer, "datamodule", None), name, default)

    def _template_options(self) -> dict[str, Any] | None:
        """The `chat_template_kwargs` of the data, or without any data those of the checkpoint."""
        options: dict[str, Any] | None = self._of_data("chat_template_kwargs", self._template_variables)
        return options

    def _extras(self) -> Extras:
        plain = {name: value for name, value in (self._template_options() or {}).items() if is_plain(value)}
        self._has_adapted |= self._of_data("_has_adapted", False)
        return Extras(self._chats, plain, self._files, self._has_adapted)

    def _build(self, seed: int | None = None) -> None:
        """The first call draws the weights. A later one only fits them to the tokenizer."""
        if not self._is_drawn:
            self._origin = replace(self._origin, seed=torch.initial_seed() if seed is None else seed)
            self._is_drawn = True
        self.model = self._origin.build(self.auto_class, self.tokenizer, self.model if self._is_built() else None)
        if self._chats and not self._is_loaded:
            rows = rows_to_add(self.model, self._origin, self.tokenizer, self._template_options())
            self._train_rows(self._origin.token_rows + rows)
        self._blueprint = None
        self._on_built()

    def _train_rows(self, rows: list[int]) -> None:
        if rows != self._origin.token_rows:
            others = set(trained_rows(self.model)) - set(self._origin.token_rows)
            self.model = with_trained_rows(self.model, others | set(rows))
            self._origin = replace(self._origin, token_rows=rows)

    def _start_with_rows(self, rows: list[int]) -> None:
        """A resumed run trains those that it began with."""
        self._train_rows(rows)
        self._on_built()

    def _build_for_trainer(self, seed: int) -> None:
        # Lightning makes the GPU the default device here, and its generator would draw other weights.
        with torch.device("cpu"):
            self._build(seed)
        if self.trainer.state.fn == "fit":
            self.model.train()
            if self._gradient_checkpointing:
                self._enable_gradient_checkpointing()

    def _build_once(self, build: Callable[[], None]) -> None:
        """Where weights will be sharded, only the first rank loads any. The others get the models without them."""
        if (strategy := sharding_weights(self._trainer)) is None:
            build()
            return
        strategy.on_originals(build)
        names = ["model", "_origin", "_is_drawn", "_frozen_fingerprint", "_blueprint", "_reference"]
        built = skeleton({name: getattr(self, name) for name in names} if self.trainer.is_global_zero else None)
        for name, value in () if self.trainer.is_global_zero else built.items():
            setattr(self, name, value)

    def _model_owners(self) -> list[Any]:
        return [self] if self._reference is None else [self, self._reference]

    def _on_built(self) -> None:
        """Called when the model has the weights that training starts from, before any checkpoint's replace them."""
        self._frozen_fingerprint = frozen_fingerprint(self.model)

    def _start_as(self, seed: int) -> None:
        """Weights that were drawn at the run's start, and that its checkpoints lack, are drawn again."""
        if seed != self._origin.seed and self._origin.lora is not None:
            self._redraw(seed)

    def _redraw(self, seed: int) -> None:
        self._origin = replace(self._origin, seed=seed)
        self.model.load_state_dict(self._origin.build(self.auto_class, self.tokenizer).state_dict())
        self._on_built()

    def _leave_out_base(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Remove the frozen weights, and say where to find them."""
        for name in frozen_weights(self.model):
            checkpoint.get("state_dict", {}).pop(name, None)
        options = {name: value for name, value in self._origin.model_kwargs.items() if is_plain(value)}
        return {
            "model": anchored(self._origin.model or self.model.name_or_path or "") or None,
            "model_kwargs": without_secrets(options | {"dtype": str(options.get("dtype", self.model.dtype))}),
            "fingerprint": self._frozen_fingerprint,
        }

    def _enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(
                f"{type(base_of(self.model)).__name__} does not support gradient_checkpointing. Turn it off."
            )
        # transformers renames the method in 5.27.
        enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})


def _name_of(model: object) -> str | None:
    return export_in(os.fspath(model)) if isinstance(model, str | os.PathLike) else None
