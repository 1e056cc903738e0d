"""GRPO teaches a tiny model sums that it has never been shown."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_llm import GRPODataModule, GRPOModule, SFTDataModule, SFTModule, numeric_answer_reward
from lightning_llm.demos.data import sums
from tests.harness.tiny import LLAMA, trainer, write_jsonl
from tests.tasks.chats import BYTES

CONFIG = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def exact_rate(model, records):
    """Of transformers' own greedy answers, tags and stop token included."""
    ids = torch.tensor([BYTES.encode(f"<user>{record['question']}</s><assistant>") for record in records])
    said = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False)[
        :, ids.shape[1] :
    ]
    right = [text == f"<answer>{r['answer']}</answer></s>" for text, r in zip(BYTES.decode(said), records, strict=True)]
    return sum(right) / len(right)


@pytest.mark.acceptance
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
def test_the_held_out_exact_answer_rate_rises_by_15_points(tmp_path, seed):
    records = random.Random(seed).sample(list(sums()), 1600)
    held_out, path = records[:300], write_jsonl(tmp_path / "sums.jsonl", records[300:])
    torch.manual_seed(seed)
    warm = SFTModule(model_config=CONFIG | {"initializer_range": 0.06}, learning_rate=3e-3)
    half_learnt = EarlyStopping("val/mean_token_accuracy", mode="max", patience=1000, stopping_threshold=0.88)
    often = {"val_check_interval": 10, "check_val_every_n_epoch": None, "enable_checkpointing": False}
    run = trainer(tmp_path, max_steps=1500, gradient_clip_val=1.0, callbacks=[half_learnt], **often)
    run.fit(warm, SFTDataModule(path, val_size=64, max_length=16, batch_tokens=416, seed=seed))
    before = exact_rate(warm.model, held_out)

    schedule = {"learning_rate": 5e-4, "schedule": "linear", "warmup_steps": 5}
    module = GRPOModule(warm.model, reward_funcs=numeric_answer_reward, max_completion_length=6, **schedule)
    data = GRPODataModule(path, tokenizer=BYTES, max_length=16, batch_tokens=24 * (8 + 8 * 6), seed=seed)
    trainer(tmp_path, max_steps=120, gradient_clip_val=1.0).fit(module, data)
    after = exact_rate(module.model, held_out)
    print(f"\nSeed {seed}: {before:.1%} after {run.global_step} steps of SFT, {after:.1%} after GRPO")
    assert after >= before + 0.15
