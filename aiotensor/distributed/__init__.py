"""Many ranks, on `torch.distributed`. docs/distributed.md describes it."""

from typing import TYPE_CHECKING, Any

from aiotensor.distributed._load import load

if TYPE_CHECKING:
    from aiotensor.distributed._storage_reader import StorageReader
    from aiotensor.distributed._storage_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "load"]


def __getattr__(name: str) -> Any:
    """These two subclass torch's, which `import aiotensor` must not load."""
    if name not in ("StorageReader", "StorageWriter"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aiotensor.distributed._storage_reader import StorageReader
    from aiotensor.distributed._storage_writer import StorageWriter

    return StorageReader if name == "StorageReader" else StorageWriter
