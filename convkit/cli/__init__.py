"""The command line."""

import gc
import os
import sys
from collections.abc import Sequence

from ..errors import ConvkitError, UsageError
from . import commands
from .arguments import parse_arguments
from .terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the work was refused or failed validation, and 2 on wrong usage."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    is_last_work = argv is None and arguments.command is commands.run
    if is_last_work:  # the process is about to end, so looking for cycles to free would only cost time
        gc.disable()
    try:
        return int(arguments.command(arguments))
    except ConvkitError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as with `convkit ops | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        if is_last_work:
            gc.freeze()
