"""The contract between aiotensor and a driver.

A driver must have one method, `Driver.open`, which yields a `Source`. Everything else is optional:

- Each optional method has a protocol of its own, named `Supports...`.
- `DriverAttributes` lists the optional attributes and their defaults.
- The abstract classes, such as `ThreadedSource`, are only for built-in drivers.

A driver opts in to a method or an attribute by defining it, and need not inherit from anything.
Never declare an optional member on `Driver` itself: a driver that subclasses `Driver` would
inherit the empty stub, and would appear to support something that it does not implement.

Every method is called on the event loop and must not block it. docs/drivers.md is the tutorial.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, fields
from typing import Protocol, Self, TypeAlias, TypeGuard

from aiotensor.core.errors import NotFoundError, SourceChangedError, already_exists

Buffers: TypeAlias = memoryview | list[memoryview]
"""One buffer, or several that follow one another. A driver gets lists only if it `takes_lists`."""


def as_list(buffers: Buffers) -> list[memoryview]:
    """Return the buffers as a list of flat views of bytes."""
    return [memoryview(b).cast("B") for b in (buffers if isinstance(buffers, list) else [buffers])]


class Source(Protocol):
    """An open object, pinned to the version that it had when `Driver.open` was called.

    Any class with `size`, `version` and `read_into` is a source. It need not inherit from this
    class, and `size` and `version` may be ordinary attributes.

    Example:
        ```python
        class BytesSource:
            version = None

            def __init__(self, data):
                self.data, self.size = data, len(data)

            async def read_into(self, buffer, *, offset):
                buffer[:] = self.data[offset : offset + len(buffer)]
        ```
    """

    @property
    def size(self) -> int:
        """The length of the object in bytes."""

    @property
    def version(self) -> str | None:
        """A string that changes whenever the content does, or None if the store cannot tell.

        An unchanged object must have the same version in every process. An object without a
        version is never kept in the disk cache.
        """

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        """Fill all of `buffer` from the version that was opened, or raise.

        Several calls may be in flight at once. The caller owns the buffer: once this method has
        returned, raised or been cancelled, nothing may touch the buffer again. If a thread fills
        it, wait for that thread first.

        Args:
            buffer: The writable memory to fill. It is never empty.
            offset: The position in the object of the first byte to read. The range never extends
                past `size`.

        Raises:
            SourceChangedError: The version that was opened can no longer be read.
            TransportError: The store failed. Set `retryable=True` to have the read tried again,
                and `nbytes_done` to the number of leading bytes that the retry may skip.
            OSError: aiotensor translates it to the matching `AiotensorError`.
        """


class Driver(Protocol):
    """The code that reads, and optionally writes, the objects of one kind of store.

    Only `open` is required, and a driver need not inherit from this class. aiotensor splits,
    merges and retries the reads. It calls every method on the event loop, so none may block.

    A driver may also define the methods `write`, `delete`, `aclose`, `sibling`, `resolve`,
    `list_folder` and `is_within_folder`, and the attributes `request_nbytes`, `concurrency`,
    `is_local` and `has_folders`. docs/drivers.md describes them. Install a driver with
    `register_driver`, and test it with `aiotensor.testing.DriverConformance`.

    Example:
        ```python
        class BytesDriver:
            objects = {}

            @contextlib.asynccontextmanager
            async def open(self, url):
                if url not in self.objects:
                    raise aiotensor.NotFoundError("no such object")
                yield BytesSource(self.objects[url])  # see `Source`

        aiotensor.register_driver("bytes", BytesDriver)
        ```
    """

    def open(self, url: str) -> AbstractAsyncContextManager[Source]:
        """Open an object and pin its current version.

        Args:
            url: The full URL of the object, including its scheme.

        Returns:
            An async context manager that yields the `Source`, and releases it on exit.

        Raises:
            NotFoundError: There is no object at the URL.
            AccessError: The store refused the credentials.
            TransportError: The store failed. Set `retryable=True` to have the call tried again.
            OSError: aiotensor translates it to the matching `AiotensorError`.
        """


@dataclass(frozen=True)
class DriverAttributes:
    """The optional attributes of a driver, with the default for a driver that leaves one out."""

    request_nbytes: int = 8 << 20
    """The preferred size of one read."""
    concurrency: int = 16
    """The maximum number of reads that one load keeps in flight."""
    has_folders: bool = True
    """False if no other object can exist beside an object, as with a file object."""
    is_local: bool = False
    """True if the objects are on this machine. Reads are merged less, and skip the disk cache."""
    counts_requests: bool = False
    """True for a built-in driver that counts its own requests, with `scope.count_request`.

    Otherwise each call to the driver counts as one request in `Stats.requests`.
    """
    takes_lists: bool = False
    """True if `write` also takes lists of buffers, which saves it a trip to a thread for each."""
    fences_commits: bool = False
    """True for a built-in driver that honours `Commit.needs_fence`.

    On other stores, the shards of a save whose outcome is unknown are kept for a whole lease.
    """

    @classmethod
    def of(cls, driver: Driver) -> Self:
        """Return the driver's attributes, with the default for each one that it lacks."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: getattr(driver, name) for name in names if hasattr(driver, name)})


class SupportsWrite(Protocol):
    """A driver that can save. Without `write`, the store is read-only."""

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None,
        overwrite: bool,
        if_version: str | None,
        durable: bool,
    ) -> None:
        """Store an object, and publish it in one step when `chunks` ends normally.

        After an error or a cancellation, the store must hold the old object or all of the new one.
        Remove what was written, unless the request that publishes it has been sent and its outcome
        is unknown. Give that clean-up a deadline of about a second. aiotensor never retries a
        write, because `chunks` can be consumed only once.

        Raise the errors below only if the object certainly was not published. After any other
        error that follows the last chunk, aiotensor keeps the shards that the object may list.

        Args:
            url: The full URL of the object.
            chunks: The content, in buffers of any size. Each buffer is valid only until the next
                one is requested.
            size: The total length of the content, or None if it is not known in advance.
            overwrite: If false, publish only if there is no object at the URL.
            if_version: If not None, publish only if the object still has this version.
            durable: If true, the object should survive a power failure once the call returns.

        Raises:
            AlreadyExistsError: `overwrite` is false, and the object exists at publishing time.
            SourceChangedError: The object does not have `if_version` at publishing time.
            ValueError: The store cannot enforce `overwrite=False` or `if_version`.
        """


class SupportsDelete(Protocol):
    """A driver that can remove objects, such as the shards of a checkpoint that was replaced."""

    async def delete(self, url: str) -> None:
        """Remove the object, or raise `NotFoundError` if there is none."""


class SupportsClose(Protocol):
    """A driver that holds connections, threads or other resources."""

    async def aclose(self) -> None:
        """Release the resources. Called when the client has finished with the driver."""


class SupportsSibling(Protocol):
    """A driver whose URLs need their own rule for naming a neighbouring object."""

    def sibling(self, url: str, name: str) -> str:
        """Return the URL of the object called `name` in the same folder as `url`.

        The default replaces the last part of the path and drops the query.
        """


class SupportsResolve(Protocol):
    """A driver that can pin a whole folder, as a commit pins a repository."""

    def resolve(self, source: Source, name: str) -> str:
        """Return the URL of `name` in the version of the folder that `source` was opened from.

        The default is `sibling`, which pins nothing.
        """


class SupportsListFolder(Protocol):
    """A driver that can list a folder. Without a listing, a load tries the usual file names."""

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """Return `{name: URL}` for the objects in a folder, or None if it cannot be listed.

        Called for a URL that ends in a slash, or for which `open` raised `IsFolderError`.
        """


class SupportsLinkCheck(Protocol):
    """A driver for a store that has symbolic links. By default every name is accepted."""

    async def is_within_folder(self, url: str, name: str) -> bool:
        """Return whether `name` is still inside the folder of `url` after following links."""


# These checks look the method up by name. `isinstance` with a runtime-checkable protocol would not
# do: from Python 3.12 it ignores `__getattr__`, which a driver that wraps another may rely on.


def supports_write(driver: Driver) -> TypeGuard[SupportsWrite]:
    return hasattr(driver, "write")


def supports_delete(driver: Driver) -> TypeGuard[SupportsDelete]:
    return hasattr(driver, "delete")


def supports_close(driver: Driver) -> TypeGuard[SupportsClose]:
    return bool(getattr(driver, "aclose", None))


def supports_sibling(driver: Driver) -> TypeGuard[SupportsSibling]:
    return hasattr(driver, "sibling")


def supports_resolve(driver: Driver) -> TypeGuard[SupportsResolve]:
    return bool(getattr(driver, "resolve", None))


def supports_list_folder(driver: Driver) -> TypeGuard[SupportsListFolder]:
    return bool(getattr(driver, "list_folder", None))


def supports_link_check(driver: Driver) -> TypeGuard[SupportsLinkCheck]:
    return bool(getattr(driver, "is_within_folder", None))


class ThreadedSource(ABC):
    """A built-in source that fills buffers in a worker, and can process them in the same worker."""

    @abstractmethod
    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        """Fill `buffer` like `Source.read_into`, and optionally call `on_filled` afterwards.

        `on_filled` runs in the thread that filled the buffer. The caller can then process the bytes
        without a switch to another thread. It never raises, and the source is free not to call it.
        """


class BufferingDriver(ABC):
    """A built-in driver that copies what it writes. The copies count against the budget."""

    @abstractmethod
    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        """Return how much memory to reserve for writing an object of `size` bytes.

        The result may exceed `allowed_nbytes` only if the write cannot work with less.
        """

    @abstractmethod
    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None,
        overwrite: bool,
        if_version: str | None,
        durable: bool,
        buffer_nbytes: int = ...,
    ) -> None:
        """Write like `SupportsWrite.write`. `buffer_nbytes` is the memory that was reserved."""


class PrefixListingDriver(ABC):
    """A built-in driver that finds a few names faster than it lists their whole folder."""

    @abstractmethod
    async def list_prefix(self, folder_url: str, prefix: str) -> dict[str, str] | None:
        """Return the entries of `list_folder` whose names start with `prefix`."""


class EntryListingDriver(ABC):
    """A built-in driver whose `list_folder` leaves out subfolders, or may take long."""

    @abstractmethod
    async def list_entries(self, folder_url: str, limit: int) -> list[str] | None:
        """Return the names of a folder's files and subfolders. It may stop after `limit` names."""


class ScanningDriver(ABC):
    """A built-in driver that can list a folder only by going through all of the store's keys.

    That is too slow for finding the weights in a folder, so it has no `list_folder`.
    """

    @abstractmethod
    async def scan_folder(self, folder_url: str) -> list[str]:
        """Return the names of the objects in a folder."""

    @abstractmethod
    async def remove_unpublished(self, url: str) -> None:
        """Remove the data of unfinished writes to `url`, which has no object and no live writer."""


class StatDriver(ABC):
    """A built-in driver that can describe an object without opening it."""

    @abstractmethod
    async def stat(self, url: str) -> tuple[int, str | None]:
        """Return the object's size and version, or raise as `Driver.open` would."""


class StagingDriver(ABC):
    """A built-in driver whose killed writers leave data that is no object, and does not expire."""

    @abstractmethod
    async def remove_unfinished(self, url: str, dead_urls: Sequence[str]) -> None:
        """Remove such data beside `url`. `dead_urls` are known to have no live writer."""


class IsFolderError(NotFoundError):
    """There is no object at the URL, because the URL names a folder.

    When `Driver.open` raises this error, the load looks for a checkpoint inside the folder.
    """

    def __init__(self, message: str = "this is a folder") -> None:
        super().__init__(message)


def check_conditions(found_version: str | None, overwrite: bool, if_version: str | None) -> None:
    """Raise if a write's `overwrite` or `if_version` condition forbids publishing.

    `found_version` is the version of the stored object, or None if there is no object.
    """
    if found_version is not None and not overwrite:
        raise already_exists()
    if if_version not in (None, found_version):
        raise SourceChangedError("the object was replaced after it was read")
