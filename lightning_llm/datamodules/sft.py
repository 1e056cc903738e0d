"""Data for supervised fine-tuning."""

from typing import Any

from lightning_llm.datamodules.base import Inputs
from lightning_llm.datamodules.chat import ChatDataModule, pack_marked
from lightning_llm.engine.dataset import Batch
from lightning_llm.engine.encoding import Encoder
from lightning_llm.engine.stream import Unit
from lightning_llm.errors import UserError
from lightning_llm.text.chat import ConversationEncoder


class SFTDataModule(ChatDataModule):
    """Conversations in any common shape, with the loss on the assistant's turns and their end tokens.

    Args:
        train: A file, folder, glob or `Source`, or a list of them.
        mask_prompt: Train only on the assistant's turns. Off, train on every token.
        last_turn_only: Train only on the last of the assistant's turns.
    """

    def __init__(
        self, train: Inputs | None = None, *, mask_prompt: bool = True, last_turn_only: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(train, **kwargs)
        if last_turn_only and not mask_prompt:
            raise UserError("last_turn_only is on, but mask_prompt is off, which trains on everything. Change one.")
        self.mask_prompt = mask_prompt
        self.last_turn_only = last_turn_only

    def _encoder(self) -> Encoder:
        return ConversationEncoder(self.tokenizer, self._chat_options(), self.mask_prompt, self.last_turn_only)

    def _collate(self, units: list[Unit], seed: int) -> Batch:
        return pack_marked([(record["input_ids"], record["trained"]) for (record,) in units])
