"""One corpus in each layout, here and on servers, gives the clips and the features of a plain manifest."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_llm import ASRDataModule, ASRDataset, Source, UserError
from lightning_llm.audio.clips import ClipEncoder
from lightning_llm.audio.subtitles import Timed, subtitles
from tests.audio.clips import RATE, write_audio, write_clips, write_media
from tests.harness.tiny import write_jsonl


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The samples and the text of each clip. Each is a whole number of milliseconds long, as subtitles need."""
    manifest, records = write_clips(tmp_path_factory.mktemp("speech"), 6)
    sounds = [soundfile.read(manifest.parent / each["audio_path"], dtype="int16")[0] for each in records]
    return [(own[: len(own) // 16 * 16], each["transcription"]) for own, each in zip(sounds, records, strict=True)]


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    return clips_of(plain(tmp_path_factory.mktemp("plain"), corpus))


def clips_of(source, **options):
    batches = ASRDataset(source, shuffle=False, **options)
    rows = (
        row for batch in batches for row in zip(batch["transcripts"], batch["mel"], batch["mel_lengths"], strict=True)
    )
    return [(text, mel[:length]) for text, mel, length in rows]


def check_same(found, expected):
    assert [text for text, _ in found] == [text for text, _ in expected]
    assert all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(found, expected, strict=True))


def files(folder, corpus, pattern="wav/{}.wav"):
    for number, (samples, _) in enumerate(corpus):
        write_audio(folder / pattern.format(number), samples)
    return [(pattern.format(number), text) for number, (_, text) in enumerate(corpus)]


def long_recording(path, corpus):
    write_audio(path, np.concatenate([samples for samples, _ in corpus]))
    edges = (np.cumsum([0, *(len(samples) for samples, _ in corpus)]) / RATE).tolist()
    return [Timed(start, end, text) for start, end, (_, text) in zip(edges, edges[1:], corpus, strict=False)]


def plain(folder, corpus):
    write_jsonl(folder / "m.jsonl", [{"audio": path, "text": text} for path, text in files(folder, corpus)])
    return folder


def of_lhotse(folder, corpus, monkeypatch):
    """With paths from the folder in which a recipe runs. Half of the clips are stretches of one recording."""
    from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

    with monkeypatch.context() as patch:
        folder.mkdir(exist_ok=True)
        patch.chdir(folder)
        spans = [("wav/long.wav", cue) for cue in long_recording(folder / "wav/long.wav", corpus[:3])]
        spans += [
            (p, Timed(0, soundfile.info(p).duration, text)) for p, text in files(folder, corpus[3:], "wav/x{}.wav")
        ]
        recordings = {path: Recording.from_file(path) for path, _ in spans}
    supervisions = [
        SupervisionSegment(f"u{n}", recordings[path].id, start, end - start, text=text, language="English", speaker="s")
        for n, (path, (start, end, text)) in enumerate(spans)
    ]
    (folder / "data/train").mkdir(parents=True)
    return RecordingSet.from_recordings(recordings.values()), SupervisionSet.from_segments(supervisions)


def kaldi(folder, corpus, monkeypatch):
    from lhotse.kaldi import export_to_kaldi

    export_to_kaldi(*of_lhotse(folder, corpus, monkeypatch), folder / "data/train")
    shutil.copytree(folder / "data/train", folder / "data/train/split1/1")
    return folder / "data/train"


def kaldi_without_segments(folder, corpus, _):
    clips = files(folder, corpus, "my clips/{}.flac")
    (folder / "wav.scp").write_text("".join(f"u{n}\t{path} \r\n" for n, (path, _) in reversed(list(enumerate(clips)))))
    (folder / "text").write_text("".join(f"u{n}  {text}\n" for n, (_, text) in enumerate(clips)), "utf-8-sig")
    return folder / "text"


def supervisions(folder, corpus, monkeypatch):
    for kind, manifest in zip(("recordings", "supervisions"), of_lhotse(folder, corpus, monkeypatch), strict=True):
        manifest.to_file(folder / f"data/train/demo_{kind}_train.jsonl.gz")
    return folder / "data/train"


def cuts(folder, corpus, monkeypatch, trimmed=False):
    from lhotse import CutSet

    found = CutSet.from_manifests(*of_lhotse(folder, corpus, monkeypatch))
    (found.trim_to_supervisions() if trimmed else found).to_file(folder / "data/train/cuts.jsonl.gz")
    return folder / "data/train/cuts.jsonl.gz"


def audiofolder(folder, corpus, _):
    rows = "".join(f"{path},{text}\n" for path, text in files(folder / "train", corpus))
    (folder / "train/metadata.csv").write_text(f"file_name,transcription\n{rows}")
    (folder / "README.md").write_text("# A corpus")
    return folder


def librispeech(folder, corpus, _):
    for speaker, own in (("19", corpus[:4]), ("103", corpus[4:])):
        clips = files(chapter := folder / "train-clean" / speaker / "7", own, f"{speaker}-7-{{}}.flac")
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(f"{path[:-5]} {text}\n" for path, text in clips))
    (folder / "SPEAKERS.TXT").write_text("; ID | SEX\n19 | F\n")
    return folder


def texts(folder, corpus, _):
    for path, text in files(folder, corpus, "a/{}.mp3.flac"):
        (folder / path).with_suffix(".txt").write_text(f"{text}\r\n", "utf-16")
    (folder / "speakers.csv").write_text("id,age\n1,30\n")
    return folder


def subtitled(form):
    def write(folder, corpus, _):
        (folder / f"talk.{form}").write_text(subtitles(long_recording(folder / "talk.flac", corpus), form))
        (folder / "talk.txt").write_text("All that is said in it.")
        (folder / "talk.json").write_text('{"title": "A talk"}')
        return folder

    return write


def m4a(folder, corpus, _):
    for number, (samples, text) in enumerate(corpus):
        write_media(folder / f"{number}.m4a", samples, "alac")
        (folder / f"{number}.txt").write_text(text)
    return folder


def webm_container(folder, corpus, _):
    """webm's own codecs are lossy, so this is the same container with FLAC in it."""
    paths = [write_media(folder / f"{n}.mka", samples, "flac") for n, (samples, _) in enumerate(corpus)]
    clips = zip((path.rename(path.with_suffix(".webm")) for path in paths), corpus, strict=True)
    return write_jsonl(folder / "m.jsonl", [{"audio": path.name, "text": text} for path, (_, text) in clips])


LAYOUTS = {
    "manifest": lambda folder, corpus, _: plain(folder, corpus) / "m.jsonl",
    **{each.__name__: each for each in (kaldi, kaldi_without_segments, supervisions, cuts, audiofolder, librispeech)},
    "trimmed cuts": lambda *given: cuts(*given, trimmed=True),
    "txt": texts,
    "srt": subtitled("srt"),
    "vtt": subtitled("vtt"),
    "m4a": m4a,
    "webm": webm_container,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window_size", ["512MB", 30_000])
def test_every_layout_gives_the_same_clips(layout, window_size, corpus, expected, tmp_path, monkeypatch):
    source = LAYOUTS[layout](tmp_path, corpus, monkeypatch)
    before = sorted(tmp_path.rglob("*"))
    check_same(clips_of(source, window_size=window_size), expected)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("embedded", [False, True])
def test_a_dataset_with_audio_gives_the_same_clips(embedded, corpus, expected, tmp_path):
    from datasets import Audio, Dataset

    paths = [tmp_path / path for path, _ in files(tmp_path, corpus)]
    sounds = [{"bytes": path.read_bytes() if embedded else None, "path": str(path)} for path in paths]
    dataset = Dataset.from_dict({"audio": sounds, "sentence": [text for _, text in corpus]})
    check_same(clips_of(dataset.cast_column("audio", Audio())), expected)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        *(("http", layout) for layout in ("manifest", "kaldi_without_segments", "cuts")),
        *(("hf", layout) for layout in ("audiofolder", "librispeech", "supervisions", "srt")),
        *(("ms", layout) for layout in ("manifest", "txt")),
    ],
)
def test_a_remote_corpus_gives_the_same_clips_and_is_fetched_once(
    scheme, layout, corpus, expected, server, tmp_path, monkeypatch
):
    path = LAYOUTS[layout](tmp_path, corpus, monkeypatch).relative_to(tmp_path).as_posix().removeprefix(".")
    server.publish(tmp_path)
    shutil.rmtree(tmp_path)
    url = {"http": f"{server.url}/files", "hf": "hf://datasets/lab/speech", "ms": "ms://lab/speech"}[
        scheme
    ] + f"/{path}"
    check_same(clips_of(url), expected)
    server.downloads.clear()
    check_same(clips_of(url), expected)
    assert not server.downloads


@pytest.mark.slow
def test_a_kaldi_folder_in_a_bucket_gives_the_same_clips(corpus, expected, s3, tmp_path, monkeypatch):
    kaldi(tmp_path, corpus, monkeypatch)
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        s3.put_object(Bucket="corpus", Key=path.relative_to(tmp_path).as_posix(), Body=path.read_bytes())
    check_same(clips_of("s3://corpus/data/train"), expected)


def test_a_local_manifest_may_name_urls_and_one_that_is_gone_is_counted(corpus, expected, server, tmp_path):
    cues = long_recording(tmp_path / "long.flac", corpus)
    write_audio(tmp_path / "fast.wav", np.concatenate([samples for samples, _ in corpus]), 22_050)
    server.publish(tmp_path)

    def manifest(name):
        return write_jsonl(tmp_path / "m.jsonl", [{"audio": name} | cue._asdict() for cue in cues])

    check_same(clips_of(manifest(f"{server.url}/files/long.flac?Signature=secret")), expected)
    assert server.downloads["long.flac"] == 1
    check_same(clips_of(manifest(f"{server.url}/files/fast.wav")), clips_of(manifest("fast.wav")))
    with pytest.raises(UserError, match=r"6 missing audio.*gone\.flac") as error:
        clips_of(manifest(f"{server.url}/files/gone.flac?Signature=secret"))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("source", "audio", "message"),
    [
        ("{}/files/m.jsonl", "http://localhost:{}/files/a.wav", "another server or bucket"),
        ("{}/files/m.jsonl", "http://localhost:{0}\\@127.0.0.1:{0}/files/a.wav", "another server or bucket"),
        ("hf://datasets/lab/speech/m.jsonl", "../other/a.wav", "points outside its source"),
    ],
)
def test_a_remote_manifest_cannot_send_requests_elsewhere(source, audio, message, server):
    server.commit({"m.jsonl": json.dumps({"audio": audio.format(server.server_port), "text": "go"}).encode()})
    with pytest.raises(UserError, match=message):
        ASRDataset(source.format(server.url))
    assert not any("a.wav" in request for request in server.requests)


def test_a_command_is_refused_by_name_and_never_run(corpus, tmp_path, monkeypatch):
    from lhotse import AudioSource

    command = f"touch {tmp_path / 'ran'}"
    recordings, segments = of_lhotse(tmp_path, corpus, monkeypatch)
    recordings["long"].sources = [AudioSource("command", [0], command)]
    recordings.to_file(tmp_path / "recordings.jsonl")
    segments.to_file(tmp_path / "supervisions.jsonl")
    with pytest.raises(UserError, match=r'supervisions.jsonl:1: the audio of long is a command, "touch'):
        ASRDataset(tmp_path / "supervisions.jsonl")
    (tmp_path / "data/text").write_text("u go\n")
    (tmp_path / "data/wav.scp").write_text(f"v a.wav\nu {command} |\n")
    with pytest.raises(UserError, match=r'wav.scp:2: the audio of u is a command, "touch.*never run'):
        ASRDataset(tmp_path / "data")
    assert not (tmp_path / "ran").exists()


def test_each_speaker_of_a_call_is_heard_on_their_own_channel(corpus, expected, tmp_path):
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

    call = np.zeros((3 * RATE, 2), np.int16)
    for channel, (samples, _) in enumerate(corpus[:2]):
        call[: len(samples), channel] = samples
    recording = Recording.from_file(write_audio(tmp_path / "call.wav", call))
    turns = [
        SupervisionSegment(str(n), "call", 0, len(own) / RATE, n, text) for n, (own, text) in enumerate(corpus[:2])
    ]
    found = CutSet.from_manifests(RecordingSet.from_recordings([recording]), SupervisionSet.from_segments(turns))
    found.to_file(tmp_path / "cuts.jsonl")
    check_same(clips_of(tmp_path), expected[:2])
    found.perturb_speed(1.1).to_file(tmp_path / "cuts.jsonl")
    with pytest.raises(UserError, match=r"cuts.jsonl:1.*it has Speed. Use the plain cuts, and set speeds"):
        ASRDataset(tmp_path)


def test_what_lacks_its_partner_is_counted_and_named(corpus, tmp_path, capsys):
    text = kaldi_without_segments(tmp_path / "kaldi", corpus, None)
    text.write_text(f"{text.read_text('utf-8-sig')}lost go\nu0\n")
    report = ASRDataModule(text.parent).report()
    assert report["dropped"] == {"missing audio": 1, "empty transcript": 1}
    assert "text:7: missing audio: lost is not in wav.scp" in report["examples"]["missing audio"][0]
    folder = texts(tmp_path / "texts", corpus, None)
    (folder / "a/0.mp3.flac").unlink()
    (folder / "a/1.mp3.txt").unlink()
    assert ASRDataModule(folder).report()["dropped"] == {"missing audio": 1}
    said = " ".join(capsys.readouterr().err.split())
    assert "1 audio file(s) have no transcript beside them" in said
    assert "speakers.csv, are not read" in said


def test_what_is_ambiguous_or_only_a_part_is_refused_with_the_way_out(corpus, expected, tmp_path, monkeypatch):
    folder = subtitled("srt")(tmp_path / "talks", corpus, None)
    shutil.copy((folder / "talk.srt").rename(folder / "talk.en.srt"), folder / "talk.de.srt")
    with pytest.raises(UserError, match=r"both transcripts of one recording.*\*\*/\*\.en\.srt"):
        ASRDataset(folder)
    check_same(clips_of(folder / "**/*.en.srt"), expected)
    with pytest.raises(UserError, match=r"Name a folder that holds both text and wav\.scp"):
        ASRDataset(kaldi(tmp_path / "kaldi", corpus, monkeypatch) / "wav.scp")
    folder = supervisions(tmp_path / "lhotse", corpus, monkeypatch)
    with pytest.raises(UserError, match=r"has no transcripts\. Name the supervisions"):
        ASRDataset(folder / "*recordings*")
    shutil.copy(cuts(tmp_path / "cuts", corpus, monkeypatch), folder)
    with pytest.raises(UserError, match="holds both cuts"):
        ASRDataset(folder)


@pytest.mark.parametrize("name", ["m.jsonl", "m.jsonl.gz", "m.csv", "text", "renamed.jsonl"])
def test_the_first_batch_needs_only_a_window_of_the_audio(name, corpus, tmp_path, monkeypatch):
    """The corpus is 3,000 clips of about 0.85 s, and a window of 2 MB holds 125 seconds."""
    clips, decoded, encode = files(tmp_path, corpus) * 500, [], ClipEncoder.encode
    lines = "".join(json.dumps({"audio": path, "text": text}) + "\n" for path, text in clips)
    contents = {"m.jsonl": lines, "m.csv": "audio,text\n" + "".join(f"{path},{text}\n" for path, text in clips)}
    contents |= {"text": "".join(f"u{n} {text}\n" for n, (_, text) in enumerate(clips))}
    contents |= {"wav.scp": "".join(f"u{n} {path}\n" for n, (path, _) in enumerate(clips))}
    for own, content in (contents | {"renamed.jsonl": lines.replace('"audio"', '"sound"')}).items():
        (tmp_path / own).write_text(content)
    (tmp_path / "m.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    monkeypatch.setattr(
        ClipEncoder, "encode", lambda own, values, source: decoded.extend(values) or encode(own, values, source)
    )
    source = Source(tmp_path / name, columns={"sound": "audio"} if "renamed" in name else None)
    dataset = ASRDataset(source, window_size="2MB")
    next(iter(dataset))
    seconds = len(decoded) * np.mean([len(samples) for samples, _ in corpus]) / RATE
    assert 60 < seconds < 300


def test_speakers_with_the_same_list_of_prompts_stay_apart(corpus, tmp_path):
    for speaker in "abc":
        kaldi_without_segments(
            tmp_path / speaker, [(samples // (ord(speaker) - 96), text) for samples, text in corpus], None
        )
    batches = ASRDataModule(tmp_path, val=tmp_path / "c").train_dataloader()
    assert Counter(Path(path).parts[-3] for batch in batches for path in batch["audio_paths"]) == {"a": 6, "b": 6}


def test_a_list_in_the_cache_that_was_cut_is_made_again(corpus, expected, tmp_path):
    source, cache = kaldi_without_segments(tmp_path / "corpus", corpus, None), tmp_path / "cache"
    clips_of(source, cache_dir=cache)
    for path in cache.glob("*/manifests/*"):
        path.write_bytes(path.read_bytes() if path.suffix else path.read_bytes().partition(b"\n")[0][:-1])
    check_same(clips_of(source, cache_dir=cache), expected)
