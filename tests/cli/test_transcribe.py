"""The formats of `transcribe`, with a model whose random weights write many words."""

import json

import numpy as np
import pytest

from lightning_llm import ASRModule
from lightning_llm.audio.subtitles import cues_in
from lightning_llm.cli import main
from lightning_llm.demos.speech import speak
from tests.audio.clips import RATE, silence, write_audio
from tests.audio.models import MODELS
from tests.harness.tiny import write_jsonl


@pytest.fixture(scope="module", params=["whisper", "wav2vec2"])
def model(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp("model"))


@pytest.fixture
def talk(tmp_path):
    """Speech in the first two seconds and from the sixth on."""
    first = speak("open the door", 0)
    return str(
        write_audio(tmp_path / "talk.wav", np.concatenate([first, silence(6 - len(first) / RATE), speak("go", 1)]))
    )


def test_words_lie_in_order_within_their_segments_and_spell_them(model, talk, capsys):
    main(["transcribe", model, talk, "--words", "--max_seconds=3", "--beam_size=2"])
    segments = json.loads(capsys.readouterr().out)["segments"]
    assert [(segment["end"] < 2.5, segment["start"] > 5.8) for segment in segments] == [(True, False), (False, True)]
    for segment in segments:
        assert " ".join(word["text"] for word in segment["words"]) == segment["text"]
        times = [
            segment["start"],
            *(word[edge] for word in segment["words"] for edge in ("start", "end")),
            segment["end"],
        ]
        assert times == sorted(times)


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_subtitles_hold_the_words_at_their_times_and_replace_no_file(model, talk, form, tmp_path, capsys):
    stretches = [{"audio": talk, "start": 6}, {"audio": talk, "end": 2}]
    manifest = write_jsonl(tmp_path / "m.jsonl", stretches)
    (tmp_path / f"talk.{form}").write_text("Corrected by hand.")
    main(["transcribe", model, str(manifest), f"--format={form}", f"--output={tmp_path}"])
    assert (tmp_path / f"talk.{form}").read_text() == "Corrected by hand."
    cues = [cue for _, cue in cues_in((tmp_path / f"talk-2.{form}").read_text())]
    assert cues[0].start < 2 < 6 <= cues[-1].start
    capsys.readouterr()
    short = str(write_audio(tmp_path / "short.wav", speak("stop", 0)))
    main(["transcribe", model, short, f"--format={form}"])
    printed = "".join(cue.text for _, cue in cues_in(capsys.readouterr().out))
    assert printed.replace(" ", "").replace("\u2060", "") == ASRModule(model).transcribe([short])[0].replace(" ", "")
    with pytest.raises(SystemExit):
        main(["transcribe", model, short, talk, f"--format={form}"])
    assert "Add --output" in capsys.readouterr().err


def test_a_kaldi_folder_and_a_url_are_transcribed_as_their_files_are(model, server, tmp_path, capsys):
    path = write_audio(tmp_path / "a.wav", speak("stop", 0))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/wav.scp").write_text("u a.wav\n")
    (tmp_path / "data/text").write_text("u stop\n")
    server.publish(tmp_path)
    main(["transcribe", model, str(path), str(tmp_path / "data"), f"{server.url}/files/a.wav"])
    texts = [line.partition("\t")[2] for line in capsys.readouterr().out.splitlines()]
    assert texts == ASRModule(model).transcribe([path]) * 3
