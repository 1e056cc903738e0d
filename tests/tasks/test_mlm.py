import json
import math

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, DataCollatorForLanguageModeling, pipeline

from lightning_llm import MLMDataModule, MLMModule, PretrainDataModule, PretrainModule, Source, UserError
from lightning_llm.cli.init import shipped_configs
from tests.harness.launch import succeed
from tests.harness.promises import Runs, metrics
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, trainer, write_jsonl
from tests.tasks import chats

BERT = {
    "model_type": "bert",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
DATA = {"tokenizer": "bytes", "mask_token": "<mask>", "max_length": 24, "batch_tokens": 72}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", documents(30))


def new_model(vocabulary=268, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**BERT | NO_DROPOUT | settings, vocab_size=vocabulary)
    return AutoModelForMaskedLM.from_config(config)


def plain_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model.state_dict()


def test_training_equals_a_plain_loop_on_the_same_masks(tmp_path, corpus):
    settings = DATA | {"batches_per_step": 2, "shuffle": False}
    module = MLMModule(new_model(), optimizer=SGD, learning_rate=0.1)
    trainer(tmp_path, max_steps=3).fit(module, MLMDataModule(corpus, **settings))
    rows = list(MLMDataModule(corpus, **settings).train_dataloader())
    steps = [
        {k: torch.cat([a[k], b[k]]).view(6, 24) for k in ("input_ids", "labels")}
        for a, b in zip(rows[:6:2], rows[1:6:2], strict=True)
    ]
    check_same_weights(module.model.state_dict(), plain_steps(new_model(), steps))


def test_it_takes_the_padded_batches_of_transformers_own_collator(tmp_path):
    tokenizer = MLMDataModule(**DATA).tokenizer
    collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1)
    batches = [dict(collate([tokenizer(text) for text in documents(4, seed)])) for seed in range(3)]
    module = MLMModule(new_model(), tokenizer=tokenizer, optimizer=SGD, learning_rate=0.1)
    trainer(tmp_path, max_epochs=1).fit(module, DataLoader(batches, batch_size=None))
    check_same_weights(module.model.state_dict(), plain_steps(new_model(), batches))


@pytest.mark.parametrize("settings", [{}, {"model_type": "deberta-v2", "type_vocab_size": 2}])
def test_the_token_types_of_sentence_pairs_reach_the_model(tmp_path, settings):
    batch = {
        "input_ids": torch.tensor([[5, 6, 7, 8, 0], [9, 8, 7, 6, 5]]),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]),
        "token_type_ids": torch.tensor([[0, 1, 1, 1, 0], [0, 0, 0, 1, 1]]),
        "labels": torch.tensor([[-100, 3, -100, 4, -100], [2, -100, -100, -100, 1]]),
    }
    module = MLMModule(new_model(**settings), tokenizer=MLMDataModule(**DATA).tokenizer, **chats.PLAIN_SGD)
    trainer(tmp_path, max_epochs=1).fit(module, DataLoader([batch], batch_size=None))
    check_same_weights(module.model.state_dict(), plain_steps(new_model(**settings), [batch]))


def test_validation_is_the_same_for_any_budget_and_workers_and_is_logged_by_source(tmp_path, corpus):
    sources = [Source(corpus, name="first"), Source(write_jsonl(tmp_path / "b.jsonl", ["cat"]), name="word")]
    results = [
        trainer(tmp_path).validate(MLMModule(new_model()), MLMDataModule(val=sources, **DATA | more), verbose=False)[0]
        for more in ({}, {}, {"batch_tokens": 24}, {"batch_tokens": 4096, "num_workers": 2})
    ]
    assert results[0].keys() == {
        f"val/{s}{name}" for s in ("", "first/", "word/") for name in ("loss", "masked_accuracy")
    }
    assert results[0] == results[1]
    assert results[2] == results[3] == pytest.approx(results[0], abs=1e-6)
    assert results[0]["val/word/loss"] == pytest.approx(math.log(268), abs=0.3)


def test_the_embeddings_grow_to_the_tokenizer_and_the_parameters_are_counted(tmp_path, corpus, capsys):
    module = MLMModule(new_model(vocabulary=200))
    trainer(tmp_path, max_steps=1).fit(module, MLMDataModule(corpus, **DATA))
    assert module.model.get_output_embeddings().weight.shape == (268, 16)
    tables = (268 + 512 + 2) * 16
    assert (
        f"{tables:,} in embeddings and {module.model.num_parameters() - tables:,} in layers" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("settings", "lora"),
    [
        ({}, None),
        ({"model_type": "roberta"}, None),
        ({"tie_word_embeddings": False}, None),
        ({"model_type": "roberta", "tie_word_embeddings": False}, None),
        ({}, {"modules_to_save": ["word_embeddings"]}),
    ],
)
def test_the_export_of_a_grown_model_gives_its_logits(tmp_path, corpus, settings, lora):
    module = MLMModule(new_model(vocabulary=200, **settings), lora=lora, learning_rate=1e-2)
    trainer(tmp_path, max_steps=2).fit(module, MLMDataModule(corpus, **DATA))
    module.export(tmp_path / "out")
    loaded, report = AutoModelForMaskedLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"]
    ids = torch.tensor([[5, 267, 230]])
    torch.testing.assert_close(loaded(input_ids=ids).logits, module.model.eval()(input_ids=ids).logits)


def test_a_model_from_a_config_names_the_special_tokens_of_its_tokenizer():
    tokenizer = MLMDataModule(**DATA).tokenizer
    tokenizer.sep_token = "</s>"
    config = MLMModule(model_config=BERT | {"model_type": "modernbert"}, tokenizer=tokenizer).model.config
    assert (config.cls_token_id, config.sep_token_id) == (None, 256)


def test_roberta_from_a_config_asks_for_a_padding_token(tmp_path, corpus):
    data = MLMDataModule(corpus, **DATA)
    data.tokenizer.pad_token = data.tokenizer.eos_token
    with pytest.raises(UserError, match="counts positions from its padding id"):
        trainer(tmp_path, max_steps=1).fit(MLMModule(model_config=BERT | {"model_type": "roberta"}), data)


def test_a_lora_adapter_trains_and_its_merged_export_fills_masks(tmp_path, corpus):
    module = MLMModule(new_model(), lora=True, learning_rate=1e-2)
    trainer(tmp_path, max_steps=3).fit(module, MLMDataModule(corpus, **DATA))
    module.export(tmp_path / "out")
    ids = torch.tensor([module.tokenizer.encode("the c<mask>t")])
    expected = module.model.eval()(input_ids=ids).logits[0, 5].softmax(0).max().item()
    assert pipeline("fill-mask", str(tmp_path / "out"), device="cpu")("the c<mask>t")[0]["score"] == pytest.approx(
        expected, abs=1e-6
    )


def test_a_causal_model_is_refused(tmp_path, corpus):
    with pytest.raises(UserError, match="llama model, which AutoModelForMaskedLM cannot load"):
        trainer(tmp_path, max_steps=1).fit(MLMModule(model_config=LLAMA), MLMDataModule(corpus, **DATA))


@pytest.mark.parametrize("build", [chats.new_model, lambda: AutoModel.from_config(new_model().config)])
def test_an_object_without_a_masked_head_is_refused(tmp_path, corpus, build):
    with pytest.raises(UserError, match="not a masked language model"):
        trainer(tmp_path, max_steps=1).fit(MLMModule(build()), MLMDataModule(corpus, **DATA))


def test_masked_and_causal_data_are_not_taken_for_each_other(tmp_path, corpus):
    with pytest.raises(UserError, match="MLMModule cannot learn from the batches of PretrainDataModule"):
        trainer(tmp_path, max_steps=1).fit(MLMModule(model_config=BERT), PretrainDataModule(corpus, max_length=24))
    with pytest.raises(UserError, match="PretrainModule cannot learn from the batches of MLMDataModule"):
        trainer(tmp_path, max_steps=1).fit(PretrainModule(model_config=LLAMA), MLMDataModule(corpus, **DATA))


@pytest.mark.parametrize("batch", [[torch.ones(1, 3)], {"labels": torch.ones(1, 3)}])
def test_a_batch_without_input_ids_gets_a_message(tmp_path, batch):
    with pytest.raises(UserError, match="must be a dict with input_ids"):
        trainer(tmp_path, max_steps=1).fit(MLMModule(new_model()), DataLoader([batch], batch_size=None))


def test_a_models_own_code_does_not_run_unless_it_is_asked_for(tmp_path):
    new_model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForMaskedLM": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config | own))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        MLMModule(tmp_path, tokenizer="bytes").export(tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two sources with quotas, one of them repeated, in several windows, with dropout on."""
    folder = tmp_path_factory.mktemp("mlm")
    paths = [str(write_jsonl(folder / f"{seed}.jsonl", documents(count, seed))) for seed, count in enumerate([60, 8])]
    data = DATA | {"train": [{"path": paths[0], "quota": 40}, {"path": paths[1], "quota": 30}], "val_size": 5}
    model = {"model_config": BERT, "optimizer": SGD, "learning_rate": 0.1}
    config = {
        "model": {"class_path": "lightning_llm.MLMModule", "init_args": model},
        "data": {
            "class_path": "lightning_llm.MLMDataModule",
            "init_args": data | {"batches_per_step": 4, "window_size": 1200},
        },
        "trainer": {"max_epochs": 2, "gradient_clip_val": 1.0},
        "save_every": 1,
        "validate_every": 3,
    }
    return Runs(folder, config)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "workers"), [(2, 2), (3, 0)])
def test_any_number_of_ranks_and_workers_gives_the_same_weights_and_validation(runs, tmp_path, processes, workers):
    runs.check_hardware(tmp_path, processes, workers)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "before", "after"), [("batch:1", 1, 2), ("save:6", 2, 3), ("batch:8", 3, 1)])
def test_a_killed_run_resumes_on_other_ranks_to_the_same_weights(runs, tmp_path, where, before, after):
    runs.check_kill_and_resume(tmp_path, where, before, after)


def shipped(run, *overrides):
    config = shipped_configs() / "mlm.yaml"
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={run}", *overrides], timeout=900)
    return [row for row in metrics(run) if "val/loss" in row], pipeline("fill-mask", str(run / "model"), device="cpu")


def languages(real_data):
    sources = [{"path": str(real_data / "text" / language), "quota": 200} for language in ("zh", "en", "ja", "ko")]
    return f"--data.train={json.dumps(sources)}"


@pytest.mark.acceptance
@pytest.mark.parametrize(("steps", "reach"), [(40, 3.4), (600, 2.2)])
def test_the_shipped_config_learns_offline(tmp_path, steps, reach):
    rows, fill = shipped(tmp_path, f"--trainer.max_steps={steps}", f"--validate_every={steps // 2}")
    assert rows[1]["val/loss"] < min(rows[0]["val/loss"], reach)
    assert " " in [guess["token_str"] for guess in fill("Return the<mask>value")]


@pytest.mark.acceptance
def test_a_tiny_modernbert_learns_four_languages_from_scratch(tmp_path, real_data):
    data = [languages(real_data), "--data.tokenizer=answerdotai/ModernBERT-base", "--data.val_size=150"]
    (first, last), fill = shipped(tmp_path, *data, "--trainer.max_steps=24", "--validate_every=12")
    assert last["val/loss"] < first["val/loss"]
    untrained = math.log(fill.model.config.vocab_size)
    assert all(last[f"val/{language}/loss"] < untrained - 1.5 for language in ("zh", "en", "ja", "ko"))
    assert len(fill("吾輩は[MASK]である。")) == 5


@pytest.mark.acceptance
def test_distilbert_is_continued_and_still_knows_english(tmp_path, real_data):
    model = [
        "--model.model=distilbert/distilbert-base-uncased",
        "--model.model_config=null",
        "--model.learning_rate=5e-5",
    ]
    data = [languages(real_data), "--data.val_size=16", "--data.batch_tokens=256"]
    (first, last), fill = shipped(tmp_path, *model, *data, "--trainer.max_steps=6", "--validate_every=3")
    assert last["val/loss"] < first["val/loss"]
    assert "paris" in [guess["token_str"] for guess in fill("[MASK] is the capital of France.")]
