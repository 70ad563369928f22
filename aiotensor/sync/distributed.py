"""The blocking version of `aiotensor.distributed.load`."""

from aiotensor.api.blocking import blocking as _blocking
from aiotensor.api.docstrings import set_public_module as _set_public_module
from aiotensor.distributed import _load

__all__ = ["load"]

load = _blocking(_load.load)
_set_public_module(__name__, load)
