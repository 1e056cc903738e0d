"""Small corpora, models and trainers."""

import json
import random

import lightning as L
import torch
from safetensors.torch import load_file

EOS = 256
SGD = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
# GPT-2 drops out embeddings, attention weights and residuals.
WITH_DROPOUT = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128}


def documents(count, seed=0, longest=12):
    """Distinct texts of varied length."""
    rng = random.Random(seed)
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "café", "ran", "far"]
    return [f"{seed}.{n} " + " ".join(rng.choices(words, k=rng.randint(1, longest))) for n in range(count)]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records]
    path.write_text("".join(lines))
    return path


def ids_of(text):
    return [*text.encode(), EOS]


def sequences_of(batch):
    """A packed row as lists of ids, one for each restart of the positions."""
    sequences = []
    for token, position in zip(batch["input_ids"][0].tolist(), batch["position_ids"][0].tolist(), strict=True):
        if position == 0:
            sequences.append([])
        sequences[-1].append(token)
    return sequences


def trainer(folder, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    checkpoints = {"enable_checkpointing": bool(settings.get("callbacks"))}
    return L.Trainer(**{"default_root_dir": folder, "accelerator": "cpu", **quiet, **checkpoints, **settings})


def exported(folder):
    return load_file(folder / "model.safetensors")


def check_same_weights(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=tolerance, rtol=0)
