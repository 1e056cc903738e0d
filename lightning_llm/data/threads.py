"""Threads that neither Ctrl-C nor the program's end waits for, as both do for those of a `ThreadPoolExecutor`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_thread(work: Callable[[], R]) -> "Future[R]":
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def map_in_threads(work: Callable[[T], R], items: Sequence[T], at_once: int) -> list[R]:
    """`map` in threads. After a failure no more is begun, and the error is raised once the running work has ended."""
    outcomes: list[Future[R]] = []
    running: set[Future[R]] = set()
    for item in items:
        if len(running) == at_once:
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            if any(outcome.exception() for outcome in ended):
                break
        outcomes.append(in_thread(partial(work, item)))
        running.add(outcomes[-1])
    wait(running)
    return [outcome.result() for outcome in outcomes]


def map_ahead(work: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[R]:
    """A lazy `map` that works on the next items in threads, while the caller makes more items and uses the results."""
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(in_thread(partial(work, item)))
            if len(running) > at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)
