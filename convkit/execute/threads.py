"""Shares a large kernel's blocks among the cores, unless BLAS has threads of its own.

BLAS's threads spin while they wait for each other, and help only with products. So the command line keeps it to one.
That setting holds for the whole process, which is why the Python interface leaves it to its caller.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache

from threadpoolctl import ThreadpoolController

from .registry import Block

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MOST_THREADS = 8  # more would only wait for Python's lock
_ELEMENTS_PER_THREAD = 1 << 19  # about a millisecond of work, which repays starting a thread
PRODUCTS_PER_ELEMENT = 64  # multiplications in BLAS that take as long as one element elsewhere


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def single_threaded_blas() -> AbstractContextManager[object]:
    limit: AbstractContextManager[object] = _blas().limit(limits=1)
    return limit


def for_each(work: Callable[[Block], object], blocks: Iterable[Block], elements: int) -> None:
    """Calls `work` on every block, in no set order. `elements` tells how much there is to do in all."""
    if elements < 2 * _ELEMENTS_PER_THREAD or any(library.num_threads > 1 for library in _blas().lib_controllers):
        for block in blocks:
            work(block)
        return
    listed, errors = list(blocks), list[BaseException]()
    waiting = iter(listed)

    def drain() -> None:
        try:
            for block in waiting:
                work(block)
        except BaseException as error:
            errors.append(error)

    count = min(CORES, _MOST_THREADS, len(listed), elements // _ELEMENTS_PER_THREAD)
    # The context carries numpy's error state.
    helpers = [threading.Thread(target=copy_context().run, args=[drain]) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
