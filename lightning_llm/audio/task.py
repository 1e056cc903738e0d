"""Speech as a task: its encoder, its packer and its collators, from one set of options."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from lightning_llm.audio.alphabet import alphabet_of
from lightning_llm.audio.augment import Augmentation
from lightning_llm.audio.batches import Collator
from lightning_llm.audio.characters import char_tokenizer, characters_of, ctc_tokenizer, is_for_ctc, only_case
from lightning_llm.audio.clips import ClipEncoder, ClipRules
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.needs import Needs
from lightning_llm.audio.reading import AudioReader
from lightning_llm.audio.transcripts import CodePoints, Labeller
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
    features_on_device: bool = False
    alphabet: str | None = None
    tokenizer: TokenizerChoice = "chars"
    ctc_subsampling: int | None = None
    reader: type[AudioReader] = AudioReader
    needs: Needs = field(default_factory=Needs)
    extends: PreTrainedTokenizerBase | None = None
    """A model's tokenizer of characters, to which `chars` adds those of the data."""
    is_training: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "SpeechTask":
        """From the arguments of `ASRDataModule` or `ASRDataset`, each of which goes to the field of its name."""

        def build(part: Any, **others: Any) -> Any:
            return part(**{each.name: options[each.name] for each in fields(part) if each.name in options} | others)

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
        if self.cache_features and self.features_on_device:
            raise UserError(
                "cache_features keeps features that the loader computes. Turn it or features_on_device off."
            )

    def for_model(self, needs: Needs, **changes: Any) -> "SpeechTask":
        task = replace(self, needs=needs, **changes)
        if needs.family == "own":
            return task
        task._require_suited()
        most = min(self.frontend.max_clip_frames, needs.window or self.frontend.max_clip_frames)
        frontend = replace(self.frontend, normalize="none", max_clip_frames=most)
        return replace(task, frontend=frontend, features_on_device=True)

    @cached_property
    def known_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Nothing if the alphabet has yet to be read from the data."""
        if self.tokenizer != "chars":
            return load_tokenizer(self.tokenizer)
        return None if self.alphabet is None else self._tokenizer_of(Folding()(self.alphabet))

    @cached_property
    def folding(self) -> Folding:
        """A pretrained model that writes in one case alone gets its transcripts in that case."""
        case = only_case(self.extends or self.known_tokenizer)
        return Folding(case or ("lower" if self.lowercase else None), self.strip_punctuation)

    def tokenizer_from(self, corpus: Corpus) -> PreTrainedTokenizerBase:
        """`chars` over all of its transcripts."""
        return self._tokenizer_of(alphabet_of(corpus, self.folding))

    def settings(self) -> dict[str, Any]:
        """All but the tokenizer that decides the batches."""
        own = ("batch_frames", "min_clip_frames", "lowercase", "strip_punctuation", "add_bos", "add_eos")
        chosen = {name: getattr(self, name) for name in (*own, "ctc_subsampling")}
        language = {"language": self.needs.prompt.chosen} if self.needs.prompt else {}
        return asdict(self.frontend) | asdict(self.augmentation) | chosen | language

    def for_evaluation(self) -> "SpeechTask":
        """An error rate also counts the clips that CTC could not be trained on."""
        plain: dict[str, Any] = {"tokenizer": self.known_tokenizer or "chars", "alphabet": None}
        return replace(self, augmentation=Augmentation(), ctc_subsampling=None, is_training=False, **plain)

    def encoder(self) -> ClipEncoder:
        labeller = Labeller(self.known_tokenizer, self.add_bos, self.add_eos)
        # Only in an evaluation do the words of a clip that is left out count.
        return ClipEncoder(self._rules(), labeller, None if self.is_training else self.needs.normalizer)

    def packer(self) -> Buckets:
        return Buckets(self.batch_frames, self.augmentation.stretch, floor=self.needs.window)

    def collator(self, tokenizer: PreTrainedTokenizerBase, cache: Cache) -> Collator:
        """`tokenizer` is the known one, or else what `tokenizer_from` gave."""
        to_ids = CodePoints(tokenizer) if self.known_tokenizer is None else np.asarray
        kept, bins = cache if self.cache_features else None, self.needs.bins if self.features_on_device else None
        return Collator(self._rules(), self.augmentation, self.batch_frames, to_ids, kept, bins)

    def _tokenizer_of(self, alphabet: str) -> PreTrainedTokenizerBase:
        if self.needs.family == "ctc":
            return ctc_tokenizer(alphabet, self.extends)
        return char_tokenizer([*alphabet, *characters_of(self.extends)])

    def _rules(self) -> ClipRules:
        room, needs = min(self.batch_frames, self.frontend.max_clip_frames + _MOST_LABELS), self.needs
        limits = self.min_clip_frames, room, self.ctc_subsampling, needs.window
        needs_language = self.is_training and needs.prompt is not None
        return ClipRules(self.frontend, self.folding, *limits, needs.prompt, needs_language, self.reader)

    def _require_suited(self) -> None:
        """Refuse the options that a transformers model has no use for."""
        needs, tokenizer = self.needs, self.known_tokenizer
        unused = {"cache_features": self.cache_features, "add_bos": self.add_bos, "add_eos": self.add_eos}
        for name in (
            name for name, is_set in (unused | {"features": self.frontend.features != "kaldi"}).items() if is_set
        ):
            raise UserError(f"{name} is set, but a pretrained model has its own features and labels. Leave it out.")
        if self.augmentation.has_masks and not needs.bins:
            raise UserError(
                "frequency_masks and time_masks mask features, but this model hears the waveform and masks by itself. "
                "Set mask_time_prob or mask_feature_prob in model_kwargs instead."
            )
        if self.batch_frames <= needs.window:
            raise UserError(f"The model pads each clip to {needs.window:,} frames. Raise batch_frames above that.")
        if needs.prompt is not None and (tokenizer is None or "<|notimestamps|>" not in tokenizer.get_vocab()):
            raise UserError("Whisper needs its own tokenizer. Set the data's tokenizer and alphabet to null.")
        if needs.family == "ctc" and tokenizer is not None and not is_for_ctc(tokenizer):
            raise UserError("A CTC model of transformers needs a Wav2Vec2CTCTokenizer. Set tokenizer to chars or null.")
