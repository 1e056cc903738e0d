"""Data for speech recognition."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.batches import Collator
from lightning_llm.audio.features import FeatureName, Normalize
from lightning_llm.audio.reading import AudioReader
from lightning_llm.audio.task import SpeechTask
from lightning_llm.audio.transcripts import char_tokenizer, characters_of
from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.loader import BatchLoader
from lightning_llm.core.datamodule.planned import PlannedDataModule
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.data.dataset import Batch, Collate
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.stats import StatsBySource
from lightning_llm.data.stream import Unit
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.tasks.migrations.asr import FirstPartReader
from lightning_llm.text.tokenization.tokenizer import tokenizer_digest


class ASRDataModule(PlannedDataModule):
    """Clips and their transcripts, as padded batches of log-mel features in which clips are of like length.

    Args:
        train: Manifests (JSON lines, CSV, TSV) or shards with the audio inside (Parquet, tar): a file, folder, glob,
            URL or `Source`, or a list of them.
        tokenizer: A Hub name, a folder, `bytes`, or `chars`. Default: the model's if it has one, else `chars`.
        features: `kaldi` (25 ms every 10 ms) or `slaney` (SpeechT5's and MELLE's, 64 ms every 16 ms), of 80 bins.
        normalize: Give each clip zero mean and unit variance: in each bin (`per_bin`), over all its bins together
            (`per_clip`), or `none`.
        vad: Trim each clip to its first and last speech, with 100 ms of margin.
        max_pause: With `vad`, also remove the pauses that last longer than this many seconds.
        batch_frames: The budget of one micro-batch: (longest frames + longest text) x clips.
        min_clip_frames: A clip with fewer frames is left out.
        max_clip_frames: A clip with more frames is left out.
        alphabet: The characters of `chars`, as one string. Default: those of all the transcripts of `train`.
        lowercase: Fold transcripts to lower case.
        strip_punctuation: Remove punctuation from transcripts, but for apostrophes inside words.
        add_bos: Put the tokenizer's BOS before each text.
        add_eos: Put the tokenizer's EOS after each text.
        speeds: Speed perturbation, such as `[0.9, 1.0, 1.1]`. Each training micro-batch draws one.
        frequency_masks: SpecAugment: bands of bins to mask in each training clip.
        frequency_mask_bins: The widest such band.
        time_masks: SpecAugment: stretches of frames to mask in each training clip.
        time_mask_share: The longest such stretch, as a share of the clip.
        cache_features: Keep features in `cache_dir`, so that later epochs decode nothing. An hour of audio takes
            115 MB for each of `speeds`.
    """

    _unit = "frames"
    _version = 2

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        features: FeatureName = "kaldi",
        normalize: Normalize = "per_bin",
        vad: bool = False,
        max_pause: float | None = None,
        batch_frames: int = 16_000,
        min_clip_frames: int = 10,
        max_clip_frames: int = 5_000,
        alphabet: str | None = None,
        lowercase: bool = False,
        strip_punctuation: bool = False,
        add_bos: bool = False,
        add_eos: bool = False,
        speeds: tuple[float, ...] | list[float] = (1.0,),
        frequency_masks: int = 0,
        frequency_mask_bins: int = 27,
        time_masks: int = 0,
        time_mask_share: float = 0.05,
        cache_features: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        self._given = SpeechTask.of(locals())
        self._frontend = self._given.frontend
        self._follows_model = tokenizer is None and alphabet is None
        self._met: SpeechTask | None = None
        self._models_characters: set[str] = set()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """`chars` without an `alphabet` reads the transcripts of `train`, to find their characters."""
        return self._task.known_tokenizer or self._read_tokenizer

    @cached_property
    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        read = partial(self._task.tokenizer_from, self._stream().corpus, self._models_characters)
        return cast(PreTrainedTokenizerBase, self._together(read))

    def _keep_alphabet(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """That of a model that resumes or is evaluated, in place of one that is read from the data."""
        if self._task.known_tokenizer is None and (characters := characters_of(tokenizer)):
            self._read_tokenizer = char_tokenizer(characters)
            vars(self).pop("_collators", None)

    def _tallies_of(self, split: str) -> StatsBySource:
        """By source. Clips that are held out of `train` have passed its filters, so none of them is left out."""
        return self._evaluations[split].tallies if split in self._evaluations else {}

    def _follow(self, version: int) -> None:
        if version != self._version:
            reader = FirstPartReader if version == 1 else AudioReader
            self._given, self._met = (
                replace(self._given, reader=reader),
                self._met and replace(self._met, reader=reader),
            )
            self._forget("_collators")
        super()._follow(version)

    def _meet(self, module: object) -> None:
        """Settles, once, what depends on the model. Any module may say so with these two attributes."""
        if self._met is None and module is not None:
            theirs = getattr(module, "tokenizer", None)
            if "train" in self._splits and getattr(module, "_learns_characters", False):
                self._models_characters = characters_of(theirs)
            ours, follows = self._given.tokenizer, self._follows_model and not self._models_characters
            tokenizer = theirs if follows and isinstance(theirs, PreTrainedTokenizerBase) else ours
            subsampling = getattr(module, "ctc_subsampling", None)
            self._met = replace(self._given, tokenizer=tokenizer, ctc_subsampling=subsampling)
            self._forget("_collators", "_read_tokenizer")

    @property
    def _task(self) -> SpeechTask:
        self._meet_current()
        return self._met or self._given

    def _has_tokenizer(self) -> bool:
        return "train" in self._splits or self._given.known_tokenizer is not None

    def _encoder(self) -> Encoder:
        return self._task.encoder()

    def _encoder_for_evaluation(self) -> Encoder:
        return self._task.for_evaluation().encoder()

    def _packer(self) -> Packer:
        return self._task.packer()

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return self._collators[0](units, seed)

    def _collate_for_evaluation(self, units: list[Unit], seed: int) -> Batch:
        return self._collators[1](units, seed)

    def _samples_of(self, batch: Batch) -> list[Sample]:
        clips = zip(batch["audio_paths"], batch["mel_lengths"].tolist(), batch["transcripts"], strict=True)
        return [[(f"{path}, {frames:,} frames: ", False), (text, True)] for path, frames, text in clips]

    def _task_settings(self) -> dict[str, Any]:
        # The module vouches for a tokenizer that is its own or is read from the data.
        given = self._given.known_tokenizer
        return super()._task_settings() | self._task.settings() | {"tokenizer": given and tokenizer_digest(given)}

    def _loader(self, slots: Callable[[], Iterator[BatchInfo]], collate: Collate) -> BatchLoader:
        # Before the workers start, or each of them would read the alphabet for itself.
        _ = self._collators
        return super()._loader(slots, collate)

    @cached_property
    def _collators(self) -> tuple[Collator, Collator]:
        """For training and for evaluation."""
        cache = self._options.cache()
        return self._task.collator(self.tokenizer, cache), self._task.for_evaluation().collator(self.tokenizer, cache)
