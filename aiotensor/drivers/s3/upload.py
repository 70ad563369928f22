"""One save to S3: a single PUT, or concurrent parts that one request publishes."""

import asyncio
import secrets
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aiotensor.core.errors import (
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    TransportError,
    already_exists,
)
from aiotensor.core.tasks import cancel_and_wait, run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.pace import Flight, Pace
from aiotensor.drivers.retry import retrying
from aiotensor.drivers.s3.api import Api, ObjectPath
from aiotensor.drivers.s3.parts import PartBuffer, PartSizes

_MARK = "aiotensor-save"


def _member(reply: dict[str, str], name: str) -> str:
    if name not in reply:
        raise TransportError(f"the reply has no {name}: the endpoint does not seem to be S3")
    return reply[name]


class Upload:
    def __init__(
        self,
        api: Api,
        location: ObjectPath,
        sizes: PartSizes,
        buffer_nbytes: int,
        workers: ThreadPool,
    ) -> None:
        self._api = api
        self._params = location.params
        self._sizes = sizes
        self._buffer_nbytes = buffer_nbytes
        self._workers = workers
        self._metadata = {_MARK: secrets.token_hex(16)}
        self._checksum = {"ChecksumAlgorithm": "CRC32"} if api.sends_checksums else {}
        self._upload_id: str | None = None
        self._count = 0
        self._pace = Pace(cores=1)  # all parts are sent by one thread
        self._sending: dict[asyncio.Task[None], PartBuffer] = {}
        self._buffers: list[PartBuffer] = []
        self._parts: list[dict[str, Any]] = []

    async def run(
        self, chunks: AsyncIterable[memoryview], *, overwrite: bool, if_version: str | None
    ) -> None:
        conditions = {} if overwrite else {"IfNoneMatch": "*"}
        if if_version is not None:
            conditions["IfMatch"] = if_version
        try:
            last = await self._send_all_but_last(chunks)
            if self._upload_id is None:
                publish = partial(self._send, "put_object", last, Metadata=self._metadata)
            else:
                await self._start_part(last)
                while self._sending:
                    await self._wait_for_a_part()
                parts = {"Parts": sorted(self._parts, key=lambda part: part["PartNumber"])}
                publish = partial(self._call, "complete_multipart_upload", MultipartUpload=parts)
            await self._publish(partial(publish, **conditions), overwrite, if_version)
        except BaseException:
            await run_shielded(self._abort())
            raise
        finally:
            await self._workers.run_shielded(self._free)

    async def _call(self, operation: str, **params: Any) -> Any:
        upload = {"UploadId": self._upload_id} if self._upload_id else {}
        return await self._api.call(operation, **self._params, **upload, **params)

    async def _send_all_but_last(self, chunks: AsyncIterable[memoryview]) -> PartBuffer:
        buffer = await self._next_buffer()
        async for chunk in chunks:
            data = memoryview(chunk).cast("B")
            while data:
                if buffer.nbytes == buffer.capacity:
                    await self._start_part(buffer)
                    buffer = await self._next_buffer()
                data = data[await self._workers.run(buffer.fill, data) :]
        return buffer

    async def _next_buffer(self) -> PartBuffer:
        nbytes = self._sizes.nbytes(self._count + 1)
        while self._sending and (
            sum(buffer.capacity for buffer in self._sending.values()) + nbytes > self._buffer_nbytes
            or any(task.done() for task in self._sending)
        ):
            await self._wait_for_a_part()
        for buffer in [idle for idle in self._buffers if idle not in self._sending.values()]:
            if buffer.capacity == nbytes:
                buffer.nbytes = 0
                return buffer
            self._buffers.remove(buffer)
            await self._workers.run(buffer.free)
        self._buffers.append(PartBuffer(nbytes))
        return self._buffers[-1]

    async def _wait_for_a_part(self) -> None:
        done, _ = await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
            del self._sending[task]

    async def _start_part(self, buffer: PartBuffer) -> None:
        if self._upload_id is None:
            # To its end, or nobody would know which upload to abort.
            await retrying(lambda: run_shielded(self._create()))
        self._count += 1
        flight = await self._pace.start(buffer.nbytes)
        self._sending[asyncio.create_task(self._send_part(self._count, buffer, flight))] = buffer

    async def _create(self) -> None:
        created = await self._call(
            "create_multipart_upload", Metadata=self._metadata, **self._checksum
        )
        self._upload_id = _member(created, "UploadId")

    async def _send_part(self, number: int, buffer: PartBuffer, flight: Flight) -> None:
        reply = await retrying(
            partial(self._send, "upload_part", buffer, PartNumber=number, **self._checksum)
        )
        self._pace.note_arrival(flight)
        self._pace.end(flight)
        checksum = {
            name: reply[name] for name in ("ChecksumCRC32",) if self._checksum and name in reply
        }
        self._parts.append({"PartNumber": number, "ETag": _member(reply, "ETag"), **checksum})

    async def _send(self, operation: str, buffer: PartBuffer, **params: Any) -> Any:
        """aiohttp has no timeout for sending, so the body is watched for progress."""
        body = buffer.body()
        request = asyncio.create_task(self._call(operation, Body=body, **params))
        try:
            position = -1
            while not request.done():
                if position == body.tell():
                    raise TransportError("no progress within the timeout", retryable=True)
                position = body.tell()
                await asyncio.wait([request], timeout=self._api.timeout)
            return request.result()
        finally:
            await cancel_and_wait([request])

    async def _publish(
        self, attempt: Callable[[], Awaitable[Any]], overwrite: bool, if_version: str | None
    ) -> None:
        try:
            _member(await retrying(attempt), "ETag")
        except AiotensorError as error:
            # A try whose reply was lost makes the next one fail, though the object is there.
            if not await self._is_published():
                if isinstance(error, SourceChangedError) and not overwrite:
                    raise already_exists() from None
                if isinstance(error, NotFoundError) and if_version is not None:
                    raise SourceChangedError("the object was removed after it was read") from None
                raise

    async def _is_published(self) -> bool:
        with suppress(AiotensorError):
            found = await self._api.call("head_object", **self._params)
            return self._metadata[_MARK] in found["Metadata"].values()
        return False

    async def _abort(self) -> None:
        # A part that is still arriving can outlive the first abort.
        aborts = 2 if self._sending else 1
        await cancel_and_wait(self._sending)
        with suppress(AiotensorError):  # the error that led here is the one to report
            for _ in range(aborts if self._upload_id else 0):
                await retrying(partial(self._call, "abort_multipart_upload"), at_most=2)

    def _free(self) -> None:
        while self._buffers:
            self._buffers.pop().free()
