"""From a manifest to batches of fbank, against Lhotse's dynamic bucketing with features on the fly."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks._harness import OURS, Options, Result, Side, compare

CLIPS = 1000
BATCH_FRAMES = 16_000
FRAMES_A_SECOND = 100


def main(options: Options) -> None:
    manifest = _repeated(options.data / "speech" / "sentences" / "manifest.jsonl", options.scratch)
    cores = os.cpu_count() or 1
    sides = {OURS: partial(_ours, manifest, False), f"{OURS}, feature cache": partial(_ours, manifest, True)}
    for buckets, readers in itertools.product((10, 30), (0, cores)):
        sides[f"Lhotse, {buckets} buckets, {readers} reading threads"] = partial(_lhotse, manifest, buckets, readers)
    on_all = {name: partial(_on_cores, cores, side) for name, side in sides.items()}
    results = compare("An epoch of speech batches, in one process on all cores", on_all, options, "audio s")
    _require_agreement([turns[0] for turns in results.values()])
    for name, (turn, *_) in results.items():
        print(f"{name}: {turn.check['padding']:.1%} padding, {turn.check['fill']:.1%} of the budget")
    alone = {OURS: sides[OURS], "Lhotse, 30 buckets": partial(_lhotse, manifest, 30, 0)}
    alone = {name: partial(_on_cores, 1, side) for name, side in alone.items()}
    compare("The same on one core, as in a DataLoader's worker", alone, options, "audio s")
    once = {OURS: partial(_prepare, manifest, False), f"{OURS}, VAD": partial(_prepare, manifest, True)}
    compare("Preparing the clips, once for each cache folder, on all cores", once, options, "audio s")


def _repeated(source: Path, folder: Path) -> Path:
    records = [json.loads(line) for line in source.read_text().splitlines()]
    lines = [json.dumps(record | {"audio_path": str(source.parent / record["audio_path"])}) for record in records]
    (folder / "manifest.jsonl").write_text("\n".join(lines * round(CLIPS / len(lines))))
    return folder / "manifest.jsonl"


def _on_cores(count: int, side: Side, folder: Path) -> Result:
    import torch

    torch.set_num_threads(count)
    return side(folder)


def _ours(manifest: Path, cache_features: bool, folder: Path) -> Result:
    from lightning_llm import ASRDataset

    dataset = ASRDataset(manifest, batch_frames=BATCH_FRAMES, cache_features=cache_features)
    for _ in dataset:
        if not cache_features:
            break
    dataset.set_epoch(1)
    return _epoch((batch["mel"], batch["mel_lengths"], batch["transcripts"]) for batch in dataset)


def _lhotse(manifest: Path, buckets: int, threads: int, folder: Path) -> Result:
    from lhotse import CutSet, Fbank, FbankConfig, Recording, SupervisionSegment
    from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, OnTheFlyFeatures

    cuts = []
    for number, record in enumerate(map(json.loads, manifest.read_text().splitlines())):
        cut = Recording.from_file(record["audio_path"], recording_id=str(number)).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=record["transcription"])]
        cuts.append(cut if cut.sampling_rate == 16_000 else cut.resample(16_000))
    # Our budget also counts the text, which leaves about this much audio in a batch.
    seconds = 0.84 * BATCH_FRAMES / FRAMES_A_SECOND
    sampler = DynamicBucketingSampler(CutSet.from_cuts(cuts), max_duration=seconds, num_buckets=buckets, shuffle=True)
    features = OnTheFlyFeatures(Fbank(FbankConfig(num_filters=80)), num_workers=threads)
    dataset = K2SpeechRecognitionDataset(input_strategy=features)
    dataset[next(iter(sampler))]
    sampler.set_epoch(1)
    batches = (dataset[chosen] for chosen in sampler)
    return _epoch((b["inputs"], b["supervisions"]["num_frames"], b["supervisions"]["text"]) for b in batches)


def _epoch(batches: Iterable[tuple[Any, Any, list[str]]]) -> Result:
    """Each side has made its manifest and one batch before this."""
    began = time.perf_counter()
    shapes = [(*mel.shape[:2], int(lengths.sum()), max(map(len, texts))) for mel, lengths, texts in batches]
    seconds = time.perf_counter() - began
    frames = sum(real for _, _, real, _ in shapes)
    check = {
        "clips": sum(clips for clips, *_ in shapes),
        "padding": 1 - frames / sum(clips * longest for clips, longest, *_ in shapes),
        "fill": statistics.mean((longest + text) * clips for clips, longest, _, text in shapes) / BATCH_FRAMES,
    }
    return Result(seconds, frames / FRAMES_A_SECOND, check)


def _prepare(manifest: Path, vad: bool, folder: Path) -> Result:
    from lightning_llm import ASRDataset

    began = time.perf_counter()
    ASRDataset(manifest, vad=vad)
    seconds = time.perf_counter() - began
    return Result(seconds, sum(json.loads(line)["duration"] for line in manifest.read_text().splitlines()))


def _require_agreement(results: list[Result]) -> None:
    """Lhotse pads a clip's edges where Kaldi snips them, which gives it two more frames."""
    ours = results[0]
    if any(r.check["clips"] != ours.check["clips"] or abs(r.work / ours.work - 1) > 0.01 for r in results):
        raise SystemExit("The sides did not load the same audio.")
