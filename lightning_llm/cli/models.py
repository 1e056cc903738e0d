"""Loading a model to try it, for `generate` and `evaluate`."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import is_recogniser, notes_of
from lightning_llm.modeling.loading.heads import saved_head
from lightning_llm.modeling.loading.source import ModelSource, export_in
from lightning_llm.modeling.packed.image_text import needs_images


class Loaded(NamedTuple):
    name: str
    """The export's folder, or a Hub name."""
    model: Any
    tokenizer: PreTrainedTokenizerBase
    sees_images: bool
    notes: dict[str, Any]

    @property
    def chats(self) -> bool:
        """A tokenizer may have a template that the model never saw, so an export of ours says how it was trained."""
        return bool(self.notes.get("chat", self.tokenizer.chat_template))


def load(given: str, device: str, with_images: bool = False, **model_kwargs: Any) -> Loaded:
    """An export, an adapter, a finished run or a Hub name."""
    name = export_in(given)
    if is_recogniser(folder := Path(name).expanduser()):
        raise UserError(f"{folder} is a speech model. Use lightning-llm transcribe.")
    if saved_head(name, model_kwargs) is not None:
        raise UserError(f"{given} judges texts, and writes none. Use lightning-llm score, or transformers' pipeline.")
    source = ModelSource(name, model_kwargs=model_kwargs)
    sees = with_images or needs_images(source)
    model: Any = source.build(AutoModelForImageTextToText if sees else AutoModelForCausalLM, None)
    return Loaded(name, model.to(device), source.tokenizer(name), sees, notes_of(folder))
