"""How long 1,000 hours take to give their first batch, with no setting and an empty cache."""

import json
import time

import pytest
import soundfile

from lightning_llm import ASRDataModule

HOURS = 1000


def librispeech(folder, clips):
    for chapter in range(0, len(clips), 50):
        (own := folder / str(chapter)).mkdir()
        lines = []
        for number, (path, text, _) in enumerate(clips[chapter : chapter + 50]):
            (own / f"{chapter}-{number}.flac").symlink_to(path)
            lines.append(f"{chapter}-{number} {text}\n")
        (own / f"{chapter}.trans.txt").write_text("".join(lines))


def beside(folder, clips):
    for number, (path, text, _) in enumerate(clips):
        (own := folder / str(number // 1000)).mkdir(exist_ok=True)
        (own / f"{number}.flac").symlink_to(path)
        (own / f"{number}.txt").write_text(text)


def kaldi(folder, clips):
    (folder / "text").write_text("".join(f"u{n} {text}\n" for n, (_, text, _) in enumerate(clips)))
    (folder / "wav.scp").write_text("".join(f"u{n} {path}\n" for n, (path, _, _) in enumerate(clips)))


def manifest(folder, clips):
    (folder / "m.jsonl").write_text("\n".join(json.dumps({"audio": path, "text": text}) for path, text, _ in clips))


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", [manifest, kaldi, librispeech, beside])
def test_a_window_of_a_thousand_hours_holds_about_nine(layout, real_data, tmp_path):
    """The clips are those of `sentences`, over and over."""
    source = real_data / "speech" / "sentences"
    records = map(json.loads, (source / "manifest.jsonl").read_text().splitlines())
    clips = [(str(source / each["audio_path"]), each["transcription"]) for each in records]
    clips = [(path, text, soundfile.info(path).duration) for path, text in clips]
    (folder := tmp_path / "corpus").mkdir()
    layout(folder, clips := clips * round(HOURS * 3600 / sum(seconds for *_, seconds in clips)))
    began = time.perf_counter()
    batches = iter(ASRDataModule(folder).train_dataloader())
    hours = next(batches)["batch_info"].micro_batch.window.lengths.sum() / 100 / 3600
    print(
        f"{layout.__name__}: {len(clips):,} clips, {hours:.1f} hours in a window, {time.perf_counter() - began:.0f} s"
    )
    assert 0.5 < hours < 12
