"""`lightning-llm inspect`."""

import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from lightning_llm.cli.config import DataConfig

_OPTIONS: dict[str, dict[str, Any]] = {
    "json": {"action": "store_true", "help": "Print the report as JSON."},
    "samples": {"type": int, "default": 3, "help": "How many sequences to show."},
}


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    config = DataConfig(command, summary, arguments, **_OPTIONS)
    data = config.data()
    report, samples = data.report(), data.preview(config.config.samples)
    if config.config.json:
        stretches = [[{"text": text, "trained": trained} for text, trained in sample] for sample in samples]
        print(json.dumps(report | {"samples": stretches}, indent=2))
    else:
        Console(force_jupyter=False).print(report, *(["", samples] if samples else []), sep="\n", crop=False)
