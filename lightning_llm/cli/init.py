"""`lightning-llm init`."""

import argparse
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from lightning_llm.errors import UserError


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("folder", metavar="DIR", type=Path, help="Gets a configs/ folder. No file is overwritten.")
    folder = parser.parse_args(arguments).folder.expanduser()
    shipped = shipped_configs()
    written = 0
    for source in sorted(path for path in shipped.rglob("*") if path.is_file()):
        target = folder / "configs" / source.relative_to(shipped)
        if target.exists():
            print(f"Kept your {target}")
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        except OSError as error:
            raise UserError(f"{target} cannot be written: {error.strerror}.") from error
        written += 1
    print(f"Wrote {written} files into {folder / 'configs'}. Next:\n")
    if folder.resolve() != Path.cwd():
        print(f"    cd {shlex.quote(str(folder))}")
    print("    lightning-llm fit --config configs/pretrain.yaml")


def shipped_configs() -> Path:
    """The folder of the shipped configs, which a wheel holds inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
