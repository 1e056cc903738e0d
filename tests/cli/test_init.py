"""`init` recognises the task of a user's records, and the config that it writes trains."""

import json
from pathlib import Path

import pytest
import yaml

from lightning_llm import MLMDataModule, MLMModule
from lightning_llm.cli import main
from tests.audio import models
from tests.harness.promises import metrics
from tests.harness.tiny import documents, write_jsonl
from tests.manual.stand_ins import write_clips, write_image_text_model
from tests.tasks.chats import conversations, feedback, labelled, pairs, saved_model

SUMS = [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(40)]
TEXTS = documents(40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    saved_model(folder / "decoder")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = MLMDataModule("demo://text", tokenizer="bytes", mask_token="<mask>").tokenizer
    config = {"model_type": "bert", "max_position_embeddings": 128} | sizes
    MLMModule(model_config=config, tokenizer=tokenizer).export(folder / "encoder")
    return folder


@pytest.fixture
def init(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(data, model, *options, trains=True):
        """Gives the config's name and content, once it has trained for a step."""
        data = write_jsonl(Path("records.jsonl"), data) if isinstance(data, list) else data
        before = set(Path("work/configs").glob("my_*"))
        main(["init", "work", f"--data={data}", f"--model={folder / model}", *options])
        (path,) = set(Path("work/configs").glob("my_*")) - before
        config = yaml.safe_load(path.read_bytes())
        with monkeypatch.context() as inside:
            inside.chdir("work")
            if trains:
                main(["fit", f"--config=configs/{path.name}", "--trainer.max_steps=1", "--trainer.accelerator=cpu"])
                assert metrics(Path("runs", path.stem))[0]["step"] == 1
        return path.stem, config

    return written


@pytest.mark.parametrize(
    ("records", "model", "task"),
    [
        (conversations(40), "decoder", "sft"),
        (pairs(40), "decoder", "dpo"),
        (feedback(40), "decoder", "kto"),
        (labelled(40), "decoder", "classification"),
        (labelled(40), "encoder", "classification"),
        (TEXTS, "decoder", "pretrain"),
        (TEXTS, "encoder", "mlm"),
        ([{"text": f"Page {n} of a crawl.", "score": n / 7} for n in range(40)], "decoder", "pretrain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_task_follows_from_the_records_and_the_model(init, records, model, task):
    assert init(records, model)[0] == f"my_{task}"


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("chat/alpaca_zh.json", "sft"),
        ("chat/sharegpt_toolcall_en.json", "sft"),
        ("preference/dpo_alpaca_en.json", "dpo"),
        ("math/gsm8k_test.jsonl", "sft"),
        ("text/ja", "pretrain"),
    ],
)
def test_real_files_are_recognised(init, real_data, name, task):
    assert init(real_data / name, "decoder", trains=False)[0] == f"my_{task}"


def test_another_task_that_suits_is_named_and_can_be_chosen(init, capsys):
    assert init(pairs(40), "decoder", trains=False)[0] == "my_dpo"
    assert "also suit --task" in (said := capsys.readouterr().out)
    assert "reward" in said
    assert init(pairs(40), "decoder", "--task=reward")[1]["model"]["class_path"] == "lightning_llm.RewardModule"


def test_grpo_gets_a_reward_that_suits_the_answers(init, capsys):
    words = [record | {"answer": "many"} for record in SUMS]
    for records, reward in ((SUMS, "numeric_answer_reward"), (words, "exact_match")):
        config = init(records, "decoder", "--task=grpo", trains=records is SUMS)[1]
        assert config["model"]["init_args"]["reward_funcs"] == [f"lightning_llm.{reward}"]
    with pytest.raises(SystemExit):
        init([{"prompt": record["prompt"]} for record in SUMS], "decoder")
    assert "needs a reward function of your own" in capsys.readouterr().err


def test_unknown_fields_get_the_columns_that_mend_them(init, capsys):
    records = [{"customer_question": f"Where is order {n}?", "our_reply": "On its way."} for n in range(40)]
    with pytest.raises(SystemExit):
        init(records, "decoder")
    said = capsys.readouterr().err
    assert not Path("work").exists()
    columns = json.JSONDecoder().raw_decode(said.partition("Try columns: ")[2])[0]
    assert init(records, "decoder", f"--columns={json.dumps(columns)}")[0] == "my_sft"


def test_a_second_config_gets_a_name_and_a_run_folder_of_its_own(init):
    first, second = (init(TEXTS, "decoder", trains=False) for _ in range(2))
    assert (first[0], second[0]) == ("my_pretrain", "my_pretrain_2")
    assert second[1]["trainer"]["default_root_dir"] == "runs/my_pretrain_2"
    assert second[1]["data"]["init_args"]["val_size"] == 2


def test_a_file_in_another_encoding_and_with_an_odd_name(init):
    (path := Path("a: #b [1].txt")).write_bytes("第一段。\n".encode("gb18030"))
    assert init(path, "decoder", "--encoding=gb18030")[1]["data"]["init_args"]["val_size"] is None


def test_speech(init, tmp_path):
    write_clips(tmp_path)
    models.whisper(tmp_path / "whisper")
    assert init("clips.jsonl", tmp_path / "whisper", "--language=en")[0] == "my_asr"


def test_conversations_with_images(init, tmp_path):
    from PIL import Image

    write_image_text_model(tmp_path / "seeing")
    Image.new("RGB", (32, 32), "red").save("cat.jpg")
    turns = [{"role": "user", "content": "<image>What is this?"}, {"role": "assistant", "content": "A cat."}]
    assert (
        "processor" in init([{"messages": turns, "images": ["cat.jpg"]}], tmp_path / "seeing")[1]["data"]["init_args"]
    )


@pytest.mark.parametrize(
    ("model", "option", "message"),
    [("encoder", "--task=sft", "It suits classification, mlm."), ("nowhere", "--task=sft", "there is no such folder")],
)
def test_a_model_that_cannot_be_used_is_refused(init, capsys, model, option, message):
    with pytest.raises(SystemExit):
        init(TEXTS, model, option)
    assert message in capsys.readouterr().err


def test_the_worst_clips_are_shown_with_their_whole_texts(init, tmp_path, capsys):
    write_clips(tmp_path)
    models.ctc(tmp_path / "ctc")
    init("clips.jsonl", tmp_path / "ctc")
    capsys.readouterr()
    main(["score", "work/runs/my_asr", "clips.jsonl", "--worst=1"])
    shown = capsys.readouterr().out
    assert "clips.jsonl:" in shown
    assert "reference: go" in shown.lower()
