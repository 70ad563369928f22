"""Signed GETs of one object, signed again as credentials and regions require."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import SplitResult

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.reply import BodySink, Reply, read_body
from aiotensor.drivers.http.route import split
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.s3.api import Api, ObjectPath
from aiotensor.drivers.s3.refusals import s3_refusal

# A signature dies with its credentials, which botocore renews 10 to 15 minutes before their end.
_SIGN_AGAIN_SECONDS = 60
_MISDIRECTED = frozenset({301, 307, 400, 401, 403})
_REGION = re.compile(r"[a-z0-9-]{1,63}")


class SignedRoute:
    def __init__(self, transport: Transport, api: Api, location: ObjectPath) -> None:
        self._transport = transport
        self._api = api
        self._location = location
        self._url: SplitResult | None = None
        self._signed_at = 0.0
        self._signing = asyncio.Lock()

    async def _signed(self, rejected: SplitResult | None) -> SplitResult:
        async with self._signing:
            is_old = time.monotonic() > self._signed_at + _SIGN_AGAIN_SECONDS
            if self._url is None or self._url is rejected or is_old:
                self._url = split(await self._api.sign(self._location))
                self._signed_at = time.monotonic()
            return self._url

    @asynccontextmanager
    async def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as open_reply:
            rejected = None
            while True:
                url = await self._signed(rejected)
                request = self._transport.get(url, headers, sink)
                reply = await open_reply.enter_async_context(request)
                if reply.status not in _MISDIRECTED:
                    break
                body = await read_body(reply, 16 << 10)
                await open_reply.aclose()
                if rejected:
                    raise s3_refusal(reply.status, _element("Code", body))
                region = reply.headers.get("x-amz-bucket-region") or _element("Region", body)
                if _REGION.fullmatch(region):
                    self._api.regions[self._location.bucket] = region
                elif reply.status < 400:
                    raise TransportError("the bucket is in another region; set region")
                rejected = url
            yield reply


def _element(name: str, document: bytes) -> str:
    found = re.search(rb"<%b>([\w.-]+)<" % name.encode(), document)
    return found[1].decode() if found else ""
