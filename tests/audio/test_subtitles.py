import av
import pytest

from lightning_llm.audio.subtitles import Timed, cues_in, cues_of, subtitles

EXPECTED = [(1.0, 2.5, "Tom & Jerry go"), (3661.25, 3662.0, "12 stop")]
FORMS = {
    "srt": "1\n00:00:01,000 --> 00:00:02,500\nTom & Jerry\ngo\n\n2\n01:01:01,250 --> 01:01:02,000\n12\nstop\n",
    "styled": "1\r\n0:00:01.0-->0:00:02.5 X1:9\r\n{\\an8}<i>Tom & Jerry</i> <font color=red>go</font>\r\n2\r\n"
    "1:01:01,25 --> 1:01:02\r\n12 stop",
    "vtt": "WEBVTT\n\nNOTE go\n\nfirst\n00:01.000 --> 00:02.500 align:start\n<v Tom>Tom &amp; Jerry go\n\n"
    "01:01:01.250 --> 01:01:02.000\n12 <c.loud>stop</c>\n",
    "rolling": "WEBVTT\n\n00:00:01.000 --> 00:00:02.500\n \nTom<00:00:01.500><c> &amp; Jerry go</c>\n\n"
    "00:00:02.500 --> 00:00:02.510\nTom &amp; Jerry go\n \n\n"
    "01:01:01.250 --> 01:01:02.000\nTom &amp; Jerry go\n12<01:01:01.500><c> stop</c>\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_subtitles_as_programs_write_them_give_the_same_cues(form):
    assert [cue for _, cue in cues_in(FORMS[form])] == EXPECTED


def test_a_broken_time_is_named_by_its_line():
    ((line, fault),) = cues_in("1\n00:00:01,000 --> soon\ngo\n")
    assert (line, fault.reason) == (2, "bad cue")
    assert [fault.reason for _, fault in cues_in("Only words.")] == ["no cue"]


def test_a_cue_ends_with_a_pause_a_sentence_two_lines_or_seven_seconds():
    def texts(words, step=0.1, pause_at=99):
        starts = [step * n + (n >= pause_at) for n in range(len(words))]
        return [cue.text for cue in cues_of(Timed(at, at + step, f" {w}") for at, w in zip(starts, words, strict=True))]

    assert texts(["go", "up", "now"], pause_at=2) == ["go up", "now"]
    assert texts(["Mr.", "Brown", "stops.", "Go"]) == ["Mr. Brown stops.", "Go"]
    assert texts(["x" * 20] * 5) == [" ".join(["x" * 20] * 4), "x" * 20]
    assert texts(["go"] * 8, step=1) == [" ".join(["go"] * 7), "go"]


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_ffmpeg_reads_what_is_written_with_its_markup_as_text(form, tmp_path):
    cues = [Timed(0.5, 1.9996, "<b>a & b</b> --> c"), Timed(3725.25, 3726.0, "go")]
    (path := tmp_path / f"a.{form}").write_text(subtitles(cues, form), "utf-8")
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        times = [(float(p.pts * p.time_base), float((p.pts + p.duration) * p.time_base)) for p in packets]
        texts = [line.dialogue.decode().replace("\u2060", "") for packet in packets for line in packet.decode()]
    assert times == [(0.5, 2.0), (3725.25, 3726.0)]
    assert texts == [cue.text for cue in cues]
