"""`encode`, `encode_batch` and `collate` can be overridden on every built-in DataModule."""

import inspect
import json
from string import ascii_lowercase
from typing import get_type_hints

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import lightning_llm
from lightning_llm import (
    ASRDataModule,
    ASRDataset,
    DPODataModule,
    GRPODataModule,
    MLMDataModule,
    PretrainDataModule,
    SFTDataModule,
    TaskDataModule,
    TaskModule,
    UserError,
)
from lightning_llm.audio.task import SpeechTask
from lightning_llm.core import options
from lightning_llm.core.datamodule.chat import ChatDataModule
from lightning_llm.core.datamodule.overrides import OverrideEncoder
from lightning_llm.core.module.base import BaseModule
from lightning_llm.data.encoding import Dropped
from lightning_llm.text.chat.examples import ConversationEncoder
from tests.audio.clips import write_clips
from tests.harness.tiny import documents, ids_of, sequences_of, trainer, write_jsonl
from tests.tasks.chats import conversations, new_model, pairs
from tests.tasks.pictures import LLAVA_PROCESSOR

TEXT = {"tokenizer": "bytes", "max_length": 128, "batch_tokens": 256}


def clips(folder):
    write_clips(folder, 6, seed=0, name="clips.jsonl")
    return [json.loads(line) for line in (folder / "clips.jsonl").read_text().splitlines()]


def pictured(folder):
    for number in range(6):
        Image.new("RGB", (8, 8), (40 * number, 0, 0)).save(folder / f"{number}.png")
    return [record | {"image": f"{number}.png"} for number, record in enumerate(conversations(6))]


def texts(folder):
    return [{"text": text} for text in documents(6)]


TASKS = {
    "pretraining": (PretrainDataModule, texts, TEXT | {"max_length": 16}),
    "joined documents": (PretrainDataModule, texts, TEXT | {"max_length": 16, "isolate_documents": False}),
    "sft": (SFTDataModule, lambda _: conversations(6), TEXT),
    "images": (SFTDataModule, pictured, TEXT | {"processor": LLAVA_PROCESSOR}),
    "dpo": (DPODataModule, lambda _: pairs(6), TEXT),
    "grpo": (GRPODataModule, lambda _: [{"prompt": text} for text in documents(6)], TEXT),
    "masked": (MLMDataModule, texts, TEXT | {"max_length": 16, "mask_token": "<mask>"}),
    "speech": (ASRDataModule, clips, {"time_masks": 2}),
}


def one_by_one(base):
    class Unwrapping(base):
        def encode(self, record):
            return super().encode(record["inside"]) | {"number": record["number"]}

    return Unwrapping


def in_bulk(base):
    class Unwrapping(base):
        def encode_batch(self, records):
            encoded = super().encode_batch([record["inside"] for record in records])
            return [each and each | {"number": record["number"]} for each, record in zip(encoded, records, strict=True)]

    return Unwrapping


def wrapped(folder, records):
    return write_jsonl(folder / "wrapped.jsonl", [{"inside": each, "number": n + 1} for n, each in enumerate(records)])


def batches(data):
    return [{name: value for name, value in batch.items() if name != "batch_info"} for batch in data.train_dataloader()]


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


@pytest.mark.parametrize("subclass", [one_by_one, in_bulk])
@pytest.mark.parametrize("name", TASKS)
def test_an_override_may_reshape_a_record_and_add_an_array(name, subclass, tmp_path):
    base, make, settings = TASKS[name]
    records = make(tmp_path)
    plain = base(write_jsonl(tmp_path / "plain.jsonl", records), shuffle=False, **settings)
    data = subclass(base)(wrapped(tmp_path, records), shuffle=False, **settings)
    found = batches(data)
    numbers = torch.cat([batch.pop("number") for batch in found]).tolist()
    assert set(numbers) - {0} == set(range(1, 7))
    if name == "masked":
        # Each document comes after a space, the first too.
        restored = (batch["input_ids"].where(batch["labels"] < 0, batch["labels"]) for batch in found)
        text = data.tokenizer.decode(torch.cat(list(restored), 1)[0], skip_special_tokens=True)
        assert text == "".join(f" {each}" for each in documents(6))
    else:
        assert as_lists(found) == as_lists(batches(plain))
    if name in ("joined documents", "masked"):
        assert len(numbers) == sum(batch["input_ids"].numel() for batch in found)
    elif name == "pretraining":
        assert len(numbers) == sum(len(sequences_of(batch)) for batch in found)
    else:
        assert len(numbers) == 6


@pytest.mark.parametrize("name", TASKS)
def test_collate_gets_records_as_encode_gives_them(name, tmp_path):
    base, make, settings = TASKS[name]

    class Counting(base):
        def collate(self, records):
            return super().collate(records) | {"names": sorted(records[0])}

    records = make(tmp_path)
    path = write_jsonl(tmp_path / "plain.jsonl", records)
    found = batches(data := Counting(path, **settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        names = sorted(data.encode(records[0]).keys() - ({"identity"} if name == "masked" else set()))
    assert [batch.pop("names") for batch in found] == [names] * len(found)
    assert as_lists(found) == as_lists(batches(base(path, **settings)))


@pytest.mark.parametrize("subclass", [one_by_one, in_bulk])
def test_the_reasons_of_the_task_and_of_the_override_are_both_counted(subclass, tmp_path):
    silent = {"messages": [{"role": "user", "content": "hello"}]}
    long = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b" * 200}]}
    path = wrapped(tmp_path, [*conversations(4), silent, long, {"unknown": 1}])
    with path.open("a") as file:
        file.write(json.dumps({"inside": conversations(1)[0]}) + "\n")
    report = subclass(SFTDataModule)(path, max_bad_fraction=1, **TEXT).report()
    plain = SFTDataModule(
        write_jsonl(tmp_path / "a.jsonl", [long, {"unknown": 1}]), max_bad_fraction=1, **TEXT
    ).report()
    assert report["records_kept"] == 5
    assert report["dropped"] == {"no assistant turn": 1, "missing field": 1} | plain["dropped"]
    assert report["changed"] == {"truncated": 1}
    assert "wrapped.jsonl:8: missing field: looked for number" in report["examples"]["missing field"][0]


def test_encode_batch_keeps_tokenising_in_bulk(tmp_path, monkeypatch):
    sizes, encode = [], ConversationEncoder.encode
    monkeypatch.setattr(ConversationEncoder, "encode", lambda *given: sizes.append(len(given[1])) or encode(*given))
    in_bulk(SFTDataModule)(wrapped(tmp_path, conversations(50)), **TEXT).report()
    assert sizes == [50]


def test_changed_labels_change_the_count_of_targets_and_what_a_pair_shares(tmp_path):
    class WithPrompt(DPODataModule):
        def encode(self, record):
            pair = super().encode(record)
            return pair | {"chosen_labels": pair["chosen_input_ids"]}

    class LastOnly(SFTDataModule):
        def encode(self, record):
            ids = super().encode(record)["input_ids"]
            return {"input_ids": ids, "labels": [-100] * (len(ids) - 1) + [int(ids[-1])]}

    (batch,) = WithPrompt(write_jsonl(tmp_path / "p.jsonl", pairs(2)), **TEXT).train_dataloader()
    assert batch["shared"] == [0] * 4
    (batch,) = LastOnly(write_jsonl(tmp_path / "c.jsonl", conversations(2)), **TEXT).train_dataloader()
    assert batch["batch_info"].micro_batch.targets == (batch["labels"] != -100).sum() == 2


def test_a_changed_image_is_noticed_when_only_the_override_knows_its_field(tmp_path):
    path, subclass = wrapped(tmp_path, pictured(tmp_path)), one_by_one(SFTDataModule)
    assert subclass(path, **TASKS["images"][2]).report()["records_kept"] == 6
    (tmp_path / "3.png").write_bytes(b"no image")
    assert subclass(path, **TASKS["images"][2]).report()["records_kept"] == 5


def test_an_encode_batch_that_loses_a_record_is_refused(tmp_path):
    class Filtering(SFTDataModule):
        def encode_batch(self, records):
            return super().encode_batch(records[1:])

    with pytest.raises(UserError, match="encode_batch got 3 records and gave 2"):
        Filtering(write_jsonl(tmp_path / "c.jsonl", conversations(3)), **TEXT).report()


@pytest.mark.parametrize("name", [name for name in lightning_llm.__all__ if name.endswith("Module")])
def test_a_misspelt_option_is_named_with_its_class_and_the_right_one(name):
    wrong, right = ("val_sise", "val_size") if "Data" in name else ("lerning_rate", "learning_rate")
    with pytest.raises(UserError, match=rf"^{name} has no option {wrong}\. Did you mean {right}\?$"):
        getattr(lightning_llm, name)(**{wrong: 1})


@pytest.mark.parametrize(
    ("listed", "bases", "besides"),
    [
        (options.OptimizerOptions, [BaseModule], []),
        (options.ModuleOptions, [BaseModule, TaskModule], ["model"]),
        (options.DataOptions, [TaskDataModule], ["train"]),
        (options.ChatDataOptions, [TaskDataModule, ChatDataModule], ["train", "truncation_mode"]),
    ],
)
def test_an_editor_is_shown_the_options_of_the_base_classes(listed, bases, besides):
    found = (each for base in bases for each in inspect.signature(base).parameters.values())
    taken = {each.name: each.annotation for each in found if each.kind is not each.VAR_KEYWORD}
    assert get_type_hints(listed) == {name: kind for name, kind in taken.items() if name not in besides}


def test_a_folder_that_holds_the_validation_and_test_files_trains_without_them(tmp_path, capsys):
    for seed, split in enumerate(["a", "b", "val", "test"]):
        write_jsonl(tmp_path / "all" / f"{split}.jsonl", documents(5, seed))
    splits = {split: tmp_path / "all" / f"{split}.jsonl" for split in ("val", "test")}
    data = PretrainDataModule(tmp_path / "all", **splits, **TEXT | {"max_length": 256})
    trained = data.tokenizer.decode(torch.cat([batch["input_ids"][0] for batch in batches(data)]))
    assert [text in trained for seed in range(4) for text in documents(5, seed)[:1]] == [True, True, False, False]
    assert "train leaves out 2 file(s)" in capsys.readouterr().err
    assert PretrainDataModule(splits["val"], val=splits["val"], **TEXT).report()["records_kept"] == 5


def test_the_speech_dataset_has_the_options_and_defaults_of_the_datamodule(tmp_path):
    manifest = write_jsonl(tmp_path / "a.jsonl", clips(tmp_path))
    own = inspect.signature(ASRDataModule).parameters
    defaults = {name: each.default for name, each in own.items() if name not in ("train", "tokenizer", "kwargs")}
    assert SpeechTask.of(defaults | {"tokenizer": None}) == SpeechTask.of({"tokenizer": None, "normalize": "per_bin"})
    assert len(next(iter(ASRDataset(manifest, **defaults)))["transcripts"]) == 6
    with pytest.raises(UserError, match=r"ASRDataset has no option time_mask\. Did you mean time_masks"):
        ASRDataset(manifest, time_mask=1)


def trained_and_held_out(data):
    def sequences(loader):
        return {tuple(ids) for batch in loader for ids in sequences_of(batch)}

    return sequences(data.train_dataloader()), sequences(data.val_dataloader())


def test_a_held_out_record_does_not_train_when_a_number_is_whole_in_some_records(tmp_path):
    class Weighted(SFTDataModule):
        def encode(self, record):
            encoded = super().encode(record)
            return encoded | {"weight": 0.5 if len(encoded["input_ids"]) > 50 else 1}

    path = write_jsonl(tmp_path / "c.jsonl", conversations(40))
    trained, held_out = trained_and_held_out(Weighted(path, val_size=20, **TEXT))
    assert (len(trained), len(held_out), trained & held_out) == (20, 20, set())


def test_an_override_of_grpo_still_finds_copies_by_their_prompt(tmp_path):
    records = [{"prompt": text, "answer": answer} for text in documents(10) for answer in "ab"]
    data = one_by_one(GRPODataModule)(wrapped(tmp_path, records), val_size=3, **TEXT)
    trained, held_out = trained_and_held_out(data)
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())


@pytest.mark.parametrize("name", TASKS)
def test_an_override_keeps_its_cache(name, tmp_path, monkeypatch):
    base, make, settings = TASKS[name]
    path = wrapped(tmp_path, make(tmp_path))
    first = one_by_one(base)(path, **settings).report()
    monkeypatch.setattr(OverrideEncoder, "encode", lambda *_: pytest.fail("the cache was not used"))
    assert one_by_one(base)(path, **settings).report() == first


def test_an_override_of_measure_alone_is_used(tmp_path):
    class Short(SFTDataModule):
        def measure(self, record):
            return (len(record["input_ids"]), 1) if len(record["input_ids"]) < 50 else Dropped("long")

    assert Short(write_jsonl(tmp_path / "c.jsonl", conversations(6)), **TEXT).report()["dropped"] == {"long": 3}


def test_labels_that_pretraining_is_given_decide_the_mean(tmp_path):
    class Halves(PretrainDataModule):
        def encode(self, record):
            ids = super().encode(record)["input_ids"]
            return {"input_ids": ids, "labels": np.where(np.arange(len(ids)) % 2, ids, -100)}

    class Plain(TaskModule):
        def compute_loss(self, batch):
            return {"loss": self.packed.loss(batch)}

    model, rows = new_model(), [torch.tensor([ids_of(text)]) for text in documents(4)]
    data = Halves(val=write_jsonl(tmp_path / "t.jsonl", documents(4)), **TEXT | {"max_length": 256})
    losses = [cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")[::2] for ids in rows]
    (found,) = trainer(tmp_path).validate(Plain(model), data, verbose=False)
    assert found["val/loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_an_encode_batch_may_change_its_records_and_pass_on_only_some(tmp_path):
    class Prefixing(PretrainDataModule):
        def encode_batch(self, records):
            for record in records:
                record["words"] = {"text": "Q: " + record["words"]} if record["words"] else {"unknown": 1}
            encoded = iter(super().encode_batch([record["words"] for record in records if "skip" not in record]))
            return [None if "skip" in record else next(encoded) for record in records]

    records = [{"words": "a"}, {"words": ""}, {"words": "b", "skip": 1}, {"words": "c"}, {}, {"words": "d"}]
    data = Prefixing(write_jsonl(tmp_path / "t.jsonl", records), max_bad_fraction=1, shuffle=False, **TEXT)
    assert sequences_of(batches(data)[0]) == [ids_of(f"Q: {text}") for text in "acd"]
    assert sorted(data.report()["dropped"].values()) == [1, 1, 1]


def test_a_null_is_malformed_and_an_array_that_only_some_records_have_is_named(tmp_path):
    class Extra(PretrainDataModule):
        def encode(self, record):
            return super().encode(record) | {name: record[name] for name in record.keys() - {"text"}}

    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "weight": 1}, {"text": "b", "weight": None}])
    assert Extra(path, max_bad_fraction=1, **TEXT).report()["dropped"] == {"cannot be encoded": 1}
    with pytest.raises(UserError, match=r"b\.jsonl:2: encode gives \['input_ids'\], but gave"):
        Extra(write_jsonl(tmp_path / "b.jsonl", [{"text": "a", "weight": 1}, {"text": "b"}]), **TEXT).report()


def test_speech_whose_encode_needs_the_alphabet_is_told_to_set_it(tmp_path):
    class Counting(ASRDataModule):
        def encode(self, record):
            return super().encode(record) | {"characters": len(self.tokenizer)}

    path = write_jsonl(tmp_path / "a.jsonl", clips(tmp_path))
    with pytest.raises(UserError, match="Set alphabet"):
        batches(Counting(path))
    assert len(batches(Counting(path, alphabet=ascii_lowercase + " "))[0]["characters"]) == 6
