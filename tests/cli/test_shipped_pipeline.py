"""The shipped configs of post-training and distillation, and all seven Cortex stages, each from a fresh folder."""

import json
import math
import pickle
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from lightning_llm.demos import models as demo_models
from lightning_llm.demos.data import sums
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.promises import metrics, report
from tests.harness.tiny import LLAMA, documents, exported, ids_of
from tests.tasks.chats import BYTES, saved_model

pytestmark = pytest.mark.slow
SUMS = list(sums())[::67]
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(config, *overrides):
    main(["fit", f"--config={shipped_configs() / config}", "--trainer.accelerator=cpu", *overrides])
    return Path(yaml.safe_load((shipped_configs() / config).read_text())["trainer"]["default_root_dir"])


def shrunk(stage):
    given = yaml.safe_load((shipped_configs() / f"recipes/cortex/{stage}.yaml").read_text())["model"]["init_args"]
    return f"--model.model_config={json.dumps(given['model_config'] | SIZES | {'num_key_value_heads': 1})}"


def cortex_files():
    """Flat lists of ids, lists of templated ids, and dicts of ids."""

    def chat(record, think, answer=None):
        thought = f"<think>{think}</think><answer>{answer or record['answer']}</answer>"
        return BYTES.encode(f"<system></s><user>{record['question']}</s><assistant>{thought}</s>")

    names = [*(f"mobvoi_seq_monkey_short_{n}" for n in range(9)), "wikipedia"]
    names += [f"mobvoi_seq_monkey_long_{n}" for n in range(2)]
    files = {name: [i for text in documents(6, seed) for i in ids_of(text)] for seed, name in enumerate(names)}
    files |= {"cot_sft": [chat(r, "Add.") for r in SUMS], "mix_sft": [chat(r, "") for r in SUMS]}
    asked = [(BYTES.encode(f"<system></s><user>{r['question']}</s>"), BYTES.encode(r["answer"])) for r in SUMS]
    files["grpo"] = [{"prompt": prompt, "answer": answer} for prompt, answer in asked[:6]]
    files["dpo"] = [{"chosen": chat(r, ""), "rejected": chat(r, "", "No.")} for r in SUMS]
    return {f"{name}.pkl": pickle.dumps(content) for name, content in files.items()}


def test_the_seven_cortex_stages_run_from_modelscope_each_from_the_last_ones_export(server):
    server.commit(cortex_files())
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = None
    tokenizer.save_pretrained("tokens")
    small = ["--data.val_size=2", "--data.max_length=64", "--data.batch_tokens=128", "--data.batches_per_step=1"]
    fast = "--model.learning_rate=0.02"
    stages = {
        "1_pretrain_short": ([shrunk("1_pretrain_short"), fast], 60),
        "2_pretrain_long": (["--data.max_length=128"], 12),
        "3_reasoning_sft": ([fast, "--trainer.max_epochs=3"], 24),
        "4_gspo": (["--model.num_generations=4", "--model.max_completion_length=12"], 6),
        "5_mixed_sft": ([], 24),
        "6_dpo": ([], 24),
        "7_distill": ([shrunk("7_distill"), fast], 48),
    }
    assert list(stages) == sorted(path.stem for path in (shipped_configs() / "recipes/cortex").iterdir())
    runs = []
    for name, (overrides, records) in stages.items():
        runs.append(run := fit(f"recipes/cortex/{name}.yaml", *small, *overrides))
        assert (report(run)["records_read"], report(run)["dropped"]) == (records, {"held out": 2})
        assert all(row["train/grad_norm"] > 0 for row in metrics(run))
    assert server.downloads.keys() == server.files.keys()
    for before, after in ((runs[n], runs[n + 1]) for n in (0, 2, 3, 4)):
        ours, theirs = exported(after / "model"), exported(before / "model")
        assert 0 < max((ours[name] - theirs[name]).abs().max() for name in theirs) < 0.001
    gspo, dpo, distilled = (metrics(runs[n]) for n in (3, 5, 6))
    assert any(row["train/reward_std"] for row in gspo)
    assert {row["train/rewards/numeric_answer_reward/missing"] for row in gspo} == {0}
    assert dpo[0]["train/rewards/margins"] == 0
    assert distilled[-1]["train/kl"] < distilled[0]["train/kl"]
    assert AutoModelForCausalLM.from_pretrained(runs[-1] / "model").config.model_type == "llama"
    asked = [{"role": "user", "content": "Q"}]
    assert AutoTokenizer.from_pretrained(runs[-1] / "model").apply_chat_template(asked, tokenize=False) == "<user>Q</s>"


def test_the_gsm8k_recipe_scores_every_real_problem_that_it_meets(real_data, tmp_path):
    model = [f"--model.model={saved_model(tmp_path / 'base', LLAMA)}", "--model.max_completion_length=20"]
    data = [f"--data.train={real_data / 'math/gsm8k_train.jsonl'}", "--data.val_size=4", "--data.max_length=1024"]
    run = fit("recipes/gsm8k.yaml", *model, *data, "--data.batch_tokens=1024", "--trainer.max_steps=1")
    assert report(run)["dropped"] == {"held out": 4}
    assert metrics(run)[0]["train/rewards/numeric_answer_reward/missing"] == 0


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize(
    ("config", "metric", "reach"),
    [
        ("grpo", "reward", 0.75),
        ("distill", "mean_token_accuracy", 0.95),
        ("grpo_tools", "reward", 0.8),
        ("distill_on_policy", "kl", -0.05),
        ("reward", "accuracy", 0.7),
        ("kto", "rewards/margins", 1),
        ("classification", "macro_f1", 0.95),
    ],
)
def test_an_offline_config_runs_by_itself(loopback_only, monkeypatch, is_whole, config, metric, reach):
    """A `reach` below zero is a ceiling."""
    if not is_whole:
        monkeypatch.setattr("lightning_llm.demos.models._MOST_STEPS", 40)
    if not is_whole and config == "distill_on_policy":
        # The novice must still stop before the expert, or the two would be one model.
        monkeypatch.setitem(demo_models._LOSSES, "demo://novice", 1.8)
    last = metrics(fit(f"{config}.yaml", *([] if is_whole else ["--trainer.max_steps=4"])))[-1]
    print(f"\n{config}: {last}")
    assert math.copysign(1, reach) * last[f"val/{metric}"] >= (reach if is_whole else -math.inf)
    # A group teaches nothing if its answers are all wrong, or all right.
    assert last["train/grad_norm"] > 0 or config == "grpo_tools"
