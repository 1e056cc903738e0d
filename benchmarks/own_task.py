"""SFT with a weight for each record, as `examples/weighted_sft.py` writes it, against `SFTModule` itself."""

from functools import partial

from benchmarks import _finetuning as shared
from benchmarks._harness import OURS, Options
from benchmarks._models import MODELS
from benchmarks.sft import SIZES, chosen_records, work

__all__ = ["SIZES", "main"]


def main(options: Options) -> None:
    trains = {
        f"{OURS}, with weights": partial(shared.train_ours, "Weighted", options),
        "SFTModule": partial(shared.train_ours, "SFT", options),
    }
    records = [record | {"weight": 1} for record in chosen_records(options)]
    title = f"A task of one's own on {MODELS[options.model]} and {len(records)} Alpaca records"
    shared.run(title, trains, records, *work(records, options), options)
