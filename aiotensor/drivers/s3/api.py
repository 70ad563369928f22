"""aiobotocore, on a loop of its own.

Making a client, signing, parsing XML and sending bodies all compute on the loop that they run
on, for up to 0.2 s at a time. That must not be the caller's.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import aiohttp
import botocore
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore import exceptions

from aiotensor._version import __version__
from aiotensor.core.errors import AccessError, AiotensorError, TransportError
from aiotensor.core.loop_thread import LoopThread
from aiotensor.drivers import scope
from aiotensor.drivers.http.reply import retry_after
from aiotensor.drivers.s3.refusals import s3_refusal

T = TypeVar("T")

SIGNATURE_SECONDS = 3600
_CONNECTIONS = 64


@dataclass(frozen=True)
class ObjectPath:
    bucket: str
    key: str

    @classmethod
    def of(cls, url: str) -> "ObjectPath":
        """As in the AWS tools, the key is taken as it is: nothing in it is an escape."""
        bucket, _, key = url.partition("://")[2].partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise ValueError(
                "an S3 URL has the form s3://bucket/key; "
                "credentials and the endpoint go in storage_options"
            )
        return cls(bucket, key)

    @property
    def params(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}


class Api:
    def __init__(
        self,
        *,
        timeout: float,
        ca_file: str | os.PathLike[str] | None,
        proxy: str | None,
        endpoint_url: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        access_key_id: str | None = None,
        secret_access_key: str | None = None,
        session_token: str | None = None,
        anonymous: bool = False,
        addressing_style: str | None = None,
    ) -> None:
        """Blocks, so belongs in a worker thread."""
        self.timeout = timeout
        self.regions: dict[str, str] = {}
        """Of the buckets that turned out to be elsewhere."""
        try:
            self._session = AioSession(profile=profile)
            self._session.register_component("data_loader", _shared_loader())
            configured = self._session.get_scoped_config()
            self._config = _config(
                configured, timeout, proxy, anonymous=anonymous, addressing_style=addressing_style
            )
        except exceptions.BotoCoreError as error:
            raise ValueError(str(error)) from None
        self.ca_file = (
            ca_file
            or self._session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
        )
        self._region = region or os.environ.get("AWS_REGION")  # botocore knows only the older name
        self._arguments = {
            "endpoint_url": endpoint_url,
            "aws_access_key_id": access_key_id,
            "aws_secret_access_key": secret_access_key,
            "aws_session_token": session_token,
            "verify": self.ca_file and os.fspath(self.ca_file),
        }
        self._clients: dict[str | None, Any] = {}
        self._open = AsyncExitStack()
        self._making = asyncio.Lock()
        self._loop: LoopThread | None = None

    async def call(self, operation: str, **params: Any) -> Any:
        """One try of an operation, with its errors translated."""
        scope.count_request()
        return await self._with_client(
            params["Bucket"], lambda client: getattr(client, operation)(**params)
        )

    async def sign(self, location: ObjectPath) -> str:
        return await self._with_client(  # type: ignore[no-any-return]
            location.bucket,
            lambda client: client.generate_presigned_url(
                "get_object", location.params, SIGNATURE_SECONDS
            ),
        )

    async def _with_client(self, bucket: str, use: Callable[[Any], Awaitable[T]]) -> T:
        async def there() -> T:
            try:
                return await use(await self._client(self.regions.get(bucket, self._region)))
            except (exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError) as error:
                raise _translated(error) from None  # theirs quote URLs and signatures

        self._loop = self._loop or LoopThread(in_background=True)
        return await self._loop.call(there)

    async def _client(self, region: str | None) -> Any:
        async with self._making:
            if region not in self._clients:
                client = await self._make_client(region, self._config)
                style = client.meta.config.s3.get("addressing_style", "auto")
                if style == "auto" and client.meta.endpoint_url.endswith(".amazonaws.com"):
                    # Or botocore presigns for the global host, which newer regions refuse.
                    virtual = AioConfig(s3={**client.meta.config.s3, "addressing_style": "virtual"})
                    client = await self._make_client(region, self._config.merge(virtual))
                self._clients[region] = client
        return self._clients[region]

    async def _make_client(self, region: str | None, config: AioConfig) -> Any:
        made = self._session.create_client("s3", region, config=config, **self._arguments)
        return await self._open.enter_async_context(made)

    @property
    def sends_checksums(self) -> bool:
        return bool(self._config.request_checksum_calculation == "when_supported")

    async def aclose(self) -> None:
        if self._loop:
            try:
                await self._loop.call(self._open.aclose)
            finally:
                self._loop.close()


@cache
def _shared_loader() -> Any:
    """One botocore loader for all sessions, so that S3's large JSON models are parsed once."""
    return AioSession().get_component("data_loader")


def _config(
    configured: dict[str, Any],
    timeout: float,
    proxy: str | None,
    *,
    anonymous: bool,
    addressing_style: str | None,
) -> AioConfig:
    # Several compatible stores reject checksum trailers, so they are sent only if asked for.
    checksums = (
        os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION")
        or configured.get("request_checksum_calculation")
        or "when_required"
    )
    s3: dict[str, Any] = {"payload_signing_enabled": False}
    if addressing_style:
        s3["addressing_style"] = addressing_style
    proxies = None if proxy is None else dict.fromkeys(("http", "https") if proxy else (), proxy)
    return AioConfig(
        signature_version=botocore.UNSIGNED if anonymous else "s3v4",
        s3=s3,
        proxies=proxies,
        request_checksum_calculation=checksums,
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=_CONNECTIONS,
        user_agent_extra=f"aiotensor/{__version__}",
    )


def _translated(error: Exception) -> AiotensorError | ValueError:
    if isinstance(error, exceptions.ClientError):
        reply = error.response.get("ResponseMetadata", {})
        code = error.response.get("Error", {}).get("Code") or ""
        wait = retry_after(reply.get("HTTPHeaders", {}).get("retry-after", ""))
        return s3_refusal(reply.get("HTTPStatusCode", 500), code, wait)
    if isinstance(error, exceptions.ParamValidationError):
        return ValueError("not a valid S3 bucket and key")
    if isinstance(error, exceptions.NoCredentialsError):
        return AccessError("no AWS credentials were found; for a public bucket, set anonymous")
    if isinstance(error, exceptions.SSLError):
        return TransportError("TLS failed: the server's certificate may need ca_file")
    if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
        return TransportError("no progress within the timeout", retryable=True)
    name = type(error).__name__
    if isinstance(
        error, exceptions.ConnectionError | exceptions.HTTPClientError | aiohttp.ClientError
    ):
        return TransportError(f"the connection failed: {name}", retryable=True)
    if any(word in name for word in ("Credential", "Token", "SSO", "Login")):
        return AccessError(f"AWS credentials could not be obtained: {name}")
    return TransportError(f"botocore raised {name}")
