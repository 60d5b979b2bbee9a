"""Control flow and random numbers. An option that holds a graph arrives as a function that runs it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..ir import Array
from .registry import integers, kernel, require

Subgraph: TypeAlias = Callable[[list[Array]], list[Array]]
MOST_ITERATIONS = 1_000_000


def _holds(condition: Array) -> bool:
    require(condition.dtype == bool and condition.size == 1, "the condition must be a single bool")
    return bool(condition.item())


@kernel
def if_(condition: Array, *arguments: Array, then_graph: Subgraph, else_graph: Subgraph) -> list[Array]:
    return (then_graph if _holds(condition) else else_graph)(list(arguments))


@kernel
def while_(*initial: Array, condition_graph: Subgraph, body_graph: Subgraph) -> list[Array]:
    state = list(initial)
    for _ in range(MOST_ITERATIONS + 1):
        (condition,) = condition_graph(state)
        if not _holds(condition):
            return state
        state = body_graph(state)
    raise ValueError(f"the loop is still running after {MOST_ITERATIONS:,} iterations")


def _generator(seed: int, seed2: int) -> "np.random.Generator":
    return np.random.default_rng([seed % 2**64, seed2 % 2**64] if seed or seed2 else None)


@kernel
def random_uniform(target: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    return _generator(seed, seed2).random(integers(target), np.float32)


@kernel
def random_standard_normal(target: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    return _generator(seed, seed2).standard_normal(integers(target), np.float32)
