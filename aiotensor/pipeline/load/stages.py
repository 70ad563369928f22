"""The decrypt, decode and verify stages of a load.

They are blocking computations over the buffers of one batch. `transfer` calls them in a worker, or
on the thread that fetched the batch.
"""

from aiotensor.core.errors import IntegrityError
from aiotensor.format.checksums import Checksums, RunningChecksum, WholeChecksum
from aiotensor.format.manifest import TAG_NBYTES, Extent
from aiotensor.pipeline.load.chunks import chunk_ranges, layers_of
from aiotensor.pipeline.load.request import Batch, Piece


def decrypt(batch: Batch, ciphertext: memoryview, plaintext: memoryview) -> None:
    """Decrypt the batch chunk by chunk. Raises `IntegrityError` if a chunk is not authentic.

    `ciphertext` must extend `TAG_NBYTES` past the batch, because the cipher borrows the bytes after
    a chunk for its tag. `plaintext` may be the same buffer, `batch.headroom` bytes earlier.
    """
    for piece in batch.pieces:
        extent = piece.extent
        if extent.cipher is None or not piece.nbytes:
            continue
        first = piece.offset - batch.offset
        for start in range(first, first + piece.nbytes, extent.chunk_nbytes):
            stop = min(start + extent.chunk_nbytes, first + piece.nbytes)
            number = (piece.start + start - first) // extent.chunk_nbytes
            chunk = ciphertext[start : stop + TAG_NBYTES]
            if not extent.cipher.decrypt(extent.first_chunk + number, chunk, plaintext[start:stop]):
                raise IntegrityError(
                    f"{piece.label} has been changed: chunk {number} is not authentic"
                )


def decode(batch: Batch, stored: memoryview, data: memoryview) -> None:
    """Decrypt and decode the stored chunks of a coded batch into `data`."""
    assert batch.chunks
    for piece in batch.pieces:
        if not piece.nbytes:
            continue
        extent, label = piece.extent, piece.label
        shift = extent.offset - batch.offset
        for chunk, start, stop in chunk_ranges(extent, piece.start, piece.nbytes):
            result = data[shift + start : shift + stop]
            batch.chunks.decode(
                layers_of(extent, chunk), stored, result, f"chunk {chunk} of {label}"
            )


class Verifier:
    """Checks the checksums and the padding of the batches of one transfer.

    Some formats have one checksum for a whole extent, which the verifier carries over from batch to
    batch. Batches may be verified on any thread, but each only after the batch that it `follows`.
    """

    def __init__(self) -> None:
        self._running: dict[Extent, RunningChecksum] = {}

    def verify(self, batch: Batch, data: memoryview) -> None:
        """Raise `IntegrityError` if `data`, the plaintext of the batch, is damaged."""
        for piece in batch.pieces:
            extent = piece.extent
            start = extent.offset + piece.start - batch.offset
            end = start + piece.nbytes
            if extent.checksums is not None:
                _verify_chunks(piece, extent.checksums, data, start)
            if extent.whole_checksum and piece.nbytes:
                self._update_running_checksum(piece, extent.whole_checksum, data[start:end])
            if piece.padding and data[end : end + piece.padding].tobytes().strip(b"\0"):
                raise IntegrityError(f"the padding after {piece.label} is damaged")

    def _update_running_checksum(
        self, piece: Piece, checksum: WholeChecksum, data: memoryview
    ) -> None:
        """Add a piece to its extent's checksum, and compare the result after the last piece."""
        running = self._running.pop(piece.extent) if piece.start else checksum.begin()
        running.update(data)
        if piece.start + piece.nbytes < piece.extent.nbytes:
            self._running[piece.extent] = running
        elif mismatch := running.mismatch():
            raise IntegrityError(f"{piece.label} is damaged: {mismatch}")


def _verify_chunks(piece: Piece, checksums: Checksums, data: memoryview, start: int) -> None:
    """Check each chunk of a piece that begins at `start` in `data`."""
    extent, end = piece.extent, start + piece.nbytes
    step = extent.chunk_nbytes or 1
    number = piece.start // step
    while start < end:  # quicker to set up than a range, and most pieces are one chunk
        stop = start + step if start + step < end else end
        expected = checksums.expected(extent.first_chunk + number)
        found = checksums.algorithm.digest(data[start:stop])
        if found != expected:
            # The checksums of an encrypted file are secrets.
            is_secret = extent.cipher or (extent.coding and extent.coding.table.cipher)
            values = "" if is_secret else f" {found.hex()}, expected {expected.hex()}"
            if extent.coding and extent.coding.base:
                values += "; the damage is in this delta or in one of its bases"
            raise IntegrityError(
                f"{piece.label} is damaged: chunk {number} has the wrong "
                f"{checksums.algorithm.name} checksum{values}"
                + (f"; {checksums.advice}" if checksums.advice else "")
            )
        start, number = stop, number + 1
