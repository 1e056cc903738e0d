"""Running a user's tools for a model, so that no call can stop or hang the rank.

A thread cannot be ended, and one that computes `9**9**9` keeps all others from running. So calls run in forked
processes, which also have any closure or notebook function as it is.
"""

import asyncio
import inspect
import os
import random
import signal
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from transformers.utils.chat_template_utils import get_json_schema

from lightning_llm.errors import UserError, import_function, one_line, require_positive
from lightning_llm.text.chat.calls import Call

Tool = Callable[..., Any]
Tools = str | list[str | Tool] | Tool | None
_LONGEST_RESULT = 1_000_000


class Result(NamedTuple):
    text: str
    has_failed: bool = False


class Toolbox:
    """Tools, each given as a function or by its import path. Their type hints and docstrings make their `schemas`."""

    def __init__(self, given: Tools, timeout: float, workers: int) -> None:
        require_positive(tool_timeout=timeout, tool_workers=workers)
        listed = [given] if isinstance(given, str) or callable(given) else list(given or ())
        functions = [import_function("tools", each) for each in listed]
        self.schemas = list(map(_schema_of, functions))
        self.names: list[str] = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise UserError(f"tools has two functions named {twice[0]}, and a model calls them by name. Rename one.")
        self._functions, self._timeout, self._most = dict(zip(self.names, functions, strict=True)), timeout, workers

    def start(self) -> "Workers":
        return Workers(self._functions, self._timeout, self._most)


class Workers:
    """Processes that run calls. Each is forked at its first need, and replaced if a call outlasts `timeout`."""

    def __init__(self, functions: Mapping[str, Tool], timeout: float, most: int) -> None:
        self._functions, self._timeout, self._most = functions, timeout, most
        self._processes: dict[Connection, int] = {}
        weakref.finalize(self, _end_all, self._processes, os.getpid())

    def run(self, calls: Sequence[Call], seeds: Sequence[int]) -> list[Result]:
        """What a tool draws from `random` or NumPy follows from its call's seed."""
        results = {number: fault for number, call in enumerate(calls) if (fault := self._fault_of(call))}
        waiting = deque(number for number in range(len(calls)) if number not in results)
        busy: dict[Connection, tuple[int, float]] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self._most:
                    number = waiting.popleft()
                    busy[self._hand_out((calls[number], seeds[number]), busy)] = (
                        number,
                        time.monotonic() + self._timeout,
                    )
                soonest = min(deadline for _, deadline in busy.values())
                ready = wait(list(busy), min(max(soonest - time.monotonic(), 0), 3600))
                for pipe, (number, deadline) in list(busy.items()):
                    if pipe in ready or time.monotonic() >= deadline:
                        results[number] = self._result_from(pipe, deadline)
                        del busy[pipe]
        finally:
            for pipe in busy:
                _end(self._processes, pipe)
        return [results[number] for number in range(len(calls))]

    def _fault_of(self, call: Call) -> Result | None:
        if call.name not in self._functions:
            return _error(f"There is no tool {call.name}. The tools are: {', '.join(self._functions)}.")
        return _error("The arguments cannot be read.") if call.arguments is None else None

    def _hand_out(self, work: tuple[Call, int], busy: Mapping[Connection, object]) -> Connection:
        for pipe in [pipe for pipe in self._processes if pipe not in busy]:
            try:
                pipe.send(work)
            except OSError:
                _end(self._processes, pipe)
            else:
                return pipe
        ours, theirs = Pipe()
        if (process := os.fork()) == 0:
            _serve(theirs, [ours, *self._processes], self._functions, self._timeout)
        theirs.close()
        self._processes[ours] = process
        ours.send(work)
        return ours

    def _result_from(self, pipe: Connection, deadline: float) -> Result:
        with suppress(EOFError, OSError):
            if pipe.poll():
                result: Result = pipe.recv()
                return result
        _end(self._processes, pipe)
        is_late = time.monotonic() >= deadline
        return _error(f"The tool took longer than {self._timeout:g} seconds." if is_late else "The tool crashed.")


def _serve(pipe: Connection, others: list[Connection], functions: Mapping[str, Tool], timeout: float) -> NoReturn:
    """Until the rank closes the pipe or dies. A scheduler's signal is for the rank, which finishes its step first."""
    try:
        os.setpgid(0, 0)
        for other in others:
            other.close()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        torch.set_num_threads(1)
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        while True:
            (name, arguments), seed = pipe.recv()
            random.seed(seed)
            np.random.seed(seed % 2**32)
            # Should the rank die meanwhile, the system ends a call that never returns.
            signal.alarm(int(min(timeout, 1e6)) + 2)
            pipe.send(_outcome(partial(functions[name], **arguments), loop))
            signal.alarm(0)
    finally:
        os._exit(0)


def _outcome(call: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> Result:
    try:
        value = call()
        return Result(str(loop.run_until_complete(value) if inspect.isawaitable(value) else value)[:_LONGEST_RESULT])
    except BaseException as error:  # It is the user's code.
        return _error(one_line(error))


def _error(cause: str) -> Result:
    """In the form that TRL gives one."""
    return Result(str({"error": cause}), True)


def _end(processes: dict[Connection, int], pipe: Connection) -> None:
    """With any programs that its tool has started."""
    process = processes.pop(pipe)
    pipe.close()
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(process, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(process, 0)


def _end_all(processes: dict[Connection, int], owner: int) -> None:
    for pipe in list(processes) if os.getpid() == owner else ():
        _end(processes, pipe)


def _schema_of(function: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a type of its own for each fault.
        raise UserError(
            f"tools: {getattr(function, '__name__', type(function).__name__)} cannot be described to the model. "
            f"{one_line(error)} It must be a function with type hints, and a docstring with an Args section."
        ) from error
