"""One generation of an object in Redis."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

from aiotensor.core.errors import AiotensorError, TransportError
from aiotensor.drivers.base import ThreadedSource
from aiotensor.drivers.redis import bulk
from aiotensor.drivers.redis.direct import Direct
from aiotensor.drivers.redis.layout import Run


@dataclass(frozen=True)
class RedisSource(ThreadedSource):
    size: int
    version: str | None
    runs_for: Callable[[int, int], Iterable[Run]]
    """The runs that make up an offset and a length."""
    explain_loss: Callable[[], Awaitable[AiotensorError]]
    direct: Direct

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        done = 0
        try:
            for node, group in groupby(self.runs_for(offset, len(buffer)), self._node_for):
                runs = list(group)
                count = await self.direct.run(node, bulk.receive, runs, buffer[done:], on_filled)
                done += sum(run.nbytes for run in runs[:count])
                for run in runs[count:]:
                    buffer[done : done + run.nbytes] = await self._fetch(run)
                    done += run.nbytes
        except TransportError as error:
            error.nbytes_done += done
            raise

    def _node_for(self, run: Run) -> tuple[str, int] | None:
        return self.direct.server.node_for(run.key)

    async def _fetch(self, run: Run) -> bytes:
        data: bytes | None = await self.direct.server.command(*bulk.command_for(run))
        if data is None or len(data) != run.nbytes:  # a range of a missing key is empty
            raise await self.explain_loss()
        return data
