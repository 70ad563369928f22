"""The read-only driver for hf:// URLs, which name files in a repository on the Hugging Face hub.

The driver speaks the hub's HTTP API itself and writes nothing to the hub's cache. Opening a file
resolves its revision to a commit, and shards are then looked up in that commit, so a push during a
load cannot mix two versions of a model.
"""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from aiotensor.core.checks import checked_count
from aiotensor.core.errors import AccessError, AiotensorError, NotFoundError, TransportError
from aiotensor.drivers.base import IsFolderError
from aiotensor.drivers.http.response import Response, error_for_status, read_body
from aiotensor.drivers.http.route import RedirectingRoute
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport, checked_headers

_URL = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MAX_LISTING_NBYTES = 32 << 20


@dataclass(frozen=True)
class _HubUrl:
    """The components of an hf:// URL. `str()` turns them back into a URL."""

    kind: str
    """The type of repository: models, datasets or spaces."""
    repo: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "_HubUrl":
        match = _URL.fullmatch(url)
        if not match or {".", ".."} & set(url.split("/")):
            raise ValueError("a hub URL has the form hf://org/repo[@revision][/path]")
        revision = unquote(match["revision"] or "main")
        return cls(match["kind"] or "models", match["repo"], revision, match["path"] or "")

    def __str__(self) -> str:
        return f"hf://{self._prefix}{self.repo}@{quote(self.revision, safe='')}/{self.path}"

    @property
    def _prefix(self) -> str:
        return "" if self.kind == "models" else f"{self.kind}/"

    @property
    def file_path(self) -> str:
        """The path, on the hub's endpoint, from which the file is downloaded."""
        revision = quote(self.revision, safe="")
        return f"/{self._prefix}{self.repo}/resolve/{revision}/{quote(self.path)}"

    @property
    def listing_path(self) -> str:
        """The path, on the hub's endpoint, that lists all the files of the revision."""
        return f"/api/{self.kind}/{self.repo}/revision/{quote(self.revision, safe='')}"


class _File(msgspec.Struct):
    rfilename: str
    """The file's path, relative to the root of the repository."""


class _Listing(msgspec.Struct):
    """The fields of the hub's JSON that are used: the revision's commit and its files."""

    sha: str
    siblings: list[_File]


def _stored_token() -> str:
    """Return the user's token, or "". The places are tried in the order of huggingface_hub."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    path = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    return os.environ.get("HF_TOKEN") or (
        path.read_text("utf-8-sig") if os.access(path, os.R_OK) else ""
    )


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


class HubDriver:
    """Opens files on the hub.

    The keyword arguments are the storage options in docs/stores.md. Options that are not named here
    are passed to `Transport`.
    """

    request_nbytes = 8 << 20
    counts_requests = True

    def __init__(
        self,
        *,
        token: str | None = None,
        endpoint: str | None = None,
        concurrency: int = 32,
        **transport: Any,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        endpoint = endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self._endpoint = endpoint.rstrip("/")
        token = (_stored_token() if token is None else token).strip()
        self._headers = checked_headers({"Authorization": f"Bearer {token}"} if token else {})
        self._transport = Transport(**transport)

    def _route(self, path: str) -> RedirectingRoute:
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise TransportError("HF_HUB_OFFLINE forbids requests to the hub")
        return RedirectingRoute(self._transport, self._endpoint + path, self._headers)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[HttpSource]:
        address = _HubUrl.parse(url)
        if not address.path:
            raise IsFolderError()
        # The hub's own response names the commit. The CDN that it redirects to need not.
        response = await self._route(address.file_path).head()
        if response.status >= 400:
            error = _hub_error(response)
            may_be_folder = response.headers.get("x-error-code", "EntryNotFound") == "EntryNotFound"
            if response.status == 404 and may_be_folder and await self.list_folder(url):
                raise IsFolderError()
            raise error
        if _COMMIT.fullmatch(commit := response.headers.get("x-repo-commit", "")):
            address = replace(address, revision=commit)
        route = self._route(address.file_path)
        if response.status >= 300:
            route.expect_redirect()
        async with HttpSource.open(str(address), route, self._transport.workers) as source:
            if _COMMIT.fullmatch(address.revision):
                # The commit is a better version than the CDN's ETag, which may differ by host.
                source.version = address.revision
            yield source

    def sibling(self, url: str, name: str) -> str:
        address = _HubUrl.parse(url)
        folder, slash, _ = address.path.rpartition("/")
        return str(replace(address, path=f"{folder}{slash}{name}"))

    def resolve(self, source: HttpSource, name: str) -> str:
        """Return the URL of the file `name` beside `source`, in the commit that was opened."""
        return self.sibling(source.url, name)

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """Return `{name: URL}` for a folder's files, or None if the endpoint cannot list them."""
        address = _HubUrl.parse(url)
        async with self._route(address.listing_path).get({}) as response:
            if response.status != 200:
                error = _hub_error(response)
                if "x-error-code" in response.headers or getattr(error, "retryable", False):
                    raise error
                if response.status == 401:
                    raise AccessError("no such repository, or HF_TOKEN does not give access to it")
                return None  # a mirror may serve only files
            body = await read_body(response, _MAX_LISTING_NBYTES)
        return await self._transport.workers.run(_files_in, body, address)

    async def aclose(self) -> None:
        await self._transport.aclose()


def _files_in(body: bytes, folder: _HubUrl) -> dict[str, str] | None:
    """Parse a listing into the files directly in `folder`, with URLs pinned to its commit."""
    try:
        listing = msgspec.json.decode(body, type=_Listing)
    except msgspec.MsgspecError:
        return None
    paths = (PurePosixPath(file.rfilename) for file in listing.siblings)
    return {
        path.name: str(replace(folder, revision=listing.sha, path=str(path)))
        for path in paths
        if path.parent == PurePosixPath(folder.path)
    }
