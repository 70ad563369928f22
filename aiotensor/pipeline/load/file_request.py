"""The request that reads the companion files of an .aiot file into bytes, without torch."""

from collections.abc import Mapping, Sequence

from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.load.request import Batch, Piece, ReadRequest, Target


class FileRequest(ReadRequest):
    """Reads `files`, which are entries of `Manifest.files`."""

    def __init__(self, files: Mapping[str, TensorEntry]) -> None:
        super().__init__()
        self.materializer = _PieceCollector()
        for name, entry in files.items():
            target = Target.of_file(name, entry)
            target.tensor = {}
            self.add(target, entry, None)

    def take_contents(self) -> dict[str, bytes]:
        """Return the content of each file, after the transfer. Runs in a worker."""
        contents = {}
        for target in self.targets:
            pieces, target.tensor = target.tensor, None
            contents[target.name] = b"".join(pieces[start] for start in sorted(pieces))
        return contents


class _PieceCollector:
    """A `Materializer` whose "tensors" are dicts from an offset to the bytes at that offset."""

    allocator: Allocator = staticmethod(allocate_pageable)

    def materialize(self, batch: Batch, data: memoryview) -> None:
        for piece in batch.pieces:
            position = piece.offset - batch.offset
            for part in piece.parts:
                part.target.tensor[piece.start] = bytes(data[position : position + piece.nbytes])

    def memory_of(self, piece: Piece) -> memoryview:
        raise AssertionError("a file's target does not take raw bytes, so it is always staged")

    # No GPU is involved and nothing is allocated ahead, so the rest has nothing to do.

    def allocate(self, *targets: Target) -> None:
        pass

    async def prepare(
        self, targets: Sequence[Target], workers: ThreadPool, *, is_stream: bool
    ) -> None:
        pass

    async def wait_writable(self, batch: Batch, workers: ThreadPool) -> None:
        pass

    async def wait_finished(self) -> None:
        pass
