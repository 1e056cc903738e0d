"""Whole run folders of every task, each killed in the middle of its first epoch, with what it ends with when resumed.

`python -m tests.compatibility.runs` adds those that the installed version lacks. Run it at each release.
"""

import shutil
import tarfile
import tempfile
from contextlib import chdir, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from unittest.mock import patch

import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_llm.cli import main
from lightning_llm.demos.speech import speak
from tests.audio.clips import encoded
from tests.compatibility.examples import FOLDER, anonymous
from tests.harness.tiny import LLAMA, SGD, documents, write_jsonl
from tests.tasks.chats import BYTES, conversations, pairs, saved_model
from tests.tasks.judges import prompts, stopping_model

SAVED_STEP, LAST_STEP = 4, 14
DECODER = LLAMA | {"hidden_size": 8, "intermediate_size": 8, "tie_word_embeddings": True}
ENCODER = DECODER | {"model_type": "bert", "max_position_embeddings": 32}
CONFORMER = {"hidden_size": 8, "num_layers": 1, "num_heads": 2, "kernel_size": 3, "subsampling_channels": 2}
# AdamW's state is what most runs hold. This epsilon keeps it from blowing up the rounding of another processor.
ADAMW = {"optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"eps": 1e-3}}, "learning_rate": 0.01}


def _files(records, folder="data", files=3):
    for number in range(files):
        write_jsonl(Path(folder, f"{number}.jsonl"), records[number::files])
    return folder


def _text(records, max_length=128, **settings):
    return {"train": _files(records), "max_length": max_length, "batch_tokens": max(max_length, 64)} | settings


def _with_copies():
    texts = documents(48)
    return [*texts, *texts[1:8], texts[0]]


def _masked(**settings):
    data = _text(_with_copies(), 32, mask_token="<mask>", window_size=1200) | settings
    return "MLM", {"model_config": ENCODER}, data


def _mixed():
    return [{"path": "data", "quota": 30}, {"path": _files(documents(8, seed=1), "few"), "quota": 14}]


def _grpo():
    """Three steps a rollout, so the saved step is the first of one."""
    stopping_model(DECODER).save_pretrained("base")
    BYTES.save_pretrained("base")
    model = {"model": "base", "beta": 0.1, "num_generations": 3, "max_completion_length": 8, "num_iterations": 3}
    model |= {"reward_funcs": ["tests.tasks.judges.capitals", "lightning_llm.length_reward"]}
    return "GRPO", model, _text(prompts(16), 90)


def _clips(name, texts):
    records = [{"audio_path": f"{name}-{n}.audio", "transcription": text} for n, text in enumerate(texts)]
    write_jsonl(Path("data", f"{name}.jsonl"), records)
    for number, (audio, text) in enumerate(map(dict.values, records)):
        Path("data", audio).write_bytes(encoded(speak(text.replace("é", "e"), number), subtype="ULAW"))
    return f"data/{name}.jsonl"


def _speech():
    data = {"train": _clips("train", ["go", "no", "up", "red"] * 5), "batch_frames": 120, "time_masks": 1}
    return "ASR", {"model_config": CONFORMER}, data


def _untidy_speech():
    """Several windows, a character that only the last one has, a cut WAV file, and two MP3 files in one."""
    data = {"train": _clips("train", [*["go", "no", "up"] * 5, "réd"]), "val": _clips("val", ["on", "pug"])}
    for number in (1, 8):
        cut = Path(f"data/train-{number}.audio")
        cut.write_bytes(cut.read_bytes()[:-1000])
        Path(f"data/train-{number + 1}.audio").write_bytes(encoded(speak("up", number), format="MP3") * 2)
    data |= {"batch_frames": 100, "window_size": 500, "shuffle": False, "val_size": None}
    return "ASR", {"model_config": CONFORMER}, data


RUNS = {
    "pretraining": lambda: ("Pretrain", {"model_config": DECODER} | ADAMW, _text(_with_copies(), 32, window_size=1200)),
    "sft": lambda: ("SFT", {"model": saved_model("base", DECODER)} | ADAMW, _text(conversations(40))),
    "sft-lora": lambda: ("SFT", {"model": saved_model("base", DECODER), "lora": {"r": 2}}, _text(conversations(40))),
    "distillation": lambda: (
        "SFT",
        {"model_config": DECODER, "teacher": saved_model("base", DECODER, seed=1)},
        _text(conversations(40)),
    ),
    "dpo": lambda: ("DPO", {"model": saved_model("base", DECODER)}, _text(pairs(40))),
    "grpo": _grpo,
    "masked": _masked,
    "masked-mixed": lambda: _masked(train=_mixed(), whole_word_mask=True),
    "speech": _speech,
    "speech-untidy": _untidy_speech,
    "own-task": lambda: (None, {"model_config": DECODER}, _text(documents(60), 32, characters=20)),
}


def _config(kind, model, data):
    own = ["tests.compatibility.own_task.Language", "tests.compatibility.own_task.Openings"]
    module, datamodule = [f"lightning_llm.{kind}{part}" for part in ("Module", "DataModule")] if kind else own
    schedule = {"optimizer": SGD, "learning_rate": 0.05, "schedule": "cosine", "warmup_steps": 2}
    return {
        "model": {"class_path": module, "init_args": schedule | model},
        "data": {"class_path": datamodule, "init_args": {"val_size": 3, "batches_per_step": 2} | data},
        "trainer": {"max_steps": LAST_STEP, "gradient_clip_val": 0.5, "default_root_dir": "run", "accelerator": "cpu"},
        "save_every": SAVED_STEP,
        "validate_every": 2,
    }


def resume():
    main(["fit", "--config", "run/config.yaml"])


class _Killed(Exception):
    pass


def _start_and_kill(config):
    """One step after the checkpoint, so that metrics.csv runs ahead of it."""
    steps = count()

    def kill(*_):
        if next(steps) > SAVED_STEP:
            raise _Killed

    Path("start.yaml").write_text(yaml.safe_dump(config))
    # An adapter names its base by an absolute path, which would be gone with this folder.
    with suppress(_Killed), register_optimizer_step_pre_hook(kill), patch.object(Path, "absolute", Path.expanduser):
        main(["fit", "--config", "start.yaml"])
    Path("start.yaml").unlink()


def _make(name):
    _start_and_kill(_config(*RUNS[name]()))
    for path in Path("run").glob("*.json*"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    Path("expected").mkdir()
    main(["export", "run", "exported"])
    shutil.copy("exported/model.safetensors", "expected/saved.safetensors")
    shutil.rmtree("exported")
    shutil.copytree("run", "killed")
    resume()
    for result in ("model/model.safetensors", "metrics.csv"):
        shutil.copy(Path("run", result), "expected")
    shutil.rmtree("run")
    Path("killed").rename("run")
    for path in filter(Path.is_file, Path().rglob("*")):
        assert bytes(Path.cwd()) not in path.read_bytes(), path


if __name__ == "__main__":
    folder = FOLDER / f"runs-{version('lightning-llm')}"
    folder.mkdir(exist_ok=True)
    for name in (name for name in RUNS if not (folder / f"{name}.tar.xz").exists()):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            _make(name)
            with tarfile.open(folder / f"{name}.tar.xz", "w:xz") as archive:
                for path in sorted(Path().iterdir()):
                    archive.add(path, filter=anonymous)
        print(f"Wrote {folder / name}.tar.xz")
