"""Preparing clips: each is decoded once, measured and trimmed, and either kept or left out with a reason."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from lightning_llm.audio import manifests
from lightning_llm.audio.error_rates import Normalizer
from lightning_llm.audio.fetching import embedded, on_disk
from lightning_llm.audio.folding import Folding
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.languages import Prompt, spaced
from lightning_llm.audio.manifests import Entry, Located
from lightning_llm.audio.reading import SAMPLE_RATE, AudioReader, Clip, Samples, UnusableAudio
from lightning_llm.audio.transcripts import Labeller, Labels, frames_for_ctc
from lightning_llm.audio.vad import is_silent
from lightning_llm.data.encoding import Columns, Dropped, Example, Outcome
from lightning_llm.data.formats import Malformed
from lightning_llm.data.hashing import Ints, digest
from lightning_llm.data.sources.source import Source
from lightning_llm.data.threads import map_in_threads
from lightning_llm.errors import UserError

# How much longer than a clip its recording may be, when the VAD can still trim it.
_BEFORE_TRIMMING = 10
_CLIPS_A_TASK = 32
# Below this, threads wait for the interpreter's lock for longer than they decode without it.
FRAMES_WORTH_THREADS = 150
_MOST_THREADS = 16
_DOWNLOADS_AT_ONCE = 16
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
        audio, offset, duration, channel = self.clip
        extent = [offset, -1 if duration is None else duration, self.samples, *self.stretches.flat]
        return {
            "identity": _as_array(self.sound + xxhash.xxh3_64_digest(self.text.encode())),
            "audio": _as_array(audio if isinstance(audio, bytes) else b""),
            "name": _as_array(os.fsencode(self.name)),
            "text": _as_array(self.text.encode()),
            "labels": self.labels,
            "extent": np.array(extent if channel is None else [*extent, channel], float),
        }

    @classmethod
    def of(cls, columns: Columns) -> "StoredClip":
        name, text = os.fsdecode(columns["name"].tobytes()), columns["text"].tobytes().decode()
        offset, duration, samples, *edges = columns["extent"].tolist()
        channel = int(edges.pop()) if len(edges) % 2 else None
        clip = Clip(columns["audio"].tobytes() or name, offset, None if duration < 0 else duration, channel)
        stretches = np.array(edges, np.int64).reshape(-1, 2)
        return cls(clip, name, text, columns["labels"], int(samples), stretches, columns["identity"][:16].tobytes())


@dataclass(frozen=True)
class ClipRules:
    """`SpeechTask` and `Needs` explain most."""

    frontend: Frontend
    folding: Folding
    min_clip_frames: int
    room: int
    """The most that a clip's frames and labels may add up to."""
    ctc_subsampling: int | None
    window: int
    prompt: Prompt | None
    needs_language: bool
    """Whether a clip must have one. An evaluation can leave it to the model to detect."""
    reader: type[AudioReader]

    def fewest_frames(self, labels: Labels) -> int:
        return 1 if self.ctc_subsampling is None else frames_for_ctc(labels, self.ctc_subsampling)


class _Pending(NamedTuple):
    """A clip that is yet to be decoded."""

    entry: Entry
    text: str
    language: str | None
    labels: Labels = np.empty(0, np.int32)


class ClipEncoder:
    """An example's length is its frames, and its targets are its labels. Audio in a local file is not copied."""

    separator = None

    def __init__(self, rules: ClipRules, labeller: Labeller, normalizer: Normalizer | None = None) -> None:
        self._rules, self._labeller, self._normalizer = rules, labeller, normalizer
        settings = {"frontend": replace(rules.frontend, normalize="none"), "reader": rules.reader.__name__}
        self.key = digest("clips", vars(rules) | settings, labeller.key, normalizer and normalizer.key)

    def fields(self, source: Source) -> tuple[str, ...]:
        return manifests.wanted_fields(source)

    def locate(self, value: Any, folder: str, source: Source) -> tuple[Located, Iterable[str]]:
        return manifests.locate(value, folder)

    def encode(self, values: Sequence[Located], source: Source) -> list[Outcome]:
        read = [self._read(value, source) if isinstance(value, Entry) else value for value in values]
        measured = iter(self._side_by_side(self._labelled([each for each in read if isinstance(each, _Pending)])))
        return [next(measured) if isinstance(each, _Pending) else each for each in read]

    def _read(self, entry: Entry, source: Source) -> _Pending | Dropped | Malformed:
        if not isinstance(text := manifests.transcript_of(entry, source), str):
            return text
        try:
            prompt = self._rules.prompt
            language = prompt.language_of(manifests.language_of(entry)) if prompt else None
        except UserError as error:
            return Malformed("unknown language", f"{error} Set the module's language to one for all clips")
        if language is None and self._rules.needs_language:
            return Malformed("no language", "Set the module's language, or give each record a field of that name")
        return _Pending(entry, self._rules.folding(text), language)

    def _labelled(self, clips: list[_Pending]) -> list[_Pending]:
        prompt = self._rules.prompt
        encoded = self._labeller.encode([spaced(clip.text) if prompt else clip.text for clip in clips])
        return [
            clip._replace(labels=prompt.labels(ids, clip.language) if prompt and len(ids) else ids)
            for clip, ids in zip(clips, encoded, strict=True)
        ]

    def _side_by_side(self, clips: list[_Pending]) -> list[Outcome]:
        if any(clip.entry.remote for clip in clips):
            recordings = [list(group) for _, group in groupby(clips, lambda clip: clip.entry.name)]
            return list(chain.from_iterable(map_in_threads(self._of_recording, recordings, _DOWNLOADS_AT_ONCE)))
        first, rest = self._outcomes(clips[:_CLIPS_A_TASK]), clips[_CLIPS_A_TASK:]
        frames = sum(outcome.length for outcome in first if isinstance(outcome, Example))
        if frames < FRAMES_WORTH_THREADS * len(first):
            return first + self._outcomes(rest)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        tasks = [rest[start : start + _CLIPS_A_TASK] for start in range(0, len(rest), _CLIPS_A_TASK)]
        return [*first, *chain.from_iterable(map_in_threads(self._outcomes, tasks, min(cores, _MOST_THREADS)))]

    def _of_recording(self, clips: list[_Pending]) -> list[Outcome]:
        """A remote one is fetched once for all of them."""
        with on_disk([clip.entry for clip in clips]) as entries:
            return self._outcomes([clip._replace(entry=entry) for clip, entry in zip(clips, entries, strict=True)])

    def _outcomes(self, clips: list[_Pending]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with self._rules.reader() as reader:
            for entry, text, _, labels in clips:
                try:
                    outcomes.append(self._example(entry, text, labels, reader))
                except UnusableAudio as fault:
                    detail = ": ".join(filter(None, (entry.name, fault.detail)))
                    missed = {} if fault.reason in _FAULTS_OF_THE_DATA else self._missed(text)
                    outcomes.append(Dropped(fault.reason, detail, missed))
        return outcomes

    def _missed(self, text: str) -> dict[str, int]:
        scored = self._normalizer(text) if self._normalizer else text
        return {"clips": 1, "words": len(scored.split()), "characters": len(scored)}

    def _example(self, entry: Entry, text: str, labels: Labels, reader: AudioReader) -> Example:
        if len(labels) == 0:
            raise UnusableAudio("empty transcript")
        frontend, hasher = self._rules.frontend, xxhash.xxh3_128()
        samples = reader.read(entry.clip, frontend.max_seconds * (_BEFORE_TRIMMING if frontend.vad else 1), hasher)
        stretches = self._speech_in(samples)
        frames = frontend.fbank.frames(sum(stop - start for start, stop in stretches.tolist()))
        self._require_fit(frames, labels)
        hasher.update(stretches.tobytes())
        clip = embedded(entry.clip, samples) if entry.remote else entry.clip
        stored = StoredClip(clip, entry.name, text, labels, len(samples), stretches, hasher.digest())
        # Whisper's end of text is its unknown token too.
        unknown = None if self._rules.prompt else self._labeller.unknown
        notes = {
            "unknown token": unknown is not None and unknown in labels,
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
        if rules.prompt and len(labels) > rules.prompt.most_labels:
            raise UnusableAudio("transcript too long", f"{len(labels):,} labels")
        if max(frames, rules.window) + len(labels) > rules.room:
            raise UnusableAudio("too long for a batch", f"{frames:,} frames and {len(labels):,} labels")


def _as_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)
