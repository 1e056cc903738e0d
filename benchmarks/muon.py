"""The tokens and the time that Muon and AdamW need to reach one validation loss, each at the best of three rates."""

import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._harness import Options, Result, in_new_process
from benchmarks._training import new_trainer

MODEL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
RATES = {"adamw": (1e-3, 2.5e-3, 6e-3), "muon": (2.5e-3, 6e-3, 1.5e-2)}
STEPS, WARMUP_STEPS, VALIDATE_EVERY = 240, 30, 20
DATA: dict[str, Any] = {"tokenizer": "bytes", "max_length": 128, "batch_tokens": 2048, "batches_per_step": 2}


class Point(NamedTuple):
    """A validation, with the tokens and the seconds of training before it."""

    loss: float
    tokens: float
    seconds: float


def main(options: Options) -> None:
    print(f"\nPretraining a Llama of 4 layers and width 128 on bytes, for {STEPS} steps at a constant rate")
    best: dict[str, tuple[float, list[Point]]] = {}
    curves = {name: {rate: _run(options, name, rate) for rate in rates} for name, rates in RATES.items()}
    target = min(curve[-1].loss for curve in curves["adamw"].values())
    for name, by_rate in curves.items():
        reaching = [(rate, curve) for rate, curve in by_rate.items() if reached(curve, target)]
        if not reaching:
            raise SystemExit(f"{name} never reached a validation loss of {target:.4f}.")
        best[name] = min(reaching, key=lambda run: reached(run[1], target).tokens)
    points = {name: reached(curve, target) for name, (_, curve) in best.items()}
    print(f"To AdamW's lowest last loss, {target:.4f}:")
    for name, point in points.items():
        print(f"{name:5} at {best[name][0]:g}: {point.tokens:,.0f} tokens in {point.seconds:.1f} s")
    theirs, ours = points["adamw"], points["muon"]
    print(
        f"AdamW needs {theirs.tokens / ours.tokens:.2f}x the tokens and {theirs.seconds / ours.seconds:.2f}x the time"
    )


def reached(curve: list[Point], loss: float) -> Point | None:
    """Where the curve first comes down to `loss`, on a straight line between two validations."""
    for before, after in zip([curve[0], *curve], curve, strict=False):
        if after.loss <= loss:
            share = (before.loss - loss) / (before.loss - after.loss) if before.loss > loss else 1
            return Point(*(start + share * (stop - start) for start, stop in zip(before, after, strict=True)))
    return None


def _run(options: Options, optimizer: str, rate: float) -> list[Point]:
    curve = in_new_process(partial(train, options, optimizer, rate), options).check
    print(
        f"{optimizer:5} at {rate:g}: validation loss {curve[-1].loss:.4f} after {curve[-1].seconds:.0f} s", flush=True
    )
    return curve


def train(options: Options, optimizer: str, rate: float, folder: Path) -> Result:
    """Every run has the same weights at its start, the same batches, and the betas that suit language models."""
    import torch

    from lightning_llm import PretrainDataModule, PretrainModule

    # On a CPU the process's own time leaves out whatever else the machine does.
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    curve: list[Point] = []
    spent = {"tokens": 0, "seconds": 0.0, "began": 0.0}

    def before(*_: Any) -> None:
        spent["began"] = clock()

    def after(_: Any, __: Any, ___: Any, batch: Any, *____: Any) -> None:
        spent["seconds"] += clock() - spent["began"]
        spent["tokens"] += batch["input_ids"].numel()

    def validated(trainer: Any, _: Any) -> None:
        if not trainer.sanity_checking:
            curve.append(Point(float(trainer.callback_metrics["val/loss"]), spent["tokens"], spent["seconds"]))

    torch.manual_seed(0)
    chosen = {"class_path": optimizer, "init_args": {"betas": [0.9, 0.95]}}
    recipe = {"learning_rate": rate, "weight_decay": 0.1, "warmup_steps": WARMUP_STEPS}
    data = PretrainDataModule(options.data / "text" / "en", val_size=4, **DATA)
    hooks = {"on_train_batch_start": before, "on_train_batch_end": after, "on_validation_end": validated}
    every = {"val_check_interval": VALIDATE_EVERY * DATA["batches_per_step"]}
    trainer = new_trainer(options, folder, hooks, max_steps=STEPS, **every)
    trainer.fit(PretrainModule(model_config=MODEL, optimizer=chosen, **recipe), datamodule=data)
    return Result(spent["seconds"], spent["tokens"], curve)
