"""Pretrained speech models, and features that are computed on the simulated accelerator."""

import math

import pytest

from lightning_llm.runtime.checkpoints import Checkpoints
from tests.audio.models import MODELS
from tests.harness.launch import write_config
from tests.harness.promises import metrics
from tests.harness.tasks import task_config
from tests.harness.tiny import check_same_weights, exported
from tests.simulated.runs import fit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "w2v-bert", "conformer"])
def test_it_trains_in_bfloat16_with_features_in_float32_and_resumes(name, tmp_path):
    config = task_config("speech", tmp_path) | {"keep_checkpoints": None}
    config["trainer"]["max_steps"] = 3
    config["data"]["init_args"] |= {
        "features_on_device": True,
        "batch_frames": 700,
        "time_masks": int(name != "wav2vec2"),
    }
    if name != "conformer":
        own = {"language": "en", "lora": True, "beam_size": 1} if name == "whisper" else {}
        config["model"]["init_args"] |= own | {"model": MODELS[name](tmp_path / "base"), "model_config": None}
    config, unbroken, resumed = write_config(tmp_path / "config.yaml", config), tmp_path / "a", tmp_path / "b"
    _, report = fit(config, unbroken)
    assert report["precision"] == "bf16-mixed"
    for step in report["steps"][1:]:
        assert all("batched_features" in place for place in step["wide_products"])
        assert not [wait for wait in step["waits"] if "batched_features" in wait or "speech/wh" in wait]
    rows = metrics(unbroken)
    assert all(math.isfinite(row["train/loss"]) for row in rows)
    assert "val/wer" in rows[-1]
    fit(config, resumed, f"--ckpt_path={Checkpoints(unbroken).by_step()[2]}")
    check_same_weights(exported(resumed / "model"), exported(unbroken / "model"), tolerance=0)
