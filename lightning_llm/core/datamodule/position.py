"""The cursor of the steps that have been trained, as opposed to fetched."""

from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.runtime.batch_info import BatchInfo


class Position:
    """Follows the batches that reach the model. A step that is only half done counts as not begun."""

    def __init__(self, cursor: Cursor | None = None) -> None:
        self._before = self._after = cursor or Cursor()
        self._global_step = 0

    def hand_out(self, slot: BatchInfo, global_step: int) -> None:
        if slot.step is not None:
            self._before = slot.step.before
            self._after = slot.step.after if slot.ends_step else slot.step.before
            self._global_step = global_step

    def cursor(self, global_step: int) -> Cursor:
        return self._after if global_step > self._global_step else self._before
