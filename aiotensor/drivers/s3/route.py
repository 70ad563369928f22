"""Sends GET requests for one S3 object to a presigned URL, which is renewed as necessary."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import SplitResult

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.response import BodySink, Response, parse_retry_after, read_body
from aiotensor.drivers.http.route import normalize_url
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from aiotensor.drivers.s3.errors import error_for_code, xml_text

# A signature expires with its credentials, which botocore renews 10 to 15 minutes before they do.
_SIGN_AGAIN_SECONDS = 60
# The statuses that a new signature may cure: a wrong region or expired credentials.
_SIGN_AGAIN_STATUSES = frozenset({301, 307, 400, 401, 403})
# The statuses that `HttpSource` interprets, because their meaning depends on what it has read.
_OBJECT_STATUSES = frozenset({404, 410, 412, 416})
_OPT_IN_REGION = "IllegalLocationConstraintException"
_REGION = re.compile(r"[a-z0-9-]{1,63}")


class SignedRoute:
    """The `Route` to an S3 object.

    A request that is redirected or refused is signed again and repeated once, because the
    credentials may have expired or the bucket may be in another region.
    """

    def __init__(self, transport: Transport, api: S3Api, location: ObjectPath) -> None:
        self._transport = transport
        self._api = api
        self._location = location
        self._url: SplitResult | None = None
        self._signed_at = 0.0
        self._signing = asyncio.Lock()

    async def _signed_url(self, rejected: SplitResult | None) -> SplitResult:
        """Return the current presigned URL. It is renewed if it is old or is the `rejected` one."""
        async with self._signing:
            is_old = time.monotonic() > self._signed_at + _SIGN_AGAIN_SECONDS
            if self._url is None or self._url is rejected or is_old:
                self._url = normalize_url(await self._api.sign(self._location))
                self._signed_at = time.monotonic()
            return self._url

    @asynccontextmanager
    async def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AsyncIterator[Response]:
        async with AsyncExitStack() as exit_stack:
            rejected = None
            while True:
                url = await self._signed_url(rejected)
                request = self._transport.get(url, {**headers, **self._api.read_headers}, sink)
                response = await exit_stack.enter_async_context(request)
                if response.status < 300:
                    break
                body = await read_body(response, 16 << 10)
                code = xml_text("Code", body)
                if response.status in _OBJECT_STATUSES and code != "NoSuchBucket":
                    break
                await exit_stack.aclose()
                wait = parse_retry_after(response.headers.get("retry-after", ""))
                error = error_for_code(response.status, code, wait)
                is_temporary = isinstance(error, TransportError) and error.retryable
                if rejected or is_temporary or response.status not in _SIGN_AGAIN_STATUSES:
                    raise error
                await self._learn_region(response, body)
                rejected = url
            yield response

    async def _learn_region(self, refusal: Response, body: bytes) -> None:
        """Record the bucket's region, if a refusal says that the request went to another one."""
        bucket = self._location.bucket
        region = refusal.headers.get("x-amz-bucket-region") or xml_text("Region", body)
        # For a bucket in an opt-in region, S3 names the region only in the prose of its message.
        if not region and (refusal.status < 400 or xml_text("Code", body) == _OPT_IN_REGION):
            region = await self._api.find_region(bucket)
            if not region:
                raise TransportError("the bucket is in another region; set region")
        if _REGION.fullmatch(region):
            self._api.regions[bucket] = region
