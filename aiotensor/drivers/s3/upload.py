"""One save to S3: a single PUT if the data fits one part, and otherwise a multipart upload.

The data is copied into part buffers, and full buffers are uploaded concurrently. Nothing is visible
until the last request (PutObject or CompleteMultipartUpload), which is the commit of
`drivers.commit` and carries the conditions for `overwrite` and `if_version`. A save that fails or
is cancelled aborts its upload. That is safe in any state, as an abort never removes an object.

Each save puts a random token in the object's metadata. If the response to the last request is lost,
the token shows whether the object was published.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    AlreadyExistsError,
    NotFoundError,
    SourceChangedError,
    StoreFullError,
    TransportError,
    already_exists,
)
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import Buffers, as_list
from aiotensor.drivers.commit import (
    DRIVER_CLEAN_UP_SECONDS,
    Commit,
    State,
    clean_up,
    finish_request,
)
from aiotensor.drivers.retry import retrying
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from aiotensor.drivers.s3.parts import PartBuffer, PartSizes, copy

_TOKEN_KEY = "aiotensor-save"  # the metadata key of a save's random token
_MAX_FENCES = 5  # how often a commit starts again because another writer came first
_INLINE_COPY_NBYTES = 64 << 10  # copying this little takes less time than waking a thread


def _required_field(response: dict[str, str], name: str) -> str:
    """Return a field that every S3 response of this kind has, or raise `TransportError`."""
    if name not in response:
        raise TransportError(f"the reply has no {name}: the endpoint does not seem to be S3")
    return response[name]


def _is_refusal(error: Exception) -> bool:
    """Whether S3 has said that it did not apply a request. A gateway's 5xx does not say that."""
    return isinstance(error, AccessError | NotFoundError | SourceChangedError | StoreFullError)


class Upload:
    """The state of one save. Create it, and await `run` once."""

    def __init__(
        self,
        api: S3Api,
        location: ObjectPath,
        sizes: PartSizes,
        buffer_nbytes: int,
        workers: ThreadPool,
        commit: Commit,
    ) -> None:
        self._commit = commit
        self._api = api
        self._params = location.params
        self._sizes = sizes
        self._buffer_nbytes = buffer_nbytes
        self._workers = workers
        self._metadata = {_TOKEN_KEY: secrets.token_hex(16)}
        self._checksum_params = {"ChecksumAlgorithm": "CRC32"} if api.sends_checksums else {}
        self._upload_id: str | None = None
        self._part_count = 0
        self._in_flight: dict[asyncio.Task[None], PartBuffer] = {}
        self._buffers: list[PartBuffer] = []
        self._uploaded_parts: list[dict[str, Any]] = []

    async def run(
        self, chunks: AsyncIterable[Buffers], *, overwrite: bool, if_version: str | None
    ) -> None:
        """Upload the data and publish the object, or abort the upload and raise."""
        try:
            last = await self._send_all_but_last(chunks)
            if self._upload_id is None:
                publish = partial(self._send, "put_object", last, Metadata=self._metadata)
            else:
                await self._start_part(last)
                while self._in_flight:
                    await self._wait_for_a_part()
                parts = {"Parts": sorted(self._uploaded_parts, key=lambda part: part["PartNumber"])}
                publish = partial(self._call, "complete_multipart_upload", MultipartUpload=parts)
            if self._commit.needs_fence and overwrite and if_version is None:
                await self._publish_fenced(publish)
            else:
                await self._publish(publish, overwrite, if_version)
        except BaseException:
            await self._abort()
            raise
        finally:
            await self._workers.run_shielded(self._free_buffers)

    async def _call(self, operation: str, **params: Any) -> Any:
        """Make one attempt at an operation on this object and, once it exists, this upload."""
        upload = {"UploadId": self._upload_id} if self._upload_id else {}
        return await self._api.call(operation, **self._params, **upload, **params)

    async def _send_all_but_last(self, chunks: AsyncIterable[Buffers]) -> PartBuffer:
        """Start uploading every part except the last, and return the last part's buffer.

        A full buffer is sent only when more data follows, so data that fits one part starts no
        multipart upload.
        """
        buffer = await self._next_buffer()
        async for chunk in chunks:
            buffer = await self._append(deque(as_list(chunk)), buffer)
        return buffer

    async def _append(self, data: deque[memoryview], buffer: PartBuffer) -> PartBuffer:
        """Copy `data` into `buffer` and any further parts, and return the last part's buffer.

        The copies overlap, so that `data` costs one wait for a thread.
        """
        copies: list[asyncio.Task[None]] = []
        try:
            while data:
                if not (source := data.popleft()):
                    continue
                if buffer.nbytes == buffer.capacity:
                    await self._start_part(buffer, after=list(copies))
                    buffer = await self._next_buffer()
                target = buffer.reserve(len(source))
                data.appendleft(source[len(target) :])
                source = source[: len(target)]
                if len(source) <= _INLINE_COPY_NBYTES:
                    target[:] = source
                else:
                    copies.append(asyncio.create_task(self._workers.run(copy, source, target)))
            for copying in copies:
                await copying
        finally:
            await cancel_and_wait(copies)
        return buffer

    async def _next_buffer(self) -> PartBuffer:
        """Return an empty buffer for the next part, waiting until the memory limit allows it.

        Finished parts are collected first, so that a failure surfaces early and their buffers are
        reused. With no part in flight, a buffer is granted whatever its size.
        """
        nbytes = self._sizes.nbytes(self._part_count + 1)
        while self._in_flight and (
            sum(buffer.capacity for buffer in self._in_flight.values()) + nbytes
            > self._buffer_nbytes
            or any(task.done() for task in self._in_flight)
        ):
            await self._wait_for_a_part()
        idle = [buffer for buffer in self._buffers if buffer not in self._in_flight.values()]
        for buffer in idle:
            if buffer.capacity == nbytes:
                buffer.nbytes = 0
                return buffer
            self._buffers.remove(buffer)
            await self._workers.run(buffer.free)
        self._buffers.append(PartBuffer(nbytes))
        return self._buffers[-1]

    async def _wait_for_a_part(self) -> None:
        """Wait until at least one part has finished, and raise its error if it failed."""
        done, _ = await asyncio.wait(self._in_flight, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
            del self._in_flight[task]

    async def _start_part(
        self, buffer: PartBuffer, after: Sequence[asyncio.Task[None]] = ()
    ) -> None:
        """Upload a part in the background, once the copies in `after` have filled its buffer."""
        if self._upload_id is None:
            # Aborting the upload needs the ID in the response.
            await retrying(lambda: finish_request(self._create_upload()))
        self._part_count += 1
        sending = asyncio.create_task(self._send_part(self._part_count, buffer, after))
        self._in_flight[sending] = buffer

    async def _create_upload(self) -> None:
        created = await self._call(
            "create_multipart_upload", Metadata=self._metadata, **self._checksum_params
        )
        self._upload_id = _required_field(created, "UploadId")

    async def _send_part(
        self, number: int, buffer: PartBuffer, after: Sequence[asyncio.Task[None]]
    ) -> None:
        for copying in after:
            await copying
        response = await retrying(partial(self._send, "upload_part", buffer, PartNumber=number))
        part = {"PartNumber": number, "ETag": _required_field(response, "ETag")}
        if self._checksum_params and "ChecksumCRC32" in response:
            part["ChecksumCRC32"] = response["ChecksumCRC32"]
        self._uploaded_parts.append(part)

    async def _send(self, operation: str, buffer: PartBuffer, **params: Any) -> Any:
        """Make one attempt at an operation that sends `buffer` as its body."""
        if self._checksum_params:
            params |= self._checksum_params
            params["ChecksumCRC32"] = await self._workers.run(buffer.crc32)
        return await self._call(operation, Body=buffer.body(), **params)

    async def _publish_fenced(self, send: Callable[..., Awaitable[Any]]) -> None:
        """Overwrite the object, on a condition that a copy of the request fails if it comes late.

        The caller asked for no condition. So if the store or the user's rights do not allow one,
        the request is sent without.
        """
        tried: list[str | None] = []
        try:
            while len(tried) < _MAX_FENCES and (etag := await self._stored_etag()) not in tried:
                tried.append(etag)
                with suppress(SourceChangedError, AlreadyExistsError):
                    return await self._publish(send, etag is not None, etag)
        except (AccessError, TransportError) as error:
            if isinstance(error, TransportError) and error.retryable:
                raise
        await self._publish(send, True, None)

    async def _stored_etag(self) -> str | None:
        with suppress(NotFoundError):
            found = await retrying(partial(self._api.call, "head_object", **self._params))
            return _required_field(found, "ETag")
        return None

    async def _publish(
        self, send: Callable[..., Awaitable[Any]], overwrite: bool, if_version: str | None
    ) -> None:
        """Send the request that makes the object visible, and translate a failed condition."""
        conditions = {} if overwrite else {"IfNoneMatch": "*"}
        if if_version is not None:
            conditions["IfMatch"] = if_version

        async def attempt() -> None:
            with self._commit.attempt(_is_refusal):
                _required_field(await send(**conditions), "ETag")

        try:
            await retrying(lambda: finish_request(attempt()))
        except AiotensorError as error:
            # If an attempt succeeded but its response was lost, the retry fails although the
            # object has been published.
            if await self._is_published(error):
                return
            if isinstance(error, SourceChangedError) and not overwrite:
                raise already_exists() from None
            if isinstance(error, NotFoundError) and if_version is not None:
                raise SourceChangedError("the object was removed after it was read") from None
            raise

    async def _is_published(self, error: AiotensorError) -> bool:
        """Whether the stored object carries this save's token, although its commit raised."""
        # After a failed condition, the token decides which error is true. That is worth all the
        # retries, but a store that has just used them up gets only a few.
        is_decisive = isinstance(error, SourceChangedError)
        # A connection that turns out to be stale is replaced without notice, so even the first
        # attempt may have been sent twice.
        before, self._commit.state = self._commit.state, State.UNKNOWN
        try:
            head = partial(self._api.call, "head_object", **self._params)
            found = await retrying(head, max_retries=None if is_decisive else 2)
        except TransportError:
            if is_decisive:
                raise
        except AiotensorError:  # there is no object, or the user may not read it
            pass
        else:
            if self._metadata[_TOKEN_KEY] in found["Metadata"].values():
                self._commit.state = State.COMMITTED
                return True
        self._commit.state = before
        return False

    async def _abort(self) -> None:
        # A part that is still arriving can outlive the first abort.
        aborts = 2 if self._in_flight else 1

        async def abort() -> None:
            with suppress(AiotensorError):  # such as NoSuchUpload, after the first abort
                for _ in range(aborts):
                    await retrying(partial(self._call, "abort_multipart_upload"), max_retries=2)

        try:
            await cancel_and_wait(self._in_flight)
        finally:
            if self._upload_id:
                await clean_up(abort, DRIVER_CLEAN_UP_SECONDS)

    def _free_buffers(self) -> None:
        while self._buffers:
            self._buffers.pop().free()
