"""Where weights are sharded, the first rank needs no more memory than another, and never keeps the others waiting."""

import ctypes
import re
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lightning_llm import DPODataModule, DPOModule, PretrainDataModule, PretrainModule, RunFolder
from lightning_llm.cli import main
from tests.harness.launch import succeed
from tests.harness.tiny import LLAMA, check_same_weights, documents, exported, trainer, write_jsonl
from tests.runtime.test_strategies_in_python import strategy_of
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, new_model

pytestmark = pytest.mark.slow
DEEP = LLAMA | {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 24, "initializer_range": 0.02}
EXPERTS = MIXTRAL | DEEP | {"model_type": "mixtral", "intermediate_size": 384}
M_MMAP_THRESHOLD = -3
MODEL_BYTES = 24 * (4 * 384 * 384 + 3 * 384 * 1536) * 4


def memory(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Peaks(Callback):
    """The most resident memory, mapped files included, while the model loads and over the whole process."""

    def on_fit_start(self, *_):
        self.loading = memory("VmHWM")


def fit(folder, strategy, config, settings, devices=2):
    torch.manual_seed(0)
    # Left to itself, glibc keeps freed tensors, and more of them by chance than the whole model weighs.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
    source = {"model_config": config} if config else {"model": str(folder / "base")}
    data = DPODataModule(folder / "pairs.jsonl", tokenizer="bytes", max_length=20, batch_tokens=20, val_size=2)
    peaks, before, run = Peaks(), memory("VmRSS"), folder / strategy
    fitting = trainer(
        run,
        strategy=strategy_of(strategy),
        devices=devices,
        accumulate_grad_batches=2 // devices,
        max_steps=1,
        callbacks=[RunFolder(), peaks],
    )
    fitting.fit(DPOModule(**source | PLAIN_SGD | {"learning_rate": 0.01} | settings), data)
    torch.save([before, peaks.loading, memory("VmHWM")], folder / f"peaks-{fitting.global_rank}")


def export(folder, strategy):
    before = memory("VmRSS")
    main(["export", str(folder / strategy), str(folder / "export")])
    assert memory("VmHWM") - before < MODEL_BYTES / 2


@pytest.mark.parametrize(
    ("strategy", "saved", "drawn", "settings"),
    [
        ("fsdp", DEEP, None, {}),
        pytest.param("deepspeed_stage_3", DEEP, None, {"lora": {"r": 2}}, marks=pytest.mark.acceptance),
        pytest.param("fsdp", EXPERTS, None, {}, marks=pytest.mark.acceptance),
        pytest.param("fsdp", None, DEEP, {}, marks=pytest.mark.acceptance),
        pytest.param("fsdp", DEEP, None, {"lora": {"r": 2}}, marks=pytest.mark.acceptance),
        pytest.param("deepspeed_stage_3", DEEP, None, {}, marks=pytest.mark.acceptance),
    ],
)
def test_no_rank_holds_the_whole_model_or_its_reference(tmp_path, strategy, saved, drawn, settings):
    """The run loads, probes, saves, and exports twice. Only growth counts, or the libraries would hide the model."""
    if saved:
        new_model(saved).bfloat16().save_pretrained(tmp_path / "base")
        BYTES.save_pretrained(tmp_path / "base")
    write_jsonl(
        tmp_path / "pairs.jsonl", [{"prompt": f"Why {n}?", "chosen": "So.", "rejected": "No."} for n in range(4)]
    )
    succeed(partial(fit, tmp_path, strategy, drawn, settings), 2, env={"MALLOC_MMAP_THRESHOLD_": "65536"}, timeout=240)
    (start, *first), (other_start, *second) = (torch.load(tmp_path / f"peaks-{rank}") for rank in (0, 1))
    print("MB at the start, after loading and at the peak:", [n >> 20 for n in (start, *first, other_start, *second)])
    for ours, theirs in zip(first, second, strict=True):
        assert ours - start < 1.15 * (theirs - other_start)
    assert not list((tmp_path / strategy).glob(".*"))

    succeed(partial(fit, tmp_path, "auto", drawn, settings, 1), timeout=240)
    succeed(partial(export, tmp_path, strategy), None)
    for folder in (tmp_path / strategy / "model", tmp_path / strategy / "best", tmp_path / "export"):
        check_same_weights(exported(folder), exported(tmp_path / "auto" / "model"))


_TIMEOUT = 4


class SlowExport(PretrainModule):
    def export(self, folder):
        if self.trainer.is_global_zero:
            time.sleep(1.5 * _TIMEOUT)
        super().export(folder)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(1.5 * _TIMEOUT)
        super().save_checkpoint(*args, **kwargs)


class ShortensTimeout(Callback):
    """Only once the ranks have started, which takes them unlike times."""

    def on_train_batch_end(self, *_):
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=_TIMEOUT))


def fit_slowly(folder, name):
    strategy = ModelParallelStrategy() if name == "fsdp" else DDPStrategy(checkpoint_io=SlowDisk())
    module = (SlowExport if name == "fsdp" else PretrainModule)(model_config=LLAMA)
    fitting = trainer(folder, strategy=strategy, devices=2, max_steps=1, callbacks=[ShortensTimeout(), RunFolder()])
    fitting.fit(module, PretrainDataModule(folder / "text.jsonl", max_length=32, batch_tokens=32))
    fitting.strategy.barrier()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_write_that_outlasts_the_timeout_of_a_collective_fails_no_rank(tmp_path, strategy):
    write_jsonl(tmp_path / "text.jsonl", documents(9))
    succeed(partial(fit_slowly, tmp_path, strategy), 2)
    assert exported(tmp_path / "model")
    assert (tmp_path / "checkpoints" / "step-1.ckpt").exists()
