"""`python -m benchmarks [NAME ...]` runs the `main(options)` of each named module here."""

import argparse
import os
import pkgutil
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks._harness import Options
from benchmarks._models import MODELS

# The table of docs/performance.md. The last two use both cores.
TABLE = ("sft", "dpo", "lora", "pretraining", "masked", "reward", "grpo", "startup", "memory", "packing", "speech")


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    known = [module.name for module in modules if module.name[0] != "_" and not module.ispkg]
    parser = argparse.ArgumentParser("python -m benchmarks", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=TABLE, help=f"Of: {', '.join(known)}.")
    parser.add_argument("--data", default=os.environ.get("LIGHTNING_LLM_TEST_DATA"), help="The folder of real data.")
    parser.add_argument("--repeats", type=int, default=2, help="Turns that we and the fastest peer take.")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="Where models train.")
    parser.add_argument("--models", nargs="+", default=["135M"], choices=MODELS, help="The causal models.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    if arguments.data is None:
        parser.error("set LIGHTNING_LLM_TEST_DATA or --data to the folder of real data")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(f"{platform.machine()}, {os.cpu_count()} cores, OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', 'unset')}")
    for name in arguments.names:
        benchmark = import_module(f"benchmarks.{name}")
        # A benchmark of a causal model has `SIZES`: how much it does with each.
        for model in arguments.models if hasattr(benchmark, "SIZES") else ["small"]:
            with tempfile.TemporaryDirectory() as scratch:
                data = Path(arguments.data).resolve()
                benchmark.main(Options(data, Path(scratch), arguments.repeats, arguments.device, model))


if __name__ == "__main__":
    main()
