"""Speech recognition with CTC."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.dataset import ASRDataset
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.reading import AudioReader, Clip, UnusableAudio
from lightning_llm.audio.transcripts import characters_of
from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.compat.lightning import attached_trainer, given_datasets
from lightning_llm.core.module.base import BaseModule
from lightning_llm.core.module.metrics import ByRecord, by_record
from lightning_llm.core.options import OptimizerOptions
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.stats import DataStats
from lightning_llm.errors import UserError
from lightning_llm.modeling.speech.conformer import ConformerConfig
from lightning_llm.modeling.speech.ctc import ctc_loss, error_counts
from lightning_llm.modeling.speech.recogniser import KIND, Recogniser, measure
from lightning_llm.modeling.speech.transcription import LONGEST_RECORDING, text_of, transcribe
from lightning_llm.runtime.batch_info import info_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain, module_state, require_same_settings
from lightning_llm.runtime.strategies import with_whole_weights
from lightning_llm.tasks.asr.data import ASRDataModule

_RATES = {"wer": ("word_errors", "words"), "cer": ("character_errors", "characters")}


class ASRModule(BaseModule):
    """A Conformer, or your own encoder, trained with CTC. The tokenizer and the features come from the data.

    Args:
        model: An export or a finished run to start from. Default: from scratch.
        model_config: The Conformer's `hidden_size` (144), `num_layers` (16), `num_heads` (4), `kernel_size` (31),
            `subsampling` (4 frames an output), `subsampling_channels` (64) and `dropout` (0.1).
        encoder: Instead of the Conformer: a module that takes `mel` [clips, frames, 80] and its lengths, and returns
            hidden states [clips, outputs, width] and their lengths.
        num_samples: How many transcripts each validation adds to `samples.jsonl`.
    """

    model: Recogniser

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        model_config: dict[str, Any] | None = None,
        encoder: nn.Module | None = None,
        num_samples: int = 5,
        **kwargs: Unpack[OptimizerOptions],
    ) -> None:
        super().__init__(**kwargs)
        if model_config is not None and (model is not None or encoder is not None):
            other = "model" if encoder is None else "encoder"
            raise UserError(f"Both {other} and model_config are set. Keep one: set the other to null.")
        self.save_hyperparameters(ignore=["model", "encoder"] + [k for k, v in kwargs.items() if not is_plain(v)])
        # In a tuple, or torch would register its weights a second time, beside the model's.
        self._own_encoder = (encoder,)
        self._conformer = ConformerConfig.of(model_config or {})
        self._num_samples = num_samples
        self._samples: list[dict[str, str]] = []
        self._description: dict[str, str] | None = None
        if model is not None:
            self.model = Recogniser.load(expand_home(model), encoder)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Nothing until the model is built."""
        return self.model.tokenizer if self.built_model() is not None else None

    @property
    def ctc_subsampling(self) -> int:
        """Frames for each output. `ASRDataModule` leaves out the clips that are then too short for their labels."""
        conformer = self.model.conformer if self.built_model() is not None else None
        return measure(conformer or self._encoder())[1]

    def transcribe(self, files: Sequence[str | os.PathLike[str]]) -> list[str]:
        """The text of each audio file. A long recording is cut at its pauses."""
        texts: list[str] = []
        with AudioReader() as reader:
            for file in [files] if isinstance(files, str | os.PathLike) else files:
                try:
                    samples = reader.read(Clip(str(expand_home(file))), LONGEST_RECORDING)
                except UnusableAudio as fault:
                    raise UserError(f"{file}: {fault}.") from fault
                texts += map(text_of, transcribe(self._built(), [samples]))
        return texts

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, the tokenizer and the feature settings, for `transcribe` or to start from as `model`."""
        with_whole_weights(
            attached_trainer(self), lambda: self._built().save(expand_home(folder), self.training_facts())
        )

    def samples(self) -> list[dict[str, str]]:
        """The first clips of the last validation, with what the model heard."""
        return self._samples

    @by_record
    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        logits, lengths = self._built()(batch["mel"], batch["mel_lengths"])
        losses, fits = ctc_loss(logits, lengths, batch["txt"], batch["txt_lengths"])
        sums = {
            "loss": losses.sum(),
            "targets": (batch["txt_lengths"] * fits).sum(),
            "tokens": batch["mel_lengths"].sum(),
            "unaligned_clips": (~fits).sum(),
        }
        of_clips = {"loss": losses, "targets": batch["txt_lengths"] * fits}
        if self.trainer.training:
            return ByRecord(sums, lambda: of_clips)
        heard = self.model.decode(logits, lengths)
        if not ((info := info_of(batch)) and info.micro_batch.is_filler):
            self._keep_samples(batch, heard)
        real = [number for number, said in enumerate(batch["transcripts"]) if said]
        errors = error_counts([batch["transcripts"][n] for n in real], [heard[n] for n in real])
        return ByRecord({**sums, "clips": len(real), **errors}, lambda: of_clips | _errors_of_clips(batch, heard))

    def configure_model(self) -> None:
        if attached_trainer(self) is None:
            return
        data = self._data()
        # Without training data, the tokenizer has to come from a checkpoint, which Lightning loads after this.
        if self.built_model() is None and (isinstance(data, ASRDataset) or (data is not None and data.has_tokenizer())):
            # Lightning makes the GPU the default device here, and its generator would draw other weights.
            with torch.device("cpu"):
                self.model = Recogniser(self._encoder(), data.tokenizer, data.frontend)
        if self.trainer.state.fn == "fit":
            self._built().train()
            self._adopt_data()
        elif self.built_model() is not None and isinstance(data, ASRDataModule):
            data.keep_alphabet(self.model.tokenizer)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._samples = []
        if self.trainer.state.fn != "fit":
            self._adopt_data()

    on_test_epoch_start = on_validation_epoch_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._description = self._description or self.model.description()
        super().on_save_checkpoint(checkpoint)
        checkpoint[STATE_KEY] |= {"kind": KIND, "description": self._description}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = module_state(checkpoint)
        if state.get("kind") != KIND:
            raise UserError("This checkpoint is not of a speech model. Start a new run in another default_root_dir.")
        saved = Recogniser.described(state["description"], self._own_encoder[0])
        if isinstance(data := attached_trainer(self) and self._data(), ASRDataModule):
            data.keep_alphabet(saved.tokenizer)
            if self.built_model() is not None and characters_of(self.model.tokenizer) != characters_of(data.tokenizer):
                self.model.relabel(data.tokenizer)
        if attached_trainer(self) is not None and self.trainer.state.fn == "fit":
            require_same_settings(_settings(saved), _settings(self.model), opaque=("tokenizer",))
            super().on_load_checkpoint(checkpoint)
        else:
            self.model = saved.to(self.device)
            self.remember_training(state)

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        metrics = {"loss": totals["loss"] / max(totals["targets"], 1)}
        if totals["unaligned_clips"]:
            metrics["unaligned_clips"] = totals["unaligned_clips"]
        if "words" in totals:
            # An evaluation that is cut short answers for as large a share of the clips that were left out.
            share = totals["clips"] / max(totals["kept_clips"], 1)
            for rate, (errors, count) in _RATES.items():
                missed = share * totals[f"missed_{count}"]
                metrics[rate] = (totals[errors] + missed) / max(totals[count] + missed, 1)
            metrics |= {"missed_clips": totals["missed_clips"]} if totals["missed_clips"] else {}
        return {f"{prefix}/{name}": value for name, value in metrics.items()}

    def sums_outside_batches(self, split: str, source: str) -> dict[str, float]:
        """Each word of a clip that the VAD or a limit left out is an error, or leaving it out would lower the rate."""
        stats = self._stats_of(split, source)
        missed = {f"missed_{name}": stats.missed.get(name, 0) for name in ("clips", "words", "characters")}
        return {**missed, "kept_clips": stats.records_kept}

    def settings_for_data(self) -> dict[str, Any]:
        """`ASRDataModule` may add the characters of its transcripts to a model's `chars`."""
        return {"learns_characters": True}

    def _stats_of(self, split: str, source: str) -> DataStats:
        """The source of a user's own DataLoader is its number."""
        loaders = self.trainer.val_dataloaders if split == "val" else self.trainer.test_dataloaders
        loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
        for number, loader in enumerate(loaders if isinstance(loaders, list | tuple) else [loaders]):
            if str(number) == source and isinstance(dataset := getattr(loader, "dataset", loader), ASRDataset):
                return dataset.stats
        # Clips that are held out of `train` have passed its filters, so none of them is left out.
        windows = data.data_pipeline.evaluations.get(split) if isinstance(data := self._data(), ASRDataModule) else None
        return windows.stats.get(source, DataStats()) if windows else DataStats()

    def _keep_samples(self, batch: Any, heard: list[str]) -> None:
        clips = zip(batch["audio_paths"], batch["transcripts"], heard, strict=True)
        self._samples += [{"audio": path, "reference": said, "transcript": text} for path, said, text in clips]
        del self._samples[max(self._num_samples, 0) :]

    def _adopt_data(self) -> None:
        """A model is deaf to other features and blind to other ids. The rest of the data's settings become its own."""
        if (data := self._data()) is None:
            return
        model = self._built()
        if self.trainer.state.fn == "fit" and set() < characters_of(model.tokenizer) < characters_of(data.tokenizer):
            model.relabel(data.tokenizer)
        ours, theirs = _meaning(model.frontend, model.tokenizer), _meaning(data.frontend, data.tokenizer)
        for name in (name for name in ours if ours[name] != theirs[name]):
            value = "null, which stands for the model's" if name == "tokenizer" else ours[name]
            raise UserError(f"The data's {name} is not the one that the model was trained with. Set it to {value}.")
        if self.trainer.state.fn == "fit":
            model.frontend, self._description = data.frontend, None

    def _data(self) -> ASRDataModule | ASRDataset | None:
        sources = [self.trainer.datamodule, *given_datasets(self.trainer)]  # type: ignore[attr-defined]
        return next((source for source in sources if isinstance(source, ASRDataModule | ASRDataset)), None)

    def _encoder(self) -> ConformerConfig | nn.Module:
        return self._conformer if self._own_encoder[0] is None else self._own_encoder[0]

    def _built(self) -> Recogniser:
        if self.built_model() is None:
            raise UserError(
                "The model is not built, as it has no tokenizer yet. Train it on an ASRDataModule or an ASRDataset, "
                "or give it a checkpoint or an export."
            )
        return self.model


def _errors_of_clips(batch: Any, heard: list[str]) -> dict[str, Any]:
    counts = [error_counts([said], [text]) for said, text in zip(batch["transcripts"], heard, strict=True)]
    rates = {rate: [own[errors] / max(own[count], 1) for own in counts] for rate, (errors, count) in _RATES.items()}
    texts = {"audio": batch["audio_paths"], "reference": batch["transcripts"], "transcript": heard}
    return {name: [own[name] for own in counts] for name in _RATES["wer"]} | rates | texts


def _meaning(frontend: Frontend, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return {"features": frontend.features, "normalize": frontend.normalize, "tokenizer": tokenizer_digest(tokenizer)}


def _settings(model: Recogniser) -> dict[str, Any]:
    """What a checkpoint's weights depend on."""
    shape = asdict(model.conformer) if model.conformer else {}
    shape.pop("dropout", None)
    return shape | _meaning(model.frontend, model.tokenizer)
