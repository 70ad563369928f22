"""The `aiotensor` command line. This module runs a command and turns errors into exit codes.

    arguments   The flags of each command, and the parsers of their values.
    commands    What each command does and prints.
    keys        Reads keys from files and environment variables.
    messages    Prints errors and warnings in terms of flags.

The commands use the blocking calls of `aiotensor.sync`. This package may import any layer.
"""

import io
import os
import sys
from collections.abc import Sequence

from aiotensor.cli.arguments import parse_arguments
from aiotensor.cli.messages import report, reporting_warnings
from aiotensor.core import errors

# docs/cli.md lists these codes. The first match wins, so OSError follows its subclasses.
_EXIT_CODES: dict[type[BaseException], int] = {
    errors.NotFoundError: 3,
    errors.AccessError: 4,
    errors.TransportError: 5,
    errors.SourceChangedError: 5,
    errors.FormatError: 6,
    errors.IntegrityError: 7,
    errors.WrongKeyError: 8,
    errors.AlreadyExistsError: 9,
    ValueError: 2,
    TypeError: 2,
    ImportError: 1,
    OSError: 1,
    errors.AiotensorError: 1,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default, the process's arguments) and return its exit code."""
    arguments = parse_arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tensor names may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting_warnings(arguments.flags):
            arguments.command(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as shells report it
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirect the output, or Python would report the
        # same error again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except tuple(_EXIT_CODES) as error:
        report(str(error), arguments.flags)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    return 0
