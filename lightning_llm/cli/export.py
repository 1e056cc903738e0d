"""`lightning-llm export`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightning_llm.errors import UserError


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", type=Path, help="Of a run, its latest checkpoint.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="Where the model and its tokenizer go.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")
    options = parser.parse_args(arguments)

    from lightning_llm.cli.terminal import tidy_output
    from lightning_llm.modeling.blueprint import rebuild, save_model
    from lightning_llm.runtime.checkpoints import own_section, read_checkpoint

    tidy_output()
    checkpoint = read_checkpoint(options.source.expanduser())
    model, tokenizer = rebuild(own_section(checkpoint)["blueprint"], options.trust_remote_code)
    weights = checkpoint["state_dict"].items()
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights if name.startswith("model.")})
    try:
        save_model(model, tokenizer, options.folder.expanduser())
    except OSError as error:
        raise UserError(f"{options.folder} cannot be written: {error.strerror}.") from error
    print(f"Wrote the model after step {checkpoint['global_step']:,} to {options.folder}")
