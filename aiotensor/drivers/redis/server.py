"""One Redis server or cluster through redis-py, on a loop of its own.

Its asyncio client packs, parses and sets up TLS on the loop that it runs on.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import Connection, SSLConnection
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
from aiotensor.core.urls import printable
from aiotensor.drivers import scope
from aiotensor.drivers.redis.layout import Account
from aiotensor.drivers.retry import retrying

T = TypeVar("T")

_CONNECTIONS = 32
_COMMANDS_PER_PIPELINE = 1000
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException)
_RETRYABLE = (
    exceptions.ConnectionError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.RedisClusterException,
)


class Server:
    def __init__(
        self,
        account: Account,
        loop: LoopThread,
        timeout: float,
        ca_file: str | os.PathLike[str] | None,
    ) -> None:
        self.account = account
        self._loop = loop
        self._settings: dict[str, Any] = {
            "host": account.host,
            "port": account.port,
            "username": account.username,
            "password": account.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
        }
        if account.is_secure:
            self._settings["ssl_ca_certs"] = ca_file and os.fspath(ca_file)
            self._settings["ssl_check_hostname"] = True
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._turns = asyncio.Semaphore(_CONNECTIONS)

    @property
    def is_cluster(self) -> bool:
        """Known once a command has been sent."""
        return isinstance(self._client, RedisCluster)

    def node_for(self, key: str | bytes) -> tuple[str, int] | None:
        """Where redis-py last found the key's slot, if anywhere."""
        if not self.is_cluster:
            return self.account.host, self.account.port
        with suppress(*_FAILURES, LookupError):
            node = self._client.get_node_from_key(key)
            return node.host, node.port
        return None

    async def command(self, *words: Any) -> Any:
        """One try, with its errors translated."""
        scope.count_request()
        return await self.use(lambda client: client.execute_command(*words))

    async def run_once(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        """Never sent again unseen, as a cluster's client does unless it is given the node."""

        async def run(client: Any) -> Any:
            routing = {}
            if self.is_cluster:
                await client.initialize()
                routing["target_nodes"] = client.get_node_from_key(keys[0])
            words = ("EVAL", script, len(keys), *keys, *arguments)
            return await client.execute_command(*words, **routing)

        scope.count_request()
        return await self.use(run)

    async def commands(self, commands: Iterable[Sequence[Any]]) -> list[Any]:
        """Pipelined and retried, so each must be safe to repeat."""
        replies, waiting = [], iter(commands)
        while batch := list(islice(waiting, _COMMANDS_PER_PIPELINE)):
            scope.current().counters.add("requests", len(batch))
            replies += await retrying(partial(self.use, partial(_pipelined, batch)))
        return replies

    async def use(self, work: Callable[[Any], Awaitable[T]]) -> T:
        return await self._loop.call(partial(self._use_there, work))

    async def _use_there(self, work: Callable[[Any], Awaitable[T]]) -> T:
        try:
            async with self._connecting:
                self._client = self._client or await self._connect()
            async with self._turns:
                return await work(self._client)
        except _FAILURES as error:
            raise _translated(error) from None  # theirs may quote a command, data and all

    async def _connect(self) -> Any:
        secure = self.account.is_secure
        single = Redis.from_pool(
            BlockingConnectionPool(
                max_connections=_CONNECTIONS,
                connection_class=SSLConnection if secure else Connection,
                db=self.account.db,
                **self._settings,
            )
        )
        try:
            if not await _is_cluster_node(single):
                return single
        except BaseException:
            await single.aclose()
            raise
        await single.aclose()
        # Its tries are for following a slot that has moved; waiting is up to `retrying`.
        return RedisCluster(ssl=secure, retry=Retry(NoBackoff(), 2), **self._settings)

    async def aclose(self) -> None:
        if self._client:
            await self._loop.call(self._client.aclose)


async def _is_cluster_node(client: Any) -> bool:
    try:
        # HELLO, as no access list can deny it.
        greeting = await client.execute_command("HELLO")
    except exceptions.ResponseError as error:
        if "unknown command" in str(error) or "wrong number" in str(
            error
        ):  # a proxy, or before 6.2
            return False
        raise
    return bool(greeting[greeting.index(b"mode") + 1] == b"cluster")


async def _pipelined(commands: list[Sequence[Any]], client: Any) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for words in commands:
        pipeline.execute_command(*words)
    replies: list[Any] = await pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _translated(error: Exception) -> AiotensorError:
    words = printable(str(error).partition(", with args beginning with")[0][:200])
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return AccessError("access denied: Redis did not accept the user and password")
    is_refusal = isinstance(error, exceptions.NoPermissionError | exceptions.ReadOnlyError)
    if is_refusal or "ACL failure in script" in words or "user executing the script" in words:
        return AccessError(f"access denied: {words}")
    if isinstance(error, exceptions.OutOfMemoryError) or "'maxmemory'" in words:
        return StoreFullError("the store is full: Redis is at its maxmemory")
    if isinstance(error, exceptions.TimeoutError):
        return TransportError("no reply within the timeout", retryable=True)
    if "WRONGTYPE" in words:
        return FormatError("a key of the object holds something that aiotensor did not write")
    if "CERTIFICATE_VERIFY_FAILED" in words:
        return TransportError("the server's certificate was rejected")
    return TransportError(f"Redis failed: {words}", retryable=isinstance(error, _RETRYABLE))
