"""glibc's allocator. With any other C library, these functions do nothing."""

import ctypes
import os
import platform
from functools import cache

# mallopt's parameters
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Have this process reuse what it frees, unless its environment already tunes the allocator.

    By default each training step hands its activations back to the operating system, and the next
    step waits for every page of them again.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if (glibc := _glibc()) and not tuned:
        glibc.mallopt(MMAP_THRESHOLD, 2**25)  # the most that every release accepts
        glibc.mallopt(TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)
