"""LightningCLI, set up for the tasks of this package."""

import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import LightningDataModule, LightningModule
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_llm.cli.mistakes import Mistake, task_classes
from lightning_llm.cli.parser import Parser
from lightning_llm.core.datamodule.planned import PlannedDataModule
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, import_extra
from lightning_llm.runtime.callbacks.run_folder import RunFolder

_USAGE = "%(prog)s --config FILE [--config FILE ...] [--SECTION.OPTION VALUE ...]"
_SECTIONS = {"model": "What is trained, and how", "data": "What it is trained on", "trainer": "Lightning's Trainer"}


def _check_sources(settings: Any) -> None:
    """jsonargparse drops a `Source`'s error among those of the other types that an input can have."""
    if isinstance(settings, Namespace):
        settings = settings.as_dict()
    if isinstance(settings, dict) and "path" in settings and settings.keys() <= Source.__dataclass_fields__.keys():
        Source(**settings)
    for part in settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else ():
        _check_sources(part)


class Config(LightningCLI):
    """Parses a command's arguments, and builds nothing until it is asked to."""

    def __init__(self, command: str, summary: str, arguments: Sequence[str]) -> None:
        # A class_path may name a file in the working folder. It comes last, so that it shadows no package.
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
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
            parser_class=Parser,
            parser_kwargs={"prog": f"lightning-llm {command}", "description": summary, "usage": _USAGE},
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
        for section, group in (parser.groups or {}).items():
            group.title = _SECTIONS.get(section, group.title)
        for action in (action for action in parser._actions if action.dest in ("model", "data")):
            action.help = (
                f"A class_path with its init_args: {', '.join(task_classes(action.dest))}, or your own. "
                f"--{action.dest}.help CLASS_PATH lists its options, and --{action.dest}.OPTION VALUE sets one."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for section in (section for section in ("model", "data") if args[-1:] == [f"--{section}.help"]):
            raise UserError(f"--{section}.help needs a class: {', '.join(task_classes(section))}, or your own.")
        warnings.filterwarnings("ignore", ".*args parameter is intended to run from within Python")
        try:
            super().parse_arguments(parser, args)
        except Mistake as mistake:
            raise mistake.plain from None

    def instantiate_classes(self) -> None:
        """LightningCLI calls this at once. Commands call `build` instead, for the parts that they need."""

    def build(self) -> Any:
        """The `model`, `data` and `trainer` sections, with their classes as objects."""
        strategy = self.config.get("trainer") and self.config.trainer.get("strategy")
        if "deepspeed" in str(getattr(strategy, "class_path", strategy)).lower() and find_spec("deepspeed") is None:
            # Lightning would name the package itself, at whichever version.
            import_extra("deepspeed", "deepspeed", "ZeRO")
        try:
            return self.parser.instantiate(self.config)
        except (ValueError, MisconfigurationException) as error:
            raise self._fault_behind(error) from None

    def _fault_behind(self, error: Exception) -> BaseException:
        """jsonargparse wraps whatever a constructor raises. A fault in a user's own class keeps its traceback."""
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UserError | MisconfigurationException | ImportError):
            cause = cause.__cause__
        if cause is None:
            _check_sources(self.config.get("data"))
            return error.__cause__ or error
        return cause.plain if isinstance(cause, Mistake) else UserError(str(cause))


class DataConfig(Config):
    """For the commands that need only the `data` section of a config, and the model's tokenizer if it has none."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--trainer", type=dict[str, Any] | None, help="Ignored, so that any config serves.")
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        self.add_command_arguments(parser)

    def add_command_arguments(self, parser: LightningArgumentParser) -> None:
        raise NotImplementedError

    def data(self) -> PlannedDataModule:
        self.config.trainer = None
        built = self.build()
        if not isinstance(built.data, PlannedDataModule):
            raise UserError(f"data is a {type(built.data).__name__}, which is no DataModule of lightning_llm.")
        built.data._meet(built.get("model"))
        return built.data
