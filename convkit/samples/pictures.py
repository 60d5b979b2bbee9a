"""Reads an image file as the array that a model's input takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..errors import ModelError, UsageError
from ..ir import Array, Shape, Size

AS_BYTES = "--std 0.003921569"  # 1/255, which takes pixels back to 0..255
AS_16_BITS = "--std 0.00001525902"  # 1/65535
NO_IMAGES = "--mean and --std apply to images, and --data names none"
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MODES: dict[object, str] = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE_16 = 65535
_AS_TYPED = 1e-6  # how far 1/255 is off in `AS_BYTES`


class Pixels(NamedTuple):
    """How images are normalised, after scaling to 0..1: one number for all channels, or one for each of the model's."""

    mean: Sequence[float] = (0,)
    std: Sequence[float] = (1,)
    bgr: bool = False

    @classmethod
    def checked(cls, mean: Sequence[float], std: Sequence[float], bgr: bool = False) -> "Pixels | None":
        if not all(0 < x <= 2 for x in std) or not all(abs(x) <= 1 for x in mean):
            raise UsageError(
                "--mean and --std are for pixels from 0 to 1; divide values for 0 to 255 by 255. "
                f"For a model that takes 0 to 255 as they are, pass {AS_BYTES}"
            )
        return cls(mean or [0], std or [1], bgr) if mean or std or bgr else None

    @property
    def is_scaled(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    def check_fit(self, channels: int) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise UsageError(
                f"--mean and --std need 1 or {channels} numbers each, for an image with {channels} channels"
                if channels > 1
                else "--mean and --std need one number each, for an image with one channel"
            )
        if self.bgr and channels < 3:
            raise UsageError("--bgr is for colour images, and the model takes grey ones")

    def in_bytes(self, channels: int) -> tuple[Array, Array]:
        """The mean and the standard deviation of each channel, for pixels from 0 to 255."""
        mean, std = (np.broadcast_to(np.multiply(x, 255.0), channels) for x in (self.mean, self.std))
        return mean, np.where(np.abs(std - 1) < _AS_TYPED, 1, std)

    def order(self, channels: int) -> list[int]:
        """For each of the model's channels, that of an RGB picture, and the other way round."""
        return [2, 1, 0, 3][:channels] if self.bgr else list(range(channels))


def channel_axis(shape: Shape) -> int:
    """Where both ends could hold an image's channels, three of them decide it, and otherwise ONNX's convention does."""
    first, last = ((size == 3, size in _MODES) for size in (shape[-3], shape[-1]))
    return len(shape) - (1 if last > first else 3)


def is_picture(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def read_picture(file: IO[bytes], name: str, dtype: np.dtype[np.generic], shape: Shape, normal: Pixels | None) -> Array:
    padded = (1,) * (4 - len(shape)) + tuple(shape)
    fixed = [None if isinstance(size, Size) else size for size in padded]
    channels_last = len(shape) > 2 and channel_axis(padded) == 3
    channels, height, width = (fixed[3], *fixed[1:3]) if channels_last else fixed[1:4]
    if len(shape) not in (2, 3, 4) or (channels or 3) not in _MODES:
        raise ModelError(f"an image does not fit the input {name}, whose shape is {list(shape)}")
    pixels, white = _decoded(file, _MODES[channels or 3], height, width)
    if dtype.kind == "f":
        pixels = pixels / np.float32(white)
    elif pixels.dtype.kind == "f":
        pixels = _as_integers(pixels / white, _WHITE_16 if dtype == np.uint16 else 255)
    if normal:
        normal.check_fit(pixels.shape[-1])
        pixels = pixels[..., normal.order(pixels.shape[-1])]
        if dtype.kind == "f":
            pixels = (pixels - np.array(normal.mean, np.float32)) / np.array(normal.std, np.float32)
        elif normal.is_scaled:
            raise UsageError(f"--mean and --std need a float input, and {name} takes pixels as they are")
    batch = np.stack([pixels if channels_last else pixels.transpose(2, 0, 1)] * (fixed[0] or 1))
    return np.ascontiguousarray(batch.reshape(batch.shape[-len(shape) :]))


def _as_integers(pixels: Array, white: int) -> Array:
    if not ((pixels >= 0) & (pixels <= 1 + 1e-6)).all():
        raise ModelError("its pixels go beyond 0 to 1, so they cannot be scaled for an integer input")
    return np.asarray(np.rint(pixels * white), np.int32)


def _decoded(file: IO[bytes], mode: str, height: int | None, width: int | None) -> tuple[Array, int]:
    """The pixels with their channels last, and the value of white."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise ModelError("reading images needs Pillow: pip install 'convkit[images]'") from error
    try:
        image = ImageOps.exif_transpose(Image.open(file))
    except UnidentifiedImageError as error:
        raise ValueError("it is not an image that Pillow can read") from error
    except Image.DecompressionBombError as error:
        raise ModelError(str(error)) from error
    if image.mode[0] in ("I", "F"):  # grey of more than 8 bits, which `convert` would clip to 255
        grey, white = np.asarray(image, np.float32), 1 if image.mode == "F" else _WHITE_16
        if white > 1 and not 0 <= grey.min() <= grey.max() <= white:
            raise ModelError(f"its pixels go beyond 0 to {white}, so their scale is unknown; save them as .npy")
        bands = [Image.fromarray(np.full_like(grey, white) if band == "A" else grey) for band in mode]
    else:  # only RGBA takes a palette's transparency without a warning
        bands, white = list((image.convert("RGBA") if image.mode == "P" else image).convert(mode).split()), 255
    # Band by band, since Pillow would blacken the colours under transparent pixels.
    size = (width or image.width, height or image.height)
    return np.dstack([np.asarray(band.resize(size, Image.Resampling.BILINEAR)) for band in bands]), white
