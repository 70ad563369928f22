"""Our own sockets to one server or cluster, for the exchanges in `bulk`."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVarTuple

from aiotensor.core.errors import TransportError
from aiotensor.drivers import scope
from aiotensor.drivers.redis.layout import Account
from aiotensor.drivers.redis.server import Server
from aiotensor.drivers.sockets import Connection, ConnectionPool, Endpoint

Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class Direct:
    server: Server
    pool: ConnectionPool | None
    """None leaves everything to redis-py."""
    tls: ssl.SSLContext | None

    async def run(
        self,
        node: tuple[str, int] | None,
        exchange: Callable[[Connection, Account, *Args], int],
        *args: *Args,
    ) -> int:
        """Give the number of commands that succeeded. The rest are for redis-py."""
        if not self.pool or not node:
            return 0
        account = self.server.account
        try:
            async with self.pool.borrow(Endpoint(*node, self.tls, account)) as connection:
                count = await connection.run(exchange, connection, account, *args)
        except TransportError as error:
            if self.server.is_cluster and not error.nbytes_done:
                return 0  # the node may be gone, and redis-py will find its successor
            raise
        scope.current().counters.add("requests", count)
        return count
