"""Every shape of record as a prompt, with what the reward functions get."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_llm import GRPODataModule, GRPOModule, UserError
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import sequences_of, write_jsonl

BYTES = load_tokenizer("bytes")
ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
ASKED = "<user>Q</s><assistant>"
DROPPED = {"the assistant's last turn dropped": 1}


def read(path, **settings):
    data = GRPODataModule(path, tokenizer=BYTES, shuffle=False, **settings)
    (batch,) = data.train_dataloader()
    kept = [{name: record[name] for name in ("prompt", "fields")} for record in map(json.loads, batch["records"])]
    return [BYTES.decode(ids) for ids in sequences_of(batch)], kept, data.report()


@pytest.mark.parametrize(
    ("record", "text", "shown", "answer", "changed"),
    [
        ({"prompt": [ASK], "answer": "4"}, ASKED, [ASK], "4", {}),
        ({"prompt": "Q", "answer": [1, 2]}, ASKED, "Q", [1, 2], {}),
        ({"question": "Q", "answer": "So\n#### 4"}, ASKED, "Q", "So\n#### 4", {}),
        ({"problem": "Q", "answer": 4}, ASKED, "Q", 4, {}),
        ({"instruction": "Q", "input": "I", "output": "A"}, "<user>Q\nI</s><assistant>", "Q\nI", None, {}),
        ("Q", ASKED, "Q", None, {}),
        ([ASK], ASKED, [ASK], None, {}),
        ({"prompt": [ASK, SAY], "answer": "4"}, ASKED, [ASK], "4", DROPPED),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            ASKED,
            [ASK],
            "A",
            DROPPED,
        ),
        ({"messages": [ASK, SAY, ASK]}, f"{ASKED}<answer>A</answer></s>{ASKED}", [ASK, SAY, ASK], None, {}),
    ],
)
def test_a_record_becomes_a_prompt_and_keeps_its_fields(tmp_path, record, text, shown, answer, changed):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record) + '\n{"prompt": "Another"}\n')
    (found, _), (kept, _), report = read(path)
    assert (found, kept["prompt"], kept["fields"].get("answer"), report["changed"]) == (text, shown, answer, changed)


def test_prompts_of_ids_are_opened_for_the_assistant_once_and_their_answers_decoded(tmp_path):
    prompts = ["<user>Q</s>", ASKED, ASKED + "<answer>A</answer></s>", ASKED + "A</s><user>Q</s>"]
    records = [{"prompt": BYTES.encode(prompt), "answer": BYTES.encode("42</s>")} for prompt in prompts]
    (path := tmp_path / "grpo.pkl").write_bytes(pickle.dumps(records))
    texts, kept, report = read(path)
    assert texts == [ASKED] * 3 + [f"{ASKED}A</s>{ASKED}"]
    assert (kept[:3], report["changed"]) == ([{"prompt": "Q", "fields": {"answer": "42"}}] * 3, DROPPED)
    path.write_bytes(pickle.dumps([{"prompt": [5], "answer": [9999]}]))
    with pytest.raises(UserError, match=r"grpo.pkl:1: id 9999 is outside"):
        read(path)


def test_a_table_keeps_all_of_its_columns(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"prompt": "Q", "tests": [{"in": 1}], "level": None}]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[1] == [{"prompt": "Q", "fields": {"tests": [{"in": 1}], "level": None}}]


def test_the_system_prompt_yields_to_a_records_own_and_templated_text_stays_as_it_is(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q"}, {"prompt": "Q", "system": "Own"}])
    assert read(path, system_prompt="S")[0] == [f"<system>S</s>{ASKED}", f"<system>Own</s>{ASKED}"]
    assert read(write_jsonl(path, [{"prompt": "<user>1 + 1 ="}]), templated=True)[0] == ["<user>1 + 1 ="]


def test_unusable_prompts_are_counted_by_reason(tmp_path):
    records = [{"prompt": "Q"}, {"prompt": " "}, {"prompt": [SAY]}, {"prompt": "long" * 3}, {"answer": "4"}]
    records += [{"question": None, "answer": "4"}]
    path, settings = write_jsonl(tmp_path / "a.jsonl", records), {"max_length": 8, "max_bad_fraction": 0.5}
    assert read(path, **settings)[2]["dropped"] == {"empty prompt": 2, "too long": 1, "no prompt": 1, "null text": 1}
    texts, _, report = read(path, truncation_mode="keep_end", **settings)
    assert (texts, report["changed"]) == ([ASKED, "nglong</s><assistant>"], {"truncated": 1})
    with pytest.raises(UserError, match="cut off the end"):
        GRPODataModule(path, truncation_mode="keep_start")


def test_a_held_out_prompt_leaves_training_whatever_its_other_fields(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Q{n % 3}", "id": n} for n in range(9)])
    assert len(set(read(path, val_size=1)[0])) == 2


def test_the_budget_leaves_room_for_each_prompts_completions(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q"}] * 7)
    data = GRPODataModule(path, tokenizer=BYTES, max_length=8, batch_tokens=3 * (4 + 2 * 10), shuffle=False)
    data.meet(ModelInfo.of(GRPOModule(reward_funcs=len, num_generations=2, max_completion_length=10)))
    assert [len(batch["records"]) for batch in data.train_dataloader()] == [3, 3, 1]


@pytest.mark.slow
def test_gsm8k_is_prompted_as_transformers_does_it(real_data):
    tokenizer, path = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), real_data / "math/gsm8k_test.jsonl"
    batches = GRPODataModule(path, tokenizer=tokenizer, shuffle=False).train_dataloader()
    chats = [[ASK | {"content": json.loads(line)["question"]}] for line in path.read_bytes().splitlines()]
    expected = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert [ids for batch in batches for ids in sequences_of(batch)] == expected
