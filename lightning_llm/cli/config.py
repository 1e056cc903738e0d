"""LightningCLI, set up for the tasks of this package."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_llm.errors import UserError
from lightning_llm.runtime.run_folder import RunFolder


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse would print the whole usage first, which is longer than a screen."""
        raise UserError(re.sub(r"\n\s*\n", "\n", message.strip()))


class Config(LightningCLI):
    """Parses a command's arguments, and builds nothing until it is asked to."""

    def __init__(self, command: str, summary: str, arguments: Sequence[str]) -> None:
        self._command = command
        super().__init__(
            LightningModule,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={
                "default_root_dir": "runs/default",
                "logger": False,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
            parser_class=_Parser,
            parser_kwargs={"prog": f"lightning-llm {command}", "description": summary},
            args=list(arguments),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunFolder, instantiate=False, as_group=False)
        parser.add_argument(
            "--ckpt_path", type=str | None, help="A checkpoint to start from. Default: the run folder's latest."
        )

    def instantiate_classes(self) -> None:
        """LightningCLI calls this at once. Commands call `build` instead, for the parts that they need."""

    def build(self) -> Any:
        """The `model`, `data` and `trainer` sections, with their classes as objects."""
        try:
            return self.parser.instantiate(self.config)
        except ValueError as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__
            raise cause or error from None
