"""Reads the samples that `--data` names, one at a time, and writes arrays as .npz."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy

from ..errors import ModelError, UsageError, nearest
from ..graph import Array, Shape, Size

Inputs: TypeAlias = Mapping[str, tuple[np.dtype[Any], Shape]]
Outputs: TypeAlias = Mapping[str, int | None]

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SUFFIXES = {".npy", ".npz", *_IMAGE_SUFFIXES}
_IMAGE_MODES: dict[object, str] = {1: "L", 3: "RGB", 4: "RGBA"}
# zipfile raises RuntimeError for a member that seems encrypted or packed in an unknown way.
_DAMAGE = (ValueError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class Sample(NamedTuple):
    feeds: dict[str, Array]
    expected: dict[str, Array]
    is_given: bool = False  # the user stated expected results
    is_probe: bool = False  # made up to find faults, and not to be plausible


class Pixels(NamedTuple):
    """How images are normalised, after scaling to 0..1: one number for all channels, or one for each."""

    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def checked(cls, mean: Sequence[float], std: Sequence[float]) -> "Pixels | None":
        if not all(0 < x <= 2 for x in std) or not all(abs(x) <= 1 for x in mean):
            raise UsageError("--mean and --std are for pixels from 0 to 1; divide values for 0 to 255 by 255")
        return cls(mean or [0], std or [1]) if mean or std else None


def sample_files(path: Path) -> list[Path]:
    with _blaming(path):
        return _files_in(path) if path.is_dir() else [path]


def read_samples(path: Path, inputs: Inputs, outputs: Outputs, pixels: Pixels | None = None) -> Iterator[Sample]:
    """The samples in a file or a folder. `outputs` gives each output's rank, if it is known."""
    files = sample_files(path)
    if pixels and not any(file.suffix.lower() in _IMAGE_SUFFIXES for file in files):
        raise UsageError(f"--mean and --std apply to images, and {path} holds none")
    for file in files:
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


def _files_in(folder: Path) -> list[Path]:
    visible = (file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    files = sorted(file for file in visible if file.suffix.lower() in _SUFFIXES)
    if not files:
        raise ModelError("the folder holds no .npz, .npy or image files")
    return files


def _read_file(path: Path, inputs: Inputs, outputs: Outputs, pixels: Pixels | None) -> Iterator[Sample]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if file.peek(1)[:1] == b"\x80":
            raise ModelError("it is a pickle, which is never loaded; save the arrays with numpy.savez")
        if suffix not in _SUFFIXES:
            raise ModelError("samples must be an .npz, an .npy, an image, or a folder of those")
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
            yield Sample({name: _read_image(file, name, dtype, shape, pixels)}, {})


class _HeldArray:
    def __init__(self, array: Array) -> None:
        self.shape, self._array = array.shape, array

    def samples(self, stacked: bool) -> Iterator[Array]:
        return map(np.asarray, self._array if stacked else [self._array])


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

    def samples(self, stacked: bool) -> Iterator[Array]:
        if not stacked:
            yield self._read(self.shape)
        elif self._is_fortran:  # its samples are interleaved
            yield from (np.array(sample) for sample in self._read(self.shape))
        else:
            yield from (self._read(self.shape[1:]) for _ in range(self.shape[0]))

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
    ranks = {name: len(shape) for name, (_, shape) in inputs.items()}
    ranks |= {name: rank for name, rank in outputs.items() if name in arrays and rank is not None}
    extra_axes = {name: len(arrays[name].shape) - rank for name, rank in ranks.items()}
    for name, extra in extra_axes.items():
        if extra not in (0, 1):
            wanted = list(inputs[name][1]) if name in inputs else f"{ranks[name]} axes"
            raise ModelError(_wrong_shape(name, arrays[name].shape, wanted))
    stacked = any(extra_axes.values())
    counts = {
        name: array.shape[0] if stacked and array.shape and extra_axes.get(name, 1) else None
        for name, array in arrays.items()
    }
    if len(set(counts.values())) > 1:
        found = (f"{name} {'is not stacked' if count is None else f'has {count}'}" for name, count in counts.items())
        raise ModelError(f"its arrays must stack the same number of samples, but {', '.join(found)}")
    if 0 in counts.values():
        raise ModelError("it holds no samples")
    for row in zip(*(array.samples(stacked) for array in arrays.values()), strict=True) if arrays else [()]:
        named = dict(zip(arrays, row, strict=True))
        yield Sample({name: named[name] for name in inputs}, {name: named[name] for name in outputs if name in named})


def _wrong_shape(name: str, shape: tuple[int, ...], wanted: object) -> str:
    return f"{name} has the shape {list(shape)}, but the model has {wanted}; several samples go on a new first axis"


def _check_shapes(feeds: dict[str, Array], inputs: Inputs) -> None:
    for name, (_, shape) in inputs.items():
        if feeds[name].ndim != len(shape):
            raise ModelError(f"{name} has the shape {list(feeds[name].shape)}, but the model has {list(shape)}")
        if any(type(wanted) is int and size != wanted for size, wanted in zip(feeds[name].shape, shape, strict=True)):
            raise ModelError(_wrong_shape(name, feeds[name].shape, list(shape)))


def _cast(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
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


def _read_image(file: IO[bytes], name: str, dtype: np.dtype[Any], shape: Shape, normal: Pixels | None) -> Array:
    padded = (1,) * (4 - len(shape)) + tuple(shape)
    fixed = [None if isinstance(size, Size) else size for size in padded]
    # Where both ends could hold the channels, three of them decide it, and otherwise ONNX's convention does.
    first, last = ((size == 3, size in _IMAGE_MODES) for size in (fixed[1], fixed[-1]))
    channels_last = len(shape) > 2 and last > first
    channels, height, width = (fixed[3], *fixed[1:3]) if channels_last else fixed[1:4]
    if len(shape) not in (2, 3, 4) or (channels or 3) not in _IMAGE_MODES:
        raise ModelError(f"an image does not fit the input {name}, whose shape is {list(shape)}")
    pixels = np.atleast_3d(_decode_image(file, _IMAGE_MODES[channels or 3], height, width))
    if np.dtype(dtype).kind == "f":
        pixels = pixels / np.float32(255)
    if normal:
        if np.dtype(dtype).kind != "f" or not {len(normal.mean), len(normal.std)} <= {1, pixels.shape[-1]}:
            raise UsageError(f"--mean and --std need a float input, and 1 or {pixels.shape[-1]} numbers each")
        pixels = (pixels - np.array(normal.mean, np.float32)) / np.array(normal.std, np.float32)
    batch = np.stack([pixels if channels_last else pixels.transpose(2, 0, 1)] * (fixed[0] or 1))
    return np.ascontiguousarray(batch.reshape(batch.shape[-len(shape) :]))


def _decode_image(file: IO[bytes], mode: str, height: int | None, width: int | None) -> Array:
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise ModelError("reading images needs Pillow: pip install 'convkit[images]'") from error
    try:
        image = ImageOps.exif_transpose(Image.open(file))
    except UnidentifiedImageError as error:
        raise ValueError("it is no image that Pillow knows") from error
    except Image.DecompressionBombError as error:
        raise ModelError(str(error)) from error
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    size = (width or image.width, height or image.height)
    return np.asarray(image.convert(mode).resize(size, Image.Resampling.BILINEAR))
