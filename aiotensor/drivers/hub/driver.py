"""The driver for hf:// URLs.

The driver speaks the hub's HTTP API itself and writes nothing to the hub's cache. Opening a file
resolves its revision to a commit, and shards are then looked up in that commit, so a push during a
load cannot mix two versions of a model.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import msgspec

from aiotensor.core.checks import checked_count
from aiotensor.core.errors import AccessError, AiotensorError, NotFoundError
from aiotensor.drivers.base import EntryListingDriver, IsFolderError
from aiotensor.drivers.http.response import BodySink, Response, error_for_status, read_body
from aiotensor.drivers.http.route import RedirectingRoute
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport, checked_headers
from aiotensor.drivers.hub import settings
from aiotensor.drivers.hub.offline import CachedSource, HubCache
from aiotensor.drivers.hub.url import HubUrl, is_commit

_MAX_LISTING_NBYTES = 32 << 20


class _File(msgspec.Struct):
    rfilename: str
    """The file's path, relative to the root of the repository."""


class _Listing(msgspec.Struct):
    """The fields of the hub's JSON that are used: the revision's commit and its files."""

    sha: str
    siblings: list[_File]


def _hub_error(response: Response) -> AiotensorError:
    """Return the error for a failed request, using the hub's X-Error-Code header if present."""
    match response.headers.get("x-error-code"):
        case "RepoNotFound":
            return NotFoundError(
                "no such repository, or it is private and needs HF_TOKEN; "
                "one without an owner is written hf://name@main/path"
            )
        case "RevisionNotFound":
            return NotFoundError("the repository has no such revision")
        case "GatedRepo":
            return AccessError("the repository is gated: accept its terms, and set HF_TOKEN")
    return error_for_status(response)


class _RenewingRoute:
    """A route that repeats a refused request once, if the user has a new token by then.

    A checkpoint can stay open for longer than a token is valid.
    """

    def __init__(
        self,
        headers: Mapping[str, str],
        current_headers: Callable[[], Awaitable[Mapping[str, str]]],
        new_route: Callable[[Mapping[str, str]], RedirectingRoute],
    ) -> None:
        self._headers = headers
        self._current_headers = current_headers
        self._new_route = new_route
        self._route = new_route(headers)

    @asynccontextmanager
    async def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AsyncIterator[Response]:
        sent = self._headers
        async with self._route.get(headers, sink) as response:
            if response.status not in (401, 403) or sent == (new := await self._current_headers()):
                yield response
                return
        if new != self._headers:  # another request may have been quicker
            self._headers, self._route = new, self._new_route(new)
        async with self._route.get(headers, sink) as response:
            yield response


class HubDriver(EntryListingDriver):
    """Opens files on the hub.

    The keyword arguments are the storage options in docs/stores.md. Options that are not named here
    are passed to `Transport`.
    """

    request_nbytes = 8 << 20
    counts_requests = True
    forwards_options_to = Transport

    def __init__(
        self,
        *,
        token: str | bool | None = None,
        endpoint: str | None = None,
        concurrency: int = 32,
        **transport: Any,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        if not isinstance(token, str | bool | None):
            raise TypeError(f"token must be a string or a bool, not {type(token).__name__}")
        self._token = token
        self._endpoint = (endpoint or settings.endpoint()).rstrip("/")
        self._transport = Transport(**transport)
        self._cache = HubCache(self._transport.workers)

    async def _headers(self) -> dict[str, str]:
        """Return the headers that carry the token. The user's token is looked up every time."""
        token = self._token
        if token is None:
            token = settings.allows_implicit_token()
        if token is True:
            token = await self._transport.workers.run(settings.user_token)
        token = (token or "").strip()
        return checked_headers({"Authorization": f"Bearer {token}"} if token else {})

    def _route(
        self, path: str, headers: Mapping[str, str], *, redirects: bool = False
    ) -> RedirectingRoute:
        route = RedirectingRoute(self._transport, self._endpoint + path, headers)
        if redirects:
            route.expect_redirect()
        return route

    def open(self, url: str) -> AbstractAsyncContextManager[HttpSource | CachedSource]:
        address = HubUrl.parse(url)
        if not address.path:
            raise IsFolderError()
        return self._cache.open(address) if settings.is_offline() else self._open_on_hub(address)

    @asynccontextmanager
    async def _open_on_hub(self, address: HubUrl) -> AsyncIterator[HttpSource]:
        headers = await self._headers()
        # The hub's own response names the commit. A redirect with X-Linked-Etag leads to the file's
        # bytes, even if it stays on the hub's host, and its target may be signed for GET alone.
        response = await self._route(address.file_path, headers).head(final_header="x-linked-etag")
        if response.status >= 400:
            error = _hub_error(response)
            may_be_folder = response.headers.get("x-error-code", "EntryNotFound") == "EntryNotFound"
            if response.status == 404 and may_be_folder and await self.list_folder(str(address)):
                raise IsFolderError()
            raise error
        if is_commit(commit := response.headers.get("x-repo-commit", "")):
            address = replace(address, revision=commit)
        new_route = partial(self._route, address.file_path, redirects=response.status >= 300)
        route = _RenewingRoute(headers, self._headers, new_route)
        async with HttpSource.open(str(address), route, self._transport.workers) as source:
            if is_commit(address.revision):
                # The commit is a better version than the CDN's ETag, which may differ by host.
                source.version = address.revision
            yield source

    def sibling(self, url: str, name: str) -> str:
        address = HubUrl.parse(url)
        folder, slash, _ = address.path.rpartition("/")
        return str(replace(address, path=f"{folder}{slash}{name}"))

    def resolve(self, source: HttpSource | CachedSource, name: str) -> str:
        """Return the URL of the file `name` beside `source`, in the commit that was opened."""
        return self.sibling(source.url, name)

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """Return `{name: URL}` for a folder's files, or None if the endpoint cannot list them."""
        address = HubUrl.parse(url)
        if settings.is_offline():
            return await self._cache.list_folder(address)
        listing = await self._fetch_listing(address)
        return await self._transport.workers.run(_files_in, listing, address) if listing else None

    async def list_entries(self, folder_url: str, limit: int) -> list[str] | None:
        address = HubUrl.parse(folder_url)
        if settings.is_offline():
            return await self._cache.list_entries(address)
        listing = await self._fetch_listing(address)
        return await self._transport.workers.run(_entries_in, listing, address) if listing else None

    async def _fetch_listing(self, address: HubUrl) -> _Listing | None:
        async with self._route(address.listing_path, await self._headers()).get({}) as response:
            if response.status != 200:
                error = _hub_error(response)
                if "x-error-code" in response.headers or getattr(error, "retryable", False):
                    raise error
                if response.status == 401:
                    raise AccessError("no such repository, or HF_TOKEN does not give access to it")
                return None  # a mirror may serve only files
            body = await read_body(response, _MAX_LISTING_NBYTES)
        return await self._transport.workers.run(_parse_listing, body)

    async def aclose(self) -> None:
        await self._cache.aclose()
        await self._transport.aclose()


def _parse_listing(body: bytes) -> _Listing | None:
    try:
        return msgspec.json.decode(body, type=_Listing)
    except msgspec.MsgspecError:
        return None


def _entries_in(listing: _Listing, folder: HubUrl) -> list[str]:
    """Return the names of the files and the subfolders in `folder`, whose path ends in a slash."""
    paths = (file.rfilename for file in listing.siblings)
    inside = (path.removeprefix(folder.path) for path in paths if path.startswith(folder.path))
    return list({path.partition("/")[0] for path in inside})


def _files_in(listing: _Listing, folder: HubUrl) -> dict[str, str]:
    """Return the files directly in `folder`, with URLs pinned to the listing's commit."""
    paths = (PurePosixPath(file.rfilename) for file in listing.siblings)
    return {
        path.name: str(replace(folder, revision=listing.sha, path=str(path)))
        for path in paths
        if path.parent == PurePosixPath(folder.path)
    }
