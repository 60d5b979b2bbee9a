"""Where a command writes its files, and that none of them is a file that it reads."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import arguments
from .atomic import all_staged
from .errors import ConvkitError, UsageError
from .options import PathLike


def output_paths(source: Path | None, output: PathLike | None, suffixes: list[str]) -> list[Path]:
    """A path for each suffix, or none for a model in memory that is given no output."""
    if output is None:
        return [source.parent / f"{source.stem}{suffix}" for suffix in suffixes] if source else []
    path = arguments.path("output", output)
    if _names_a_folder(output):
        stem = source.stem.removesuffix(".npu") if source else "model"
        return [path / f"{stem}{suffix}" for suffix in suffixes]
    if len(suffixes) == 1:
        return [path]
    return [path.parent / f"{path.stem.removesuffix('.npu')}{suffix}" for suffix in suffixes]


def _names_a_folder(output: PathLike) -> bool:
    return os.path.isdir(output) or not os.path.basename(output)


@contextmanager
def folder_made(output: PathLike | None) -> Iterator[None]:
    """Makes the folder of `-o folder/`. If nothing is written, it goes again."""
    folder = Path(output) if output is not None and _names_a_folder(output) else Path()
    missing = [part for part in (folder, *folder.parents) if not os.path.lexists(part)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConvkitError(f"cannot make the folder {folder}: {error.strerror}") from None
        yield
    finally:
        for part in missing:
            with suppress(OSError):
                part.rmdir()


def check_apart(written: Sequence[Path], read: Iterable[Path]) -> None:
    """Refuses to write over a file that is read, or to write two files to one place, under any of its names."""
    places: dict[object, Path] = {}
    for path in written:
        if (place := _identity(path)) in places:
            raise UsageError(f"two outputs would be written to {path}")
        places[place] = path
    for path in read:
        if output := places.get(_identity(path)):
            alias = f" is {path}, and" * (output != path)
            raise UsageError(f"the output {output}{alias} is a file that this command reads; name another")


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino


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
