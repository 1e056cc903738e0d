"""LightningCLI, set up for the tasks of this package."""

import argparse
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import LightningDataModule, LightningModule
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_llm.cli.mistakes import explain
from lightning_llm.cli.signatures import task_classes
from lightning_llm.compat.jsonargparse import actions_of, keep_whole_numbers
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.descriptions import ModelInfo
from lightning_llm.data.formats import read_text
from lightning_llm.data.secrets import redact
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError, import_extra
from lightning_llm.runtime.callbacks.run_folder import RunFolder

_USAGE = "%(prog)s --config FILE [--config FILE ...] [--SECTION.OPTION VALUE ...]"
_USERS_FAULTS = (UserError, MisconfigurationException, ImportError, argparse.ArgumentError)
_SECTIONS = {"model": "What is trained, and how", "data": "What it is trained on", "trainer": "Lightning's Trainer"}


def _check_sources(settings: Any) -> None:
    """Raise a `Source`'s own error, which jsonargparse drops among those of an input's other types."""
    if isinstance(settings, Namespace):
        settings = settings.as_dict()
    if isinstance(settings, dict) and "path" in settings and settings.keys() <= Source.__dataclass_fields__.keys():
        Source(**settings)
    for part in settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else ():
        _check_sources(part)


class _Parser(LightningArgumentParser):
    """Raises where jsonargparse's would exit. One of these is also made for each class that a config names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("usage", argparse.SUPPRESS)
        # A shortened option would hide a typo, and break when a later version adds one that begins alike.
        kwargs.update(allow_abbrev=False, exit_on_error=False)
        super().__init__(*args, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """jsonargparse reads a config in the locale's encoding, whichever the file is in."""
        file = Path(path).absolute()
        if not file.is_file() or file.read_bytes().isascii():
            return super().parse_path(path, *args, **kwargs)
        with chdir(file.parent):
            return self.parse_string(read_text(file), file.name, *args, **kwargs)

    def format_help(self, *args: Any) -> str:
        """The help without its known subclasses, which are whichever happen to be imported, private ones too."""
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args))


class Config(LightningCLI):
    """Parses a command's arguments, and builds nothing until it is asked to."""

    _required: tuple[str, ...] = ("model", "data")

    def __init__(self, command: str, summary: str, arguments: Sequence[str], **options: dict[str, Any]) -> None:
        """`options` are the command's own, each with the settings of its `add_argument`."""
        self._own_options = options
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
            parser_class=_Parser,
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
        for name, settings in self._own_options.items():
            parser.add_argument(f"--{name}", **settings)
        keep_whole_numbers(parser)
        for section, group in (parser.groups or {}).items():
            group.title = _SECTIONS.get(section, group.title)
        for action in (action for action in actions_of(parser) if action.dest == "seed_everything"):
            action.help = "Decides the weights that are drawn. The data has a seed of its own. Default: 0."
        for action in (action for action in actions_of(parser) if action.dest in ("model", "data")):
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
        except argparse.ArgumentError as error:
            raise UserError(redact(explain(error, parser, args, self._required))) from None

    def instantiate_classes(self) -> None:
        """LightningCLI calls this at once. Commands call `build` instead, for the parts that they need."""

    def build(self) -> Any:
        """The `model`, `data` and `trainer` sections, with their classes as objects."""
        strategy = self.config.get("trainer") and self.config.trainer.get("strategy")
        if "deepspeed" in str(getattr(strategy, "class_path", strategy)).lower() and find_spec("deepspeed") is None:
            # Lightning would name the package itself, at whichever version.
            import_extra("deepspeed", "deepspeed", "ZeRO")
        return self._instantiate(self.config)

    def section(self, name: str, changes: Mapping[str, Any] | None = None) -> Any:
        """A new object of the `model` or the `data` section alone, with some of its `init_args` changed."""
        settings = Namespace({name: self.config[name].clone()})
        for option, value in (changes or {}).items():
            settings[f"{name}.init_args.{option}"] = value
        return self._instantiate(settings)[name]

    def _instantiate(self, settings: Namespace) -> Any:
        try:
            return self.parser.instantiate(settings)
        except (ValueError, MisconfigurationException) as error:
            raise self._fault_behind(error) from None

    def _fault_behind(self, error: Exception) -> BaseException:
        """The constructor's error that jsonargparse has wrapped. A fault in a user's own class keeps its traceback."""
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, _USERS_FAULTS):
            cause = cause.__cause__
        if cause is None:
            _check_sources(self.config.get("data"))
            return error.__cause__ or error
        return UserError(str(cause))


class DataConfig(Config):
    """The config of a command that needs only the `data` section, and the model's tokenizer if that names none."""

    _required = ("data",)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{option}": value for option, value in self.trainer_defaults.items()})
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)

    def data(self) -> TaskDataModule:
        built = self._instantiate(Namespace(data=self.config.data, model=self.config.get("model")))
        if not isinstance(built.data, TaskDataModule):
            raise UserError(f"data is a {type(built.data).__name__}, which is no DataModule of lightning_llm.")
        if built.get("model") is not None:
            built.data.introduce(ModelInfo.of(built.model))
        return built.data
