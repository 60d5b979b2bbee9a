"""Writes files so that they all appear whole, or none does."""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import ConvkitError

_LOCK_TRIES = 50
_HIDDEN = re.compile(r"\.convkit-[0-9a-f]{12}(\.[^.]*)?")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    with all_staged([path]) as (file,):
        yield file


@contextlib.contextmanager
def all_staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives an unused name beside each path, with the same suffix. If the block succeeds, they replace the paths.

    A symbolic link stays, and the file that it points to is replaced.
    """
    names, paths = paths, [Path(os.path.realpath(path)) if path.is_symlink() else path for path in paths]
    files, path = [_beside(path).with_suffix(name.suffix) for name, path in zip(names, paths, strict=True)], paths[0]
    with contextlib.ExitStack() as stack:
        try:
            for path, file in zip(paths, files, strict=True):
                stack.enter_context(_claimed(path.parent))
                stack.callback(_remove, file)
                _try_writing(path, file)
            path = paths[0]
            yield files
            _rename_all(files, paths)
        except OSError as error:
            no_folder = isinstance(error, FileNotFoundError) and not path.parent.exists()
            cause = f"the folder {path.parent} does not exist" if no_folder else error.strerror or error
            raise ConvkitError(f"cannot write {path}: {cause}") from error


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Each run holds a shared lock on the folder. One that finds itself alone removes what killed runs have left."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # without locks, nothing is removed
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            with contextlib.suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for name in filter(_HIDDEN.fullmatch, os.listdir(handle)):
                    _remove(folder / name)
            for _ in range(_LOCK_TRIES):  # waiting for good would hang under `flock . convkit run`
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def _try_writing(path: Path, file: Path) -> None:
    """Finds what would fail before the work is done. The file goes again, so that a crash meanwhile leaves nothing."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not path.is_file():  # a device or a pipe would be replaced, not written to
        raise ConvkitError(f"cannot write {path}: it is not a regular file")
    file.touch(exist_ok=False)
    file.unlink()


def _rename_all(files: list[Path], paths: Sequence[Path]) -> None:
    """Old files go before new ones come, and the first path is the last to be filled. So not even a kill mixes them."""
    moves = [(file, path, _beside(path)) for file, path in zip(files, paths, strict=True)]
    for file, path, _ in moves:
        file.chmod(stat.S_IMODE((path if path.is_file() else file).stat().st_mode))  # a private file stays private
    try:
        for _, path, spare in moves if len(moves) > 1 else ():
            if os.path.lexists(path):
                path.replace(spare)
        for file, path, _ in reversed(moves):
            file.replace(path)
    except OSError as error:
        raise ConvkitError(f"cannot write {path}: {error.strerror or error}") from error
    finally:  # goes by what is on the disk, since a signal may have come between any two steps
        is_unfinished = files[0].exists()
        for file, path, spare in reversed(moves):
            if is_unfinished and os.path.lexists(spare):
                spare.replace(path)
            elif is_unfinished and not file.exists():
                path.unlink()
            _remove(spare)


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()


def _beside(path: Path) -> Path:
    return path.parent / f".convkit-{os.urandom(6).hex()}"
