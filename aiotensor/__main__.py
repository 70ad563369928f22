"""Runs the command line for `python -m aiotensor`."""

import sys

from aiotensor.cli import main

sys.exit(main())
