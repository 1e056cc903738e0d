"""Pretraining steps against transformers' `Trainer`, on the same blocks from the same weights."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.harness import SMALL_LLAMA, TOKENIZER, Options, Result, StepClock, compare

LENGTH = 512
BLOCKS_A_STEP = 8
STEPS = 4
LEARNING_RATE = 1e-3
TIMED_TOKENS = (STEPS - 1) * BLOCKS_A_STEP * LENGTH
DATA: dict[str, Any] = {"tokenizer": TOKENIZER, "max_length": LENGTH, "shuffle": False, "isolate_documents": False}


def main(options: Options) -> None:
    sides = {"lightning_llm, 1,024 tokens a batch": partial(ours, options, 2)}
    sides |= {f"Trainer, batch size {size}": partial(peer, options, size) for size in (1, 2, 4, 8)}
    results = compare(f"Pretraining the small Llama, {BLOCKS_A_STEP} x {LENGTH} tokens a step", sides, options)
    losses = [turn.check for turns in results.values() for turn in turns]
    assert max(losses) - min(losses) < 1e-3, f"the losses of the last step differ: {losses}"


def new_model() -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL_LLAMA))


def ours(options: Options, blocks: int, folder: Path) -> Result:
    import lightning as L
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_llm import PretrainDataModule, PretrainModule

    clock = StepClock(options.device)
    budget = {"batch_tokens": blocks * LENGTH, "batches_per_step": BLOCKS_A_STEP // blocks}
    trainer = L.Trainer(
        default_root_dir=folder,
        accelerator=options.device,
        devices=1,
        max_steps=STEPS,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=LambdaCallback(on_before_optimizer_step=clock.tick),
    )
    data = PretrainDataModule(options.data / "text" / "en", **DATA, **budget)
    trainer.fit(PretrainModule(new_model(), learning_rate=LEARNING_RATE), datamodule=data)
    return Result(clock.seconds, TIMED_TOKENS, float(trainer.callback_metrics["train/loss"]))


def peer(options: Options, batch_size: int, folder: Path) -> Result:
    """Its blocks are ready in memory, with no attention mask, and it uses SDPA and fused AdamW."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from lightning_llm import PackedTextDataset

    rows = islice(PackedTextDataset(options.data / "text" / "en", **DATA, batch_tokens=LENGTH), STEPS * BLOCKS_A_STEP)
    blocks = [{"input_ids": row["input_ids"][0], "labels": row["input_ids"][0]} for row in rows]
    clock, callback = StepClock(options.device), TrainerCallback()
    callback.on_pre_optimizer_step = clock.tick
    arguments = TrainingArguments(
        str(folder),
        use_cpu=options.device == "cpu",
        max_steps=STEPS,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=BLOCKS_A_STEP // batch_size,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(new_model(), arguments, train_dataset=blocks, callbacks=[callback])
    trainer.train()
    return Result(clock.seconds, TIMED_TOKENS, trainer.state.log_history[STEPS - 1]["loss"])
