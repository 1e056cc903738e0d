"""Whole runs on a simulated accelerator. It has a GPU's rules, but it is no GPU, and shows nothing about speed."""

import csv
import math

import pytest
import torch
import yaml

from lightning_llm.runtime.checkpoints import Checkpoints
from tests.audio.clips import TINY
from tests.harness.launch import succeed, write_config
from tests.harness.promises import metrics
from tests.harness.tasks import STEPS, TASKS, task_config
from tests.harness.tiny import check_same_weights, exported
from tests.simulated.runs import fit

pytestmark = pytest.mark.slow

# A vision model's own forward pass reads the device for each image, and so does torch's CTC loss for each batch.
READ_BY_OTHERS = {"images": ("llava/", "utils/", "transformers/", "core/module"), "speech": ("speech/ctc",)}
# A reward model's scores come to the host, as those of any reward do.
READ_BY_OTHERS["grpo with tools"] = ("module/reward_model",)
WITH_OWN_HEAD = ("images", "reward with lora", "classification")
WITHOUT_KERNEL = ("fallback", "speech")


def config_of(task, folder, **settings):
    return write_config(folder / "config.yaml", task_config(task, folder, **settings) | {"keep_checkpoints": None})


def check_fed(report, excused=()):
    """The first step also probes the model."""
    for step in report["steps"][1:]:
        waits = [wait for wait in step["waits"] if not wait.partition(" at ")[2].startswith(excused)]
        assert 1 <= len(waits) <= 2, waits
        assert step["copies_ahead"] > 0
        assert step["products"] > 0
        assert step["wide_products"] == []


@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_in_bfloat16_on_a_fed_device_and_resumes(task, tmp_path):
    config, unbroken, resumed = config_of(task, tmp_path), tmp_path / "unbroken", tmp_path / "resumed"
    output, report = fit(config, unbroken)
    assert (report["precision"], report["tf32"], len(report["steps"])) == ("bf16-mixed", True, STEPS)
    check_fed(report, READ_BY_OTHERS.get(task, ()))
    # A record with an image takes the model's own attention, and a step may have no other.
    in_steps = any if task == "images" else all
    assert in_steps(step["kernel_calls"] for step in report["steps"]) == (task not in WITHOUT_KERNEL)
    assert output.count("runs in bf16-mixed precision") == (task != "speech")
    assert ("kernel and the fused head" in output) == (task not in (*WITHOUT_KERNEL, *WITH_OWN_HEAD))
    assert "float32" not in output
    rows = metrics(unbroken)
    assert all(math.isfinite(row["train/loss"]) for row in rows)
    assert [row["step"] for row in rows if "val/loss" in row] == [2, 4, 5]
    heading = (unbroken / "metrics.csv").read_text().splitlines()[0].split(",")
    assert "train/peak_memory_gb" in heading
    assert ("train/mfu" in heading) == (task != "speech")

    fit(config, resumed, f"--ckpt_path={Checkpoints(unbroken).by_step()[2]}")
    check_same_weights(exported(resumed / "model"), exported(unbroken / "model"), tolerance=0)


@pytest.mark.parametrize("task", ["experts", "dpo with lora", "speech"])
def test_in_float32_it_ends_with_the_weights_of_the_cpu(task, tmp_path):
    """What is drawn at the start, a whole model or an adapter, must not come from the device's own generator."""
    config = config_of(task, tmp_path, **({"model_config": TINY | {"dropout": 0.0}} if task == "speech" else {}))
    settings = ["--trainer.max_steps=2", "--trainer.precision=32-true"]
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={tmp_path / 'cpu'}", *settings])
    fit(config, tmp_path / "simulated", *settings)
    check_same_weights(exported(tmp_path / "simulated" / "model"), exported(tmp_path / "cpu" / "model"))


def test_a_device_with_too_little_memory_trains_in_parts_to_the_same_weights(tmp_path):
    """The parts fit only if the pass that failed has let go of its tensors."""
    config = config_of("pretraining", tmp_path, sample_prompts=None)
    settings = ["--trainer.max_steps=2", "--trainer.precision=32-true", "--data.batch_tokens=512"]
    settings += ["--data.batches_per_step=1"]
    fit(config, tmp_path / "large", *settings)
    with (tmp_path / "large" / "metrics.csv").open() as file:
        peak = max(float(row["train/peak_memory_gb"]) for row in csv.DictReader(file)) * 1e9
    output, _ = fit(config, tmp_path / "small", *settings, env={"CAPACITY": str(0.8 * peak)})
    assert "The largest micro-batch fits only in" in output
    assert metrics(tmp_path / "small")[-1]["train/split_batches"] > 0
    check_same_weights(exported(tmp_path / "small" / "model"), exported(tmp_path / "large" / "model"))


def test_sampling_reads_once_in_16_tokens_and_casts_each_weight_once(tmp_path):
    settings = {"model": None, "model_config": task_config("experts", tmp_path)["model"]["init_args"]["model_config"]}
    config = config_of("grpo", tmp_path, max_completion_length=40, num_iterations=1, **settings)
    _, report = fit(config, tmp_path / "run", "--data.batch_tokens=200", "--trainer.max_steps=2")
    check_fed(report)
    assert max(call["longest"] for call in report["sampling"]) == 40
    assert max(call["batches"] for call in report["sampling"]) == 3
    for call in report["sampling"]:
        assert len(call["waits"]) == math.ceil(call["longest"] / 16), call["waits"]
        assert call["most_casts_of_a_weight"] == 1


def test_a_run_keeps_its_precision_on_other_hardware(tmp_path):
    config, run = config_of("experts", tmp_path), tmp_path / "run"
    command = ["fit", f"--config={config}", f"--trainer.default_root_dir={run}"]
    assert "runs in 32-true precision" in succeed([*command, "--trainer.max_steps=1"])
    output, report = fit(config, run, "--trainer.max_steps=2")
    assert (report["precision"], report["tf32"]) == ("32-true", False)
    assert output.count("Set the precision to bf16-mixed") == 1
    assert fit(config, run, "--trainer.max_steps=3", "--trainer.precision=bf16-mixed")[1]["precision"] == "bf16-mixed"
    (run / "config.yaml").unlink()
    assert "runs in bf16-mixed precision" in succeed([*command, "--trainer.max_steps=4"])


@pytest.mark.parametrize("saved", [None, "bf16-mixed"])
def test_a_checkpoint_that_names_no_precision_has_that_of_its_config(saved, tmp_path):
    config, run = config_of("experts", tmp_path), tmp_path / "run"
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={run}", "--trainer.max_steps=1"])
    checkpoint = torch.load(path := Checkpoints(run).latest())
    del checkpoint["lightning_llm"]["precision"]
    torch.save(checkpoint, path)
    (run / "config.yaml").write_text(yaml.safe_dump({"trainer": {"precision": saved}}))
    assert fit(config, run, "--trainer.max_steps=2")[1]["precision"] == (saved or "32-true")


def test_a_gpu_without_bfloat16_trains_in_float32_and_gets_no_advice(tmp_path):
    output, report = fit(
        config_of("experts", tmp_path), tmp_path / "run", "--trainer.max_steps=1", env={"NO_BFLOAT16": "1"}
    )
    assert (report["precision"], report["tf32"]) == ("32-true", False)
    assert "bf16-mixed" not in output


@pytest.mark.acceptance
def test_a_real_model_has_the_same_losses_through_the_kernel_as_on_the_cpu(real_data, tmp_path):
    data = {"train": str(real_data / "chat"), "max_length": 256, "batch_tokens": 256, "batches_per_step": 2}
    config = {
        "model": {
            "class_path": "lightning_llm.SFTModule",
            "init_args": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        },
        "data": {"class_path": "lightning_llm.SFTDataModule", "init_args": data},
        "trainer": {"max_steps": 3, "precision": "bf16-mixed"},
    }
    config = write_config(tmp_path / "config.yaml", config)
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={tmp_path / 'cpu'}"], timeout=3000)
    output, report = fit(config, tmp_path / "simulated", timeout=3000)
    assert "packed attention by the torch_varlen kernel" in output
    check_fed(report)
    ours, theirs = ([row["train/loss"] for row in metrics(tmp_path / run)] for run in ("simulated", "cpu"))
    print(ours, theirs)
    assert ours == pytest.approx(theirs, rel=0.02)
