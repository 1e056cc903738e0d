"""A small config of every task, with SGD, clipping, accumulation and more than one epoch."""

from lightning_llm.cli.init import shipped_configs
from lightning_llm.demos.images import record
from tests.audio.clips import TINY, write_clips
from tests.harness.tiny import LLAMA, SGD, WITH_DROPOUT, documents, write_jsonl
from tests.tasks.chats import MIXTRAL, conversations, feedback, labelled, pairs, saved_model
from tests.tasks.judges import calling_model, reward_model
from tests.tasks.pictures import LLAVA, LLAVA_PROCESSOR
from tests.tasks.test_grpo_processes import grpo_config

STEPS = 5
SHARDED = ["deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3", "fsdp"]
TWO_LAYERS = LLAMA | {"num_hidden_layers": 2, "tie_word_embeddings": True}
BERT = {key: value for key, value in LLAMA.items() if key != "model_type"} | {"model_type": "bert"}
# Its convolutions run on padded batches of the row, and Bloom does as a whole. Their number differs between ranks.
CONVOLVING = TWO_LAYERS | {"model_type": "lfm2", "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}
BLOOM = {"model_type": "bloom", "hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
NEW_END_TOKEN = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
DATA_OF = {"Reward": "DPO"}
SAMPLES = {"sample_prompts": ["the cat"], "sample_max_new_tokens": 4}


def overlay(name):
    return f"--config={shipped_configs() / 'trainer' / name}.yaml"


def _text(folder, records, max_length=128, batch_tokens=160):
    path = write_jsonl(folder / "train.jsonl", records)
    return {"train": str(path), "max_length": max_length, "batch_tokens": batch_tokens, "tokenizer": "bytes"}


def _blocks(folder):
    return _text(folder, documents(24), 32, 64)


def _speech(folder):
    write_clips(folder / "corpus", 24, seed=0, name="train.jsonl")
    return {"train": str(folder / "corpus"), "batch_frames": 500, "time_masks": 2}


def _rollouts(folder):
    """Two steps after the start, where the runs are resumed, a rollout has one step left."""
    config = grpo_config(folder)
    return "GRPO", config["model"]["init_args"], config["data"]["init_args"] | {"batches_per_step": 3}


def _with_tools(folder):
    """Fewer rows than a step has completions, so that some wait."""
    _, model, data = _rollouts(folder)
    model |= {"model": calling_model(folder / "caller"), "tools": ["tests.tasks.judges.echo"], "num_iterations": 1}
    model |= {"reward_funcs": ["tests.tasks.judges.capitals", reward_model(folder / "judge")], "beta": 0.0}
    model |= {"max_completion_length": 24, "generation_batch_size": 6, "max_tool_calling_iterations": 2}
    return "GRPO", model | {"learning_rate": 0.002}, data | {"batch_tokens": 200}


def _with_teacher(folder):
    _, model, data = _rollouts(folder)
    return "GRPO", model | {"beta": 0.0, "teacher": saved_model(folder / "teacher", TWO_LAYERS)}, data


def _with_dropout(folder):
    return saved_model(folder / "base", WITH_DROPOUT)


TASKS = {
    "pretraining": lambda folder: ("Pretrain", {"model_config": TWO_LAYERS, **SAMPLES}, _blocks(folder)),
    "experts": lambda folder: ("Pretrain", {"model_config": MIXTRAL, "gradient_checkpointing": True}, _blocks(folder)),
    "hybrid": lambda folder: ("Pretrain", {"model_config": CONVOLVING}, _blocks(folder)),
    "fallback": lambda folder: ("Pretrain", {"model_config": BLOOM}, _blocks(folder)),
    "sft with lora": lambda folder: (
        "SFT",
        {"model": _with_dropout(folder), "lora": {"r": 2}, **SAMPLES},
        _text(folder, conversations(16)) | {"chat_template": NEW_END_TOKEN},
    ),
    "images": lambda folder: (
        "SFT",
        {"model_config": LLAVA, "freeze_language_model": True},
        _text(folder, [record(seed * 5) for seed in range(16)]) | {"processor": LLAVA_PROCESSOR},
    ),
    "distillation": lambda folder: (
        "Pretrain",
        {"model_config": TWO_LAYERS, "teacher": saved_model(folder / "teacher", MIXTRAL)},
        _blocks(folder),
    ),
    "dpo": lambda folder: ("DPO", {"model": _with_dropout(folder)}, _text(folder, pairs(16))),
    "dpo with lora": lambda folder: ("DPO", {"model": _with_dropout(folder), "lora": True}, _text(folder, pairs(16))),
    "grpo": _rollouts,
    "masked": lambda folder: ("MLM", {"model_config": BERT}, _blocks(folder) | {"mask_token": "<mask>"}),
    "speech": lambda folder: ("ASR", {"model_config": TINY}, _speech(folder)),
    "reward with lora": lambda folder: (
        "Reward",
        {"model": _with_dropout(folder), "lora": {"r": 2}, "center_rewards_coefficient": 0.1},
        _text(folder, pairs(16)),
    ),
    "classification": lambda folder: ("Classification", {"model_config": BERT}, _text(folder, labelled(24), 64, 100)),
    "kto": lambda folder: ("KTO", {"model": _with_dropout(folder), "beta": 1.0}, _text(folder, feedback(24))),
    "grpo with tools": _with_tools,
    "grpo with a teacher": _with_teacher,
}


def task_config(name, folder, **settings):
    kind, model, data = TASKS[name](folder)
    model = {"optimizer": SGD, "learning_rate": 0.05, "weight_decay": 0.1} | model | settings
    data = {"val_size": 3, "batches_per_step": 3, "cache_dir": str(folder / "cache")} | data
    return {
        "model": {"class_path": f"lightning_llm.{kind}Module", "init_args": model},
        "data": {"class_path": f"lightning_llm.{DATA_OF.get(kind, kind)}DataModule", "init_args": data},
        "trainer": {"max_steps": STEPS, "gradient_clip_val": 0.5},
        "save_every": 2,
        "validate_every": 2,
    }
