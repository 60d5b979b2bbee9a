"""Writes a file so that it appears whole or not at all."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConvkitError


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Gives an empty file beside `path`, with the same suffix, which replaces `path` if the block succeeds."""
    temporary = path.parent / f".convkit-{os.urandom(6).hex()}{path.suffix}"
    try:
        if path.is_dir():  # found now, before the work is done
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not path.is_file():  # a device or a pipe would be replaced, not written to
            raise ConvkitError(f"cannot write {path}: it is not a regular file")
        temporary.touch(exist_ok=False)  # unlike `tempfile`, this leaves the permissions to the umask
        yield temporary
        temporary.replace(path)
    except OSError as error:
        no_folder = isinstance(error, FileNotFoundError) and not path.parent.exists()
        cause = f"the folder {path.parent} does not exist" if no_folder else error.strerror or error
        raise ConvkitError(f"cannot write {path}: {cause}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
