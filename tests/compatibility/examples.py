"""Small examples of what is stored. `python -m tests.compatibility.examples` adds those of a new format version."""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import lightning as L
import torch

from lightning_llm import PretrainDataModule, PretrainModule, RunFolder
from lightning_llm.audio.characters import char_tokenizer
from lightning_llm.audio.frontend import Frontend
from lightning_llm.modeling.speech import recogniser
from lightning_llm.modeling.speech.conformer import ConformerConfig
from lightning_llm.runtime import checkpoint_state as section
from tests.harness.tiny import trainer, write_jsonl

FOLDER = Path(__file__).with_name("stored")
TEXTS = ["one cat", "two cafés", "one cat", "three dogs sat", "four", "five ran far"]
MODEL = {
    "model_type": "llama",
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "tie_word_embeddings": True,
    "initializer_range": 0.5,
}


def data():
    return PretrainDataModule("a.jsonl", tokenizer="bytes", max_length=8, batch_tokens=8, cache_dir="cache")


def fit(steps):
    """Starts or resumes the run in the working folder, and gives its model."""
    L.seed_everything(0, verbose=False)
    module = PretrainModule(model_config=MODEL, learning_rate=0.05, schedule="constant", warmup_steps=0)
    trainer("run", max_steps=steps, callbacks=[RunFolder(save_every=2)]).fit(module, datamodule=data())
    return module.model


def next_token_logits(model):
    return model.eval()(torch.tensor([list(b"one c")])).logits[0, -1, 97:105].tolist()


def speech_logits(model):
    mel = torch.arange(16 * 80).reshape(1, 16, 80).float().sin()
    return model.eval()(mel, torch.tensor([16]))[0].flatten().tolist()


def write_checkpoint():
    write_jsonl(Path("a.jsonl"), TEXTS)
    expected = {"after 2": next_token_logits(fit(2))}
    shutil.rmtree("run")
    expected["after 4"] = next_token_logits(fit(4))
    return ["a.jsonl", "run/checkpoints/step-2.ckpt"], expected


def write_speech():
    torch.manual_seed(0)
    config = ConformerConfig(hidden_size=4, num_layers=1, num_heads=1, kernel_size=3, subsampling_channels=1)
    model = recogniser.Recogniser(config, char_tokenizer("go"), Frontend("kaldi", "per_bin", False, None, 5000))
    model.save(Path("model"))
    return ["model"], {"logits": speech_logits(model)}


KINDS = {
    "checkpoint": (section.FORMAT_VERSION, write_checkpoint),
    "speech": (recogniser.FORMAT_VERSION, write_speech),
}


def archive_of(kind):
    """Of the current version."""
    return FOLDER / f"{kind}-v{KINDS[kind][0]}.tar.xz"


def anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for kind in (kind for kind in KINDS if not archive_of(kind).exists()):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            paths, expected = KINDS[kind][1]()
            Path("expected.json").write_text(json.dumps(expected))
            with tarfile.open(archive_of(kind), "w:xz") as archive:
                for path in [*paths, "expected.json"]:
                    archive.add(path, filter=anonymous)
        print(f"Wrote {archive_of(kind)}")
