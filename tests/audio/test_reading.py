import os
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_llm.audio.reading import AudioReader, Clip, UnusableAudio
from lightning_llm.audio.vad import cut_at_pauses, find_speech, keep
from lightning_llm.demos.speech import speak
from tests.audio.clips import RATE, encoded, silence

SPEECH = speak("open the door and stop", 0).astype(np.float32)
TAG = b"ID3\x04\0\0\0\0\x10\0" + bytes(2048)


def read(audio, *stretch, max_seconds=60):
    with AudioReader() as reader:
        return reader.read(Clip(audio, *stretch), max_seconds)


def without_header(mp3):
    return mp3[mp3.index(mp3[:2], 40) :]


# sox and arecord write the fourth and the fifth. A recorder that is killed leaves the last.
@pytest.mark.parametrize("claim", [0, 0xFFFFFFFF, 10**9, 0x7FFFF000, 0x80000000, 8000])
def test_a_streamed_wav_is_read_whole_whatever_its_header_claims(claim):
    wav = encoded(SPEECH)
    np.testing.assert_allclose(read(wav[:40] + claim.to_bytes(4, "little") + wav[44:]), SPEECH, atol=1e-4)


def test_a_flac_stream_of_unknown_length_is_read_whole():
    flac = encoded(SPEECH, format="FLAC")
    np.testing.assert_allclose(read(flac[:22] + bytes(4) + flac[26:]), SPEECH, atol=1e-4)


def test_an_mp3_that_does_not_state_its_length_is_read_whole():
    # Loud noise first makes the first frame the largest, from which the length is guessed too short.
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 4000), silence(3), SPEECH])
    mp3 = encoded(samples, format="MP3")
    bare = without_header(mp3)
    assert b"Xing" in mp3
    assert b"Xing" not in bare
    assert 0 <= len(read(bare)) - len(samples) < 3 * 576


@pytest.mark.parametrize("container", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_stretch_is_that_part_of_the_whole_whatever_was_read_before(container):
    audio = encoded(SPEECH, format=container)
    whole = read(audio)
    with AudioReader() as reader:
        for offset in (1.0, 0.25, 0.0, 1.5):
            part = reader.read(Clip(audio, offset, 0.5), 60)
            np.testing.assert_array_equal(part, read(audio, offset, 0.5))
            np.testing.assert_allclose(part, whole[int(offset * RATE) :][: RATE // 2], atol=1e-4)


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "OGG", "MP3"])
@pytest.mark.parametrize("share", [0.7, 0.99])
def test_a_file_that_is_cut_short_is_refused(tmp_path, container, share):
    audio = encoded(SPEECH, format=container)
    assert len(read(audio)) == len(SPEECH)
    (tmp_path / "cut").write_bytes(cut := audio[: int(len(audio) * share)])
    for each in (cut, str(tmp_path / "cut")):
        with pytest.raises(UnusableAudio, match="cut audio"):
            read(each)


@pytest.mark.parametrize(("container", "mark"), [("OGG", b"OggS"), ("MP3", b"\xff\xf3"), ("FLAC", b"\xff\xf8\xc5")])
def test_a_file_that_is_cut_between_two_frames_or_pages_is_refused(container, mark):
    audio = encoded(np.tile(SPEECH, 3), format=container)
    with pytest.raises(UnusableAudio, match="cut audio"):
        read(audio[: audio.index(mark, len(audio) // 2)])


@pytest.mark.parametrize("container", ["WAV", "OGG", "MP3"])
def test_a_stretch_of_a_cut_file_is_refused_only_if_the_cut_reaches_it(container):
    audio = encoded(np.tile(SPEECH, 5), format=container)
    cut = audio[: len(audio) // 2]
    np.testing.assert_array_equal(read(cut, 0.5, 1.0), read(audio, 0.5, 1.0))
    for offset in (2, 4):
        with pytest.raises(UnusableAudio, match="cut audio"):
            read(cut, offset * len(SPEECH) / RATE, len(SPEECH) / RATE)


@pytest.mark.parametrize("tail", [b"LIST" + (2000).to_bytes(4, "little") + b"x" * 2000, bytes(4096), TAG], ids=len)
def test_what_follows_the_samples_of_a_wav_is_not_heard(tail):
    np.testing.assert_allclose(read(encoded(SPEECH) + tail), SPEECH, atol=1e-4)


def mp3s():
    """With a header and without, at two rates, in mono and stereo, and with tags."""
    stereo = encoded(np.stack([SPEECH, SPEECH], axis=1), 44_100, format="MP3")
    plain = encoded(SPEECH, format="MP3")
    return [TAG + plain + b"TAG" + bytes(125), stereo, without_header(plain), TAG + plain, without_header(plain)]


@pytest.mark.parametrize("container", ["MP3", "OGG", "FLAC", "WAV"])
def test_files_that_were_joined_with_cat_are_read_to_the_end(tmp_path, container):
    files = mp3s() if container == "MP3" else [encoded(SPEECH * n, RATE * n, container) for n in (1, 1, 2)]
    (joined := tmp_path / "joined").write_bytes(b"".join(files))
    expected = np.concatenate(list(map(read, files)))
    np.testing.assert_array_equal(read(str(joined)), expected)
    for offset in (len(SPEECH) / RATE - 0.25, len(SPEECH) / RATE + 0.25):
        part = read(str(joined), offset, 0.5)
        assert np.abs(part - expected[round(offset * RATE) :][: RATE // 2])[200:-200].max() < 0.02
    with pytest.raises(UnusableAudio, match="too long"):
        read(str(joined), max_seconds=len(expected) / RATE - 0.1)


def test_audio_past_the_limit_is_refused_without_being_held():
    bomb = encoded(np.zeros(RATE * 1200, np.int16), format="FLAC")
    tracemalloc.start()
    with pytest.raises(UnusableAudio, match="too long"):
        read(bomb, max_seconds=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_a_pipe_is_not_waited_for_and_no_descriptor_leaks(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "bad.wav").write_text("not audio")
    before = len(list(os.scandir("/dev/fd")))
    for name, reason in [("pipe.wav", "missing audio"), ("bad.wav", "corrupt audio")] * 5:
        with pytest.raises(UnusableAudio, match=reason):
            read(str(tmp_path / name))
    assert len(list(os.scandir("/dev/fd"))) <= before


FILES = [encoded(SPEECH[4000:8000], format=container) for container in ("WAV", "FLAC", "MP3", "OGG")]


@settings(max_examples=200)
@given(st.sampled_from(FILES), st.integers(0, 300), st.binary(max_size=8), st.integers(0, 9000))
def test_damaged_audio_gives_finite_samples_or_a_reason(audio, at, damage, size):
    try:
        samples = read((audio[:at] + damage + audio[at + len(damage) :])[:size])
    except UnusableAudio as fault:
        outcome = fault.reason
    else:
        outcome = "finite" if len(samples) and np.isfinite(samples).all() else "bad samples"
    assert outcome in ("finite", "corrupt audio", "cut audio", "empty audio", "too long")


def bursts(*seconds):
    """Silence and speech in turn, starting with silence."""
    voice = np.tile(speak("o" * 30, 0)[5000:-5000], 4)
    parts = [voice[: int(length * RATE)] if n % 2 else silence(length) for n, length in enumerate(seconds)]
    return np.concatenate(parts).astype(np.float32)


def test_trimming_keeps_100_ms_around_the_frames_that_webrtc_calls_speech():
    import webrtcvad

    samples = bursts(0.9, 0.6, 1.2, 0.6, 0.9)
    detector, pcm = webrtcvad.Vad(3), np.round(samples * 32768).astype(np.int16)
    voiced = [at for at in range(0, len(pcm) - 479, 480) if detector.is_speech(pcm[at : at + 480].tobytes(), RATE)]
    assert find_speech(samples).tolist() == [[voiced[0] - 1600, voiced[-1] + 480 + 1600]]
    assert voiced[0] == pytest.approx(0.9 * RATE, abs=500)


def test_only_pauses_over_max_pause_are_removed():
    samples = bursts(0.3, 0.6, 0.45, 0.6, 2.1, 0.6, 0.3)
    stretches = find_speech(samples, max_pause=1.0)
    np.testing.assert_allclose(stretches / RATE, [[0.2, 2.1], [3.95, 4.8]], atol=0.12)
    assert np.square(keep(samples, stretches)).sum() == pytest.approx(np.square(samples).sum())


def test_a_long_recording_is_cut_in_its_pauses_and_loses_no_speech():
    samples = bursts(0.3, 1.5, 0.6, 7.0, 0.9, 1.0, 0.3)
    pieces = cut_at_pauses(samples, 2 * RATE)
    assert all(RATE // 2 <= stop - start <= 2 * RATE for start, stop in pieces)
    np.testing.assert_allclose(np.array([pieces[0], pieces[-1]]) / RATE, [[0.2, 1.95], [10.2, 11.45]], atol=0.12)
    assert np.square(keep(samples, np.array(pieces))).sum() == pytest.approx(np.square(samples).sum())


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_flac_of_any_depth_has_exactly_libsndfiles_own_floats(tmp_path, subtype):
    path = tmp_path / "noise.flac"
    soundfile.write(path, np.r_[-1, 1, np.random.default_rng(0).uniform(-1, 1, 4000)], 16_000, subtype)
    np.testing.assert_array_equal(read(str(path)), soundfile.read(path, dtype="float32")[0], strict=True)
