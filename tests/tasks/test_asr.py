import copy
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback
from pandas import DataFrame
from torch import nn
from torch.utils.data import DataLoader

from lightning_llm import ASRDataModule, ASRDataset, ASRModule, RunFolder
from lightning_llm.audio.clips import ClipEncoder
from lightning_llm.cli import main
from lightning_llm.demos.speech import speak
from lightning_llm.errors import UserError
from tests.audio.clips import TINY, write_audio, write_clips
from tests.harness.tiny import check_same_weights, exported, trainer, write_jsonl


class Stacked(nn.Module):
    """A user's own encoder, with three frames an output and a projection of no default size."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(240, 13)

    def forward(self, mel, lengths):
        return self.projection(mel[:, : mel.shape[1] // 3 * 3].unflatten(1, (-1, 3)).flatten(2)), lengths // 3


class Scramble(Callback):
    def on_train_start(self, trainer, pl_module):
        generator = torch.Generator().manual_seed(0)
        for weight in pl_module.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.3, generator=generator)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("speech"), 12)


@pytest.fixture
def manifest(corpus):
    return corpus[0]


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """A run whose transcripts are noise, which tells more than the blanks that a little training would give."""
    folder = tmp_path_factory.mktemp("run")
    data = ASRDataModule(corpus[0], val=corpus[0], vad=True, batch_frames=400, cache_dir=folder / "cache")
    fitting = trainer(folder, max_steps=2, callbacks=[RunFolder(), Scramble()])
    fitting.fit(ASRModule(model_config=TINY, learning_rate=1e-5), datamodule=data)
    return folder, fitting.callback_metrics


def test_a_step_of_several_padded_batches_is_a_plain_loop_over_single_clips(manifest, tmp_path):
    data = ASRDataModule(manifest, batch_frames=500, batches_per_step=12)
    module = ASRModule(model_config=TINY | {"dropout": 0}, optimizer="SGD", learning_rate=0.1)
    trainer(tmp_path, max_steps=0).fit(module, datamodule=data)
    plain = copy.deepcopy(module.model)
    loss = labels = 0
    for batch in ASRDataset(manifest, normalize="per_bin", world_size=1, batches_per_step=12):
        logits, outputs = plain(batch["mel"], batch["mel_lengths"])
        criterion = nn.CTCLoss(blank=len(data.tokenizer), reduction="sum")
        loss += criterion(logits.log_softmax(-1).transpose(0, 1), batch["txt"], outputs, batch["txt_lengths"])
        labels += len(batch["transcripts"][0])
    (loss / labels).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    trainer(tmp_path, max_steps=1).fit(module, datamodule=ASRDataModule(manifest, batch_frames=500, batches_per_step=5))
    check_same_weights(module.model.state_dict(), plain.state_dict())


def test_error_rates_are_those_of_the_whole_set_as_transcribe_hears_it(run, corpus):
    from torchmetrics.functional.text import char_error_rate, word_error_rate

    (folder, metrics), (manifest, records) = run, corpus
    heard = ASRModule(folder).transcribe([manifest.parent / record["audio_path"] for record in records])
    said = [record["transcription"] for record in records]
    assert all(heard)
    assert float(metrics["val/wer"]) == pytest.approx(float(word_error_rate(heard, said)))
    assert float(metrics["val/cer"]) == pytest.approx(float(char_error_rate(heard, said)))
    samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 5
    assert {(sample["reference"], sample["transcript"]) for sample in samples} <= set(zip(said, heard, strict=True))


def test_evaluation_counts_the_words_of_a_clip_that_ctc_cannot_align(run, tmp_path):
    write_audio(tmp_path / "a.wav", speak("go", 0))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "go " * 50}])
    (metrics,) = trainer(tmp_path).test(ASRModule(run[0]), datamodule=ASRDataModule(test=manifest), verbose=False)
    assert metrics["test/wer"] > 0.9
    assert (metrics["test/loss"], metrics["test/unaligned_clips"]) == (0, 1)


def test_a_checkpoint_alone_gives_the_model_of_the_export(run, manifest, tmp_path):
    folder, metrics = run
    checkpoint = folder / "checkpoints" / "step-2.ckpt"
    main(["export", str(folder), str(tmp_path / "exported")])
    ASRModule.load_from_checkpoint(checkpoint).export(tmp_path / "loaded")
    for name in ("exported", "loaded"):
        check_same_weights(ASRModule(tmp_path / name).model.state_dict(), exported(folder / "model"), 0)
        assert (tmp_path / name / "config.json").read_text() == (folder / "model" / "config.json").read_text()
    data = ASRDataModule(val=manifest, vad=True)
    (again,) = trainer(tmp_path).validate(ASRModule(), datamodule=data, ckpt_path=checkpoint, verbose=False)
    assert again == pytest.approx({name: float(value) for name, value in metrics.items() if name.startswith("val")})


def test_fine_tuning_keeps_the_models_alphabet_and_refuses_other_features(run, tmp_path):
    write_audio(tmp_path / "a.wav", speak("go", 0))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "go"}])
    module, data = ASRModule(run[0] / "model", learning_rate=1e-6), ASRDataModule(manifest)
    trainer(tmp_path, max_steps=1).fit(module, datamodule=data)
    assert "p" in data.tokenizer.get_vocab()
    check_same_weights(module.model.state_dict(), exported(run[0] / "model"), 2e-6)
    for name, value in {"features": "slaney", "normalize": "none", "tokenizer": "bytes"}.items():
        with pytest.raises(UserError, match=f"The data's {name} is not the one that the model was trained with"):
            trainer(tmp_path, max_steps=1).fit(ASRModule(run[0]), datamodule=ASRDataModule(manifest, **{name: value}))


def test_fine_tuning_learns_new_characters_and_evaluation_does_not(run, tmp_path):
    def fit(steps):
        module = ASRModule(run[0], learning_rate=1e-7)
        trainer(tmp_path, max_steps=steps, callbacks=[RunFolder()]).fit(module, datamodule=ASRDataModule(manifest))
        return module

    audio = write_audio(tmp_path / "a.wav", speak("go stop", 0))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "a gö"}])
    before, data = ASRModule(run[0]), ASRDataModule(manifest, test=manifest)
    trainer(tmp_path).test(before, datamodule=data, verbose=False)
    assert "ö" not in before.tokenizer.get_vocab()
    fit(1)
    after = fit(2)
    old, new = before.tokenizer.get_vocab(), after.tokenizer.get_vocab()
    assert new.keys() - old.keys() == {"a", "ö"}
    rows = [*(new[symbol] for symbol in old), -1], [*old.values(), -1]
    torch.testing.assert_close(after.model.head.weight[rows[0]], before.model.head.weight[rows[1]], atol=1e-5, rtol=0)
    assert ASRModule(tmp_path).transcribe([audio]) == after.transcribe([audio])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"hidden_size": 32}, {}, "hidden_size was 16 and is now 32"),
        ({}, {"speeds": [0.9]}, "speeds was"),
        ({}, {"alphabet": "abc"}, "tokenizer has changed"),
    ],
)
def test_a_resume_with_other_settings_is_refused_by_name(run, manifest, tmp_path, model, data, message):
    data = ASRDataModule(manifest, vad=True, batch_frames=400, **data)
    checkpoint = run[0] / "checkpoints" / "step-2.ckpt"
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, max_steps=3).fit(ASRModule(model_config=TINY | model), datamodule=data, ckpt_path=checkpoint)


def test_your_own_encoder_trains_exports_and_transcribes(manifest, corpus, tmp_path, capsys):
    module = ASRModule(encoder=(encoder := Stacked()))
    before = copy.deepcopy(encoder.projection.weight)
    trainer(tmp_path, max_steps=2).fit(module, datamodule=ASRDataModule(manifest, tokenizer="bytes"))
    assert module.ctc_subsampling == 3
    assert not torch.equal(module.model.encoder.projection.weight, before)
    module.export(tmp_path / "model")
    with pytest.raises(UserError, match=r"an encoder of your own, .*Stacked"):
        ASRModule(tmp_path / "model")
    audio = manifest.parent / corpus[1][0]["audio_path"]
    main(["transcribe", str(tmp_path / "model"), str(audio), "--json", f"--encoder={__name__}:Stacked"])
    assert [json.loads(capsys.readouterr().out)["transcription"]] == module.transcribe([audio])


def test_your_own_loader_of_the_dataset_takes_the_steps_of_the_datamodule(manifest, tmp_path):
    options = {"normalize": "per_bin", "batch_frames": 500}
    loader = DataLoader(ASRDataset(manifest, **options), batch_size=None)
    weights = []
    for data in ({"train_dataloaders": loader}, {"datamodule": ASRDataModule(manifest, **options)}):
        torch.manual_seed(0)
        module = ASRModule(model_config=TINY | {"dropout": 0}, optimizer="SGD", learning_rate=0.1)
        trainer(tmp_path, max_epochs=1).fit(module, **data)
        weights.append(module.model.state_dict())
    check_same_weights(*weights)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_gives_about_the_same_loss(manifest, tmp_path, precision):
    losses = []
    for each in ("32-true", precision):
        torch.manual_seed(0)
        fitting = trainer(tmp_path, max_steps=1, precision=each)
        fitting.fit(ASRModule(model_config=TINY | {"dropout": 0}), datamodule=ASRDataModule(manifest, batch_frames=400))
        losses.append(float(fitting.callback_metrics["train/loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.15)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        ("config.json", lambda data: data.replace(b"frontend", b"front"), "damaged config.json"),
        ("config.json", lambda data: b'{"model_type": "llama"}', "not a speech model"),
        ("model.safetensors", lambda data: data[:-9], "is damaged"),
    ],
)
def test_an_export_that_cannot_be_read_is_refused_by_cause(run, tmp_path, file, change, message):
    folder = shutil.copytree(run[0] / "model", tmp_path / "model")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        ASRModule(folder)


def test_transcribe_takes_files_folders_and_manifests_and_names_what_it_cannot_read(run, corpus, tmp_path, capsys):
    manifest, records = corpus
    paths = [str(manifest.parent / record["audio_path"]) for record in records]
    expected = [f"{path}\t{text}" for path, text in zip(paths, ASRModule(run[0]).transcribe(paths), strict=True)]
    (tmp_path / "no_text.csv").write_text("\n".join(["path", "gone.wav", paths[3]]))
    inputs = [paths[5], manifest.parent / "audio", manifest, tmp_path / "no_text.csv"]
    with pytest.raises(SystemExit):
        main(["transcribe", str(run[0]), *map(str, inputs)])
    output = capsys.readouterr()
    assert output.out.splitlines() == [expected[5], *expected, *expected, expected[3]]
    assert f"no_text.csv:2: {tmp_path}/gone.wav: missing audio" in output.err


def test_inspect_counts_what_the_model_of_the_config_can_train_on(corpus, tmp_path, capsys):
    manifest, records = corpus
    fast = {"audio_path": records[0]["audio_path"], "transcription": "go " * 20}
    both = write_jsonl(manifest.with_name("with_fast.jsonl"), [*records, fast])
    data = ["--data=lightning_llm.ASRDataModule", f"--data.train={both}", "--json"]
    for model, dropped in [([], {}), (["--model=lightning_llm.ASRModule"], {"transcript too long for CTC": 1})]:
        main(["inspect", *data, *model])
        report = json.loads(capsys.readouterr().out)
        assert (report["records_read"], report["dropped"]) == (13, dropped)


def test_after_prepare_a_run_measures_no_clip_again(manifest, tmp_path, monkeypatch):
    config = ["--model=lightning_llm.ASRModule", f"--model.model_config={json.dumps(TINY)}"]
    config += ["--data=lightning_llm.ASRDataModule", f"--data.train={manifest}", f"--data.val={manifest}"]
    main(["prepare", *config, "--processes=1"])
    monkeypatch.setattr(ClipEncoder, "encode", lambda *_: pytest.fail("a shard was prepared again"))
    main(
        ["fit", *config, "--trainer.max_steps=1", f"--trainer.default_root_dir={tmp_path}", "--trainer.accelerator=cpu"]
    )
    assert (tmp_path / "model" / "model.safetensors").is_file()


@pytest.fixture
def hard(corpus, tmp_path):
    """Three clips, then one that is too long, one that is too short, one with no speech, and one that is cut."""
    hum = np.random.default_rng(0).normal(0, 0.0001, 16_000)
    sounds = {"long": speak("stop go " * 9, 0), "short": speak("go", 0)[4000:4800], "hum": hum, "cut": speak("go", 0)}
    for name, samples in sounds.items():
        write_audio(tmp_path / f"{name}.wav", samples)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "cut.wav").read_bytes()[:-4000])
    easy = [{"audio": str(corpus[0].parent / each["audio_path"]), "text": each["transcription"]} for each in corpus[1]]
    return [*easy[:3], *({"audio": f"{name}.wav", "text": "go up " * n + "no"} for n, name in enumerate(sounds))]


@pytest.mark.parametrize("way", ["val", "test", "own loader", "several windows"])
def test_the_words_of_clips_that_the_vad_or_a_limit_leaves_out_are_errors(run, hard, tmp_path, way):
    from torchmetrics.functional.text import char_error_rate, word_error_rate

    module, manifest = ASRModule(run[0]), write_jsonl(tmp_path / "m.jsonl", hard)
    options = {"vad": True, "max_clip_frames": 300, "normalize": "per_bin"}
    options |= {"window_size": "40KB"} if way == "several windows" else {}
    if way == "own loader":
        data = {"dataloaders": DataLoader(ASRDataset(manifest, module.tokenizer, **options), batch_size=None)}
    else:
        data = {"datamodule": ASRDataModule(val=manifest, test=manifest, **options)}
    (metrics,) = getattr(trainer(tmp_path), "test" if way == "test" else "validate")(module, **data, verbose=False)
    metrics = {name.partition("/")[2]: value for name, value in metrics.items()}
    heard = [*module.transcribe([record["audio"] for record in hard[:3]]), "", "", ""]
    said = [record["text"] for record in hard[:6]]
    assert metrics["wer"] == pytest.approx(float(word_error_rate(heard, said)))
    assert metrics["cer"] == pytest.approx(float(char_error_rate(heard, said)))
    assert metrics["missed_clips"] == 3


def test_a_cut_file_is_left_out_of_training_and_named(hard, tmp_path):
    report = ASRDataModule(write_jsonl(tmp_path / "m.jsonl", [hard[0], hard[-1]])).report()
    assert report["dropped"] == {"cut audio": 1}
    assert "m.jsonl:2: cut audio" in report["examples"]["cut audio"][0]
    assert "cut.wav" in report["examples"]["cut audio"][0]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_alphabet_has_the_characters_of_every_window_and_costs_no_decoding(corpus, tmp_path, monkeypatch, suffix):
    texts = ["go", "no", "go no", "Zoë!"]
    for number, text in enumerate(texts):
        record = {"Audio Path": [str(corpus[0].parent / corpus[1][number]["audio_path"])], "Transcript": [text]}
        write = {"jsonl": partial(DataFrame.to_json, orient="records", lines=True)}.get(suffix)
        (write or getattr(DataFrame, f"to_{suffix}"))(DataFrame(record), tmp_path / f"{number}.{suffix}")
    data = ASRDataModule(tmp_path, shuffle=False, window_size="15KB", lowercase=True, strip_punctuation=True)
    with monkeypatch.context() as patch:
        patch.setattr(ClipEncoder, "encode", lambda *_: pytest.fail("audio was decoded"))
        assert {symbol for symbol in data.tokenizer.get_vocab() if len(symbol) == 1} == set("gonzë ")
    rows = (row for batch in data.train_dataloader() for row in zip(batch["txt"], batch["txt_lengths"], strict=True))
    assert [data.tokenizer.decode(ids[:length]) for ids, length in rows] == [*texts[:3], "zoë"]


def test_a_run_of_several_windows_validates_after_its_clips_have_moved(tmp_path):
    def fit(folder, steps):
        data = ASRDataModule(tmp_path / folder, tokenizer="bytes", val_size=2, window_size="70KB", batch_frames=300)
        fitting = trainer(tmp_path / "run", max_steps=steps, callbacks=[RunFolder()])
        fitting.fit(ASRModule(model_config=TINY), datamodule=data)
        return {json.loads(line)["audio"] for line in (tmp_path / "run/samples.jsonl").read_text().splitlines()}

    write_clips(tmp_path / "here", 12)
    before = fit("here", 1)
    (tmp_path / "here").rename(tmp_path / "there")
    assert fit("there", 2) - before == {path.replace("/here/", "/there/") for path in before}
