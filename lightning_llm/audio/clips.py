"""Preparing clips: each is decoded once, measured and trimmed, and either kept or left out with a reason."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from lightning_llm.audio import manifests
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.manifests import Entry, Located
from lightning_llm.audio.reading import SAMPLE_RATE, AudioReader, Clip, Samples, UnusableAudio
from lightning_llm.audio.transcripts import Labeller, Labels, fold, frames_for_ctc
from lightning_llm.audio.vad import is_silent
from lightning_llm.data.encoding import Columns, Dropped, Example, Outcome
from lightning_llm.data.hashing import Ints, digest
from lightning_llm.data.sources.source import Source
from lightning_llm.data.threads import map_in_threads

# How much longer than a clip its recording may be, when the VAD can still trim it.
_BEFORE_TRIMMING = 10
_CLIPS_A_TASK = 32
# Below this, threads wait for the interpreter's lock for longer than they decode without it.
_FRAMES_WORTH_THREADS = 150
_MOST_THREADS = 16
# Any other reason is a choice of the VAD or a limit, and so part of what an error rate must answer for.
_FAULTS_OF_THE_DATA = ("missing audio", "empty audio", "corrupt audio", "cut audio", "empty transcript")
CLIP_COLUMNS = ("identity", "audio", "name", "text", "labels", "extent")


class StoredClip(NamedTuple):
    """A row of a prepared shard."""

    clip: Clip
    name: str
    text: str
    labels: Labels
    samples: int
    """The length of the audio at 16 kHz, before trimming."""
    stretches: Ints
    sound: bytes
    """A digest of the samples that are kept."""

    def columns(self) -> Columns:
        audio, offset, duration = self.clip
        return {
            "identity": _as_array(self.sound + xxhash.xxh3_64_digest(self.text.encode())),
            "audio": _as_array(audio if isinstance(audio, bytes) else b""),
            "name": _as_array(os.fsencode(self.name)),
            "text": _as_array(self.text.encode()),
            "labels": self.labels,
            "extent": np.array(
                [offset, -1 if duration is None else duration, self.samples, *self.stretches.flat], float
            ),
        }

    @classmethod
    def of(cls, columns: Columns) -> "StoredClip":
        name, text = os.fsdecode(columns["name"].tobytes()), columns["text"].tobytes().decode()
        offset, duration, samples, *edges = columns["extent"].tolist()
        clip = Clip(columns["audio"].tobytes() or name, offset, None if duration < 0 else duration)
        stretches = np.array(edges, np.int64).reshape(-1, 2)
        return cls(clip, name, text, columns["labels"], int(samples), stretches, columns["identity"][:16].tobytes())


@dataclass(frozen=True)
class ClipRules:
    """`ASRDataModule` explains the first four."""

    frontend: Frontend
    min_clip_frames: int
    lowercase: bool
    strip_punctuation: bool
    room: int
    """The most that a clip's frames and labels may add up to."""
    ctc_subsampling: int | None
    reader: type[AudioReader]

    def fewest_frames(self, labels: Labels) -> int:
        return 1 if self.ctc_subsampling is None else frames_for_ctc(labels, self.ctc_subsampling)


_Pending = tuple[Entry, str, Labels]
"""A clip with its transcript and labels, yet to be decoded."""


class ClipEncoder:
    """An example's length is its frames, and its targets are its labels. Audio in a file of its own is not copied."""

    separator = None

    def __init__(self, rules: ClipRules, labeller: Labeller) -> None:
        self._rules = rules
        self._labeller = labeller
        settings = {"frontend": replace(rules.frontend, normalize="none"), "reader": rules.reader.__name__}
        self.key = digest("clips", vars(rules) | settings, labeller.key)

    def fields(self, source: Source) -> tuple[str, ...]:
        return manifests.wanted_fields(source)

    def locate(self, value: Any, folder: str, source: Source) -> tuple[Located, Iterable[str]]:
        return manifests.locate(value, folder)

    def encode(self, values: Sequence[Located], source: Source) -> list[Outcome]:
        texts = [self._text(value, source) for value in values]
        readable = [(v, t) for v, t in zip(values, texts, strict=True) if isinstance(v, Entry) and isinstance(t, str)]
        labels = self._labeller.encode([text for _, text in readable])
        measured = iter(self._on_all_cores([(*pair, ids) for pair, ids in zip(readable, labels, strict=True)]))
        return [next(measured) if isinstance(text, str) else text for text in texts]

    def _text(self, value: Located, source: Source) -> str | Outcome:
        text = manifests.transcript_of(value, source) if isinstance(value, Entry) else value
        if not isinstance(text, str):
            return text
        return fold(text, lowercase=self._rules.lowercase, strip_punctuation=self._rules.strip_punctuation)

    def _on_all_cores(self, clips: list[_Pending]) -> list[Outcome]:
        first, rest = self._outcomes(clips[:_CLIPS_A_TASK]), clips[_CLIPS_A_TASK:]
        frames = sum(outcome.length for outcome in first if isinstance(outcome, Example))
        if frames < _FRAMES_WORTH_THREADS * len(first):
            return first + self._outcomes(rest)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        tasks = [rest[start : start + _CLIPS_A_TASK] for start in range(0, len(rest), _CLIPS_A_TASK)]
        return [*first, *chain.from_iterable(map_in_threads(self._outcomes, tasks, min(cores, _MOST_THREADS)))]

    def _outcomes(self, clips: list[_Pending]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with self._rules.reader() as reader:
            for entry, text, labels in clips:
                try:
                    outcomes.append(self._example(entry, text, labels, reader))
                except UnusableAudio as fault:
                    detail = ": ".join(filter(None, (entry.name, fault.detail)))
                    missed = {"clips": 1, "words": len(text.split()), "characters": len(text)}
                    outcomes.append(
                        Dropped(fault.reason, detail, {} if fault.reason in _FAULTS_OF_THE_DATA else missed)
                    )
        return outcomes

    def _example(self, entry: Entry, text: str, labels: Labels, reader: AudioReader) -> Example:
        if len(labels) == 0:
            raise UnusableAudio("empty transcript")
        frontend, hasher = self._rules.frontend, xxhash.xxh3_128()
        samples = reader.read(entry.clip, frontend.max_seconds * (_BEFORE_TRIMMING if frontend.vad else 1), hasher)
        stretches = self._speech_in(samples)
        frames = frontend.fbank.frames(sum(stop - start for start, stop in stretches.tolist()))
        self._require_fit(frames, labels)
        hasher.update(stretches.tobytes())
        stored = StoredClip(entry.clip, entry.name, text, labels, len(samples), stretches, hasher.digest())
        notes = {
            "unknown token": self._labeller.unknown is not None and self._labeller.unknown in labels,
            "not of the stated duration": manifests.misstates_duration(entry, len(samples) / SAMPLE_RATE),
        }
        return Example(stored.columns(), frames, len(labels), tuple(note for note, holds in notes.items() if holds))

    def _speech_in(self, samples: Samples) -> Ints:
        frontend = self._rules.frontend
        if (frames := frontend.fbank.frames(len(samples))) < self._rules.min_clip_frames:
            raise UnusableAudio("too short", f"{frames} frames")
        if is_silent(samples):
            raise UnusableAudio("silent")
        if len(stretches := frontend.stretches(samples)) == 0:
            raise UnusableAudio("no speech")
        return stretches

    def _require_fit(self, frames: int, labels: Labels) -> None:
        rules = self._rules
        if frames < rules.min_clip_frames:
            raise UnusableAudio("too short", f"{frames} frames")
        if frames > rules.frontend.max_clip_frames:
            raise UnusableAudio("too long", f"{frames:,} frames")
        if frames < (needed := rules.fewest_frames(labels)):
            raise UnusableAudio(
                "transcript too long for CTC", f"it needs {needed:,} frames, and the clip has {frames:,}"
            )
        if frames + len(labels) > rules.room:
            raise UnusableAudio("too long for a batch", f"{frames:,} frames and {len(labels):,} labels")


def _as_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)
