"""Data for speech recognition."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.batches import Collator
from lightning_llm.audio.characters import characters_of
from lightning_llm.audio.clips import CLIP_COLUMNS, StoredClip
from lightning_llm.audio.corpora.finder import SPEECH_FILES
from lightning_llm.audio.features import FeatureName, Normalize
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.needs import Needs
from lightning_llm.audio.reading import AudioReader
from lightning_llm.audio.task import SpeechTask
from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.core.datamodule.tables import Sample
from lightning_llm.core.datamodule.task import TaskDataModule, public_settings
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.core.options import Inputs, SharedDataOptions, TokenizerChoice
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Columns, Encoder
from lightning_llm.data.hashing import tokenizer_digest
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.sources.listing import DATA_FILES, Finder
from lightning_llm.errors import UserError
from lightning_llm.tasks.asr.migrations import FirstPartReader
from lightning_llm.text.packed import join_arrays


class ASRDataModule(TaskDataModule):
    """Clips and their transcripts, as padded batches in which clips are of like length.

    A batch holds log-mel features, or for a pretrained model the waveforms from which that computes its own.

    Args:
        train: Manifests (JSON lines, CSV, TSV, Kaldi, Lhotse, LibriSpeech), transcripts beside their audio, or shards
            with the audio inside (Parquet, tar): a file, folder, glob, URL or `Source`, or a list of them.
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
        features_on_device: Batches hold waveforms, and `ASRModule` computes their features on the training device.
        dedup: Train on only one copy of equal clips.
    """

    batch_kind = "speech"
    unit = "frames"
    state_version = 2

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        tokenizer: TokenizerChoice = None,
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
        features_on_device: bool = False,
        dedup: bool = False,
        **kwargs: Unpack[SharedDataOptions],
    ) -> None:
        task = SpeechTask.of(locals())
        super().__init__(train, max_length=batch_frames, batch_tokens=batch_frames, dedup=dedup, **kwargs)
        self._given = self._task = task
        self._follows_model = tokenizer is None and alphabet is None
        self._has_met = self._is_reading_alphabet = False
        self._alphabet: PreTrainedTokenizerBase | None = None

    @property
    def frontend(self) -> Frontend:
        return self._task.frontend

    @property
    def folding(self) -> Folding:
        return self._task.folding

    def has_tokenizer(self) -> bool:
        """Without training data, an alphabet has to come from the model."""
        return "train" in self.data_pipeline.splits or (
            self._task.known_tokenizer is not None and not self._follows_model
        )

    def keep_alphabet(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Take that of a model that resumes or is evaluated, in place of one that is read from the data."""
        is_new = self._alphabet is None or self._alphabet.get_vocab() != tokenizer.get_vocab()
        if self._task.known_tokenizer is None and characters_of(tokenizer) and is_new:
            self._alphabet = tokenizer
            self.forget()

    def meet(self, model: ModelInfo) -> None:
        """A model from scratch takes its alphabet from the data, so a second such module finds that unchanged."""
        needs, changes = model.settings.get("speech", Needs()), {"ctc_subsampling": model.settings["ctc_subsampling"]}
        if self._has_met and needs.family == self._task.needs.family == "own":
            if needs.normalizer is not self._task.needs.normalizer:
                self._task = replace(self._task, needs=replace(self._task.needs, normalizer=needs.normalizer))
                self.forget()
            return
        theirs, self._has_met = model.tokenizer(), True
        # For a pretrained model, `chars` asks for a new alphabet.
        may_extend = "train" in self.data_pipeline.splits and (self._follows_model or needs.family == "own")
        if may_extend and needs.learns_characters and characters_of(theirs):
            changes["extends"] = theirs
        elif self._follows_model and theirs is not None:
            changes["tokenizer"] = theirs
        self._task = self._given.for_model(needs, **changes)
        self._alphabet = None
        self.forget()

    def make_tokenizer(self, given: TokenizerChoice) -> PreTrainedTokenizerBase:
        """`chars` without an `alphabet` reads the transcripts of `train`, to find their characters."""
        if (tokenizer := self._task.known_tokenizer or self._alphabet) is None:
            if self._is_reading_alphabet:
                raise UserError("encode uses the tokenizer, whose characters are read from its results. Set alphabet.")
            self._is_reading_alphabet = True
            read = partial(self._task.tokenizer_from, self.data_pipeline.stream().corpus)
            try:
                tokenizer = self._alphabet = self.data_pipeline.on_every_rank(read)
            finally:
                self._is_reading_alphabet = False
        return tokenizer

    def make_finder(self) -> Finder:
        return DATA_FILES if self.data_pipeline.version == 1 else SPEECH_FILES

    def make_encoder(self, training: bool) -> Encoder:
        return self._task_for(training).encoder()

    def measure(self, record: Columns) -> tuple[int, int]:
        clip = StoredClip.of(record)
        return self.frontend.fbank.frames(int((clip.stretches[:, 1] - clip.stretches[:, 0]).sum())), len(clip.labels)

    def make_packer(self) -> Packer:
        return self._task.packer()

    def collate(self, records: list[Columns]) -> Batch:
        collator = self._collators[self.collating.training]
        return join_arrays(records, besides=CLIP_COLUMNS) | collator([[each] for each in records], self.collating.seed)

    def preview_of(self, batch: Batch) -> list[Sample]:
        clips = zip(batch["audio_paths"], batch["mel_lengths"].tolist(), batch["transcripts"], strict=True)
        return [[(f"{path}, {frames:,} frames: ", False), (text, True)] for path, frames, text in clips]

    def resume_settings(self) -> dict[str, Any]:
        # The module vouches for a tokenizer that is its own or is read from the data.
        given = None if self._follows_model else self._task.known_tokenizer
        return public_settings(self) | self._task.settings() | {"tokenizer": given and tokenizer_digest(given)}

    def _task_for(self, training: bool) -> SpeechTask:
        task = replace(self._task, reader=FirstPartReader if self.data_pipeline.version == 1 else AudioReader)
        return task if training else task.for_evaluation()

    @cached_property
    def _collators(self) -> dict[bool, Collator]:
        tokenizer, cache = self.tokenizer, self.data_pipeline.options.cache()
        return {training: self._task_for(training).collator(tokenizer, cache) for training in (True, False)}
