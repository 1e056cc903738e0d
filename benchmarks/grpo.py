"""GRPO steps on GSM8K prompts against TRL, rollouts included, from the same weights.

TRL samples for itself and then trains on the completions that we sampled, so that the gradients can be compared. The
loss of a step's own samples says nothing: it is their mean advantage. The reward leaves no group without a gradient.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._finetuning import LEARNING_RATE, Records
from benchmarks._harness import OURS, Options, Result, compare, in_new_process, require_same
from benchmarks._limit import TRAINING, Flops
from benchmarks._models import MODELS, new_model
from benchmarks._training import peer_arguments, time_peer_steps, time_steps

STEPS = 2
GENERATIONS = 8


class Size(NamedTuple):
    prompts_a_step: int
    completion_length: int

    @property
    def completions_a_step(self) -> int:
        return self.prompts_a_step * GENERATIONS

    @property
    def settings(self) -> dict[str, Any]:
        lengths = {"num_generations": GENERATIONS, "max_completion_length": self.completion_length}
        return lengths | {"learning_rate": LEARNING_RATE}


SIZES = {"small": Size(4, 64), "135M": Size(4, 32), "tiny": Size(1, 8), "1B": Size(16, 128)}


def mean_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / len(ids) / 49152 for ids in completion_ids]


def main(options: Options) -> None:
    size = SIZES[options.model]
    records = questions(options)
    sides = {OURS: partial(ours, options, records)}
    sides |= {f"TRL, batch size {count}": partial(with_trl, options, records, count) for count in (1, 2, 4)}
    in_new_process(sides[OURS], options)
    shape = f"{size.prompts_a_step} x {GENERATIONS} completions of {size.completion_length} tokens"
    title = f"GRPO of {MODELS[options.model]}, {shape} a step"
    results = compare(title, sides, options, "sampled tokens", flops_a_token(options, records))
    require_same("The last gradient's norm", results, 1e-3)


def questions(options: Options) -> Records:
    lines = (options.data / "math" / "gsm8k_train.jsonl").read_bytes().splitlines()
    asked = (json.loads(line)["question"] for line in lines[: STEPS * SIZES[options.model].prompts_a_step])
    return [{"prompt": [{"role": "user", "content": question}]} for question in asked]


def ours(options: Options, records: Records, folder: Path) -> Result:
    from lightning_llm import GRPODataModule, GRPOModule

    def noted(completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.append(completion_ids)
        return mean_id(completion_ids)

    size, lengths, sampled = SIZES[options.model], _prompt_lengths(records, options), []
    (path := folder / "prompts.json").write_text(json.dumps(records))
    # Room for the prompts of one step with their completions, and no more.
    count = size.prompts_a_step
    budget = max(sum(lengths[start : start + count]) for start in range(0, len(lengths), count))
    budget += size.completions_a_step * size.completion_length
    data = GRPODataModule(
        path, tokenizer=options.tokenizer, max_length=max(lengths), batch_tokens=budget, shuffle=False
    )
    module = GRPOModule(new_model(options.model, options.device), reward_funcs=noted, **size.settings)
    seconds, metrics = time_steps(module, data, STEPS, options, folder)
    (options.scratch / "sampled.json").write_text(json.dumps(sampled))
    return Result(seconds, _timed_tokens(sampled), metrics["grad_norm"])


def with_trl(options: Options, records: Records, batch_size: int, folder: Path, **others: Any) -> Result:
    """It samples for the whole step at once, whatever its batch size in training."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    size, sampled = SIZES[options.model], _sampled(options)
    settings = peer_arguments(options, folder, batch_size, size.completions_a_step) | size.settings
    arguments = GRPOConfig(**settings, shuffle_dataset=False, max_steps=STEPS, pad_to_multiple_of=None, **others)
    rows, tokenizer = Dataset.from_list(records), AutoTokenizer.from_pretrained(options.tokenizer)
    trainer = GRPOTrainer(
        new_model(options.model, options.device), mean_id, arguments, rows, processing_class=tokenizer
    )
    sample, ours_in_turn = trainer._generate_single_turn, iter(sampled)
    trainer._generate_single_turn = lambda *arguments: (next(ours_in_turn), *sample(*arguments)[1:])
    seconds, metrics = time_peer_steps(trainer, options)
    return Result(seconds, _timed_tokens(sampled), metrics["grad_norm"])


def _sampled(options: Options) -> list[list[list[int]]]:
    """Our completions, step by step."""
    return json.loads((options.scratch / "sampled.json").read_bytes())


def _timed_tokens(sampled: list[list[list[int]]]) -> int:
    return sum(len(ids) for step in sampled[1:] for ids in step)


def _prompt_lengths(records: Records, options: Options) -> list[int]:
    from transformers import AutoTokenizer

    render = AutoTokenizer.from_pretrained(options.tokenizer).apply_chat_template
    return [len(render(record["prompt"], add_generation_prompt=True)["input_ids"]) for record in records]


def flops_a_token(options: Options, records: Records) -> float:
    """One forward pass to sample, and one pass to train. A group's prompt counts once."""
    flops, sampled, forward = Flops(new_model(options.model, "meta")), _sampled(options), 0
    prompts = _prompt_lengths(records, options)[SIZES[options.model].prompts_a_step :]
    for number, ids in enumerate(ids for step in sampled[1:] for ids in step):
        prompt = prompts[number // GENERATIONS]
        forward += flops.causal(prompt + len(ids) - 1, len(ids), prompt if number % GENERATIONS else 0)
    return (1 + TRAINING) * forward / _timed_tokens(sampled)
