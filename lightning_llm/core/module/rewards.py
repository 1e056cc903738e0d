"""Finding a user's reward functions, calling them as TRL does, and checking what they give."""

import asyncio
import inspect
import math
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_llm.core.module.reward_model import RewardModel, names_model
from lightning_llm.data.sources.source import distinct
from lightning_llm.data.threads import in_thread
from lightning_llm.errors import UserError, import_function
from lightning_llm.modeling.loading.configs import require_known_kwargs
from lightning_llm.text.fields import folded

RewardFunction = Callable[..., Any]
Functions = str | list[str | RewardFunction | Path] | RewardFunction | Path | None


class Rewards:
    """Weighted reward functions, each given as itself or by its import path, and reward models.

    `option` is what messages call them.
    """

    def __init__(
        self,
        given: Functions,
        weights: Sequence[float] | None = None,
        option: str = "reward_funcs",
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require_known_kwargs("reward_model_kwargs", model_kwargs)
        functions: list[Any] = [given] if isinstance(given, str | Path) or callable(given) else list(given or ())
        self.weights = [1.0] * len(functions) if weights is None else [float(weight) for weight in weights]
        if functions and (len(self.weights) != len(functions) or not all(map(math.isfinite, self.weights))):
            raise UserError(f"reward_weights is {weights}, but it must be {len(functions)} number(s), one a function.")
        self._functions = [RewardModel(f, model_kwargs) if names_model(f) else _function(f, option) for f in functions]
        self._kind = "reward" if option == "reward_funcs" else "metric"
        self.names = distinct([_name(function) for function in self._functions])

    def load_models(self, device: torch.device) -> None:
        for function in self._functions:
            if isinstance(function, RewardModel):
                function.load(device)

    def score(self, arguments: Mapping[str, Any], records: Sequence[Mapping[str, Any]], places: list[str]) -> Tensor:
        """[completions, functions], with NaN where a function gave None. There is a record for each completion.

        `places` names the records' files and lines, for a message.
        """
        where = f" on the records at {', '.join(places[:3])}{', ...' * (len(places) > 3)}" if places else ""
        columns = []
        for name, function in zip(self.names, self._functions, strict=True):
            try:
                columns.append(_checked(_call(function, _arguments_for(function, arguments, records)), len(records)))
            except _Fault as fault:
                raise UserError(f"The {self._kind} function {name} failed{where}: {fault}") from fault.__cause__
        return torch.tensor(columns, dtype=torch.float64, device="cpu").view(len(columns), len(records)).T

    def total(self, scores: Tensor) -> Tensor:
        """The weighted sum of the scores that a completion has, or NaN if it has none."""
        return (scores * scores.new_tensor(self.weights)).nansum(1).masked_fill(scores.isnan().all(1), math.nan)


class _Fault(Exception):
    """What a reward function did wrong, and the way out."""


def _function(given: str | RewardFunction, option: str) -> RewardFunction:
    if isinstance(found := import_function(option, given), torch.nn.Module):
        raise UserError(f"{option}: {given if isinstance(given, str) else _name(given)} is not a function.")
    return found


def _name(function: object) -> str:
    return (
        _name(function.func)
        if isinstance(function, partial)
        else getattr(function, "__name__", type(function).__name__)
    )


def _arguments_for(
    function: RewardFunction, arguments: Mapping[str, Any], records: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """A list for each field. A parameter also finds a field that is spelt with capitals or stray spaces."""
    fields = dict.fromkeys(name for record in records for name in record)
    offered = {name: [record.get(name) for record in records] for name in fields} | dict(arguments)
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    alike = [folded(record) for record in records]
    for name, parameter in named.items():
        if name not in arguments and any(name in record for record in alike):
            offered[name] = [record.get(name) for record in alike]
        elif name not in offered and parameter.default is parameter.empty:
            raise _Fault(
                f"it takes {name}, but their fields are: {', '.join(fields) or 'none'}. "
                "Give every record that field, with null where it has no value."
            )
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return {name: value for name, value in offered.items() if takes_all or name in named}


def _call(function: RewardFunction, arguments: dict[str, Any]) -> Any:
    try:
        result = function(**arguments)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())).result()
        return result
    except Exception as error:  # It is the user's code.
        if isinstance(error, UserError) and isinstance(error.__cause__, ImportError):
            raise  # An extra is missing, which is no fault of these records.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise _Fault(f"it raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}") from error


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls of a process, since a client or a semaphore is bound to the loop that first used it.

    It runs in a thread, because a notebook's own loop is running in this one.
    """
    loop = asyncio.new_event_loop()
    in_thread(loop.run_forever)
    return loop


def _checked(result: Any, count: int) -> list[float]:
    way_out = "It must return a list with a finite number for each completion, or None where it does not apply."
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _Fault(f"it returned {'None' if values is None else f'one {type(values).__name__}'}. {way_out}")
    if len(values) != count:
        raise _Fault(f"it returned {len(values)} values for {count} completions. {way_out}")
    for number, value in enumerate(values, 1):
        if value is not None and not _is_finite(value):
            raise _Fault(f"it returned {str(value)[:60]!r} for completion {number}. {way_out}")
    return [math.nan if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
