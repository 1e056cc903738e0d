"""The peak memory of SFT and DPO, with every side at its leanest: one record at a time, and gradient checkpointing.

Each takes two steps on the shortest and the longest record of the benchmark of its speed. So the longest meets both a
gradient and the optimiser's state.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import _finetuning as shared
from benchmarks import dpo, sft
from benchmarks._finetuning import Records
from benchmarks._harness import OURS, Options, Result, compare, require_same
from benchmarks._models import MODELS
from benchmarks.sft import SIZES

__all__ = ["SIZES", "main"]


def main(options: Options) -> None:
    options = replace(options, checkpointing=True, repeats=1)
    records = sft.chosen_records(options)
    lengths = [len(row["input_ids"]) for row in sft.tokenised(records, options)]
    _compare("SFT", sft.sides(replace(options, batch_tokens=max(lengths))), records, lengths, options)

    records = dpo.chosen_records(options)
    lengths = [max(sizes) + 1 for sizes in dpo.lengths(records, options)]
    trains = {
        OURS: partial(shared.train_ours, "DPO", replace(options, batch_tokens=max(lengths))),
        "TRL, precompute_ref_log_probs": partial(dpo.with_trl, options, 1, precompute=True),
    }
    _compare("DPO", trains, records, lengths, options)


def _compare(
    task: str, trains: dict[str, shared.Train], records: Records, lengths: list[int], options: Options
) -> None:
    extremes = [records[lengths.index(extreme(lengths))] for extreme in (min, max)]
    sides = {name: partial(_two_steps, train, extremes) for name, train in trains.items()}
    title = f"The leanest {task} of {MODELS[options.model]}, with a record of {max(lengths)} tokens"
    results = compare(title, sides, options, "records")
    require_same("The loss after one step", results, 1e-3)
    ours, *theirs = (turns[0].peak_memory for turns in results.values())
    print(f"Our peak memory is {ours / min(theirs):.2f}x the leanest peer's")


def _two_steps(train: shared.Train, records: Records, folder: Path) -> Result:
    seconds, loss = train(records, 2, folder / "run")
    return Result(seconds, 2 * len(records), loss)
