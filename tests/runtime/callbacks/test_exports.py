"""What an export may replace, and a run's `best/`."""

import errno
import json
import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from lightning_llm import ASRDataModule, ASRModule, PretrainDataModule, PretrainModule, RunFolder, UserError
from lightning_llm.cli import main
from tests.audio.clips import TINY, write_clips
from tests.harness.promises import metrics, samples
from tests.harness.tiny import LLAMA, SGD, check_same_weights, documents, exported, trainer, write_jsonl
from tests.tasks.chats import new_model, saved_model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def text_module(seed=0):
    return PretrainModule(new_model(seed=seed), tokenizer="bytes")


@pytest.fixture(scope="module")
def speech_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_clips(folder / "corpus", 4, seed=0, name="train.jsonl")
    module, data = ASRModule(model_config=TINY), ASRDataModule(folder / "corpus", cache_dir=folder / "cache")
    trainer(folder / "run", max_steps=1, callbacks=[RunFolder()]).fit(module, data)
    return module, folder / "run"


@pytest.fixture(params=["text", "speech", "command"])
def export(request, speech_run):
    def command(folder):
        try:
            main(["export", str(speech_run[1]), str(folder)])
        except SystemExit as error:
            raise UserError(f"{error.code} {request.getfixturevalue('capsys').readouterr().err}") from error

    request.getfixturevalue("capsys")
    return {"text": text_module().export, "speech": speech_run[0].export, "command": command}[request.param]


def test_a_folder_that_is_no_export_is_refused_and_left_as_it_was(tmp_path, export):
    saved_model(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="is not empty, and is not an earlier export"):
        export(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("name", "cause"), [("NOTES.md", "but also NOTES.md"), ("README.md", "has been edited")])
def test_an_export_with_a_users_file_in_it_is_refused(tmp_path, export, name, cause):
    export(tmp_path)
    (tmp_path / name).write_text("Mine.")
    with pytest.raises(UserError, match=cause):
        export(tmp_path)
    assert (tmp_path / name).read_text() == "Mine."


@pytest.mark.parametrize("name", ["serving_config.json", "model_int8.safetensors", "vocab.csv"])
def test_a_users_file_is_kept_even_if_it_is_named_like_a_models(tmp_path, name):
    text_module().export(tmp_path)
    (tmp_path / name).write_text("Mine.")
    with pytest.raises(UserError, match=f"but also {name}"):
        text_module().export(tmp_path)
    assert (tmp_path / name).read_text() == "Mine."


@pytest.mark.parametrize("is_working_folder", [False, True])
def test_nothing_of_an_earlier_export_is_left(tmp_path, export, is_working_folder, monkeypatch):
    export(tmp_path / "fresh")
    (folder := tmp_path / "used").mkdir()
    monkeypatch.chdir(folder if is_working_folder else tmp_path)
    PretrainModule(saved_model(tmp_path / "base"), lora=True).export(folder, adapter=True)
    new_model(seed=1).save_pretrained(folder, max_shard_size="20KB")
    export("." if is_working_folder else folder)
    assert sorted(path.name for path in folder.iterdir()) == sorted(
        path.name for path in (tmp_path / "fresh").iterdir()
    )
    check_same_weights(exported(folder), exported(tmp_path / "fresh"), 0)
    assert tmp_path.cwd().exists()


def test_an_export_that_fails_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    text_module().export(tmp_path / "model")
    before = contents(tmp_path)
    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", full_disk)
    with pytest.raises(UserError, match="No space left"):
        text_module(seed=1).export(tmp_path / "model")
    assert contents(tmp_path) == before


def test_whoever_may_read_an_exports_config_may_read_its_weights(tmp_path, export):
    export(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


@pytest.mark.parametrize("adapter", [False, True])
def test_generation_settings_that_transformers_loads_but_would_not_save_are_kept(tmp_path, adapter):
    base = saved_model(tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text('{"temperature": 0.6}')
    PretrainModule(base, lora=adapter).export(tmp_path / "model", adapter=adapter)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config.temperature == 0.6


def test_an_export_through_a_link_replaces_its_target(tmp_path):
    text_module().export(tmp_path / "target")
    (tmp_path / "link").symlink_to("target")
    text_module(seed=1).export(tmp_path / "link")
    check_same_weights(exported(tmp_path / "target"), new_model(seed=1).state_dict(), 0)


def test_an_adapter_never_replaces_its_own_base(tmp_path):
    text_module().export(tmp_path)
    with pytest.raises(UserError, match="is the adapter's base model"):
        PretrainModule(tmp_path, lora=True).export(tmp_path, adapter=True)


@pytest.fixture
def fit(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(30))

    def run(steps, val=corpus, hooks=None, **options):
        torch.manual_seed(0)
        source = {} if "model" in options else {"model_config": LLAMA}
        module = PretrainModule(**source | {"optimizer": SGD, "learning_rate": 0.1} | options)
        callbacks = [RunFolder(save_every=2, validate_every=2), LambdaCallback(**hooks or {})]
        fitting = trainer(tmp_path / "run", max_steps=steps, callbacks=callbacks)
        if isinstance(val, DataLoader):
            fitting.fit(module, loader_of(["the cat "] * 9), val)
        else:
            fitting.fit(module, PretrainDataModule(corpus, val=val, max_length=32, batch_tokens=64))

    return run


def loader_of(texts):
    return DataLoader([dict.fromkeys(("input_ids", "labels"), torch.tensor([*text.encode()])) for text in texts])


def best_step(folder):
    return json.loads((folder / "best.json").read_text())["step"]


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_validation_sets_of_one_size_each_keep_their_best(tmp_path, fit, order, own_loader):
    run, texts = tmp_path / "run", ["the cat ", "QZXJ#KVW"][::order]
    sets = [loader_of([text]) if own_loader else write_jsonl(tmp_path / f"{text[0]}.jsonl", [text]) for text in texts]
    fit(2, sets[0])
    first = exported(run / "best")
    fit(4, sets[1])
    assert (best_step(run / "best-step-2"), best_step(run / "best")) == (2, 4)
    check_same_weights(exported(run / "best-step-2"), first, 0)
    check_same_weights(exported(run / "best"), exported(run / "model"), 0)


def test_the_same_validation_records_in_other_files_are_the_same_set(tmp_path, fit):
    fit(2, write_jsonl(tmp_path / "one.jsonl", ["the cat", "a mat"]))
    fit(4, write_jsonl(tmp_path / "other.jsonl", ["a mat", "the cat"]), learning_rate=30)
    assert [best_step(folder) for folder in (tmp_path / "run").glob("best*")] == [2]


@pytest.mark.parametrize("steps", [2, 4])
def test_a_run_that_dies_exporting_its_best_has_its_checkpoint_and_exports_again(tmp_path, fit, monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setattr(PretrainModule, "export", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(steps)
    weights = torch.load(tmp_path / "run" / "checkpoints" / "step-2.ckpt")["state_dict"]
    fit(steps, learning_rate=30)
    assert best_step(tmp_path / "run" / "best") == 2
    check_same_weights({f"model.{name}": w for name, w in exported(tmp_path / "run" / "best").items()}, weights, 0)


def test_with_lora_best_is_an_adapter_until_the_run_ends_and_merges_it(tmp_path, fit):
    run, seen = tmp_path / "run", []
    options = {"model": saved_model(tmp_path / "base"), "lora": {"r": 2}}

    def look(fitting, *_):
        if fitting.global_step == 2:
            seen.append(AutoModelForCausalLM.from_pretrained(run / "best").eval()(torch.arange(9)[None]).logits)
            assert not (run / "best" / "model.safetensors").exists()
            for weight in (weight for weight in fitting.lightning_module.parameters() if weight.requires_grad):
                torch.nn.init.normal_(weight)

    fit(4, hooks={"on_train_batch_start": look}, learning_rate=1, **options)
    assert metrics(run)[3]["val/loss"] > metrics(run)[1]["val/loss"]
    assert best_step(run / "best") == 2
    assert not (run / "best" / "adapter_config.json").exists()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run / "best")(torch.arange(9)[None]).logits, *seen)


def test_a_new_run_does_not_take_away_a_model_folder_that_is_not_an_export(tmp_path, fit):
    saved_model(tmp_path / "run" / "model")
    before = contents(tmp_path / "run")
    with pytest.raises(UserError, match="holds something else"):
        fit(2)
    assert contents(tmp_path / "run") == before


def test_a_run_that_trains_on_keeps_what_a_user_put_into_its_export(tmp_path, fit):
    fit(2)
    (tmp_path / "run" / "model" / "scores.txt").write_text("Mine.")
    fit(4)
    assert (tmp_path / "run" / "model-earlier" / "scores.txt").read_text() == "Mine."
    assert exported(tmp_path / "run" / "model")


def test_a_validation_that_a_signal_puts_off_is_done_at_the_next_start(tmp_path, fit):
    def notice(fitting, *_):
        if fitting.global_step == 1:
            signal.raise_signal(signal.SIGTERM)

    fit(4, sample_prompts=["the"], sample_max_new_tokens=2)
    unbroken = (tmp_path / "run").rename(tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        fit(4, hooks={"on_train_batch_start": notice})
    assert "val/loss" not in metrics(tmp_path / "run")[1]
    fit(4, sample_prompts=["the"], sample_max_new_tokens=2)
    assert metrics(tmp_path / "run") == metrics(unbroken)
    assert samples(tmp_path / "run") == samples(unbroken)
