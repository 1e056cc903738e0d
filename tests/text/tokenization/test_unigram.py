"""A special token's string is text also under Unigram, which has the token among its pieces."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from lightning_llm import MLMDataModule
from lightning_llm.text.tokenization.bulk import BulkTokenizer
from lightning_llm.text.tokenization.spans import ESCAPE, Rendered, SpanTokenizer
from tests.harness.tiny import write_jsonl

END, TAG = 1, 9
SPELT = [3, 4, 5, 6]


@pytest.fixture
def tokenizer():
    pieces = [(special, 0.0) for special in ("<unk>", "</s>", "<mask>")] + [(letter, -3.0) for letter in "</s>ab"]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    made = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", mask_token="<mask>")
    made.add_tokens(["<tag>"])
    return made


def test_in_a_document(tokenizer):
    assert BulkTokenizer(tokenizer).encode(["</s><tag>?"])[0].tolist() == [*SPELT, TAG, 0]


def test_in_a_message(tokenizer):
    (encoded,) = SpanTokenizer(tokenizer, ["</s>"]).encode([Rendered(f"<{ESCAPE}/s></s><tag>", [])])
    assert encoded.ids.tolist() == [*SPELT, END, TAG]


@pytest.mark.parametrize("whole_words", [False, True])
def test_in_a_masked_chunk(tmp_path, tokenizer, whole_words):
    path = write_jsonl(tmp_path / "a.jsonl", ["</s>"])
    data = MLMDataModule(path, tokenizer=tokenizer, mlm_probability=1, whole_word_mask=whole_words)
    (batch,) = data.train_dataloader()
    assert batch["labels"].tolist() == [SPELT]
