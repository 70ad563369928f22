"""The verify stage."""

from aiotensor._errors import IntegrityError
from aiotensor.pipeline.plan import Batch, Piece


def verify(batch: Batch, data: memoryview) -> None:
    for piece in batch.pieces:
        start = piece.offset - batch.offset
        end = start + piece.nbytes
        _verify_chunks(piece, data[start:end])
        if piece.padding and data[end : end + piece.padding].tobytes().strip(b"\0"):
            raise IntegrityError(f"the padding after tensor {piece.target.name!r} is damaged")


def _verify_chunks(piece: Piece, data: memoryview) -> None:
    extent = piece.target.entry.extent
    checksums = extent.checksums
    if checksums is None or not piece.nbytes:
        return
    for start in range(0, piece.nbytes, extent.chunk_nbytes):
        number = (piece.start + start) // extent.chunk_nbytes
        expected = checksums.expected(extent.first_chunk + number)
        found = checksums.algorithm.digest(data[start : start + extent.chunk_nbytes])
        if found != expected:
            raise IntegrityError(
                f"tensor {piece.target.name!r} is damaged: chunk {number} has the "
                f"{checksums.algorithm.name} checksum {found.hex()}, expected {expected.hex()}"
                + (f"; {checksums.advice}" if checksums.advice else "")
            )
