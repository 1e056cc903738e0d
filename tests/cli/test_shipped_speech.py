"""The shipped speech configs, run as the docs say."""

import json
import time

import numpy as np
import pytest
from torchmetrics.functional.text import word_error_rate

from lightning_llm import ASRModule
from lightning_llm.cli import main
from lightning_llm.cli.init import shipped_configs
from lightning_llm.demos.speech import speak
from tests.audio.clips import RATE, silence, write_audio
from tests.harness.promises import metrics


@pytest.mark.slow
def test_the_demo_learns_and_transcribes_a_long_recording_by_its_pauses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["fit", f"--config={shipped_configs() / 'asr.yaml'}", "--trainer.accelerator=cpu"])
    assert metrics(tmp_path / "runs" / "asr")[-1]["val/wer"] < 0.1
    sentences = ["open the door", "go left and stop", "red light on", "slow down", "yes"] * 3
    parts = [np.append(speak(text, 5000 + seed), silence(0.6)) for seed, text in enumerate(sentences)]
    write_audio(tmp_path / "long.flac", np.concatenate(parts))
    capsys.readouterr()
    main(["transcribe", "runs/asr", "long.flac", "--json"])
    segments = json.loads(capsys.readouterr().out)["segments"]
    assert sum(segment["text"] == text for segment, text in zip(segments, sentences, strict=True)) >= 13
    starts = np.cumsum([0, *map(len, parts[:-1])]) / RATE
    np.testing.assert_allclose([segment["start"] for segment in segments], starts, atol=0.3)


@pytest.mark.slow
def test_the_librispeech_recipe_trains_on_the_corpus_as_it_unpacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for subset in ("train-clean-100", "dev-clean", "dev-other"):
        chapter = tmp_path / "LibriSpeech" / subset / "19" / "198"
        write_audio(chapter / "19-198-0000.flac", speak("open the door", 0))
        (chapter / "19-198.trans.txt").write_text("19-198-0000 OPEN THE DOOR\n")
    small = ["--trainer.max_steps=1", "--trainer.precision=32", "--data.batches_per_step=1", "--data.num_workers=0"]
    main(["fit", f"--config={shipped_configs() / 'recipes/librispeech.yaml'}", "--trainer.accelerator=cpu", *small])
    assert {"val/wer", "val/clean/wer", "val/other/wer"} <= metrics(tmp_path / "runs" / "librispeech")[-1].keys()


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_digits_recipe_reaches_5_percent_in_ten_minutes(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fsdd").symlink_to(real_data / "speech" / "fsdd")
    began = time.monotonic()
    main(["fit", f"--config={shipped_configs() / 'recipes/spoken_digits.yaml'}", "--trainer.accelerator=cpu"])
    seconds = time.monotonic() - began
    clips = [json.loads(line) for line in (tmp_path / "fsdd" / "test.jsonl").read_text().splitlines()]
    heard = ASRModule("runs/spoken_digits").transcribe([f"fsdd/{clip['audio_path']}" for clip in clips])
    rate = float(word_error_rate(heard, [clip["transcription"] for clip in clips]))
    held_out = metrics(tmp_path / "runs" / "spoken_digits")[-1]["val/wer"]
    print(f"WER {rate:.2%} on {len(clips)} test clips and {held_out:.2%} on those held out, after {seconds:.0f} s")
    assert len(clips) == 300
    assert rate <= 0.05
    assert seconds <= 600
