"""Writes files so that they all appear whole, or none does."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import ConvkitError


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    with all_staged([path]) as (file,):
        yield file


@contextlib.contextmanager
def all_staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives an unused name beside each path, with the same suffix. If the block succeeds, they replace the paths."""
    files, spares, path = [_beside(path) for path in paths], [_beside(path) for path in paths], paths[0]
    is_renaming = False
    try:
        for path, file in zip(paths, files, strict=True):
            _try_writing(path, file)
        path = paths[0]
        yield files
        files[-1].stat()  # as long as this one is there, the renames are unfinished
        is_renaming = True
        for path, file, spare in zip(paths, files, spares, strict=True):
            if file is not files[-1] and os.path.lexists(path):  # a later one may yet fail
                path.replace(spare)
            file.replace(path)
    except OSError as error:
        no_folder = isinstance(error, FileNotFoundError) and not path.parent.exists()
        cause = f"the folder {path.parent} does not exist" if no_folder else error.strerror or error
        raise ConvkitError(f"cannot write {path}: {cause}") from error
    finally:
        if is_renaming and files[-1].exists():
            _undo_renames(paths, files, spares)
        for file in (*files, *spares):
            with contextlib.suppress(OSError):
                file.unlink()


def _try_writing(path: Path, file: Path) -> None:
    """Finds what would fail before the work is done. The file goes again, so that a crash meanwhile leaves nothing."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not path.is_file():  # a device or a pipe would be replaced, not written to
        raise ConvkitError(f"cannot write {path}: it is not a regular file")
    file.touch(exist_ok=False)
    file.unlink()


def _undo_renames(paths: Sequence[Path], files: list[Path], spares: list[Path]) -> None:
    """Goes by what is on the disk, since a signal may have come between any two steps."""
    for path, file, spare in zip(paths, files, spares, strict=True):
        if os.path.lexists(spare):
            spare.replace(path)
        elif not file.exists():
            path.unlink()


def _beside(path: Path) -> Path:
    return path.parent / f".convkit-{os.urandom(6).hex()}{path.suffix}"
