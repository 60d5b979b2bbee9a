"""Hands memory back to the system, so that one stage's leftovers do not add to the next one's peak."""

import contextlib
import ctypes
import mmap
import sys
from typing import Any

from .dtypes import Array

_WORTH_RELEASING = 1 << 18  # bytes


def release_pages(array: Array | None) -> None:
    """Takes the file that a large array is mapped from out of resident memory. Reading brings it back.

    All of the file goes, since the system maps the pages around those that were read as well.
    """
    owner: Any = array if array is not None and array.nbytes >= _WORTH_RELEASING else None
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    # A private, writable mapping would lose its changes.
    if owner is not None and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        with contextlib.suppress(OSError):  # only advice
            owner.madvise(mmap.MADV_DONTNEED)


def release_heap() -> None:
    """glibc keeps freed memory for itself unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
