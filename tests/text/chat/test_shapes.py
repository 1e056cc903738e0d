"""A sample of each well-known shape, written after its documentation, gives the batches of its plain form."""

import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm import DPODataModule, GRPODataModule, SFTDataModule, Source
from lightning_llm.data.encoding import Dropped, Example, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.tasks.grpo.rewards import numeric_answer_reward
from lightning_llm.text.chat.conversations import read_dialogue, read_pair
from lightning_llm.text.chat.shapes import FIELDS, standard
from tests.core.tasks import batches
from tests.harness.tiny import write_jsonl
from tests.text.chat.test_conversations import pair, sft

SETTINGS = {"tokenizer": "bytes", "shuffle": False, "max_length": 2000, "max_bad_fraction": 0}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, QUESTION, ANSWER = said("system", "Be brief."), said("user", "Rain in Oslo?"), said("assistant", "It's dry.")
WRONG = said("assistant", "No idea.")
SCHEMA = {"type": "object", "properties": {"city": {"description": "Where", "type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "rain", "description": "Rainfall", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLING, RESULT = said("assistant", "", tool_calls=[call("rain", city="Oslo")]), said("tool", '{"mm":0}')
WITH_TOOLS = {"messages": [SYSTEM, QUESTION, CALLING, RESULT, ANSWER], "tools": TOOLS}
NAMED = WITH_TOOLS | {"messages": [SYSTEM, QUESTION, CALLING, RESULT | {"name": "rain"}, ANSWER]}
PLAIN = {"messages": [QUESTION, ANSWER]}
GLAIVE_SYSTEM = f"SYSTEM: Be brief. -\n{json.dumps(FUNCTION, indent=4)}\n\n"
GLAIVE_CHAT = (
    """USER: Rain in Oslo?\n\n\nASSISTANT: <functioncall> {"name": "rain", "arguments": '{"city": "Oslo"}'} """
    """<|endoftext|>\n\n\nFUNCTION RESPONSE: {"mm":0}\n\n\nASSISTANT: It's dry. <|endoftext|>\n\n\n"""
)


def hermes(spell, **beside):
    system = (
        f"Be brief. You are provided with function signatures within <tools> </tools> XML tags.\n"
        f"<tools>\n{spell(TOOLS)}\n</tools>\n"
        "For each function call return a json object within <tool_call> </tool_call> tags with the "
        'following schema:\n<tool_call>\n{"name": <function-name>, "arguments": <args-dict>}\n</tool_call>\n'
    )
    turns = {
        "system": system,
        "human": "Rain in Oslo?",
        "gpt": f"<tool_call>\n{spell({'arguments': {'city': 'Oslo'}, 'name': 'rain'})}\n</tool_call>\n",
        "tool": f"<tool_response>\n{spell({'name': 'rain', 'content': {'mm': 0}})}\n</tool_response>\n",
    }
    last = {"from": "gpt", "value": "It's dry."}
    return {"conversations": [*({"from": who, "value": text} for who, text in turns.items()), last], **beside}


GEMINI_SCHEMA = SCHEMA | {"type": "OBJECT", "properties": {"city": {"description": "Where", "type": "STRING"}}}
CONVERSATIONS = {
    "query and response": ({"query": "Rain in Oslo?", "response": "It's dry."}, PLAIN),
    "MATH": ({"problem": "Rain in Oslo?", "level": "1", "solution": "It's dry."}, PLAIN),
    "MATH-500": ({"problem": "Rain in Oslo?", "solution": "It's dry.", "answer": "0"}, PLAIN),
    "a problem and its answer": ({"problem": "Rain in Oslo?", "answer": "It's dry."}, PLAIN),
    "UltraFeedback": (
        {"prompt": "Rain in Oslo?", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, WRONG], **PLAIN},
        PLAIN,
    ),
    "verl": (
        {"prompt": [QUESTION], "reward_model": {"ground_truth": "0"}, "extra_info": {"answer": "It's dry."}},
        PLAIN,
    ),
    "a transcript as the prompt": (
        {"prompt": "\n\nHuman: Rain in Oslo?\n\nAssistant:", "response": " It's dry."},
        PLAIN,
    ),
    "xLAM": (
        {
            "id": 0,
            "query": "Rain in Oslo?",
            "answers": '[{"name": "rain", "arguments": {"city": "Oslo"}}]',
            "tools": json.dumps([FUNCTION | {"parameters": {"city": {"description": "Where", "type": "str"}}}]),
        },
        {"messages": [QUESTION, CALLING], "tools": TOOLS},
    ),
    "Glaive 2": ({"system": GLAIVE_SYSTEM, "chat": GLAIVE_CHAT}, WITH_TOOLS),
    "Glaive 1": ({"sample": GLAIVE_SYSTEM + GLAIVE_CHAT}, WITH_TOOLS),
    "Hermes": (hermes(json.dumps, tools=json.dumps(TOOLS)), NAMED),
    "Hermes in Python's spelling": (hermes(repr), NAMED),
    "OpenAI's functions": (
        {
            "messages": [
                said("developer", "Be brief."),
                QUESTION,
                said("assistant", None, function_call={"name": "rain", "arguments": '{"city": "Oslo"}'}),
                said("function", '{"mm":0}', name="rain"),
                ANSWER,
            ],
            "functions": [FUNCTION],
        },
        NAMED,
    ),
    "Anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "tools": [{"name": "rain", "description": "Rainfall", "input_schema": SCHEMA}],
            "messages": [
                said("user", [{"type": "text", "text": "Rain in Oslo?"}]),
                said("assistant", [{"type": "tool_use", "id": "t1", "name": "rain", "input": {"city": "Oslo"}}]),
                said("user", [{"type": "tool_result", "tool_use_id": "t1", "content": '{"mm":0}'}]),
                said("assistant", [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "It's dry."}]),
            ],
        },
        WITH_TOOLS
        | {
            "messages": [
                SYSTEM,
                QUESTION,
                said("assistant", "", tool_calls=[{"id": "t1"} | call("rain", city="Oslo")]),
                RESULT | {"tool_call_id": "t1"},
                ANSWER,
            ]
        },
    ),
    "Gemini": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Rain in Oslo?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "rain", "args": {"city": "Oslo"}}}]},
                {"parts": [{"functionResponse": {"name": "rain", "response": {"mm": 0}}}]},
                {"role": "model", "parts": [{"text": "It's dry."}]},
            ],
            "tools": [{"functionDeclarations": [FUNCTION | {"parameters": GEMINI_SCHEMA}]}],
        },
        NAMED,
    ),
}
PAIR = {"prompt": [SYSTEM, QUESTION], "chosen": [ANSWER], "rejected": [WRONG]}
SO_FAR = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nSpeak.\n\nHuman: Rain in Oslo?\n\nAssistant:"
LONGER = PAIR | {"prompt": [said("user", "Hi"), said("assistant", "Yes?\n\nSpeak."), QUESTION]}
PAIRS = {
    "hh-rlhf": ({"chosen": f"{SO_FAR} It's dry.", "rejected": f"{SO_FAR} No idea."}, LONGER),
    "hh-rlhf with its prompt apart": ({"prompt": SO_FAR, "chosen": " It's dry.", "rejected": " No idea."}, LONGER),
    "UltraFeedback": (CONVERSATIONS["UltraFeedback"][0] | {"score_chosen": 8.0}, PAIR | {"prompt": [QUESTION]}),
    "Argilla": (
        {"instruction": "Rain in Oslo?", "chosen_response": "It's dry.", "rejected_response": "No idea."},
        PAIR | {"prompt": [QUESTION]},
    ),
    "Orca": ({"system": "Be brief.", "question": "Rain in Oslo?", "chosen": "It's dry.", "rejected": "No idea."}, PAIR),
    "OpenAI": (
        {
            "input": {"messages": [SYSTEM, QUESTION], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [ANSWER],
            "non_preferred_output": [WRONG],
        },
        PAIR | {"tools": TOOLS},
    ),
    "Gemini": (
        {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": [{"text": "Rain in Oslo?"}]}],
            "completions": [
                {"score": 1, "completion": {"role": "model", "parts": [{"text": "It's dry."}]}},
                {"score": 0, "completion": {"role": "model", "parts": [{"text": "No idea."}]}},
            ],
        },
        PAIR,
    ),
}


def rewritten(record, templated=False):
    return standard(record, Source("records"), templated)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_known_shape_is_its_conversation(name, tmp_path):
    record, clean = CONVERSATIONS[name]
    assert read_dialogue(rewritten(record), False) == (clean["messages"], clean.get("tools", []))
    assert sft_batches(write_jsonl(tmp_path / "theirs.jsonl", [record])) == sft_batches([clean])


@pytest.mark.parametrize("name", PAIRS)
def test_a_known_shape_is_its_pair(name, tmp_path):
    record, clean = PAIRS[name]
    pd.DataFrame([record]).to_parquet(tmp_path / "theirs.parquet")
    expected = batches(DPODataModule([clean], **SETTINGS))
    for path in (write_jsonl(tmp_path / "theirs.jsonl", [record]), tmp_path / "theirs.parquet"):
        assert batches(DPODataModule(path, **SETTINGS)) == expected


def sft_batches(train):
    return batches(SFTDataModule(train, **SETTINGS))


def as_text(records):
    return pd.DataFrame([{name: json.dumps(value) for name, value in record.items()} for record in records])


CLOCK = {"name": "time", "description": "Now", "parameters": SCHEMA | {"properties": {"zone": {"type": "string"}}}}
OTHER_CALL = {
    "messages": [QUESTION, said("assistant", "", tool_calls=[call("time", zone="CET")])],
    "tools": [{"type": "function", "function": CLOCK}],
}
SAVED = {
    "structs.parquet": lambda records, path: pd.DataFrame(records).to_parquet(path),
    "text.parquet": lambda records, path: as_text(records).to_parquet(path),
    "text.csv": lambda records, path: as_text(records).to_csv(path),
    "pandas.csv": lambda records, path: pd.DataFrame(records).to_csv(path),
    "from-arrow.jsonl": lambda records, path: datasets.Dataset.from_list(records).to_json(path),
}


@pytest.mark.parametrize("name", SAVED)
def test_messages_that_went_through_a_table_are_the_same_messages(name, tmp_path):
    records = [WITH_TOOLS, OTHER_CALL, PLAIN | {"tools": []}]
    SAVED[name](records, tmp_path / name)
    assert sft_batches(tmp_path / name) == sft_batches(write_jsonl(tmp_path / "clean.jsonl", records))


def test_a_dataset_saved_as_csv_and_pairs_as_text_are_read(tmp_path):
    datasets.Dataset.from_list([PLAIN]).to_csv(tmp_path / "arrays.csv")
    assert sft_batches(tmp_path / "arrays.csv") == sft_batches([PLAIN])
    assert batches(DPODataModule(as_text([PAIR]), **SETTINGS)) == batches(DPODataModule([PAIR], **SETTINGS))


def test_text_that_only_resembles_a_shape_stays_text():
    listing = json.dumps(PLAIN["messages"])
    asked = {"prompt": "Write a chat as JSON.", "completion": listing}
    assert read_dialogue(rewritten(asked), False).messages[1] == said("assistant", listing)
    tagged = [QUESTION, said("assistant", 'Write <tool_call>{"name": "rain"}</tool_call> to call it.')]
    assert read_dialogue(rewritten({"conversations": tagged}), False).messages == tagged
    meant = [QUESTION, said("assistant", "", tool_calls=[call("rain", city=None)], name=None)]
    assert read_dialogue(rewritten(meant), False).messages[1]["tool_calls"] == [call("rain", city=None)]
    transcripts = PAIRS["hh-rlhf"][0]
    assert read_pair(rewritten(transcripts, templated=True), True)[0].text == transcripts["chosen"]


@pytest.mark.parametrize(
    "record",
    [
        {"data_source": "gsm8k", "prompt": [QUESTION], "reward_model": {"style": "rule", "ground_truth": "72"}},
        {"problem": "Rain in Oslo?", "solution": "Of 80, 8 are dry, so $\\boxed{72}$."},
    ],
)
def test_the_shipped_reward_finds_the_answer_of_verl_and_math(record, tmp_path):
    pd.DataFrame([record]).to_parquet(tmp_path / "train.parquet")
    (batch,) = GRPODataModule(tmp_path / "train.parquet", **SETTINGS).train_dataloader()
    (expected,) = batches(GRPODataModule([{"prompt": "Rain in Oslo?"}], **SETTINGS))
    fields = json.loads(batch["records"][0])["fields"]
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert numeric_answer_reward(["72", "8"], [fields.pop("answer")] * 2) == [1, 0]
    assert fields == {name: value for name, value in record.items() if name != "prompt"}


KEYS = [*FIELDS, "role", "content", "parts", "type", "functionCall", "score", "completion", "ground_truth", "source"]
LEAVES = [None, 0, 1, "", "[{", "user", "tool_result", "image", SO_FAR, GLAIVE_CHAT, QUESTION, FUNCTION]
VALUES = st.recursive(
    st.sampled_from(LEAVES), lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=8
)


@given(st.sampled_from([record for record, _ in (*CONVERSATIONS.values(), *PAIRS.values())]), VALUES, st.randoms())
def test_a_known_shape_with_any_value_in_any_place_gets_an_outcome(record, value, random):
    def spoilt(part):
        if not isinstance(part, dict | list) or not part or random.random() < 0.2:
            return value
        place = random.choice(list(part) if isinstance(part, dict) else range(len(part)))
        copy = part.copy()
        copy[place] = spoilt(part[place])
        return copy

    for outcome in (sft(spoilt(record)), pair(spoilt(record))):
        assert isinstance(outcome, Example | Dropped | Malformed | Fatal)
