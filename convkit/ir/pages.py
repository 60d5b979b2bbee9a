"""Hands memory back to the system between stages, so that peaks do not add up, and keeps it within one."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, BinaryIO, ParamSpec, TypeVar
from weakref import WeakSet

import numpy as np

from .dtypes import Array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MAPPED = WeakSet[mmap.mmap]()
_WORTH_RELEASING = 1 << 18  # bytes
_LARGEST_KEPT = 31 << 20  # just under the size beyond which glibc ignores a block


def mapped(file: BinaryIO) -> mmap.mmap:
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _MAPPED.add(content)
    return content


def unmapping(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets go of mapped files on return, since Windows cannot delete them until then. Graphs hold them in cycles."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        result = function(*arguments, **keywords)
        if _MAPPED and gc.isenabled():
            gc.collect()
        return result

    return call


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


def keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block that was ever freed, and new pages cost more than filling them."""
    np.empty(_LARGEST_KEPT, np.uint8)


def release_heap() -> None:
    """glibc keeps freed memory for itself unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
