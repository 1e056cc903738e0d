"""Today's most used architectures on text, under DDP. Gemma's towers get no gradient there."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.harness.launch import succeed, write_config
from tests.harness.tasks import SHARDED, overlay
from tests.harness.tiny import SGD, check_same_weights, exported, write_jsonl
from tests.modeling.conftest import ARCHITECTURES, DECODER
from tests.tasks.chats import BYTES, conversations

pytestmark = pytest.mark.slow

IDS = {"vocab_size": len(BYTES) + 3, "eos_token_id": BYTES.eos_token_id, "bos_token_id": 1, "initializer_range": 0.1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
IMAGE_IDS = {"boi_token_id": len(BYTES), "eoi_token_id": len(BYTES) + 1, "image_token_id": len(BYTES) + 2}
GEMMA4_TEXT = ARCHITECTURES["gemma4_text"] | IDS | {"global_head_dim": 16, "vocab_size_per_layer_input": len(BYTES) + 3}
CONFIGS = {
    "gemma3": {"text_config": DECODER | IDS, "vision_config": TOWER | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": GEMMA4_TEXT, "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8}}
    | IMAGE_IDS,
    **{name: ARCHITECTURES[name] | IDS for name in ("qwen3_moe", "qwen3_5_text", "gpt_oss")},
}


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["in full", "with lora"])
@pytest.mark.parametrize("model_type", CONFIGS)
def test_two_processes_end_with_the_weights_of_one(model_type, lora, tmp_path):
    check_two_processes(model_type, lora, overlay("ddp"), tmp_path)


def test_ddp_may_look_for_unused_weights_itself(tmp_path):
    check_two_processes("gemma3", None, "--trainer.strategy=ddp_find_unused_parameters_true", tmp_path)


@pytest.mark.parametrize("strategy", SHARDED[1:])
def test_a_tower_without_a_gradient_holds_up_no_sharded_run(strategy, tmp_path):
    check_two_processes("gemma3", None, overlay(strategy), tmp_path, weight_decay=0.0)


def check_two_processes(model_type, lora, strategy, tmp_path, weight_decay=0.1):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **CONFIGS[model_type])).save_pretrained(
        tmp_path / "base"
    )
    BYTES.save_pretrained(tmp_path / "base")
    model = {
        "model": str(tmp_path / "base"),
        "lora": lora,
        "optimizer": SGD,
        "learning_rate": 0.05,
        "weight_decay": weight_decay,
    }
    data = {"train": str(write_jsonl(tmp_path / "train.jsonl", conversations(16))), "batches_per_step": 3}
    config = {
        "model": {"class_path": "lightning_llm.SFTModule", "init_args": model},
        "data": {
            "class_path": "lightning_llm.SFTDataModule",
            "init_args": data | {"max_length": 128, "batch_tokens": 160},
        },
        "trainer": {"max_steps": 3, "gradient_clip_val": 0.5},
    }
    command = ["fit", f"--config={write_config(tmp_path / 'config.yaml', config)}"]
    for processes, spread in ((1, []), (2, [strategy])):
        output = succeed([*command, *spread, f"--trainer.default_root_dir={tmp_path / str(processes)}"], processes)
        assert "packed attention" in output
    before, alone, together = (exported(tmp_path / folder) for folder in ("base", "1/model", "2/model"))
    check_same_weights(together, alone)
    changed = {name for name in before if not before[name].equal(together[name])}
    assert any("q_proj" in name for name in changed)
    assert any("vision" in name for name in before) == model_type.startswith("gemma")
    assert not any("vision" in name for name in changed)
