"""`lightning-llm init`."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_llm.cli.terminal import loading_libraries
from lightning_llm.console import printable
from lightning_llm.errors import UserError


class Task(NamedTuple):
    module: str
    data: str
    epochs: int = 1


TASKS = {
    "pretrain": Task("PretrainModule", "PretrainDataModule"),
    "sft": Task("SFTModule", "SFTDataModule"),
    "dpo": Task("DPOModule", "DPODataModule"),
    "kto": Task("KTOModule", "KTODataModule"),
    "reward": Task("RewardModule", "DPODataModule"),
    "grpo": Task("GRPOModule", "GRPODataModule"),
    "mlm": Task("MLMModule", "MLMDataModule"),
    "classification": Task("ClassificationModule", "ClassificationDataModule", epochs=3),
    "asr": Task("ASRModule", "ASRDataModule", epochs=3),
}
_FEW_HELD_OUT = 10


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary, allow_abbrev=False)
    parser.add_argument("folder", metavar="DIR", type=Path, help="Gets a configs/ folder. No file is overwritten.")
    parser.add_argument("--data", help="Your own file, folder, glob or URL. A config for it is written too.")
    parser.add_argument("--model", help="The Hub name or the folder of the model to train on --data.")
    parser.add_argument("--task", choices=TASKS, help="Default: the one that the records and the model suit.")
    parser.add_argument("--columns", type=_mapping, help="From your fields to ours, such as '{body: text}'.")
    parser.add_argument("--encoding", help="Of text that is not in UTF-8, such as gb18030.")
    parser.add_argument("--language", help="For Whisper: the language of the clips, unless each record has its own.")
    options = parser.parse_args(arguments)
    if any(value for name, value in vars(options).items() if name != "folder") and not (options.data and options.model):
        raise UserError("A config of your own needs both --data and --model.")
    folder = options.folder.expanduser()
    own = _write_own(options, folder) if options.data else None
    _copy_shipped(folder / "configs")
    print("Next:\n")
    if folder.resolve() != Path.cwd():
        print(printable(f"    cd {shlex.quote(str(folder))}"))
    for step in ("inspect", "estimate", "fit") if own else ("fit",):
        print(f"    lightning-llm {step} --config {own or 'configs/pretrain.yaml'}")


def shipped_configs() -> Path:
    """The folder of the shipped configs, which a wheel holds inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _copy_shipped(folder: Path) -> None:
    shipped, written = shipped_configs(), 0
    for source in sorted(path for path in shipped.rglob("*") if path.is_file()):
        target = folder / source.relative_to(shipped)
        if not target.exists():
            with _writing(target):
                written += bool(target.write_bytes(source.read_bytes()))
        elif not target.is_file() or target.read_bytes() != source.read_bytes():
            print(printable(f"Kept your {target}"))
    if written:
        print(printable(f"Copied {written} example configs and scripts into {folder}."))


def _write_own(options: argparse.Namespace, folder: Path) -> str:
    """Gives the new config's path from `folder`. Its name is one that no config and no run has there."""
    with loading_libraries():
        from lightning_llm.cli.own_config import OwnConfig

    config = OwnConfig(options, folder)
    names = (f"my_{config.task}{f'_{number}' if number > 1 else ''}" for number in count(1))
    name = next(n for n in names if not (folder / f"configs/{n}.yaml").exists() and not (folder / "runs" / n).exists())
    with _writing(target := folder / "configs" / f"{name}.yaml"):
        target.write_text(config.text(name), encoding="utf-8")
    print(printable(f"Wrote {target}, which trains {TASKS[config.task].module}."))
    if config.held_out < _FEW_HELD_OUT:
        print(f"It validates on only {config.held_out} record(s), so the validation metrics will say little.")
    if config.others:
        print(f"The records would also suit --task {' or '.join(config.others)}.")
    return f"configs/{name}.yaml"


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"{target} cannot be written: {error.strerror}.") from error


def _mapping(text: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(text))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError("it takes a mapping, such as '{body: text}'") from error
