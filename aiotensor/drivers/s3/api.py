"""Calls S3. aiobotocore builds, signs and parses each request, and our own `Transport` sends it.

aiobotocore would send a body in small copies, and hand over the GIL for each one. `Transport` sends
a part straight from its buffer, in a worker thread.

The calls run on an event loop in a background thread. Creating a client and parsing XML compute on
the loop that runs them for up to 0.2 s at a time, which is too long to block the caller's loop.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from aiobotocore.awsrequest import AioAWSResponse
from botocore import exceptions
from botocore.parsers import ResponseParserError

from aiotensor.core.checks import check_flags
from aiotensor.core.errors import TransportError
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.urls import printable
from aiotensor.drivers.http.response import RETRYABLE_STATUSES, read_body
from aiotensor.drivers.http.route import normalize_url
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.s3.errors import translate_error, true_status
from aiotensor.drivers.s3.parts import PartBody
from aiotensor.drivers.s3.session import Session, SessionOptions

T = TypeVar("T")

SIGNATURE_SECONDS = 3600
_MAX_RESPONSE_NBYTES = 64 << 20  # far more than a page of a listing, which is the largest
_FAILURES = (
    exceptions.BotoCoreError,
    exceptions.ClientError,
    ResponseParserError,
    aiohttp.ClientError,
)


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


@dataclass(frozen=True)
class _ReceivedBody:
    """The body of a response, in the form from which aiobotocore reads it."""

    data: bytes

    async def read(self) -> bytes:
        return self.data


class S3Api:
    """One driver's access to S3's operations.

    The coroutines are awaited on the caller's loop. They pass their work to the background loop,
    which starts on first use.
    """

    def __init__(
        self,
        *,
        timeout: float,
        ca_file: str | os.PathLike[str] | None,
        proxy: str | None,
        in_place: bool = True,
        **session_options: Any,
    ) -> None:
        """Read the AWS configuration. This blocks, so call it in a worker thread."""
        self.regions: dict[str, str] = {}
        """The region of each bucket for which S3 has named one in an error response."""
        options = SessionOptions(**session_options)
        check_flags(requester_pays=options.requester_pays)
        self.read_headers = {"x-amz-request-payer": "requester"} if options.requester_pays else {}
        """The headers that a request to a presigned URL must have, because they are signed."""
        try:
            self._session = Session.take(options)
        except exceptions.BotoCoreError as error:
            raise ValueError(printable(str(error))) from None
        self.sends_checksums = self._session.sends_checksums
        self.ca_file = ca_file or self._session.ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")
        # A transport belongs to one loop, so this cannot be the one that the driver reads with.
        self._transport = Transport(
            timeout=timeout, ca_file=self.ca_file, proxy=proxy, in_place=in_place
        )
        self._session.send = self._send
        self._loop: LoopThread | None = None
        self._running_calls = 0
        self._is_closed = False

    async def call(self, operation: str, **params: Any) -> Any:
        """Make one attempt at a botocore operation, such as "head_object", without retrying."""

        async def send(client: Any) -> Any:
            try:
                return await getattr(client, operation)(**params)
            except exceptions.ClientError as error:
                if operation != "head_object" or error.response["Error"].get("Code") != "400":
                    raise
            # Garage names the right region only in an error's body, which a HEAD does not have.
            # botocore learns the region from the refusal of a GET, and remembers it.
            with suppress(exceptions.ClientError):
                await client.get_bucket_location(Bucket=params["Bucket"])
            return await client.head_object(**params)

        return await self._with_client(params["Bucket"], send)

    async def sign(self, location: ObjectPath) -> str:
        """Return a presigned URL for reading the object."""
        return await self._with_client(  # type: ignore[no-any-return]
            location.bucket,
            lambda client: client.generate_presigned_url(
                "get_object", location.params, SIGNATURE_SECONDS
            ),
        )

    async def find_region(self, bucket: str) -> str:
        """Ask S3 for a bucket's region. Returns "" if it does not tell."""

        async def head_bucket(client: Any) -> str:
            try:
                response = await client.head_bucket(Bucket=bucket)
            except exceptions.ClientError as error:
                response = error.response  # a refusal names the region too
                if response["ResponseMetadata"]["HTTPStatusCode"] in RETRYABLE_STATUSES:
                    raise
            return str(response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", ""))

        return await self._with_client(bucket, head_bucket)

    async def _with_client(self, bucket: str, use: Callable[[Any], Awaitable[T]]) -> T:
        """Run `use(client)` on the background loop, and translate its errors."""

        async def on_background_loop() -> T:
            try:
                region = self.regions.get(bucket, self._session.default_region)
                return await use(await self._session.client(region))
            except _FAILURES as error:
                # The original is not chained, because it may quote URLs and signatures.
                raise translate_error(error) from None

        if self._is_closed:  # the session may already serve another driver
            raise ValueError("the Client is closed")
        self._loop = self._loop or LoopThread()
        self._running_calls += 1
        try:
            return await self._loop.call(on_background_loop)
        finally:
            self._running_calls -= 1

    async def _send(self, request: Any) -> AioAWSResponse:
        """Send a request that botocore has signed. Runs on the background loop."""
        headers = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() != "expect"  # never signed, and some stores never answer it
        }
        body = request.body.data if isinstance(request.body, PartBody) else request.body
        async with self._transport.request(
            request.method, normalize_url(request.url), headers, body=memoryview(body or b"")
        ) as response:
            data = await read_body(response, _MAX_RESPONSE_NBYTES)
        if len(data) >= _MAX_RESPONSE_NBYTES:
            raise TransportError("the reply is too long: the endpoint does not seem to be S3")
        status = true_status(response.status, data)
        if data.lstrip().startswith(b"<?xml"):
            data = data.lstrip()  # the spaces that kept the connection open are not valid XML here
        return AioAWSResponse(request.url, status, response.headers, _ReceivedBody(data))

    async def aclose(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._loop:
            try:
                await self._loop.call(self._transport.aclose)
            finally:
                self._loop.close()
        if not self._running_calls:
            self._session.release()
