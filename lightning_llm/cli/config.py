"""LightningCLI, set up for the tasks of this package."""

import inspect
import re
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_llm.datamodules.planned import PlannedDataModule
from lightning_llm.engine.formats import read_text
from lightning_llm.engine.secrets import redact
from lightning_llm.engine.sources import Source
from lightning_llm.errors import UserError, suggestion
from lightning_llm.runtime.run_folder import RunFolder


class _Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A shortened option would hide a typo, and break when a later version adds one that begins alike.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """jsonargparse reads a config in the locale's encoding, whichever the file is in."""
        file = Path(path).absolute()
        try:
            if not file.is_file() or file.read_bytes().isascii():
                return super().parse_path(path, *args, **kwargs)
            with chdir(file.parent):
                return self.parse_string(read_text(file), file.name, *args, **kwargs)
        except UserError as error:
            raise UserError(str(error).replace('"<unicode string>"', str(path))) from error

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse would print the whole usage first, which is longer than a screen."""
        raise UserError(redact(_plain(message)))


def _plain(message: str) -> str:
    """The heart of jsonargparse's report, which lists every type that a value failed to be."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    message = re.sub(r'Parser key "[^"]+":', "", message)
    where = f"{'.'.join(keys)}: " if keys else ""
    if unknown := re.search(r"Option '([^']+)' is not accepted|[Uu]nrecognized arguments: --([^\s=]+)", message):
        name = unknown[1] or unknown[2]
        return f"{where}there is no option {name}.{suggestion(name.rpartition('.')[2], _option_names())}"
    if explained := re.search(r"there is no option .*?\.( Did you mean \w+\?)?(?=;|$)", message, re.MULTILINE):
        # By the parser of a nested class, whose error this one wraps.
        return where + explained[0]
    noise = r"Does not validate|Subtypes:|Errors:|Given value type|Given value: {'class_path|"
    noise += r"- Expected a <class 'NoneType'>|$"
    lines = [line.strip() for line in message.splitlines() if not re.match(noise, line.strip())]
    return where + "; ".join(dict.fromkeys(line.removeprefix("- ")[:300] for line in lines))


def _option_names() -> set[str]:
    classes: list[type] = [LightningModule, LightningDataModule, RunFolder, Source, Trainer]
    for known in classes:
        classes += known.__subclasses__()
    return {"ckpt_path", "seed_everything"}.union(*(inspect.signature(known).parameters for known in classes))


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
            if cause is None:
                _check_sources(self.config.get("data"))
            raise cause or error from None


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
