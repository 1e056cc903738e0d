"""Trying again after a fault that may pass, and explaining one that will not."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from operator import call
from typing import Any, TypeVar, cast

from tenacity import Retrying, retry_if_exception, wait_exponential, wait_random_exponential
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from lightning_llm.console import say
from lightning_llm.data.secrets import redact
from lightning_llm.errors import UserError

T = TypeVar("T")

_LONGEST_PAUSE = 60
# Hugging Face counts requests in windows of five minutes, and the machines of a large job may use up several.
_PATIENCE_WITH_LIMITS = 1800
_ADVICE = {
    # To a caller with no token, Hugging Face answers 401 for a repository that does not exist.
    401: "Check its name and your credentials, or whether a signed URL has expired.",
    403: "Check your credentials, the terms of a gated repository, or whether a signed URL has expired.",
    404: "Check its name and revision, and your credentials if it is private.",
}
_ADVICE |= {410: _ADVICE[404]}


class Unreachable(UserError):
    """The network or the server kept failing."""


class NotFound(UserError):
    """The source has no such file."""


@dataclass
class _Fault(Exception):
    """A failure that another attempt may not meet."""

    cause: str
    asked_pause: float = 0
    is_rate_limit: bool = False


def with_retries(name: str, attempt: Callable[[], T], *, patient: bool = True, progress: Callable[[], int] = int) -> T:
    """`$LIGHTNING_LLM_ATTEMPTS` attempts with doubling pauses, and as many again when `progress()` is at a new high.

    An attempt that meets a rate limit is not counted, for half an hour. A full disk is left to the caller. No error
    is chained, because a client's own can hold a signed URL.
    """
    furthest = 0
    while True:
        retrying = _retrying(name, progress, furthest) if patient else call
        try:
            return cast(T, retrying(_judged, name, attempt))
        except _Fault as fault:
            if progress() <= furthest:
                raise Unreachable(f"{name} could not be fetched: {fault.cause}.") from None
            furthest = progress()


def _retrying(name: str, progress: Callable[[], int], furthest: int) -> Any:
    """Tries again for as long as `progress()` does not pass `furthest`."""
    allowed, failures = int(os.environ.get("LIGHTNING_LLM_ATTEMPTS", "8")), count(1)
    # Half of each pause is drawn, or all the machines of a job would come back in the same moment.
    doubling = wait_exponential(0.5, _LONGEST_PAUSE / 2) + wait_random_exponential(0.5, _LONGEST_PAUSE / 2)

    def gives_up(state: Any) -> bool:
        is_last = not state.outcome.exception().is_rate_limit and next(failures) >= allowed
        return is_last or state.idle_for + state.upcoming_sleep > _PATIENCE_WITH_LIMITS

    def pause(state: Any) -> Any:
        return state.outcome.exception().asked_pause + doubling(state)

    def tell(state: Any) -> None:
        say(f"{name}: {state.outcome.exception().cause}. Trying again in {state.upcoming_sleep:.1f} s.")

    may_pass = retry_if_exception(lambda error: isinstance(error, _Fault) and progress() <= furthest)
    return Retrying(retry=may_pass, wait=pause, stop=gives_up, before_sleep=tell, reraise=True)


def _judged(name: str, attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except UserError:
        raise
    except Exception as error:  # Each client has exception types of its own.
        raise _judge(name, error) from None


def _judge(name: str, error: BaseException) -> _Fault:
    """The fault that a client's error stands for. Raises if another attempt cannot help."""
    cause = redact(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
    for link in _chain(error):
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(link.errno, link.strerror) from None
        if "OfflineMode" in type(link).__name__:
            raise Unreachable(f"{name} could not be fetched, as HF_HUB_OFFLINE is set.") from None
        response = getattr(link, "response", None)
        status = getattr(response, "status_code", None) or getattr(link, "status_code", None) or 0
        if status in (408, 429) or status >= 500:
            return _Fault(
                f"the server answered {status}", _asked_pause(getattr(response, "headers", {})), status == 429
            )
        # ModelScope's client knows that a 403 in the middle of a listing passes, and wraps it in such an error.
        if status >= 400 and not getattr(error, "retryable", False):
            kind = NotFound if status in (404, 410) else UserError
            raise kind(f"{name}: the server answered {status}. {_ADVICE.get(status, cause)}") from None
    if type(error) is FileNotFoundError:
        raise NotFound(f"{name} is not there. {_ADVICE[404]}") from None
    if type(error) is PermissionError or "Credentials" in type(error).__name__:
        raise UserError(f"{name}: {cause}. {_ADVICE[401]}") from None
    return _Fault(cause)


def _asked_pause(headers: Mapping[str, str]) -> float:
    """`RateLimit` lists each quota with what remains of it, `r`, and the seconds until it is renewed, `t`."""
    quotas = [dict(re.findall(r"\b([rt])\s*=\s*(\d+)", quota)) for quota in headers.get("RateLimit", "").split(",")]
    pauses = [float(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"]
    with suppress(InvalidHeader):
        pauses.append(Retry().parse_retry_after(headers.get("Retry-After", "0")))
    return max(pauses, default=0)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
