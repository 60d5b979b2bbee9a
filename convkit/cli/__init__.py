"""The command line."""

import argparse
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ..errors import ConvkitError, UsageError
from ..execute.threads import single_threaded_blas
from . import commands
from .arguments import parse_arguments
from .terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the work was refused or failed validation, and 2 on wrong usage."""
    if argv is not None:
        return _status(parse_arguments(argv))
    arguments = parse_arguments(sys.argv[1:])
    _own_process()
    if arguments.command is commands.run:  # the process is about to end, so looking for cycles would only cost time
        gc.disable()
    status = _status(arguments)
    try:
        sys.stdout.flush()
    except OSError:  # Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares the last collection. `os._exit` would also end a program that calls this entry point
    return status


def _status(arguments: argparse.Namespace) -> int:
    try:
        with single_threaded_blas():
            status = int(arguments.command(arguments))
        sys.stdout.flush()
        return status
    except ConvkitError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError as error:
        print(f"error: there is not enough memory. {error}".rstrip(), file=sys.stderr)
        return 1
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as with `convkit ops | head`
            print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _own_process() -> None:
    """A request to stop unwinds like Ctrl-C, so that unfinished files are removed. Any name can be printed."""
    for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(number) is signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    warnings.simplefilter("ignore")  # onnx.reference has many, which a user can do nothing about
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
