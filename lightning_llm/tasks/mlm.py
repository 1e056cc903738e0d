"""Pretraining a masked language model."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from torch import nn
from transformers import AddedToken, AutoModelForMaskedLM, PreTrainedTokenizerBase

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.console import say
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.module.metrics import Sums, by_record
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import Inputs, TextOptions, TokenizerChoice
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns, Dropped, Encoder
from lightning_llm.data.hashing import derive_seed
from lightning_llm.data.options import Dedup
from lightning_llm.errors import UserError
from lightning_llm.tasks.migrations import ChunksFirst
from lightning_llm.text.chunks import ChunkEncoder
from lightning_llm.text.masking import Masking
from lightning_llm.text.packed import join_arrays, pack_row


class MLMDataModule(TaskDataModule):
    """Lines of text joined into full chunks, and masked afresh each epoch. A quota and `val_size` count chunks.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        max_length: The length of a chunk, with its special tokens.
        mlm_probability: The share of a chunk's ordinary tokens to predict.
        whole_word_mask: Choose whole words instead of single tokens.
        mask_token: For a tokenizer that has none: add this one, such as `<mask>`.
        normalize: NFC, ASCII letters and digits, full-width katakana and single spaces. Off, lines are only stripped.
        dedup: Train on only one copy of equal documents, or with `near` also of those that are nearly equal.
        use_tokie: Tokenise with tokie where it gives the ids of `tokenizers`. Off, always use `tokenizers`.
    """

    batch_kind = "masked"
    state_version = 2

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        max_length: int = 512,
        mlm_probability: float = 0.3,
        whole_word_mask: bool = False,
        mask_token: str | None = None,
        normalize: bool = True,
        dedup: Dedup = True,
        use_tokie: bool = True,
        **kwargs: Unpack[TextOptions],
    ) -> None:
        super().__init__(train, max_length=max_length, dedup=dedup, **kwargs)
        if not 0 < mlm_probability <= 1:
            raise UserError(f"mlm_probability is {mlm_probability}, but it must be above 0 and at most 1.")
        self.mlm_probability = mlm_probability
        self.whole_word_mask = whole_word_mask
        self.normalize = normalize
        self._mask_token = mask_token
        self._use_tokie = use_tokie

    def make_tokenizer(self, given: TokenizerChoice) -> PreTrainedTokenizerBase:
        tokenizer = super().make_tokenizer(given)
        if self._mask_token is not None and tokenizer.mask_token_id is None:
            tokenizer = deepcopy(tokenizer)
            tokenizer.add_special_tokens({"mask_token": AddedToken(self._mask_token, special=True, normalized=False)})
        return tokenizer

    def make_encoder(self, training: bool) -> Encoder:
        options = {"normalize": self.normalize, "use_tokie": self._use_tokie}
        encoder = ChunkEncoder(self.tokenizer, self._masking, self.max_length, **options)
        if training and self.data_pipeline.version == 1:
            return ChunksFirst(encoder, bool(self.data_pipeline.options.dedup))
        return encoder

    def measure(self, record: Columns) -> tuple[int, int] | Dropped:
        """`encode` gives whole documents. Their targets are counted once they have been joined into chunks."""
        return (length, 0) if (length := len(record["input_ids"])) else Dropped("empty")

    def collate(self, records: list[Columns]) -> Batch:
        inputs, labels = [], []
        for place, chunk in enumerate(records):
            ids, chosen = self._masking.apply(chunk, self._seed_of(place, chunk))
            inputs.append(ids)
            labels.append(np.full_like(ids, IGNORE))
            labels[-1][chosen] = chunk["input_ids"][chosen]
        others = join_arrays(records, besides=("input_ids", "word_starts"))
        return others | pack_row(inputs, labels, causal=False)

    @cached_property
    def _masking(self) -> Masking:
        return Masking(self.tokenizer, self.mlm_probability, self.whole_word_mask)

    def _seed_of(self, place: int, chunk: Columns) -> int:
        """In an evaluation a chunk's mask follows from its ids, so it is the same in any batch and at any time."""
        if self.collating.training:
            return derive_seed(self.collating.seed, place)
        return xxhash.xxh3_64_intdigest(chunk["input_ids"].tobytes())


class MLMModule(TaskModule):
    """Masked-token prediction for any `AutoModelForMaskedLM`. Logs `loss` and `masked_accuracy`."""

    auto_class = AutoModelForMaskedLM
    batch_kinds = ("masked",)

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if "input_ids" in batch and "labels" not in batch:
            raise UserError("A batch has no labels. Mask it first, such as with DataCollatorForLanguageModeling.")
        return self.packed.loss_with_metrics(batch, accuracy="masked_accuracy")

    def on_fit_start(self) -> None:
        # A head that is tied to the embeddings counts once, with them.
        tables = sum(module.weight.numel() for module in self.model.modules() if isinstance(module, nn.Embedding))
        everything = sum(weight.numel() for weight in self.model.parameters())
        say(f"Parameters: {tables:,} in embeddings and {everything - tables:,} in layers, {everything:,} in all.")
