"""`estimate` against real runs, whose memory torch's profiler reads from the allocator."""

import gc
import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import Callback
from torch.profiler import ProfilerActivity, profile

import lightning_llm
from lightning_llm.cli import main
from lightning_llm.modeling.gpus import gpu_named
from tests.harness.tasks import DATA_OF
from tests.harness.tiny import LLAMA, documents, trainer, write_jsonl

CONFIGS = Path(__file__).parents[2] / "configs"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = LLAMA | {"hidden_size": 320, "intermediate_size": 640, "num_hidden_layers": 3, "num_attention_heads": 5}
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "dtype": "bfloat16"}
SIZES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
LONG_TO_PREPARE = [pytest.param(name, marks=pytest.mark.acceptance) for name in ("grpo_tools", "distill_on_policy")]
CASES = {
    "full": ("SFT", {}),
    "lora": ("SFT", {"lora": True}),
    "qlora": ("SFT", {"quantize": "4bit"}),
    "checkpointing": ("SFT", {"gradient_checkpointing": True}),
    "dpo": ("DPO", {}),
    "reward": ("Reward", {}),
}


def config_of(folder, task, model, data, **trainer):
    sections = {"model": (f"{task}Module", model), "data": (f"{DATA_OF.get(task, task)}DataModule", data)}
    config = {key: {"class_path": f"lightning_llm.{kind}", "init_args": own} for key, (kind, own) in sections.items()}
    config["trainer"] = {"accelerator": "cpu", "default_root_dir": str(folder / "run")} | trainer
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return f"--config={folder / 'config.yaml'}"


@pytest.fixture
def estimate(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["estimate", *arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def llama_without_weights(folder, size):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    (folder / size).mkdir()
    (folder / size / "config.json").write_text(json.dumps(LLAMA_3 | dict(zip(names, SIZES[size], strict=True))))
    return str(folder / size)


def live_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.is_cpu]
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}


class PeakOfSecondStep(Callback):
    def __init__(self):
        self._others, self._profile = live_bytes(), profile(activities=[ProfilerActivity.CPU], profile_memory=True)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == trainer.accumulate_grad_batches:
            module.zero_grad()
            self._before = sum(size for address, size in live_bytes().items() if address not in self._others)
            self._profile.start()

    def on_train_end(self, *_):
        self._profile.stop()
        events = [each for each in self._profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        self.peak = self._before + max(accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))


def check_against_real_peak(estimate, folder, case, model, data, word):
    """The records are nearly the worst there can be: all but a few of their `max_length` tokens are an answer."""
    task, settings = CASES[case]
    answers = [word * (data["max_length"] - 50) + f"{number}" for number in range(32)]
    question = [{"role": "user", "content": "Go."}]
    said = [[{"role": "assistant", "content": f"{number % 10}{answer}"}] for number, answer in enumerate(answers)]
    records = [{"messages": question + each} for each in said]
    if task in ("DPO", "Reward"):
        records = [{"prompt": question, "chosen": a, "rejected": b} for a, b in zip(said[::2], said[1::2], strict=True)]
    data = data | {"train": str(write_jsonl(folder / "train.jsonl", records)), "batches_per_step": 2}
    found = estimate(config_of(folder, task, model | settings, data, max_steps=2))
    module = getattr(lightning_llm, f"{task}Module")(**model, **settings)
    fitting = trainer(folder, max_steps=2, callbacks=(measured := PeakOfSecondStep()), enable_checkpointing=False)
    fitting.fit(module, getattr(lightning_llm, f"{DATA_OF.get(task, task)}DataModule")(**data))
    print(f"{case}: estimated {found['peak_memory_bytes']:,}, measured {measured.peak:,}")
    assert found["peak_memory_bytes"] == pytest.approx(measured.peak, rel=0.15)
    assert found["peak_memory_bytes"] == sum(found["memory_bytes"].values())
    assert found["trained_parameters"] == sum(each.numel() for each in module.parameters() if each.requires_grad)


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_that_of_a_real_step(estimate, tmp_path, case):
    check_against_real_peak(
        estimate, tmp_path, case, {"model_config": WIDE}, {"max_length": 512, "batch_tokens": 1024}, "a"
    )


@pytest.mark.acceptance
@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_that_of_a_real_step_of_a_real_model(estimate, tmp_path, case):
    check_against_real_peak(estimate, tmp_path, case, {"model": SMOL}, {"max_length": 512, "batch_tokens": 1024}, " a")


@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_steps": 5}, {"max_epochs": 3, "limit_train_batches": 4}])
def test_steps_tokens_and_the_checkpoint_are_those_of_the_run(estimate, tmp_path, limits):
    data = {"train": str(write_jsonl(tmp_path / "train.jsonl", documents(150))), "max_length": 64, "batch_tokens": 256}
    config = config_of(tmp_path, "Pretrain", {"model_config": WIDE}, data | {"batches_per_step": 2}, **limits)
    found = estimate(config)
    assert found["fits"] is None
    assert not (tmp_path / "run").exists()
    batches = []
    watch = type("Watch", (Callback,), {"on_train_batch_start": lambda _, __, ___, batch, i: batches.append(batch)})
    fitting = trainer(tmp_path, callbacks=watch(), enable_checkpointing=False, **limits)
    fitting.fit(
        lightning_llm.PretrainModule(model_config=WIDE), lightning_llm.PretrainDataModule(**data, batches_per_step=2)
    )
    fitting.save_checkpoint(tmp_path / "last.ckpt")
    assert found["steps"] == fitting.global_step
    assert found["tokens"] == pytest.approx(sum(batch["input_ids"].numel() for batch in batches), rel=0.02)
    assert found["checkpoint_bytes"] == pytest.approx((tmp_path / "last.ckpt").stat().st_size, rel=0.02)


def test_a_large_corpus_is_judged_by_a_sample(estimate, tmp_path, monkeypatch):
    data = {"train": str(write_jsonl(tmp_path / "a.jsonl", documents(20_000))), "max_length": 64, "batch_tokens": 256}
    config = config_of(tmp_path, "Pretrain", {"model_config": LLAMA}, data, max_epochs=1)
    counted = estimate(config)
    monkeypatch.setattr("lightning_llm.core.estimate.workload.SAMPLE_SIZE", 100_000)
    sampled = estimate(config)
    assert (counted["all_data_read"], sampled["all_data_read"]) == (True, False)
    assert counted["tokens"] == sum(len(text.encode()) + 1 for text in documents(20_000))
    assert [sampled[key] / counted[key] for key in ("steps", "tokens")] == pytest.approx([1, 1], rel=0.05)


def test_qlora_of_8b_takes_under_8_gb_and_the_time_follows_the_arithmetic(estimate, tmp_path):
    model = f"--model.model={llama_without_weights(tmp_path, '8B')}"
    found = estimate(f"--config={CONFIGS / 'recipes/qlora_7b.yaml'}", model, "--data.tokenizer=bytes", "--gpu=A100")
    assert found["parameters"] - found["trained_parameters"] == 8_030_261_248
    assert found["memory_bytes"]["weights"] > 6.98e9 / 2 + 2 * 128256 * 4096 * 2
    assert found["peak_memory_bytes"] < 8e9
    assert found["fits"] is True
    # A frozen weight takes two products, of two FLOPs each.
    assert found["seconds"] == pytest.approx(4 * 7.2e9 * found["tokens"] / (0.35 * 312e12), rel=0.1)


@pytest.mark.parametrize(
    ("megabytes", "devices", "wanted"),
    [(850, 1, "batch_tokens"), (740, 1, "gradient_checkpointing"), (670, 1, "lora"), (690, 8, "fsdp")],
)
def test_the_change_that_it_names_makes_the_run_fit(estimate, tmp_path, monkeypatch, megabytes, devices, wanted):
    monkeypatch.chdir(CONFIGS.parent)
    model = {"model_config": WIDE | {"num_hidden_layers": 6}}
    data = {"train": "demo://chat", "max_length": 512, "batch_tokens": 4096, "batches_per_step": 16}
    arguments = config_of(tmp_path, "SFT", model, data, max_steps=9), f"--devices={devices}"
    arguments += (f"--gpu={(megabytes + 40) * 1e6 / 2**30:.4f}GB",)
    found = estimate(*arguments)
    assert (found["fits"], found["seconds"]) == (False, None)
    assert wanted in " ".join(found["change"]["arguments"])
    changed = estimate(*arguments, *found["change"]["arguments"])
    assert changed["fits"] is True
    assert changed["peak_memory_bytes"] == pytest.approx(found["change"]["peak_memory_bytes"], rel=0.02)


@pytest.mark.acceptance
def test_70b_is_told_to_quantise_or_to_shard(estimate, tmp_path):
    data = {"train": "demo://chat", "tokenizer": "bytes", "max_length": 2048, "batch_tokens": 2048}
    config = config_of(tmp_path, "SFT", {"model": llama_without_weights(tmp_path, "70B")}, data, max_steps=9)
    found = estimate(config, "--gpu=H100")
    assert found["parameters"] == 70_553_706_496
    assert found["checkpoint_bytes"] == pytest.approx(12 * found["parameters"])
    assert "--model.quantize=4bit" in found["change"]["arguments"]
    assert "--config=configs/trainer/fsdp.yaml" in estimate(config, "--gpu=A100-40GB")["change"]["arguments"]


@pytest.mark.parametrize(("name", "share"), [("ddp", 1), ("fsdp", 1 / 8), ("deepspeed_zero2", 2 / 8)])
def test_a_strategy_divides_the_optimisers_state(estimate, tmp_path, name, share):
    config = config_of(tmp_path, "SFT", {"model_config": WIDE}, {"train": "demo://chat"}, max_steps=1)
    found = estimate(config, f"--config={CONFIGS / 'trainer' / name}.yaml", "--devices=8", "--gpu=H100")
    assert found["memory_bytes"]["optimizer"] == pytest.approx(8 * found["parameters"] * share, rel=0.01)


@pytest.mark.parametrize(
    "name", ["mlm", "grpo", "distill", "asr", "sft_images", "reward", "kto", "classification", *LONG_TO_PREPARE]
)
@pytest.mark.slow
def test_every_task_can_be_traced(estimate, name):
    found = estimate(f"--config={CONFIGS / name}.yaml", "--gpu=T4")
    assert found["fits"] is True
    assert found["memory_bytes"]["optimizer"] == pytest.approx(8 * found["trained_parameters"], rel=0.02)
    assert found["memory_bytes"]["activations"] > 0


def test_a_mixture_of_experts_is_traced_and_only_the_visited_ones_take_time(estimate, tmp_path):
    def of(**experts):
        model = {"model_config": WIDE | {"model_type": "mixtral", "num_key_value_heads": 5} | experts}
        return estimate(config_of(tmp_path, "SFT", model, {"train": "demo://chat"}, max_steps=1), "--gpu=H100")

    few, many = of(num_local_experts=2), of(num_local_experts=8)
    assert many["parameters"] > 3 * few["parameters"]
    assert many["seconds"] == pytest.approx(few["seconds"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "gibibytes", "teraflops"),
    [("h100", 80, 989), ("A100-40GB", 40, 312), ("4090", 24, 165), ("rtx4090", 24, 165), ("12 GB", 12, None)],
)
def test_a_gpu_is_known_by_its_name_or_its_size(name, gibibytes, teraflops):
    assert gpu_named(name)[1:3] == (gibibytes * 2**30, teraflops and teraflops * 1e12)


def test_the_table_gives_the_verdict_and_an_unknown_gpu_is_refused(capsys):
    main(["estimate", f"--config={CONFIGS / 'sft.yaml'}", "--gpu=L4"])
    assert "It fits L4" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["estimate", f"--config={CONFIGS / 'sft.yaml'}", "--gpu=H10"])
    assert "H100" in capsys.readouterr().err
