"""SubRip (`.srt`) and WebVTT (`.vtt`): reading their cues, and making cues of timed words."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import Literal, NamedTuple

from lightning_llm.data.formats import Malformed

SubtitleFormat = Literal["srt", "vtt"]

_TIME = r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)"
_TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(\s|$)")
_SRT_MARKUP = re.compile(r"</?(?:[ibus]|font)\b[^>]*>|\{\\[^}]*\}", re.IGNORECASE)
_VTT_MARKUP = re.compile(r"<rt>.*?</rt>|<[^>]*>")
_WORD_TIME = re.compile(rf"<{_TIME}>")
# What broadcasters allow a cue: two lines, and so many seconds.
_LINE, _LONGEST_CUE = 42, 7.0
_PAUSE = 0.8
_SENTENCE_ENDS = tuple(".?!。？！")


class Timed(NamedTuple):
    """A word, a cue or a segment, with its start and end in seconds."""

    start: float
    end: float
    text: str


def cues_in(content: str) -> Iterator[tuple[int, Timed | Malformed]]:
    """Each cue as plain text, with the number of its line. The content decides the format."""
    is_vtt = content.lstrip().startswith("WEBVTT")
    # Automatic captions time each word, and show the line before again above each new one.
    rolls, shown = is_vtt and _WORD_TIME.search(content), None
    if "-->" not in content and content.strip() and not is_vtt:
        yield 1, Malformed("no cue", "no line has a start and an end, such as 00:00:01,000 --> 00:00:02,500")
    for number, timing, marked in _blocks(re.split(r"\r\n|\r|\n", content)):
        if (found := _TIMING.match(timing)) is None:
            yield number, Malformed("bad cue", f'"{timing:.60}" is not a start and an end such as 00:01:02,500')
            continue
        lines = [html.unescape(_VTT_MARKUP.sub("", each)) if is_vtt else _SRT_MARKUP.sub("", each) for each in marked]
        lines = list(filter(None, map(str.strip, lines)))
        if rolls:
            lines, shown = lines[1:] if lines[:1] == [shown] else lines, lines[-1] if lines else shown
        if lines or not rolls:
            yield number, Timed(_seconds(*found.groups()[:3]), _seconds(*found.groups()[3:6]), " ".join(lines))


def _blocks(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """A cue's text ends at an empty line, or where the next cue follows without one."""
    is_timing = ["-->" in line and line.lstrip()[:1].isdigit() for line in lines]
    for start in (index for index, holds in enumerate(is_timing) if holds):
        stop = next((at for at in range(start + 1, len(lines)) if not lines[at] or is_timing[at]), len(lines))
        has_number = stop < len(lines) and is_timing[stop] and lines[stop - 1].strip().isdecimal()
        yield start + 1, lines[start], list(lines[start + 1 : stop - has_number])


def _seconds(hours: str | None, minutes: str, seconds: str) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))


def cues_of(words: Iterable[Timed]) -> list[Timed]:
    """A word's text begins with the space before it, if it has one. A cue ends at a pause or with its sentence."""
    cues: list[Timed] = []
    for word in words:
        if cues and _takes(cues[-1], word):
            cues[-1] = Timed(cues[-1].start, word.end, cues[-1].text + word.text)
        else:
            cues.append(word._replace(text=word.text.lstrip()))
    return cues


def _takes(cue: Timed, word: Timed) -> bool:
    is_over = word.start - cue.end > _PAUSE or (cue.text.endswith(_SENTENCE_ENDS) and len(cue.text) > _LINE // 4)
    return not is_over and word.end - cue.start <= _LONGEST_CUE and len(wrap(cue.text + word.text, _LINE)) <= 2


def subtitles(cues: Iterable[Timed], form: SubtitleFormat) -> str:
    blocks = ["WEBVTT\n"] if form == "vtt" else []
    for number, (start, end, text) in enumerate(cues, 1):
        timing = f"{_clock(start, form)} --> {_clock(max(end, start + 0.001), form)}"
        lines = "\n".join(_escaped(line, form) for line in wrap(text, _LINE, break_on_hyphens=False))
        blocks.append(f"{timing}\n{lines}\n" if form == "vtt" else f"{number}\n{timing}\n{lines}\n")
    return "\n".join(blocks)


def _escaped(line: str, form: SubtitleFormat) -> str:
    """SubRip has no escapes, so an invisible joiner breaks up whatever a player would take for markup."""
    return (
        html.escape(line, quote=False) if form == "vtt" else re.sub(r"<(?=\S)|\{(?=\\)|--(?=>)", "\\g<0>\u2060", line)
    )


def _clock(seconds: float, form: SubtitleFormat) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    mark = "." if form == "vtt" else ","
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"
