import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from lightning import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llm.cli import main
from lightning_llm.cli.config import Config
from lightning_llm.cli.init import shipped_configs
from lightning_llm.cli.plot import draw, read_curves
from tests.harness.promises import metrics
from tests.harness.tiny import LLAMA, check_same_weights, documents, exported, write_jsonl

TEXTS = documents(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a config and its finished run."""
    folder = tmp_path_factory.mktemp("cli")
    corpus = str(write_jsonl(folder / "corpus.jsonl", [*TEXTS, TEXTS[0]]))
    data = {"train": corpus, "test": corpus, "val_size": 3, "max_length": 32, "batch_tokens": 64}
    config = {
        "model": {"class_path": "lightning_llm.PretrainModule", "init_args": {"model_config": LLAMA}},
        "data": {
            "class_path": "lightning_llm.PretrainDataModule",
            "init_args": data | {"cache_dir": str(folder / "c")},
        },
        "trainer": {"max_steps": 4, "default_root_dir": str(folder / "run"), "accelerator": "cpu"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    main(
        [
            "fit",
            f"--config={folder / 'config.yaml'}",
            "--validate_every=2",
            "--save_every=2",
            "--model.learning_rate=2e-2",
        ]
    )
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def command(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr()

    return command


def test_the_saved_config_is_the_command_and_says_that_it_has_finished(run):
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["model"]["init_args"]["learning_rate"], saved["save_every"]) == (0.02, 2)
    assert "has already finished, after step 4" in run("fit", "--config", "run/config.yaml").err


@pytest.mark.parametrize(
    "train",
    [["corpus.jsonl", "*.jsonl"], {"path": "corpus.jsonl", "quota": 9}, [{"path": "corpus.jsonl", "weight": 2}]],
)
def test_any_form_of_source_is_saved_so_that_the_run_resumes_from_it(run, tmp_path, train):
    run("fit", "--config=config.yaml", f"--data.train={json.dumps(train)}", f"--trainer.default_root_dir={tmp_path}")
    assert "Resuming" in run("fit", "--config", tmp_path / "config.yaml", "--trainer.max_steps=5").err


def test_validate_and_test_use_the_latest_checkpoint_or_the_one_given(run):
    losses = {row["step"]: row.get("val/loss") for row in metrics(Path("run"))}
    assert str(losses[4])[:6] in run("validate", "--config=config.yaml").out
    assert str(losses[2])[:6] in run("validate", "--config=config.yaml", "--ckpt_path=run/checkpoints/step-2.ckpt").out
    assert "test/loss" in run("test", "--config=config.yaml").out
    assert "before training" in run("validate", "--config=config.yaml", "--trainer.default_root_dir=new").err


def test_export_rebuilds_the_model_from_the_checkpoint_alone(run, tmp_path):
    run("export", "run", tmp_path)
    check_same_weights(exported(tmp_path), exported(Path("run/model")), 0)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads(Path("run/model", name).read_bytes())


def test_generate_continues_as_transformers_does(run):
    tokenizer, model = AutoTokenizer.from_pretrained("run/model"), AutoModelForCausalLM.from_pretrained("run/model")
    expected = tokenizer.decode(model.generate(**tokenizer("the", return_tensors="pt"), max_new_tokens=5)[0])
    output = run("generate", "run", "--prompt=the", "--max_new_tokens=5", "--temperature=0").out
    assert output == expected.removesuffix("</s>") + "\n"


def test_plot_draws_every_logged_value(run, tmp_path):
    run("plot", "run", "--output", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    train, val = draw({"run": read_curves(Path("run"))}, ["train/loss", "val/loss"]).axes[0].lines
    assert list(train.get_ydata()) == [row["train/loss"] for row in metrics(Path("run"))]
    assert list(val.get_xdata()) == [2, 4]


def test_plot_gives_each_quantity_a_panel_and_each_run_a_colour():
    names = ["train/loss", "val/loss", "val/web/loss", "train/logps/chosen", "val/rewards/chosen"]
    curves = dict.fromkeys(names, ([1], [1.0]))
    panels = draw({"a": curves, "b": curves}, names).axes
    assert [panel.get_title() for panel in panels] == ["loss", "logps/chosen", "rewards/chosen"]
    assert [line.get_label() for line in panels[0].lines[:3]] == ["a: train", "a: val", "a: val/web"]
    assert len({(line.get_label()[0], line.get_color()) for panel in panels for line in panel.lines}) == 2


def test_generate_sends_a_speech_model_to_transcribe(run, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"kind": "speech"}')
    with pytest.raises(SystemExit):
        run("generate", tmp_path, "--prompt=a")
    assert "is a speech model. Use lightning-llm transcribe." in capsys.readouterr().err


def test_inspect_counts_and_needs_only_the_data_section(run, tmp_path):
    data = {
        "class_path": "lightning_llm.PretrainDataModule",
        "init_args": {"train": "corpus.jsonl", "tokenizer": "bytes"},
    }
    (tmp_path / "data.yaml").write_text(yaml.safe_dump({"data": data}))
    report = json.loads(run("inspect", "--config", tmp_path / "data.yaml", "--json").out)
    assert (report["records_read"], report["records_kept"], report["dropped"]) == (31, 30, {"duplicate": 1})
    assert report["tokens"] == sum(len(text.encode()) + 1 for text in TEXTS)


def test_inspect_joins_the_trainer_sections_of_two_configs(run, tmp_path):
    data = {"class_path": "lightning_llm.PretrainDataModule"}
    data["init_args"] = {"train": "corpus.jsonl", "tokenizer": "bytes", "max_length": 64, "batch_tokens": 64}
    first = {"data": data, "trainer": {"accumulate_grad_batches": 3, "default_root_dir": str(tmp_path)}}
    (tmp_path / "first.yaml").write_text(yaml.safe_dump(first))
    (tmp_path / "second.yaml").write_text(yaml.safe_dump({"trainer": {"accelerator": "cpu", "devices": 2}}))
    configs = [f"--config={tmp_path / name}.yaml" for name in ("first", "second")]
    assert json.loads(run("inspect", *configs, "--step=1", "--json").out)["batches_per_step"] == 6


def noisy(record):
    print("a record")
    return record


def test_inspects_json_is_free_of_what_a_transform_prints(run):
    source = json.dumps({"path": "corpus.jsonl", "transform": f"{__name__}.noisy"})
    shown = run("inspect", "--config=run/config.yaml", f"--data.train=[{source}]", "--json")
    assert json.loads(shown.out)["records_read"] == 31
    assert "a record" in shown.err


def test_inspect_marks_the_trained_tokens_and_shows_data_as_text(run, tmp_path):
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", [{"body": "[bold]\x1b[2Jhi"}])), "text_field": "body"}
    output = run(
        "inspect", "--config=run/config.yaml", f"--data.train=[{json.dumps(source)}]", "--data.val_size=null"
    ).out
    assert "[«bold]\\x1b[2Jhi</s>»" in output


@pytest.mark.parametrize("given", ["1", "1.0"])
def test_one_batch_is_not_one_epoch_whichever_way_typing_ordered_the_union(monkeypatch, given):
    monkeypatch.setitem(Trainer.__init__.__annotations__, "limit_train_batches", float | int | None)
    arguments = [f"--config={shipped_configs() / 'pretrain.yaml'}", f"--trainer.limit_train_batches={given}"]
    assert repr(Config("fit", "", arguments).config.trainer.limit_train_batches) == given


def test_init_writes_the_shipped_configs_and_keeps_a_users_own(run, tmp_path):
    run("init", tmp_path)
    config = tmp_path / "configs" / "pretrain.yaml"
    assert config.read_text() == (shipped_configs() / "pretrain.yaml").read_text()
    config.write_text("mine")
    assert "Kept your" in run("init", tmp_path).out
    assert config.read_text() == "mine"


@pytest.mark.parametrize("path", sorted(shipped_configs().rglob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_parses_and_fixes_its_step_size(path):
    task = [f"--config={shipped_configs() / 'pretrain.yaml'}"] if path.parent.name == "trainer" else []
    assert Config("fit", "", [*task, "--config", str(path)]).config.data.init_args.batches_per_step > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --config=missing.yaml", "missing.yaml"),
        ("fit --config=config.yaml --data.max_lenght=3", "no option max_lenght. Did you mean max_length?"),
        ("fit --config=config.yaml --trainer.max_step=3", "Did you mean max_steps?"),
        ("fit --config=config.yaml --data.max_length=long", "max_length"),
        ("fit --config=config.yaml --data.batch_tokens=0", "batch_tokens is 0"),
        ("fit --config=config.yaml --data.train=*.parquet", "*.parquet matches no data file"),
        ("fit --config=config.yaml --data.seed=5", "seed was 0 and is now 5"),
        ("fit --config=config.yaml --save_every=0", "save_every is 0"),
        ("fit --config=config.yaml --trainer.accelerator=abacus", "abacus"),
        ("fit --config=config.yaml --ckpt_path=config.yaml", "config.yaml is not a checkpoint"),
        (
            "fit --config=config.yaml --trainer.callbacks=Timer --trainer.callbacks.duration=soon",
            "is not a valid duration",
        ),
        (
            "fit --config=config.yaml --trainer.val_check_interval=0.5 --trainer.default_root_dir=other",
            "val_check_interval",
        ),
        ("validate --config=config.yaml --data.val_size=null", "nothing to validate on"),
        ("test --config=config.yaml --data.test=null", "test is not set"),
        ("export . out", "holds no checkpoint"),
        ("generate ./nowhere --prompt=a", "no such folder"),
        ("generate run --prompt=a --device=abacus", "device abacus cannot be used"),
        ("generate run --prompt=a --device=cuda:99", "device cuda:99 cannot be used"),
        ("generate run --prompt=a --device=meta", "device meta cannot be used"),
        ("plot nowhere", "has no metrics.csv"),
        ("plot run --metrics val/los", "Did you mean val/loss"),
    ],
)
def test_a_mistake_gets_one_short_message_and_harms_nothing(run, capsys, arguments, message):
    before = Path("run/config.yaml").read_text()
    with pytest.raises(SystemExit) as stop:
        run(*arguments.split())
    error = capsys.readouterr().err
    assert stop.value.code == 1
    assert message in error
    assert len(error.splitlines()) <= 6
    assert Path("run/config.yaml").read_text() == before


def test_a_run_folder_that_cannot_be_made_is_one_message(run, capsys):
    with pytest.raises(SystemExit):
        run("fit", "--config=config.yaml", "--trainer.default_root_dir=corpus.jsonl/run")
    assert "corpus.jsonl/run cannot be used: Not a directory." in capsys.readouterr().err


@pytest.mark.slow
def test_a_mistake_that_spawned_ranks_meet_is_one_message(folder):
    arguments = ["--trainer.strategy=ddp_fork", "--trainer.devices=2", "--data.train=missing.jsonl"]
    command = [sys.executable, "-m", "lightning_llm", "fit", "--config=config.yaml", *arguments]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, check=False)
    assert ended.returncode == 1
    assert "Error: 'missing.jsonl' does not exist." in ended.stderr
    assert "Traceback" not in ended.stderr
