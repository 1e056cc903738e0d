"""One job at a time in a run folder, on any file system and from any node.

`flock` may fail, or succeed for everyone, on a network disk. So the holder keeps rewriting a file, and is taken for
dead once that stands still. No clocks are compared. The files are numbered, and a successor creates the next, which
only one of several can do.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning_llm.console import say
from lightning_llm.data.atomic import remove
from lightning_llm.errors import UserError

_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_OF_SILENCE = 15
_PREFIX = ".lock-"


class RunLock:
    """A run folder's lock, held from its construction until `release`, or until the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_new = not folder.exists()
        self._signature = json.dumps(_this_job()).encode() + b"\n"
        self._released = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._path = self._acquire()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def require_held(self) -> None:
        """Call this before a write: a job that was suspended for long has been taken for dead."""
        if not _read(self._path).startswith(self._signature):
            raise UserError(f"This job has lost {self._folder} to another, or its lock was deleted, so it stops.")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            if _read(self._path).startswith(self._signature):
                self._path.unlink()
            if self._is_new:
                self._folder.rmdir()

    def _acquire(self) -> Path:
        while True:
            names = (path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*"))
            earlier = sorted(int(name) for name in names if name.isdigit())
            if earlier and not self._outlast(self._folder / f"{_PREFIX}{earlier[-1]}"):
                continue
            path = self._folder / f"{_PREFIX}{max(earlier, default=0) + 1}"
            with suppress(FileExistsError):
                with path.open("xb") as file:
                    file.write(self._signature)
                for number in earlier:
                    remove(self._folder / f"{_PREFIX}{number}")
                return path

    def _outlast(self, path: Path) -> bool:
        """True once this lock file's holder is known to be dead, and False if the file goes. Raises if it lives."""
        first = _read(path)
        holder = _holder(first)
        if holder.get("machine") and holder["machine"] == _machine():
            if _start_of(holder["process"]) == holder["start"]:
                raise self._refusal(holder)
            return True
        say(f"{self._folder} was last used by {_name(holder)}. Making sure that it has ended.")
        deadline = time.monotonic() + _SECONDS_OF_SILENCE
        while time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_BEATS / 2)
            if not path.exists():
                return False
            if (now := _read(path)) and now != first:
                raise self._refusal(_holder(now))
        return True

    def _refusal(self, holder: dict[str, Any]) -> UserError:
        return UserError(
            f"{self._folder} is in use by {_name(holder)}. Stop that job, or choose another trainer.default_root_dir."
        )

    def _beat(self) -> None:
        for beat in count():
            if self._released.wait(_SECONDS_BETWEEN_BEATS):
                return
            # Opened each time, because NFS shows another node a change only once the file is closed.
            with suppress(OSError), self._path.open("r+b") as file:
                if file.read(len(self._signature)) == self._signature:
                    file.write(b"%d\n" % beat)


def _this_job() -> dict[str, Any]:
    place = {"host": socket.gethostname(), "machine": _machine(), "slurm_job": os.environ.get("SLURM_JOB_ID")}
    return place | {"process": os.getpid(), "start": _start_of(os.getpid()), "since": time.strftime("%F %T %Z")}


def _holder(content: bytes) -> dict[str, Any]:
    """The job that a lock file names. It is empty if that job was killed as it wrote its name."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(content.partition(b"\n")[0]))
    return {}


def _name(holder: dict[str, Any]) -> str:
    if not holder:
        return "another job"
    process = f"process {holder.get('process')} on {holder.get('host')}, started {holder.get('since')}"
    return f"SLURM job {holder['slurm_job']} ({process})" if holder.get("slurm_job") else process


def _machine() -> str | None:
    """An identity that is equal wherever the same processes have the same numbers. It is known on Linux only."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    return None


def _start_of(process: int) -> str | None:
    """When a live process started, which tells it from a later one of the same number."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return None if state in "ZX" else fields[18]
    return None


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""
