"""A task written as the manual shows has each record's own loss, or is refused."""

import pytest
import torch

from lightning_llm import TaskDataModule, TaskModule
from lightning_llm.errors import UserError
from tests.harness.tasks import BLOOM
from tests.harness.tiny import LLAMA, documents, trainer, write_jsonl
from tests.tasks.chats import BYTES, new_model

TEXTS = documents(6, longest=3)


class Texts(TaskDataModule):
    def encode(self, record):
        ids = self.tokenizer.encode(record["text"])
        return {"input_ids": ids, "labels": ids}


class Language(TaskModule):
    def compute_loss(self, batch):
        row = {key: batch[key] for key in ("input_ids", "position_ids", "labels")}
        return {"loss": self.model(**row, **self.options, num_items_in_batch=1).loss}


def validate(model, folder, batch_tokens=256, **options):
    module = Language(model)
    module.options = options
    data = Texts(
        val=write_jsonl(folder / "val.jsonl", TEXTS), tokenizer="bytes", max_length=20, batch_tokens=batch_tokens
    )
    return trainer(folder).validate(module, data, verbose=False)[0]["val/loss"]


@torch.no_grad()
def each_alone(model):
    rows = [torch.tensor([BYTES.encode(text)]) for text in TEXTS]
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss.item() for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


def test_a_model_that_keeps_records_apart_gives_each_its_own_loss(tmp_path):
    model = new_model(LLAMA)
    assert validate(model, tmp_path, use_cache=False) == pytest.approx(each_alone(model), rel=1e-5)


@pytest.mark.parametrize(
    ("config", "options", "advice"), [(BLOOM, {"use_cache": False}, "Give each"), (LLAMA, {}, "use_cache=False")]
)
def test_a_call_in_which_records_see_each_other_is_refused(config, options, advice, tmp_path):
    with pytest.raises(UserError, match=f"lets them see each other.*{advice}"):
        validate(new_model(config), tmp_path, **options)


def test_a_row_of_one_record_suits_any_model(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{__name__}.TEXTS", ["a text of 17 bytes", "and one more of 18"])
    model = new_model(BLOOM)
    assert validate(model, tmp_path, 20, use_cache=False) == pytest.approx(each_alone(model), rel=1e-5)
