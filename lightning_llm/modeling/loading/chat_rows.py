"""The tokens of a chat template that a model never learnt. An adapter cannot write them unless their rows train."""

from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.lora import base_of, trained_rows, trains_whole_tables
from lightning_llm.modeling.loading.source import ModelSource
from lightning_llm.modeling.loading.vocabulary import stop_tokens
from lightning_llm.modeling.state import quiet
from lightning_llm.text.chat.template import ChatTemplate, without_rewriting

# A share of a row's length. SmolLM2-135M's <|im_end|> is 0.014 from the nearest other row, and 0.14 once it is tuned.
_APART = 0.05


def rows_to_add(
    model: Any, source: ModelSource, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any] | None
) -> list[int]:
    """The token rows to train beside the adapter. None, if the `lora` settings say what the embeddings do."""
    if source.lora is None or "trainable_token_indices" in source.lora or not tokenizer.chat_template:
        return []
    if trains_whole_tables(model):
        return []
    own = tokenizer
    if name := source.model or model.name_or_path:
        with suppress(UserError), quiet():
            own = source.tokenizer(name)
    rows = _untrained_rows(base_of(model), tokenizer, ChatTemplate(tokenizer, variables), own)
    return sorted(set(rows) - set(trained_rows(model)))


def _untrained_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, own: PreTrainedTokenizerBase
) -> list[int]:
    """All special tokens of the template, if the model does not know those that frame a turn. `own` is its tokenizer.

    No one sign is enough: some base models ship a template, and some stop at a turn's end that they never saw. A row
    that trains needlessly costs only time.
    """
    added = {token: row for token, row in tokenizer.get_added_vocab().items() if token.strip()}
    frame = {token: added[token] for token in {*template.marks, *template.ends} & added.keys()}
    # By now the model has been told to stop at the data's EOS too.
    stops = set(stop_tokens(model, own)) - ({tokenizer.eos_token_id} - {own.eos_token_id})
    runs_on = bool(ends := template.end_ids()) and stops.isdisjoint(ends)
    known = f"{own.chat_template} {own.bos_token} {own.eos_token}"
    is_foreign = own.chat_template != tokenizer.chat_template and any(t not in known for t in frame)
    if not (runs_on or is_foreign or (frame and _has_twin(model, list(frame.values())))):
        return []
    text = without_rewriting(str(tokenizer.chat_template))
    return sorted(row for token, row in added.items() if token in frame or token in text)


def _has_twin(model: PreTrainedModel, rows: list[int]) -> bool:
    """Whether one of `rows` nearly equals another row. Tokens that never occur get the same gradients, and do."""
    head = model.get_output_embeddings()
    with torch.no_grad():
        table: Any = (model.get_input_embeddings() if head is None else head).weight.float()
        nearest_other = torch.cdist(table[rows], table).topk(2, largest=False).values[:, 1]
        return bool((nearest_other <= _APART * table[rows].norm(dim=1)).any())
