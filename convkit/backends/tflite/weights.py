"""Streams large constants into a file, each distinct one once, without holding them in memory."""

import hashlib
import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ...ir import Array
from ...ir.pages import release_pages
from .schema import ALIGNMENT

CHUNK_BYTES = 4 << 20
LENGTH_BYTES = 4
_SAMPLES, _SAMPLE_BYTES = 16, 8
_TILE_ELEMENTS, _NARROWEST_TILE = 8192, 32
_CACHE_LINE = 64


class WeightStream:
    """Appends arrays from `start` on as aligned flatbuffer vectors: a length, then the bytes."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file, self.end = file, start
        self._positions: dict[tuple[int, bytes], int] = {}

    def store(self, array: Array) -> int:
        """The position of `array`'s bytes in the file."""
        key = (array.nbytes, _sample(array))
        if key in self._positions and not self._holds(self._positions[key], array):
            # Comparing with every look-alike in turn would take quadratic time.
            key = (array.nbytes, _digest(array))
        if key not in self._positions:
            self._positions[key] = self._append(array)
        release_pages(array)
        return self._positions[key]

    def _append(self, array: Array) -> int:
        padding = -(self.end + LENGTH_BYTES) % ALIGNMENT
        self._file.seek(self.end)
        # A length that overflows is never read: so large a file gives sizes in its Buffer tables.
        self._file.write(bytes(padding) + (array.nbytes % 2**32).to_bytes(LENGTH_BYTES, "little"))
        for chunk in _chunks(array):
            self._file.write(chunk)
        self.end += padding + LENGTH_BYTES + array.nbytes
        return self.end - array.nbytes

    def _holds(self, position: int, array: Array) -> bool:
        self._file.seek(position)
        return all(self._file.read(len(chunk)) == bytes(chunk) for chunk in _chunks(array))


def pack_nibbles(values: Array) -> Array:
    """Two 4-bit values to a byte, the first in the low half."""
    flat = _contiguous(np.atleast_1d(values)).reshape(-1)
    pairs = (np.append(flat, np.int8(0)) if flat.size % 2 else flat).view("<u2") & 0x0F0F
    pairs |= pairs >> 4
    return np.asarray(pairs, np.uint8)


def unpack_nibbles(packed: Array, shape: tuple[int, ...]) -> Array:
    pairs = packed.view(np.uint8).astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    values = pairs.view(np.int8)
    values ^= 8  # with the next line, this extends the sign
    values -= 8
    return values[: math.prod(shape)].reshape(shape)


def _sample(array: Array) -> bytes:
    """A few bytes from all over the array, the same whatever its type, shape and strides."""
    words = max(array.nbytes // _SAMPLE_BYTES, 1)
    run = _SAMPLE_BYTES // array.itemsize
    starts = [(words - 1) * index // (_SAMPLES - 1) * run for index in range(_SAMPLES)]
    return b"".join([array.flat[start : start + run].tobytes() for start in starts])


def _digest(array: Array) -> bytes:
    digest = hashlib.sha256()
    for chunk in _chunks(array):
        digest.update(chunk)
    return digest.digest()


def _chunks(array: Array) -> Iterator[memoryview]:
    """The array's bytes in C order, a bounded number at a time."""
    if array.nbytes <= CHUNK_BYTES:
        yield _contiguous(array.squeeze()).reshape(-1).view(np.uint8).data
        return
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    for part in (array[start : start + rows] for start in range(0, len(array), rows)) if rows else array:
        yield from _chunks(part)
        if part.flags.c_contiguous:  # the parts of a transposed array share their pages
            release_pages(part)


def _contiguous(array: Array) -> Array:
    if array.flags.c_contiguous or abs(array.strides[-1]) < _CACHE_LINE:
        return np.ascontiguousarray(array)
    # Each element of a row lies in another cache line; a narrow tile uses those lines up before they are evicted.
    copy = np.empty(array.shape, array.dtype)
    width = max(_NARROWEST_TILE, _TILE_ELEMENTS * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], width):
        copy[..., start : start + width] = array[..., start : start + width]
    return copy
