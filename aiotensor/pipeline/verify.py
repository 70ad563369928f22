"""The verify stage."""

from aiotensor._errors import IntegrityError
from aiotensor.format.checksums import Checksums, RunningChecksum, WholeChecksum
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.plan import Batch, Piece


class Verifier:
    """For one transfer. Batches may come from any thread, each after the one that it follows."""

    def __init__(self) -> None:
        self._running: dict[Extent, RunningChecksum] = {}

    def verify(self, batch: Batch, data: memoryview) -> None:
        for piece in batch.pieces:
            extent = piece.extent
            start = extent.offset + piece.start - batch.offset
            end = start + piece.nbytes
            if extent.checksums is not None:
                _verify_chunks(piece, extent.checksums, data, start)
            if extent.whole_checksum and piece.nbytes:
                self._continue(piece, extent.whole_checksum, data[start:end])
            if piece.padding and data[end : end + piece.padding].tobytes().strip(b"\0"):
                raise IntegrityError(f"the padding after tensor {piece.name!r} is damaged")

    def _continue(self, piece: Piece, checksum: WholeChecksum, data: memoryview) -> None:
        running = self._running.pop(piece.extent) if piece.start else checksum.begin()
        running.update(data)
        if piece.start + piece.nbytes < piece.extent.nbytes:
            self._running[piece.extent] = running
        elif mismatch := running.mismatch():
            raise IntegrityError(f"tensor {piece.name!r} is damaged: {mismatch}")


def _verify_chunks(piece: Piece, checksums: Checksums, data: memoryview, start: int) -> None:
    extent, end = piece.extent, start + piece.nbytes
    step = extent.chunk_nbytes or 1
    number = piece.start // step
    while start < end:  # quicker to set up than a range, and most pieces are one chunk
        stop = start + step if start + step < end else end
        expected = checksums.expected(extent.first_chunk + number)
        found = checksums.algorithm.digest(data[start:stop])
        if found != expected:
            # The checksums of an encrypted file are secrets.
            values = "" if extent.cipher else f" {found.hex()}, expected {expected.hex()}"
            raise IntegrityError(
                f"tensor {piece.name!r} is damaged: chunk {number} has the wrong "
                f"{checksums.algorithm.name} checksum{values}"
                + (f"; {checksums.advice}" if checksums.advice else "")
            )
        start, number = stop, number + 1
