"""Batches of speech as a dataset that needs no Lightning."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any

from lightning_llm.audio.augment import Augmentation
from lightning_llm.audio.corpora.finder import SPEECH_FILES
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.task import SpeechTask, TokenizerChoice
from lightning_llm.data.dataset import Batch, PlannedDataset
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.sources.source import Sources
from lightning_llm.data.stats import DataStats, total
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError, suggestion

_NOT_OPTIONS = {"frontend", "augmentation", "reader", "needs", "extends", "is_training"}


class ASRDataset(PlannedDataset):
    """One rank's batches of speech for an epoch, to iterate directly or in a `DataLoader(batch_size=None)`.

    A batch holds `mel` [B, T, 80], `mel_lengths`, `txt` [B, S] padded with 0, `txt_lengths`, `audio_paths` and
    `transcripts`, its own number of `targets` (labels), and the `step_targets` of its whole optimiser step over all
    ranks. All ranks get the same number of batches. Where there are too few clips for that, a filler has no targets:
    one clip of zeros with no text and an empty path. The other arguments are those of `ASRDataModule`.

    Args:
        manifest: A file, folder, glob, URL or `Source`, or a list of them.
        tokenizer: A Hub name, a folder, a tokenizer, or `chars`. Give a validation set the training set's `tokenizer`.
        model: An `ASRModule` with a pretrained model. Its tokenizer is used, and the batches are those that it takes.
        ctc_subsampling: Frames for each output of a CTC model. If set, clips too short for their labels are left out.
        rank: Which of the `world_size` shares of each step this is.
        world_size: The number of processes that train together.
        batches_per_step: Micro-batches in one optimiser step, over all ranks. Default: `world_size`.
        speech_options: Those of `ASRDataModule`, from `features` to `features_on_device`. `normalize` is `none` by
            default.
    """

    def __init__(
        self,
        manifest: Sources,
        tokenizer: TokenizerChoice = "chars",
        *,
        model: Any = None,
        ctc_subsampling: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        batches_per_step: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        dedup: bool = False,
        window_size: int | str = "512MB",
        shuffle_buffer: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        max_bad_fraction: float = 0.01,
        **speech_options: Any,
    ) -> None:
        known = {field.name for part in (SpeechTask, Frontend, Augmentation) for field in fields(part)} - _NOT_OPTIONS
        for name in speech_options.keys() - known:
            raise UserError(f"ASRDataset has no option {name}.{suggestion(name, known)}")
        task = SpeechTask.of(locals() | speech_options)
        if model is not None:
            task = task.for_model(model.settings_for_data()["speech"], tokenizer=model.tokenizer or task.tokenizer)
        parts, options = (task.encoder(), task.packer(), self._collate_clips), CorpusOptions.of(locals())
        super().__init__(manifest, *parts, options, batches_per_step, rank, world_size, SPEECH_FILES)
        self.tokenizer = task.known_tokenizer or task.tokenizer_from(self._corpus)
        self.frontend, self.folding = task.frontend, task.folding
        self._collator = task.collator(self.tokenizer, options.cache())

    def __iter__(self) -> Iterator[Batch]:
        return (batch if batch["targets"] else _blank(batch) for batch in super().__iter__())

    @cached_property
    def stats(self) -> DataStats:
        """What was read, kept and left out in an epoch."""
        (last,) = deque(self._corpus.epoch(), maxlen=1)
        return total(last.stats)

    def _collate_clips(self, units: list[Unit], seed: int) -> Batch:
        return self._collator(units, seed)


def _blank(filler: Batch) -> Batch:
    """The plan lends a filler a real clip, which a loop that knows nothing of fillers would train on twice."""
    zeros = {name: filler[name] * 0 for name in filler.keys() & {"mel", "waveforms", "txt", "txt_lengths"}}
    return filler | zeros | {"audio_paths": [""], "transcripts": [""]}
