"""`lightning-llm export`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightning_llm.cli.terminal import loading_libraries
from lightning_llm.errors import UserError


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", type=Path, help="Of a run, its latest checkpoint.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="Where the model and its tokenizer go.")
    parser.add_argument(
        "--adapter", action="store_true", help="Of a LoRA run, write the adapter and not merged weights."
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")
    options = parser.parse_args(arguments)

    with loading_libraries():
        from lightning_llm.modeling.blueprint import Extras, save_model
        from lightning_llm.modules.restoring import restore
        from lightning_llm.runtime.checkpoints import read_checkpoint
        from lightning_llm.runtime.section import own_section

    checkpoint = read_checkpoint(options.source.expanduser())
    section, folder = own_section(checkpoint), options.folder.expanduser()
    try:
        if section.get("kind") == "speech":
            from lightning_llm.modeling.recogniser import export_checkpoint

            export_checkpoint(checkpoint, folder)
        else:
            model, tokenizer = restore(checkpoint, options.trust_remote_code)
            save_model(model, tokenizer, folder, Extras.of(section), adapter=options.adapter)
    except OSError as error:
        raise UserError(f"{options.folder} cannot be written: {error.strerror}.") from error
    print(f"Wrote the model after step {checkpoint['global_step']:,} to {options.folder}")
