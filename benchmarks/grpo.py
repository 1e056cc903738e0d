"""GRPO steps on GSM8K prompts against TRL, rollouts included, from the same weights.

The two sides sample different completions, so there is no loss to compare here; the tests do that on equal ones. An
untrained model hardly ever stops, so both do the same work, and the reward leaves no group without an advantage.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import _finetuning as shared
from benchmarks._training import fit
from benchmarks.harness import Options, Result, StepClock, compare
from benchmarks.pretraining import new_model

STEPS = 2
PROMPTS_A_STEP = 4
SIZE = {"num_generations": 8, "max_completion_length": 64}
COMPLETIONS_A_STEP = PROMPTS_A_STEP * SIZE["num_generations"]


class Reward:
    """The mean id of a completion, as a share of the vocabulary. It counts the tokens of all steps but the first."""

    __name__ = "mean_id"

    def __init__(self) -> None:
        self.tokens = 0

    def __call__(self, completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[float]:
        self.tokens += sum(map(len, completion_ids)) if trainer_state.global_step else 0
        return [sum(ids) / len(ids) / 49152 for ids in completion_ids]


def main(options: Options) -> None:
    lines = (options.data / "math" / "gsm8k_train.jsonl").read_bytes().splitlines()[: STEPS * PROMPTS_A_STEP]
    records = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    sides = {"lightning_llm": partial(ours, options, records)}
    sides |= {f"TRL, batch size {size}": partial(with_trl, options, records, size) for size in (2, 8)}
    shape = f"{PROMPTS_A_STEP} prompts x {SIZE['num_generations']} completions x {SIZE['max_completion_length']} tokens"
    results = compare(f"GRPO of the small Llama, {shape} a step", sides, options, "sampled tokens")
    work = [turn.work for turns in results.values() for turn in turns]
    assert min(work) > 0.95 * max(work), f"the sides sampled different numbers of tokens: {work}"


def ours(options: Options, records: shared.Records, folder: Path) -> Result:
    from transformers import AutoTokenizer

    from lightning_llm import GRPODataModule, GRPOModule

    (path := folder / "prompts.json").write_text(json.dumps(records))
    tokenizer = AutoTokenizer.from_pretrained(shared.TOKENIZER)
    prompts = tokenizer.apply_chat_template([record["prompt"] for record in records], add_generation_prompt=True)
    lengths = list(map(len, prompts["input_ids"]))
    # Room for the prompts of one step with their completions, and no more.
    budget = max(sum(lengths[start : start + PROMPTS_A_STEP]) for start in range(0, len(lengths), PROMPTS_A_STEP))
    budget += COMPLETIONS_A_STEP * SIZE["max_completion_length"]
    data = GRPODataModule(path, tokenizer=tokenizer, max_length=max(lengths), batch_tokens=budget, shuffle=False)
    clock, reward = StepClock(options.device), Reward()
    module = GRPOModule(new_model(), reward_funcs=reward, learning_rate=shared.LEARNING_RATE, **SIZE)
    fit(module, data, options, folder, {"on_before_optimizer_step": clock.tick}, max_steps=STEPS)
    return Result(clock.seconds, reward.tokens)


def with_trl(options: Options, records: shared.Records, size: int, folder: Path) -> Result:
    """It samples for the whole step at once, whatever its batch size in training."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    settings = shared.peer_arguments(options, 1, folder, size) | SIZE | {"shuffle_dataset": False}
    arguments = GRPOConfig(**settings | {"gradient_accumulation_steps": COMPLETIONS_A_STEP // size})
    clock, reward, callback = StepClock(options.device), Reward(), TrainerCallback()
    callback.on_pre_optimizer_step = clock.tick
    rows, tokenizer = Dataset.from_list(records), AutoTokenizer.from_pretrained(shared.TOKENIZER)
    GRPOTrainer(new_model(), reward, arguments, rows, processing_class=tokenizer, callbacks=[callback]).train()
    return Result(clock.seconds, reward.tokens)
