"""Running a chat template, which is a stranger's program, within limits of time, memory and output.

transformers' Jinja sandbox keeps a template from Python's objects, but not from looping for ever or filling the
memory, and only the operating system can stop every way of doing that. So templates run in a child process.
"""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lightning_llm.data.prefetch import start_child
from lightning_llm.errors import UserError


class Refused(Exception):
    """The template raised an error."""


class Allowance(NamedTuple):
    """What one conversation may cost. Real templates take about a millisecond and add a few kilobytes."""

    seconds: float = 3
    """Processor time, so that a busy machine changes nothing."""
    memory: int = 500_000_000
    characters: int = 200_000

    def grown(self, size: int) -> "Allowance":
        """The allowance of a conversation of `size` bytes."""
        return Allowance(self.seconds + size / 100_000, self.memory + 100 * size, self.characters + 100 * size)


ALLOWANCE = Allowance()


def render_trusted(template: str, messages: list[Any], variables: dict[str, Any]) -> str:
    """The text that `apply_chat_template` gives, in this process and with no limits."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        rendered: Any = render_jinja_template([messages], chat_template=template, **variables)
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and raises whatever its expressions do.
        raise Refused(" ".join(str(error)[:500].split()).rstrip(".")) from None
    return str(rendered[0][0])


def render(template: str, messages: list[Any], variables: dict[str, Any]) -> str:
    """`render_trusted` within the limits. Passing one is a `UserError`, as skipping each record would take as long."""
    # Each process has its own child, because a forked worker must not talk on its parent's pipes.
    child = _children.get(os.getpid()) or _children.setdefault(os.getpid(), _Child())
    answer = child.ask(pickle.dumps((template, messages, variables)))
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Child:
    """The process that renders. It starts on first use and again after it has died, and ends with its parent."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def ask(self, request: bytes) -> str | Exception:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                _send(self._process.stdin, (ALLOWANCE, request))
                answer: str | Exception = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self._stop()
                if hasattr(signal, "SIGPROF") and self._process.returncode == -signal.SIGPROF:
                    return _past_limit("does not finish")
                return UserError(f"The process that runs the chat template ended with {self._process.returncode}.")
            except BaseException:
                # A child that lived on would give this answer to the next request.
                self._stop()
                raise
            return answer

    def _start(self) -> None:
        # The child has a session of its own, where Ctrl-C does not reach it.
        self._process, self._stop = start_child(__name__, self, start_new_session=True)
        _send(self._process.stdin, sys.path)


_children: dict[int, _Child] = {}


class _OutOfTime(BaseException):
    """No `Exception`, which Jinja swallows while it folds constants."""


def _send(pipe: Any, value: object) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _past_limit(what: str) -> UserError:
    return UserError(f"The chat template {what}, so it is broken or hostile. Set chat_template to another.")


def _serve() -> None:
    # A scheduler sends its notice to every process of a job, and the parent still needs this one to finish its step.
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    _import_renderer()
    at_rest = _address_space()
    with suppress(EOFError):
        while True:
            allowance, request = pickle.load(sys.stdin.buffer)
            _send(answers, _answer(request, allowance.grown(len(request)), at_rest))


def _import_renderer() -> None:
    """Import the renderer without torch or the `__init__` of transformers, which take five times as long as it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        for package in ("transformers", "transformers.utils"):
            sys.modules[package] = module_from_spec(find_spec(package))  # type: ignore[arg-type]
        render_trusted("", [], {})
    except (ImportError, AttributeError, Refused):
        # In another release of transformers the renderer may need the package's `__init__`.
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
        render_trusted("", [], {})


def _answer(request: bytes, allowance: Allowance, at_rest: int | None) -> str | Exception:
    try:
        try:
            _limit(allowance.seconds, at_rest and at_rest + allowance.memory)
            text = render_trusted(*pickle.loads(request))
        finally:
            _limit(0, None)
    except Refused as error:
        return error
    except _OutOfTime:
        return _past_limit(f"does not finish in {allowance.seconds:.0f} s")
    except MemoryError:
        return _past_limit(f"needs more than {allowance.memory / 1e6:,.0f} MB of memory")
    return text if len(text) <= allowance.characters else _past_limit(f"writes {len(text):,} characters")


def _limit(seconds: float, address_space: int | None) -> None:
    """Limit this process's processor time and memory. Zero and None lift the limits."""
    if sys.platform == "win32":
        return
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (address_space or most, most))
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    # Inside one long call into C, no handler runs. This signal has none, and ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds and seconds + 3)


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _address_space() -> int | None:
    """The bytes that this process has mapped, which only Linux tells."""
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") if statm.exists() else None
