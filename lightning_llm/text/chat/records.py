"""Records and answers as reward and metric functions get them."""

from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_llm.text.chat.conversations import DIALOGUES, Conversation, Dialogue
from lightning_llm.text.chat.messages import UnusableConversation, malformed
from lightning_llm.text.chat.template import ANSWER_TAGS
from lightning_llm.text.fields import folded
from lightning_llm.text.tokenization.spans import Span

_NOT_FOR_FUNCTIONS = ("prompt", "input_ids", "labels", "completion_mask", "assistant_masks")


class Transcriber:
    """Ids as a reward function sees them: without special tokens, apart from the think and answer tags."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._hidden = {number for number, token in added if token.special and token.content not in ANSWER_TAGS}

    def __call__(self, ids: Sequence[int]) -> str:
        shown = [token for token in ids if token not in self._hidden]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))


def question_of(
    record: Any, dialogue: Dialogue, ids: NDArray[Any], turns: list[Span], kept: Span, transcribe: Transcriber
) -> NDArray[Any]:
    """JSON of the `prompt` before the last answer that begins among the `kept` ids, and of the record's `fields`.

    That answer is the field `answer`, unless the record has its own. `prompt_length` counts the kept ids before it.
    """
    turns = turns or [(1, len(ids))]
    start, stop = turn = ([turn for turn in turns if kept[0] < turn[0] < kept[1]] or turns)[-1]
    given = record if isinstance(record, dict) else {}
    fields = {str(name): value for name, value in given.items() if name not in _NOT_FOR_FUNCTIONS and _is_json(value)}
    messages = dialogue.messages if isinstance(dialogue, Conversation) else []
    trained = [place for place, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each]
    if trained and (place := trained[max(len(trained) - len(turns) + turns.index(turn), 0)]):
        is_chat = not given or any(isinstance(folded(given).get(name), list) for name in (*DIALOGUES, "prompt"))
        asked = [{key: value for key, value in each.items() if key != "weight"} for each in messages[:place]]
        prompt, answer = asked if is_chat else asked[-1]["content"], messages[place]["content"]
    else:
        prompt, answer = transcribe(ids[:start].tolist()), ""
    if folded(fields).get("answer") is None:
        fields["answer"] = answer or transcribe(ids[start:stop].tolist())
    return as_json({"prompt_length": max(start - kept[0], 1), "prompt": prompt, "fields": fields})


def as_json(value: Any) -> NDArray[Any]:
    def as_text(item: Any) -> str:
        if not isinstance(item, Decimal | timedelta):
            raise TypeError
        return str(item)

    try:
        options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
        return np.frombuffer(orjson.dumps(value, as_text, options), np.uint8)
    except TypeError as error:
        raise malformed("a field that is not JSON", str(error)) from error


def _is_json(value: Any) -> bool:
    try:
        as_json(value)
    except UnusableConversation:
        return False
    return True
