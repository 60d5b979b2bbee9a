"""What was tiled and what that costs, as the user is told it."""

from typing import NamedTuple


class TiledChain(NamedTuple):
    nodes: list[str]  # of the source, in running order
    ops: int  # before tiling
    shape: tuple[int, ...]  # of its result
    grid: tuple[int, ...]  # the number of tiles along each axis of that


class Tiling(NamedTuple):
    chains: list[TiledChain]  # numbered as in each op's `origin.tile`; none if the model fits as it is
    arena: int  # bytes, of `memory`
    untiled_arena: int
    multiplications: int
    untiled_multiplications: int
    memory: str = "arena"  # the one that tiles are for: the arena, or a device's local memory
