"""The validation loss after one epoch on a corpus that has a file for each language, by how it is shuffled."""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks._harness import Options, Result, in_new_process
from benchmarks._training import new_trainer

MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
LANGUAGES = ("en", "ja", "ko", "zh")
TRAIN_BYTES, VAL_BYTES, WINDOWS = 320_000, 16_000, 20
CHARACTERS_A_DOCUMENT = 120


def main(options: Options) -> None:
    size = sum(_write(options.data / "text" / language, options.scratch) for language in LANGUAGES)
    window = size // WINDOWS
    ways: dict[str, dict[str, int]] = {
        f"{WINDOWS} windows, by default": {"window_size": window},
        f"{WINDOWS} windows, a file at a time": {"window_size": window, "shuffle_buffer": window},
        "all in one window": {"window_size": 2 * size},
    }
    print(f"\nValidation loss in nats a byte, after an epoch of a small Llama on {size / 1e6:.1f} MB in four languages")
    for name, settings in ways.items():
        runs = [in_new_process(partial(train, options, seed, settings), options) for seed in range(options.repeats)]
        losses = [run.check for run in runs]
        print(f"{name:30} {statistics.median(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})", flush=True)


def _write(language: Path, scratch: Path) -> int:
    """Equal amounts of each language. Validation has the end of its text, and training the start."""
    texts = []
    for path in sorted(language.iterdir()):
        text = path.read_text("utf-8")
        texts += [json.loads(line)["text"] for line in text.split("\n") if line] if path.suffix == ".jsonl" else [text]
    whole = "\n".join(texts).encode()
    for split, part in (("val", whole[-VAL_BYTES:]), ("train", whole[:TRAIN_BYTES])):
        text = part.decode(errors="ignore")
        documents = (text[at : at + CHARACTERS_A_DOCUMENT] for at in range(0, len(text), CHARACTERS_A_DOCUMENT))
        (path := scratch / split / f"{language.name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps({"text": each}, ensure_ascii=False) + "\n" for each in documents), "utf-8")
    return path.stat().st_size


def train(options: Options, seed: int, settings: dict[str, Any], folder: Path) -> Result:
    import torch

    from lightning_llm import PretrainDataModule, PretrainModule

    torch.manual_seed(seed)
    splits = {split: options.scratch / split for split in ("train", "val")}
    data = PretrainDataModule(**splits, tokenizer="bytes", max_length=384, batch_tokens=1536, seed=seed, **settings)
    module = PretrainModule(model_config=MODEL, learning_rate=5e-3, schedule="cosine", warmup_steps=30)
    (trainer := new_trainer(options, folder, {}, max_epochs=1)).fit(module, datamodule=data)
    return Result(1, 1, float(trainer.callback_metrics["val/loss"]))
