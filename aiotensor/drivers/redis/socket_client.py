"""A minimal Redis client that sends and receives large values without copying them.

It speaks just enough of the Redis protocol (RESP) for GET, GETRANGE and SET, and understands only
the reply that it expects. On any other reply, such as a cluster redirection, an error or a missing
key, it drops the connection and reports how many commands succeeded. The caller then repeats the
remaining commands through redis-py, which handles every case.
"""

import io
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVarTuple

from aiotensor.core.errors import TransportError
from aiotensor.drivers import scope
from aiotensor.drivers.net.connection import Connection, Endpoint, network_error
from aiotensor.drivers.net.pool import ConnectionPool
from aiotensor.drivers.net.streams import TlsContext
from aiotensor.drivers.redis.layout import ConnectionInfo, ValueRange
from aiotensor.drivers.redis.server import Server

Args = TypeVarTuple("Args")

_COMMANDS_PER_PIPELINE = 256  # each reply takes three buffers, and a system call at most 1,024


@dataclass(frozen=True)
class SocketClient:
    """Runs `set_value` and `read_ranges` on pooled connections to a server or a cluster's nodes."""

    server: Server
    pool: ConnectionPool | None
    """None if `in_place` is off. Every command is then left to redis-py."""
    tls: TlsContext | None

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
                count = await self.pool.start(connection, exchange, connection, info, *args)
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
        count = len(before) + 1 + len(after)
        start = b"*%d\r\n%b$%d\r\n" % (count, _encode_strings(before), len(value))
        connection.send(start, value, b"\r\n" + _encode_strings(after))  # the value is not copied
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
    replies = _Replies(buffer)
    try:
        if not _log_in(connection, connection.reader(), info):
            return 0
        for first in range(0, len(value_ranges), _COMMANDS_PER_PIPELINE):
            pipeline = value_ranges[first : first + _COMMANDS_PER_PIPELINE]
            connection.send(b"".join(_encode_command(read_command(wanted)) for wanted in pipeline))
            if not replies.receive(connection, pipeline):
                return replies.count
    except OSError as error:
        raise network_error(error, nbytes_done=replies.nbytes) from None
    connection.reusable = True
    if on_filled and replies.nbytes == len(buffer):
        on_filled()
    return replies.count


class _Replies:
    """Receives the replies to pipelined reads, in one system call if all goes well.

    The length of every value is known, so its reply is too: a length line, the value and a line
    end. The values are received straight into their places in the buffer. The lines go to small
    buffers of their own, and a value counts only if the lines before it are the expected ones.
    """

    def __init__(self, buffer: memoryview) -> None:
        self.count = 0
        """How many replies have arrived whole."""
        self.nbytes = 0
        """How many leading bytes of the buffer hold their values."""
        self._buffer = buffer

    def receive(self, connection: Connection, value_ranges: Sequence[ValueRange]) -> bool:
        """Receive one reply for each range. Returns False at the first unexpected one."""
        # The buffers that are still to fill, each with the bytes expected in it if it is a line.
        pending: deque[tuple[memoryview, bytes | None]] = deque()
        position = self.nbytes
        for value_range in value_ranges:
            length_line = b"$%d\r\n" % value_range.nbytes
            pending.append((memoryview(bytearray(length_line)), length_line))
            pending.append((self._buffer[position : position + value_range.nbytes], None))
            pending.append((memoryview(bytearray(2)), b"\r\n"))
            position += value_range.nbytes
        count_at_end = self.count + len(value_ranges)
        while pending:
            received = connection.receive_all([buffer for buffer, _ in pending])
            if not received:
                raise connection.early_close_error(self.nbytes)
            while received:
                buffer, line = pending.popleft()
                nbytes = min(received, len(buffer))
                received -= nbytes
                if line is None:
                    self.nbytes += nbytes
                elif buffer[:nbytes] != line[:nbytes]:
                    return False
                if nbytes < len(buffer):
                    pending.appendleft((buffer[nbytes:], line and line[nbytes:]))
                self.count = count_at_end - math.ceil(len(pending) / 3)
        return True
