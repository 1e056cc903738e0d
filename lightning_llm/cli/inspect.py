"""`lightning-llm inspect`."""

import json
from collections.abc import Sequence
from typing import Any

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_llm.cli.config import Config
from lightning_llm.cli.terminal import tidy_output
from lightning_llm.console import printable
from lightning_llm.datamodules.base import TaskDataModule
from lightning_llm.datamodules.survey import Sample
from lightning_llm.errors import UserError

_BAR_WIDTH = 40
_LONGEST_STRETCH = 600


class _DataConfig(Config):
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--trainer", type=dict[str, Any] | None, help="Ignored, so that any config serves.")
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        parser.add_argument("--samples", type=int, default=3, help="How many sequences to show.")


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    tidy_output()
    config = _DataConfig(command, summary, arguments)
    config.config.trainer = None
    built = config.build()
    data = built.data
    if not isinstance(data, TaskDataModule):
        raise UserError(f"inspect needs a DataModule of lightning_llm, and data is a {type(data).__name__}.")
    data._default_to_tokenizer_of(built.get("model"))
    report, samples = data.report(), data.preview(max(built.samples, 0))
    data.teardown("inspect")
    if built.json:
        stretches = [[{"text": text, "trained": trained} for text, trained in sample] for sample in samples]
        print(json.dumps(report | {"samples": stretches}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for split, part in {"train": report, **{name: report[name] for name in ("val", "test") if name in report}}.items():
        _print_report(console, split, part)
    for number, sample in enumerate(samples, 1):
        console.print(f"\nSample {number}, with the trained tokens between « and »", style="bold")
        console.print(_marked(sample))


def _print_report(console: Console, split: str, report: dict[str, Any]) -> None:
    counts = Table(split, box=None, header_style="bold")
    for heading in ("read", "kept", "tokens"):
        counts.add_column(heading, justify="right")
    sources = report["sources"] | ({"all": report} if len(report["sources"]) > 1 else {})
    for label, tally in sources.items():
        counts.add_row(printable(label), *(f"{tally[key]:,}" for key in ("records_read", "records_kept", "tokens")))
    console.print(counts)
    for reason, count in report["dropped"].items():
        console.print(f" Dropped: {count:,} {reason}")
        for place in report["examples"].get(reason, [])[:3]:
            console.print(f"   {printable(place)}", soft_wrap=True)
    histogram = Table(box=None, header_style="bold")
    for heading in ("tokens up to", "records"):
        histogram.add_column(heading, justify="right")
    for length, count in report["lengths"].items():
        bar = "#" * round(_BAR_WIDTH * count / max(report["lengths"].values()))
        histogram.add_row(f"{int(length):,}", f"{count:,}", bar)
    console.print("", histogram, "", sep="\n")


def _marked(sample: Sample) -> Text:
    marked = Text()
    for text, trained in sample:
        if len(text) > _LONGEST_STRETCH:
            text = f"{text[: _LONGEST_STRETCH // 2]} [...] {text[-_LONGEST_STRETCH // 2 :]}"
        marked.append(printable(f"«{text}»" if trained else text), style="green" if trained else "dim")
    return marked
