"""A model that also sees images. How it places and attends to their tokens is its own affair."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from lightning_llm.data.dataset import IGNORE
from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError
from lightning_llm.images.processing import SavedProcessor
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.loading.lora import base_of, find_adapter
from lightning_llm.modeling.loading.pretrained import HUB_OPTIONS
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.packed.model import CausalLM
from lightning_llm.modeling.packed.outputs import Pass, joined
from lightning_llm.modeling.packed.segments import Row, Segments
from lightning_llm.modeling.state import overridden

Inputs = Mapping[str, Tensor]

_IN_VISION_TOWER = r"(.*\.)?(vision_tower|vision_model|visual)\..*"


class Shown(NamedTuple):
    """The image inputs of each sequence of a row, empty for text alone, and those of a spare sequence with its ids."""

    of_sequences: Sequence[Inputs] | None
    """None for a row that is all text."""
    spare: Inputs


class ImageTextLM(CausalLM):
    """Text alone is packed as usual. A sequence with images has its own pass, in which the model sets positions."""

    _shown: Shown | None = None

    def seeing(self, shown: Shown) -> AbstractContextManager[None]:
        return overridden([(self, "_shown", shown)])

    def _pass(self, row: Row, *args: Any, **kwargs: Any) -> Pass:
        if self._shown is None:
            return super()._pass(row, *args, **kwargs)
        ids, _, labels, lengths = row
        predicted = self._predicted(Segments(lengths, ids.device), labels)
        places = torch.arange(ids.shape[1]).split(list(lengths))
        sequences = list(zip(places, self._shown.of_sequences or [{}] * len(places), strict=True))
        pictured = [(own, {"input_ids": ids[:, own], **inputs}) for own, inputs in sequences if inputs]
        # ZeRO needs a gradient for the same weights, in the same order, from every rank. So every micro-batch has a
        # pass with an image, if only one without labels, and begins with it.
        passes = max(lockstep.most(self.model, len(pictured)), int(torch.is_grad_enabled()))
        parts = []
        for own, inputs in pictured:
            part = self._with_images(inputs, predicted[own])
            self.cost.add(Segments([len(own)], ids.device), len(part.places))
            parts.append((part._replace(places=own[part.places]), len(own) / ids.shape[1]))
        for _ in range(passes - len(pictured)):
            spare = self._shown.spare
            parts.append((self._with_images(spare, torch.full_like(spare["input_ids"][0], IGNORE)), 0.0))
        parts += self._text_part(row, [own for own, inputs in sequences if not inputs])
        return self._with_whole_tower(joined(parts))

    def _with_whole_tower(self, result: Pass) -> Pass:
        """LLaVA leaves out its tower's last layer and norm, and DDP waits for a gradient of every weight."""
        if not torch.is_grad_enabled() or lockstep.is_sharded(self.model):
            return result
        weights = self.model.get_encoder(modality="image").parameters()
        zero = sum(weight.flatten()[0] * 0 for weight in weights if weight.requires_grad)
        return result._replace(states=result.states + zero)

    def _text_part(self, row: Row, places: list[Tensor]) -> list[tuple[Pass, float]]:
        ids, positions, labels, _ = row
        if not lockstep.most(self.model, len(places)):
            return []
        if not places:
            nothing = torch.zeros_like(ids[:, :1])
            return [(super()._pass((nothing, nothing, nothing + IGNORE, [1])), 0.0)]
        own = torch.cat(places)
        part = super()._pass((ids[:, own], positions[:, own], labels[:, own], list(map(len, places))))
        return [(part._replace(places=own[part.places]), len(own) / ids.shape[1])]

    def _with_images(self, inputs: Inputs, predicted: Tensor) -> Pass:
        try:
            return self._forward({**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])}, predicted)
        except ValueError as error:
            if "do not match" not in str(error):
                raise
            raise UserError(f"The model and the processor disagree. {error}. Check tokens_per_image.") from error


@asking_hub_once()
def needs_images(origin: ModelSource) -> bool:
    """Whether the model loads only with its vision tower. A name that cannot be read is explained when it is loaded."""
    model_type = (origin.model_config or {}).get("model_type")
    if origin.model is not None:
        adapter = find_adapter(origin.model, origin.model_kwargs)
        name = os.path.expanduser(adapter.base if adapter else origin.model)  # noqa: PTH111
        hub = {} if adapter else {key: origin.model_kwargs[key] for key in origin.model_kwargs.keys() & HUB_OPTIONS}
        with suppress(Exception):
            source = model_folder(name, hub.pop("revision", None), weights=False) if name.startswith("ms://") else name
            model_type = PreTrainedConfig.get_config_dict(source, **hub)[0].get("model_type")
    return is_image_text(model_type) and model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def processor_source(name: str, options: Mapping[str, Any]) -> SavedProcessor:
    """An adapter without a processor has its base's."""
    adapter = find_adapter(name, options)
    if adapter is None or any(adapter.folder.glob("*processor_config.json")):
        return SavedProcessor(name, options.get("revision"))
    return SavedProcessor(adapter.base, adapter.config.get("revision"))


def is_image_text(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


class Freezing(NamedTuple):
    """Which parts of an image-text model stay as they are. The projector between the two always trains."""

    freeze_language_model: bool
    freeze_vision_tower: bool

    def limit_adapter(self, lora: dict[str, Any] | None) -> dict[str, Any] | None:
        if lora is not None and self.freeze_language_model:
            raise UserError("Both lora and freeze_language_model are set. Choose the layers in lora instead.")
        return {"exclude_modules": _IN_VISION_TOWER} | lora if lora is not None and self.freeze_vision_tower else lora

    def apply(self, model: PreTrainedModel, has_lora: bool) -> None:
        """With LoRA all is frozen already, and `limit_adapter` has kept the adapter out of the tower."""
        model = base_of(model)
        if any(self) and not is_image_text(model.config.model_type):
            raise UserError("Only an image-text model has parts to freeze. Turn freezing off, or set a processor.")
        parts: list[Any] = [model.get_encoder(modality="image")] if self.freeze_vision_tower else []
        parts += [model.get_decoder(), model.get_output_embeddings()] if self.freeze_language_model else []
        for part in () if has_lora else parts:
            if not isinstance(part, nn.Module) or part is model or part is model.base_model:
                raise UserError(
                    f"{type(model).__name__} has no vision tower and language model that could be frozen apart."
                )
            part.requires_grad_(False)
