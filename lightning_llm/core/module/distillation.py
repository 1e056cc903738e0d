"""The options of a task that can learn from a teacher."""

import math
from pathlib import Path
from typing import Any

from lightning_llm.compat.lightning import set_hyperparameter
from lightning_llm.core.module.task import TaskModule
from lightning_llm.data.secrets import without_secrets
from lightning_llm.errors import UserError, require_share
from lightning_llm.modeling.loading.configs import require_known_kwargs


def use_teacher(
    module: TaskModule, teacher: str | Path | None, kwargs: dict[str, Any] | None, weight: float, temperature: float
) -> dict[str, Any]:
    """From a constructor: make `teacher`, if there is one, the reference. Gives the options for `packed.loss`."""
    if not isinstance(teacher, str | Path | None):
        raise UserError(f"teacher is a {type(teacher).__name__}. Save it with its tokenizer, and give the folder.")
    require_share(distillation_weight=weight)
    if not 0 < temperature < math.inf:
        raise UserError(f"distillation_temperature is {temperature}, but it must be above zero.")
    require_known_kwargs("teacher_kwargs", kwargs)
    if kwargs:
        set_hyperparameter(module, "teacher_kwargs", without_secrets(kwargs))
    if teacher is None:
        return {}
    module.use_reference(teacher, kwargs, is_teacher=True)
    return {"teacher": module.reference, "distillation_weight": weight, "temperature": temperature}
