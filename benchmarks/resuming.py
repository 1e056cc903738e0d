"""The time from a checkpoint to the first trained batch, late in an epoch against early in it."""

import os
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks._harness import Options, Result, in_new_process, spread
from benchmarks._models import TINY_LLAMA, TOKENIZER
from benchmarks._training import new_trainer
from benchmarks.packing import COPIES, write_corpus

SHARES = (0.1, 0.9)
FILES = 20


def main(options: Options) -> None:
    lines = write_corpus(options.data, options.scratch / "corpus.jsonl", COPIES).read_bytes().splitlines(keepends=True)
    (options.scratch / "corpus").mkdir()
    for number in range(FILES):
        (options.scratch / "corpus" / f"{number}.jsonl").write_bytes(b"".join(lines[number::FILES]))
    steps = in_new_process(partial(save_checkpoints, options), options).work
    print(f"\nResuming an epoch of {steps:,.0f} steps over {sum(map(len, lines)) / 1e6:.0f} MB, in windows of 10 MB")
    for cached, name in ((True, "with the run's cache"), (False, "with an empty cache")):
        sides = [partial(resume, options, share, cached) for share in SHARES]
        turns = [[in_new_process(side, options).seconds for side in sides] for _ in range(options.repeats)]
        early, late = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}: {early:.2f} s at 10%, {late:.2f} s at 90%, {spread([b / a for a, b in turns])}", flush=True)


def save_checkpoints(options: Options, folder: Path) -> Result:
    """Goes through the epoch with a loss that takes no time, since only the place in the data matters."""

    def save(trainer: Any, module: Any, _: Any, batch: Any, index: int) -> None:
        if trainer.global_step in wanted:
            trainer.save_checkpoint(options.scratch / "run" / f"{wanted[trainer.global_step]}.ckpt")

    os.environ["LIGHTNING_LLM_CACHE"] = str(options.scratch / "cache")
    steps = sum(1 for _ in _data(options).train_dataloader())
    wanted = {round(share * steps): share for share in SHARES}
    trainer = new_trainer(options, options.scratch / "run", {"on_train_batch_end": save}, max_epochs=1)
    trainer.fit(_module(), datamodule=_data(options))
    return Result(1, steps)


def resume(options: Options, share: float, cached: bool, folder: Path) -> Result:
    from transformers import AutoTokenizer

    def stop(trainer: Any, *_: Any) -> None:
        ends.append(time.perf_counter())
        trainer.should_stop = True

    if cached:
        os.environ["LIGHTNING_LLM_CACHE"] = str(options.scratch / "cache")
    module, tokenizer, ends = _module(), AutoTokenizer.from_pretrained(TOKENIZER), []
    trainer = new_trainer(options, options.scratch / "run", {"on_train_batch_end": stop}, max_epochs=1)
    began = time.perf_counter()
    trainer.fit(module, datamodule=_data(options, tokenizer), ckpt_path=options.scratch / "run" / f"{share}.ckpt")
    return Result(ends[0] - began, 1)


def _data(options: Options, tokenizer: Any = TOKENIZER) -> Any:
    from lightning_llm import PretrainDataModule

    return PretrainDataModule(options.scratch / "corpus", tokenizer=tokenizer, batch_tokens=32768, window_size="10MB")


def _module() -> Any:
    from lightning_llm import TaskModule

    class Idle(TaskModule):
        def compute_loss(self, batch: Any) -> Any:
            return {"loss": self.model.model.norm.weight.sum()}

    return Idle(model_config=TINY_LLAMA)
