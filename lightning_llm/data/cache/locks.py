"""Locks that only save work. Results are renamed into place, so they are right where locking fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def advisory_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields False if another process holds the lock and `wait` is off. The system frees a dead holder's lock."""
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
