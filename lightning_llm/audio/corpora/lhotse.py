"""Lhotse's manifests: cuts, or supervisions with their recordings. Each supervision is a clip."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_llm.audio.corpora.clip_lists import Clips, as_list
from lightning_llm.audio.corpora.shelf import Shelf, name_of, parent_of
from lightning_llm.data.encoding import Dropped
from lightning_llm.data.formats import Malformed, Reader, place
from lightning_llm.data.sources.files import DataFile, LocalFile
from lightning_llm.errors import UserError

_KINDS = {
    "cuts": [{"supervisions", "start", "duration"}, {"tracks", "type"}],
    "supervisions": [{"recording_id", "start", "duration", "id"}],
    "recordings": [{"sources", "sampling_rate", "id"}],
}
_KEPT = ("id", "text", "language", "speaker", "gender")
# Lhotse rounds times to the sample.
_ROUNDING = 1e-3


def kind_of(record: Any) -> str | None:
    keys = record.keys() if isinstance(record, dict) else set()
    return next((kind for kind, shapes in _KINDS.items() if any(keys >= shape for shape in shapes)), None)


def find(shelf: Shelf, kinds: Sequence[tuple[DataFile, str]]) -> list[DataFile]:
    """From the files that are Lhotse's, each with its kind."""
    cuts, supervisions, recordings = ([file for file, own in kinds if own == kind] for kind in _KINDS)
    if cuts and supervisions:
        raise UserError(
            f"{shelf.source} holds both cuts ({name_of(cuts[0])}) and supervisions ({name_of(supervisions[0])}), "
            "which would give the same clips twice. Name one of the two kinds, with a glob if there are several files."
        )
    if recordings and not cuts and not supervisions:
        raise UserError(
            f"{recordings[0].name} has no transcripts. Name the supervisions, or the folder that holds both."
        )
    found = [as_list(shelf, file, partial(_of_cuts, shelf.stored(file), file.name), []) for file in cuts]
    for file in supervisions:
        own = _recordings_of(shelf, file, recordings)
        found.append(as_list(shelf, file, partial(_of_supervisions, shelf, file, own), own))
    return found


def _recordings_of(shelf: Shelf, supervisions: DataFile, listed: Sequence[DataFile]) -> list[LocalFile]:
    """The file that is named like the supervisions, or else all in their folder."""
    name = name_of(supervisions).replace("supervisions", "recordings")
    if name != name_of(supervisions) and (twin := shelf.beside(supervisions, name)):
        return [twin]
    if not (near := [file for file in listed if parent_of(file) == parent_of(supervisions)]):
        raise UserError(f"{supervisions.name} holds Lhotse's supervisions, but their recordings are not beside it.")
    shelf.companions.update(file.name for file in near)
    return list(map(shelf.local, near))


def _of_supervisions(shelf: Shelf, file: DataFile, beside: Sequence[LocalFile]) -> Clips:
    records = (record.value for each in beside for record in shelf.stored(each).records())
    recordings = {str(each["id"]): each for each in records if kind_of(each) == "recordings"}
    for _, position, value in shelf.stored(file).records():
        if kind_of(value) != "supervisions":
            yield position, _not_of_lhotse(value, "supervision")
        elif (recording := recordings.get(str(value["recording_id"]))) is None:
            yield position, Dropped("missing audio", f"{value['recording_id']} is not among the recordings")
        else:
            yield position, _clip(value, recording, 0, place(file.name, position))


def _of_cuts(reader: Reader, name: str) -> Clips:
    for _, position, cut in reader.records():
        yield from ((position, clip) for clip in _of_cut(cut, place(name, position)))


def _of_cut(cut: Any, where: str) -> Iterator[Any]:
    if kind_of(cut) != "cuts" or not isinstance(cut.get("supervisions", []), list):
        yield _not_of_lhotse(cut, "cut")
    elif "recording" not in cut:
        yield Malformed("cut without a recording", "it is mixed, padded or has only features. Use the cuts before that")
    elif not cut["supervisions"]:
        yield Dropped("empty transcript", f"{cut.get('id')} has no supervision")
    else:
        yield from (_clip(each, cut["recording"], cut["start"], where) for each in cut["supervisions"])


def _clip(supervision: Any, recording: Any, start: float, where: str) -> dict[str, Any] | Dropped | Malformed:
    """`start` is where the supervision's times count from."""
    try:
        if not math.isfinite(start + supervision["start"] + supervision["duration"]):
            return Malformed("bad offset or duration", "a start or the duration is not a number of seconds")
        if supervision["start"] < -_ROUNDING:
            return Dropped("begins in an earlier cut", str(supervision.get("id")))
        if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
            return Malformed("perturbed recording", f"it has {min(changes)}. Use the plain cuts, and set speeds")
        fields = (supervision.get("custom") or {}) | {name: supervision.get(name) or "" for name in _KEPT}
        times = {"offset": max(start + supervision["start"], 0), "duration": supervision["duration"]}
        return fields | _audio_of(recording, supervision.get("channel", 0), where) | times
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        return Malformed("not as Lhotse writes it", f"{type(error).__name__}: {error}")


def _audio_of(recording: Mapping[str, Any], channel: int | list[int], where: str) -> dict[str, Any]:
    first, *others = (channel or [0]) if isinstance(channel, list) else [channel]
    source = [each for each in recording["sources"] if first in each["channels"]][0]  # noqa: RUF015
    if source["type"] not in ("file", "url"):
        command = f'a command, "{source["source"]:.200}", and commands are never run'
        cause = command if source["type"] == "command" else f"of the type {source['type']}, which cannot be read"
        raise UserError(f"{where}: the audio of {recording['id']} is {cause}. Write it to files with save_audios.")
    is_chosen = len(source["channels"]) > 1 and not others
    return {"audio": str(source["source"])} | ({"audio_channel": source["channels"].index(first)} if is_chosen else {})


def _not_of_lhotse(value: Any, kind: str) -> Malformed:
    return value if isinstance(value, Malformed) else Malformed("not as Lhotse writes it", f"it is no {kind}")
