"""The checkpoints of a run: written whole or not at all, and found again."""

import re
from functools import partial
from pathlib import Path

from lightning import Trainer

from lightning_llm.compat.lightning import wrapping_lone_write
from lightning_llm.console import say
from lightning_llm.data.atomic import flush_to_disk, partial_name, publish, remove
from lightning_llm.errors import UserError
from lightning_llm.runtime.distributed import on_first_rank
from lightning_llm.runtime.strategies.folder import is_whole


class Checkpoints:
    """A run's `checkpoints/`, with one `step-N.ckpt` for each save."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def by_step(self) -> dict[int, Path]:
        matches = ((re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in self.folder.glob("*.ckpt"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def latest(self) -> Path | None:
        paths = list(reversed(self.by_step().values()))
        for path in paths:
            if is_whole(path):
                return path
            say(f"{path} is cut short or damaged, and is passed over.")
        if paths:
            raise UserError(f"No checkpoint in {self.folder} can be read. Remove them to start the run again.")
        return None

    def save(self, trainer: Trainer, keep: int | None) -> None:
        """Write this step's checkpoint, and keep only the latest `keep`. Every rank must call this."""
        path = self.folder / f"step-{trainer.global_step}.ckpt"
        unfinished = Path(trainer.strategy.broadcast(str(partial_name(path))))
        try:
            # Lightning would leave the other ranks in a barrier, which a slow disk can time out.
            with wrapping_lone_write(trainer.strategy, partial(on_first_rank, trainer)):
                trainer.save_checkpoint(unfinished, weights_only=False)
            # A network disk may report a full quota only now.
            on_first_rank(trainer, lambda: flush_to_disk(unfinished))
        except OSError as error:
            remove(unfinished)
            raise UserError(
                f"{path} cannot be written: {error.strerror}. Make room, and start the run again."
            ) from error
        on_first_rank(trainer, partial(self._publish, unfinished, path, keep))

    def set_aside_after(self, step: int) -> None:
        """Move later checkpoints away, so that a run which went back never resumes from the branch that it left."""
        for later, path in self.by_step().items():
            if later > step:
                (self.folder / "superseded").mkdir(exist_ok=True)
                publish(path, self.folder / "superseded" / path.name)

    def _publish(self, unfinished: Path, path: Path, keep: int | None) -> None:
        publish(unfinished, path)
        for old in list(self.by_step().values())[: -keep if keep else 0]:
            remove(old)


def require_checkpoint(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not is_whole(path):
        raise UserError(f"{path} is not a checkpoint, or is cut short.")


def find_checkpoint(run_or_checkpoint: Path) -> Path:
    """A checkpoint of any strategy, or the latest of a run."""
    is_run = run_or_checkpoint.is_dir() and not (run_or_checkpoint.suffix == ".ckpt" or is_whole(run_or_checkpoint))
    path = Checkpoints(run_or_checkpoint).latest() if is_run else run_or_checkpoint
    if path is None:
        raise UserError(f"{run_or_checkpoint} holds no checkpoint. Give a run folder or a .ckpt file.")
    require_checkpoint(path)
    return path
