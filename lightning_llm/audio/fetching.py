"""Remote audio that a manifest names. It is fetched while its shard is prepared, and is then kept inside that."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from lightning_llm.audio.manifests import Entry
from lightning_llm.audio.reading import SAMPLE_RATE, Clip, Samples
from lightning_llm.data.sources.remote.transfer import download_named


@contextmanager
def on_disk(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    """The entries of one recording, with a local path to it. Nothing lies there if the source has no such file."""
    if (remote := entries[0].remote) is None:
        yield entries
        return
    with TemporaryDirectory() as folder:
        found = (download_named(remote.beside, spelling, Path(folder)) for spelling in remote.spellings)
        path = next(filter(None, found), Path(folder, "missing"))
        yield [entry._replace(clip=entry.clip._replace(audio=str(path))) for entry in entries]


def embedded(clip: Clip, samples: Samples) -> Clip:
    """A clip of a local file as one that needs no file, and gives the same `samples`."""
    assert isinstance(clip.audio, str)
    if clip.duration is None and not clip.offset:
        return clip._replace(audio=Path(clip.audio).read_bytes())
    whole, file = (samples.clip(-1, 1 - 2**-15) * 32768).astype(np.int16), io.BytesIO()
    if np.array_equal(whole / np.float32(32768), samples):
        soundfile.write(file, whole, SAMPLE_RATE, format="FLAC")
    else:
        # Not WAV, whose header would hold the time of writing.
        soundfile.write(file, samples, SAMPLE_RATE, "FLOAT", format="AU")
    return Clip(file.getvalue())
