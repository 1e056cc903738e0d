"""A record's audio and transcript, under the names that MELLE, NeMo, WeNet, Common Voice and WebDataset use."""

# os.path is several times as fast as pathlib, which tells over a million lines.
# ruff: noqa: PTH110, PTH111, PTH117, PTH118
import io
import math
import os.path
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import soundfile

from lightning_llm.audio.reading import Clip
from lightning_llm.data.encoding import Dropped, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.data.secrets import redact
from lightning_llm.data.sources.files import RemoteFile
from lightning_llm.data.sources.source import Source, preferred
from lightning_llm.text.fields import find_text, folded, names_of, other_task, text_fields
from lightning_llm.text.guessing import columns_hint

SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".webm", ".ogg", ".opus", ".oga", ".mp4", ".mkv", ".mka", ".sph")
ANY_SUFFIX = ".*"
"""Ends the path of remote audio that may have any of them."""

_AUDIO = (
    *("audio", "audio_path", "audio_filepath", "wav", "flac", "mp3", "ogg", "opus", "path", "file", "file_name"),
    *("audio_file_name", "m4a", "webm"),
)
_LANGUAGE = ("language", "lang", "locale")
_CHANNEL = "audio_channel"
_URL = re.compile(r"(?!demo:)[a-z][a-z0-9]*://", re.IGNORECASE)
_TEXT = ("transcription", "text", "txt", "transcript", "sentence")
_TIMES = ("offset", "duration", "start", "end")
_DURATION_TOLERANCE = 0.2


class Folder(str):
    """The folder of a manifest whose audio may be remote. A plain `str` stands for one whose audio is not."""

    beside: RemoteFile | None = None
    """The manifest, if it is remote."""
    prefix = ""
    """From the folder of a remote manifest to that which its paths start from."""

    @classmethod
    def of(cls, manifest: RemoteFile, prefix: str = "") -> "Folder":
        folder = cls(f"{manifest.name.partition('?')[0].rpartition('/')[0]}/{prefix}")
        folder.beside, folder.prefix = manifest, prefix
        return folder


class Remote(NamedTuple):
    """Where to look for audio: at the first of these paths that exists, from the folder of `beside`."""

    beside: RemoteFile
    spellings: tuple[str, ...]


class Entry(NamedTuple):
    """A record whose audio has been found."""

    clip: Clip
    name: str
    """The audio's path, or for audio inside the record, what the record calls it."""
    fields: dict[str, Any]
    remote: Remote | None = None


Located = Entry | Malformed | Fatal


def wanted_fields(source: Source) -> tuple[str, ...]:
    return _also_with_spaces(*_AUDIO, *_text_fields(source), *_TIMES, *_LANGUAGE, _CHANNEL)


def transcript_fields(source: Source) -> tuple[str, ...]:
    return _also_with_spaces(*_text_fields(source))


def locate(record: Any, folder: str) -> tuple[Located, list[str]]:
    """The record's entry, and the paths that were tried for its audio. Relative ones start from `folder`, if any."""
    if not isinstance(fields := _fields_of(record), dict):
        return fields, []
    audio, name = _audio_in(fields)
    if isinstance(audio, bytes):
        return Entry(Clip(audio), name, fields), []
    if not isinstance(audio, str) or "\0" in audio:
        return _no_audio(fields), []
    if not folder and not os.path.isabs(audio):
        return Fatal(f"{audio} cannot be found from a remote manifest. Put the audio inside Parquet or tar shards."), []
    try:
        clip = Clip(audio, *_stretch_in(fields), _channel_in(fields))
    except ValueError as error:
        return Malformed("bad offset or duration", str(error)), []
    if isinstance(folder, Folder) and (_URL.match(audio) or (folder.beside and not os.path.isabs(audio))):
        return _remote_entry(clip, audio.strip(), folder, fields), []
    tried = _search(audio, folder)
    path = tried[-1] if len(tried) > 1 and os.path.exists(tried[-1]) else tried[0]
    return Entry(clip._replace(audio=path), path, fields), tried


def has_audio(record: Any) -> bool:
    return isinstance(record, dict) and isinstance(fields := _fields_of(record), dict) and bool(_audio_in(fields)[0])


def language_of(entry: Entry) -> object:
    return next((entry.fields[field] for field in _LANGUAGE if entry.fields.get(field)), None)


def transcript_of(entry: Entry, source: Source) -> str | Dropped | Malformed:
    wanted = _text_fields(source)
    field = next((field for field in wanted if field in entry.fields), None)
    if field is None:
        detail = f"looked for {', '.join(wanted)}, and found {names_of(entry.fields)}. Set the source's text_field"
        return Malformed("no transcript field", detail + columns_hint(_without_audio(entry.fields), "text"))
    text = find_text({text_fields(source)[0]: entry.fields[field]}, source)
    return Dropped("empty transcript", entry.name) if isinstance(text, Dropped) else text


def transcript_in(record: Any, source: Source) -> str:
    """A record's transcript, found without looking for its audio. Empty if the record has none."""
    fields = _fields_of(record)
    text = transcript_of(Entry(Clip(""), "", fields), source) if isinstance(fields, dict) else None
    return text if isinstance(text, str) else ""


def misstates_duration(entry: Entry, seconds: float) -> bool:
    """Whether the audio is not as long as the record says, which may mean that the transcript is of other audio."""
    try:
        stated = entry.clip.duration or _seconds("duration", entry.fields.get("duration"))
    except ValueError:
        return True
    return stated is not None and abs(stated - seconds) > _DURATION_TOLERANCE


def _remote_entry(clip: Clip, audio: str, folder: Folder, fields: dict[str, Any]) -> Entry | Fatal:
    """A remote manifest is someone else's text, so it may not send requests to any other place than its own."""
    if _URL.match(audio):
        name = str(redact(audio))
        if folder.beside is not None and not _is_on_server_of(folder.beside.name, audio):
            way_out = "To allow that, download the manifest and train on your copy."
            return Fatal(f"{name} lies on another server or bucket than the manifest that names it. {way_out}")
        return Entry(clip, name, fields, Remote(RemoteFile(Source(audio), name, 0), ("",)))
    assert folder.beside is not None
    path = audio.replace("\\", "/")
    spellings = [path, f"clips/{path}"]
    if path.endswith(ANY_SUFFIX):
        spellings = [path.removesuffix(ANY_SUFFIX) + suffix for suffix in SUFFIXES]
    return Entry(clip, folder + path, fields, Remote(folder.beside, tuple(folder.prefix + each for each in spellings)))


def _is_on_server_of(manifest: str, url: str) -> bool:
    """fsspec reads `::` as a step to another file system."""
    parts = urlsplit(manifest)
    return url.startswith(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/") and "::" not in url.split("/", 3)[-1]


def _fields_of(record: Any) -> dict[str, Any] | Malformed | Fatal:
    if isinstance(record, str):
        if "\n" in record.strip():
            return Fatal("a list of transcripts has one clip a line. Set sample_by to line on its source.")
        # LibriSpeech's lists give a recording's name, a space and the transcript.
        name, _, text = record.strip().partition(" ")
        record = {"audio": f"{name}.flac", "text": text}
    if not isinstance(record, dict):
        detail = f"found {type(record).__name__}, where speech takes audio and text{other_task(record)}"
        return Malformed("not a record", detail)
    return {name.replace(" ", "_"): value for name, value in folded(record).items()}


def _also_with_spaces(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*names, *(name.replace("_", " ") for name in names))))


def _text_fields(source: Source) -> tuple[str, ...]:
    return (source.text_field.strip().lower().replace(" ", "_"),) if source.text_field else preferred(source, _TEXT)


def _audio_in(fields: dict[str, Any]) -> tuple[Any, str]:
    """A file's bytes and a name for them, else a path. Beside bytes, a path only says where they once were."""
    given = [fields[field] for field in _AUDIO if fields.get(field) not in (None, "")]
    # The `datasets` library stores audio as a dict of `bytes` and `path`.
    columns = [value if isinstance(value, dict) else {"bytes": value, "path": value} for value in given]
    paths = [column["path"] for column in columns if isinstance(column.get("path"), str)]
    columns = [column | {"bytes": _as_file(column)} if "array" in column else column for column in columns]
    content = next((column["bytes"] for column in columns if isinstance(column.get("bytes"), bytes)), None)
    if content is not None:
        return content, str(fields.get("__key__") or next(iter(paths), ""))
    return next(iter(paths), None), ""


def _without_audio(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _AUDIO}


def _as_file(sound: dict[str, Any]) -> bytes | None:
    """Samples as the `datasets` library decodes them, with any channels first, as the bytes of a WAV file."""
    try:
        samples = np.asarray(sound["array"])
        samples = samples if samples.dtype == np.int16 else samples.astype(np.float32)
        by_frame = samples.T if samples.ndim == 2 and samples.shape[0] < samples.shape[1] else samples
        kind = "PCM_16" if samples.dtype == np.int16 else "FLOAT"
        soundfile.write(file := io.BytesIO(), by_frame, int(sound["sampling_rate"]), kind, format="WAV")
    except (KeyError, ValueError, TypeError, IndexError, soundfile.SoundFileError):
        return None
    return file.getvalue()


def _no_audio(fields: dict[str, Any]) -> Malformed:
    if fields.keys().isdisjoint(_AUDIO):
        hint = other_task(fields) + columns_hint(fields, "audio", "text")
        return Malformed("no audio field", f"looked for {', '.join(_AUDIO)}, and found {names_of(fields)}{hint}")
    return Malformed(
        "no audio path", "the audio field holds no path, no file's bytes, and no array with its sampling_rate"
    )


def _stretch_in(fields: dict[str, Any]) -> tuple[float, float | None]:
    """A duration with no offset only describes the file, often wrongly, so it cuts nothing."""
    offset, start, end = (_seconds(name, fields.get(name)) for name in ("offset", "start", "end"))
    if offset is None and start is None and end is None:
        return 0.0, None
    offset = (start or 0.0) if offset is None else offset
    if end is not None and end < offset:
        raise ValueError(f"end ({end:g}) is before the start ({offset:g})")
    return offset, _seconds("duration", fields.get("duration")) if end is None else end - offset


def _channel_in(fields: dict[str, Any]) -> int | None:
    if (channel := fields.get(_CHANNEL)) in (None, ""):
        return None
    if not str(channel).strip().isdecimal():
        raise ValueError(f"{_CHANNEL} is {str(channel)[:40]}, but channels are counted from 0")
    return int(channel)


def _seconds(name: str, value: Any) -> float | None:
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return None
    try:
        seconds = float(_with_decimal_point(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < 1e9:
        raise ValueError(f"{name} is {str(value)[:40]}, which is not a number of seconds")
    return seconds


def _with_decimal_point(number: str) -> str:
    """The last comma or point is the decimal mark. The other kind, and spaces, group the thousands."""
    digits = "".join(number.split())
    if digits.rfind(",") > digits.rfind("."):
        return digits.replace(".", "").replace(",", ".")
    return digits.replace(",", "")


def _search(audio: str, folder: str) -> list[str]:
    """The spellings of a path, up to the first that exists."""
    tried: list[str] = []
    for path in _spellings(audio, folder):
        if path not in tried:
            tried.append(path)
            if os.path.exists(path):
                break
    return tried


def _spellings(audio: str, folder: str) -> Iterator[str]:
    if "://" in audio:
        yield audio
        return
    yield os.path.join(folder, audio)
    tidy = os.path.expanduser(audio.strip().replace("\\", "/"))
    yield os.path.join(folder, tidy)
    yield os.path.join(folder, "clips", tidy)  # Common Voice keeps them here.
