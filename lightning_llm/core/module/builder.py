"""Building the model that a run starts from, and its frozen reference, so that a resumed run builds the same."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.core.module.reference import FrozenModel, ReferenceSource
from lightning_llm.core.module.restoring import frozen_fingerprint, frozen_weights
from lightning_llm.data.secrets import without_secrets
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.blueprint import describe
from lightning_llm.modeling.loading.chat_rows import rows_to_add
from lightning_llm.modeling.loading.heads import SequenceHead
from lightning_llm.modeling.loading.lora import base_of, has_adapter, snapshot, trained_rows, with_trained_rows
from lightning_llm.modeling.loading.quantization import copy_weights, narrow, quantization_of, scale_names
from lightning_llm.modeling.loading.source import ModelSource, anchored
from lightning_llm.modeling.loading.vocabulary import add_stop_tokens
from lightning_llm.runtime.checkpoint_state import is_plain, require_same_settings
from lightning_llm.text.chat.template import ChatTemplate


class Requirements(NamedTuple):
    """What the task and its data ask of the model."""

    auto_class: Any
    tokenizer: PreTrainedTokenizerBase
    config_defaults: Mapping[str, Any]
    template_variables: dict[str, Any] | None
    """None if the model does not learn to chat."""
    freeze: Callable[[PreTrainedModel], None]
    reference: ReferenceSource | None
    head: SequenceHead | None = None


class ModelBuilder:
    """The module holds the model, so each method here takes it and gives it back.

    `source` records all that was left to chance: the seed of drawn weights, and the rows that train beside an adapter.
    """

    def __init__(self, source: ModelSource, is_restored: bool = False) -> None:
        self.source = source
        self.reference: FrozenModel | None = None
        self.frozen_fingerprint = ""
        self._is_drawn = self._is_restored = is_restored
        self._blueprint: dict[str, Any] | None = None

    def build(self, model: PreTrainedModel | None, needs: Requirements, seed: int | None = None) -> PreTrainedModel:
        """The first call draws the weights. A later one only fits `model` to the tokenizer."""
        if not self._is_drawn:
            self.source = replace(self.source, seed=torch.initial_seed() if seed is None else seed)
            self._is_drawn = True
        if self.source.model_config is not None:
            self.source = replace(self.source, model_config={**needs.config_defaults, **self.source.model_config})
        self.source = replace(self.source, head=needs.head or self.source.head)
        model = self.source.build(needs.auto_class, needs.tokenizer, model)
        if needs.template_variables is not None and not self._is_restored:
            rows = rows_to_add(model, self.source, needs.tokenizer, needs.template_variables)
            model = self._train_rows(model, self.source.token_rows + rows)
        self._blueprint = None
        return self._finish(model, needs)

    def must_rebuild(self, saved: ModelSource) -> bool:
        """Whether the run of a checkpoint began with another draw than this one. Other settings are refused."""
        self._is_restored = True
        require_same_settings(vars(saved), {"lora": self.source.lora, "quantize": self.source.quantize})
        require_same_settings(saved.head or {}, self.source.head or {})
        if self._has_named_source(saved):
            now = {"model": self.source.model, "model_config": self.source.model_config}
            require_same_settings(vars(saved), now, opaque=("model_config",))
        return saved.token_rows != self.source.token_rows or self._was_seeded_otherwise(saved)

    def rebuild(self, model: PreTrainedModel, needs: Requirements, saved: ModelSource) -> PreTrainedModel:
        """As the run began, in all that its checkpoints lack: an adapter's frozen base, and the reference."""
        copies_policy = needs.reference is not None and needs.reference.name is None
        lacks_drawn = self.source.lora is not None or (copies_policy and self.source.model_config)
        redraws = lacks_drawn and self._was_seeded_otherwise(saved)
        if not redraws and saved.token_rows == self.source.token_rows:
            return model
        model = self._train_rows(model, saved.token_rows)
        if redraws:
            self.source = replace(self.source, seed=saved.seed)
            copy_weights(model, self.source.build(needs.auto_class, needs.tokenizer))
        if copies_policy:
            self.reference = None
        return self._finish(model, needs)

    def fit_to_precision(self, model: PreTrainedModel, needs: Requirements, precision: str) -> None:
        """Under `bf16-mixed`, what is frozen beside quantised weights is kept in bfloat16, unless a dtype is set."""
        if precision != "bf16-mixed" or self.source.model_kwargs.keys() & {"dtype", "torch_dtype"}:
            return
        # A reference that is a copy of the policy shares its frozen weights.
        loaded = [self.reference.model] if self.reference and needs.reference and needs.reference.name else []
        for each in filter(quantization_of, [model, *loaded]):
            narrow(each)

    def state(self, model: PreTrainedModel, needs: Requirements, weights: dict[str, Any]) -> dict[str, Any]:
        """For a checkpoint. An adapter's frozen base is removed from `weights`, and `base` says where to find it."""
        self._blueprint = self._blueprint or describe(model, needs.tokenizer, needs.auto_class)
        source = {name: value for name, value in vars(self.source).items() if is_plain(value)}
        source.pop("model_kwargs", None)
        return {
            "origin": source,
            "blueprint": self._blueprint,
            "base": self._leave_out_base(model, weights) if has_adapter(model) else None,
            "reference": self.reference and self.reference.fingerprint,
        }

    def _has_named_source(self, saved: ModelSource) -> bool:
        """A model that was given as an object, then or now, can be neither compared nor drawn again."""
        return all(each.model or each.model_config for each in (saved, self.source))

    def _was_seeded_otherwise(self, saved: ModelSource) -> bool:
        return self._has_named_source(saved) and saved.seed != self.source.seed

    def _train_rows(self, model: PreTrainedModel, rows: list[int]) -> PreTrainedModel:
        if rows != self.source.token_rows:
            others = set(trained_rows(model)) - set(self.source.token_rows)
            model = with_trained_rows(model, others | set(rows))
            self.source = replace(self.source, token_rows=rows)
        return model

    def _finish(self, model: PreTrainedModel, needs: Requirements) -> PreTrainedModel:
        """The model has the weights that training starts from, and no checkpoint's have replaced them yet."""
        was_frozen = frozen_weights(model).keys()
        needs.freeze(model)
        if has_adapter(model) and (thawed := was_frozen - frozen_weights(model).keys()):
            raise UserError(f"An adapter would be saved without {min(thawed)}. Name it in lora's modules_to_save.")
        self.frozen_fingerprint = frozen_fingerprint(model)
        if needs.template_variables is not None and needs.tokenizer.chat_template:
            ends = ChatTemplate(needs.tokenizer, needs.template_variables).end_ids()
            add_stop_tokens(base_of(model), needs.tokenizer, ends)
        if (wanted := needs.reference) is not None and self.reference is None:
            loaded = wanted.name and wanted.load(self.source, needs.auto_class, needs.tokenizer)
            self.reference = FrozenModel(loaded or snapshot(base_of(model)))
        return model

    def _leave_out_base(self, model: PreTrainedModel, weights: dict[str, Any]) -> dict[str, Any]:
        for name in [*frozen_weights(model), *scale_names(model, weights, "model")]:
            weights.pop(name, None)
        options = {name: value for name, value in self.source.model_kwargs.items() if is_plain(value)}
        # A quantised base is built again as it was first, and is then narrowed as it was.
        is_quantized = quantization_of(model) is not None
        dtype = options.get("dtype", torch.float32 if is_quantized else model.dtype)
        return {
            "is_narrowed": is_quantized and model.dtype == torch.bfloat16,
            "model": anchored(self.source.model or model.name_or_path or "") or None,
            "model_kwargs": without_secrets(options | {"dtype": str(dtype)}),
            "fingerprint": self.frozen_fingerprint,
        }


def ready_to_train(model: PreTrainedModel, gradient_checkpointing: bool) -> None:
    if quantization_of(model) and not has_adapter(model):
        raise UserError("The model is quantised, so only an adapter can train. Set lora to true.")
    model.train()
    if not gradient_checkpointing:
        return
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(base_of(model)).__name__} does not support gradient_checkpointing. Turn it off.")
    # transformers renames the method in 5.27.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
