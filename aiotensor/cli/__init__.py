"""The command line: how it ends. `arguments` says what it takes, and `commands` what it does."""

import io
import os
import sys
from collections.abc import Sequence

from aiotensor.cli.arguments import parser
from aiotensor.core import errors
from aiotensor.core.urls import printable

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
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except tuple(_EXIT_CODES) as error:
        print(f"aiotensor: {printable(str(error))}", file=sys.stderr)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    return 0
