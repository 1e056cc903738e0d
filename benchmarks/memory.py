"""The peak memory of pretraining on micro-batches of 4,096 tokens, against `Trainer` with the same batch."""

from functools import partial

from benchmarks._harness import OURS, Options, compare, require_same, spread
from benchmarks.pretraining import Size, ours, peer

SIZE = Size(length=512, blocks_a_step=8, steps=2)


def main(options: Options) -> None:
    sides = {name: partial(side, options, SIZE, SIZE.blocks_a_step) for name, side in ((OURS, ours), ("Trainer", peer))}
    results = compare("Pretraining the small Llama on 4,096 tokens a micro-batch", sides, options)
    ratios = [own.peak_memory / theirs.peak_memory for own, theirs in zip(*results.values(), strict=True)]
    print(f"Our peak memory is {spread(ratios)} Trainer's")
    require_same("The last loss", results)
