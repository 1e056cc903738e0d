"""A long text is tokenised in pieces, with the result of tokenising it whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm import Source
from lightning_llm.data.encoding import Outcome
from lightning_llm.text.chat.examples import ChatOptions, ConversationEncoder
from lightning_llm.text.chunks import ChunkEncoder
from lightning_llm.text.documents import DocumentEncoder
from lightning_llm.text.masking import Masking
from lightning_llm.text.tokenization import pieces
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import documents
from tests.text.chat.test_examples import say, tokenizer_for

TEXT = " ".join(documents(150)) + "中文。" * 400
SOURCE = Source("a.jsonl")


def chunk_encoder(tokenizer):
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    return ChunkEncoder(tokenizer, Masking(tokenizer, 0.3, True), 64, normalize=True, use_tokie=False)


def conversations():
    encoder = ConversationEncoder(tokenizer_for("smollm2"), ChatOptions(10**6), True, False)
    return encoder.encode([say(TEXT, TEXT, "a", "b"), say(TEXT + "<|im_end|>", TEXT), say("a", "b")], SOURCE)


def whole_words():
    return [chunk for _, chunk in chunk_encoder(tokenizer_for("smollm2")).encode_shard([[TEXT, "a b"]], SOURCE)]


@pytest.mark.parametrize("examples", [conversations, whole_words])
def test_pieces_change_no_id_and_no_mask(examples, monkeypatch):
    def plain():
        return [{name: column.tolist() for name, column in example.columns.items()} for example in examples()]

    whole = plain()
    monkeypatch.setattr(pieces, "_PIECE", 300)
    monkeypatch.setattr(pieces, "_BATCH", 1000)
    assert plain() == whole


@pytest.fixture(scope="module")
def encoders():
    return DocumentEncoder(load_tokenizer("bytes"), False, True), chunk_encoder(load_tokenizer("bytes"))


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=2)
keys = st.sampled_from(["text", " Text", "content", "input_ids", "INPUT_IDS", 1])


@given(st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6))
def test_any_value_gets_an_outcome_as_a_document_and_as_masked_text(encoders, value):
    outcomes = [
        *encoders[0].encode([value], SOURCE),
        *(outcome for _, outcome in encoders[1].encode_shard([[value]], SOURCE)),
    ]
    assert len(outcomes) >= 2
    assert all(isinstance(outcome, Outcome) for outcome in outcomes)
