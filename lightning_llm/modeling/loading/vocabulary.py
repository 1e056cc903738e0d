"""Fitting a model to its tokenizer: a row for each token, and the tokens at which it stops."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.modeling.state import quiet, seeded


def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> range:
    """Give the model the tokenizer's EOS, and a row for each of its tokens. Returns the ids of the new rows."""
    new_tokens = range(model.config.get_text_config().vocab_size, vocabulary_size(tokenizer))
    if new_tokens:
        # The new rows are drawn around the old ones' mean, and every rank must draw the same.
        with seeded(0, model.device), quiet():
            model.resize_token_embeddings(new_tokens.stop)
        separate_head_bias(model)
    add_stop_tokens(model, tokenizer)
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
