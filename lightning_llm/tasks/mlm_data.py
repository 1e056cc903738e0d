"""Data for masked-LM pretraining."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from transformers import AddedToken, PreTrainedTokenizerBase

from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.hashing import derive_seed
from lightning_llm.data.stream import Unit
from lightning_llm.errors import UserError
from lightning_llm.tasks.migrations.mlm import ChunksFirst
from lightning_llm.text.chunks import ChunkEncoder
from lightning_llm.text.masking import Masking
from lightning_llm.text.packed import pack_row


class MLMDataModule(TaskDataModule):
    """Lines of text joined into full chunks, and masked afresh each epoch. A quota and `val_size` count chunks.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        max_length: The length of a chunk, with its special tokens.
        mlm_probability: The share of a chunk's ordinary tokens to predict.
        whole_word_mask: Choose whole words instead of single tokens.
        mask_token: For a tokenizer that has none: add this one, such as `<mask>`.
        normalize: NFC, ASCII letters and digits, full-width katakana and single spaces. Off, lines are only stripped.
        dedup: Train on only one copy of equal documents.
        use_tokie: Tokenise with tokie where it gives the ids of `tokenizers`. Off, always use `tokenizers`.
    """

    _version = 2

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        max_length: int = 512,
        mlm_probability: float = 0.3,
        whole_word_mask: bool = False,
        mask_token: str | None = None,
        normalize: bool = True,
        dedup: bool = True,
        use_tokie: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, max_length=max_length, dedup=dedup, **kwargs)
        if not 0 < mlm_probability <= 1:
            raise UserError(f"mlm_probability is {mlm_probability}, but it must be above 0 and at most 1.")
        self.mlm_probability = mlm_probability
        self.whole_word_mask = whole_word_mask
        self.normalize = normalize
        self._mask_token = mask_token
        self._use_tokie = use_tokie

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = super().tokenizer
        if self._mask_token is not None and tokenizer.mask_token_id is None:
            tokenizer = deepcopy(tokenizer)
            tokenizer.add_special_tokens({"mask_token": AddedToken(self._mask_token, special=True, normalized=False)})
        return tokenizer

    @cached_property
    def _masking(self) -> Masking:
        return Masking(self.tokenizer, self.mlm_probability, self.whole_word_mask)

    def _encoder(self) -> Encoder:
        return ChunksFirst(self._chunks(), self._options.dedup) if self._version == 1 else self._chunks()

    def _encoder_for_evaluation(self) -> Encoder:
        return self._chunks()

    def _chunks(self) -> ChunkEncoder:
        options = {"normalize": self.normalize, "use_tokie": self._use_tokie}
        return ChunkEncoder(self.tokenizer, self._masking, self.max_length, **options)

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return self._masked(units, [derive_seed(seed, place) for place in range(len(units))])

    def _collate_for_evaluation(self, units: list[Unit], seed: int) -> Batch:
        """Each chunk's mask follows from its own ids, so it is the same in any batch, on any rank, at any time."""
        return self._masked(units, [xxhash.xxh3_64_intdigest(chunk["input_ids"].tobytes()) for (chunk,) in units])

    def _masked(self, units: list[Unit], seeds: list[int]) -> Batch:
        inputs, labels = [], []
        for (chunk,), seed in zip(units, seeds, strict=True):
            ids, chosen = self._masking.apply(chunk, seed)
            inputs.append(ids)
            labels.append(np.full_like(ids, IGNORE))
            labels[-1][chosen] = chunk["input_ids"][chosen]
        return pack_row(inputs, labels, causal=False)
