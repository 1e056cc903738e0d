"""Every form of one set of clips gives the same batches, and every bad clip is counted."""

import io
import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from lightning_llm import ASRDataModule, ASRDataset, ASRModule, Source
from lightning_llm.audio.manifests import Entry, locate
from lightning_llm.data.encoding import Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.demos.speech import speak
from lightning_llm.errors import UserError
from tests.audio.clips import RATE, TINY, by_clip, encoded, silence, write_audio, write_clips
from tests.harness.servers import Server
from tests.harness.tiny import trainer, write_jsonl


@pytest.fixture
def clips(tmp_path):
    """Each clip's path and text, of the manifest `manifest.jsonl`."""
    return [tuple(record.values()) for record in write_clips(tmp_path, 8)[1]]


def check_same_batches(source, manifest, **options):
    ours, theirs = (list(ASRDataset(one, shuffle=False, batch_frames=600, **options)) for one in (source, manifest))
    assert sum(len(batch["mel"]) for batch in theirs) == 8
    for batch, expected in zip(ours, theirs, strict=True):
        assert torch.equal(batch["mel"], expected["mel"])
        assert torch.equal(batch["txt"], expected["txt"])


def table(header, row):
    return lambda clips: header + "".join(row.format(path=path, text=text, name=path[6:]) for path, text in clips)


FORMS = {
    "nemo.jsonl": table("", '{{"audio_filepath": "{path}", "text": "{text}", "duration": 0.2}}\n'),
    "wenet.jsonl": table("", '{{"key": "k", "wav": "{path}", "txt": "{text}"}}\n'),
    "windows.jsonl": table("\ufeff", '{{" Audio_Path": "audio\\\\{name}", "TRANSCRIPTION": " {text} "}}\r\n'),
    "plain.csv": table("audio_path,transcription\n", "{path},{text}\n"),
    "excel.CSV": table("\ufeffMy clips;;\r\n;;\r\nText;Audio Path;Offset\r\n", '"{text}";{path};0,0\r\n'),
    "plain.tsv": table("client\tpath\tsentence\n", "c\t{path}\t{text}\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_kind_of_manifest_gives_the_same_batches(tmp_path, clips, name):
    (tmp_path / name).write_text(FORMS[name](clips), newline="")
    check_same_batches(tmp_path / name, tmp_path / "manifest.jsonl")


def test_common_voice_and_librispeech_are_read_as_they_unpack(tmp_path, clips):
    shutil.copytree(tmp_path / "audio", tmp_path / "voice" / "clips")
    (tmp_path / "voice" / "train.tsv").write_text(table("path\tsentence\n", "{name}\t{text}\n")(clips))
    check_same_batches(tmp_path / "voice" / "train.tsv", tmp_path / "manifest.jsonl")
    for number, (path, _) in enumerate(clips):
        write_audio(tmp_path / "19" / f"19-{number}.flac", soundfile.read(tmp_path / path, dtype="int16")[0])
    listing = tmp_path / "19" / "19.trans.txt"
    listing.write_text("".join(f"19-{number} {text.upper()}\n" for number, (_, text) in enumerate(clips)))
    check_same_batches(Source(listing, sample_by="line"), tmp_path / "manifest.jsonl", lowercase=True)
    with pytest.raises(UserError, match="Set sample_by to line"):
        ASRDataset(listing.rename(listing.with_name("list.txt")))


@pytest.mark.parametrize("fields", [("offset", "duration"), ("start", "end")])
def test_stretches_of_a_long_recording_equal_the_clips_that_it_was_made_of(tmp_path, clips, fields):
    parts = [soundfile.read(tmp_path / path, dtype="int16")[0] for path, _ in clips]
    write_audio(tmp_path / "long.flac", np.concatenate(parts))
    edges = np.cumsum([0, *map(len, parts)]) / RATE
    records = [
        {"audio": "long.flac", "text": text, fields[0]: start, fields[1]: end - start * (fields[1] == "duration")}
        for (_, text), start, end in zip(clips, edges.tolist(), edges[1:].tolist(), strict=False)
    ]
    check_same_batches(write_jsonl(tmp_path / "long.jsonl", records), tmp_path / "manifest.jsonl", vad=True)


def test_a_duration_that_the_audio_does_not_have_is_reported(tmp_path, clips):
    (path, _), *_ = clips
    true = soundfile.info(tmp_path / path).duration
    times = [{"duration": round(true, 1)}, {"duration": true / 2}, {"offset": 0.3, "duration": true}, {}]
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio": path, "text": "go"} | fields for fields in times])
    assert ASRDataModule(manifest).report()["changed"] == {"not of the stated duration": 2}


def write_shards(folder, clips):
    """The clips as Parquet files and as tar files, four to a file, with their audio inside."""
    for number in range(len(clips) // 4):
        part = clips[4 * number : 4 * number + 4]
        rows = [{"audio": {"bytes": (folder / path).read_bytes(), "path": path}, "text": text} for path, text in part]
        parquet.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet")
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for path, text in part:
                tar.add(folder / path, path)
                member = tarfile.TarInfo(path.replace(".wav", ".txt"))
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))


@pytest.mark.parametrize("shards", ["*.parquet", "*.tar"])
def test_audio_inside_shards_gives_the_same_batches(tmp_path, clips, shards):
    write_shards(tmp_path, clips)
    check_same_batches(tmp_path / shards, tmp_path / "manifest.jsonl", vad=True)


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["*.parquet", "*.tar"])
def test_remote_shards_rotate_through_a_small_cache_and_give_the_batches_of_local_ones(tmp_path, shards):
    write_shards(tmp_path, [tuple(record.values()) for record in write_clips(tmp_path, 80)[1]])
    files = {path.name: path.read_bytes() for path in sorted(tmp_path.glob(shards), key=lambda path: int(path.stem))}
    size, cache = sum(map(len, files.values())), tmp_path / "cache"
    options = {"vad": True, "window_size": size // 12, "batch_frames": 500, "cache_limit": size * 2 // 3}
    with Server() as server:
        server.commit(files)
        remote = ASRDataset(server.urls(), cache_dir=cache, **options)
        for batch, expected in zip(remote, ASRDataset(tmp_path / shards, **options), strict=True):
            assert torch.equal(batch["mel"], expected["mel"])
            assert torch.equal(batch["txt"], expected["txt"])
            assert sum(entry.stat().st_size for entry in os.scandir(cache / "v1" / "entries")) <= size * 2 // 3
        server.shutdown()
    assert server.downloads.keys() == files.keys()


def test_nothing_is_written_beside_the_users_files(tmp_path, clips):
    before = sorted(tmp_path.rglob("*"))
    assert len(by_clip(ASRDataset(tmp_path / "manifest.jsonl", vad=True, cache_features=True))) == 8
    assert sorted(tmp_path.rglob("*")) == before


def test_moving_the_data_changes_neither_the_batches_nor_what_is_held_out(tmp_path):
    write_clips(tmp_path / "here", 12)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    seen = []
    for folder in ("here", "there"):
        data = ASRDataModule(tmp_path / folder / "manifest.jsonl", val_size=4, batch_frames=400)
        batches = [*data.train_dataloader(), *data.val_dataloader()]
        seen.append([[path.removeprefix(str(tmp_path / folder)) for path in b["audio_paths"]] for b in batches])
        shutil.rmtree(tmp_path / folder)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("cache_features", [False, True])
def test_audio_that_changes_or_appears_never_meets_a_stale_cache(tmp_path, clips, cache_features):
    first, second = (tmp_path / path for path, _ in clips[:2])
    second.rename(tmp_path / "aside.wav")
    before = by_clip(ASRDataset(tmp_path / "manifest.jsonl", cache_features=cache_features))
    write_audio(first, soundfile.read(first)[0] / 2)
    (tmp_path / "aside.wav").rename(second)
    after = by_clip(ASRDataset(tmp_path / "manifest.jsonl", cache_features=cache_features))
    assert after.keys() - before.keys() == {str(second)}
    assert (before[str(first)] - after[str(first)]).median() == pytest.approx(np.log(4), abs=0.05)


def test_audio_that_vanishes_in_use_stops_the_run_by_name(tmp_path, clips):
    batches = iter(ASRDataset(tmp_path / "manifest.jsonl", shuffle=False, batch_frames=300))
    next(batches)
    (tmp_path / clips[-1][0]).unlink()
    with pytest.raises(UserError, match=r"0-7\.wav changed while it was in use"):
        list(batches)


def test_each_bad_clip_is_skipped_counted_and_named_and_the_loss_stays_finite(tmp_path, clips):
    speech = speak("stop and go", 0)
    bad = [
        ("missing audio", None, "go"),
        ("empty audio", b"", "go"),
        ("empty audio", encoded(speech[:0]), "go"),
        ("silent", encoded(silence(1) + 0.01), "go"),
        ("no speech", encoded(np.random.default_rng(0).normal(0, 3e-4, RATE)), "go"),
        ("corrupt audio", b"<html>Not found</html>", "go"),
        ("corrupt audio", encoded(speech, format="FLAC")[:9000], "go"),
        ("corrupt audio", encoded(np.append(speech, np.nan), subtype="FLOAT"), "go"),
        ("too short", encoded(speech[8000:8200]), "go"),
        ("too long", encoded(np.tile(speech, 4)), "go"),
        ("empty transcript", encoded(speech), " "),
        ("empty transcript", encoded(speech), "?!"),
        ("transcript too long for CTC", encoded(speech), "o" * 25),
    ]
    for number, (_, content, _) in enumerate(bad):
        if content is not None:
            (tmp_path / f"bad-{number}.wav").write_bytes(content)
    pairs = [(f"bad-{number}.wav", text) for number, (_, _, text) in enumerate(bad)] + clips
    manifest = write_jsonl(tmp_path / "all.jsonl", [{"audio_path": path, "text": text} for path, text in pairs])
    data = ASRDataModule(manifest, vad=True, strip_punctuation=True, max_clip_frames=400, num_workers=1)
    run = trainer(tmp_path, max_epochs=1)
    run.fit(ASRModule(model_config=TINY), datamodule=data)
    assert 0 < run.callback_metrics["train/loss"] < 100
    report, reasons = data.report(), [reason for reason, _, _ in bad]
    assert report["records_kept"] == len(clips)
    assert report["dropped"] == {reason: reasons.count(reason) for reason in reasons}
    for number, reason in enumerate(reasons):
        assert any(f":{number + 1}: " in place and f"bad-{number}.wav" in place for place in report["examples"][reason])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"clip": "a.wav", "text": "go"}, "no audio field.*found clip, text"),
        ({"audio": "a.wav", "words": "go"}, "no transcript field.*found audio, words"),
        ({"audio": "a.wav", "text": "go", "offset": "soon"}, "offset is soon"),
        ({"audio": "a.wav", "text": "go", "offset": -1}, "offset is -1"),
        ({"audio": "a.wav", "text": "go"}, r"all were dropped \(1 missing audio\).*a\.wav"),
        ({"audio": "sox a.wav -t wav - |", "text": "go"}, "missing audio"),
        ([{"role": "user", "content": "hi"}], "speech takes audio and text|no audio field"),
    ],
)
def test_a_wrong_manifest_is_refused_by_line_and_cause(tmp_path, record, message):
    (tmp_path / "wrong.jsonl").write_text(json.dumps(record) + "\n")
    with pytest.raises(UserError, match=message) as error:
        ASRDataset(tmp_path / "wrong.jsonl")
    assert "wrong.jsonl:1" in str(error.value)


@pytest.mark.parametrize("spelling", ["1234.5", "1234,5", "1,234.5", "1.234,5", "1 234,5", " 1.2345e3"])
def test_seconds_are_read_with_either_decimal_mark(spelling):
    assert locate({"audio": "a.wav", "offset": spelling}, ".")[0].clip.offset == 1234.5


def test_bytes_win_over_the_path_that_they_came_from():
    entry, paths = locate({"wav": "old/a.mp3", "mp3": b"ID3", "text": "go", "__key__": "a"}, "")
    assert (entry.clip.audio, entry.name, paths) == (b"ID3", "a", [])


def test_a_remote_manifest_does_not_look_for_audio_in_the_working_folder():
    assert "remote manifest" in locate({"audio": "a.wav"}, "")[0].detail


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["audio", "bytes", "path", "offset", "duration", "end"]), inner)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_any_value_gives_an_entry_or_a_reason(value):
    assert isinstance(locate(value, "nowhere")[0], Entry | Malformed | Fatal)
