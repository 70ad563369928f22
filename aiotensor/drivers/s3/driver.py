"""The driver for s3:// URLs, which reads, writes, lists and deletes objects."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiotensor.core.checks import DEFAULT_TIMEOUT, checked_count, checked_seconds
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    TransportError,
    already_exists,
)
from aiotensor.core.sizes import Size, checked_size
from aiotensor.core.tasks import map_concurrently, run_shielded
from aiotensor.drivers.base import (
    BufferingDriver,
    Buffers,
    EntryListingDriver,
    IsFolderError,
    PrefixListingDriver,
    StagingDriver,
)
from aiotensor.drivers.commit import track
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.retry import retrying
from aiotensor.drivers.s3 import parts
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from aiotensor.drivers.s3.route import SignedRoute
from aiotensor.drivers.s3.session import SessionOptions
from aiotensor.drivers.s3.upload import Upload

_DEFAULT_BUFFER_NBYTES = 128 << 20


class S3Driver(BufferingDriver, EntryListingDriver, PrefixListingDriver, StagingDriver):
    """Moves objects to and from S3 or a compatible store.

    The keyword arguments are the storage options in docs/stores.md. Options that are not named here
    are passed to `S3Api`.
    """

    request_nbytes = 8 << 20
    counts_requests = True
    takes_lists = True
    fences_commits = True
    forwards_options_to = SessionOptions

    def __init__(
        self,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        ca_file: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        in_place: bool = True,
        concurrency: int = 32,
        part_nbytes: Size | None = None,
        **api_options: Any,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        if part_nbytes is not None:
            part_nbytes = checked_size("part_nbytes", part_nbytes)
            if not parts.MIN_PART_NBYTES <= part_nbytes <= parts.MAX_PART_NBYTES:
                raise ValueError("part_nbytes must be from 5 MiB to 5 GiB")
        self._part_nbytes = part_nbytes
        timeout = checked_seconds("timeout", timeout)
        self._api = S3Api(
            timeout=timeout, ca_file=ca_file, proxy=proxy, in_place=in_place, **api_options
        )
        self._transport = Transport(
            timeout=timeout, ca_file=self._api.ca_file, proxy=proxy, in_place=in_place
        )

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[HttpSource]:
        location = ObjectPath.parse(url)
        if not location.key:
            raise IsFolderError()
        route = SignedRoute(self._transport, self._api, location)
        async with AsyncExitStack() as exit_stack:
            try:
                source = await exit_stack.enter_async_context(
                    HttpSource.open(url, route, self._transport.workers)
                )
            except NotFoundError:
                if await self._is_folder(location):
                    raise IsFolderError() from None
                raise
            yield source

    async def _is_folder(self, location: ObjectPath) -> bool:
        """Whether any key lies under this prefix. False if the user may not list the bucket."""
        with suppress(AccessError):
            page = await self._list(location, MaxKeys=1)
            return "Contents" in page or "CommonPrefixes" in page
        return False

    async def _list(self, folder: ObjectPath, start: str = "", **params: Any) -> Any:
        """Request one page of the names in a folder that begin with `start`."""
        prefix = folder.key.removesuffix("/") + "/" if folder.key else ""
        return await self._api.call(
            "list_objects_v2", Bucket=folder.bucket, Prefix=prefix + start, Delimiter="/", **params
        )

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """Return `{name: URL}` for a folder's objects, or None if the user may not list it."""
        return await self.list_prefix(url, "")

    async def list_prefix(self, folder_url: str, prefix: str) -> dict[str, str] | None:
        folder = ObjectPath.parse(folder_url)
        found = {}
        try:
            page = await self._list(folder, prefix)
            while True:
                for listed in page.get("Contents", []):
                    key = listed["Key"]
                    found[key.rpartition("/")[2]] = f"s3://{folder.bucket}/{key}"
                if not page.get("IsTruncated"):
                    return found
                token = page["NextContinuationToken"]
                page = await self._list(folder, prefix, ContinuationToken=token)
        except AccessError:
            return None

    async def list_entries(self, folder_url: str, limit: int) -> list[str]:
        folder = ObjectPath.parse(folder_url)
        names: list[str] = []
        more: dict[str, str] = {}
        while len(names) < limit:
            page = await self._list(folder, **more)
            keys = [listed["Key"] for listed in page.get("Contents", [])]
            keys += [listed["Prefix"][:-1] for listed in page.get("CommonPrefixes", [])]
            names += [key.rpartition("/")[2] for key in keys]
            if not page.get("IsTruncated"):
                break
            more = {"ContinuationToken": page["NextContinuationToken"]}
        return names

    def sibling(self, url: str, name: str) -> str:
        location = ObjectPath.parse(url)
        folder, slash, _ = location.key.rpartition("/")
        return f"s3://{location.bucket}/{folder}{slash}{name}"

    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        """Return the memory for as many part buffers as are allowed, and at least for one."""
        sizes = parts.PartSizes.plan(size, allowed_nbytes, self._part_nbytes)
        buffer_count = max(1, min(allowed_nbytes // sizes.first_nbytes, self.concurrency))
        nbytes = buffer_count * sizes.first_nbytes
        return nbytes if size is None else min(nbytes, size)

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[Buffers],
        *,
        size: int | None,
        overwrite: bool,
        if_version: str | None,
        durable: bool,
        buffer_nbytes: int = _DEFAULT_BUFFER_NBYTES,
    ) -> None:
        location, commit = ObjectPath.parse(url), track(url)
        if not location.key or location.key.endswith("/"):
            raise ValueError("an S3 URL to save to must name an object, not a folder")
        if not overwrite and await self._is_known_to_exist(location):
            # The guarantee comes from If-None-Match on the last request, but some stores ignore it.
            raise already_exists()
        sizes = parts.PartSizes.plan(size, buffer_nbytes, self._part_nbytes)
        upload = Upload(self._api, location, sizes, buffer_nbytes, self._transport.workers, commit)
        await upload.run(chunks, overwrite=overwrite, if_version=if_version)

    async def _is_known_to_exist(self, location: ObjectPath) -> bool:
        """Whether a HEAD request finds the object. A lasting failure counts as not found."""
        with suppress(AiotensorError):
            await retrying(partial(self._api.call, "head_object", **location.params))
            return True
        return False

    async def remove_unfinished(self, url: str, dead_urls: Sequence[str]) -> None:
        """Abort the uploads of dead writers' shards. Those to `url` itself may be a live save's."""

        async def abort_uploads(dead_url: str) -> None:
            path = ObjectPath.parse(dead_url)
            call = self._api.call
            page = await call("list_multipart_uploads", Bucket=path.bucket, Prefix=path.key)
            for upload in page.get("Uploads", []):
                if upload["Key"] == path.key:
                    await call("abort_multipart_upload", **path.params, UploadId=upload["UploadId"])

        try:
            await map_concurrently(dead_urls, abort_uploads, self.concurrency)
        except TransportError as error:  # a store that cannot list uploads must not stop the rest
            if error.retryable:
                raise

    async def delete(self, url: str) -> None:
        params = ObjectPath.parse(url).params
        # S3 reports success for deleting a missing object, so HEAD raises the NotFoundError.
        await self._api.call("head_object", **params)
        await retrying(partial(self._api.call, "delete_object", **params))

    async def aclose(self) -> None:
        try:
            await run_shielded(self._api.aclose())
        finally:
            await self._transport.aclose()
