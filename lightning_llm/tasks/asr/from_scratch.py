"""Building, saving and restoring the Conformer or a user's own encoder, which are no models of transformers."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.characters import characters_of
from lightning_llm.audio.dataset import ASRDataset
from lightning_llm.audio.frontend import Frontend
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.errors import UserError
from lightning_llm.modeling.speech.conformer import ConformerConfig
from lightning_llm.modeling.speech.recogniser import KIND, Recogniser
from lightning_llm.runtime.checkpoint_state import require_same_settings
from lightning_llm.tasks.asr.data import ASRDataModule

SpeechData = ASRDataModule | ASRDataset


class NotBuilt(UserError, AttributeError):
    """It is also the error that `hasattr` expects."""

    def __str__(self) -> str:
        return (
            "The model is not built, as it has no tokenizer yet. Train it on an ASRDataModule or an ASRDataset, "
            "or give it a checkpoint or an export."
        )


class FromScratch:
    """The module holds the model, so each method here takes it. Its tokenizer and its features come from the data."""

    def __init__(self, model_config: dict[str, Any] | None, own_encoder: nn.Module | None) -> None:
        self.own_encoder = own_encoder
        self.encoder = ConformerConfig.of(model_config or {}) if own_encoder is None else own_encoder
        self._description: dict[str, str] | None = None

    def build(self, data: SpeechData | None) -> Recogniser | None:
        """Without training data, the tokenizer has to come from a checkpoint, which Lightning loads after this."""
        if data is None or (isinstance(data, ASRDataModule) and not data.has_tokenizer()):
            return None
        # Lightning makes the GPU the default device here, and its generator would draw other weights.
        with torch.device("cpu"):
            return Recogniser(self.encoder, data.tokenizer, data.frontend)

    def adopt(self, model: Recogniser, data: SpeechData, is_fitting: bool) -> None:
        """A model is deaf to other features and blind to other ids. The rest of the data's settings become its own."""
        if is_fitting and set() < characters_of(model.tokenizer) < characters_of(data.tokenizer):
            model.relabel(data.tokenizer)
        ours, theirs = _meaning(model.frontend, model.tokenizer), _meaning(data.frontend, data.tokenizer)
        for name in (name for name in ours if ours[name] != theirs[name]):
            value = "null, which stands for the model's" if name == "tokenizer" else ours[name]
            raise UserError(f"The data's {name} is not the one that the model was trained with. Set it to {value}.")
        if is_fitting:
            model.frontend, self._description = data.frontend, None

    def state(self, model: Recogniser) -> dict[str, Any]:
        self._description = self._description or model.description()
        return {"kind": KIND, "description": self._description}

    def restore(self, state: dict[str, Any], model: Recogniser | None, data: SpeechData | None) -> Recogniser:
        """The model that a checkpoint describes, without its weights. `model` and `data` take on its alphabet."""
        saved = Recogniser.described(state["description"], self.own_encoder)
        if isinstance(data, ASRDataModule):
            data.keep_alphabet(saved.tokenizer)
            if model is not None and characters_of(model.tokenizer) != characters_of(data.tokenizer):
                model.relabel(data.tokenizer)
        return saved


def require_same_model(saved: Recogniser, model: Recogniser) -> None:
    require_same_settings(_settings(saved), _settings(model), opaque=("tokenizer",))


def _meaning(frontend: Frontend, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {"features": frontend.features, "normalize": frontend.normalize, "tokenizer": tokenizer_digest(tokenizer)}


def _settings(model: Recogniser) -> dict[str, Any]:
    """What a checkpoint's weights depend on."""
    shape = asdict(model.conformer) if model.conformer else {}
    shape.pop("dropout", None)
    return shape | _meaning(model.frontend, model.tokenizer)
