"""A run's `scores.json`: what its exports have scored on benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.exports import add_notes, add_to_card, is_export, notes_of
from lightning_llm.runtime.callbacks.journal import write_json

SCORES = "scores.json"
Score = dict[str, Any]
"""A `task`, `how` it was run, its `metrics` and their `stderr`, and the `export` and `step` of the model."""


def read_scores(folder: Path) -> list[Score]:
    try:
        return list(json.loads((folder / SCORES).read_bytes())) if (folder / SCORES).is_file() else []
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / SCORES} is damaged. Move it away.") from error


def store_scores(export: Path, scores: Sequence[Score]) -> Path | None:
    """In the export's run, or in the export if it has none, and on its card. Another's model is left alone."""
    if not is_export(export):
        return None
    run = export.resolve().parent
    folder = run if (run / "metrics.csv").is_file() and (run / "checkpoints").is_dir() else export
    model = {"export": export.resolve().name, "step": notes_of(export).get("card", {}).get("step")}
    kept = {_identity(each): each for each in [*read_scores(folder), *(model | each for each in scores)]}
    write_json(folder / SCORES, list(kept.values()))
    if folder is export and (listed := notes_of(export).get("contents")):
        add_notes(export, contents=sorted({*listed, SCORES}))
    add_to_card(export, scores=[each for each in kept.values() if model.items() <= each.items()])
    return folder / SCORES


def _identity(score: Score) -> tuple[object, ...]:
    return tuple(score[key] for key in ("export", "step", "task", "how"))
