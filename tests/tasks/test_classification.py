"""Classifiers against transformers' own losses and pipeline, and against scikit-learn's metrics."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, pipeline

from lightning_llm import ClassificationDataModule, ClassificationModule, MLMDataModule, MLMModule, Source, UserError
from lightning_llm.cli import main
from tests.harness.launch import write_config
from tests.harness.tasks import BERT, BLOOM, task_config
from tests.harness.tiny import LLAMA, WITH_DROPOUT, documents, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, labelled, saved_model
from tests.tasks.judges import classifier, reward_model
from tests.tasks.peers import check_step, one_step

SINGLE, MULTI = "single_label_classification", "multi_label_classification"
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DISTILBERT = {"model_type": "distilbert", "dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
DISTILBERT |= {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0, "initializer_range": 0.2}
BART = {"model_type": "bart", "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "init_std": 0.2}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MODELS = {
    "bert": BERT | STEADY,
    "distilbert": DISTILBERT,
    "roberta": BERT | STEADY | {"model_type": "roberta"},
    "albert": BERT | {"model_type": "albert", "embedding_size": 8, "classifier_dropout_prob": 0.0},
    "deberta": BERT | STEADY | {"model_type": "deberta-v2", "pooler_hidden_size": 16},
    "modernbert": BERT
    | {"model_type": "modernbert", "classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2},
    "llama": LLAMA,
    "bloom": BLOOM,
    "bart": BART,
}
NAMES = ["blue", "green", "red"]
PROBLEMS = {
    SINGLE: (lambda n: NAMES[n % 3], lambda n: n % 3),
    MULTI: (lambda n: NAMES[: n % 4], lambda n: [float(place < n % 4) for place in range(3)]),
    "regression": (lambda n: n / 4 - 1, lambda n: n / 4 - 1),
}


def framing():
    """As BERT's: marks around a text or a pair, and a type for each token."""
    tokenizer = deepcopy(BYTES)
    marks = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<user>", "</s>")]
    template = processors.TemplateProcessing("<user> $A </s>", "<user> $A </s> $B:1 </s>:1", special_tokens=marks)
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    tokenizer.sep_token = "</s>"
    return tokenizer


def records_of(problem_type, count=7, paired=False):
    texts = zip(documents(count, longest=4), documents(count, 1, 3), strict=True)
    return [
        {"text": text, "label": PROBLEMS[problem_type][0](number)} | ({"text_pair": second} if paired else {})
        for number, (text, second) in enumerate(texts)
    ]


def cases():
    yield from ((name, SINGLE, 1) for name in MODELS)
    yield from ((name, problem_type, 1) for name in ("bert", "llama") for problem_type in (MULTI, "regression"))
    yield from (pytest.param(*case, 2, marks=pytest.mark.slow) for case in [("bert", SINGLE), ("llama", MULTI)])


@pytest.mark.parametrize(("name", "problem_type", "processes"), list(cases()))
def test_loss_and_gradient_equal_the_models_own(tmp_path, capsys, name, problem_type, processes):
    """On pairs of texts. Our step has several packed batches and fillers, and theirs is one padded batch."""
    tokenizer, records = BYTES if name in ("llama", "bloom") else framing(), records_of(problem_type, paired=True)
    count = 1 if problem_type == "regression" else 3
    model = classifier(MODELS[name], tokenizer=tokenizer, num_labels=count, problem_type=problem_type)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    texts = ([record[key] for record in records] for key in ("text", "text_pair"))
    inputs = tokenizer(*texts, padding=True, return_tensors="pt")
    loss = model.train()(**inputs, labels=torch.tensor(list(map(PROBLEMS[problem_type][1], range(7))))).loss
    data = {"train": str(write_jsonl(tmp_path / "a.jsonl", records)), "max_length": 64, "batch_tokens": 80}
    parts = ("Classification", {"model": str(tmp_path / "base")}), ("Classification", data | {"batches_per_step": 7})
    weights, logged = one_step(tmp_path, *parts, processes)
    check_step(weights, logged, model, loss)
    assert ("pools them in a way of its own" in capsys.readouterr().err) == (name == "bart")


def masked_model(folder):
    """As our own pretraining leaves an encoder: with a head for tokens, and without BERT's pooler."""
    data = MLMDataModule([{"text": text} for text in documents(9)], tokenizer=framing(), mask_token="<mask>")
    trainer(folder, max_steps=1).fit(module := MLMModule(model_config=BERT), data)
    module.export(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("problem_type", "base", "lora", "adapter"),
    [
        (SINGLE, masked_model, None, False),
        (SINGLE, masked_model, {"r": 2}, True),
        (MULTI, lambda folder: saved_model(folder, WITH_DROPOUT), {"r": 2}, False),
        (MULTI, reward_model, {"r": 2}, True),
        ("regression", lambda folder: saved_model(folder, MIXTRAL), None, False),
    ],
)
def test_the_export_has_the_labels_and_its_pipeline_agrees_with_predict(tmp_path, problem_type, base, lora, adapter):
    module, records = ClassificationModule(base(tmp_path / "base"), lora=lora, **PLAIN_SGD), records_of(problem_type)
    trainer(tmp_path, max_steps=2).fit(module, ClassificationDataModule(records, max_length=64))
    module.export(folder := tmp_path / "export", adapter=adapter)
    texts = [record["text"] for record in records]
    theirs = pipeline("text-classification", folder, top_k=None)(texts, batch_size=4)
    (path := tmp_path / "new.txt").write_text("\n".join(texts))
    for each in (module, ClassificationModule(folder)):
        data = ClassificationDataModule(predict=Source(path, sample_by="line"), max_length=64)
        for line, own in zip(trainer(tmp_path).predict(each, data), theirs, strict=True):
            assert line["scores"] == pytest.approx({entry["label"]: entry["score"] for entry in own}, abs=1e-5)
            likely = sorted(entry["label"] for entry in own if entry["score"] > 0.5)
            expected = {SINGLE: own[0]["label"], MULTI: likely}.get(
                problem_type, pytest.approx(own[0]["score"], abs=1e-5)
            )
            assert (line["prediction"], line["label"], line["loss"]) == (expected, None, None)
    assert list(line["scores"]) == (["score"] if problem_type == "regression" else NAMES)


@pytest.mark.parametrize("problem_type", PROBLEMS)
def test_the_metrics_equal_scikit_learns_over_several_batches(tmp_path, problem_type):
    from sklearn.metrics import accuracy_score, f1_score

    records, module = records_of(problem_type, 30), ClassificationModule(model_config=LLAMA)
    data = ClassificationDataModule(records, val=[*records[:20], {"text": "no label"}], max_length=64, batch_tokens=64)
    (logged,) = trainer(tmp_path).validate(module, data, verbose=False)
    *lines, unlabelled = trainer(tmp_path).predict(module, data)
    given, found = ([line[key] for line in lines] for key in ("label", "prediction"))
    assert (given, unlabelled["label"]) == ([record["label"] for record in records[:20]], None)
    if problem_type == "regression":
        expected = {"val/pearson": np.corrcoef(given, found)[0, 1]}
    else:
        if problem_type == MULTI:
            given, found = ([[name in own for name in NAMES] for own in side] for side in (given, found))
        expected = {
            "val/accuracy": accuracy_score(given, found),
            "val/macro_f1": f1_score(given, found, average="macro"),
        }
    assert logged == pytest.approx(expected | {"val/loss": np.mean([line["loss"] for line in lines])}, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "settings", "names", "problem_type", "first"),
    [
        (["b", " a", "b"], {}, ["a", "b"], SINGLE, [0, 1]),
        ([10, 2.0, "2", -1], {}, ["-1", "2", "10"], SINGLE, [0, 0, 1]),
        ([True, "False"], {}, ["false", "true"], SINGLE, [0, 1]),
        ([1, "bad"], {"labels": ["bad", "good", "fair"]}, ["bad", "good", "fair"], SINGLE, [0, 1, 0]),
        (["['b', 'c']", "a", []], {}, ["a", "b", "c"], MULTI, [0, 1, 1]),
        ([[0, 1], [1]], {}, ["0", "1"], MULTI, [1, 1]),
        ([[0, 1], [1, 1]], {"labels": ["x", "y"]}, ["x", "y"], MULTI, [0, 1]),
        (["0.5", 2], {}, ["score"], "regression", [0.5]),
        ([4, 2], {"problem_type": "regression"}, ["score"], "regression", [4]),
        ([[0.5, 2], [1, 1]], {}, ["0", "1"], "regression", [0.5, 2]),
    ],
)
def test_the_labels_are_found_in_the_data(tmp_path, labels, settings, names, problem_type, first):
    path = write_jsonl(tmp_path / "a.jsonl", [{"Sentence": f"text {n}", "Label": own} for n, own in enumerate(labels)])
    data = ClassificationDataModule(path, tokenizer="bytes", shuffle=False, **settings)
    assert data.head == {"labels": names, "problem_type": problem_type}
    assert next(iter(data.train_dataloader()))["label"][0].tolist() == first


def test_a_table_of_pairs_a_dataset_and_a_long_text(tmp_path):
    from datasets import ClassLabel, Dataset

    (path := tmp_path / "a.csv").write_text('\ufeffpremise,hypothesis,stars\r\n"one, two",three,5\r\nfour,five,1\r\n')
    data = ClassificationDataModule(path, tokenizer=framing(), columns={"stars": "label"}, max_length=12, shuffle=False)
    assert data.preview()[0] == [("<user>one, </s>thre</s> ", False), ("5", True)]
    assert data.report()["changed"] == {"truncated": 1}
    rows = Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}).cast_column(
        "label", ClassLabel(names=["no", "yes"])
    )
    assert ClassificationDataModule(rows, tokenizer="bytes").head["labels"] == ["no", "yes"]


def test_a_trained_head_keeps_its_labels_and_a_resume_refuses_others(tmp_path):
    module = ClassificationModule(model_config=LLAMA)
    (run := trainer(tmp_path, max_steps=1)).fit(module, ClassificationDataModule(labelled(6), labels=NAMES[::-1]))
    run.save_checkpoint(tmp_path / "a.ckpt")
    module.export(tmp_path / "first")
    for records, names in [
        (labelled(2), NAMES[::-1]),
        ([*records_of(SINGLE, 1), {"text": "a", "label": "b"}], ["b", "blue"]),
    ]:
        trainer(tmp_path, max_steps=1).fit(
            later := ClassificationModule(tmp_path / "first"), ClassificationDataModule(records)
        )
        later.export(tmp_path / "later")
        assert list(AutoConfig.from_pretrained(tmp_path / "later").id2label.values()) == names
    with pytest.raises(UserError, match=r"labels was \['red', 'green', 'blue'\] and is now \['blue'"):
        trainer(tmp_path).predict(
            ClassificationModule(model_config=LLAMA),
            ClassificationDataModule(labelled(6)),
            ckpt_path=tmp_path / "a.ckpt",
        )


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["a", "a"], {}, "Every record of train has the label a"),
        (["a", None, "b"], {}, "a.jsonl:2.*looked for a label"),
        ([0.5, "n/a", 1.5], {}, "a.jsonl:2: a label must be 1 finite number"),
        (["good", "god"], {"labels": ["good", "bad"]}, "a.jsonl:2.*not one of good, bad. Did you mean good"),
        (["a", "b"], {"val": [{"text": "t", "label": "c"}]}, '"c" is not one of a, b'),
        (["a", "b"], {"val": [{"text": "t", "label": -1}]}, "No record of val has a label"),
        (["a", {"b": 1}], {}, "a.jsonl:2.*must be a name, a number or a list"),
    ],
)
def test_a_wrong_label_is_named(tmp_path, labels, settings, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"text {n}", "label": own} for n, own in enumerate(labels)])
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, max_steps=1).fit(
            ClassificationModule(model_config=LLAMA), ClassificationDataModule(path, **settings)
        )


def test_score_shows_the_worst_records_of_a_run(tmp_path, capsys):
    config = task_config("classification", tmp_path)
    write_jsonl(path := tmp_path / "train.jsonl", records_of(MULTI, 12))
    main(
        [
            "fit",
            f"--config={write_config(tmp_path / 'config.yaml', config)}",
            f"--trainer.default_root_dir={tmp_path / 'run'}",
        ]
    )
    main(["score", str(tmp_path / "run"), str(path), "--worst=12"])
    lines = list(map(json.loads, (tmp_path / "run" / "record_scores.jsonl").read_text().splitlines()))
    assert [line["label"] for line in lines] == [record["label"] for record in records_of(MULTI, 12)]
    assert "blue, green" in capsys.readouterr().out
