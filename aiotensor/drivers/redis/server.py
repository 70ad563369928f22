"""Talks to one Redis server or cluster through redis-py, on an event loop in a background thread.

redis-py's asyncio client packs commands, parses replies and sets up TLS on the loop that runs it.
That work must not block the caller's loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import Connection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    FormatError,
    StoreFullError,
    TransportError,
)
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.tasks import wait_all
from aiotensor.core.urls import printable
from aiotensor.drivers import scope
from aiotensor.drivers.redis.layout import ConnectionInfo
from aiotensor.drivers.redis.tls import TlsOptions
from aiotensor.drivers.retry import retrying

T = TypeVar("T")

_MAX_CONNECTIONS = 32
_COMMANDS_PER_PIPELINE = 1000
_CLOSE_SECONDS = 0.5
_RECANCEL_SECONDS = 0.1
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException)
_FROM_REPLICAS = (exceptions.ReadOnlyError, exceptions.MasterDownError)
_RETRYABLE = (
    exceptions.ConnectionError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.RedisClusterException,
)
# The server is there, and will serve again once it has loaded its data, moved a slot or elected a
# primary. `_BUSY_TEXTS` are for the replies that have no class of their own in redis-py.
_BUSY = (exceptions.BusyLoadingError, exceptions.TryAgainError, exceptions.ClusterDownError)
_BUSY_TEXTS = ("BUSY ", "max number of clients")


class ReplicaError(TransportError):
    """A replica refused a command, which did not run. A new connection may find the primary."""


class CrossSlotError(TransportError):
    """A script was refused, and did not run, because its keys are on several nodes."""


class Server:
    """A single server or a whole cluster. The first command connects and finds out which.

    The coroutines are awaited on the caller's loop. They pass their work to the background loop and
    raise aiotensor's errors.
    """

    def __init__(
        self, info: ConnectionInfo, loop: LoopThread, timeout: float, tls: TlsOptions
    ) -> None:
        self.info = info
        self._loop = loop
        self._settings: dict[str, Any] = {
            "host": info.host,
            "port": info.port,
            "username": info.username,
            "password": info.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
        }
        if info.uses_tls:
            self._settings |= tls.redis_settings()
        self._connection_class = tls.connection_class() if info.uses_tls else Connection
        self.is_sharded = False
        """True once the keys are known to be spread over nodes, in a cluster or behind a proxy."""
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._connection_limit = asyncio.Semaphore(_MAX_CONNECTIONS)

    @property
    def is_cluster(self) -> bool:
        """Whether the server is a cluster. Always False until the first command has connected."""
        return isinstance(self._client, RedisCluster)

    def node_for(self, key: str | bytes) -> tuple[str, int] | None:
        """Return the host and port of the node that holds `key`, or None if it is not known."""
        if not self.is_cluster:
            return self.info.host, self.info.port
        with suppress(*_FAILURES, LookupError):
            node = self._client.get_node_from_key(key)
            return node.host, node.port
        return None

    async def command(self, *words: Any) -> Any:
        """Make one attempt at a command, and return its reply."""
        scope.count_request()
        return await self.with_client(lambda client: client.execute_command(*words))

    async def eval_once(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        """Run a Lua script, and never let redis-py resend it unnoticed.

        The commit protocol must know when a script may already have run. redis-py's cluster client
        retries silently unless it is told which node to use.
        """

        async def run(client: Any) -> Any:
            routing = {}
            if self.is_cluster:
                await client.initialize()
                routing["target_nodes"] = client.get_node_from_key(keys[0])
            words = ("EVAL", script, len(keys), *keys, *arguments)
            return await client.execute_command(*words, **routing)

        scope.count_request()
        return await self.with_client(run)

    async def commands(self, commands: Iterable[Sequence[Any]]) -> list[Any]:
        """Send commands in pipelines, with retries. Each command must be safe to repeat."""
        replies, remaining = [], iter(commands)
        while batch := list(islice(remaining, _COMMANDS_PER_PIPELINE)):
            scope.current().counters.add("requests", len(batch))
            replies += await retrying(partial(self.with_client, partial(_pipelined, batch)))
        return replies

    async def with_client(self, work: Callable[[Any], Awaitable[T]]) -> T:
        """Run `work(client)` on the background loop, where `client` is the redis-py client."""
        return await self._loop.call(lambda: _cancellable(self._on_background_loop, work))

    async def _on_background_loop(self, work: Callable[[Any], Awaitable[T]]) -> T:
        try:
            async with self._connecting:
                self._client = self._client or await self._connect()
            async with self._connection_limit:
                return await work(self._client)
        except _FAILURES as error:
            translated = _translate_error(error)
            if isinstance(translated, ReplicaError) and isinstance(self._client, Redis):
                # After a failover the host name leads to the new primary, but open connections
                # stay with the old one.
                with suppress(*_FAILURES):
                    await self._client.connection_pool.disconnect(inuse_connections=False)
            # The original is not chained, because it may quote a command with its data.
            raise translated from None

    async def _connect(self) -> Any:
        single = Redis.from_pool(
            BlockingConnectionPool(
                max_connections=_MAX_CONNECTIONS,
                connection_class=self._connection_class,
                db=self.info.db,
                **self._settings,
            )
        )
        try:
            mode = await _mode_of(single)
        except BaseException as error:
            await single.aclose()
            if "not allowed in cluster mode" in str(error):
                raise _cluster_database_error() from None
            raise
        self.is_sharded = mode in (b"cluster", None)
        if mode != b"cluster":
            return single
        await single.aclose()
        if self.info.db:
            raise _cluster_database_error()
        # redis-py retries at once, to follow a hash slot that has moved to another node. Retries
        # with a delay are left to `retrying`.
        cluster = RedisCluster(
            ssl=self.info.uses_tls, retry=Retry(NoBackoff(), 2), **self._settings
        )
        # `RedisCluster` takes no connection class as an argument.
        cluster.get_connection_kwargs()["connection_class"] = self._connection_class
        for node in cluster.nodes_manager.startup_nodes.values():
            node.connection_class = self._connection_class
        return cluster

    async def aclose(self) -> None:
        if self._client:
            await self._loop.call(self._close_client)

    async def _close_client(self) -> None:
        # Closing waits for unsent data and for TLS to shut down, which a frozen server never ends.
        with suppress(TimeoutError, *_FAILURES):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await _cancellable(self._client.aclose)


async def _cancellable(function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Await a call to redis-py, and repeat a cancellation until it has ended.

    redis-py may answer a cancellation by waiting for its connection to close. Before Python 3.12 it
    also loses one that arrives just as a send ends, because `asyncio.wait_for` does.
    """
    task = asyncio.create_task(function(*args))
    try:
        await asyncio.wait([task])
        return task.result()
    finally:
        while task.cancel():
            with suppress(asyncio.CancelledError):  # only reached while one is being raised
                await asyncio.wait([task], timeout=_RECANCEL_SECONDS)
        await wait_all([task])
        del task, args  # an error's traceback would otherwise form a cycle through the task


async def _mode_of(client: Any) -> bytes | None:
    """Return the server's mode, such as b"cluster", or None if it may be a sharding proxy."""
    try:
        # HELLO is used because no access control list can deny it.
        hello = await client.execute_command("HELLO")
    except exceptions.ResponseError as error:
        if "wrong number" in str(error):  # Redis 6.0 does not accept HELLO without arguments
            return b"standalone"
        if "unknown command" in str(error) or "unsupported command" in str(error):
            return None
        raise
    return bytes(hello[hello.index(b"mode") + 1])


def _cluster_database_error() -> ValueError:
    return ValueError("in a Redis cluster aiotensor uses only database 0; remove ?db= from the URL")


async def _pipelined(commands: list[Sequence[Any]], client: Any) -> list[Any]:
    """Send commands as one pipeline, and return the replies or raise the first error."""
    pipeline = client.pipeline(transaction=False)
    for words in commands:
        pipeline.execute_command(*words)
    replies: list[Any] = await pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _translate_error(error: Exception) -> AiotensorError:
    """Translate a redis-py error. The message leaves out the command's arguments."""
    message = printable(str(error).partition(", with args beginning with")[0][:200])
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return AccessError("access denied: Redis did not accept the user and password")
    if isinstance(error, _FROM_REPLICAS) or "read only replica" in message:
        wait = 0.0 if isinstance(error, exceptions.MasterDownError) else None
        return ReplicaError("the server is a read-only replica", retryable=True, retry_after=wait)
    if isinstance(error, _BUSY) or message.startswith(_BUSY_TEXTS):
        return TransportError(f"Redis is busy: {message}", retryable=True, retry_after=0.0)
    if isinstance(error, exceptions.ClusterCrossSlotError) or "CROSSSLOT" in message:
        return CrossSlotError(f"Redis failed: {message}")
    is_denied = isinstance(error, exceptions.NoPermissionError)
    if is_denied or "ACL failure in script" in message or "user executing the script" in message:
        return AccessError(f"access denied: {message}")
    if isinstance(error, exceptions.OutOfMemoryError) or "'maxmemory'" in message:
        return StoreFullError("the store is full: Redis is at its maxmemory")
    if isinstance(error, exceptions.TimeoutError):
        return TransportError("no reply within the timeout", retryable=True)
    if "WRONGTYPE" in message:
        return FormatError("a key of the object holds something that aiotensor did not write")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        hint = "; pass the name that it is for as server_name" if "mismatch" in str(error) else ""
        return TransportError(f"the server's certificate was rejected{hint}")
    if "CERTIFICATE_REQUIRED" in str(error):
        return TransportError("the server wants a client certificate; pass client_cert_file")
    return TransportError(f"Redis failed: {message}", retryable=isinstance(error, _RETRYABLE))
