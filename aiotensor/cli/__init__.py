"""The `aiotensor` command line. This module runs a command and turns errors into exit codes.

    arguments   The flags of each command, and the parsers of their values.
    commands    What each command does and prints.
    keys        Reads keys from files and environment variables.

The commands use the blocking calls of `aiotensor.sync`. This package may import any layer.
"""

import io
import os
import sys
from collections.abc import Sequence

from aiotensor.cli.arguments import build_parser
from aiotensor.core import errors
from aiotensor.core.urls import printable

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
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default, the process's arguments) and return its exit code."""
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tensor names may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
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
        print(f"aiotensor: {printable(str(error))}", file=sys.stderr)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    return 0
