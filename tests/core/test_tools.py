"""Whatever a tool does, the model gets a result and the rank goes on."""

import asyncio
import gc
import os
import random
import sys
import time

import pytest

from lightning_llm import UserError
from lightning_llm.core.module.tools import Toolbox
from lightning_llm.text.chat.calls import Call


def act(how: str):
    """Does as it is told.

    Args:
        how: What to do.
    """
    return {
        "answer": lambda: [6 * 7],
        "await": lambda: asyncio.sleep(0, "late"),
        "raise": lambda: 1 / 0,
        "exit": lambda: sys.exit("no more"),
        "crash": lambda: os._exit(3),
        "sleep": lambda: time.sleep(600),
        "compute": lambda: 9 ** (9**9),
        "draw": random.random,
        "process": os.getpid,
    }[how]()


def run(workers, *ways, seeds=None):
    return workers.run([Call("act", {"how": how}) for how in ways], seeds or [0] * len(ways))


def test_each_fault_is_an_error_for_the_model_and_the_next_call_works():
    workers = Toolbox(act, 1.5, 2).start()
    results = run(workers, "compute", "sleep", "raise", "exit", "crash", "answer", "await")
    causes = ["The tool took longer than 1.5 seconds."] * 2 + ["division by zero", "no more", "The tool crashed."]
    assert results == [(str({"error": cause}), True) for cause in causes] + [("[42]", False), ("late", False)]
    wrong = workers.run([Call("other", {}), Call("act", None), Call("act", {"what": 1})], [0] * 3)
    for result, cause in zip(wrong, ["The tools are: act", "cannot be read", "unexpected keyword"], strict=True):
        assert result.has_failed
        assert cause in result.text


def test_a_draw_follows_from_the_calls_seed_and_no_process_outlives_the_workers():
    workers = Toolbox("tests.core.test_tools.act", 30, 3).start()
    assert [r.text for r in run(workers, *["draw"] * 4, seeds=[1, 2, 1, 2])] == [
        str(random.Random(n).random()) for n in (1, 2)
    ] * 2
    processes = {int(result.text) for result in run(workers, *["process"] * 9)}
    assert len(processes) == 3
    del workers
    gc.collect()
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_a_tool_that_the_model_could_not_be_told_of_is_refused():
    with pytest.raises(UserError, match=r"<lambda> cannot be described.*docstring"):
        Toolbox([lambda a: a], 1, 1)
    with pytest.raises(UserError, match="two functions named act"):
        Toolbox([act, act], 1, 1)
