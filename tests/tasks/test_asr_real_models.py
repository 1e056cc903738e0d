"""whisper-tiny and wav2vec2-base-960h on real speech."""

import json
from itertools import pairwise

import jiwer
import numpy as np
import pytest
import torch
import transformers as tf

from lightning_llm import ASRDataModule, ASRModule
from lightning_llm.audio.recordings import read_file
from lightning_llm.audio.subtitles import cues_in
from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from tests.audio.clips import RATE, silence, write_audio
from tests.harness.promises import metrics
from tests.harness.tiny import trainer, write_jsonl
from tests.tasks.test_asr_pretrained import own_loss

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
pytestmark = pytest.mark.acceptance


def records_of(manifest):
    records = map(json.loads, manifest.read_text().splitlines())
    return [each | {"audio_path": str(manifest.parent / each["audio_path"])} for each in records]


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC2])
def test_validation_gives_the_pipelines_transcripts_jiwers_rate_and_the_models_own_loss(name, real_data, tmp_path):
    manifest, language = real_data / "speech/sentences/manifest.jsonl", {"language": "en"} if name == WHISPER else {}
    paths, said = zip(*((each["audio_path"], each["transcription"]) for each in records_of(manifest)), strict=True)
    module = ASRModule(name, normalizer="whisper_english", num_samples=1000, **language)
    (found,) = trainer(tmp_path).validate(module, ASRDataModule(val=manifest, batch_frames=6400), verbose=False)
    pipeline = tf.pipeline("automatic-speech-recognition", name, device="cpu")
    heard = [" ".join(pipeline(read_file(path, 30), **language)["text"].split()) for path in paths]
    normalize = tf.AutoTokenizer.from_pretrained(WHISPER).normalize
    rate = jiwer.wer(list(map(normalize, said)), list(map(normalize, heard)))
    with torch.no_grad():
        total, count = own_loss(pipeline.model, name, paths, said)
    print(f"{name}: WER {found['val/wer']:.4%} and {rate:.4%}, loss {found['val/loss']:.6f} and {total / count:.6f}")
    assert {each["audio"]: each["transcript"] for each in module.samples()} == dict(zip(paths, heard, strict=True))
    assert found["val/wer"] == pytest.approx(rate)
    assert found["val/loss"] == pytest.approx(float(total / count), rel=1e-4)


def test_the_recipe_halves_whispers_errors_on_a_speaker_whom_it_has_not_heard(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = [each for name in ("train", "test") for each in records_of(real_data / f"speech/fsdd/{name}.jsonl")]
    sixth = [each for each in clips if "_george_" in each["audio_path"]]
    write_jsonl(tmp_path / "fsdd/five_speakers.jsonl", [each for each in clips if each not in sixth])
    write_jsonl(tmp_path / "fsdd/sixth_speaker.jsonl", [each for each in sixth if each["audio_path"][-6] == "_"])
    untrained = ASRModule(WHISPER, language="en", normalizer="whisper_english", beam_size=1, num_samples=100)
    (before,) = trainer(tmp_path).validate(untrained, ASRDataModule(val="fsdd/sixth_speaker.jsonl"), verbose=False)
    main(["fit", f"--config={shipped_configs() / 'recipes/whisper_digits.yaml'}", "--trainer.accelerator=cpu"])
    after = metrics(tmp_path / "runs/whisper_digits")[-1]
    print(f"On {len(untrained.samples())} clips, before: {before}\nafter: {after}")
    assert len(untrained.samples()) == 100
    assert after["val/wer"] <= before["val/wer"] / 2
    # A few transcripts that run on could make up most of the rate, so the clips that are wrong must halve too.
    wrong = [each["val/substitutions"] + each["val/deletions"] for each in (before, after)]
    assert wrong[1] <= wrong[0] / 2


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC2])
def test_the_subtitles_of_a_long_recording_lie_where_its_sentences_do(name, real_data, tmp_path, capsys):
    records = records_of(real_data / "speech/sentences/manifest.jsonl")[:24:4]
    parts = [np.append(read_file(each["audio_path"], 30), silence(1.5)) for each in records]
    edges = np.cumsum([0, *map(len, parts)]) / RATE
    main(["transcribe", name, str(write_audio(tmp_path / "talk.flac", np.concatenate(parts))), "--format=srt"])
    cues = [cue for _, cue in cues_in(capsys.readouterr().out)]
    within = [[cue.text for cue in cues if a <= (cue.start + cue.end) / 2 < b] for a, b in pairwise(edges)]
    normalize = tf.AutoTokenizer.from_pretrained(WHISPER).normalize
    rate = jiwer.wer(
        [normalize(each["transcription"]) for each in records], [normalize(" ".join(own)) for own in within]
    )
    print(f"{name}: {edges[-1]:.0f} s, {len(cues)} cues, WER {rate:.1%} sentence by sentence")
    assert edges[-1] > 30
    assert rate < 0.1


@pytest.mark.parametrize(("name", "tolerance"), [(WHISPER, 0.1), (WAV2VEC2, 0.001)])
def test_words_have_the_times_that_the_pipeline_gives(name, tolerance, real_data):
    paths = [each["audio_path"] for each in records_of(real_data / "speech/sentences/manifest.jsonl")[:3]]
    pipeline, gaps = tf.pipeline("automatic-speech-recognition", name, device="cpu"), []
    for path, (segment,) in zip(paths, ASRModule(name, beam_size=1).transcribe_with_times(paths), strict=True):
        chunks = pipeline(read_file(path, 30), return_timestamps="word")["chunks"]
        theirs = {chunk["text"].strip(): chunk["timestamp"] for chunk in reversed(chunks)}
        ours = {word.text.strip(): word[:2] for word in reversed(segment.words)}
        gaps += [np.abs(np.subtract(ours[word], theirs[word])).max() for word in ours.keys() & theirs.keys()]
    print(f"{name}: {len(gaps)} words, median gap {np.median(gaps):.3f} s, 90% within {np.quantile(gaps, 0.9):.3f} s")
    assert len(gaps) > 30
    assert np.median(gaps) <= tolerance
