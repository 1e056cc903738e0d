"""The rewards that come with the package. Each is called as TRL calls one, and gives a number for each completion."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any
from unicodedata import normalize

from lightning_llm.errors import import_extra

Completion = str | Sequence[dict[str, Any]]

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A minus that follows a term is a subtraction or a range, and no sign.
_NUMBER = re.compile(rf"(?P<sign>(?<![A-Za-z\d)])-)?[$€£¥]?(?P<above>{_DIGITS})(?:/(?P<below>\d+))?")
_NO_WORD = re.compile(r"[-\d\\/^()#√π]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")
_ANSWER = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)
_TAG = re.compile(r"(</?think>|</?answer>)")
_IS_MARKED = re.compile(r"\\boxed|\\[(\[]|\$.+\$", re.DOTALL)
_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{4,}|[A-Za-z]{2,} [A-Za-z]{2,}|[^\W\d_A-Za-zα-ω]")
_LONGEST_NUMBER = 100
_FREE_SHARE = 0.8


def numeric_answer_reward(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if a completion's final number equals that of the record's `answer`, else 0.

    The final number is sought outside the reasoning and inside any answer tags: the one in the last `\\boxed{}`, else
    the first after `####`, else the last. An `answer` that has no single plain number in that place gives None.
    """
    wanted = [_wanted_number(str(value)) for value in answer]
    found = [_given_number(_text(completion)) for completion in completions]
    return [None if right is None else float(given == right) for given, right in zip(found, wanted, strict=True)]


def math_answer_reward(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if a completion's final answer is mathematically equal to the record's `answer`, else 0, by `math-verify`.

    It knows formulas, sets, intervals and matrices. An `answer` in which it finds none of those gives None.
    """
    library = import_extra("math_verify", "math", "math_answer_reward")
    wanted = {text: library.parse(_as_latex(text)) for text in {str(each) for each in answer if each is not None}}
    rights = [None if each is None else wanted[str(each)] for each in answer]
    given = zip(map(_text, completions), rights, strict=True)
    return [float(library.verify(right, library.parse(_as_latex(text)))) if right else None for text, right in given]


def exact_match(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if a completion says the record's `answer`, or one of a list of them, else 0. Without an answer it gives None.

    Reasoning, answer tags and the amount of white space do not count.
    """
    wanted = [{_said(str(each)) for each in (own if isinstance(own, list) else [own])} for own in answer]
    given = zip(map(_text, completions), wanted, answer, strict=True)
    return [None if own is None else float(_said(text) in right) for text, right, own in given]


def think_format_reward(completions: Sequence[Completion], **_: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with only white space around the parts and an answer, else 0."""
    return [float(_is_formatted(_text(completion))) for completion in completions]


def length_reward(completion_ids: Sequence[Sequence[int]], max_completion_length: int, **_: Any) -> list[float]:
    """DAPO's soft penalty: 0 up to four fifths of `max_completion_length`, then falling evenly to -1 at that length."""
    free = _FREE_SHARE * max_completion_length
    return [min(0.0, (free - len(ids)) / (max_completion_length - free)) for ids in completion_ids]


def _said(text: str) -> str:
    """What a text says outside its reasoning, and inside its answer tags if it has any."""
    said = text.rpartition("</think>")[2].partition("<think>")[0]
    return " ".join([said, *_ANSWER.findall(said)][-1].split())


def _as_latex(text: str) -> str:
    """What a text concludes. Without dollar signs around a bare formula, `2\\pi` would be read as 2."""
    said = _said(text).rpartition("####")[2].strip()
    return said if _IS_MARKED.search(said) or _PROSE.search(said) else f"${said.rstrip('.')}$"


def _given_number(completion: str) -> Fraction | None:
    conclusion, is_announced = _conclusion(completion)
    numbers = list(_NUMBER.finditer(conclusion))
    return _value(numbers[0 if is_announced else -1]) if numbers else None


def _wanted_number(answer: str) -> Fraction | None:
    """A guess at `1250,5`, `(5)` or `2\\pi` would reward wrong completions, so only words may surround the number."""
    number = _NUMBER.search(conclusion := _conclusion(answer)[0])
    if number is None or _NO_WORD.search(conclusion[: number.start()] + conclusion[number.end() :]):
        return None
    return _value(number)


def _conclusion(text: str) -> tuple[str, bool]:
    """The part of a text that holds its result, and whether `####` announced it."""
    # Full-width digits count, but a full-width comma between them separates two numbers.
    text = normalize("NFKC", text.replace("，", "; ")).replace("−", "-").replace("{,}", ",").replace("\\$", "$")
    said = _LATEX_FRACTION.sub(r"\1/\2", _said(text))
    boxed, (_, marked, rest) = _BOXED.findall(said), said.rpartition("####")
    return (boxed[-1], False) if boxed else (rest, bool(marked))


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST_NUMBER or not (below := int(number["below"] or 1)):
        return None
    return Fraction(Decimal(number["above"].replace(",", ""))) / (-below if number["sign"] else below)


def _is_formatted(text: str) -> bool:
    parts = _TAG.split(text)
    if parts[1::2] != ["<think>", "</think>", "<answer>", "</answer>"]:
        return False
    before, _, between, answer, after = (part.strip() for part in parts[::2])
    return bool(answer) and not (before or between or after)


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])
