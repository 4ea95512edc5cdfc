"""Tuning the C library's allocator, for the commands that allocate and free large arrays continuously."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory(max_bytes: int = 1 << 30) -> None:
    """Make glibc reuse freed blocks of up to `max_bytes`; returning them to the kernel costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, max_bytes)
