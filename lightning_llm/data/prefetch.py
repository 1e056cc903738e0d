"""Getting the next window ready while this one trains.

The work runs in a process of its own, because a thread would hold up every step for the interpreter's lock. That
process only fills the cache and the ledger. If it fails, the rank meets the same fault itself and reports it.
"""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

# multiprocessing would re-run an unguarded main script, and a DataLoader worker may not use it.
_PROGRAM = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {} as child; child._serve()"


class Unsendable(Exception):
    """The call holds something that cannot be pickled, such as a lock or an open file."""


class Background:
    """A call in a child process, which ends when this object goes, or its own process."""

    def __init__(self, call: Callable[[], object]) -> None:
        try:
            payload = pickle.dumps(sys.path) + cloudpickle.dumps(call)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unsendable(f"Data is prepared by one process only, as the task cannot be copied: {error}.") from error
        self._process, self.stop = start_child(__name__, self, bufsize=0)
        threading.Thread(target=_send, args=(self._process.stdin, payload), daemon=True).start()

    def wait(self) -> None:
        """Block until the call has returned or failed."""
        self._process.stdout.read()


def start_child(module: str, owner: object, **options: Any) -> tuple[Any, Callable[[], object]]:
    """A process that runs the `_serve` of `module` once it is sent `sys.path`, and a way to end it before `owner`."""
    command, pipe = [sys.executable, "-P", "-c", _PROGRAM.format(module)], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, **options)
    return process, weakref.finalize(owner, _stop_child, process, os.getpid())


def _send(pipe: IO[bytes], payload: bytes) -> None:
    with suppress(OSError, ValueError):
        rest = memoryview(payload)
        while rest:
            rest = rest[pipe.write(rest) :]


def _stop_child(process: "subprocess.Popen[bytes]", owner: int) -> None:
    # A forked DataLoader worker holds a copy of this object, and must leave the process alone.
    if os.getpid() == owner:
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()


def _serve() -> None:
    sys.stdout = sys.stderr
    call = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The result stays alive, and with it its hold on the cache, until the parent has its own.
    result = call()
    os.close(1)
    threading.Event().wait()
    del result


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
