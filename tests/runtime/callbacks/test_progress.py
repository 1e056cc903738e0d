import pytest

from lightning_llm import PretrainDataModule, PretrainModule, StepProgressBar
from tests.harness.tiny import LLAMA, documents, trainer, write_jsonl


@pytest.mark.parametrize(("stage", "title"), [("validate", "Validating"), ("test", "Testing")])
@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_evaluation_shows_its_progress(tmp_path, monkeypatch, capsys, stage, title, is_long):
    monkeypatch.setattr("lightning_llm.runtime.callbacks.progress._BRIEF_SECONDS", -1 if is_long else 1000)
    monkeypatch.setattr("lightning_llm.console._SECONDS_BETWEEN_LINES", 0)
    path = write_jsonl(tmp_path / "a.jsonl", documents(4))
    data = PretrainDataModule(path, val=path, test=path, max_length=32, batch_tokens=32)
    shown = trainer(tmp_path, enable_progress_bar=True, callbacks=[StepProgressBar()])
    getattr(shown, stage)(PretrainModule(model_config=LLAMA), data)
    assert (f"{title}  batch 2\n" in capsys.readouterr().err) == is_long


@pytest.mark.parametrize(
    ("max_tokens", "limits"), [("2B", {"max_steps": 2, "max_epochs": -1}), (None, {"max_steps": 500, "max_epochs": 1})]
)
def test_the_total_is_that_of_the_limit_which_comes_first(tmp_path, capsys, max_tokens, limits):
    data = PretrainDataModule(write_jsonl(tmp_path / "a.jsonl", documents(8)), max_length=64, batch_tokens=128)
    run = trainer(tmp_path, callbacks=[StepProgressBar()], enable_progress_bar=True, **limits)
    run.fit(PretrainModule(model_config=LLAMA, max_tokens=max_tokens), data)
    assert f"100%  step {run.global_step}/{run.global_step} " in capsys.readouterr().err
