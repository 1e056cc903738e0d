"""`python -m benchmarks [NAME ...]` runs the `main(options)` of each named module here."""

import argparse
import os
import pkgutil
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Options


def main() -> None:
    known = [
        m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.name[0] != "_" and m.name != "harness"
    ]
    parser = argparse.ArgumentParser("python -m benchmarks", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of: {', '.join(known)}. Default: all.")
    parser.add_argument("--data", default=os.environ.get("LIGHTNING_LLM_TEST_DATA"), help="The folder of real data.")
    parser.add_argument("--repeats", type=int, default=3, help="Turns that each side takes.")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="Where models train.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    if arguments.data is None:
        parser.error("set LIGHTNING_LLM_TEST_DATA or --data to the folder of real data")
    print(f"{platform.machine()}, {os.cpu_count()} cores, OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', 'unset')}")
    for name in arguments.names or known:
        with tempfile.TemporaryDirectory() as scratch:
            options = Options(Path(arguments.data).resolve(), Path(scratch), arguments.repeats, arguments.device)
            import_module(f"benchmarks.{name}").main(options)


if __name__ == "__main__":
    main()
