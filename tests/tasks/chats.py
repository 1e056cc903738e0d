"""Small conversations, pairs and models for the tests of SFT, DPO and LoRA."""

from pathlib import Path

import torch
from lightning import Callback
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import LLAMA, documents

BYTES = load_tokenizer("bytes")
PLAIN_SGD = {"optimizer": "torch.optim.SGD", "learning_rate": 0.1}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4}


def conversations(count):
    """Of one exchange or two."""
    texts = iter(documents(4 * count, longest=3))
    return [
        {"messages": [{"role": role, "content": next(texts)} for role in ("user", "assistant") * (1 + number % 2)]}
        for number in range(count)
    ]


def pairs(count):
    columns = (documents(count, seed, longest=4) for seed in range(3))
    return [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in zip(*columns, strict=True)]


def feedback(count):
    """Single answers under both names for their mark, and now and then a pair."""
    records = []
    for number, pair in enumerate(pairs(count)):
        single = {
            "prompt": pair["prompt"],
            "completion": pair["chosen"],
            ("label", "kto_tag")[number % 2]: number % 3 > 0,
        }
        records.append(pair if number % 5 == 4 else single)
    return records


def labelled(count):
    texts = documents(count, longest=6)
    return [{"text": text, "label": ("red", "green", "blue")[number % 3]} for number, text in enumerate(texts)]


def new_model(config=LLAMA, seed=0):
    torch.manual_seed(seed)
    ids = {"vocab_size": len(BYTES), "eos_token_id": BYTES.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | ids))


def saved_model(folder, config=LLAMA, seed=0, tokenizer=BYTES):
    new_model(config, seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class CountReference(Callback):
    """Writes a line into the run folder for each sequence that this process's reference scores."""

    def on_train_start(self, trainer, module):
        log_probs = module.reference.log_probs

        def counted(batch, *rest):
            if (batch["labels"] != -100).any():
                with Path(trainer.default_root_dir, "scored").open("a") as file:
                    file.write("\n" * len(batch["shared"]))
            return log_probs(batch, *rest)

        module.reference.log_probs = counted


class Logged(Callback):
    """The metrics of each optimiser step, for runs of one batch a step."""

    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, *_):
        self.rows.append({name: float(value) for name, value in trainer.callback_metrics.items()})
