"""Trying again after a fault that may pass, and explaining one that will not."""

import errno
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lightning_llm.console import say
from lightning_llm.engine.secrets import redact
from lightning_llm.errors import UserError

T = TypeVar("T")

_LONGEST_PAUSE = 60
_ADVICE = {
    401: "Check your credentials, or whether a signed URL has expired.",
    404: "Check its name and revision, and your credentials if it is private.",
}
_ADVICE |= {403: _ADVICE[401], 410: _ADVICE[404]}


class Unreachable(UserError):
    """The network or the server kept failing."""


def with_retries(name: str, attempt: Callable[[], T], *, patient: bool = True, progress: Callable[[], int] = int) -> T:
    """`$LIGHTNING_LLM_ATTEMPTS` attempts with doubling pauses. One that raises `progress()` to a new high is free.

    A full disk is left to the caller. No error is chained, because a client's own can hold a signed URL.
    """
    allowed = int(os.environ.get("LIGHTNING_LLM_ATTEMPTS", "8")) if patient else 1
    failures = furthest = 0
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each client has exception types of its own.
            cause, pause = _judge(name, error)
        failures = 1 if progress() > furthest else failures + 1
        furthest = max(furthest, progress())
        if failures >= allowed:
            raise Unreachable(f"{name} could not be fetched: {cause}.")
        pause = min(pause or 2 ** (failures - 1) * random.uniform(0.5, 1), _LONGEST_PAUSE)
        say(f"{name}: {cause}. Trying again in {pause:.1f} s.")
        time.sleep(pause)


def _judge(name: str, error: BaseException) -> tuple[str, float]:
    """The cause, and the pause that the server asks for. Raises if another attempt cannot help."""
    cause = redact(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
    for link in _chain(error):
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(link.errno, link.strerror) from None
        response = getattr(link, "response", None)
        status = getattr(response, "status_code", None) or getattr(link, "status_code", None)
        if status in (408, 429) or (status or 0) >= 500:
            wait = str(getattr(response, "headers", {}).get("Retry-After", ""))
            return f"the server answered {status}", float(wait) if wait.isdigit() else 0
        if (status or 0) >= 400:
            raise UserError(f"{name}: the server answered {status}. {_ADVICE.get(status or 0, cause)}") from None
    if type(error) is FileNotFoundError:
        raise UserError(f"{name} is not there. {_ADVICE[404]}") from None
    if type(error) is PermissionError or "Credentials" in type(error).__name__:
        raise UserError(f"{name}: {cause}. {_ADVICE[401]}") from None
    if "OfflineMode" in type(error).__name__:
        raise Unreachable(f"{name} could not be fetched: {cause}.") from None
    return cause, 0


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
