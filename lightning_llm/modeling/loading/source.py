"""Where a run's model comes from. That is enough to build it again, so a checkpoint need not hold frozen weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading import lora
from lightning_llm.modeling.loading.exports import notes_of
from lightning_llm.modeling.loading.heads import SequenceHead, fit_head, head_modules, head_settings
from lightning_llm.modeling.loading.lora import SavedAdapter
from lightning_llm.modeling.loading.pretrained import load_model
from lightning_llm.modeling.loading.quantization import Quantization, dequantize, quantization_of, quantize
from lightning_llm.modeling.loading.vocabulary import fit_to_tokenizer, vocabulary_size
from lightning_llm.modeling.state import quiet, seeded
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

_SAMPLED = 4096


@dataclass(frozen=True)
class ModelSource:
    """A module's settings of these names, as plain values. `seed` decides every weight that no file holds."""

    model: str | None = None
    model_config: dict[str, Any] | None = None
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    seed: int = 0
    token_rows: list[int] = field(default_factory=list)
    """The ids of tokens that the model has, but never learnt. Their rows train beside the adapter."""
    quantize: Quantization | None = None
    head: SequenceHead | None = None
    """For a model that judges sequences. One that is saved with another head, or with none, gets a new one."""

    def build(self, auto_class: Any, tokenizer: PreTrainedTokenizerBase | None, given: Any = None) -> PreTrainedModel:
        """The model before training. `given` is a model object to use in place of `model`."""
        source, options = self.model if given is None else given, self.model_kwargs
        if isinstance(source, str):
            _refuse_unfinished_run(source)
        if (adapter := lora.find_adapter(source, options) if isinstance(source, str) else None) is not None:
            options = options | {"revision": adapter.config.get("revision")}
        with seeded(self.seed, torch.device("cpu")):
            config = self.model_config if given is None else None
            if adapter is None:
                model = self._load(auto_class, source, config, None if config is None else tokenizer, options)
            else:
                model = self._load_with(adapter, auto_class, options)
            if self.head is not None:
                fit_head(lora.base_of(model), self.head, tokenizer)
            new_tokens = range(0) if tokenizer is None else fit_to_tokenizer(lora.base_of(model), tokenizer)
            if tokenizer is not None and self.lora is not None and (adapter is not None or not lora.has_adapter(model)):
                new_tokens = self._with_spare_rows(new_tokens, str(adapter.folder) if adapter else model.name_or_path)
            if new_tokens and lora.has_adapter(model):
                raise UserError(
                    f"The tokenizer has {len(new_tokens)} tokens that the model's adapter was made without, and it "
                    "could not learn them. Start from its merged export."
                )
            if self.lora is not None and not lora.has_adapter(model):
                # An exported adapter names its base, and must find it from any working folder.
                model.name_or_path = anchored(model.name_or_path or "")
                settings = {"revision": options.get("revision")} | self.lora
                model = lora.add_adapter(model, settings, new_tokens, head_modules(model) if self.head else [])
        if self.token_rows:
            model = lora.with_trained_rows(model, [*lora.trained_rows(model), *self.token_rows])
        return model

    def tokenizer(self, name: str) -> PreTrainedTokenizerBase:
        """The tokenizer of the model `name`. An adapter without one has its base's."""
        _refuse_unfinished_run(name)
        given = {key: self.model_kwargs[key] for key in self.model_kwargs.keys() & {"revision", "trust_remote_code"}}
        # Left unset, transformers stops to ask on the terminal.
        hub = {"trust_remote_code": False} | given
        adapter = lora.find_adapter(name, self.model_kwargs)
        if adapter is not None and not (adapter.folder / "tokenizer_config.json").is_file():
            return load_tokenizer(adapter.base, **hub | {"revision": adapter.config.get("revision")})
        return load_tokenizer(name, **hub)

    def _load(
        self,
        auto_class: Any,
        source: Any,
        config: dict[str, Any] | None,
        tokenizer: PreTrainedTokenizerBase | None,
        options: dict[str, Any],
        trained: Sequence[str] | None = None,
    ) -> PreTrainedModel:
        """`trained` names the modules that a saved adapter trains whole."""
        if self.head is not None and config is not None:
            config = {key: value for key, value in config.items() if key != "num_labels"} | head_settings(self.head)
        elif self.head is not None:
            options = options | head_settings(self.head) | {"ignore_mismatched_sizes": True}
        whole = trained or (self.lora or {}).get("modules_to_save") or ()
        rounding = partial(quantize, kind=self.quantize, trained=whole) if self.quantize else None
        model = load_model(auto_class, source, config, tokenizer, options, rounding)
        if self.quantize and self.lora is not None and (found := quantization_of(model)) != self.quantize:
            cause = f"it is already in {found}" if found else "it has no plain linear layers to quantise"
            raise UserError(f"quantize is {self.quantize}, but does not suit the model: {cause}. Set it to null.")
        return model

    def _load_with(self, adapter: SavedAdapter, auto_class: Any, options: dict[str, Any]) -> PreTrainedModel:
        """An adapter that was trained on a quantised base gets a base that is rounded in the same way."""
        notes, keeps = notes_of(adapter.folder), self.lora is not None
        quantized = (self.quantize if keeps else None) or notes.get("quantize")
        source = replace(self, quantize=quantized, head=notes.get("head", self.head))
        if self.head is not None and keeps and not adapter.config.get("modules_to_save"):
            raise UserError(
                f"The adapter in {adapter.folder} trains no head for sequences. Start from its merged export."
            )
        model = source._load(
            auto_class, adapter.base, None, None, options, trained=adapter.config.get("modules_to_save")
        )
        if not keeps:
            dequantize(model, model.dtype)
        # The adapter may have trained rows for tokens that its base lacks.
        if (adapter.folder / "tokenizer_config.json").is_file():
            fit_to_tokenizer(model, load_tokenizer(adapter.folder))
        model = lora.load_adapter(model, adapter, self.lora)
        return model if keeps else self._load(auto_class, model, None, None, {})

    def _with_spare_rows(self, grown: range, name: str | None) -> range:
        """All new tokens: those in `grown`, and those that got one of the spare rows that Qwen and others have."""
        if name:
            with suppress(UserError), quiet():
                return range(min(vocabulary_size(self.tokenizer(name)), grown.start), grown.stop)
        return grown


def export_in(name: str) -> str:
    """The final export of a run's folder, and any other name as it is."""
    folder = expand_home(name)
    is_run = any(folder.glob("model/config.json")) and not any(folder.glob("*config.json"))
    return str(folder / "model") if is_run else name


def _refuse_unfinished_run(name: str) -> None:
    """A run is refused only when it is read, so that a later stage's data can be prepared while the run trains."""
    folder = expand_home(name)
    if any(folder.glob("checkpoints/step-*.ckpt")) and not any(folder.glob("*config.json")) and export_in(name) == name:
        raise UserError(
            f'"{name}" is a run that has not finished. Finish it, or name the folder that this writes: '
            f"lightning-llm export {name} DIR"
        )


def anchored(name: str) -> str:
    """A folder's absolute path, and any other name as it is."""
    folder = expand_home(name)
    return str(folder.absolute()) if name and folder.is_dir() else name


def fingerprint(weights: list[nn.Parameter]) -> str:
    """Tells one set of weights from another by a sample of each, whichever precision they were loaded in."""
    hashed = xxhash.xxh3_64()
    for weight in weights:
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED + 1]
        hashed.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()
