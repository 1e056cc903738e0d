"""The option `max_tokens`: the count of the tokens that a run has trained on, and the end that it sets."""

from lightning import Trainer

from lightning_llm.compat.lightning import set_max_steps
from lightning_llm.errors import UserError


class TokenBudget:
    """Ends a run by moving the Trainer's `max_steps` to its last step, so that all which asks for the end agrees."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.trained: int | None = 0
        """Over all ranks. None after a checkpoint that holds no count."""
        self._of_last_step = 0
        self._given_max_steps: int | None = None

    def begin_fit(self, trainer: Trainer) -> None:
        """Before any checkpoint is loaded. A Trainer that has taken no step begins a new run."""
        self.trained = self.trained if trainer.global_step else 0
        self.end_if_spent(trainer, trainer.global_step)

    def count_step(self, trainer: Trainer, tokens: float | None) -> None:
        """Count the step that is under way. Earlier ones that were not counted are taken to have been as large."""
        if tokens is None and self.limit is not None:
            raise UserError("max_tokens is set, so with your own DataLoader compute_loss must also return tokens.")
        self._of_last_step = round(tokens or 0)
        before = trainer.global_step * self._of_last_step if self.trained is None else self.trained
        self.trained = before + self._of_last_step
        self.end_if_spent(trainer, trainer.global_step + 1)

    def end_if_spent(self, trainer: Trainer, step: int) -> None:
        if self.limit is not None and (self.trained or 0) >= self.limit:
            if self._given_max_steps is None:
                self._given_max_steps = trainer.max_steps
            set_max_steps(trainer, step)

    def release(self, trainer: Trainer) -> None:
        """Give the Trainer its own `max_steps` back."""
        if self._given_max_steps is not None:
            set_max_steps(trainer, self._given_max_steps)
            self._given_max_steps = None

    def steps_in_run(self, steps_taken: int) -> float | None:
        """The length of which the steps before the latest are the same share as their tokens are of `limit`."""
        if self.limit is None:
            return None
        if before := (self.trained or 0) - self._of_last_step:
            return (steps_taken - 1) * self.limit / before
        return steps_taken - 1 + self.limit / max(self._of_last_step, 1)
