"""`Settings`, which tell a worker where the weights are and how to open them.

vLLM logs the loader's extra config, so the settings in it may only name the files and variables
that hold secrets. Error messages name a setting and never its value, for the same reason.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from aiotensor import Passphrase, WrongKeyError, sync
from aiotensor.core import key_files, urls

PathLike = str | os.PathLike[str]

KEY_SETTINGS = ("key_file", "key_env", "passphrase_file", "passphrase_env")
CLIENT_SETTINGS = ("max_inflight_bytes", "cache_dir")
# A driver from another package may have secrets of any name, so this lists what is not one.
_PUBLIC_STORAGE_OPTIONS = frozenset(
    {
        "addressing_style",
        "anonymous",
        "ca_file",
        "client_cert_file",
        "client_key_file",
        "concurrency",
        "direct_io",
        "endpoint",
        "endpoint_url",
        "in_place",
        "profile",
        "proxy",
        "region",
        "requester_pays",
        "retries",
        "server_name",
        "timeout",
    }
)
_HEX_KEY = re.compile(r"\s*[0-9a-fA-F]{64}\s*")
_LOGGED = "vLLM logs the loader's extra config"


@dataclass(frozen=True, repr=False)
class Settings:
    """The loader's extra config. docs/guides/vllm.md describes each field."""

    url: str | None = None
    url_env: str | None = None
    version: str | None = None
    key_file: str | None = None
    key_env: str | None = None
    passphrase_file: str | None = None
    passphrase_env: str | None = None
    trust_file: str | None = None
    storage_options: dict[str, Any] | None = None
    storage_options_file: str | None = None
    max_inflight_bytes: int | None = None
    cache_dir: str | None = None
    check_config: bool = True
    check_missing: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kind: Any = dict | None if field.name == "storage_options" else field.type
            if not isinstance(value, kind):
                raise TypeError(f"{field.name} cannot be of the type {type(value).__name__}")
        if self.url and self.url_env:
            raise ValueError("pass url or url_env, and not both")
        for name in KEY_SETTINGS:
            if _HEX_KEY.fullmatch(getattr(self, name) or ""):
                raise ValueError(f"{name} must name where the key is, but it holds a key itself")

    @classmethod
    def from_extra_config(cls, config: Mapping[str, Any]) -> Self:
        """Return the settings in `config`. Raises `ValueError` for an unknown name or a secret."""
        if "key" in config or "passphrase" in config:
            raise ValueError(
                f"{_LOGGED}, so it must not hold a key or a passphrase; replace the one that it "
                f"held, and use one of {', '.join(KEY_SETTINGS)}"
            )
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(config.keys() - known):
            raise ValueError(
                f"unknown names in the loader's extra config: {', '.join(unknown)}; "
                f"the valid names are {', '.join(known)}"
            )
        settings = cls(**config)
        settings.refuse_secrets()
        return settings

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Return the settings for a call's arguments, in a form that can be sent to a worker."""
        values = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, os.PathLike):
                values[name] = os.fspath(value)
            elif isinstance(value, Mapping):
                values[name] = {
                    option: os.fspath(item) if isinstance(item, os.PathLike) else item
                    for option, item in value.items()
                }
        return cls(**values)

    def refuse_secrets(self) -> None:
        """Raise `ValueError` unless the URL and the storage options are safe to log."""
        if _has_secret(self.url):
            raise ValueError(
                f"{_LOGGED}, and the URL has credentials or a query; put the URL in an "
                "environment variable, and name the variable in url_env"
            )
        for name, value in (self.storage_options or {}).items():
            if name not in _PUBLIC_STORAGE_OPTIONS or _has_secret(value):
                raise ValueError(
                    f"{_LOGGED}, and the storage option {name} may be a secret; put it in a JSON "
                    "file, and name the file in storage_options_file"
                )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {field.name: value for field, value in values if value != field.default}

    def for_folder(self, folder: str) -> Self:
        """Return the settings for whatever weights a local folder holds, with the same keys."""
        return dataclasses.replace(
            self,
            url=folder,
            url_env=None,
            version=None,
            storage_options=None,
            storage_options_file=None,
        )

    def read_url(self) -> str:
        """Return the checkpoint's URL, which may hold secrets."""
        if self.url_env:
            return key_files.parse_text("url_env", key_files.read_variable("url_env", self.url_env))
        if not self.url:
            raise ValueError("pass url or url_env")
        return self.url

    def has_same_store(self, url: str) -> bool:
        """Return whether this checkpoint's storage options may be sent to the store of `url`."""
        own_url = self.read_url()
        try:
            own, other = urlsplit(own_url), urlsplit(url)
        except ValueError:  # its message may quote a password, and opening the URL will fail too
            return False
        # In these two schemes, the host's place is taken by a bucket or an organization.
        return own.scheme == other.scheme and (
            own.scheme in ("s3", "hf") or own.netloc == other.netloc
        )

    @contextmanager
    def open(self, *, expect: str | None = None) -> Iterator[sync.Checkpoint]:
        """Open the checkpoint, with the secrets that the settings name."""
        with ExitStack() as cleanup:
            options: dict[str, Any] = {name: getattr(self, name) for name in CLIENT_SETTINGS}
            options = {name: value for name, value in options.items() if value is not None}
            client = cleanup.enter_context(sync.Client(**options)) if options else None
            trust = None
            if self.trust_file is not None:
                trust = key_files.read_file("trust_file", self.trust_file)
            opening = sync.open(
                self.read_url(),
                key=self._read_keys() or None,
                storage_options=self._read_storage_options(),
                expect=expect,
                trust=trust,
                client=client,
            )
            try:
                checkpoint = cleanup.enter_context(opening)
            except WrongKeyError as error:
                error.args = (
                    f"{error.args[0]}; name an encrypted checkpoint's key in one of "
                    f"{', '.join(KEY_SETTINGS)}, and name no key for an unencrypted one",
                )
                raise
            yield checkpoint

    def _read_keys(self) -> list[bytes | Passphrase]:
        keys: list[bytes | Passphrase] = []
        for name in KEY_SETTINGS:
            if (place := getattr(self, name)) is None:
                continue
            read = key_files.read_file if name.endswith("_file") else key_files.read_variable
            if name.startswith("key"):
                keys.append(key_files.parse_key(name, read(name, place)))
            else:
                keys.append(Passphrase(key_files.parse_text(name, read(name, place))))
        return keys

    def _read_storage_options(self) -> dict[str, Any]:
        options = {}
        if self.storage_options_file:
            content = key_files.read_file("storage_options_file", self.storage_options_file)
            try:
                options = dict(json.loads(content))
            except (TypeError, ValueError):
                raise ValueError("storage_options_file must hold a JSON object") from None
        return options | (self.storage_options or {})


def _has_secret(value: object) -> bool:
    """Return whether `value` is a URL with a part that aiotensor's own logs would leave out."""
    return isinstance(value, str) and urls.redact(value) != urls.printable(value)
