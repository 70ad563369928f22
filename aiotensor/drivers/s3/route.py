"""Sends GET requests for one S3 object to a presigned URL, which is renewed as necessary."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import SplitResult

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.response import BodySink, Response, read_body
from aiotensor.drivers.http.route import normalize_url
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from aiotensor.drivers.s3.errors import error_for_code

# A signature expires with its credentials, which botocore renews 10 to 15 minutes before they do.
_SIGN_AGAIN_SECONDS = 60
# The statuses that a new signature may cure: a wrong region or expired credentials.
_SIGN_AGAIN_STATUSES = frozenset({301, 307, 400, 401, 403})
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
                request = self._transport.get(url, headers, sink)
                response = await exit_stack.enter_async_context(request)
                if response.status not in _SIGN_AGAIN_STATUSES:
                    break
                body = await read_body(response, 16 << 10)
                await exit_stack.aclose()
                if rejected:
                    raise error_for_code(response.status, _xml_text("Code", body))
                region = response.headers.get("x-amz-bucket-region") or _xml_text("Region", body)
                if _REGION.fullmatch(region):
                    self._api.regions[self._location.bucket] = region
                elif response.status < 400:
                    raise TransportError("the bucket is in another region; set region")
                rejected = url
            yield response


def _xml_text(name: str, document: bytes) -> str:
    """Return the text of an element in S3's XML error document, or "" if there is none."""
    found = re.search(rb"<%b>([\w.-]+)<" % name.encode(), document)
    return found[1].decode() if found else ""
