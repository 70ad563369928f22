"""A minimal Redis client that sends and receives large values without copying them.

It speaks just enough of the Redis protocol (RESP) for GET, GETRANGE and SET, and understands only
the reply that it expects. On any other reply, such as a cluster redirection, an error or a missing
key, it drops the connection and reports how many commands succeeded. The caller then repeats the
remaining commands through redis-py, which handles every case.
"""

import io
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVarTuple

from aiotensor.core.errors import TransportError
from aiotensor.drivers import scope
from aiotensor.drivers.redis.layout import ConnectionInfo, ValueRange
from aiotensor.drivers.redis.server import Server
from aiotensor.drivers.sockets import Connection, ConnectionPool, Endpoint, network_error

Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class SocketClient:
    """Runs `set_value` and `read_ranges` on pooled connections to a server or a cluster's nodes."""

    server: Server
    pool: ConnectionPool | None
    """None if `in_place` is off. Every command is then left to redis-py."""
    tls: ssl.SSLContext | None

    async def run(
        self,
        node: tuple[str, int] | None,
        exchange: Callable[[Connection, ConnectionInfo, *Args], int],
        *args: *Args,
    ) -> int:
        """Call `exchange(connection, info, *args)` in a worker thread, connected to `node`.

        Returns the number of commands that succeeded. The caller must send the rest through
        redis-py.
        """
        if not self.pool or not node:
            return 0
        info = self.server.info
        try:
            async with self.pool.borrow(Endpoint(*node, self.tls, info)) as connection:
                count = await connection.run(exchange, connection, info, *args)
        except TransportError as error:
            if self.server.is_cluster and not error.nbytes_done:
                return 0  # the node may be gone, and redis-py will find its successor
            raise
        scope.current().counters.add("requests", count)
        return count


def read_command(value_range: ValueRange) -> tuple[str | bytes | int, ...]:
    if value_range.is_whole_value:
        return "GET", value_range.key
    last = value_range.start + value_range.nbytes - 1  # GETRANGE includes its end
    return "GETRANGE", value_range.key, value_range.start, last


def set_options(milliseconds: int) -> tuple[str | int, ...]:
    """Return the arguments that follow a chunk's value in SET.

    PX gives the chunk its lease. NX stops a delayed duplicate of the command, which may arrive
    after the commit, from putting an expiry back on a published chunk.
    """
    return "PX", milliseconds, "NX"


def _encode_strings(words: Sequence[str | bytes | int]) -> bytes:
    """Encode each word as a RESP bulk string."""
    encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in encoded)


def _encode_command(words: Sequence[str | bytes | int]) -> bytes:
    """Encode a whole command, which is a RESP array of bulk strings."""
    return b"*%d\r\n%b" % (len(words), _encode_strings(words))


def _login_commands(info: ConnectionInfo) -> list[Sequence[str | int]]:
    commands: list[Sequence[str | int]] = []
    if info.username:
        commands.append(("AUTH", info.username, info.password or ""))
    elif info.password:
        commands.append(("AUTH", info.password))
    if info.db:
        commands.append(("SELECT", info.db))
    return commands


def _log_in(connection: Connection, reader: io.BufferedReader, info: ConnectionInfo) -> bool:
    """Authenticate and select the database on a new connection. Returns False if refused."""
    if not connection.is_new:
        return True
    for words in _login_commands(info):
        connection.send(_encode_command(words))
        if reader.readline(256) != b"+OK\r\n":
            return False
    return True


def set_value(
    connection: Connection, info: ConnectionInfo, key: str, value: memoryview, milliseconds: int
) -> int:
    """SET one value that expires after `milliseconds`. Runs in a worker thread.

    Returns 1 if the value was set, and otherwise 0.
    """
    reader = connection.reader()
    before, after = ("SET", key), set_options(milliseconds)
    try:
        if not _log_in(connection, reader, info):
            return 0
        # The command is sent in three steps, so that the value is never copied into it.
        count = len(before) + 1 + len(after)
        connection.send(b"*%d\r\n%b$%d\r\n" % (count, _encode_strings(before), len(value)))
        connection.send(value)
        connection.send(b"\r\n" + _encode_strings(after))
    except OSError as error:
        raise network_error(error) from None
    if not (line := reader.readline(256)):
        raise connection.early_close_error()
    connection.reusable = line == b"+OK\r\n"
    return int(connection.reusable)


def read_ranges(
    connection: Connection,
    info: ConnectionInfo,
    value_ranges: Sequence[ValueRange],
    buffer: memoryview,
    on_filled: Callable[[], None] | None,
) -> int:
    """Read consecutive ranges into the start of `buffer`. Runs in a worker thread.

    Returns the number of ranges that were read. Calls `on_filled` if they fill the whole buffer.
    """
    reader = connection.reader()
    done = 0
    try:
        if not _log_in(connection, reader, info):
            return 0
        # The commands are not pipelined, because the server would buffer a copy of every reply.
        for count, value_range in enumerate(value_ranges):
            connection.send(_encode_command(read_command(value_range)))
            line = reader.readline(256)
            if not line:
                raise connection.early_close_error(done)
            if line != b"$%d\r\n" % value_range.nbytes:
                return count
            nbytes = reader.readinto(buffer[done : done + value_range.nbytes])
            done += nbytes
            if nbytes < value_range.nbytes or reader.read(2) != b"\r\n":
                raise connection.early_close_error(done)
    except OSError as error:
        raise network_error(error, nbytes_done=done) from None
    connection.reusable = True
    if on_filled and done == len(buffer):
        on_filled()
    return len(value_ranges)
