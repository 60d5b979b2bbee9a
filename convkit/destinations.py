"""Where a conversion writes its files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx

from .errors import UsageError
from .formats.atomic import all_staged


def output_paths(
    model: str | os.PathLike[str] | onnx.ModelProto, output: str | os.PathLike[str] | None, suffixes: list[str]
) -> list[Path]:
    """A path for each suffix, or none for a model in memory that is given no output."""
    is_file = not isinstance(model, onnx.ModelProto)
    if output is None and not is_file:
        return []
    paths = [Path(output if output is not None else f"{os.path.splitext(model)[0]}.tflite")]
    if suffixes != [".tflite"]:
        if paths[0].is_dir():
            raise UsageError(f"the output {paths[0]} is a folder; name a file, and the others appear beside it")
        stem = os.path.splitext(paths[0])[0].removesuffix(".npu")
        paths = [Path(stem + suffix) for suffix in suffixes]
    for path in paths:
        if is_file and path.exists() and os.path.exists(model) and path.samefile(model):
            raise UsageError(f"the output {path} is the model itself")
    return paths


@contextmanager
def staged_files(paths: list[Path], suffixes: list[str]) -> Iterator[dict[str, Path]]:
    """Empty files by suffix, which become `paths` on success. There is always a .tflite, since validation reads one."""
    with ExitStack() as stack:
        files = dict(zip(suffixes, stack.enter_context(all_staged(paths)), strict=True)) if paths else {}
        if missing := {*suffixes, ".tflite"} - files.keys():
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            for suffix in missing:
                files[suffix] = Path(folder, f"model{suffix}")
                files[suffix].touch()
        yield files
