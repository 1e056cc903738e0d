"""Whole runs from remote files, on real processes."""

import shutil

import pytest
import torch
import yaml

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder, Source
from tests.harness.launch import launch, succeed, write_config
from tests.harness.promises import Runs, metrics
from tests.harness.remote import disk_use, watching_disk_use
from tests.harness.tiny import SGD, WITH_DROPOUT, check_same_weights, documents, exported, ids_of, trainer, write_jsonl

pytestmark = pytest.mark.slow
MODEL = {"model_config": WITH_DROPOUT, "optimizer": SGD, "learning_rate": 0.1}
DATA = {"val_size": 4, "max_length": 64, "batch_tokens": 256, "batches_per_step": 2, "window_size": 3000}


def config(train, trainer=(), **data):
    return {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": MODEL},
        "data": {"class_path": "lightning_llm.PretrainDataModule", "init_args": DATA | {"train": train, **data}},
        "trainer": {"max_epochs": 1, **dict(trainer)},
        "save_every": 2,
    }


def callback(name, **arguments):
    return {"callbacks": [{"class_path": f"tests.harness.faults.{name}", "init_args": arguments}]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Eight files of several shards each, with duplicates across them, in four windows."""
    folder, texts = tmp_path_factory.mktemp("corpus"), documents(224)
    for number in range(8):
        write_jsonl(folder / f"train-{number}.jsonl", texts[number::8] + texts[number : number + 2])
    return folder


@pytest.fixture(scope="module")
def local(corpus, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("local"), config(str(corpus)))


@pytest.fixture(scope="module")
def local_by_file(corpus, tmp_path_factory):
    """Only a window's files are in use at a time, so the last steps need few."""
    return Runs(tmp_path_factory.mktemp("local"), config(str(corpus), shuffle_buffer=DATA["window_size"]))


def command(folder, settings):
    return [
        "fit",
        f"--config={write_config(folder / 'config.yaml', settings)}",
        f"--trainer.default_root_dir={folder / 'run'}",
    ]


@pytest.mark.parametrize("kind", ["web", "hf", "dataset", "ms", "s3"])
def test_each_kind_of_source_trains_as_local_files_do_and_resumes_into_an_empty_cache(
    local_by_file, corpus, server, s3, tmp_path, kind
):
    local = local_by_file
    server.commit({"README.md": b""} | {path.name: path.read_bytes() for path in sorted(corpus.iterdir())})
    for path in corpus.iterdir():
        s3.upload_file(path, "corpus", path.name)
    train = {
        "web": server.urls()[1:],
        "hf": "hf://datasets/owner/name/*.jsonl",
        "dataset": Source("owner/name", split="train"),
        "ms": "ms://owner/name/*.jsonl",
        "s3": "s3://corpus/*.jsonl",
    }[kind]

    def fit(cache, **limit):
        torch.manual_seed(0)
        data = PretrainDataModule(train, **DATA, shuffle_buffer=DATA["window_size"], cache_dir=tmp_path / cache)
        trainer(tmp_path, max_epochs=1, callbacks=[RunFolder()], **limit).fit(PretrainModule(**MODEL), data)

    fit("first", max_steps=len(metrics(local.unbroken)) - 2)
    # What has been added since the run began is no part of it.
    server.commit(server.files | {"train-8.jsonl": b'{"text": "late"}'})
    s3.put_object(Bucket="corpus", Key="train-8.jsonl", Body=b'{"text": "late"}')
    server.downloads.clear()
    fit("second")
    check_same_weights(exported(tmp_path / "model"), exported(local.unbroken / "model"))
    assert len(server.downloads) <= 3
    assert 0 < len({path.name.split("-")[0] for path in (tmp_path / "second").rglob("*.arrow")}) <= 3


@pytest.mark.parametrize("kind", ["web", "ms"])
def test_a_killed_run_resumes_on_other_ranks_into_an_empty_cache_and_keeps_no_secret(
    local, corpus, server, tmp_path, kind
):
    server.publish(corpus)
    server.password = "s3cr3t"
    train = server.urls("?X-Amz-Signature=s3cr3t") if kind == "web" else "ms://owner/name"
    arguments = command(tmp_path, config(train, callback("KillSwitch"), cache_dir=str(tmp_path / "cache")))
    killed = launch(arguments, 2, env={"KILL": f"batch:{len(metrics(local.unbroken)) - 2}"})
    shutil.rmtree(tmp_path / "cache")
    server.downloads.clear()
    output = succeed(arguments, 3)
    local.check_weights(tmp_path / "run")
    assert set(server.downloads.values()) == {1}
    assert "s3cr3t" not in killed.output + output
    assert not any(b"s3cr3t" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["data"]["init_args"]["train"]


@pytest.mark.acceptance
def test_a_corpus_ten_times_the_limit_rotates_under_it_with_one_rank_slow(server, tmp_path):
    texts = documents(4000, longest=900)
    for number in range(120):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", texts[number::120])
    server.publish(tmp_path / "in")
    limit = disk_use(tmp_path / "in") // 10
    data = {"tokenizer": "bytes", "val_size": None, "batch_tokens": 8192, "window_size": "90kB", "num_workers": 2}
    settings = config(server.urls(), callback("SlowLastRank"), cache_dir=str(tmp_path / "c"), cache_limit=limit, **data)
    settings |= {"model": {"class_path": "tests.harness.faults.Checksum"}, "save_every": 10_000}
    with watching_disk_use(tmp_path / "c") as sizes:
        succeed(command(tmp_path, settings), 2, timeout=280)
    assert limit / 2 < max(sizes) <= limit
    assert server.downloads == dict.fromkeys(server.files, 1)
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert torch.load(checkpoint)["state_dict"]["total"] * 2 == sum(sum(ids_of(text)) for text in texts)


@pytest.mark.parametrize("fails", [False, True])
def test_ranks_that_cannot_lock_still_train_exactly(local, corpus, server, tmp_path, fails):
    server.publish(corpus)
    succeed(command(tmp_path, config(server.urls(), callback("NoLocks", fails=fails))), 2)
    local.check_weights(tmp_path / "run")


def test_a_machine_that_prepares_for_longer_than_the_groups_timeout_is_waited_for(local, corpus, server, tmp_path):
    server.publish(corpus)
    server.faults = {name: [None, 7.0] for name in list(server.files)[::4]}
    strategy = {"strategy": {"class_path": "DDPStrategy", "init_args": {"timeout": "0:00:05"}}}
    succeed(command(tmp_path, config(server.urls(), strategy)), 2, env={"LIGHTNING_LLM_CACHE": f"{tmp_path}/{{rank}}"})
    local.check_weights(tmp_path / "run")
    assert server.downloads == dict.fromkeys(server.files, 2)


def test_a_fault_on_one_machine_in_the_middle_of_a_run_ends_every_rank_with_its_message(corpus, server, tmp_path):
    server.publish(corpus)
    server.faults["train-6.jsonl"] = [None] + [404] * 9
    arguments = command(tmp_path, config(server.urls(), shuffle=False, val_size=None))
    outcome = launch(arguments, 2, env={"LIGHTNING_LLM_CACHE": f"{tmp_path}/{{rank}}"}, wait_for_all=True)
    assert outcome.codes == [1, 1]
    assert outcome.output.count("train-6.jsonl: the server answered 404") == 2
    assert "Traceback" not in outcome.output
    assert len(metrics(tmp_path / "run")) > 2


def test_a_mix_is_the_same_on_any_ranks_and_after_a_kill(corpus, tmp_path):
    sources = [{"path": f"{corpus}/train-[0-3].jsonl", "weight": 1}, {"path": f"{corpus}/train-4.jsonl", "weight": 1}]
    runs = Runs(tmp_path, config([*sources, {"path": f"{corpus}/train-[5-7].jsonl", "quota": 30}], {"max_epochs": 2}))
    runs.check_kill_and_resume(tmp_path / "killed", "batch:15", 2, 3)
