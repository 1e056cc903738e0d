"""`lightning-llm generate`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_llm.cli.terminal import loading_libraries, usable_device
from lightning_llm.errors import UserError


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("model", metavar="DIR", help="An export, an adapter, a finished run, or a Hub name.")
    parser.add_argument("--prompt", required=True, help="A question, or text to continue.")
    parser.add_argument("--image", action="append", help="A file to show an image-text model. It may be repeated.")
    parser.add_argument("--system", help="The system prompt of a chat.")
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="Answer as the assistant. Unset: if it is a chat model."
    )
    parser.add_argument("--max_new_tokens", type=int, default=128, help="The most tokens to add. Default: 128.")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy. Default: 0.7.")
    parser.add_argument(
        "--top_p", type=float, default=1.0, help="Sample from this share of the probability. Default: 1."
    )
    parser.add_argument("--seed", type=int, default=0, help="Decides the sample. Default: 0.")
    parser.add_argument("--device", help="Such as cpu or cuda:1. Without it, a GPU if there is one.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")
    options = parser.parse_args(arguments)

    with loading_libraries():
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        from lightning_llm.console import printable
        from lightning_llm.modeling.generation.replies import complete, reply
        from lightning_llm.modeling.loading.exports import is_recogniser, notes_of
        from lightning_llm.modeling.loading.source import ModelSource, export_in
        from lightning_llm.modeling.packed.image_text import needs_images

    device = usable_device(options.device)
    name = export_in(options.model)
    if is_recogniser(folder := Path(name).expanduser()):
        raise UserError(f"{folder} is a speech model. Use lightning-llm transcribe.")
    source = ModelSource(name, model_kwargs={"trust_remote_code": options.trust_remote_code})
    sees = options.image or needs_images(source)
    model: Any = source.build(AutoModelForImageTextToText if sees else AutoModelForCausalLM, None)
    model.to(device)
    tokenizer = source.tokenizer(name)
    sampling = {key: getattr(options, key) for key in ("max_new_tokens", "temperature", "top_p", "seed")}
    if shown := _shown(name, options.image or []) if sees else None:
        # Some models keep their template with the processor alone.
        tokenizer.chat_template = tokenizer.chat_template or shown[0].processor.chat_template
    notes = notes_of(folder)
    if options.chat is None:
        # A tokenizer may have a template that the model never saw, so an export of ours says how it was trained.
        options.chat = options.system is not None or notes.get("chat", tokenizer.chat_template)
    if options.chat or options.image:
        variables = notes.get("chat_template_kwargs")
        print(printable(reply(model, tokenizer, options.prompt, options.system, variables, shown, **sampling)))
    else:
        print(printable(options.prompt + complete(model, tokenizer, options.prompt, **sampling)))


def _shown(name: str, paths: Sequence[str]) -> tuple[Any, list[Any]] | None:
    """The model's image processor and the images at `paths`. A question without images can do without both."""
    from lightning_llm.data.sources.local import expand_home
    from lightning_llm.images.processing import Images
    from lightning_llm.images.reading import MAX_PIXELS, Unreadable, read_image
    from lightning_llm.modeling.packed.image_text import processor_source

    try:
        pictures = [read_image(str(expand_home(path)), MAX_PIXELS) for path in paths]
        return Images.of_model(processor_source(name, {})), pictures
    except UserError:
        if paths:
            raise
        return None
    except Unreadable as fault:
        raise UserError(f"{': '.join(fault.args)}.") from fault
