"""`lightning-llm fit`, `validate` and `test`."""

import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from torch.multiprocessing.spawn import ProcessRaisedException

from lightning_llm.cli.config import Config
from lightning_llm.cli.precision import choose_precision
from lightning_llm.console import say
from lightning_llm.data.secrets import without_secrets
from lightning_llm.errors import UserError
from lightning_llm.runtime.callbacks.journal import write_text
from lightning_llm.runtime.callbacks.progress import StepProgressBar
from lightning_llm.runtime.callbacks.run_folder import RunFolder
from lightning_llm.runtime.checkpoints import Checkpoints, require_checkpoint
from lightning_llm.runtime.launch import require_matching_processes


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    config = Config(command, summary, arguments)
    built = config.build()
    checkpoint = _checkpoint(built.ckpt_path, Path(built.trainer.default_root_dir or "."))
    trainer = _trainer(config, built, checkpoint)
    require_matching_processes(trainer)
    if command != "fit" and checkpoint is None and not Checkpoints(Path(trainer.default_root_dir)).by_step():
        say(f"{trainer.default_root_dir} holds no checkpoint, so this is the model before training.")
    try:
        getattr(trainer, command)(built.model, datamodule=built.data, ckpt_path=checkpoint)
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


class _SaveConfig(Callback):
    """Writes `config.yaml` once training starts, so that a refused command leaves the run's own in place."""

    def __init__(self, text: str) -> None:
        self._text = text

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            write_text(Path(trainer.default_root_dir) / "config.yaml", self._text)


def _trainer(config: Config, built: Any, checkpoint: Path | None) -> Trainer:
    settings = dict(vars(built.trainer))
    given = settings.pop("callbacks") or []
    callbacks = given if isinstance(given, list) else [given]
    # Saved without ckpt_path, or the saved config would go back to that checkpoint at every start.
    saved = yaml.safe_load(config.parser.dump(config.config, skip_unset=False)) | {"ckpt_path": None}
    settings["precision"] = saved["trainer"]["precision"] = choose_precision(settings, checkpoint)
    callbacks.append(_SaveConfig(yaml.safe_dump(without_secrets(saved), sort_keys=False, allow_unicode=True)))
    if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(StepProgressBar())
    if settings["enable_checkpointing"] is not False and not any(isinstance(c, RunFolder) for c in callbacks):
        callbacks.append(
            RunFolder(**{name: built[name] for name in ("save_every", "validate_every", "keep_checkpoints")})
        )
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
