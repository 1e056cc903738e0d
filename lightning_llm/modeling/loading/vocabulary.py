"""Fitting a model to its tokenizer: a row for each token, and the tokens at which it stops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.data.hashing import digest
from lightning_llm.modeling.state import quiet, seeded

_HEAD = "ctc_head"


def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> range:
    """Give the model the tokenizer's EOS, and a row for each of its tokens. Returns the ids of the new rows."""
    if type(model).__name__.endswith("ForCTC"):
        return _fit_ctc_head(model, tokenizer)
    new_tokens = range(model.config.get_text_config().vocab_size, vocabulary_size(tokenizer))
    if new_tokens:
        # The new rows are drawn around the old ones' mean, and every rank must draw the same.
        with seeded(0, model.device), quiet():
            model.resize_token_embeddings(new_tokens.stop)
        separate_head_bias(model)
    add_stop_tokens(model, tokenizer)
    return new_tokens


def name_head(tokenizer: PreTrainedTokenizerBase, models_own: PreTrainedTokenizerBase | None) -> None:
    """Note in a CTC tokenizer which head it fits: the model's if it only adds to the model's tokens, or else a new one.

    The note is saved with the tokenizer, and with the config of the model that gets the head.
    """
    adds = models_own is not None and models_own.get_vocab().items() <= tokenizer.get_vocab().items()
    name = models_own.init_kwargs.get(_HEAD) if adds and models_own else digest(tokenizer.get_vocab())
    tokenizer.init_kwargs |= {_HEAD: name} if name else {}


def _fit_ctc_head(model: Any, tokenizer: PreTrainedTokenizerBase) -> range:
    """A character that is added starts as unlikely as `<unk>`. A new head keeps only the blank's row."""
    config, old, name = model.config, model.lm_head, tokenizer.init_kwargs.get(_HEAD)
    kept = config.vocab_size if name == getattr(config, _HEAD, None) else 0
    new_tokens = range(kept, vocabulary_size(tokenizer))
    # An adapter's head cannot change, which the caller reports.
    if new_tokens and type(old) is nn.Linear:
        with seeded(0, torch.device("cpu")), torch.no_grad():
            head = nn.Linear(old.in_features, new_tokens.stop, device="cpu").to(old.weight)
            for new, before in ((head.weight, old.weight), (head.bias, old.bias)):
                if kept:
                    new[:kept], new[kept:] = before, before[min(tokenizer.unk_token_id, kept - 1)]
                else:
                    new[tokenizer.pad_token_id] = before[min(config.pad_token_id or 0, len(before) - 1)]
        model.lm_head = head
        config.update({"vocab_size": new_tokens.stop, "pad_token_id": tokenizer.pad_token_id, _HEAD: name})
    return new_tokens


def separate_head_bias(model: PreTrainedModel) -> None:
    """BERT's family keeps a second bias beside its head. Untied, an export loads only if that is a whole copy."""
    head = model.get_output_embeddings()
    if getattr(model.config, "tie_word_embeddings", True) or getattr(head, "bias", None) is None:
        return
    for owner in model.modules():
        if head in owner.children() and isinstance(getattr(owner, "bias", None), nn.Parameter):
            # Nothing reads it, and DDP would wait for its gradient.
            owner.bias = nn.Parameter(head.bias.detach().clone(), requires_grad=False)


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own stop tokens, then the tokenizer's EOS."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    tokens = [*(own if isinstance(own, list | tuple) else [own]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def add_stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, more: Sequence[int] = ()) -> None:
    """Make the model's own `generate` stop at the tokenizer's EOS, and at `more`."""
    generation = getattr(model, "generation_config", None)
    if generation is None or not (stops := list(dict.fromkeys([*stop_tokens(model, tokenizer), *more]))):
        return
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    if generation.pad_token_id is None:
        generation.pad_token_id = stops[-1] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
