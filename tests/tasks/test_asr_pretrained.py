"""Whisper and the CTC models against transformers' own loss and `pipeline`, on tiny models with random weights."""

import json
from functools import partialmethod
from unittest.mock import patch

import jiwer
import pytest
import soundfile
import torch
import transformers as tf
from peft import PeftModel
from torch.utils.data import DataLoader

from lightning_llm import ASRDataModule, ASRDataset, ASRModule, RunFolder, UserError
from lightning_llm.audio.recordings import read_file
from lightning_llm.cli import main
from tests.audio.clips import write_clips
from tests.audio.models import CAPITALS, MODELS, ctc, whisper
from tests.harness.tiny import check_same_weights, exported, trainer, write_jsonl

EVERY_FAMILY = ["whisper", "wav2vec2", "w2v-bert"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    manifest, records = write_clips(tmp_path_factory.mktemp("speech"), 6)
    return (
        manifest,
        [str(manifest.parent / each["audio_path"]) for each in records],
        [r["transcription"] for r in records],
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: make(folder / name) for name, make in MODELS.items()}


def language_for(name):
    return {"language": "en"} if name == "whisper" else {}


def by_pipeline(folder, paths, **generate_kwargs):
    pipeline = tf.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    if pipeline.model.can_generate():
        generate_kwargs = {"generate_kwargs": {"max_new_tokens": 24} | generate_kwargs}
    # w2v-BERT's extractor pads an odd frame and masks it, and the pipeline would spell the output for that too.
    stacking = tf.SeamlessM4TFeatureExtractor
    with patch.object(stacking, "__call__", partialmethod(stacking.__call__, pad_to_multiple_of=None)):
        texts = [pipeline(soundfile.read(path, dtype="float32")[0], **generate_kwargs)["text"] for path in paths]
    return [" ".join(text.split()) for text in texts]


def own_loss(model, folder, paths, texts):
    """The model's own, a clip at a time, as a sum with its number of labels."""
    extractor, tokenizer = tf.AutoFeatureExtractor.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for path, text in zip(paths, texts, strict=True):
        inputs = extractor(read_file(path, 30), sampling_rate=16_000, return_tensors="pt")
        if model.can_generate():
            tokenizer.set_prefix_tokens("en", "transcribe")
            labels = tokenizer(f" {text}", return_tensors="pt").input_ids[:, 1:]
            total += model(**inputs, labels=labels).loss * labels.numel()
        else:
            labels, model.config.ctc_loss_reduction = tokenizer(text.upper(), return_tensors="pt").input_ids, "sum"
            total += model(**inputs, labels=labels).loss
        count += labels.numel()
    return total, count


def load(folder, **settings):
    kind = (
        tf.AutoModelForSpeechSeq2Seq if tf.AutoConfig.from_pretrained(folder).is_encoder_decoder else tf.AutoModelForCTC
    )
    return kind.from_pretrained(folder, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_validation_of_padded_batches_gives_the_loss_and_the_transcripts_of_single_clips(
    name, models, corpus, tmp_path
):
    manifest, paths, said = corpus
    module = ASRModule(models[name], num_samples=9, **language_for(name))
    (metrics,) = trainer(tmp_path).validate(module, datamodule=ASRDataModule(val=manifest), verbose=False)
    heard = by_pipeline(models[name], paths, **language_for(name))
    assert all(heard)
    assert {each["audio"]: each["transcript"] for each in module.samples()} == dict(zip(paths, heard, strict=True))
    assert module.transcribe(paths) == heard
    total, count = own_loss(load(models[name]), models[name], paths, said)
    assert metrics["val/loss"] == pytest.approx(total.item() / count, rel=1e-4)
    expected = jiwer.process_words(said if name == "whisper" else [text.upper() for text in said], heard)
    words = sum(len(text.split()) for text in said)
    assert metrics["val/wer"] == pytest.approx(expected.wer)
    for edit in ("substitutions", "deletions", "insertions"):
        assert metrics[f"val/{edit}"] == pytest.approx(getattr(expected, edit) / words)


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_a_step_is_one_on_the_models_own_loss(name, gradient_checkpointing, models, corpus, tmp_path):
    manifest, paths, said = corpus
    settings = vars(tf.AutoConfig.from_pretrained(models[name]))
    still = {key: 0.0 for key in settings if key.endswith(("dropout", "layerdrop"))} | {"apply_spec_augment": False}
    options = {"optimizer": "SGD", "learning_rate": 0.1, "model_kwargs": still, "freeze_feature_encoder": False}
    module = ASRModule(models[name], gradient_checkpointing=gradient_checkpointing, **options, **language_for(name))
    trainer(tmp_path, max_steps=1).fit(module, datamodule=ASRDataModule(manifest, batch_frames=700, batches_per_step=6))
    plain = load(models[name], **still).train()
    if name == "whisper":
        plain.model.encoder.embed_positions.requires_grad_(False)
    total, count = own_loss(plain, models[name], paths, said)
    (total / count).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    check_same_weights(module.model.state_dict(), plain.state_dict(), 2e-4)


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_run_resumes_exactly_and_every_way_to_its_model_hears_the_same(name, lora, models, corpus, tmp_path, capsys):
    def fit(folder, steps, seed):
        torch.manual_seed(seed)
        masks = {"time_masks": 1, "frequency_masks": 1} if name != "wav2vec2" else {}
        data = ASRDataModule(manifest, val=manifest, batch_frames=700, speeds=[0.9, 1.1], **masks)
        module = ASRModule(models[name], lora=lora, learning_rate=3e-3, **language_for(name))
        trainer(tmp_path / folder, max_steps=steps, callbacks=[RunFolder()]).fit(module, datamodule=data)
        return module

    manifest, paths, _ = corpus
    heard = fit("whole", 3, 0).transcribe(paths[:2])
    fit("broken", 1, 0)
    fit("broken", 3, 1)
    check_same_weights(exported(tmp_path / "broken/model"), exported(tmp_path / "whole/model"), 0)
    assert exported(tmp_path / "whole/model").keys() == load(models[name]).state_dict().keys() - {"proj_out.weight"}
    assert by_pipeline(tmp_path / "whole/model", paths[:2]) == heard
    assert "automatic-speech-recognition" in (tmp_path / "whole/model/README.md").read_text()
    restored = ASRModule.load_from_checkpoint(tmp_path / "whole/checkpoints/step-3.ckpt")
    assert restored.transcribe(paths[:2]) == heard
    main(["export", str(tmp_path / "whole"), str(tmp_path / "again"), *["--adapter"] * bool(lora)])
    # In wav2vec2 another method has the name of the one with which transformers loads an adapter.
    if lora and name == "wav2vec2":
        merged = PeftModel.from_pretrained(load(models[name]), tmp_path / "again").merge_and_unload()
        check_same_weights(merged.state_dict(), exported(tmp_path / "whole/model"))
    else:
        assert by_pipeline(tmp_path / "again", paths[:2]) == heard
    assert ASRModule(tmp_path / "again").transcribe(paths[:2]) == heard
    capsys.readouterr()
    main(["transcribe", str(tmp_path / "again"), *paths[:2], "--json"])
    assert [json.loads(line)["transcription"] for line in capsys.readouterr().out.splitlines()] == heard


def with_texts(corpus, folder, texts, **fields):
    records = [{"audio": path, "text": text} for path, text in zip(corpus[1], texts, strict=False)]
    return write_jsonl(
        folder / "m.jsonl", [each | {k: v[n] for k, v in fields.items()} for n, each in enumerate(records)]
    )


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("way", ["added", "chars", "no head"])
def test_a_ctc_model_gets_the_characters_of_its_data(way, lora, models, corpus, tmp_path):
    def fit(steps):
        module = ASRModule(start, lora=lora, learning_rate=1e-7)
        data = ASRDataModule(manifest, **({"tokenizer": "chars"} if way == "chars" else {}))
        trainer(tmp_path, max_steps=steps, callbacks=[RunFolder()]).fit(module, datamodule=data)
        return module

    manifest = with_texts(corpus, tmp_path, ["gö nö", "stop ü"])
    start = ctc(tmp_path / "base", has_head=False) if way == "no head" else models["wav2vec2"]
    fit(1)
    module = fit(2)
    vocabulary = tf.AutoTokenizer.from_pretrained(tmp_path / "model").get_vocab()
    symbols, head = sorted(vocabulary, key=vocabulary.get), exported(tmp_path / "model")["lm_head.weight"]
    assert len(head) == len(symbols)
    if way == "added":
        assert symbols == [*CAPITALS, "Ö", "Ü"]
        torch.testing.assert_close(head[:-2], load(start).lm_head.weight, atol=1e-5, rtol=0)
    else:
        assert symbols[5:] == list("gnopstöü")
    heard = module.transcribe(corpus[1][:1])
    checkpoint = tmp_path / "checkpoints/step-2.ckpt"
    assert ASRModule(tmp_path).transcribe(corpus[1][:1]) == heard
    assert ASRModule.load_from_checkpoint(checkpoint).transcribe(corpus[1][:1]) == heard
    fresh, data = ASRModule(start, lora=lora), ASRDataModule(corpus[0], val=manifest)
    trainer(tmp_path).validate(fresh, datamodule=data, ckpt_path=checkpoint, verbose=False)
    assert fresh.transcribe(corpus[1][:1]) == heard


def labels_of(module, manifest, tmp_path):
    data = ASRDataModule(manifest, shuffle=False)
    trainer(tmp_path, max_steps=1).fit(module, datamodule=data)
    (batch,) = data.train_dataloader()
    return [data.tokenizer.decode(ids[:n]) for ids, n in zip(batch["txt"], batch["txt_lengths"], strict=True)]


def test_whisper_takes_the_language_of_each_record_unless_one_is_set(models, corpus, tmp_path):
    manifest = with_texts(corpus, tmp_path, ["ja", "是", "go"], locale=["de-CH", "Chinese", "EN"])
    frame = "<|{}|><|transcribe|><|notimestamps|>{}<|endoftext|>".format
    module = ASRModule(models["whisper"])
    assert labels_of(module, manifest, tmp_path) == [frame("de", " ja"), frame("zh", "是"), frame("en", " go")]
    module = ASRModule(models["whisper"], language="German")
    assert labels_of(module, manifest, tmp_path)[2] == frame("de", " go")
    module.export(tmp_path / "german")
    assert labels_of(ASRModule(tmp_path / "german"), corpus[0], tmp_path)[0].startswith("<|de|>")
    english = ASRModule(whisper(tmp_path / "english", multilingual=False, bins=128))
    assert labels_of(english, manifest, tmp_path)[2] == "<|notimestamps|> go<|endoftext|>"


def test_without_a_language_whisper_detects_it_but_does_not_train(models, corpus, tmp_path):
    manifest, paths, _ = corpus
    module = ASRModule(models["whisper"], beam_size=1, num_samples=9)
    trainer(tmp_path).validate(module, datamodule=ASRDataModule(val=manifest), verbose=False)
    heard = by_pipeline(models["whisper"], paths, num_beams=1, task="transcribe")
    assert {each["audio"]: each["transcript"] for each in module.samples()} == dict(zip(paths, heard, strict=True))
    features = tf.AutoFeatureExtractor.from_pretrained(models["whisper"])(
        soundfile.read(paths[0])[0], return_tensors="pt"
    )
    detected = module.tokenizer.decode(load(models["whisper"]).detect_language(features.input_features))
    one = with_texts(corpus, tmp_path, ["-"])
    losses = {
        language: trainer(tmp_path).validate(ASRModule(models["whisper"], language=language), ASRDataModule(val=one))
        for language in (None, "<|en|>", "<|zh|>", "<|de|>")
    }
    assert [name for name in losses if losses[name] == losses[None]] == [None, detected]
    with pytest.raises(UserError, match=r"manifest.jsonl:1.*no language.*Set the module's language"):
        trainer(tmp_path, max_steps=1).fit(module, datamodule=ASRDataModule(manifest))


def test_whisper_leaves_out_what_it_has_no_room_for_and_its_batches_count_the_padding(models, corpus, tmp_path):
    soundfile.write(tmp_path / "long.wav", soundfile.read(corpus[1][0])[0].repeat(8), 16_000)
    records = [{"audio": path, "text": "go"} for path in (*corpus[1], "long.wav")]
    manifest = write_jsonl(tmp_path / "m.jsonl", [*records, {"audio": corpus[1][0], "text": "go " * 9}])
    dataset = ASRDataset(manifest, model=(module := ASRModule(models["whisper"], language="en")), batch_frames=1000)
    assert dataset.stats.dropped == {"too long": 1, "transcript too long": 1}
    assert [len(batch["waveforms"]) for batch in dataset] == [3, 3]
    fitting = trainer(tmp_path, max_epochs=1)
    fitting.fit(module, DataLoader(dataset, batch_size=None))
    assert fitting.global_step == 2


@pytest.mark.parametrize(
    ("name", "options", "trained"),
    [
        ("whisper", {"freeze_encoder": True}, {"decoder"}),
        ("whisper", {"freeze_encoder": True, "lora": True}, {"decoder"}),
        ("whisper", {"quantize": "8bit"}, {"encoder", "decoder"}),
        ("wav2vec2", {}, {"masked_spec_embed", "feature_projection", "encoder", "weight", "bias"}),
        ("wav2vec2", {"freeze_encoder": True}, {"weight", "bias"}),
    ],
)
def test_only_what_is_not_frozen_trains(name, options, trained, models, corpus, tmp_path):
    module = ASRModule(models[name], learning_rate=0.01, **options, **language_for(name))
    trainer(tmp_path, max_steps=2, callbacks=[RunFolder()]).fit(module, datamodule=ASRDataModule(corpus[0]))
    before, after = load(models[name]).state_dict(), exported(tmp_path / "model")
    assert {key.split(".")[1] for key, weight in after.items() if not weight.equal(before[key])} == trained
    ASRModule.load_from_checkpoint(tmp_path / "checkpoints/step-2.ckpt").export(tmp_path / "restored")
    check_same_weights(exported(tmp_path / "restored"), after, 0)


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_gives_about_the_same_loss(name, precision, models, corpus, tmp_path):
    def loss(precision):
        module, data = ASRModule(models[name], beam_size=1, **language_for(name)), ASRDataModule(val=corpus[0])
        return trainer(tmp_path, precision=precision).validate(module, datamodule=data, verbose=False)[0]["val/loss"]

    assert loss(precision) == pytest.approx(loss("32-true"), rel=0.05)


@pytest.mark.parametrize(
    ("name", "model", "data", "message"),
    [
        ("whisper", {"language": "Germn"}, {}, "is not one that Whisper knows. Did you mean german"),
        ("whisper", {"language": "en"}, {"tokenizer": "chars"}, "Whisper needs its own tokenizer"),
        ("whisper", {"language": "en"}, {"batch_frames": 200}, "pads each clip to 298 frames"),
        ("whisper", {"language": "en"}, {"cache_features": True}, "cache_features is set, but a pretrained model"),
        ("wav2vec2", {"language": "en"}, {}, "only Whisper takes one"),
        ("wav2vec2", {}, {"tokenizer": "bytes"}, "needs a Wav2Vec2CTCTokenizer"),
        ("wav2vec2", {}, {"time_masks": 2}, "Set mask_time_prob"),
        ("wav2vec2", {"normalizer": "whisper_englsh"}, {}, "Did you mean whisper_english"),
        (None, {"lora": True}, {}, "lora belongs to pretrained models"),
    ],
)
def test_what_does_not_suit_a_model_is_refused_by_name(name, model, data, message, models, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, max_steps=1).fit(
            ASRModule(models.get(name), **model), datamodule=ASRDataModule(corpus[0], **data)
        )


def test_a_checkpoint_of_the_conformer_and_one_of_whisper_do_not_resume_each_other(models, corpus, tmp_path):
    modules = {
        "own": lambda: ASRModule(model_config={"num_layers": 1}),
        "whisper": lambda: ASRModule(models["whisper"], language="en"),
    }
    for name, other in (("own", "whisper"), ("whisper", "own")):
        fitting = trainer(tmp_path / name, max_steps=1, callbacks=[RunFolder()])
        fitting.fit(modules[name](), datamodule=ASRDataModule(corpus[0]))
        with pytest.raises(UserError, match=r"another kind of model|cannot resume"):
            trainer(tmp_path / name, max_steps=2, callbacks=[RunFolder()]).fit(
                modules[other](), datamodule=ASRDataModule(corpus[0])
            )


def test_one_datamodule_serves_one_model_after_another(models, corpus, tmp_path):
    def validate(name, data):
        module = ASRModule(models[name], beam_size=1, **language_for(name))
        return trainer(tmp_path).validate(module, data, verbose=False)

    shared = ASRDataModule(val=corpus[0])
    for name in EVERY_FAMILY:
        assert validate(name, shared) == validate(name, ASRDataModule(val=corpus[0]))
    with pytest.raises(UserError, match="give ASRDataset the module as model"):
        trainer(tmp_path).validate(ASRModule(models["wav2vec2"]), DataLoader(ASRDataset(corpus[0]), batch_size=None))


def test_whispers_spellings_go_into_its_checkpoints_and_exports(models, corpus, tmp_path, loopback_only):
    module = ASRModule(models["whisper"], language="en", normalizer="whisper_english")
    trainer(tmp_path, max_steps=1, callbacks=[RunFolder()]).fit(module, ASRDataModule(corpus[0]))
    restored = ASRModule.load_from_checkpoint(tmp_path / "checkpoints/step-1.ckpt")
    assert restored.settings_for_data()["speech"].normalizer("Colour!") == "color"
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "model").normalize("Colour!").strip() == "color"
