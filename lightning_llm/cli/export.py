"""`lightning-llm export`."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from lightning_llm.cli.terminal import loading_libraries


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", type=Path, help="A run gives its latest checkpoint.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="A new or empty folder, or an earlier export.")
    parser.add_argument("--adapter", action="store_true", help="Write a LoRA run's adapter, and not merged weights.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")
    options = parser.parse_args(arguments)

    with loading_libraries():
        from lightning_llm.core.module.restoring import restore
        from lightning_llm.modeling.loading.exports import is_fixed, require_replaceable
        from lightning_llm.modeling.loading.offload import offloaded
        from lightning_llm.modeling.loading.saving import Extras, save_model
        from lightning_llm.runtime.checkpoint_state import module_state
        from lightning_llm.runtime.checkpoints import find_checkpoint
        from lightning_llm.runtime.strategies.shard_files import read_whole

    path, folder = find_checkpoint(options.source.expanduser()), options.folder.expanduser()
    require_replaceable(folder)
    # A model that was trained in shards may not fit into this machine's memory.
    with offloaded(folder if is_fixed(folder) else folder.resolve().parent) if path.is_dir() else nullcontext():
        checkpoint = read_whole(path)
        if (state := module_state(checkpoint)).get("kind") == "speech":
            from lightning_llm.modeling.speech.recogniser import export_checkpoint

            export_checkpoint(checkpoint, folder)
        else:
            model, tokenizer = restore(checkpoint, options.trust_remote_code)
            save_model(model, tokenizer, folder, Extras.of(state), state.get("card", {}), adapter=options.adapter)
    print(f"Wrote the model after step {checkpoint['global_step']:,} to {options.folder}")
