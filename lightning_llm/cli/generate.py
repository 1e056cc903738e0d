"""`lightning-llm generate`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lightning_llm.cli.terminal import loading_libraries, usable_device
from lightning_llm.console import printable, say
from lightning_llm.errors import UserError


def main(command: str, summary: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"lightning-llm {command}", description=summary)
    parser.add_argument("model", metavar="DIR", help="An export, an adapter, a finished run, or a Hub name.")
    parser.add_argument("--prompt", help="A question, or text to continue. Without it, a chat in the terminal.")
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
        from lightning_llm.cli.models import load
        from lightning_llm.modeling.generation.replies import complete, reply

    device = usable_device(options.device)
    loaded = load(options.model, device, bool(options.image), trust_remote_code=options.trust_remote_code)
    model, tokenizer, variables = loaded.model, loaded.tokenizer, loaded.notes.get("chat_template_kwargs")
    sampling = {key: getattr(options, key) for key in ("max_new_tokens", "temperature", "top_p")} | {"show": _show}
    if shown := _shown(loaded.name, options.image or []) if loaded.sees_images else None:
        # Some models keep their template with the processor alone.
        tokenizer.chat_template = tokenizer.chat_template or shown[0].processor.chat_template
    chats = options.system is not None or loaded.chats if options.chat is None else options.chat
    history: list[dict[str, Any]] = []
    for seed, prompt in enumerate(_typed(history) if options.prompt is None else [options.prompt], options.seed):
        try:
            if chats or options.image:
                said = reply(model, tokenizer, prompt, options.system, variables, shown, history, seed=seed, **sampling)
                history += [{"role": "user", "content": prompt}, {"role": "assistant", "content": said}]
            else:
                _show(prompt)
                complete(model, tokenizer, prompt, seed=seed, **sampling)
        except KeyboardInterrupt:
            if options.prompt is not None:
                raise
        print()


def _typed(history: list[dict[str, Any]]) -> Iterator[str]:
    """The lines of standard input, up to its end. The line `/clear` empties the history."""
    if is_terminal := sys.stdin.isatty():
        say("Type a message. /clear forgets the conversation, Ctrl-C stops an answer, and Ctrl-D ends.")
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` its line editing.)
    with suppress(EOFError):
        while True:
            if (line := input("> " * is_terminal)).strip() == "/clear":
                history.clear()
            elif line.strip():
                yield line


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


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
