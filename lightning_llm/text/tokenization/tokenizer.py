"""Loading and saving a tokenizer, the built-in `bytes` tokenizer, and a tokenizer's identity."""

import os
import re
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

from lightning_llm.data.sources.local import expand_home
from lightning_llm.data.sources.remote.models import model_folder
from lightning_llm.data.sources.remote.once import asking_hub_once
from lightning_llm.errors import UserError
from lightning_llm.text.tokenization.bulk import byte_alphabet

CORTEX_TOKENS = (
    "</s>",
    "<pad>",
    "<unk>",
    "<system>",
    "<user>",
    "<assistant>",
    "<think>",
    "</think>",
    "<answer>",
    "</answer>",
    "<image>",
)

CORTEX_TEMPLATE = """\
{%- for message in messages -%}
    {%- if message.role == "assistant" -%}
        <assistant>
        {%- if message.think is defined -%}<think>{{ message.think or "" }}</think>{%- endif -%}
        {%- if answer_tags is not defined or answer_tags -%}
            <answer>{{ message.content or "" }}</answer>
        {%- else -%}
            {{ message.content or "" }}
        {%- endif -%}
    {%- elif message.role in ("system", "user") -%}
        <{{ message.role }}>{{ message.content or "" }}
    {%- else -%}
        {{ raise_exception('role "' ~ message.role ~ '" is not one of system, user, assistant.') }}
    {%- endif -%}
    </s>
{%- endfor -%}
{%- if add_generation_prompt -%}<assistant>{%- endif -%}
"""

_PIN = "tokenization_as_trained"


def load_tokenizer(
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase, **kwargs: Any
) -> PreTrainedTokenizerBase:
    """A Hub or `ms://` name, a folder, `bytes`, or a tokenizer. `kwargs` go to transformers, such as `revision`."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if tokenizer == "bytes":
        return _bytes_tokenizer()
    name = os.fspath(tokenizer)
    way_out = "Give a Hub name, a folder with a saved tokenizer, or bytes."
    source = expand_home(name) if name.startswith("~") else name
    if name.startswith("ms://"):
        source = model_folder(name, kwargs.pop("revision", None), weights=False)
    try:
        # Left unset, transformers offers on the terminal to run a folder's own code, even one from a checkpoint.
        options = {"trust_remote_code": False} | kwargs
        with asking_hub_once():
            loaded: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(source, **options)
    except Exception as error:  # The Hub's client and the Rust parser share no narrower type.
        cause = str(error).strip().partition("\n")[0].rstrip(". ")
        raise UserError(f'tokenizer "{name}" cannot be loaded: {cause}. {way_out}') from error
    # From a folder that holds only a model, transformers builds a tokenizer that knows no text.
    if not loaded.encode("a1", add_special_tokens=False) or len(loaded) <= len(loaded.all_special_ids) + 1:
        raise UserError(f'tokenizer "{name}" has no vocabulary. {way_out}')
    for key in loaded.chat_template if isinstance(loaded.chat_template, dict) else ():
        # Saving the tokenizer makes it the name of a file.
        if re.search(r"[/\\:]", str(key)):
            raise UserError(f'tokenizer "{name}" has a chat template whose name is a path, {key}. {way_out}')
    if _PIN in str(loaded.init_kwargs.get("auto_map")):
        del loaded.init_kwargs["auto_map"]
    return loaded


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, model_type: str) -> None:
    """Save so that `AutoTokenizer` gives the same ids beside a config of `model_type`.

    For some types, such as qwen2, transformers puts the model's usual tokenizer class in place of the saved one, and
    with it another normaliser, unless `auto_map` names a class. Only `trust_remote_code` makes it import that file.
    """
    tokenizer.save_pretrained(folder)
    name, path = type(tokenizer).__name__, folder / "tokenizer_config.json"
    config = orjson.loads(path.read_bytes())
    is_replaced = model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    if is_replaced and TOKENIZER_MAPPING_NAMES.get(model_type) != name and "auto_map" not in config:
        (folder / f"{_PIN}.py").write_text(f"import transformers\n\n\nclass {name}(transformers.{name}):\n    pass\n")
        config["auto_map"] = {"AutoTokenizer": [None, f"{_PIN}.{name}"]}
        path.write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))


def _bytes_tokenizer() -> PreTrainedTokenizerBase:
    """Ids 0 to 255 are the bytes of UTF-8, and the Cortex tokens follow."""
    backend = Tokenizer(models.BPE(vocab={symbol: byte for byte, symbol in enumerate(byte_alphabet())}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(CORTEX_TOKENS))
    eos, pad, unk, *others = CORTEX_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=eos,
        pad_token=pad,
        unk_token=unk,
        extra_special_tokens=others,
        chat_template=CORTEX_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
