"""The errors, one class per remedy, and how they come to name their URL."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from aiotensor.core.urls import redact


class AiotensorError(Exception):
    """Base of every error that a store or a file can cause."""

    url: str | None = None
    """The object at fault, without credentials or query."""

    def __str__(self) -> str:
        cause = super().__str__()
        return f"{self.url}: {cause}" if self.url else cause


class NotFoundError(AiotensorError, FileNotFoundError):
    """Nothing is stored at the URL."""


class AccessError(AiotensorError, PermissionError):
    """The store refused the credentials, or the operation."""


class AlreadyExistsError(AiotensorError, FileExistsError):
    """The URL is taken and `overwrite` is false."""


class TransportError(AiotensorError):
    """The store failed or could not be reached.

    Drivers use the fields to say how to go on: `retryable` if another try may work,
    `retry_after` for the seconds that the store asked to be left alone, and `nbytes_done` for
    the leading bytes of the buffer that were filled and need not be fetched again.
    """

    def __init__(
        self,
        message: str = "",
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        nbytes_done: int = 0,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.nbytes_done = nbytes_done


class StoreFullError(TransportError):
    """The disk, the bucket or Redis has no room for the save."""


class SourceChangedError(AiotensorError):
    """What was being read, an object or a tensor, changed half way. Start again."""


class FormatError(AiotensorError):
    """The bytes are not a checkpoint that this release can read."""


class LimitError(FormatError):
    """The checkpoint exceeds one of the documented limits."""


class IntegrityError(AiotensorError):
    """The bytes are not the ones that were saved, or cannot be shown to be."""


class WrongKeyError(AiotensorError):
    """None of the keys given opens the file."""


class MismatchError(AiotensorError):
    """The checkpoint does not fit the module."""


def already_exists() -> AlreadyExistsError:
    return AlreadyExistsError("already exists, and overwrite is false")


@contextmanager
def error_context(url: str) -> Iterator[None]:
    """Make errors name `url`, unless an inner block already named another."""
    try:
        yield
    except AiotensorError as error:
        if error.url is None and url:
            error.url = redact(url)
            # Other people's drivers may have quoted the URL whole.
            error.args = tuple(
                part.replace(url, error.url) if isinstance(part, str) else part
                for part in error.args
            )
            if error.url != url and url in str(error.__cause__ or error.__context__):
                error.__cause__ = error.__context__ = None
        raise


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise what the operating system reports as the matching error of ours."""
    try:
        yield
    except AiotensorError:
        raise
    except OSError as error:
        cause = error.strerror or str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise NotFoundError(cause) from error
        if isinstance(error, PermissionError):
            raise AccessError(cause) from error
        if isinstance(error, FileExistsError):
            raise already_exists() from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreFullError(cause) from error
        passing = isinstance(error, ConnectionError | TimeoutError)
        raise TransportError(cause, retryable=passing) from error
