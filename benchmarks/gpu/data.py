"""Drawn data, laid out as the folder of real data is, and a tokenizer for which each of its words is one token."""

import json
from pathlib import Path
from typing import Any

import numpy as np

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>", "user", "assistant", "\n"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*_SPECIAL, *(f"w{number}" for number in range(vocabulary - len(_SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|\S+"), "removed", invert=True)
    backend.add_special_tokens(_SPECIAL[:4])
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **tokens).save_pretrained(folder)


def write_records(folder: Path, vocabulary: int, tokens: int, records: int) -> None:
    """Lengths are log-normal, as those of real conversations are, and the words follow Zipf's law."""
    random = np.random.default_rng(0)

    def text(median: int, longest: int) -> str:
        length = int(np.clip(random.lognormal(np.log(median), 0.8), 2, longest))
        return " ".join(f"w{number}" for number in random.zipf(1.2, length) % (vocabulary - len(_SPECIAL)))

    def said(median: int) -> dict[str, str]:
        return {"from": "gpt", "value": text(median, 600)}

    def write(name: str, rows: list[dict[str, Any]]) -> None:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))

    numbers = range(records)
    write("text/en/documents.jsonl", [{"text": text(1000, 8000)} for _ in range(tokens // 1000 + 20)])
    write(
        "chat/alpaca_en.json", [{"instruction": text(60, 400), "input": "", "output": text(160, 600)} for _ in numbers]
    )
    asked = [[{"from": "human", "value": text(120, 400)}] for _ in numbers]
    pairs = [{"conversations": turns, "chosen": said(160), "rejected": said(160)} for turns in asked]
    write("preference/dpo_sharegpt_en.json", pairs)
    write("math/gsm8k_train.jsonl", [{"question": text(60, 200)} for _ in numbers])
