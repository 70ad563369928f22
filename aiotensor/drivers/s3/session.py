"""An aiobotocore session and its clients, which are kept for later calls when that is safe.

Building a session and a client takes far more CPU time than a small load does, and every call
without a `Client` needs them. A session is reused under these rules:

- One driver uses it at a time, so it is never shared between threads or event loops.
- The storage options, the environment and the AWS files are exactly those that it was built from.
- Its credentials are fixed by those three. Credentials from a role, SSO or a process can change
  unnoticed, and are tied to the event loop that fetched them.

A session owns no thread and no socket, because its clients hand every request to `Session.send`.
It therefore needs no clean-up at exit, and stays valid in a forked child.
"""

import asyncio
import os
import re
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import botocore
from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioRefreshableCredentials
from aiobotocore.session import AioSession

from aiotensor._version import __version__

_MAX_IDLE_SESSIONS = 16
# botocore's names for the sources of credentials that `_read_configuration` covers.
_FIXED_SOURCES = frozenset({"env", "shared-credentials-file", "config-file"})
# S3's public hosts. Other hosts under amazonaws.com, such as load balancers and VPC endpoints, need
# not have a name for each bucket.
_AWS_ENDPOINT = re.compile(
    r"https?://s3(-fips)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d+)?\.amazonaws\.com"
)
_AWS_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}

# Each single operation on a deque is atomic, so there is no lock that a fork could leave held.
_idle: deque["Session"] = deque(maxlen=_MAX_IDLE_SESSIONS)


@dataclass(frozen=True, kw_only=True, repr=False)  # a repr would show secrets
class SessionOptions:
    """The storage options that botocore needs. docs/stores.md describes them."""

    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    anonymous: bool = False
    addressing_style: str | None = None
    requester_pays: bool = False


class Session:
    """Makes one client for each region. Get a session with `take`, and `release` it afterwards."""

    def __init__(self, options: SessionOptions, configuration: object) -> None:
        self.send: Callable[[Any], Awaitable[Any]] | None = None
        """Sends a signed request and returns the response. The current user sets this."""
        self._options = options
        self._configuration = configuration
        self._session = AioSession(profile=options.profile)
        self._session.register_component("data_loader", _shared_loader())
        self._config = _client_config(options, self._session.get_scoped_config())
        self.ca_bundle: str | None = self._session.get_config_variable("ca_bundle")
        # botocore reads only the older variable, AWS_DEFAULT_REGION.
        self.default_region = options.region or os.environ.get("AWS_REGION")
        self._clients: dict[str | None, Any] = {}
        self._creating = asyncio.Lock()
        self._is_reusable = True

    @classmethod
    def take(cls, options: SessionOptions) -> "Session":
        """Return an idle session that fits, or else a new one. This blocks."""
        configuration = _read_configuration()
        for session in reversed(_idle.copy()):
            if (session._options, session._configuration) == (options, configuration):
                with suppress(ValueError):  # another thread was quicker
                    _idle.remove(session)
                    return session
        return cls(options, configuration)

    def release(self) -> None:
        """Offer the session to later calls. None of its requests may be in flight."""
        self.send = None
        if self._is_reusable and self._clients:
            self._creating = asyncio.Lock()  # a lock that has been waited for belongs to one loop
            _idle.append(self)

    @property
    def sends_checksums(self) -> bool:
        """Whether the user's AWS configuration asks for checksums on uploads."""
        return bool(self._config.request_checksum_calculation == "when_supported")

    async def client(self, region: str | None) -> Any:
        """Return the client for a region. Creating one blocks the loop."""
        async with self._creating:
            if region not in self._clients:
                # If the creation fails, the session may have read a configuration that has changed.
                was_reusable, self._is_reusable = self._is_reusable, False
                client = await self._create_client(region, self._config)
                style = client.meta.config.s3.get("addressing_style", "auto")
                if style == "auto" and _AWS_ENDPOINT.fullmatch(client.meta.endpoint_url):
                    # Otherwise botocore presigns for the global host, which newer regions refuse.
                    virtual = AioConfig(s3={**client.meta.config.s3, "addressing_style": "virtual"})
                    client = await self._create_client(region, self._config.merge(virtual))
                client.meta.events.register("before-send.s3", self._before_send)
                if self._options.requester_pays:
                    client.meta.events.register("before-parameter-build.s3", _accept_charges)
                self._clients[region] = client
                self._is_reusable = (
                    was_reusable
                    and self._configuration == _read_configuration()
                    and await self._has_fixed_credentials()
                )
        return self._clients[region]

    async def _create_client(self, region: str | None, config: AioConfig) -> Any:
        # Leaving the context closes only the client's own HTTP session, which is never used.
        try:
            async with self._session.create_client(
                "s3",
                region,
                config=config,
                endpoint_url=self._options.endpoint_url,
                aws_access_key_id=self._options.access_key_id,
                aws_secret_access_key=self._options.secret_access_key,
                aws_session_token=self._options.session_token,
            ) as client:
                return client
        except ValueError as error:
            if not re.search(r"(?i)endpoint|IPv[46]|netloc|\bport\b", str(error)):
                raise
            # botocore's message quotes the endpoint, with any password in it.
            raise ValueError("the S3 endpoint must be a URL such as https://host:9000") from None

    async def _has_fixed_credentials(self) -> bool:
        if self._options.anonymous or self._options.access_key_id is not None:
            return True
        credentials = await self._session.get_credentials()
        return (
            credentials is not None
            and credentials.method in _FIXED_SOURCES
            and not isinstance(credentials, AioRefreshableCredentials)
        )

    async def _before_send(self, request: Any, event_name: str, **_: object) -> Any:
        """Handle botocore's `before-send` event. botocore takes the result as the response."""
        if event_name.endswith(".CreateSession"):  # S3 Express keeps temporary credentials
            async with self._creating:
                self._is_reusable = False
        assert self.send
        return await self.send(request)


def _accept_charges(params: dict[str, Any], model: Any, **_: object) -> None:
    """Handle botocore's `before-parameter-build` event, for a requester-pays bucket."""
    if "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"


def _read_configuration() -> object:
    """Return a snapshot of the environment and the AWS files, to compare with a later one."""
    contents = {}
    for variable, default in _AWS_FILES.items():
        path = Path(os.path.expanduser(os.path.expandvars(os.environ.get(variable, default))))
        with suppress(OSError):
            contents[variable] = path.read_bytes() if path.is_file() else None
    return dict(os.environ), contents


@cache
def _shared_loader() -> Any:
    """Return one loader for all sessions, so that S3's large JSON models are parsed once."""
    return AioSession().get_component("data_loader")


def _client_config(options: SessionOptions, profile_config: dict[str, Any]) -> AioConfig:
    """Build the client configuration. `profile_config` holds the settings of the AWS profile."""
    # Several compatible stores reject checksums, so they are sent only if asked for.
    checksums = (
        os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION")
        or profile_config.get("request_checksum_calculation")
        or "when_required"
    )
    s3: dict[str, Any] = {"payload_signing_enabled": False}
    if options.addressing_style:
        s3["addressing_style"] = options.addressing_style
    return AioConfig(
        signature_version=botocore.UNSIGNED if options.anonymous else "s3v4",
        s3=s3,
        request_checksum_calculation=checksums,
        retries={"mode": "standard", "total_max_attempts": 1},  # `retrying` does the retries
        user_agent_extra=f"aiotensor/{__version__}",
    )
