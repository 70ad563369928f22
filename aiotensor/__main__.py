"""`python -m aiotensor`."""

import sys

from aiotensor._cli import main

sys.exit(main())
