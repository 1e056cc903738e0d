"""The shipped recipes on the real SmolLM2-135M-Instruct, cut to a few minutes on one core."""

import math
from pathlib import Path

import pytest

from tests.harness.launch import succeed
from tests.harness.promises import metrics

RECIPES = Path(__file__).parents[2] / "configs" / "recipes"


def fit(recipe, run, data, *overrides):
    sizes = ["--data.max_length=256", "--data.batch_tokens=512", "--data.batches_per_step=1"]
    places = [f"--config={RECIPES / recipe}", f"--trainer.default_root_dir={run}", f"--data.train={data}"]
    succeed(["fit", *places, *sizes, "--model.sample_prompts=[]", *overrides], timeout=1500)
    return metrics(run)


@pytest.mark.acceptance
@pytest.mark.timeout(3000)
def test_smollm2_learns_from_sft_and_then_from_dpo_with_lora(real_data, tmp_path):
    chats, pairs = real_data / "chat" / "alpaca_en.json", real_data / "preference" / "dpo_alpaca_en.json"
    settings = ["--data.val_size=16", "--trainer.max_steps=12"]
    after = fit("smollm2_sft.yaml", tmp_path / "sft", chats, *settings)[-1]["val/loss"]
    untrained = [*settings, "--trainer.max_steps=1", "--model.learning_rate=1e-30"]
    before = fit("smollm2_sft.yaml", tmp_path / "untrained", chats, *untrained)[-1]["val/loss"]
    print(f"\nHeld-out SFT loss: {before:.4f} before, {after:.4f} after")
    assert after < before - 0.005

    settings = [f"--model.model={tmp_path / 'sft' / 'model'}", "--model.nll_loss_coef=0", "--model.learning_rate=3e-4"]
    rows = fit("smollm2_dpo.yaml", tmp_path / "dpo", pairs, *settings, "--data.val_size=80", "--trainer.max_steps=36")
    print(f"Held-out DPO loss {rows[-1]['val/loss']:.4f}, accuracy {rows[-1]['val/rewards/accuracies']:.3f}")
    assert rows[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert rows[-1]["val/loss"] < math.log(2)
    assert rows[-1]["val/rewards/accuracies"] > 0.8
