"""Finds the files of samples in a folder, and puts them in order."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import ModelError
from .onnx_test_data import is_test_data
from .pictures import is_picture


def is_sample_file(file: Path) -> bool:
    return file.suffix.lower() in (".npy", ".npz") or is_picture(file) or is_test_data(file)


def is_text_file(data: object) -> bool:
    """Whether `--data` names a file that can only be text for a language model."""
    return isinstance(data, Path) and not data.is_dir() and not is_sample_file(data)


def files_in(folder: Path) -> list[Path]:
    """Lists the sample files at any depth, by path, with 2 before 10."""
    files = list(_walk(folder, set()))
    if not files:
        raise ModelError("the folder holds no .npz, .npy, input_N.pb or image files")
    # What lies beside a model's test data sets is its documentation, or the same samples in another form.
    return list(filter(is_test_data, files)) or files


def in_turns(files: list[Path]) -> list[Path]:
    """One file from each folder in turn, so that the first few are not all of one class."""
    folders: dict[Path, list[Path]] = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return [file for turn in itertools.zip_longest(*folders.values()) for file in turn if file]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in seen:
        return
    seen.update((real, *real.parents) if not seen else (real,))  # a link may lead back, or above where we began
    for entry in sorted(folder.iterdir(), key=_natural):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(entry, seen)
        elif is_sample_file(entry) and entry.is_file():
            yield entry


def _natural(path: Path) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), path.name), path.name
