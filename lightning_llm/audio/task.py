"""Speech as a task: its encoder, its packer and its collators, from one set of options."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.alphabet import alphabet_of
from lightning_llm.audio.augment import Augmentation
from lightning_llm.audio.batches import Collator
from lightning_llm.audio.clips import ClipEncoder, ClipRules
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.reading import AudioReader
from lightning_llm.audio.transcripts import CodePoints, Labeller, char_tokenizer, fold
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.planning.bucketing import Buckets
from lightning_llm.errors import UserError, require_positive
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

TokenizerChoice = str | os.PathLike[str] | PreTrainedTokenizerBase

# No transcript has more labels, so every budget above a clip and these shares one prepared copy of the data.
_MOST_LABELS = 10_000


@dataclass(frozen=True)
class SpeechTask:
    """`ASRDataModule` explains the options."""

    frontend: Frontend
    augmentation: Augmentation
    batch_frames: int = 16_000
    min_clip_frames: int = 10
    lowercase: bool = False
    strip_punctuation: bool = False
    add_bos: bool = False
    add_eos: bool = False
    cache_features: bool = False
    alphabet: str | None = None
    tokenizer: TokenizerChoice = "chars"
    ctc_subsampling: int | None = None
    reader: type[AudioReader] = AudioReader

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "SpeechTask":
        """From the arguments of `ASRDataModule` or `ASRDataset`, each of which goes to the field of its name."""

        def build(part: Any, **others: Any) -> Any:
            return part(**{field.name: options[field.name] for field in fields(part) if field.name in options} | others)

        augmentation = build(Augmentation, speeds=tuple(options.get("speeds", Augmentation.speeds)))
        tokenizer = "chars" if options["tokenizer"] is None else options["tokenizer"]
        task: SpeechTask = build(cls, frontend=build(Frontend), augmentation=augmentation, tokenizer=tokenizer)
        return task

    def __post_init__(self) -> None:
        require_positive(
            batch_frames=self.batch_frames, min_clip_frames=self.min_clip_frames, ctc_subsampling=self.ctc_subsampling
        )
        if self.min_clip_frames > (most := self.frontend.max_clip_frames):
            raise UserError(f"min_clip_frames is {self.min_clip_frames}, above max_clip_frames ({most}).")
        if self.alphabet is not None and self.tokenizer != "chars":
            raise UserError("alphabet belongs to the chars tokenizer, but there is another. Set alphabet to null.")

    @cached_property
    def known_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Nothing if the alphabet has yet to be read from the data."""
        if self.tokenizer != "chars":
            return load_tokenizer(self.tokenizer)
        return None if self.alphabet is None else char_tokenizer(fold(self.alphabet))

    def tokenizer_from(self, corpus: Corpus, known: Iterable[str] = ()) -> PreTrainedTokenizerBase:
        """`chars` over all of its transcripts, and the characters that a model knows already."""
        found = alphabet_of(corpus, lowercase=self.lowercase, strip_punctuation=self.strip_punctuation)
        return char_tokenizer([*found, *known])

    def settings(self) -> dict[str, Any]:
        """All but the tokenizer that decides the batches."""
        own = ("batch_frames", "min_clip_frames", "lowercase", "strip_punctuation", "add_bos", "add_eos")
        chosen = {name: getattr(self, name) for name in (*own, "ctc_subsampling")}
        return asdict(self.frontend) | asdict(self.augmentation) | chosen

    def for_evaluation(self) -> "SpeechTask":
        """An error rate also counts the clips that CTC could not be trained on."""
        loaded = self.known_tokenizer or "chars"
        return replace(self, augmentation=Augmentation(), ctc_subsampling=None, tokenizer=loaded, alphabet=None)

    def encoder(self) -> ClipEncoder:
        return ClipEncoder(self._rules(), Labeller(self.known_tokenizer, self.add_bos, self.add_eos))

    def packer(self) -> Buckets:
        return Buckets(self.batch_frames, self.augmentation.stretch)

    def collator(self, tokenizer: PreTrainedTokenizerBase, cache: Cache) -> Collator:
        """`tokenizer` is the known one, or else what `tokenizer_from` gave."""
        to_ids = CodePoints(tokenizer) if self.known_tokenizer is None else np.asarray
        kept = cache if self.cache_features else None
        return Collator(self._rules(), self.augmentation, self.batch_frames, to_ids, kept)

    def _rules(self) -> ClipRules:
        room = min(self.batch_frames, self.frontend.max_clip_frames + _MOST_LABELS)
        folding = self.lowercase, self.strip_punctuation
        return ClipRules(self.frontend, self.min_clip_frames, *folding, room, self.ctc_subsampling, self.reader)
