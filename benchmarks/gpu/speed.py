"""Our speed, MFU and peak memory beside the peers': the benchmarks' own sides, at the sizes of a GPU."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks import _finetuning, dpo, grpo, pretraining, sft
from benchmarks._harness import OURS, Options, Side, in_new_process
from benchmarks.gpu.report import Entry


class Sizes(NamedTuple):
    blocks: pretraining.Size
    batch_tokens: int
    records: int
    records_a_step: int
    peer_batches: tuple[int, int]
    """Records in a batch of the peer's: about the most that 80 GB hold at their longest, and half of that."""


SIZES = {
    "1B": Sizes(pretraining.Size(2048, 32, 7), 16384, 1536, 128, (16, 8)),
    "tiny": Sizes(pretraining.Size(64, 4, 3), 1024, 16, 8, (4, 2)),
}
# How far the sides may differ in their last loss, or for GRPO in the gradient's norm, with bfloat16's rounding.
_TOLERANCES = {"pretraining": 0.02, "sft": 0.02, "dpo": 0.05, "grpo": 0.1}


class Turn(NamedTuple):
    task: str
    name: str
    side: Side
    flops_a_token: Callable[[], float]


def turns(options: Options) -> Iterator[Turn]:
    """The most telling come first, in case the time runs out."""
    sizes, size = SIZES[options.model], SIZES[options.model].blocks
    large, small = sizes.peer_batches
    blocks = min(options.batch_tokens // size.length, size.blocks_a_step)
    chats = json.loads((options.data / "chat" / "alpaca_en.json").read_bytes())
    pairs = json.loads((options.data / "preference" / "dpo_sharegpt_en.json").read_bytes())[: sizes.records // 3]
    work = {"sft": (chats, *sft.work(chats, options)), "dpo": (pairs, *dpo.work(pairs, options))}
    # Liger's kernels do what our fused head does, and more.
    best: dict[str, Any] = {"use_liger_kernel": True} if options.device == "cuda" and find_spec("liger_kernel") else {}
    compiled = {"torch_compile": True}

    def pretrain(name: str, side: Callable[..., Any], count: int, **settings: Any) -> Turn:
        flops = partial(pretraining.flops_a_token, options, size)
        return Turn("pretraining", name, partial(side, options, size, count, **settings), flops)

    def tune(task: str, name: str, train: Callable[..., Any], *arguments: Any, **settings: Any) -> Turn:
        records, tokens, flops = work[task]
        side = partial(_finetuning.measure, partial(train, *arguments, **settings), records, tokens)
        return Turn(task, name, side, lambda: flops / tokens)

    def trainer(count: int) -> Turn:
        settings = best | {"train_sampling_strategy": "group_by_length"}
        return tune("sft", f"Trainer, batch size {count}", sft.with_trainer, options, count, **settings)

    yield pretrain(OURS, pretraining.ours, blocks)
    yield pretrain(f"Trainer, batch size {blocks // 2}", pretraining.peer, blocks // 2, **best)
    yield tune("sft", OURS, _finetuning.train_ours, "SFT", options)
    yield from map(trainer, sizes.peer_batches)
    yield pretrain(f"{OURS}, torch_compile", pretraining.ours, blocks, **compiled)
    yield pretrain(f"Trainer, batch size {blocks}, torch_compile", pretraining.peer, blocks, **best, **compiled)
    yield tune("sft", f"{OURS}, torch_compile", _finetuning.train_ours, "SFT", options, **compiled)
    prompts = grpo.questions(options)
    sampling = partial(Turn, "grpo", flops_a_token=partial(grpo.flops_a_token, options, prompts))
    yield tune("dpo", OURS, _finetuning.train_ours, "DPO", options)
    yield sampling(OURS, partial(grpo.ours, options, prompts))
    if find_spec("trl"):
        yield tune("dpo", f"TRL, batch size {small // 2}", dpo.with_trl, options, small // 2)
        yield sampling(f"TRL, batch size {2 * large}", partial(grpo.with_trl, options, prompts, 2 * large))


def take(turn: Turn, options: Options, peak_flops: float | None, seconds: float) -> Entry:
    try:
        result = in_new_process(turn.side, options, seconds, "forkserver")
    except RuntimeError as error:
        # Some package may start CUDA when it is imported, and then only a new interpreter can use the GPU.
        if "forked subprocess" not in str(error):
            raise
        result = in_new_process(turn.side, options, seconds - 5)
    entry = {"task": turn.task, "side": turn.name, "tokens_per_second": round(result.rate), "check": result.check}
    mfu = peak_flops and round(result.rate * turn.flops_a_token() / peak_flops, 3)
    return entry | {"mfu": mfu, "peak_memory_gb": round(result.peak_memory / 1e9, 2)}


def summary(checks: Mapping[str, Entry]) -> dict[str, Entry]:
    """For each task, our fastest side against the peer's fastest, and whether all sides reached the same result."""
    tasks = {}
    for task, tolerance in _TOLERANCES.items():
        done = [entry for entry in checks.values() if entry.get("task") == task]
        done.sort(key=lambda entry: -entry["tokens_per_second"])
        ours, peer = (next((e for e in done if e["side"].startswith(OURS) == own), None) for own in (True, False))
        if ours is not None:
            agree = all(abs(entry["check"] - ours["check"]) <= tolerance * abs(ours["check"]) for entry in done)
            ratio = peer and round(ours["tokens_per_second"] / peer["tokens_per_second"], 2)
            tasks[task] = {"ours": ours["side"], "mfu": ours["mfu"], "fastest_peer": peer and peer["side"]}
            missing = [name for name in checks if name.startswith(f"{task}: ") and "task" not in checks[name]]
            tasks[task] |= {"times_the_peer": ratio, "sides_agree": agree, "sides_without_a_result": missing}
    return tasks
