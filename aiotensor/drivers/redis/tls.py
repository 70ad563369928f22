"""The TLS options of the Redis driver, for its own sockets and for redis-py's."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from redis.asyncio.connection import SSLConnection

from aiotensor.drivers.net.streams import FilePath, Stream, TlsContext, tls_context


@dataclass(frozen=True)
class TlsOptions:
    """The storage options of the same names."""

    ca_file: FilePath | None
    client_cert_file: FilePath | None
    client_key_file: FilePath | None
    server_name: str | None

    def __post_init__(self) -> None:
        if self.client_key_file and not self.client_cert_file:
            raise ValueError("client_key_file needs client_cert_file")
        if not isinstance(self.server_name, str | None):
            raise TypeError("server_name must be a string")

    @property
    def names_files(self) -> bool:
        return bool(self.ca_file or self.client_cert_file)

    def context(self) -> TlsContext:
        """Return the context for the driver's own sockets. This reads files, and blocks."""
        context = tls_context(self.ca_file, self.client_cert_file, self.client_key_file)
        return _NamedContext(context, self.server_name) if self.server_name else context

    def redis_settings(self) -> dict[str, Any]:
        """Return the keyword arguments for redis-py."""
        files = {
            "ssl_ca_certs": self.ca_file,
            "ssl_certfile": self.client_cert_file,
            "ssl_keyfile": self.client_key_file,
        }
        paths = {setting: os.fspath(file) for setting, file in files.items() if file}
        return {**paths, "ssl_check_hostname": True}

    def connection_class(self) -> type[SSLConnection]:
        """Return the class of redis-py's connections, which has no setting for `server_name`."""
        server_name = self.server_name

        class NamedConnection(SSLConnection):
            def _connection_arguments(self) -> Mapping[str, Any]:
                return {**super()._connection_arguments(), "server_hostname": server_name}

        return NamedConnection if server_name else SSLConnection


@dataclass(frozen=True)
class _NamedContext:
    """Expects one name in the certificate of every node, whatever the node's address."""

    inner: TlsContext
    server_name: str

    def wrap(self, connected: socket.socket, host: str) -> Stream:
        return self.inner.wrap(connected, self.server_name)
