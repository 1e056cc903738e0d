"""The records of an optimiser step, from the plan alone."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llm.core.datamodule.changes import DERIVED_STATE
from lightning_llm.core.datamodule.pipeline import STEPS_AN_EPOCH, Pipeline
from lightning_llm.data.planning.cursor import Cursor, first_cursor
from lightning_llm.data.skipping import as_fields
from lightning_llm.data.stream import MicroBatch, Stream
from lightning_llm.errors import UserError, require_positive
from lightning_llm.runtime.checkpoints import Checkpoints
from lightning_llm.runtime.strategies.folder import is_whole, read_meta


class Start(NamedTuple):
    """Where the walk through the plan begins, and what the Trainer adds to that plan."""

    batches_per_step: int
    steps_an_epoch: int | None = None
    taken: int = 0
    cursor: Cursor = Cursor()


def start_in_run(pipeline: Pipeline, run: Path, step: int) -> Start | None:
    """The latest checkpoint before `step`, so that earlier windows stay closed. The last of all gives the settings."""
    whole = {taken: path for taken, path in Checkpoints(run).by_step().items() if is_whole(path)}
    if not whole:
        return None
    state, taken = _state_in(whole[max(whole)]), max((each for each in whole if each < step), default=0)
    settings = state["settings"]
    pipeline.restore(state | {"settings": settings | {STEPS_AN_EPOCH: None}})
    # Links in a folder of our own, since the run may be under way. It never changes a file that it has written.
    if (remembered := run.resolve() / "data_state" / Path(state["state_folder"]).name).is_dir():
        own = pipeline.stream().corpus.state_folder
        shutil.copytree(remembered, own, ignore=DERIVED_STATE, copy_function=os.symlink, dirs_exist_ok=True)
    cursor = Cursor.from_plain(_state_in(whole[taken])["cursor"]) if taken else Cursor()
    return Start(settings["batches_per_step"], settings.get(STEPS_AN_EPOCH), taken, cursor)


def _state_in(checkpoint: Path) -> dict[str, Any]:
    for state in read_meta(checkpoint).values():
        if isinstance(state, dict) and "cursor" in state:
            return state
    raise UserError(f"The checkpoints of {checkpoint.parent.parent} do not say where its data stood.")


def records_at(pipeline: Pipeline, step: int, start: Start) -> list[dict[str, Any]]:
    """Each one's `file`, `line`, `source`, `tokens` and `micro_batch`, in the order of the batches."""
    require_positive(step=step)
    planned, (corpus, packer, stage) = pipeline.stream(), pipeline.stage_of(step)
    if stage is not None and start.taken <= stage.step:
        start = start._replace(taken=stage.step, cursor=first_cursor(stage))
    with closing(Stream(corpus, packer, prefetch=False)) as stream:
        stream.repeats, stream.skipper, stream.steps_an_epoch = planned.repeats, planned.skipper, start.steps_an_epoch
        batches = next(each for number, each in _steps(stream, start) if number == step)
        return [
            as_fields(*origin) | {"source": piece.source, "tokens": piece.length, "micro_batch": batch.slot}
            for batch in batches
            for piece in batch.pieces
            for origin in piece.origins
        ]


def _steps(stream: Stream, start: Start) -> Iterator[tuple[int, list[MicroBatch]]]:
    taken, cursor = start.taken, start.cursor
    while True:
        for step, batches in stream.steps(cursor, start.batches_per_step, 0, 1, taken):
            taken, cursor = taken + 1, step.after
            yield taken, batches
