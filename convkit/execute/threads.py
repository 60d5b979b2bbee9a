"""Shares a large kernel's blocks among the cores.

BLAS is kept to one thread meanwhile. Its own threads spin while they wait for each other, which makes a run
several times slower on a busy machine, and they would help only with products.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Block = TypeVar("Block")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MOST_THREADS = 8  # more would only wait for Python's lock
_ELEMENTS_PER_THREAD = 1 << 19  # about a millisecond of work, which repays starting a thread
PRODUCTS_PER_ELEMENT = 64  # multiplications in BLAS that take as long as one element elsewhere
_libraries = cache(ThreadpoolController)


def single_threaded_blas() -> AbstractContextManager[Any]:
    return _libraries().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


def for_each(work: Callable[[Block], object], blocks: Iterable[Block], elements: int) -> None:
    """Calls `work` on every block, in no set order. `elements` tells how much there is to do in all."""
    if elements < 2 * _ELEMENTS_PER_THREAD:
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
