"""What an earlier version stored still works, what a later one stores is refused by name, and none of it runs code."""

import json
import os
import pickle
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_llm import ASRModule, PretrainModule, UserError
from lightning_llm.cli import main
from tests.compatibility.examples import FOLDER, KINDS, TEXTS, archive_of, data, fit, next_token_logits, speech_logits

CHECKPOINT = Path("run/checkpoints/step-2.ckpt")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Into the working folder. It gives the results that were computed when the example was made."""

    def unpack(archive):
        with tarfile.open(archive) as opened:
            opened.extractall(tmp_path, filter="data")
        return json.loads(Path("expected.json").read_bytes())

    monkeypatch.chdir(tmp_path)
    return unpack


def every_version(kind):
    return pytest.mark.parametrize("archive", sorted(FOLDER.glob(f"{kind}-v*")), ids=lambda path: path.name)


def rewrite(change):
    change(checkpoint := torch.load(CHECKPOINT, weights_only=True))
    torch.save(checkpoint, CHECKPOINT)


def export():
    main(["export", "run", "exported"])


def load():
    return PretrainModule.load_from_checkpoint(CHECKPOINT)


@pytest.mark.parametrize("kind", KINDS)
def test_each_current_version_has_a_small_example(kind):
    assert archive_of(kind).stat().st_size < 16_000


@every_version("checkpoint")
def test_a_stored_checkpoint_exports_loads_and_resumes_to_the_weights_of_its_unbroken_run(unpack, archive):
    expected = unpack(archive)
    export()
    for model in (AutoModelForCausalLM.from_pretrained("exported"), load().model):
        assert next_token_logits(model) == pytest.approx(expected["after 2"], abs=1e-4)
    assert next_token_logits(fit(4)) == pytest.approx(expected["after 4"], abs=1e-4)
    assert [line[:2] for line in Path("run/metrics.csv").read_text().splitlines()[1:]] == ["3,", "4,"]


@every_version("speech")
def test_a_stored_speech_export_gives_the_logits_that_it_gave(unpack, archive):
    expected = unpack(archive)
    assert speech_logits(ASRModule("model").model) == pytest.approx(expected["logits"], abs=1e-4)


def test_a_newer_checkpoint_is_refused_by_name(unpack, capsys):
    unpack(archive_of("checkpoint"))
    rewrite(lambda checkpoint: checkpoint["lightning_llm"].update(version=99))
    for use in (lambda: fit(4), load):
        with pytest.raises(UserError, match="checkpoint has format version 99"):
            use()
    with pytest.raises(SystemExit):
        export()
    assert "format version 99" in capsys.readouterr().err


def test_a_cache_of_another_version_is_left_alone_and_the_data_is_prepared_again(unpack):
    unpack(archive_of("checkpoint"))
    data().report()
    other = next(Path("cache").iterdir()).rename("cache/v99")
    before = sorted(other.glob("entries/*"))
    assert data().report()["records_kept"] == len(set(TEXTS))
    assert sorted(other.glob("entries/*")) == before != []


def test_a_newer_speech_export_is_refused_by_name(unpack):
    unpack(archive_of("speech"))
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"version": 99}))
    with pytest.raises(UserError, match="model has format version 99"):
        ASRModule("model")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled_call(checkpoint):
    checkpoint["extra"] = Payload()


def path_outside(checkpoint):
    checkpoint["lightning_llm"]["blueprint"]["files"][str(Path("ran").absolute())] = ""


def own_code(checkpoint):
    """The checkpoint brings a module, names it as its tokenizer's, and says that it is trusted."""
    files = checkpoint["lightning_llm"]["blueprint"]["files"]
    files["own.py"] = f"import os\nos.mkdir({str(Path('ran').absolute())!r})\n"
    own = {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}, "tokenizer_class": "Own"}
    files["tokenizer_config.json"] = json.dumps(json.loads(files["tokenizer_config.json"]) | own)
    checkpoint["hyper_parameters"]["model_kwargs"] = {"trust_remote_code": True}


def own_optimizer(checkpoint):
    """A module that came with the checkpoint, and lies in the working folder."""
    Path("beside.py").write_text("import os\nos.mkdir('ran')\n")
    checkpoint["hyper_parameters"]["optimizer"] = {"class_path": "beside.Optimizer"}


@pytest.mark.parametrize("use", [export, load, lambda: fit(4)], ids=["export", "load", "resume"])
@pytest.mark.parametrize("attack", [pickled_call, path_outside, own_code, own_optimizer])
def test_a_checkpoint_runs_no_code_and_writes_no_file(unpack, attack, use, monkeypatch, tmp_path):
    unpack(archive_of("checkpoint"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    rewrite(attack)
    with suppress(UserError, SystemExit, pickle.UnpicklingError):
        use()
    assert not Path("ran").exists()


def test_a_kernel_that_a_checkpoint_names_is_not_fetched(unpack, monkeypatch):
    def name_kernel(checkpoint):
        files = checkpoint["lightning_llm"]["blueprint"]["files"]
        files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"attn_implementation": "own/kernel"})

    expected = unpack(archive_of("checkpoint"))
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("a kernel was fetched")
    )
    rewrite(name_kernel)
    assert next_token_logits(load().model) == pytest.approx(expected["after 2"], abs=1e-4)
