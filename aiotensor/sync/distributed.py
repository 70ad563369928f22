"""`aiotensor.distributed.load`, blocking."""

from aiotensor.api.blocking import blocking as _blocking
from aiotensor.distributed import _load

__all__ = ["load"]

load = _blocking(_load.load)
