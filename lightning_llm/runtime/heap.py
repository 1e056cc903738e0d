"""Keeping freed memory between the micro-batches of a CPU run.

glibc hands each batch's activations and gradients back to the kernel, and the next batch then faults them in again,
at about a millisecond a megabyte. PyTorch caches a GPU's memory for the same reason.
"""

import ctypes
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# The thresholds at which glibc's own adjustment ends, once a process has freed large blocks.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}
_USERS_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


def keep_freed_memory() -> None:
    _set(_KEEPING)


def release_freed_memory() -> None:
    _set(_USUAL)


def _set(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _USERS_SETTINGS):
        libc = ctypes.CDLL(None)
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
