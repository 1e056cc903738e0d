"""Data for pretraining."""

from typing import Any

from lightning_llm.core.datamodule.corpora import Inputs
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.data.dataset import Batch
from lightning_llm.data.encoding import Encoder
from lightning_llm.data.planning.packing import Blocks, Packer
from lightning_llm.data.stream import Unit
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.packed import collate_blocks


class PretrainDataModule(TaskDataModule):
    """Documents with an EOS after each, cut into blocks of `max_length`.

    Args:
        train: A file, folder, glob, URL or `Source`, or a list of them.
        isolate_documents: Attention and positions restart at each document. Off, they restart only at each block.
        stride: Tokens from one training block to the next. Below `max_length`, blocks overlap. Default: `max_length`.
        dedup: Train on only one copy of equal documents.
        normalize: Apply masked LM's normaliser to each line of a text.
        use_tokie: Tokenise with tokie where it gives the ids of `tokenizers`. Off, always use `tokenizers`.
    """

    def __init__(
        self,
        train: Inputs | None = None,
        *,
        isolate_documents: bool = True,
        stride: int | None = None,
        dedup: bool = True,
        normalize: bool = False,
        use_tokie: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, dedup=dedup, **kwargs)
        self.isolate_documents = isolate_documents
        self.stride = stride
        self.normalize = normalize
        self._use_tokie = use_tokie
        self._blocks = Blocks(self.max_length, self.batch_tokens, stride, isolate_documents)

    def _encoder(self) -> Encoder:
        return DocumentEncoder(self.tokenizer, self._use_tokie, self.normalize)

    def _packer(self) -> Packer:
        return self._blocks

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return collate_blocks(units, seed, isolate_documents=self.isolate_documents)
