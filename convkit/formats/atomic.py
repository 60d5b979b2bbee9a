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
    """Gives an empty file beside each path, with the same suffix. They replace the paths if the block succeeds."""
    files, spares, path = [_beside(path) for path in paths], [_beside(path) for path in paths], paths[0]
    try:
        for path, file in zip(paths, files, strict=True):
            if path.is_dir():  # found now, before the work is done
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if path.exists() and not path.is_file():  # a device or a pipe would be replaced, not written to
                raise ConvkitError(f"cannot write {path}: it is not a regular file")
            file.touch(exist_ok=False)  # unlike `tempfile`, this leaves the permissions to the umask
        path = paths[0]
        yield files
        with contextlib.ExitStack() as undo:
            for path, file, spare in zip(paths, files, spares, strict=True):
                if path is not paths[-1] and os.path.lexists(path):  # a later one may yet fail
                    path.replace(spare)
                    undo.callback(spare.replace, path)
                file.replace(path)
                undo.callback(path.unlink)
            undo.pop_all()
    except OSError as error:
        no_folder = isinstance(error, FileNotFoundError) and not path.parent.exists()
        cause = f"the folder {path.parent} does not exist" if no_folder else error.strerror or error
        raise ConvkitError(f"cannot write {path}: {cause}") from error
    finally:
        for file in (*files, *spares):
            with contextlib.suppress(OSError):
                file.unlink()


def _beside(path: Path) -> Path:
    return path.parent / f".convkit-{os.urandom(6).hex()}{path.suffix}"
