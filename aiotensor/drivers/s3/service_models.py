"""Loads the JSON files in which botocore describes the AWS services.

Before it loads one of them, botocore lists all of its 400 services. That takes thousands of system
calls, and beside a busy Python thread each of them waits for the GIL.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from aiobotocore.session import AioSession
from botocore.exceptions import DataNotFoundError
from botocore.loaders import Loader


@dataclass(frozen=True)
class _Services:
    """The services that have one type of model. A test for one name looks only in its folder."""

    loader: Loader
    type_name: str

    def __contains__(self, name: str) -> bool:
        try:
            return bool(self.loader.list_api_versions(name, self.type_name))
        except DataNotFoundError:
            return False

    def __iter__(self) -> Iterator[str]:
        yield from Loader.list_available_services(self.loader, self.type_name)


class _LazyLoader(Loader):  # type: ignore[misc]
    def list_available_services(self, type_name: str) -> Any:
        return _Services(self, type_name)


@cache
def shared_loader() -> Loader:
    """Return one loader for all sessions, so that S3's large models are parsed once."""
    search_paths = AioSession().get_component("data_loader").search_paths
    return _LazyLoader(search_paths, include_default_search_paths=False)
