"""Random access to a stream, such as a pipe, by copying it to a temporary file first."""

import tempfile
from contextlib import ExitStack
from typing import IO

from aiotensor.core.fileio import read_exactly, write_all
from aiotensor.core.threads import ThreadPool

COPY_NBYTES = 1 << 20
"""How much of a stream is copied at a time."""


class Spool:
    """A `Source` backed by an unlinked temporary file. Fill it with `append`, then read it."""

    version = None

    def __init__(self, workers: ThreadPool) -> None:
        self.size = 0
        self._workers = workers
        self._file: IO[bytes] | None = None
        self._cleanup = ExitStack()

    def append(self, data: bytes | memoryview) -> None:
        """Add `data` to the end of the file. This blocks, so call it in a worker."""
        if self._file is None:
            self._file = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        write_all(self._file.fileno(), memoryview(data), self.size)
        self.size += len(data)

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        assert self._file, "nothing is read from an empty source"
        await self._workers.run(read_exactly, self._file.fileno(), buffer, offset)

    async def aclose(self) -> None:
        await self._workers.run_shielded(self._cleanup.close)
