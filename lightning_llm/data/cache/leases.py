"""How processes share a cache: leases say which entries each needs and what it will write, and locks divide work."""

import atexit
import json
import os
import socket
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from lightning_llm.data.atomic import atomic, remove

_HEARTBEAT_SECONDS = 30
_SILENCE_OF_THE_DEAD = 300


class Lease(NamedTuple):
    machine: str
    process: int
    held: list[str]
    claimed: int
    downloading: int
    stalled: bool
    """Whether the process waits for room or for a lock, and so releases nothing."""


class Hold:
    """Keeps entries from being evicted for as long as it is referred to."""


class Tenant:
    """This process in one cache: its lease is `<id>.json`, and its unfinished files are in the folder `<id>`."""

    def __init__(self, folder: Path) -> None:
        self.work = folder / uuid.uuid4().hex[:16]
        self.held: Counter[str] = Counter()
        self.claimed = self.downloading = self._stalls = 0
        self.credit = 0
        """The part of `claimed` that small writes may use without asking."""
        self.guard = threading.RLock()
        self._lease = self.work.with_suffix(".json")
        self._process = os.getpid()
        atexit.register(self._leave)

    def hold(self, keys: Iterable[str]) -> Hold:
        hold, counts = Hold(), Counter(keys)
        weakref.finalize(hold, self._release, counts).atexit = False
        with self.guard, suppress(OSError):  # A cache that cannot be written can still be read.
            self.held += counts
            self.publish()
        return hold

    def publish(self) -> None:
        with self.guard, atomic(self._lease) as partial:
            lease = Lease(_machine(), self._process, list(self.held), self.claimed, self.downloading, self._stalls > 0)
            partial.write_text(json.dumps(lease))

    @contextmanager
    def stalled(self) -> Iterator[None]:
        self._count_stall(1)
        try:
            yield
        finally:
            self._count_stall(-1)

    def others(self) -> list[Lease]:
        """The leases of the other live processes. What a dead one left behind is deleted."""
        leases = []
        for path in self.work.parent.glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                lease = Lease(*json.loads(path.read_bytes()))
                if not _is_alive(lease, path):
                    remove(path.with_suffix(""))
                    path.unlink()
                elif path != self._lease:
                    leases.append(lease)
        return leases

    def beat(self) -> None:
        with suppress(OSError):
            os.utime(self._lease)

    def _count_stall(self, change: int) -> None:
        with self.guard, suppress(OSError):
            self._stalls += change
            self.publish()

    def _release(self, counts: Counter[str]) -> None:
        # A forked worker holds copies of its parent's holds.
        if os.getpid() == self._process and self._lease.exists():
            with self.guard, suppress(OSError):
                self.held = self.held - counts
                self.publish()

    def _leave(self) -> None:
        if os.getpid() == self._process:
            remove(self.work)
            remove(self._lease)


_tenants: dict[int, dict[Path, Tenant]] = {}
"""Tenants by process id and folder, since a forked worker inherits those of its parent."""


def tenant_of(folder: Path) -> Tenant:
    own = _tenants.setdefault(os.getpid(), {})
    if not own:
        threading.Thread(target=_keep_beating, args=[own], daemon=True).start()
    return own.get(folder) or own.setdefault(folder, Tenant(folder))


def _keep_beating(tenants: dict[Path, Tenant]) -> None:
    while True:
        time.sleep(_HEARTBEAT_SECONDS)
        for tenant in list(tenants.values()):
            tenant.beat()


def _machine() -> str:
    """Within one of these, a process id means the same to everyone. Containers can share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}"


def _is_alive(lease: Lease, path: Path) -> bool:
    if lease.machine == _machine() and Path("/proc/self/stat").exists():
        try:
            return Path(f"/proc/{lease.process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False
    return time.time() - path.stat().st_mtime < _SILENCE_OF_THE_DEAD


@contextmanager
def advisory_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields False if another process holds the lock and `wait` is off. The system frees a dead holder's lock.

    Locks only save work. Results are renamed into place, so they are right where locking fails.
    """
    # A lock that is a file's mere presence would outlive a killed holder, so none is better.
    lock = FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False)
    proceed = True
    try:
        lock.acquire()
    except Timeout:
        proceed = False
    except (OSError, NotImplementedError):
        pass
    try:
        yield proceed
    finally:
        lock.release()
