"""Problems with a worked solution or a known result, as MATH and verl keep them."""

from typing import Any

from lightning_llm.text.chat.conversations import ANSWERS, DIALOGUES, QUESTIONS
from lightning_llm.text.chat.messages import first_of
from lightning_llm.text.fields import folded

FIELDS = ("problem", "solution", "reward_model", "extra_info")


def from_solution(fields: dict[str, Any]) -> dict[str, Any]:
    """Beside a problem's `solution`, its `answer` is only the result."""
    if "problem" in fields and first_of(fields, *QUESTIONS, *DIALOGUES) is None:
        worked = first_of(fields, *(name for name in ANSWERS if name != "answer"), "solution")
        return fields | {"question": fields["problem"]} | ({} if worked is None else {"output": worked})
    if fields.get("solution") is not None and first_of(fields, *ANSWERS, *DIALOGUES) is None:
        return fields | {"output": fields["solution"]}
    return fields


def from_verl(fields: dict[str, Any]) -> dict[str, Any]:
    """Its worked answer, if it has one, is under `extra_info`."""
    if (truth := _inside(fields, "reward_model", "ground_truth")) is None or first_of(fields, *ANSWERS, *DIALOGUES):
        return fields
    return fields | {"output": _inside(fields, "extra_info", "answer") or truth}


def known_answer(fields: dict[str, Any]) -> Any:
    """What rewards get as `answer` from a record that has it under another name."""
    truth = _inside(fields, "reward_model", "ground_truth")
    return fields.get("solution") if truth is None else truth


def _inside(fields: dict[str, Any], outer: str, inner: str) -> Any:
    return folded(nested).get(inner) if isinstance(nested := fields.get(outer), dict) else None
