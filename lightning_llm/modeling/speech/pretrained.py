"""A speech model of transformers, as far as it is known before its weights are loaded."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModelForCTC,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from lightning_llm.audio.error_rates import SPELLINGS_FILE
from lightning_llm.audio.languages import Prompt
from lightning_llm.audio.needs import Needs
from lightning_llm.audio.reading import SAMPLE_RATE
from lightning_llm.compat.transformers import can_count_outputs, has_class_for
from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError, one_line
from lightning_llm.modeling.loading.blueprint import pack_files, unpacked
from lightning_llm.modeling.loading.lora import base_of, find_adapter
from lightning_llm.modeling.loading.pretrained import HUB_OPTIONS
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.speech.listener import Listener
from lightning_llm.modeling.speech.wav2vec import Wav2VecListener, hears_waveforms, subsampling_of
from lightning_llm.modeling.speech.whisper import WhisperListener, window_of
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

_SMALLEST_MULTILINGUAL = 51_865
_WANTED = "Give Whisper, a CTC model such as wav2vec2, HuBERT or w2v-BERT, or the export of a run."


@dataclass(frozen=True)
class Pretrained:
    config: Any
    extractor: Any
    tokenizer: PreTrainedTokenizerBase | None
    """A model that was only pretrained on audio has none."""
    generation: Any
    language: str | None
    """The user's choice for all clips."""

    @classmethod
    def read(cls, name: str, model_kwargs: Mapping[str, Any], language: str | None) -> "Pretrained":
        """From a Hub name, a folder or an adapter."""
        hub = {key: model_kwargs[key] for key in HUB_OPTIONS if key in model_kwargs}
        hub.setdefault("trust_remote_code", False)
        source = ModelSource(name, model_kwargs=dict(model_kwargs))
        place = str(model_folder(name, hub.pop("revision", None), weights=False)) if name.startswith("ms://") else name
        place = str(expand_home(place)) if place.startswith("~") else place
        adapter = find_adapter(place, model_kwargs)
        places = [place, adapter.base] if adapter else [place]
        with asking_hub_once():
            config = _first_of(AutoConfig, places[-1:], hub)
            _require_speech_model(name, config)
            extractor, generation = _first_of(AutoFeatureExtractor, places, hub), None
            if config.model_type == "whisper":
                with suppress(UserError):
                    generation = _first_of(GenerationConfig, places, hub)
            has_tokenizer = any(_has_file(each, "vocab.json", hub) for each in places) or config.model_type == "whisper"
        return cls(config, extractor, source.tokenizer(name) if has_tokenizer else None, generation, language)

    @classmethod
    def restored(cls, model: Any, tokenizer: Any, files: Mapping[str, str], language: str | None) -> "Pretrained":
        """From a checkpoint's model, and the `files` that it kept."""
        with unpacked(files) as folder:
            extractor = _first_of(AutoFeatureExtractor, [str(folder)], {"trust_remote_code": False})
        if SPELLINGS_FILE in files:
            tokenizer.english_spelling_normalizer = json.loads(files[SPELLINGS_FILE])
        return cls(model.config, extractor, tokenizer, getattr(base_of(model), "generation_config", None), language)

    def __post_init__(self) -> None:
        if (rate := self.extractor.sampling_rate) != SAMPLE_RATE:
            raise UserError(
                f"The model hears audio at {rate:,} Hz, and only models for {SAMPLE_RATE:,} Hz can be used."
            )
        if self.language is not None and self.prompt is None:
            raise UserError("language is set, but only Whisper takes one. Set it to null.")

    @property
    def is_whisper(self) -> bool:
        return bool(self.config.model_type == "whisper")

    @property
    def auto_class(self) -> Any:
        return AutoModelForSpeechSeq2Seq if self.is_whisper else AutoModelForCTC

    @property
    def model_defaults(self) -> dict[str, Any]:
        """With LayerDrop each rank would train other layers. A model without a head may not say how large one is."""
        dropping = {name: 0.0 for name, value in vars(self.config).items() if name.endswith("layerdrop") and value}
        return dropping | ({"vocab_size": 1} if self.config.vocab_size is None else {})

    @property
    def learning_rates(self) -> tuple[float, float]:
        """The usual ones: in full, and with LoRA."""
        return (1e-5 if self.is_whisper else 1e-4), 5e-4

    @property
    def spellings(self) -> dict[str, str] | None:
        """For Whisper's normaliser of English."""
        return getattr(self.tokenizer, "english_spelling_normalizer", None)

    @property
    def ctc_subsampling(self) -> int | None:
        return None if self.is_whisper else subsampling_of(self.config, self.extractor)

    @cached_property
    def prompt(self) -> Prompt | None:
        if not self.is_whisper or self.tokenizer is None:
            return None
        is_multilingual = getattr(self.generation, "is_multilingual", self.config.vocab_size >= _SMALLEST_MULTILINGUAL)
        prompt = Prompt.of(self.tokenizer, is_multilingual, self.config.max_target_positions)
        saved = getattr(self.generation, "language", None)
        chosen, otherwise = (prompt.code_of(each) if isinstance(each, str) else None for each in (self.language, saved))
        return replace(prompt, chosen=chosen, otherwise=otherwise)

    def needs(self) -> Needs:
        if self.is_whisper:
            return Needs("whisper", self.extractor.feature_size, window_of(self.extractor), self.prompt)
        return Needs("ctc", 0 if hears_waveforms(self.extractor) else self.extractor.feature_size)

    def lora(self, settings: dict[str, Any], freezes_encoder: bool) -> dict[str, Any]:
        """A CTC head trains whole, since it may be new."""
        if self.is_whisper:
            return (
                {"task_type": None} | ({"exclude_modules": r"model\.encoder\..*"} if freezes_encoder else {}) | settings
            )
        if freezes_encoder:
            raise UserError("With freeze_encoder a CTC model trains only its head, so lora has no use. Turn one off.")
        return settings | {"modules_to_save": sorted({"lm_head", *(settings.get("modules_to_save") or ())})}

    def freeze(self, model: Any, encoder: bool, feature_encoder: bool) -> None:
        base: Any = base_of(model)
        if self.is_whisper:
            # Its positions are sinusoids, which were never trained.
            (base.get_encoder() if encoder else base.get_encoder().embed_positions).requires_grad_(False)
            return
        if (encoder or feature_encoder) and hasattr(base, "freeze_feature_encoder"):
            base.freeze_feature_encoder()
        if encoder:
            base.base_model.requires_grad_(False)
        # Without time masks nothing uses it, and DDP would wait for its gradient.
        is_masking = base.config.apply_spec_augment and base.config.mask_time_prob > 0
        if not is_masking and hasattr(base.base_model, "masked_spec_embed"):
            base.base_model.masked_spec_embed.requires_grad_(False)

    def files(self) -> dict[str, str]:
        """What an export needs beside the model and its tokenizer, which does not save its own spellings."""
        spellings = {SPELLINGS_FILE: json.dumps(self.spellings)} if self.spellings else {}
        return pack_files(self.extractor.save_pretrained) | spellings

    def listener(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> Listener:
        if self.prompt is None:
            return Wav2VecListener(base_of(model), tokenizer, self.extractor)
        return WhisperListener(base_of(model), tokenizer, self.extractor, self.prompt)

    def note_language(self, model: Any) -> None:
        """So that an export transcribes in the language that it was trained for, or else detects it."""
        if self.prompt is not None and self.prompt.languages:
            settings = {"language": self.prompt.chosen, "task": "transcribe", "forced_decoder_ids": None}
            vars(base_of(model).generation_config).update(settings)


def tokenizer_in(blueprint: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    """That of a checkpoint."""
    with unpacked(blueprint["files"]) as folder:
        return load_tokenizer(folder)


def _require_speech_model(name: str, config: Any) -> None:
    is_ctc = has_class_for(AutoModelForCTC, config) and can_count_outputs(AutoModelForCTC, config)
    if config.model_type != "whisper" and not is_ctc:
        raise UserError(f'"{name}" is a {config.model_type} model, and not a speech model that can be used. {_WANTED}')


def _first_of(kind: Any, places: list[str], hub: Mapping[str, Any]) -> Any:
    """An adapter may leave a file to its base."""
    try:
        return kind.from_pretrained(places[0], **hub)
    except Exception as error:  # The hub client and the config validator each have their own types.
        if len(places) > 1:
            return _first_of(kind, places[1:], hub)
        raise UserError(f'"{places[0]}" cannot be loaded as a speech model: {one_line(error)} {_WANTED}') from error


def _has_file(place: str, name: str, hub: Mapping[str, Any]) -> bool:
    with suppress(OSError):
        return cached_file(place, name, **{k: v for k, v in hub.items() if k != "trust_remote_code"}) is not None
    return False
