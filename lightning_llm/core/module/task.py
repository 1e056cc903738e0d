"""The base of every task that trains a transformers model."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.compat.lightning import attached_trainer, set_hyperparameter
from lightning_llm.core.descriptions import DataInfo
from lightning_llm.core.module.base import BaseModule
from lightning_llm.core.module.builder import ModelBuilder, Requirements, ready_to_train
from lightning_llm.core.module.metrics import Sums
from lightning_llm.core.module.optimizers import DEFAULT_LEARNING_RATE
from lightning_llm.core.module.packed import Packed, Reference
from lightning_llm.core.module.reference import ReferenceSource
from lightning_llm.core.module.restoring import add_frozen_weights, restore
from lightning_llm.core.module.vision import Vision, config_for, require_same_image_token
from lightning_llm.core.options import OptimizerOptions, TokenizerChoice
from lightning_llm.data.secrets import without_secrets
from lightning_llm.data.sources.local import expand_home
from lightning_llm.demos.models import with_demo_folder, with_demo_model
from lightning_llm.errors import UserError, require_positive
from lightning_llm.modeling.generation.replies import complete, reply
from lightning_llm.modeling.loading.configs import require_known_kwargs, require_known_settings
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.modeling.loading.heads import SequenceHead
from lightning_llm.modeling.loading.lora import base_of, has_adapter, lora_for, lora_settings
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.quantization import Quantization
from lightning_llm.modeling.loading.saving import Extras, save_model
from lightning_llm.modeling.loading.sharding import skeleton
from lightning_llm.modeling.loading.source import ModelSource, export_in
from lightning_llm.modeling.packed.isolation import Isolation
from lightning_llm.runtime.batch_info import step_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain, module_state, require_same_settings
from lightning_llm.runtime.strategies import sharding_weights, with_whole_weights
from lightning_llm.runtime.strategies.base import require_whole_base
from lightning_llm.text.chat.adapting import REASON
from lightning_llm.text.tokenization.tokenizer import load_tokenizer


class TaskModule(BaseModule):
    """Trains `self.model`, a transformers model. A task overrides `compute_loss`, and runs it through `self.packed`.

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
        quantize: Keep the frozen base, and a reference or teacher, in `4bit` (NF4) or `8bit`. It turns `lora` on.
        gradient_checkpointing: Recompute activations in the backward pass: less memory, more arithmetic.
        torch_compile: Compile the model's layers.
        aux_loss_coef: The weight of a mixture-of-experts model's balancing loss. Default: the model's own.
        sample_prompts: Texts for the model to continue, or as a chat model to answer, at each validation. The results
            go into `samples.jsonl`.
        sample_max_new_tokens: The length of a sample.
        sample_temperature: The temperature of a sample. 0 is greedy.
    """

    model: PreTrainedModel
    auto_class: Any = AutoModelForCausalLM
    """The transformers class that loads `self.model`."""
    batch_kinds: ClassVar[tuple[str, ...] | None] = None
    """The `batch_kind` of the DataModules that suit the loss. Others would run and teach the wrong thing."""
    default_learning_rates: ClassVar[tuple[float, float]] = (DEFAULT_LEARNING_RATE, DEFAULT_LEARNING_RATE)
    """In full, and with LoRA."""
    learns_to_chat: ClassVar[bool] = False
    """Whether the model learns to answer even from a user's own DataLoader. Data of conversations says so itself."""
    sees_images: ClassVar[bool] = False
    """Whether a model that needs its vision tower is loaded with it, even for data without images."""
    disable_dropout = False
    """Whether `self.packed` runs without dropout, which also lets sequences share their prompt."""

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        model_config: dict[str, Any] | None = None,
        model_kwargs: dict[str, Any] | None = None,
        tokenizer: TokenizerChoice = None,
        lora: bool | dict[str, Any] | None = None,
        quantize: Quantization | None = None,
        gradient_checkpointing: bool = False,
        torch_compile: bool = False,
        aux_loss_coef: float | None = None,
        sample_prompts: list[str] | None = None,
        sample_max_new_tokens: int = 64,
        sample_temperature: float = 0.7,
        **kwargs: Unpack[OptimizerOptions],
    ) -> None:
        self._given_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        name = self._given_name and export_in(with_demo_folder(self._given_name))
        adapter = self.lora_settings(lora_for(quantize, lora))
        self._builder = ModelBuilder(ModelSource(name, model_config, model_kwargs or {}, adapter, quantize=quantize))
        super().__init__(**kwargs)
        if model is not None and model_config is not None:
            raise UserError("Both model and model_config are set. Keep one: set the other to null.")
        if model_config is not None:
            require_known_settings(model_config)
        require_known_kwargs("model_kwargs", model_kwargs)
        require_positive(sample_max_new_tokens=sample_max_new_tokens)
        self.save_hyperparameters(ignore=["model", "tokenizer"] + [k for k, v in kwargs.items() if not is_plain(v)])
        set_hyperparameter(self, "model_kwargs", model_kwargs and without_secrets(model_kwargs))
        set_hyperparameter(self, "lora", self._builder.source.lora)
        # The base keeps a hold of its own on both, since a task may use the public names for something else.
        self.packed, self.reference = self._runners = Packed(self), Reference(self)
        self.torch_compile = torch_compile
        self._tokenizer = tokenizer
        self._gradient_checkpointing = gradient_checkpointing
        self._aux_loss_coef = aux_loss_coef
        self._sample_prompts = sample_prompts or []
        self._sampling: dict[str, Any] = {"max_new_tokens": sample_max_new_tokens, "temperature": sample_temperature}
        self._reference_source: ReferenceSource | None = None
        self.data_info = DataInfo()
        self._extras = Extras(self.learns_to_chat, {}, {}, False)
        self._isolation = Isolation()
        if model is not None and name is None:
            self.model = model  # type: ignore[assignment]

    def use_reference(
        self, name: str | Path | None = None, model_kwargs: dict[str, Any] | None = None, *, is_teacher: bool = False
    ) -> None:
        """From a constructor: keep a frozen model as `self.reference`. By default it is the model before training.

        It is sharded like the policy, and no checkpoint holds it. The policy loses its dropout, so that the two begin
        equal, unless the frozen model `is_teacher`.
        """
        found = None if name is None else export_in(os.fspath(name))
        self._reference_source = ReferenceSource(found, model_kwargs, is_teacher)
        self.disable_dropout |= not is_teacher

    def keep_files(self, files: Mapping[str, str]) -> None:
        """From a constructor: small JSON files, as `pack_files` gives them, that go into checkpoints and exports."""
        self._extras = self._extras._replace(files=files)

    def lora_settings(self, lora: bool | dict[str, Any] | None) -> dict[str, Any] | None:
        """The option `lora` as plain settings of peft's `LoraConfig`."""
        return lora_settings(lora)

    def freeze_weights(self, model: PreTrainedModel) -> None:
        """Turn off `requires_grad` for what should not train. Each call of a Trainer repeats it, so change no value."""

    def sequence_head(self) -> SequenceHead | None:
        """The outputs of a model that judges whole sequences, for `self.packed.logits`."""
        return None

    def settings_for_data(self) -> dict[str, Any]:
        """Plain values that the DataModule's `meet` is given."""
        return {"processor": self._vision.processor()} if self.sees_images else {}

    def resume_settings(self) -> dict[str, Any]:
        """Plain values that a checkpoint keeps, and that must be the same when its run resumes."""
        return {}

    def samples(self) -> list[dict[str, Any]]:
        """What the model makes just now. A run adds them to `samples.jsonl` at each validation."""
        return [{"prompt": prompt, "completion": self._sample(prompt)} for prompt in self._sample_prompts]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):
            with_demo_model(self._given_name)
            own = self._builder.source.model or getattr(self.built_model(), "name_or_path", None)
            if self._tokenizer is None and own:
                self._tokenizer = self._builder.source.tokenizer(str(own))
            else:
                self._tokenizer = load_tokenizer(self._tokenizer or "bytes")
        return self._tokenizer

    @property
    def template_variables(self) -> dict[str, Any] | None:
        """Those of the data's chat template, or else of the last training. None if the model does not chat."""
        known = self.data_info.template_variables
        return self._extras.chat_template_kwargs if known is None and self._extras.chat else known

    def spare_image(self) -> Mapping[str, Tensor] | None:
        """The inputs of a blank image, if a pass must use the vision tower. On several ranks, text alone must too."""
        images, trainer = self.data_info.images, attached_trainer(self)
        if images is None and self.sees_images and trainer and trainer.world_size > 1:
            images = self._vision.own_images
        return images.blank if images else None

    def require_positions(self, length: int, cause: str) -> None:
        """Refuse sequences that are too long for the model or its reference. `cause` names the settings."""
        titles = ["the model", self._reference_source and self._reference_source.title]
        for owner, title in zip(self.model_owners(), titles, strict=False):
            if length > (limit := position_limit(base_of(owner.model)) or length):
                raise UserError(f"{cause} {length}, but {title} has only {limit} positions. Lower max_length.")

    def export(self, folder: str | os.PathLike[str], *, adapter: bool = False) -> None:
        """Write the model and its tokenizer as a folder that transformers' `from_pretrained` loads.

        A LoRA adapter is merged into the weights, unless `adapter` asks for it alone, in peft's format. The folder
        must be new, empty or an earlier export, which is replaced. While a Trainer runs, call it on every rank.
        """
        facts = self.training_facts()
        with_whole_weights(
            attached_trainer(self),
            lambda: save_model(self.model, self.tokenizer, expand_home(folder), self._extras, facts, adapter=adapter),
        )

    def export_lightly(self, folder: Path) -> None:
        """For an export that the next validation may replace: only the adapter, if that is enough."""
        if has_adapter(self.model) and self.model.name_or_path and type(self).export is TaskModule.export:
            self.export(folder, adapter=True)
        else:
            self.export(folder)

    def export_merged(self, adapter: Path, folder: Path) -> None:
        """What `export` would have written when `export_lightly` wrote `adapter`. The model must be whole."""
        facts = notes_of(adapter).get("card", {})
        save_model(self.model, self.tokenizer, folder, self._extras, facts, adapter=False, earlier=adapter)

    def base_model_name(self) -> str | None:
        return self._builder.source.model or getattr(self.built_model(), "name_or_path", None)

    def model_owners(self) -> list[Any]:
        if self._reference_source is not None and self._builder.reference is None:
            self._build()
        return [self] if self._builder.reference is None else [self, self._builder.reference]

    def forget_paths(self) -> None:
        for runner in self._runners:
            runner.forget_paths()

    def __getattr__(self, name: str) -> Any:
        # The model is built as late as possible: its vocabulary depends on the DataModule's tokenizer.
        if name == "model" and self.built_model() is None:
            self._build()
        return super().__getattr__(name)

    def setup(self, stage: str) -> None:
        """A demo model trains here, before Lightning changes the default device and precision for building."""
        with_demo_model(self._given_name)
        with_demo_model(self._reference_source and self._reference_source.name)

    def configure_model(self) -> None:
        self.forget_paths()
        if attached_trainer(self) is None:
            return
        require_whole_base(self.trainer.strategy, self._builder.source.quantize)
        self._meet(DataInfo.of(self.trainer.datamodule))  # type: ignore[attr-defined]
        # Frozen weights and references are not copied between ranks, so every rank must draw the same.
        self._build_once(partial(self._build_for_trainer, self.trainer.strategy.broadcast(torch.initial_seed())))
        self.require_positions(self.data_info.max_length, "max_length is")
        if self.data_info.images is not None:
            require_same_image_token(self.model, self.data_info.images)
        if self._sample_prompts and not self.model.can_generate():
            raise UserError(f"sample_prompts is set, but {type(base_of(self.model)).__name__} cannot generate text.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        built = self._builder.state(self.model, self._requirements(), checkpoint.get("state_dict", {}))
        checkpoint[STATE_KEY] |= built | self._extras._asdict() | self.resume_settings()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = module_state(checkpoint)
        saved = ModelSource(**state["origin"], model_kwargs=self._builder.source.model_kwargs)
        if attached_trainer(self) is None:
            self.model, self._tokenizer = restore(checkpoint, bool(saved.model_kwargs.get("trust_remote_code")))
            self._builder, self._extras = ModelBuilder(saved, is_restored=True), Extras.of(state)
            self._given_name = None
            self.remember_training(state)
            self.forget_paths()
            return
        if self.trainer.state.fn == "fit":
            require_same_settings(state, self.resume_settings())
        if self._builder.must_rebuild(saved):
            self._build_once(partial(self._rebuild, saved))
        add_frozen_weights(checkpoint, self.model, self._builder.frozen_fingerprint)
        if self._reference_source and self._builder.reference and state.get("reference"):
            title, now = self._reference_source.title, self._builder.reference.fingerprint
            require_same_settings({title: state["reference"]}, {title: now}, opaque=(title,))
        self._extras = self._extras._replace(has_adapted=self._extras.has_adapted or Extras.of(state).has_adapted)
        super().on_load_checkpoint(checkpoint)

    def _default_learning_rate(self) -> float:
        return self.default_learning_rates[self._builder.source.lora is not None]

    @cached_property
    def _vision(self) -> Vision:
        with_demo_model(self._given_name)
        return Vision(self._builder.source, self.built_model())

    def _meet(self, data: DataInfo) -> None:
        """Take the data's tokenizer, and note what an export must know of it. A later call may bring no data."""
        if data.batch_kind and self.batch_kinds and data.batch_kind not in self.batch_kinds:
            raise UserError(
                f"{type(self).__name__} cannot learn from the batches of {data.name}, which are made for "
                "another loss. Choose the module and the DataModule of one task."
            )
        if data.images and self._reference_source and self._reference_source.is_teacher:
            raise UserError("A teacher cannot be shown images. Set teacher to null.")
        if self.trainer.state.fn != "fit" and not self._extras.chat:
            data = data._replace(template_variables=None)  # Only training on conversations makes a chat model.
        self.data_info, self._tokenizer = data, self._tokenizer if data.tokenizer is None else data.tokenizer
        if data.template_variables is not None:
            plain = {name: value for name, value in data.template_variables.items() if is_plain(value)}
            # Nothing counts how often a prompt had to be adapted to the template, so any may have been.
            has_adapted = self._extras.has_adapted or data.batch_kind == "prompts"
            self._extras = Extras(True, plain, self._extras.files, has_adapted)
        if (images := data.images or (self._vision.own_images if self.sees_images else None)) is not None:
            self._extras = self._extras._replace(files=images.files)

    def _requirements(self) -> Requirements:
        images = self.data_info.images
        is_pictured = images is not None or (self.sees_images and self._vision.is_required)
        swaps = is_pictured and self.auto_class is AutoModelForCausalLM
        return Requirements(
            AutoModelForImageTextToText if swaps else self.auto_class,
            self.tokenizer,
            config_for(self._builder.source, images),
            self.template_variables,
            self.freeze_weights,
            self._reference_source,
            self.sequence_head(),
        )

    def _build(self, seed: int | None = None) -> None:
        with_demo_model(self._given_name)
        self.model = self._builder.build(self.built_model(), self._requirements(), seed)

    def _rebuild(self, saved: ModelSource) -> None:
        self.model = self._builder.rebuild(self.model, self._requirements(), saved)

    def _build_for_trainer(self, seed: int) -> None:
        # Lightning makes the GPU the default device here, and its generator would draw other weights.
        with torch.device("cpu"):
            self._build(seed)
        self._builder.fit_to_precision(self.model, self._requirements(), self.trainer.precision)
        if self.trainer.state.fn == "fit":
            ready_to_train(self.model, self._gradient_checkpointing)

    def _build_once(self, build: Callable[[], None]) -> None:
        """Where weights will be sharded, only the first rank loads any. The others get the models without them."""
        if (strategy := sharding_weights(self.trainer)) is None:
            build()
            return
        strategy.on_originals(build)
        built = skeleton((self.model, self._builder) if self.trainer.is_global_zero else None)
        if not self.trainer.is_global_zero:
            self.model, self._builder = built

    def _run_compute_loss(self, batch: Any) -> Sums:
        if self._extras.chat and not self._extras.has_adapted and (step := step_of(batch)) is not None:
            has_adapted = any(REASON in note for counts in step.stats.values() for note in counts.changed)
            self._extras = self._extras._replace(has_adapted=has_adapted)
        with self._isolation.required(self.model, batch), self._runners[0].collecting_balancing_losses() as passes:
            sums = super()._run_compute_loss(batch)
        # The balancing loss depends on how the tokens fall into batches, so validation leaves it out.
        if not passes or not self.training:
            return sums
        aux = torch.stack([loss for loss, _ in passes]).mean() * sums["targets"]
        coefficient = passes[0][1] if self._aux_loss_coef is None else self._aux_loss_coef
        return sums | {"loss": sums["loss"] + coefficient * aux, "aux_loss": aux}

    def _sample(self, prompt: str) -> str:
        model, variables, images = base_of(self.model), self.template_variables, self.data_info.images
        if variables is None or not self.tokenizer.chat_template:
            return complete(model, self.tokenizer, prompt, **self._sampling)
        return reply(model, self.tokenizer, prompt, None, variables, (images, []) if images else None, **self._sampling)
