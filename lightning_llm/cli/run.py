"""`lightning-llm fit`, `validate` and `test`."""

import inspect
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.plugins import Precision
from torch.multiprocessing.spawn import ProcessRaisedException

from lightning_llm.cli.config import Config
from lightning_llm.cli.tables import show
from lightning_llm.console import is_first_rank, say
from lightning_llm.core.datamodule.tables import Table
from lightning_llm.data.secrets import without_secrets
from lightning_llm.errors import UserError
from lightning_llm.runtime.callbacks.journal import write_text
from lightning_llm.runtime.callbacks.progress import StepProgressBar
from lightning_llm.runtime.callbacks.run_folder import RunFolder
from lightning_llm.runtime.checkpoint_state import STATE_KEY
from lightning_llm.runtime.checkpoints import Checkpoints, require_checkpoint
from lightning_llm.runtime.hardware import first_device, has_bfloat16
from lightning_llm.runtime.launch import require_matching_processes
from lightning_llm.runtime.strategies.folder import is_whole, read_meta


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    results = execute(command, summary, arguments)
    if results and is_first_rank():
        show(Table(["metric", ""], "lr", [[name, f"{value:.6g}"] for each in results for name, value in each.items()]))


def execute(command: str, summary: str, arguments: Sequence[str]) -> Any:
    """Build what a config describes, and give the result of the Trainer's method `command`."""
    config = Config(command, summary, arguments)
    built = config.build()
    checkpoint = _checkpoint(built.ckpt_path, Path(built.trainer.default_root_dir or "."))
    trainer = _trainer(config, built, checkpoint)
    require_matching_processes(trainer)
    if command != "fit" and checkpoint is None and not Checkpoints(Path(trainer.default_root_dir)).by_step():
        say(f"{trainer.default_root_dir} holds no checkpoint, so this is the model before training.")
    try:
        quiet = {"verbose": False} if command in ("validate", "test") else {}
        return getattr(trainer, command)(built.model, datamodule=built.data, ckpt_path=checkpoint, **quiet)
    except MisconfigurationException as error:
        raise UserError(str(error)) from error
    except ProcessRaisedException as error:
        # A spawned rank's error arrives only as the text of its traceback.
        if found := re.search(r"^lightning_llm\.[\w.]+: (.*)\s*\Z", str(error), re.MULTILINE):
            raise UserError(found[1]) from None
        raise
    except (UserError, OSError):
        if trainer.strategy.launcher is not None and trainer.is_global_zero:
            trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        raise


def _save_config(text: str, trainer: Trainer, _: LightningModule) -> None:
    """Writes `config.yaml` once training starts, so that a refused command leaves the run's own in place."""
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        write_text(Path(trainer.default_root_dir) / "config.yaml", text)


def _trainer(config: Config, built: Any, checkpoint: Path | None) -> Trainer:
    settings = dict(vars(built.trainer))
    given = settings.pop("callbacks") or []
    callbacks = given if isinstance(given, list) else [given]
    # Saved without ckpt_path, or the saved config would go back to that checkpoint at every start.
    saved = yaml.safe_load(config.parser.dump(config.config, skip_unset=False)) | {"ckpt_path": None}
    settings["precision"] = saved["trainer"]["precision"] = choose_precision(settings, checkpoint)
    text = yaml.safe_dump(without_secrets(saved), sort_keys=False, allow_unicode=True)
    callbacks.append(LambdaCallback(on_train_start=partial(_save_config, text)))
    if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(StepProgressBar())
    if settings["enable_checkpointing"] is not False and not any(isinstance(c, RunFolder) for c in callbacks):
        callbacks.append(RunFolder(**{name: built[name] for name in inspect.signature(RunFolder).parameters}))
    if settings["max_epochs"] is None and getattr(built.model, "max_tokens", None):
        # Lightning would end a run that has no end of its own after 1,000 epochs.
        settings["max_epochs"] = -1
    try:
        return Trainer(**settings, callbacks=callbacks)
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"trainer: {error}") from error


def _checkpoint(given: str | None, run: Path) -> Path | None:
    if given is None or given == "last":
        return None
    if given == "best":
        raise UserError(f"ckpt_path cannot be best. The best weights are an export: give {run / 'best'} as model.")
    path = Path(given).expanduser()
    require_checkpoint(path)
    return path


def choose_precision(trainer: Mapping[str, Any], checkpoint: Path | None) -> Any:
    """The precision in a Trainer's settings, else that of the run it resumes, else the device's best.

    None stands for Lightning's float32. Mixed precision on a GPU turns TF32 on, for the products that stay float32.
    """
    plugins = trainer["plugins"] if isinstance(trainer["plugins"], list) else [trainer["plugins"]]
    if any(isinstance(plugin, Precision) for plugin in plugins):
        return trainer["precision"]
    # Asking the GPU starts CUDA, which the ranks of a forking strategy could not start again.
    forks = any(word in str(trainer["strategy"]) for word in ("fork", "notebook"))
    is_capable, precision = not forks and has_bfloat16(first_device(trainer["accelerator"])), trainer["precision"]
    if precision is None:
        earlier = reversed(Checkpoints(Path(trainer["default_root_dir"] or ".").expanduser()).by_step().values())
        checkpoint = checkpoint or next(filter(is_whole, earlier), None)
        precision = _precision_of(checkpoint) if checkpoint else "bf16-mixed" if is_capable else None
    if is_capable and "mixed" in str(precision):
        torch.set_float32_matmul_precision("high")
    return precision


def _precision_of(checkpoint: Path) -> Any:
    """The precision that a checkpoint records. If it records none, that of its run's `config.yaml`."""
    precision = None
    # Another's module may write a checkpoint that only its own strategy reads.
    with suppress(UserError):
        precision = read_meta(checkpoint).get(STATE_KEY, {}).get("precision")
    if precision is None and (config := checkpoint.parent.parent / "config.yaml").is_file():
        precision = yaml.safe_load(config.read_bytes()).get("trainer", {}).get("precision")
    return None if precision == "32-true" else precision
