"""What to say about bytes after a file's last tensor.

They may be a mark that some tool appended. But they may also be tensors that a damaged index has
lost, or the end of data that inserted bytes have shifted. So no reader passes over them in silence.
"""

from aiotensor.core.errors import FormatError
from aiotensor.format.manifest import Skipped


def trailing_bytes_error(size: int, end: int) -> FormatError:
    """Return the error for a file that should have ended at `end`, in a format that demands it."""
    return FormatError(f"the file has {size - end:,} bytes after its last tensor; {_advice(end)}")


def trailing_bytes(size: int, end: int) -> Skipped:
    """Describe the bytes after `end`, for a format whose own reader tolerates them."""
    return Skipped(f"{size - end:,} bytes after the file's last tensor", _advice(end))


def _advice(end: int) -> str:
    return (
        f"if a tool appended them, truncate the file to {end} bytes, "
        "and otherwise get a new copy, as this one is damaged"
    )
