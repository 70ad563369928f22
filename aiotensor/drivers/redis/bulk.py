"""Values sent and received in place over our own sockets.

Only the expected reply is understood. Any other, such as a redirection, a refusal or a missing
key, is left for redis-py to ask for again.
"""

import io
from collections.abc import Callable, Sequence

from aiotensor.drivers.redis.layout import Account, Run
from aiotensor.drivers.sockets import Connection, network_error


def command_for(run: Run) -> tuple[str | bytes | int, ...]:
    if run.is_whole:
        return "GET", run.key
    return "GETRANGE", run.key, run.start, run.start + run.nbytes - 1


def setting(milliseconds: int) -> tuple[str | int, ...]:
    """What follows a value. With NX, a try that arrives after the swap cannot make it expire."""
    return "PX", milliseconds, "NX"


def _strings(words: Sequence[str | bytes | int]) -> bytes:
    encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in encoded)


def _packed(words: Sequence[str | bytes | int]) -> bytes:
    return b"*%d\r\n%b" % (len(words), _strings(words))


def _greeting(account: Account) -> list[Sequence[str | int]]:
    commands: list[Sequence[str | int]] = []
    if account.username:
        commands.append(("AUTH", account.username, account.password or ""))
    elif account.password:
        commands.append(("AUTH", account.password))
    if account.db:
        commands.append(("SELECT", account.db))
    return commands


def _greet(connection: Connection, reader: io.BufferedReader, account: Account) -> bool:
    for words in _greeting(account) if connection.is_new else ():
        connection.send(_packed(words))
        if reader.readline(256) != b"+OK\r\n":
            return False
    return True


def send(
    connection: Connection, account: Account, key: str, value: memoryview, milliseconds: int
) -> int:
    """Give the number of values set. Blocks."""
    reader = connection.reader()
    before, after = ("SET", key), setting(milliseconds)
    try:
        if not _greet(connection, reader, account):
            return 0
        count = len(before) + 1 + len(after)
        connection.send(b"*%d\r\n%b$%d\r\n" % (count, _strings(before), len(value)))
        connection.send(value)
        connection.send(b"\r\n" + _strings(after))
    except OSError as error:
        raise network_error(error) from None
    if not (line := reader.readline(256)):
        raise connection.cut_short()
    connection.reusable = line == b"+OK\r\n"
    return int(connection.reusable)


def receive(
    connection: Connection,
    account: Account,
    runs: Sequence[Run],
    buffer: memoryview,
    on_filled: Callable[[], None] | None,
) -> int:
    """Give the number of runs received. `on_filled` is called if they fill the buffer. Blocks."""
    reader = connection.reader()
    done = 0
    try:
        if not _greet(connection, reader, account):
            return 0
        # One at a time: the server would hold a copy of every reply that was asked for.
        for count, run in enumerate(runs):
            connection.send(_packed(command_for(run)))
            line = reader.readline(256)
            if not line:
                raise connection.cut_short(done)
            if line != b"$%d\r\n" % run.nbytes:
                return count
            done += (nbytes := reader.readinto(buffer[done : done + run.nbytes]))
            if nbytes < run.nbytes or reader.read(2) != b"\r\n":
                raise connection.cut_short(done)
    except OSError as error:
        raise network_error(error, nbytes_done=done) from None
    connection.reusable = True
    if on_filled and done == len(buffer):
        on_filled()
    return len(runs)
