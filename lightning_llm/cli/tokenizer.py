"""`lightning-llm tokenizer`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_llm.cli.config import DataConfig
from lightning_llm.cli.tables import show
from lightning_llm.cli.terminal import clean_json_output
from lightning_llm.console import can_redraw, say
from lightning_llm.core.datamodule.splits import BENCHMARKS
from lightning_llm.core.datamodule.tables import Table
from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.data.atomic import atomic
from lightning_llm.data.dataset import scratch_folder
from lightning_llm.data.sizes import format_size, parse_size
from lightning_llm.errors import UserError
from lightning_llm.text.screening import screen_for
from lightning_llm.text.tokenization.normalizer import normalize, normalize_lines
from lightning_llm.text.tokenization.sample import TextEncoder, sample_of
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from lightning_llm.text.tokenization.training import Design, bytes_a_token, set_aside

_OPTIONS: dict[str, dict[str, Any]] = {
    "vocab_size": {"type": int | None, "help": "How many tokens it has, the special ones included. Required."},
    "output": {"type": str | None, "help": "A new folder to save it in. Required."},
    "sample_size": {"type": int | str, "default": "200MB", "help": "How much text to train it on."},
    "compare": {"type": str, "nargs": "+", "help": "Tokenizers to compare it with. Default: the config's own."},
    "chat_template": {
        "type": str,
        "default": "chatml",
        "help": "chatml, cortex, a Jinja file, or a chat model's name.",
    },
    "special_tokens": {"type": str, "nargs": "+", "help": "More special tokens, such as for tool calls."},
    "json": {"action": "store_true", "help": "Print the report as JSON."},
}


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    with clean_json_output(arguments):
        config = DataConfig(command, summary, arguments, **_OPTIONS)
        found = _train(config)
    if config.config.json:
        print(json.dumps(found, indent=2))
    else:
        show(_table(found))


def _train(config: DataConfig) -> dict[str, Any]:
    options = config.config
    if options.vocab_size is None or options.output is None:
        raise UserError("Give the tokenizer's size and its folder, such as --vocab_size 32768 --output my-tokenizer.")
    folder, size = Path(options.output).expanduser().resolve(), parse_size("sample_size", options.sample_size)
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(
            f"{options.output} is not empty, and a run may depend on it. Delete it, or choose another output."
        )
    data = config.data()
    if data.unit != "tokens":
        raise UserError(f"{type(data).__name__} holds no text to train a tokenizer on. Give the config of a text task.")
    design = Design(
        options.vocab_size, data.batch_kind == "masked", options.chat_template, options.special_tokens or ()
    )
    others = {name: load_tokenizer(name) for name in options.compare} if options.compare else _own(config, data, folder)
    sample = _sample(data, size)
    trained, measured = set_aside(sample)
    say(f"Training on {format_size(sum(len(text.encode()) for text in trained))} of text.")
    tokenizer = design.train(trained, show_progress=can_redraw())
    if len(tokenizer) < design.vocab_size:
        say(f"The text is enough for only {len(tokenizer):,} tokens. For more, give more text or raise sample_size.")
    with atomic(folder) as partial:
        tokenizer.save_pretrained(partial)
    compared = {options.output: load_tokenizer(folder)} | others
    sources = {
        source: {
            "sample_bytes": sum(len(text.encode()) for text in sample[source]),
            "bytes_a_token": {name: bytes_a_token(each, texts) for name, each in compared.items()},
        }
        for source, texts in measured.items()
    }
    return {
        "output": options.output,
        "vocab_size": {name: len(each) for name, each in compared.items()},
        "sources": sources,
    }


def _own(config: DataConfig, data: TaskDataModule, output: Path) -> dict[str, PreTrainedTokenizerBase]:
    """The tokenizer that the config has now, unless that is the one to be made."""
    named = config.config.data.init_args.get("tokenizer") or config.config.get("model.init_args.tokenizer")
    if named is None and config.config.get("model") is not None:
        return {data.tokenizer.name_or_path or "bytes": data.tokenizer}
    name = "bytes" if named is None or Path(named).expanduser().resolve() == output else str(named)
    return {name: load_tokenizer(name)}


def _sample(data: TaskDataModule, size: int) -> dict[str, list[str]]:
    pipeline, kind = data.data_pipeline, data.batch_kind
    normalizer = (normalize if kind == "masked" else normalize_lines) if getattr(data, "normalize", False) else None
    encoder = TextEncoder(kind in ("documents", "masked"), normalizer)
    benchmarks = pipeline.splits.listing(BENCHMARKS, None) if BENCHMARKS in pipeline.splits else []
    screen, listing = screen_for(pipeline.options, benchmarks, None), pipeline.splits.listing("train", None)
    return sample_of(listing, encoder, pipeline.options, screen, scratch_folder(data), size, pipeline.max_tokens)


def _table(found: Mapping[str, Any]) -> Table:
    sizes, whole = found["vocab_size"], sum(own["sample_bytes"] for own in found["sources"].values())
    rows = [
        [source, f"{own['sample_bytes'] / whole:.1%}", *(f"{value:.2f}" for value in own["bytes_a_token"].values())]
        for source, own in found["sources"].items()
    ]
    notes = [
        "Bytes a token, on text that was kept out of the sample. More is better.",
        f"The tokenizer is in {found['output']}. To train with it: --data.tokenizer {found['output']}",
    ]
    headings = ["source", "share of the sample", *(f"{name} ({size:,})" for name, size in sizes.items())]
    return Table(headings, "lr" + "r" * len(sizes), rows, notes)
