"""Speech recognition with Whisper, a CTC model of transformers, a Conformer or a user's own encoder."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.audio.error_rates import Normalizer
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.needs import Needs
from lightning_llm.audio.recordings import read_file
from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.compat.lightning import attached_trainer, given_datasets
from lightning_llm.core.module.base import BaseModule
from lightning_llm.core.module.metrics import ByRecord, by_record
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ModuleOptions, OptimizerOptions, refuse_unknown
from lightning_llm.data.sources.local import expand_home
from lightning_llm.errors import UserError, require_positive
from lightning_llm.modeling.loading.exports import is_recogniser
from lightning_llm.modeling.loading.source import export_in
from lightning_llm.modeling.loading.vocabulary import name_head
from lightning_llm.modeling.speech.listener import Decoding, Listener
from lightning_llm.modeling.speech.pretrained import Pretrained, tokenizer_in
from lightning_llm.modeling.speech.recogniser import KIND, OwnListener, Recogniser, measure
from lightning_llm.modeling.speech.transcription import LONGEST_RECORDING, Segment, text_of, transcribe
from lightning_llm.runtime.batch_info import info_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, module_state
from lightning_llm.runtime.strategies import with_whole_weights
from lightning_llm.tasks.asr.data import ASRDataModule
from lightning_llm.tasks.asr.from_scratch import FromScratch, NotBuilt, SpeechData, require_same_model
from lightning_llm.tasks.asr.scoring import Scores, metrics_of, missed_sums

Files = Sequence[str | os.PathLike[str]]
_OF_PRETRAINED = ("model_kwargs", "lora", "quantize", "gradient_checkpointing", "language", "freeze_encoder")
_OF_TEXT = ModuleOptions.__optional_keys__ - OptimizerOptions.__optional_keys__ - {"model_config", *_OF_PRETRAINED}


class ASRModule(TaskModule):
    """Fine-tunes Whisper or a CTC model such as wav2vec2, or trains a Conformer or your own encoder with CTC.

    Args:
        model: A Hub name, a folder, an export or a finished run to start from. Default: a Conformer from scratch.
        language: Whisper's, for all clips, as a name or a code. Default: each record's `language`.
        lora: Train only a LoRA adapter, and a CTC model's head: `true`, or settings of peft's `LoraConfig`.
        quantize: Keep the frozen base in `4bit` or `8bit`. It turns `lora` on.
        freeze_encoder: Train only Whisper's decoder, or only a CTC model's head.
        freeze_feature_encoder: Leave the convolutions at the start of wav2vec2 and its like as they are.
        gradient_checkpointing: Recompute activations in the backward pass: less memory, more arithmetic.
        model_kwargs: Passed to transformers, such as `dtype`, `revision` or `mask_time_prob`.
        model_config: The Conformer's `hidden_size` (144), `num_layers` (16), `num_heads` (4), `kernel_size` (31),
            `subsampling` (4 frames an output), `subsampling_channels` (64) and `dropout` (0.1).
        encoder: Instead of the Conformer: a module that takes `mel` [clips, frames, 80] and its lengths, and returns
            hidden states [clips, outputs, width] and their lengths.
        beam_size: Of decoding. 1 is greedy. Default: 5 for Whisper, and 1 for CTC.
        normalizer: What texts pass through before errors are counted: `whisper_english`, `whisper_basic`, or a function
            or its import path.
        num_samples: How many transcripts each validation adds to `samples.jsonl`.
    """

    model: Any
    batch_kinds = ("speech",)

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        language: str | None = None,
        lora: bool | dict[str, Any] | None = None,
        quantize: Literal["4bit", "8bit"] | None = None,
        freeze_encoder: bool = False,
        freeze_feature_encoder: bool = True,
        gradient_checkpointing: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        model_config: dict[str, Any] | None = None,
        encoder: nn.Module | None = None,
        beam_size: int | None = None,
        normalizer: str | Callable[[str], str] | None = None,
        num_samples: int = 5,
        **kwargs: Unpack[OptimizerOptions],
    ) -> None:
        if model_config is not None and (model is not None or encoder is not None):
            other = "model" if encoder is None else "encoder"
            raise UserError(f"Both {other} and model_config are set. Keep one: set the other to null.")
        require_positive(beam_size=beam_size)
        name = None if model is None else export_in(os.fspath(model))
        own = name is None or is_recogniser(expand_home(name))
        if encoder is not None and not own:
            raise UserError(f'"{model}" is a model of transformers, so it takes no encoder.')
        self._pretrained = None if own else Pretrained.read(str(name), model_kwargs or {}, language)
        # Lightning would keep an argument of this name among the hyperparameters.
        self._scratch, encoder = FromScratch(model_config, encoder), None
        self._freezes = freeze_encoder, freeze_feature_encoder
        if (found := self._pretrained) is not None:
            model_kwargs = found.model_defaults | (model_kwargs or {})
            vars(self).update(auto_class=found.auto_class, default_learning_rates=found.learning_rates)
        refuse_unknown(self, kwargs.keys() & _OF_TEXT)
        super().__init__(
            None if own else model,
            model_kwargs=model_kwargs,
            lora=lora,
            quantize=quantize,
            gradient_checkpointing=gradient_checkpointing,
            tokenizer=found.tokenizer if found else None,
            # An option that is named here is not offered on the command line.
            torch_compile=False,
            aux_loss_coef=None,
            sample_prompts=None,
            sample_max_new_tokens=1,
            sample_temperature=0,
            **kwargs,
        )
        for option in _OF_TEXT:
            self.hparams.pop(option, None)
        self._decoding, self._num_samples = Decoding(beam_size), num_samples
        self._normalizer = None if normalizer is None else Normalizer(normalizer, found.spellings if found else None)
        self._samples: list[dict[str, str]] = []
        if found is not None:
            self.keep_files(found.files())
        elif name is not None:
            self.model = Recogniser.load(expand_home(name), self._scratch.own_encoder)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:  # type: ignore[override]
        """Nothing while it has yet to come from the data."""
        if self._pretrained is None:
            return self.model.tokenizer if self.built_model() is not None else None
        return super().tokenizer if self._pretrained.tokenizer or self.data_info.tokenizer else None

    @property
    def ctc_subsampling(self) -> int | None:
        """Frames for each output. `ASRDataModule` leaves out the clips that are then too short for their labels."""
        if self._pretrained is not None:
            return self._pretrained.ctc_subsampling
        return measure(self._scratch.encoder)[1] if self.built_model() is None else int(self.model.subsampling)

    def transcribe(self, files: Files) -> list[str]:
        """The text of each audio file. A long recording is cut at its pauses."""
        return list(map(text_of, self._segments(files, self._decoding)))

    def transcribe_with_times(self, files: Files) -> list[list[Segment]]:
        """The segments of each audio file. A segment and each of its `words` have a `start`, an `end` and a `text`."""
        return self._segments(files, self._decoding._replace(times_words=True))

    def export(self, folder: str | os.PathLike[str], *, adapter: bool = False) -> None:
        """Write a folder for `transcribe`, or to start from. That of a pretrained model loads in `pipeline` too."""
        if self._pretrained is not None or adapter:
            super().export(folder, adapter=adapter)
            return
        with_whole_weights(attached_trainer(self), lambda: self.model.save(expand_home(folder), self.training_facts()))

    def samples(self) -> list[dict[str, Any]]:
        """The first clips of the last validation, with what the model heard."""
        return list(self._samples)

    @by_record
    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        losses, targets, is_unaligned, hear = self._listener().run(batch)
        of_clips = {"loss": losses, "targets": targets}
        sums = {name: values.sum() for name, values in of_clips.items()}
        sums |= {"tokens": batch["mel_lengths"].sum(), "unaligned_clips": is_unaligned.sum()}
        if self.trainer.training:
            return ByRecord(sums, lambda: of_clips)
        heard, folding = [each.text for each in hear(self._decoding)], getattr(self._data(), "folding", Folding())
        scores = Scores(batch, heard, folding, self._normalizer)
        if not ((info := info_of(batch)) and info.micro_batch.is_filler):
            self._samples = (self._samples + scores.samples())[: max(self._num_samples, 0)]
        return ByRecord({**sums, **scores.sums()}, lambda: of_clips | scores.of_clips())

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in metrics_of(totals).items()}

    def sums_outside_batches(self, split: str, source: str) -> dict[str, float]:
        return missed_sums(self.trainer, self._data(), split, source)

    def settings_for_data(self) -> dict[str, Any]:
        needs = Needs() if self._pretrained is None else self._pretrained.needs()
        return {"speech": replace(needs, learns_characters=True, normalizer=self._normalizer)}

    def lora_settings(self, lora: bool | dict[str, Any] | None) -> dict[str, Any] | None:
        settings, found = super().lora_settings(lora), self._pretrained
        return settings if settings is None or found is None else found.lora(settings, self._freezes[0])

    def freeze_weights(self, model: PreTrainedModel) -> None:
        if self._pretrained is not None:
            self._pretrained.freeze(model, *self._freezes)

    def require_positions(self, length: int, cause: str) -> None:
        """The data's length is in frames, and it leaves out the clips that the model has no room for."""

    def __getattr__(self, name: str) -> Any:
        if name == "model" and self._pretrained is None and self.built_model() is None:
            raise NotBuilt
        return super().__getattr__(name)

    def configure_model(self) -> None:
        if attached_trainer(self) is None:
            return
        data, is_fitting = self._data(), self.trainer.state.fn == "fit"
        if not is_fitting and isinstance(data, ASRDataModule) and (own := self.tokenizer) is not None:
            data.keep_alphabet(own)
        if self._pretrained is not None:
            self._configure_pretrained(self._pretrained, data, self.tokenizer)
            return
        for name in (name for name in _OF_PRETRAINED if self.hparams.get(name) not in (None, False)):
            raise UserError(f"{name} belongs to pretrained models. Set model to one, or leave {name} out.")
        if self.built_model() is None and (built := self._scratch.build(data)) is not None:
            self.model = built
        if is_fitting:
            self.model.train()
            self._adopt_data()

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._samples = []
        if self.trainer.state.fn != "fit":
            self._adopt_data()

    on_test_epoch_start = on_validation_epoch_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._pretrained is not None:
            super().on_save_checkpoint(checkpoint)
            return
        BaseModule.on_save_checkpoint(self, checkpoint)
        checkpoint[STATE_KEY] |= self._scratch.state(self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state, trainer = module_state(checkpoint), attached_trainer(self)
        if (state.get("kind") == KIND) == (self._pretrained is not None) and (trainer or self._pretrained):
            raise UserError("This checkpoint is of another kind of model. Set model as its run did.")
        if state.get("kind") != KIND:
            self._load_pretrained(checkpoint)
            return
        saved = self._scratch.restore(state, self.built_model(), self._data() if trainer else None)
        if trainer is not None and trainer.state.fn == "fit":
            require_same_model(saved, self.model)
            BaseModule.on_load_checkpoint(self, checkpoint)
        else:
            self.model = saved.to(self.device)
            self.remember_training(state)

    def _configure_pretrained(self, found: Pretrained, data: SpeechData | None, before: Any) -> None:
        """`before` is the tokenizer that the model's head is for."""
        if isinstance(data, ASRDataModule) and not found.is_whisper:
            name_head(data.tokenizer, before)
        super().configure_model()
        if self.trainer.state.fn == "fit":
            found.note_language(self.model)

    def _load_pretrained(self, checkpoint: dict[str, Any]) -> None:
        state, data = module_state(checkpoint), attached_trainer(self) and self._data()
        if "preprocessor_config.json" not in state.get("files", ()):
            raise UserError("This checkpoint is not of a speech model. Start a new run in another default_root_dir.")
        if self._pretrained and not self._pretrained.is_whisper and isinstance(data, ASRDataModule):
            data.keep_alphabet(tokenizer_in(state["blueprint"]))
            if data.tokenizer is not self.tokenizer:
                del self.model
                self._configure_pretrained(self._pretrained, data, self._pretrained.tokenizer)
        super().on_load_checkpoint(checkpoint)
        if attached_trainer(self) is None:
            self._pretrained = Pretrained.restored(
                self.model, super().tokenizer, state["files"], self.hparams["language"]
            )
            vars(self).update(auto_class=self._pretrained.auto_class)
            if self._normalizer is not None:
                self._normalizer.spellings = self._pretrained.spellings

    def _listener(self) -> Listener:
        if self._pretrained is None:
            return OwnListener(self.model)
        if self.tokenizer is None:
            raise UserError("The model has no tokenizer yet. Train it on an ASRDataModule, which gives it an alphabet.")
        return self._pretrained.listener(self.model, self.tokenizer)

    def _segments(self, files: Files, decoding: Decoding) -> list[list[Segment]]:
        paths, listener = [files] if isinstance(files, str | os.PathLike) else files, self._listener()
        return [transcribe(listener, [read_file(path, LONGEST_RECORDING)], decoding)[0] for path in paths]

    def _adopt_data(self) -> None:
        if self._pretrained is None and (data := self._data()) is not None:
            self._scratch.adopt(self.model, data, self.trainer.state.fn == "fit")

    def _data(self) -> SpeechData | None:
        sources = [self.trainer.datamodule, *given_datasets(self.trainer)]  # type: ignore[attr-defined]
        return next((source for source in sources if isinstance(source, SpeechData)), None)
