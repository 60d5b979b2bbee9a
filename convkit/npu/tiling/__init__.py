"""Runs chains of layers depth-first in tiles, so that their inner tensors never exist whole.

halos.py         what the op table and the target say of each op
regions.py       the part of each operand that a tile of a result needs
estimates.py     the memory and the work of every chain, on every grid of tiles
choice.py        the chains that cost least within a budget for the arena
local_memory.py  the same for a device's local memories
rewriting.py     the graph with those chains in tiles
checking.py      compares that graph with the untiled one
summary.py       what the user is told
"""
