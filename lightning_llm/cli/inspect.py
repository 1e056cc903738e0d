"""`lightning-llm inspect`."""

import json
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_llm.cli.config import DataConfig
from lightning_llm.cli.terminal import tidy_output
from lightning_llm.console import printable
from lightning_llm.datamodules.survey import Sample

_BAR_WIDTH = 40
_LONGEST_STRETCH = 600


class _InspectConfig(DataConfig):
    def add_command_arguments(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        parser.add_argument("--samples", type=int, default=3, help="How many sequences to show.")


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    tidy_output()
    config = _InspectConfig(command, summary, arguments)
    data = config.data()
    report, samples = data.report(), data.preview(max(config.config.samples, 0))
    if config.config.json:
        stretches = [[{"text": text, "trained": trained} for text, trained in sample] for sample in samples]
        print(json.dumps(report | {"samples": stretches}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    _print_report(console, "train", report, data._unit)
    for split in ("val", "test"):
        if split in report:
            _print_report(console, split, report[split], data._unit)
    for number, sample in enumerate(samples, 1):
        console.print(f"\nSample {number}, with the trained tokens between « and »", style="bold")
        console.print(_marked(sample))


def _print_report(console: Console, split: str, report: dict[str, Any], unit: str) -> None:
    counts = Table(split, box=None, header_style="bold")
    for heading in ("read", "kept", unit, "share", "passes"):
        counts.add_column(heading, justify="right")
    sources = report["sources"] | ({"all": report} if len(report["sources"]) > 1 else {})
    for label, tally in sources.items():
        mix = (f"{tally['share']:.1%}", f"{tally['passes']:.2f}") if "share" in tally else ()
        counts.add_row(printable(label), *(f"{tally[k]:,}" for k in ("records_read", "records_kept", "tokens")), *mix)
    console.print(counts)
    for kind in ("dropped", "changed"):
        for reason, count in report[kind].items():
            console.print(f" {kind.capitalize()}: {count:,} {reason}")
            for place in report["examples"].get(reason, [])[:3]:
                console.print(f"   {printable(place)}", soft_wrap=True)
    histogram = Table(box=None, header_style="bold")
    for heading in (f"{unit} up to", "records"):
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
