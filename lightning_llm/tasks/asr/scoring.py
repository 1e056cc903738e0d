"""From what a model heard to error rates: of each clip, of each source, and of all."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning import Trainer

from lightning_llm.audio.dataset import ASRDataset
from lightning_llm.audio.error_rates import EDITS, Normalizer, errors_of, rates_of, summed
from lightning_llm.audio.folding import Folding
from lightning_llm.data.stats import DataStats
from lightning_llm.tasks.asr.data import ASRDataModule


class Scores:
    """Of one batch. What was heard is folded as the transcripts were, and both then pass through the normaliser."""

    def __init__(self, batch: Any, heard: Sequence[str], folding: Folding, normalizer: Normalizer | None) -> None:
        self._texts = {"audio": batch["audio_paths"], "reference": batch["transcripts"], "transcript": heard}
        pairs = zip(batch["transcripts"], map(folding, heard), strict=True)
        self._counts = [errors_of(*map(normalizer or str, pair)) for pair in pairs]

    def sums(self) -> dict[str, int]:
        """Only a filler has no transcript."""
        real = [own for own, said in zip(self._counts, self._texts["reference"], strict=True) if said]
        return {"clips": len(real)} | summed(real)

    def of_clips(self) -> dict[str, Any]:
        counts = {name: [own[name] for own in self._counts] for name in ("word_errors", "words", *EDITS.values())}
        return counts | {name: [rates_of(own)[name] for own in self._counts] for name in ("wer", "cer")} | self._texts

    def samples(self) -> list[dict[str, str]]:
        return [dict(zip(self._texts, clip, strict=True)) for clip in zip(*self._texts.values(), strict=True)]


def metrics_of(totals: Mapping[str, float]) -> dict[str, float]:
    metrics = {"loss": totals["loss"] / max(totals["targets"], 1)}
    if "words" in totals:
        # An evaluation that is cut short answers for as large a share of the clips that were left out.
        share = totals["clips"] / max(totals["kept_clips"], 1)
        words, characters = share * totals["missed_words"], share * totals["missed_characters"]
        missed = dict.fromkeys(("words", "word_errors", "deletions"), words)
        missed |= dict.fromkeys(("characters", "character_errors"), characters)
        metrics |= rates_of({name: total + missed.get(name, 0) for name, total in totals.items()})
    return metrics | {name: totals[name] for name in ("unaligned_clips", "missed_clips") if totals.get(name)}


def missed_sums(trainer: Trainer, data: object, split: str, source: str) -> dict[str, float]:
    """Each word of a clip that the VAD or a limit left out is an error, or leaving it out would lower the rate."""
    stats = _stats_of(trainer, data, split, source)
    missed = {f"missed_{name}": stats.missed.get(name, 0) for name in ("clips", "words", "characters")}
    return {**missed, "kept_clips": stats.records_kept}


def _stats_of(trainer: Trainer, data: object, split: str, source: str) -> DataStats:
    """The source of a user's own DataLoader is its number."""
    loaders = trainer.val_dataloaders if split == "val" else trainer.test_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    for number, loader in enumerate(loaders if isinstance(loaders, list | tuple) else [loaders]):
        if str(number) == source and isinstance(dataset := getattr(loader, "dataset", loader), ASRDataset):
            return dataset.stats
    # Clips that are held out of `train` have passed its filters, so none of them is left out.
    windows = data.data_pipeline.evaluations.get(split) if isinstance(data, ASRDataModule) else None
    return windows.stats.get(source, DataStats()) if windows else DataStats()
