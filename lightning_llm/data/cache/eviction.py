"""Keeping a cache under its limit: room is claimed before it is used, and made by evicting what nobody holds."""

import os
import random
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from lightning_llm.console import say
from lightning_llm.data.atomic import remove
from lightning_llm.data.cache.leases import Hold, Tenant, advisory_lock, tenant_of
from lightning_llm.data.sizes import format_size
from lightning_llm.errors import UserError

_PATIENCE_SECONDS = 1800
# Longer than any pause between two looks for room, so a process that could go on has done so by then.
_DEADLOCK_SECONDS = 5
# Two downloads that left no room for what they are prepared into would wait for each other for ever.
_ROOM_FOR_A_SECOND_DOWNLOAD = 4
_SMALL_WRITE = 1_000_000


class NoRoom(UserError):
    """What is needed at once, by this process or by several that wait for each other, is more than the limit."""

    def __init__(self, limit: int, needed: int, advice: str = "") -> None:
        super().__init__(limit, needed, advice)
        self.limit, self.needed, self.advice = limit, needed, advice

    def __str__(self) -> str:
        # Rounded up, so that the size that is shown suffices.
        needed = format_size(self.needed * 1.006)
        return f"cache_limit is {format_size(self.limit)}, but {needed} is needed. Raise cache_limit{self.advice}."


class _Entry(NamedTuple):
    used: float
    size: int
    path: str
    key: str


class _Shortage(NamedTuple):
    needed: int
    is_deadlock: bool
    """Every other process that takes room is stalled too."""


class Evictor:
    """The files of `folder / "entries"` may be evicted. An entry's key is its name up to the first dot."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder = folder
        self._limit = limit
        self._count = 0

    def limit(self) -> int:
        """The cache's limit in bytes: by default, half of the disk space that it could take."""
        if self._limit is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._limit = (shutil.disk_usage(self._folder).free + sum(entry.size for entry in self._entries())) // 2
        return self._limit

    def hold(self, keys: Iterable[str]) -> Hold:
        return self._tenant.hold(keys)

    def stalled(self) -> AbstractContextManager[None]:
        """Mark this process as waiting for another, which must then not wait for this one to release anything."""
        return self._tenant.stalled()

    @contextmanager
    def room(self, size: int, *, download: bool = False, stalls: bool = True) -> Iterator[Path]:
        """Yields a name to write up to `size` bytes under. What is still there afterwards is deleted.

        Turn `stalls` off if another thread may release entries while this one waits.
        """
        tenant = self._tenant
        with tenant.guard:
            on_credit = not download and size <= tenant.credit
            tenant.credit -= size if on_credit else 0
        if not on_credit:
            self._claim(tenant, size, download, stalls)
        path = tenant.work / uuid.uuid4().hex
        try:
            tenant.work.mkdir(exist_ok=True)
            yield path
        finally:
            remove(path)
            self._account(tenant, -size, download, tell=not on_credit)

    @property
    def _tenant(self) -> Tenant:
        return tenant_of(self._folder / "leases")

    def _claim(self, tenant: Tenant, size: int, download: bool, stalls: bool) -> None:
        # Looking for room reads the whole folder under a lock, so a write claims for the next few as well. Large ones
        # may come from hundreds of processes at once, whose claims must leave room for each other.
        most = 0 if download else self.limit() // (200 if size < _SMALL_WRITE else 1000)
        spare = min(max(256, self._count // 4) * size, most)
        if self._try_claim(tenant, size, spare, download) is not None:
            with tenant.stalled() if stalls else nullcontext():
                self._wait_for_room(tenant, size, download, stalls)

    def _wait_for_room(self, tenant: Tenant, size: int, download: bool, stalls: bool) -> None:
        began = hopeful = time.monotonic()
        told = False
        while (shortage := self._try_claim(tenant, size, 0, download)) is not None:
            if not (stalls and shortage.is_deadlock):
                hopeful = time.monotonic()
            elif time.monotonic() - hopeful > _DEADLOCK_SECONDS:
                raise NoRoom(self.limit(), shortage.needed)
            waited = time.monotonic() - began
            if waited > _PATIENCE_SECONDS:
                raise UserError(
                    f"Other processes have kept the cache in {self._folder.parent} full for {waited / 60:.0f} minutes. "
                    "Raise cache_limit, or give each run a cache_dir of its own."
                )
            if waited > 30 and not told:
                say(f"Waiting for other processes to free room in {self._folder.parent}.")
                told = True
            time.sleep(random.uniform(0.5, 1) * min(0.05 + waited / 10, 2))

    def _try_claim(self, tenant: Tenant, size: int, spare: int, download: bool) -> _Shortage | None:
        """The claim is published before the count, so two that race both see it even where locks do not work."""
        with advisory_lock(self._folder / "locks" / "space"):
            with tenant.guard:
                tenant.claimed, tenant.credit = tenant.claimed - tenant.credit, 0
            self._account(tenant, size + spare, download)
            granted = False
            try:
                shortage = self._evict_for(tenant, download, spare)
                granted = shortage is None
            finally:
                if not granted:
                    self._account(tenant, -size - spare, download)
            with tenant.guard:
                tenant.credit += spare if granted else 0
            return shortage

    def _evict_for(self, tenant: Tenant, download: bool, spare: int) -> _Shortage | None:
        # Leases first: a claim that becomes an entry in between is then counted twice, and never missed.
        others, entries, limit = tenant.others(), self._entries(), self.limit()
        self._count = len(entries)
        own = self._fixed_size() + tenant.claimed + sum(entry.size for entry in entries if entry.key in tenant.held)
        if own - spare > limit:
            raise NoRoom(limit, own - spare)
        held = set(tenant.held).union(*(lease.held for lease in others))
        unheld = sorted(entry for entry in entries if entry.key not in held)
        kept = own + sum(entry.size for entry in entries if entry.key in held and entry.key not in tenant.held)
        kept += sum(lease.claimed for lease in others)
        theirs = sum(lease.downloading for lease in others)
        margin = (_ROOM_FOR_A_SECOND_DOWNLOAD - 1) * (theirs + tenant.downloading) if download and theirs else 0
        if kept + margin > limit:
            return _Shortage(kept + margin, all(lease.stalled for lease in others if lease.held or lease.claimed))
        excess = kept + sum(entry.size for entry in unheld) - limit
        for entry in unheld:
            if excess <= 0:
                break
            remove(Path(entry.path))
            excess -= entry.size
        return None

    def _account(self, tenant: Tenant, size: int, download: bool, tell: bool = True) -> None:
        with tenant.guard:
            tenant.claimed += size
            tenant.downloading += size if download else 0
            if tell:
                tenant.publish()

    def _entries(self, folder: str = "entries") -> list[_Entry]:
        entries = []
        with suppress(FileNotFoundError), os.scandir(self._folder / folder) as found:
            for item in found:
                with suppress(FileNotFoundError):
                    stat = item.stat()
                    if item.is_file():
                        entries.append(_Entry(stat.st_mtime, stat.st_size, item.path, item.name.partition(".")[0]))
        return entries

    def _fixed_size(self) -> int:
        """The bytes that are never evicted. Leases count double, as each is written beside its old self."""
        notes = sum(entry.size for folder in ("digests", "listings", "demo") for entry in self._entries(folder))
        return notes + 2 * sum(entry.size for entry in self._entries("leases"))
