"""One generation of an object in Redis."""

import ssl
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

from aiotensor._errors import AiotensorError, TransportError
from aiotensor.drivers import scope
from aiotensor.drivers.contract import ThreadedSource
from aiotensor.drivers.redis import bulk
from aiotensor.drivers.redis.layout import Run
from aiotensor.drivers.redis.server import Server
from aiotensor.drivers.sockets import ConnectionPool, Endpoint


@dataclass(frozen=True)
class RedisSource(ThreadedSource):
    size: int
    version: str | None
    runs_for: Callable[[int, int], Iterable[Run]]
    """The runs that make up an offset and a length."""
    explain_loss: Callable[[], Awaitable[AiotensorError]]
    server: Server
    pool: ConnectionPool | None
    tls: ssl.SSLContext | None

    async def read_into(
        self, buffer: memoryview, *, offset: int, then: Callable[[], None] | None = None
    ) -> None:
        done = 0
        try:
            for node, group in groupby(self.runs_for(offset, len(buffer)), self._node_for):
                runs = list(group)
                count = await self._receive(node, runs, buffer[done:], then)
                done += sum(run.nbytes for run in runs[:count])
                for run in runs[count:]:
                    buffer[done : done + run.nbytes] = await self._fetch(run)
                    done += run.nbytes
        except TransportError as error:
            error.nbytes_done += done
            raise

    def _node_for(self, run: Run) -> tuple[str, int] | None:
        return self.server.node_for(run.key)

    async def _receive(
        self,
        node: tuple[str, int] | None,
        runs: list[Run],
        buffer: memoryview,
        then: Callable[[], None] | None,
    ) -> int:
        if not self.pool or not node:
            return 0
        account = self.server.account
        try:
            async with self.pool.borrow(Endpoint(*node, self.tls, account)) as connection:
                count = await connection.run(bulk.receive, connection, account, runs, buffer, then)
        except TransportError as error:
            if self.server.is_cluster and not error.nbytes_done:
                return 0  # the node may be gone, and redis-py will find its successor
            raise
        scope.current().tally.add("requests", count)
        return count

    async def _fetch(self, run: Run) -> bytes:
        data: bytes | None = await self.server.command(*bulk.command_for(run))
        if data is None or len(data) != run.nbytes:  # a range of a missing key is empty
            raise await self.explain_loss()
        return data
