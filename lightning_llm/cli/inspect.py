"""`lightning-llm inspect`."""

import json
from collections.abc import Sequence

from lightning.pytorch.cli import LightningArgumentParser
from rich.console import Console

from lightning_llm.cli.config import DataConfig


class _InspectConfig(DataConfig):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        parser.add_argument("--samples", type=int, default=3, help="How many sequences to show.")


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    config = _InspectConfig(command, summary, arguments)
    data = config.data()
    report, samples = data.report(), data.preview(config.config.samples)
    if config.config.json:
        stretches = [[{"text": text, "trained": trained} for text, trained in sample] for sample in samples]
        print(json.dumps(report | {"samples": stretches}, indent=2))
    else:
        Console(force_jupyter=False).print(report, *(["", samples] if samples else []), sep="\n", crop=False)
