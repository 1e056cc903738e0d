"""A run's `model/` and `best/`."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import xxhash
from lightning import Trainer
from lightning_utilities import apply_to_collection
from transformers.utils.logging import set_tqdm_hook

from lightning_llm.console import say
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import exporting, is_export, obstacle_in
from lightning_llm.runtime.callbacks.journal import write_json
from lightning_llm.runtime.callbacks.monitor import Score, is_same_contest
from lightning_llm.runtime.strategies import with_whole_weights


class Exports:
    """Writes a run's exports. Every rank calls each method: the first writes, and the others wait for it."""

    def __init__(self, trainer: Trainer, run: Path, require_lock: Callable[[], None]) -> None:
        self._trainer, self._require_lock = trainer, require_lock
        self._module: Any = trainer.lightning_module
        self._final, self._best = run / "model", run / "best"

    def require_room(self) -> None:
        """Refuse a new run in a folder whose `model/` or `best/` is the user's own, which the run would take away."""
        for folder in (self._final, self._best) if hasattr(self._module, "export") else ():
            if not is_export(folder) and obstacle_in(folder):
                raise UserError(
                    f"The run would export to {folder}, which holds something else. "
                    "Move that away, or choose another trainer.default_root_dir."
                )

    def best_score(self) -> Score:
        score: Score = self._trainer.strategy.broadcast(self._read_score())
        return score

    def write_best(self, score: Score) -> None:
        """With LoRA only the adapter is written, until `write_final` merges it."""
        if hasattr(self._module, "export"):
            write = getattr(self._module, "export_lightly", self._module.export)
            self._on_whole(partial(self._write_best, write, score))

    def write_final(self, best: Score) -> None:
        if hasattr(self._module, "export"):
            self._on_whole(partial(self._write_final, best))

    def _on_whole(self, work: Callable[[], None]) -> None:
        self._require_lock()
        # Each export would draw transformers' progress bars across the run's own.
        previous = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
        try:
            with_whole_weights(self._trainer, work, awaited=True)
        finally:
            set_tqdm_hook(previous)

    def _write_final(self, best: Score) -> None:
        with _replacing(self._final) as folder:
            self._module.export(folder)
        if best and (self._best / "adapter_config.json").is_file() and hasattr(self._module, "export_merged"):
            self._write_best(partial(self._module.export_merged, self._best), best)

    def _write_best(self, write: Callable[[Path], None], score: Score) -> None:
        earlier = self._read_score()
        # A loss on other data, or another metric, is nothing to beat, and its model may well be the better one.
        kept_as = f"best-step-{earlier['step']}" if earlier and not is_same_contest(earlier, score) else None
        with _replacing(self._best, kept_as) as folder:
            write(folder)
            write_json(folder / "best.json", score)

    def _read_score(self) -> Score:
        path = self._best / "best.json"
        return dict(json.loads(path.read_bytes())) if self._trainer.is_global_zero and path.is_file() else {}


def content_of(batch: Any) -> int:
    """The sum of the hashes of a batch's rows, in any order. It tells the sets of users' own DataLoaders apart."""
    hashes: list[int] = []

    def add(tensor: torch.Tensor) -> None:
        rows = torch.atleast_2d(tensor.detach().cpu())
        hashes.extend(xxhash.xxh3_64_intdigest(row.flatten().clone().view(torch.uint8).numpy()) for row in rows)

    apply_to_collection(dict(batch) if isinstance(batch, Mapping) else batch, torch.Tensor, add, allow_frozen=True)
    return sum(hashes)


@contextmanager
def _replacing(folder: Path, kept_as: str | None = None) -> Iterator[Path]:
    """Export to `folder`. What may not be replaced there is moved aside, since a refusal would end the run."""
    if name := kept_as or (obstacle_in(folder) and f"{folder.name}-earlier"):
        names = (folder.with_name(name + f"-{number}" * (number > 1)) for number in count(1))
        aside = folder.rename(next(path for path in names if not path.exists()))
        reason = (
            "was chosen on other validation data or by another metric"
            if kept_as
            else "holds files that the run did not write"
        )
        say(f"{folder} {reason}, and is kept as {aside}.")
    with exporting(folder) as partial:
        yield partial
