"""Every shape of record gives the conversation that it stands for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm.data.encoding import Dropped, Example, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.data.sources.source import Source
from lightning_llm.text.chat.conversations import FIELDS, read_dialogue
from lightning_llm.text.chat.examples import ChatOptions, ConversationEncoder, PairEncoder
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
SYSTEM, USER, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in (("system", "S"), ("user", "Q\nI"), ("assistant", "10"), ("assistant", "no"))
)
SHAREGPT = [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "10"}]
PROMPT = "<system>S</s><user>Q\nI</s><assistant>"


def sft(record):
    return ConversationEncoder(BYTES, ChatOptions(99), True, False).encode([record], Source("records"))[0]


def pair(record, max_length=99, **options):
    return PairEncoder(BYTES, ChatOptions(max_length, **options)).encode([record], Source("records"))[0]


def marked(example, ids, trained):
    """The text, and the trained part of it."""
    ids, trained = example.columns[ids], example.columns[trained]
    return BYTES.decode(ids.tolist()), BYTES.decode(ids[trained > 0].tolist())


@pytest.mark.parametrize(
    "record",
    [
        [SYSTEM, USER, GOOD],
        {"messages": [SYSTEM, USER, GOOD], "label": True},
        {" Messages": [{"Role": "Developer ", "CONTENT": "S"}, USER, {"role": "assistant", "content": 10}]},
        {
            "messages": [
                SYSTEM,
                USER | {"content": [{"type": "text", "text": "Q\n"}, {"type": "text", "value": "I"}]},
                GOOD,
            ]
        },
        {"messages": [SYSTEM, USER, GOOD | {"tool_calls": None, "reasoning_content": None}], "tools": None},
        {"conversations": SHAREGPT, "system": "S", "tools": "[]"},
        {"instruction": "Q", "input": "I", "output": 10, "system": "S", "history": [], "text": "unused"},
        {"prompt": [SYSTEM, USER], "completion": [GOOD]},
        {"prompt": "Q\nI", "completion": "10", "system": "S"},
        {"question": "Q\nI", "answer": "10", "system": "S"},
        {"question": "Q\nI", "response": "10", "system_prompt": "S"},
        {"instruction": "Q", "context": "I", "response": "10", "system": "S"},
        {"instruction": "Q", "question": "I", "answer": "10", "system": "S"},
        {"instruction": "Q\nI", "query": "Q\nI", "prompt": "### Q\nI", "output": "10", "system": "S"},
        {"question": "Q", "context": ["I"], "answer": "10", "system": "S"},
        BYTES.encode(f"{PROMPT}<answer>10</answer></s>"),
        {"input_ids": BYTES.encode(f"{PROMPT}<answer>10</answer></s>")},
    ],
)
def test_every_shape_of_conversation_gives_the_same_example(record):
    assert marked(sft(record), "input_ids", "trained") == (
        f"{PROMPT}<answer>10</answer></s>",
        "<answer>10</answer></s>",
    )


def test_alpaca_history_is_trained_and_a_prompts_answers_are_not():
    history = sft({"instruction": "Q", "output": "B", "history": [["P", "A"]]})
    assert marked(history, "input_ids", "trained")[1] == "<answer>A</answer></s><answer>B</answer></s>"
    context = sft({"prompt": [USER, BAD, USER], "completion": [GOOD]})
    assert marked(context, "input_ids", "trained")[1] == "<answer>10</answer></s>"


def test_ids_with_their_own_labels_keep_them():
    for marks in ({"labels": [-100, 98, -100, 100]}, {"completion_mask": [0, 1, 0, 1]}):
        assert marked(sft({"input_ids": [*b"abcd"], **marks}), "input_ids", "trained") == ("abcd", "bd")
    assert sft({"input_ids": [*b"abcd"], "labels": [*b"bcd", -100]}).reason == "broken labels"


@pytest.mark.parametrize(
    "turn",
    [
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}', "think": "T"},
        {"role": "assistant", "reasoning_content": "T", "function_call": {"name": "f", "arguments": '{"a": 1}'}},
        {"role": "assistant", "content": None, "think": "T", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "reasoning", "value": "T"},
                {"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
            ],
        },
    ],
)
def test_every_spelling_of_a_tool_call_is_the_same_call(turn):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    record = {"messages": [turn, {"from": "observation", "value": {"b": 2}}], "tools": '[{"name": "f"}]'}
    messages, tools = read_dialogue(record, templated=False)
    assert messages[0] == {"role": "assistant", "content": "", "think": "T", "tool_calls": [call]}
    assert messages[1] == {"role": "tool", "content": '{"b":2}'}
    assert tools == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("record", "kind", "words"),
    [
        ([USER, GOOD | {"role": "asistant"}], Malformed, 'role "asistant" is not one of system, user, assistant, tool'),
        ([SYSTEM, USER], Dropped, "no assistant turn"),
        ([USER, GOOD | {"content": " "}], Dropped, "empty answer"),
        ([USER | {"content": None}, GOOD], Malformed, "null text"),
        ({"instruction": None, "input": "I", "output": "A"}, Malformed, "null text"),
        ({"instruction": "Q", "output": None}, Malformed, "null text"),
        ([USER | {"content": [{"type": "image"}]}, GOOD], Malformed, "a part of type image"),
        ([USER, {"from": "function_call", "value": "{cut"}], Malformed, "broken tool call"),
        ({"messages": [USER, GOOD], "tools": "[cut"}, Malformed, "broken tools"),
        ({"title": "x", "body": "y"}, Malformed, "found title, body"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, Malformed, "DPODataModule"),
    ],
)
def test_a_bad_conversation_says_why(record, kind, words):
    outcome = sft(record)
    assert isinstance(outcome, kind)
    assert words in f"{outcome.reason}: {outcome.detail}"


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [SYSTEM, USER, GOOD], "rejected": [SYSTEM, USER, BAD]},
        {"prompt": "Q\nI", "chosen": [SYSTEM, USER, GOOD], "rejected": [SYSTEM, USER, BAD]},
        {"prompt": [SYSTEM, USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q\nI", "system": "S", "chosen": "10", "rejected": "no"},
        {"instruction": "Q", "input": "I", "output": "unused", "system": "S", "chosen": 10, "rejected": "no"},
        {
            "conversations": SHAREGPT[:1],
            "system": "S",
            "chosen": SHAREGPT[1],
            "rejected": {"from": "gpt", "value": "no"},
        },
        {
            side: BYTES.encode(f"{PROMPT}<answer>{text}</answer></s>")
            for side, text in (("chosen", 10), ("rejected", "no"))
        },
    ],
)
def test_every_shape_of_pair_gives_the_same_example(record):
    example = pair(record)
    for side, answer in (("chosen", "<answer>10</answer></s>"), ("rejected", "<answer>no</answer></s>")):
        assert marked(example, side, f"{side}_trained") == (PROMPT + answer, answer)
    assert (example.columns["shared"].tolist(), example.length, example.targets) == ([8], 9 + 5 + 6, 1)


def test_turns_that_both_sides_have_are_prompt():
    example = pair({"chosen": [USER, BAD, USER, GOOD], "rejected": [USER, BAD, USER, BAD]})
    assert marked(example, "rejected", "rejected_trained")[1] == "<answer>no</answer></s>"
    example = pair({"chosen": "Q: x A: yes", "rejected": "Q: x A: no"}, templated=True)
    assert marked(example, "chosen", "chosen_trained") == ("Q: x A: yes</s>", "yes</s>")
    assert pair({"chosen": [SYSTEM, USER, GOOD], "rejected": [USER, BAD]}).notes == ("sides with different prompts",)


def test_a_pair_that_teaches_nothing_is_dropped():
    long = {"prompt": "Q" * 9, "chosen": "same start, good", "rejected": "same start, bad"}
    assert pair(long | {"rejected": long["chosen"]}) == Dropped("equal sides")
    assert pair(long, max_length=20) == Dropped("equal sides within max_length")
    assert pair(long, max_length=12).reason == "no label within max_length"
    assert pair(long, max_length=30, truncation_mode="drop").reason == "too long"
    assert pair({"chosen": [USER, GOOD], "rejected": [USER]}) == Dropped("no assistant turn")
    example = pair(long, max_length=22, truncation_mode="keep_end")
    assert marked(example, "chosen", "chosen_trained")[0] == "Q</s><assistant><answer>same start, good</answer></s>"
    assert marked(example, "rejected", "rejected_trained")[0] == "Q</s><assistant><answer>same start, bad</answer></s>"


KEYS = st.sampled_from([*FIELDS, "role", "from", "content", "type", "tool_calls", "think", "name", "function"])
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "assistant", "tool", "", "{}"])
)
VALUES = st.recursive(
    LEAVES | st.sampled_from([USER, GOOD]), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@given(VALUES, VALUES)
def test_any_value_gets_an_outcome(first, second):
    for outcome in (sft(first), sft([USER, first, GOOD]), pair({"prompt": first, "chosen": second, "rejected": [BAD]})):
        assert isinstance(outcome, Example | Dropped | Malformed | Fatal)


def test_an_answer_beside_messages_that_end_in_a_question_is_their_last_turn():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    assert read_dialogue({"messages": turns[:3], "response": "d"}, False).messages == turns
    assert read_dialogue({"messages": turns, "response": "d"}, False).messages == turns
