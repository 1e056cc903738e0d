import json
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from lightning_llm import ASRDataModule, ASRDataset
from lightning_llm.audio import clips, reading
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.reading import AudioReader, Clip
from lightning_llm.demos.speech import speak
from lightning_llm.errors import UserError
from tests.audio.clips import RATE, by_clip, encoded, silence, write_audio, write_clips
from tests.harness.tiny import write_jsonl

AUGMENTED = {"speeds": [0.9, 1.0, 1.1], "frequency_masks": 2, "time_masks": 2}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("speech"), 40)


@pytest.fixture
def manifest(corpus):
    return corpus[0]


def check_equal(ours, theirs):
    for batch, expected in zip(ours, theirs, strict=True):
        assert list(batch["audio_paths"]) == list(expected["audio_paths"])
        assert torch.equal(batch["mel"], expected["mel"])


def test_a_batch_holds_torchaudios_fbank_and_the_text_of_each_clip_with_zeros_after(corpus):
    from torchaudio.compliance.kaldi import fbank

    manifest, records = corpus
    texts = {str(manifest.parent / record["audio_path"]): record["transcription"] for record in records}
    dataset = ASRDataset(manifest, batch_frames=1500)
    for batch in dataset:
        assert (batch["mel"].shape[1] + batch["txt"].shape[1]) * len(batch["mel"]) <= 1500
        for row, path in enumerate(batch["audio_paths"]):
            expected = fbank(torch.tensor(soundfile.read(path, dtype="int16")[0])[None].float(), num_mel_bins=80)
            frames, labels = batch["mel_lengths"][row], batch["txt_lengths"][row]
            torch.testing.assert_close(batch["mel"][row, :frames], expected, atol=1e-3, rtol=0)
            assert batch["txt"][row, :labels].tolist() == dataset.tokenizer.encode(texts.pop(path))
            assert not batch["mel"][row, frames:].any()
            assert not batch["txt"][row, labels:].any()
    assert not texts


@pytest.mark.parametrize(("world_size", "window_size"), [(2, "1GB"), (3, "200KB"), (7, "200KB"), (50, "1GB")])
def test_ranks_get_as_many_batches_each_and_no_clip_is_lost_or_repeated(corpus, world_size, window_size):
    manifest, records = corpus
    options = {"batch_frames": 700, "world_size": world_size, "window_size": window_size, "alphabet": "degnoprstu"}
    ranks = [list(ASRDataset(manifest, rank=rank, **options)) for rank in range(world_size)]
    assert len({len(batches) for batches in ranks}) == 1
    seen = Counter(path for batches in ranks for batch in batches for path in batch["audio_paths"] if path)
    assert seen == Counter(str(manifest.parent / record["audio_path"]) for record in records)
    fillers = [batch for batches in ranks for batch in batches if batch["audio_paths"] == [""]]
    assert not any(batch["targets"] or batch["txt_lengths"].any() or batch["mel"].any() for batch in fillers)


def test_workers_change_nothing_and_each_epoch_has_its_own_order_and_masks(manifest):
    dataset = ASRDataset(manifest, vad=True, batch_frames=700, **AUGMENTED)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    first = list(dataset)
    check_equal(loader, first)
    dataset.set_epoch(1)
    second = list(dataset)
    check_equal(loader, second)
    assert list(by_clip(first)) != list(by_clip(second))
    assert not any(torch.equal(mel, by_clip(second)[path]) for path, mel in by_clip(first).items())


def test_preparing_on_several_threads_changes_nothing(manifest, monkeypatch, tmp_path):
    expected = list(ASRDataset(manifest, vad=True))
    monkeypatch.setattr(clips, "FRAMES_WORTH_THREADS", 0)
    monkeypatch.setattr(clips, "_CLIPS_A_TASK", 3)
    check_equal(ASRDataset(manifest, vad=True, cache_dir=tmp_path), expected)


def test_a_dataset_survives_the_pickling_that_spawned_workers_need(manifest):
    dataset = ASRDataset(manifest, vad=True, cache_features=True)
    check_equal(pickle.loads(pickle.dumps(dataset)), dataset)


def test_with_the_feature_cache_a_later_epoch_decodes_nothing_and_changes_nothing(manifest, monkeypatch, tmp_path):
    options = {"vad": True, "normalize": "per_bin", "batch_frames": 700, "cache_dir": tmp_path, **AUGMENTED}
    expected = list(ASRDataset(manifest, **options))
    check_equal(ASRDataset(manifest, cache_features=True, **options), expected)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "open_decoder", lambda audio: pytest.fail("a clip was decoded"))
        check_equal(ASRDataset(manifest, cache_features=True, **options), expected)
    for entry in tmp_path.rglob("*.arrow"):
        entry.write_bytes(entry.read_bytes()[:-100])
    check_equal(ASRDataset(manifest, cache_features=True, **options), expected)


def test_the_feature_cache_stays_under_the_limit(manifest, tmp_path):
    expected = list(ASRDataset(manifest))
    assert sum(mel.nbytes for mel in by_clip(expected).values()) > 1e6
    check_equal(ASRDataset(manifest, cache_features=True, cache_dir=tmp_path, cache_limit="400KB"), expected)
    assert 2e5 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 4e5


@pytest.mark.parametrize(("features", "hop"), [("kaldi", 160), ("slaney", 256)])
@pytest.mark.parametrize("speed", [0.5, 0.9, 1.25])
def test_a_clip_lasts_as_long_as_its_speed_says_and_the_budget_holds(manifest, features, hop, speed):
    batches = list(ASRDataset(manifest, features=features, speeds=[speed], batch_frames=900))
    assert all((batch["mel"].shape[1] + batch["txt"].shape[1]) * len(batch["mel"]) <= 900 for batch in batches)
    for path, mel in by_clip(batches).items():
        assert len(mel) == pytest.approx(soundfile.info(path).frames / speed / hop, abs=2.6)


def test_a_faster_speed_never_leaves_ctc_too_few_frames(tmp_path):
    write_audio(tmp_path / "a.wav", speak("stop and go", 0)[: 400 + 80 * 160])
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": ("go" * 11)[:21]}])
    assert next(iter(ASRDataset(manifest, speeds=[1.1], ctc_subsampling=4)))["mel_lengths"].tolist() == [81]
    assert next(iter(ASRDataset(manifest, speeds=[1.1])))["mel_lengths"].tolist() == [73]


def test_spec_augment_masks_whole_bands_within_its_limits_and_only_in_training(manifest):
    plain = by_clip(ASRDataset(manifest, normalize="per_bin"))
    options = {"frequency_masks": 1, "frequency_mask_bins": 9, "time_masks": 1, "time_mask_share": 0.2}
    widest = 0
    for path, mel in by_clip(ASRDataModule(manifest, **options).train_dataloader()).items():
        masked = mel != plain[path]
        bins, frames = masked.all(dim=0), masked.all(dim=1)
        assert torch.equal(masked, bins | frames[:, None])
        assert frames.sum() <= 0.2 * len(mel)
        assert (mel[masked].abs() < 1e-3).all()
        widest = max(widest, int(bins.sum()))
    assert widest == 9
    validation = by_clip(ASRDataModule(manifest, val=manifest, speeds=[0.9], **options).val_dataloader())
    torch.testing.assert_close(validation, plain, atol=0, rtol=0)


def test_the_vad_trims_silence_and_pauses_out_of_a_clip(tmp_path):
    word = speak("green", 0)
    write_audio(tmp_path / "a.wav", np.concatenate([silence(2), word, silence(3), word, silence(2)]))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "green green"}])
    settings = [{}, {"vad": True, "max_clip_frames": 600}, {"vad": True, "max_pause": 1.0}]
    whole, trimmed, tight = (int(next(iter(ASRDataset(manifest, **options)))["mel_lengths"]) for options in settings)
    assert 380 < whole - trimmed < 460
    assert 280 < trimmed - tight < 360


@pytest.mark.parametrize("tokenizer", ["chars", "bytes"])
def test_text_is_folded_and_framed_as_asked(tmp_path, tokenizer):
    write_audio(tmp_path / "a.wav", speak("stop and go", 0))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "“Don’t—go,”  Zoe\u0301! 好，吗"}])
    dataset = ASRDataset(manifest, tokenizer, lowercase=True, strip_punctuation=True, add_eos=True)
    (batch,) = dataset
    assert dataset.tokenizer.decode(batch["txt"][0]) == "don't go zoé 好吗</s>"
    assert batch["transcripts"] == ["don't go zoé 好吗"]


def test_stripping_punctuation_keeps_the_vowel_signs_of_indic_scripts():
    assert Folding(strip_punctuation=True)("नमस्ते, दुनिया।") == "नमस्ते दुनिया"


def test_a_validation_set_shares_the_training_alphabet_and_counts_what_it_lacks(manifest, tmp_path):
    write_audio(tmp_path / "a.wav", speak("go", 0))
    other = write_jsonl(tmp_path / "m.jsonl", [{"audio": "a.wav", "text": "go ß"}])
    tokenizer = ASRDataset(manifest, add_bos=True).tokenizer
    assert tokenizer.decode(next(iter(ASRDataset(other, tokenizer, add_bos=True)))["txt"][0]) == "<s>go <unk>"
    (batch,) = ASRDataModule(manifest, val=other, add_bos=True).val_dataloader()
    assert tokenizer.decode(batch["txt"][0]) == "<s>go <unk>"
    assert ASRDataModule(other, alphabet="go").report()["changed"] == {"unknown token": 1}


def test_real_sentences_need_at_most_2_percent_padding_and_fill_90_percent_of_the_budget(real_data, tmp_path):
    folder = real_data / "speech" / "sentences"
    records = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    records = [record | {"audio_path": str(folder / record["audio_path"])} for record in records]
    batches = list(ASRDataset(write_jsonl(tmp_path / "m.jsonl", records * 9), cache_features=True))
    assert sum(len(batch["mel"]) for batch in batches) == 9 * len(records)
    assert sum(b["mel_lengths"].sum() for b in batches) >= 0.98 * sum(b["mel"][..., 0].numel() for b in batches)
    assert np.mean([(b["mel"].shape[1] + b["txt"].shape[1]) * len(b["mel"]) for b in batches]) >= 0.9 * 16_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "mfcc"}, "not one of kaldi, slaney"),
        ({"max_pause": 1.0}, "Turn vad on"),
        ({"speeds": [90, 110]}, "from 0.5 to 2"),
        ({"time_mask_share": 5}, "time_mask_share is 5"),
        ({"min_clip_frames": 600, "max_clip_frames": 500}, "above max_clip_frames"),
        ({"tokenizer": "bytes", "add_bos": True}, "no BOS token"),
        ({"tokenizer": "bytes", "alphabet": "ab"}, "alphabet belongs to the chars tokenizer"),
        ({"batch_frames": 20}, "too long for a batch"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(manifest, options, message):
    with pytest.raises(UserError, match=message):
        ASRDataset(manifest, **options)


@pytest.mark.slow
def test_the_dataset_does_not_import_lightning(manifest):
    program = (
        "import sys; from lightning_llm import ASRDataset; list(ASRDataset(sys.argv[1], vad=True));"
        "assert 'lightning' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program, manifest], timeout=120).returncode == 0


def test_without_the_extra_the_message_names_it():
    program = "import sys; sys.modules['soxr'] = None; import lightning_llm.audio"
    refused = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert 'Speech needs soxr. Install the extra: pip install "lightning-llm[speech]"' in refused.stderr


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_holds_the_samples_that_libsndfile_reads_on_any_number_of_threads(tmp_path, monkeypatch, threads):
    signal = np.tile(speak("open the door", 0), 20)
    forms = [(RATE, "PCM_16", 1), (22_050, "PCM_16", 1), (RATE, "PCM_24", 1), (RATE, "PCM_16", 2), (RATE, "PCM_S8", 1)]
    contents = [encoded(np.stack([signal] * n, 1), rate, "FLAC", subtype) for rate, subtype, n in forms]
    for number, content in enumerate([*contents, encoded(signal[:50_000], format="FLAC") * 2]):
        (tmp_path / f"{number}.flac").write_bytes(content)
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": f"{number}.flac", "text": "go"} for number in range(6)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    (batch,) = ASRDataset(manifest, features_on_device=True, batch_frames=30_000)
    assert len(batch["audio_paths"]) == 6
    for path, waveform, length in zip(batch["audio_paths"], batch["waveforms"], batch["waveform_lengths"], strict=True):
        with AudioReader() as reader:
            assert np.array_equal(waveform[:length], reader.read(Clip(path), 60))
