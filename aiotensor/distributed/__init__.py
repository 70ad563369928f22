"""Loading and saving on many ranks, with `torch.distributed`. See docs/distributed.md.

`load` downloads a checkpoint once for a whole process group. `StorageWriter` and `StorageReader`
connect `torch.distributed.checkpoint` (DCP) to aiotensor's formats and stores.

    _load             `load`
    _shared_transfer  the transfer in which one rank fetches each batch and broadcasts it
    _ranks            the collectives of `load`, and how all ranks learn that one has failed
    _versions         whether the ranks have opened the same checkpoint, or copies of it
    _storage_reader   `StorageReader`
    _storage_writer   `StorageWriter`
    _tree             converts between DCP's flat items and a checkpoint's tree

The package may import `api` and the layers below it. Importing it must not import torch.
"""

from typing import TYPE_CHECKING, Any

from aiotensor.distributed._load import load

if TYPE_CHECKING:
    from aiotensor.distributed._storage_reader import StorageReader
    from aiotensor.distributed._storage_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "load"]


def __getattr__(name: str) -> Any:
    """Import `StorageReader` and `StorageWriter` on first use, because they subclass torch's."""
    if name not in ("StorageReader", "StorageWriter"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aiotensor.distributed._storage_reader import StorageReader
    from aiotensor.distributed._storage_writer import StorageWriter

    return StorageReader if name == "StorageReader" else StorageWriter
