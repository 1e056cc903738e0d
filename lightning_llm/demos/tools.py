"""A calculator, and conversations from which a tiny model learns that it has one."""

import operator
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import get_json_schema

from lightning_llm.text.chat.template import with_template
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_CALLING_SHARE = 0.25
# It lists tools by name alone, since in bytes a schema would be most of every prompt.
_TEMPLATE = """\
{%- if tools -%}<system>{% for tool in tools %}{{ tool.function.name }}{% endfor %}</s>{%- endif -%}
{%- for message in messages -%}
    <{{ message.role }}>{{ message.content or "" }}
    {%- for call in message.tool_calls or [] -%}<tool_call>{{ call.function | tojson }}</tool_call>{%- endfor -%}
    </s>
{%- endfor -%}
{%- if add_generation_prompt -%}<assistant>{%- endif -%}
"""


def calculator(expression: str) -> float:
    """Adds, subtracts, multiplies or divides two whole numbers.

    Args:
        expression: Such as 27*48.
    """
    if (parts := re.fullmatch(r"\s*(-?\d+)\s*([-+*/])\s*(-?\d+)\s*", expression)) is None:
        raise ValueError("Write a sum such as 27*48.")
    result: float = _OPERATORS[parts[2]](int(parts[1]), int(parts[3]))
    return result


def calling_tokenizer() -> PreTrainedTokenizerBase:
    """`bytes`, with a template and tokens for tools."""
    tokenizer = with_template(load_tokenizer("bytes"), _TEMPLATE)
    tokenizer.add_tokens(["<tool>", "<tool_call>", "</tool_call>"], special_tokens=True)
    return tokenizer


def lessons(records: Iterable[dict[str, str]], seed: int = 0) -> Iterator[dict[str, Any]]:
    """For SFT: a quarter of the answers come from the calculator, and the others are given outright."""
    rng, tools = random.Random(seed), [get_json_schema(calculator)]
    for record in records:
        call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": record["question"]}}}
        calling = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": record["answer"]},
        ]
        turns = calling if rng.random() < _CALLING_SHARE else []
        asked, said = (
            {"role": "user", "content": record["question"]},
            {"role": "assistant", "content": record["answer"]},
        )
        yield {"messages": [asked, *turns, said], "tools": tools}
