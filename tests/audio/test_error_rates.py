import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_llm import ASRDataModule, ASRModule, Source
from lightning_llm.audio.error_rates import Normalizer, errors_of, rates_of, summed
from lightning_llm.demos.speech import speak
from tests.audio.clips import silence, write_audio
from tests.audio.models import ctc
from tests.harness.tiny import trainer, write_jsonl

SENTENCES = st.lists(st.sampled_from(["a", "b", "ab", "c"]), max_size=8).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_counts_and_rates_are_jiwers(pairs):
    said, heard = map(list, zip(*pairs, strict=True))
    counts, expected = summed(map(errors_of, said, heard)), jiwer.process_words(said, heard)
    for edit in ("substitutions", "deletions", "insertions"):
        assert counts[edit] == getattr(expected, edit)
    assert (rates_of(counts)["wer"], rates_of(counts)["cer"]) == pytest.approx((expected.wer, jiwer.cer(said, heard)))


def test_whispers_normalisers():
    text = "Mr. Brown's colour, [music] twenty-one pounds!"
    assert Normalizer("whisper_english", {"colour": "color"})(text) == "mister brown is color £21"
    assert Normalizer("whisper_basic")(text) == "mr brown s colour twenty one pounds"


def letters(text):
    return " ".join(text.replace("G", ""))


def test_a_normaliser_counts_for_each_clip_and_source_and_for_the_clips_left_out(tmp_path):
    sounds = {"a": speak("go", 0), "b": speak("red stop", 1), "quiet": silence(1)}
    paths = [write_audio(tmp_path / f"{name}.wav", samples) for name, samples in sounds.items()]
    said = ["GO", "RED STOP", "GO UP"]
    records = [{"audio": str(path), "text": text} for path, text in zip(paths, said, strict=True)]
    sources = [
        Source(write_jsonl(tmp_path / f"{n}.jsonl", own), name=n) for n, own in (("x", records[:1]), ("y", records[1:]))
    ]
    module = ASRModule(ctc(tmp_path / "model"), normalizer=f"{__name__}.letters")
    (metrics,) = trainer(tmp_path).validate(module, ASRDataModule(val=sources), verbose=False)
    said, heard = list(map(letters, said)), [" ".join(letters(text).split()) for text in module.transcribe(paths)]
    for prefix, part in {"val": slice(3), "val/x": slice(1), "val/y": slice(1, 3)}.items():
        expected = jiwer.process_words(said[part], heard[part])
        assert metrics[f"{prefix}/wer"] == pytest.approx(expected.wer)
        assert metrics[f"{prefix}/deletions"] == pytest.approx(expected.deletions / len(" ".join(said[part]).split()))
    for line, *pair in zip(trainer(tmp_path).predict(module, ASRDataModule(val=sources)), said, heard, strict=False):
        expected = jiwer.process_words(*pair)
        assert (line["wer"], line["substitutions"], line["insertions"]) == (
            expected.wer,
            expected.substitutions,
            expected.insertions,
        )
