"""The decrypt stage."""

from aiotensor._errors import IntegrityError
from aiotensor.format.manifest import TAG_NBYTES
from aiotensor.pipeline.plan import Batch


def decrypt(batch: Batch, sealed: memoryview, plain: memoryview) -> None:
    """`plain` may be the same buffer, `batch.headroom` bytes earlier."""
    for piece in batch.pieces:
        extent = piece.extent
        if extent.cipher is None or not piece.nbytes:
            continue
        first = piece.offset - batch.offset
        for start in range(first, first + piece.nbytes, extent.chunk_nbytes):
            stop = min(start + extent.chunk_nbytes, first + piece.nbytes)
            number = (piece.start + start - first) // extent.chunk_nbytes
            chunk = sealed[start : stop + TAG_NBYTES]
            if not extent.cipher.decrypt(extent.first_chunk + number, chunk, plain[start:stop]):
                raise IntegrityError(
                    f"tensor {piece.name!r} has been changed: chunk {number} is not authentic"
                )
