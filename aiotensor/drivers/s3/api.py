"""Calls S3 through aiobotocore, on an event loop in a background thread.

Creating a client, signing, parsing XML and sending bodies all compute on the loop that runs them,
for up to 0.2 s at a time. The caller's loop must not be blocked for that long.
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
from aiotensor.core.loop_thread import LoopThread
from aiotensor.drivers import scope
from aiotensor.drivers.s3.errors import translate_error

T = TypeVar("T")

SIGNATURE_SECONDS = 3600
_MAX_CONNECTIONS = 64


@dataclass(frozen=True)
class ObjectPath:
    """The bucket and key of an object or a folder."""

    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "ObjectPath":
        """Parse an s3:// URL. Like the AWS tools, this takes the key literally, with no escapes."""
        bucket, _, key = url.partition("://")[2].partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise ValueError(
                "an S3 URL has the form s3://bucket/key; "
                "credentials and the endpoint go in storage_options"
            )
        return cls(bucket, key)

    @property
    def params(self) -> dict[str, str]:
        """The arguments that name the object in a botocore call."""
        return {"Bucket": self.bucket, "Key": self.key}


class S3Api:
    """An aiobotocore session, with one client for each region that it has used.

    The coroutines are awaited on the caller's loop. They pass their work to the background loop,
    which starts on first use.
    """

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
        """Read the AWS configuration. This blocks, so call it in a worker thread."""
        self.timeout = timeout
        self.regions: dict[str, str] = {}
        """The region of each bucket for which S3 has named one in an error response."""
        try:
            self._session = AioSession(profile=profile)
            self._session.register_component("data_loader", _shared_loader())
            profile_config = self._session.get_scoped_config()
            self._config = _config(
                profile_config,
                timeout,
                proxy,
                anonymous=anonymous,
                addressing_style=addressing_style,
            )
        except exceptions.BotoCoreError as error:
            raise ValueError(str(error)) from None
        self.ca_file = (
            ca_file
            or self._session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
        )
        # botocore reads only the older variable, AWS_DEFAULT_REGION.
        self._region = region or os.environ.get("AWS_REGION")
        self._client_arguments = {
            "endpoint_url": endpoint_url,
            "aws_access_key_id": access_key_id,
            "aws_secret_access_key": secret_access_key,
            "aws_session_token": session_token,
            "verify": self.ca_file and os.fspath(self.ca_file),
        }
        self._clients: dict[str | None, Any] = {}
        self._exit_stack = AsyncExitStack()
        self._client_lock = asyncio.Lock()
        self._loop: LoopThread | None = None

    async def call(self, operation: str, **params: Any) -> Any:
        """Make one attempt at a botocore operation, such as "head_object", without retrying."""
        scope.count_request()
        return await self._with_client(
            params["Bucket"], lambda client: getattr(client, operation)(**params)
        )

    async def sign(self, location: ObjectPath) -> str:
        """Return a presigned URL for reading the object."""
        return await self._with_client(  # type: ignore[no-any-return]
            location.bucket,
            lambda client: client.generate_presigned_url(
                "get_object", location.params, SIGNATURE_SECONDS
            ),
        )

    async def _with_client(self, bucket: str, use: Callable[[Any], Awaitable[T]]) -> T:
        """Run `use(client)` on the background loop, and translate its errors."""

        async def on_background_loop() -> T:
            try:
                return await use(await self._client(self.regions.get(bucket, self._region)))
            except (exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError) as error:
                # The original is not chained, because it may quote URLs and signatures.
                raise translate_error(error) from None

        self._loop = self._loop or LoopThread(in_background=True)
        return await self._loop.call(on_background_loop)

    async def _client(self, region: str | None) -> Any:
        """Return the client for a region, creating it if necessary. Runs on the background loop."""
        async with self._client_lock:
            if region not in self._clients:
                client = await self._create_client(region, self._config)
                style = client.meta.config.s3.get("addressing_style", "auto")
                if style == "auto" and client.meta.endpoint_url.endswith(".amazonaws.com"):
                    # Otherwise botocore presigns for the global host, which newer regions refuse.
                    virtual = AioConfig(s3={**client.meta.config.s3, "addressing_style": "virtual"})
                    client = await self._create_client(region, self._config.merge(virtual))
                self._clients[region] = client
        return self._clients[region]

    async def _create_client(self, region: str | None, config: AioConfig) -> Any:
        client_context = self._session.create_client(
            "s3", region, config=config, **self._client_arguments
        )
        return await self._exit_stack.enter_async_context(client_context)

    @property
    def sends_checksums(self) -> bool:
        """Whether the user's AWS configuration asks for checksums on uploads."""
        return bool(self._config.request_checksum_calculation == "when_supported")

    async def aclose(self) -> None:
        if self._loop:
            try:
                await self._loop.call(self._exit_stack.aclose)
            finally:
                self._loop.close()


@cache
def _shared_loader() -> Any:
    """Return one loader for all sessions, so that S3's large JSON models are parsed once."""
    return AioSession().get_component("data_loader")


def _config(
    profile_config: dict[str, Any],
    timeout: float,
    proxy: str | None,
    *,
    anonymous: bool,
    addressing_style: str | None,
) -> AioConfig:
    """Build the client configuration. `profile_config` holds the settings of the AWS profile."""
    # Several compatible stores reject checksum trailers, so they are sent only if asked for.
    checksums = (
        os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION")
        or profile_config.get("request_checksum_calculation")
        or "when_required"
    )
    s3: dict[str, Any] = {"payload_signing_enabled": False}
    if addressing_style:
        s3["addressing_style"] = addressing_style
    proxies: dict[str, str] | None = None  # None leaves the choice to the environment
    if proxy is not None:
        proxies = {"http": proxy, "https": proxy} if proxy else {}
    return AioConfig(
        signature_version=botocore.UNSIGNED if anonymous else "s3v4",
        s3=s3,
        proxies=proxies,
        request_checksum_calculation=checksums,
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": 1},  # `retrying` does the retries
        max_pool_connections=_MAX_CONNECTIONS,
        user_agent_extra=f"aiotensor/{__version__}",
    )
