"""Generated clips and manifests for the tests of speech."""

import io
import random

import numpy as np
import soundfile

from lightning_llm.demos.speech import speak
from tests.harness.tiny import write_jsonl

RATE = 16_000
TINY = {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "kernel_size": 5, "subsampling_channels": 4}


def encoded(samples, rate=RATE, format="WAV", subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=format, subtype=subtype)
    return buffer.getvalue()


def write_audio(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(samples, rate, path.suffix[1:].upper()))
    return path


def write_clips(folder, count, seed=0, name="manifest.jsonl"):
    """A manifest of `count` distinct clips of one to three words, and its records."""
    rng, records = random.Random(seed), []
    for number in range(count):
        text = " ".join(rng.choices(["go", "stop", "no", "red", "up"], k=rng.randint(1, 3)))
        records.append({"audio_path": f"audio/{seed}-{number}.wav", "transcription": text})
        write_audio(folder / records[-1]["audio_path"], speak(text, 1000 * seed + number))
    return write_jsonl(folder / name, records), records


def silence(seconds):
    return np.zeros(int(seconds * RATE))


def by_clip(batches):
    """Each clip's features without their padding, by the name of its audio."""
    return {
        path: mel[:length]
        for batch in batches
        for path, mel, length in zip(batch["audio_paths"], batch["mel"], batch["mel_lengths"], strict=True)
    }


def write_media(path, samples, codec, rate=RATE, **options):
    """An m4a or webm file of mono samples, by FFmpeg's own encoder."""
    import av

    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        kind = "s16" if samples.dtype == np.int16 else "dbl"
        frame = av.AudioFrame.from_ndarray(samples[None], format=kind, layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return path
