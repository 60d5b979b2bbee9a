"""Reads the samples that `--data` names, one at a time, and writes arrays as .npz."""

import contextlib
import itertools
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy

from ..errors import ModelError, UsageError, nearest
from ..ir import Array, Shape
from .folders import files_in, in_turns, is_sample_file
from .onnx_test_data import is_test_data, read_test_data
from .pictures import Pixels, is_picture, read_picture

__all__ = ["Pixels", "Sample", "checked_samples", "read_samples", "sample_files", "write_arrays"]

Inputs: TypeAlias = Mapping[str, tuple[np.dtype[np.generic], Shape]]
Outputs: TypeAlias = Mapping[str, int | None]
_Shapes: TypeAlias = dict[str, tuple[int, ...]]

# zipfile raises RuntimeError for a member that seems encrypted or packed in an unknown way.
_DAMAGE = (ValueError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class Sample(NamedTuple):
    feeds: dict[str, Array]
    expected: dict[str, Array]
    is_given: bool = False  # the user stated expected results
    is_probe: bool = False  # made up to find faults, and not to be plausible


def sample_files(path: Path) -> list[Path]:
    with _blaming(path):
        return files_in(path) if path.is_dir() else [path]


def read_samples(
    path: Path, inputs: Inputs, outputs: Outputs, pixels: Pixels | None = None, mixed: bool = False
) -> Iterator[Sample]:
    """The samples in a file or a folder. `outputs` gives each output's rank, if it is known.

    They come in the order of their paths, or if `mixed`, from each subfolder in turn.
    """
    files = sample_files(path)
    if pixels and not any(map(is_picture, files)):
        raise UsageError(f"--mean and --std apply to images, and {path} holds none")
    if is_test_data(files[0]):
        for folder, tensors in itertools.groupby(files, lambda file: file.parent):
            with _blaming(folder):
                yield from checked_samples([read_test_data(list(tensors), inputs, outputs)], inputs, outputs)
        return
    for file in in_turns(files) if mixed else files:
        with _blaming(file):
            yield from (_checked(sample, inputs) for sample in _read_file(file, inputs, outputs, pixels))


def checked_samples(
    samples: Iterable[Mapping[str, Array] | Array], inputs: Inputs, outputs: Outputs
) -> Iterator[Sample]:
    """Samples that are given in memory, as arrays by name or as the array of the only input."""
    for arrays in samples:
        if isinstance(arrays, np.ndarray):
            if len(inputs) != 1:
                raise UsageError(f"the model has {len(inputs)} inputs, so `data` must give the arrays by name")
            arrays = dict.fromkeys(inputs, arrays)
        _check_names(list(arrays), inputs, outputs)
        held = {name: _HeldArray(array) for name, array in arrays.items()}
        yield from (_checked(sample, inputs) for sample in _split(held, inputs, outputs))


def _checked(sample: Sample, inputs: Inputs) -> Sample:
    _check_shapes(sample.feeds, inputs)
    return Sample(
        {name: _cast(name, sample.feeds[name], dtype) for name, (dtype, _) in inputs.items()}, sample.expected
    )


def write_arrays(file: Path | IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Writes an .npz. `numpy.savez` takes names as keywords, so it cannot store one called `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array), allow_pickle=False)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except (MemoryError, OverflowError) as error:
        raise ModelError(f"{path} is damaged, or a sample in it is too large for memory") from error
    except _DAMAGE as error:
        raise ModelError(f"{path} is damaged, or not what its suffix says: {error}") from error


def _read_file(path: Path, inputs: Inputs, outputs: Outputs, pixels: Pixels | None) -> Iterator[Sample]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if file.peek(1)[:1] == b"\x80":
            raise ModelError("it is a pickle, which is never loaded; save the arrays with numpy.savez")
        if not is_sample_file(path):
            raise ModelError("samples must be an .npz, an .npy, an image, an input_N.pb, or a folder of those")
        if suffix == ".npz":
            with zipfile.ZipFile(file) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                _check_names(list(members), inputs, outputs)
                arrays = {name: _StoredArray(name, archive.open(member)) for name, member in members.items()}
                yield from _split(arrays, inputs, outputs)
            return
        if len(inputs) != 1:
            raise ModelError(f"it holds one array, but the model has {len(inputs)} inputs; use an .npz that names them")
        ((name, (dtype, shape)),) = inputs.items()
        if suffix == ".npy":
            yield from _split({name: _StoredArray(name, file)}, inputs, {})
        else:
            yield Sample({name: read_picture(file, name, np.dtype(dtype), shape, pixels)}, {})


class _HeldArray:
    def __init__(self, array: Array) -> None:
        self.shape, self._array = array.shape, array

    def samples(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        return map(np.asarray, self._array.reshape(count, *shape))


class _StoredArray:
    """An array in .npy form, of which only the header has been read."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_fortran, self._dtype = read_header(stream)
        self._name, self._stream = name, stream
        if self._dtype.hasobject:
            raise ModelError(f"{name} holds pickled objects, which are never loaded; save it as an array of numbers")
        if self._dtype.kind not in "biufc":
            raise ModelError(f"{name} holds {self._dtype}, not numbers")

    def samples(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        if self._is_fortran:  # its samples are interleaved
            yield from map(np.array, self._read(self.shape).reshape(count, *shape))
        else:
            yield from (self._read(shape) for _ in range(count))

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self._dtype.itemsize
        content = self._stream.read(size)
        if len(content) != size:
            raise ValueError(f"the data of {self._name} ends early")
        array = np.ndarray(shape, self._dtype, content, order="F" if self._is_fortran else "C")
        return array.astype(self._dtype.newbyteorder("="), order="C")


def _check_names(names: list[str], inputs: Inputs, outputs: Outputs) -> None:
    choices = f"the inputs are {', '.join(inputs) or 'none'} and the outputs are {', '.join(outputs)}"
    for name in names:
        if name not in inputs and name not in outputs:
            hint = nearest(name, [other for other in (*inputs, *outputs) if other not in names]) or f"; {choices}"
            raise ModelError(f"the model has no input or output named {name}{hint}")
    if missing := [name for name in inputs if name not in names]:
        raise ModelError(f"it has no array for the input {', '.join(missing)}")


def _split(arrays: Mapping[str, _HeldArray | _StoredArray], inputs: Inputs, outputs: Outputs) -> Iterator[Sample]:
    count, shapes = _stacking({name: array.shape for name, array in arrays.items()}, inputs, outputs)
    columns = [array.samples(count, shapes[name]) for name, array in arrays.items()]
    for row in zip(*columns, strict=True) if arrays else [()]:
        named = dict(zip(arrays, row, strict=True))
        yield Sample({name: named[name] for name in inputs}, {name: named[name] for name in outputs if name in named})


def _stacking(shapes: _Shapes, inputs: Inputs, outputs: Outputs) -> tuple[int, _Shapes]:
    """How many samples the arrays hold, on a new first axis or on the batch axis, and the shapes of one sample."""
    ranks = {name: rank for name, rank in outputs.items() if name in shapes and rank is not None}
    ranks |= {name: len(shape) for name, (_, shape) in inputs.items()}
    for name, rank in ranks.items():
        if len(shapes[name]) - rank not in (0, 1):
            if name in inputs:
                raise ModelError(_wrong_shape(name, shapes[name], inputs[name][1]))
            hint = _taken_as_results([name])
            raise ModelError(f"{name} has the shape {list(shapes[name])}, but the model has {rank} axes{hint}")
    batches = {name: n for name, (_, shape) in inputs.items() if (n := _count_batches(name, shapes[name], shape))}
    if all(ranks[name] == 1 and inputs[name][1] != (1,) for name in batches):  # a vector that is merely too long
        batches = {}
    if not batches and all(len(shapes[name]) == rank for name, rank in ranks.items()):
        return 1, shapes
    counts = {name: shape[0] for name, shape in shapes.items() if len(shape) > ranks.get(name, 0)} | batches
    if count := max(batches.values(), default=0):  # the expected results are then cut likewise
        results = (name for name in shapes if name not in inputs and name not in counts and shapes[name])
        batches |= {name: count for name in results if shapes[name][0] % count == 0}
    counts |= batches
    if len({counts.get(name) for name in shapes}) > 1:
        found = (f"{name} has {counts[name]}" if name in counts else f"{name} is not stacked" for name in shapes)
        hint = _taken_as_results([name for name in shapes if name not in inputs])
        raise ModelError(f"its arrays must stack the same number of samples, but {', '.join(found)}{hint}")
    if not (count := max(counts.values())):
        raise ModelError("it holds no samples")
    return count, {name: (s[0] // count, *s[1:]) if name in batches else s[1:] for name, s in shapes.items()}


def _count_batches(name: str, shape: tuple[int, ...], wanted: Shape) -> int | None:
    """How many batches an array holds, if it has more rows than the model's fixed batch and fits otherwise."""
    if not (wanted and type(batch := wanted[0]) is int and _fits(shape, (*shape[:1], *wanted[1:]))):
        return None
    if len(shape) > 1 and shape[0] > batch > 0 and shape[0] % batch:
        hint = f"pass {shape[0] // batch * batch} of them"
        raise ModelError(f"{name} has {shape[0]} rows, which do not fill the model's batches of {batch}; {hint}")
    return shape[0] // batch if shape[0] > batch > 0 and shape[0] % batch == 0 else None


def _fits(shape: tuple[int, ...], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(type(b) is not int or a == b for a, b in zip(shape, wanted, strict=True))


def _taken_as_results(names: list[str]) -> str:
    hint = "is named like an output, so it was taken as the expected results; if it holds labels, leave it out"
    return "".join(f"\n  {name} {hint}" for name in names[:1])


def _wrong_shape(name: str, shape: tuple[int, ...], wanted: Shape) -> str:
    hint = "several samples go on the batch axis or on a new first axis"
    for start, end, place in ((-1, -3, "first"), (-3, -1, "last")):
        moved = np.moveaxis(np.broadcast_to(0, shape), start, end).shape if min(len(shape), len(wanted)) > 2 else shape
        if _fits(moved[-3:], wanted[-3:]) and not _fits(shape[-3:], wanted[-3:]):
            hint = f"the model takes the channels {place}, so transpose it: numpy.moveaxis({name}, {start}, {end})"
    return f"{name} has the shape {list(shape)}, but the model has {list(wanted)}; {hint}"


def _check_shapes(feeds: dict[str, Array], inputs: Inputs) -> None:
    for name, (_, shape) in inputs.items():
        if feeds[name].ndim != len(shape):
            raise ModelError(f"{name} has the shape {list(feeds[name].shape)}, but the model has {list(shape)}")
        if not _fits(feeds[name].shape, shape):
            raise ModelError(_wrong_shape(name, feeds[name].shape, shape))


def _cast(name: str, array: Array, dtype: np.dtype[np.generic]) -> Array:
    """Floats may be rounded to other floats. Integers must keep their values."""
    if array.dtype == dtype:
        return array
    is_whole = array.dtype.kind in "biu"
    if not is_whole and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ModelError(f"{name} holds {array.dtype}, but the model takes {dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        changed = cast != array if is_whole else np.isfinite(cast) != np.isfinite(array)
    if changed.any():
        raise ModelError(f"{name} holds the {array.dtype} value {array[changed][0]}, which does not fit {dtype}")
    return cast
