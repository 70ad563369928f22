"""hf:// URLs: files of a repository on the Hugging Face hub, read-only."""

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
from aiotensor.drivers.http.reply import Reply, error_for_status, read_body
from aiotensor.drivers.http.route import RedirectingRoute
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport, checked_headers

_URL = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_NBYTES = 32 << 20


@dataclass(frozen=True)
class _Address:
    kind: str
    repo: str
    revision: str
    path: str

    @classmethod
    def of(cls, url: str) -> "_Address":
        found = _URL.fullmatch(url)
        if not found or {".", ".."} & set(url.split("/")):
            raise ValueError("a hub URL has the form hf://org/repo[@revision][/path]")
        revision = unquote(found["revision"] or "main")
        return cls(found["kind"] or "models", found["repo"], revision, found["path"] or "")

    def __str__(self) -> str:
        return f"hf://{self._prefix}{self.repo}@{quote(self.revision, safe='')}/{self.path}"

    @property
    def _prefix(self) -> str:
        return "" if self.kind == "models" else f"{self.kind}/"

    @property
    def file_path(self) -> str:
        revision = quote(self.revision, safe="")
        return f"/{self._prefix}{self.repo}/resolve/{revision}/{quote(self.path)}"

    @property
    def listing_path(self) -> str:
        return f"/api/{self.kind}/{self.repo}/revision/{quote(self.revision, safe='')}"


class _File(msgspec.Struct):
    rfilename: str


class _Listing(msgspec.Struct):
    sha: str
    siblings: list[_File]


def _stored_token() -> str:
    """Where huggingface_hub looks, in its order."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    path = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    return os.environ.get("HF_TOKEN") or (
        path.read_text("utf-8-sig") if os.access(path, os.R_OK) else ""
    )


def _hub_refusal(reply: Reply) -> AiotensorError:
    match reply.headers.get("x-error-code"):
        case "RepoNotFound":
            return NotFoundError(
                "no such repository, or it is private and needs HF_TOKEN; "
                "one without an owner is written hf://name@main/path"
            )
        case "RevisionNotFound":
            return NotFoundError("the repository has no such revision")
        case "GatedRepo":
            return AccessError("the repository is gated: accept its terms, and set HF_TOKEN")
    return error_for_status(reply)


class HubDriver:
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
        address = _Address.of(url)
        if not address.path:
            raise IsFolderError()
        reply = await self._route(address.file_path).head()
        if reply.status >= 400:
            error = _hub_refusal(reply)
            may_be_folder = reply.headers.get("x-error-code", "EntryNotFound") == "EntryNotFound"
            if reply.status == 404 and may_be_folder and await self.list_folder(url):
                raise IsFolderError()
            raise error
        if _COMMIT.fullmatch(commit := reply.headers.get("x-repo-commit", "")):
            address = replace(address, revision=commit)
        route = self._route(address.file_path)
        if reply.status >= 300:
            route.expect_redirect()
        async with HttpSource.open(str(address), route, self._transport.workers) as source:
            if _COMMIT.fullmatch(address.revision):  # the CDN's ETag may differ between hosts
                source.version = address.revision
            yield source

    def sibling(self, url: str, name: str) -> str:
        address = _Address.of(url)
        folder, slash, _ = address.path.rpartition("/")
        return str(replace(address, path=f"{folder}{slash}{name}"))

    def resolve(self, source: HttpSource, name: str) -> str:
        return self.sibling(source.url, name)

    async def list_folder(self, url: str) -> dict[str, str] | None:
        address = _Address.of(url)
        async with self._route(address.listing_path).get({}) as reply:
            if reply.status != 200:
                error = _hub_refusal(reply)
                if "x-error-code" in reply.headers or getattr(error, "retryable", False):
                    raise error
                if reply.status == 401:
                    raise AccessError("no such repository, or HF_TOKEN does not give access to it")
                return None  # a mirror may serve only files
            body = await read_body(reply, _LISTING_NBYTES)
        return await self._transport.workers.run(_files_in, body, address)

    async def aclose(self) -> None:
        await self._transport.aclose()


def _files_in(body: bytes, folder: _Address) -> dict[str, str] | None:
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
