"""The public error classes, and the helpers that add a URL to them or translate `OSError`.

Each class stands for a different kind of failure, so an application can decide how to respond
without parsing the message.
"""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiotensor.core.urls import redact


class AiotensorError(Exception):
    """The base class of every error that a store or a checkpoint can cause.

    The message names the URL, the cause and, where there is one, the tensor. Errors are never
    wrapped in an `ExceptionGroup`. Wrong arguments, including unknown tensor names, raise
    `TypeError` or `ValueError` instead.

    Attributes:
        url: The object at fault, without credentials or query. None if it is not known.

    Example:
        ```python
        try:
            state = await aiotensor.load("run.aiot")
        except aiotensor.NotFoundError:
            state = None  # nothing has been saved yet
        except aiotensor.AiotensorError as error:
            print(f"cannot resume from {error.url}")
            raise
        ```
    """

    url: str | None = None

    def __str__(self) -> str:
        cause = super().__str__()
        return f"{self.url}: {cause}" if self.url else cause


class NotFoundError(AiotensorError, FileNotFoundError):
    """Nothing is stored at the URL, or a file that the checkpoint refers to is missing.

    This is also a `FileNotFoundError`, whatever the kind of store.
    """


class AccessError(AiotensorError, PermissionError):
    """The store refused the credentials or the operation.

    This is also a `PermissionError`. A bucket that may not be listed can report a missing object
    this way too.
    """


class AlreadyExistsError(AiotensorError, FileExistsError):
    """A save would replace an existing checkpoint, and its options do not allow that.

    Usually the URL is taken and `overwrite` is False. The error is also raised when a sharded
    safetensors checkpoint and a single file would share one name; `prune=True` then replaces the
    earlier one. This is also a `FileExistsError`.
    """


class TransportError(AiotensorError):
    """The store failed or could not be reached, and any retries failed too.

    The error is also raised if the process runs out of file descriptors.

    An application needs only the message. The other arguments are for drivers, which raise this
    error to tell aiotensor whether and how to retry.

    Args:
        message: What went wrong. aiotensor adds the URL.
        retryable: True if another attempt may succeed.
        retry_after: The seconds that the store asked clients to wait before another attempt. Pass 0
            if the store is busy but names no time. By default, a busy store is tried for a minute.
        nbytes_done: How many bytes at the start of the buffer were filled before the read failed.
            The next attempt fetches only the rest.

    Attributes:
        retryable: The argument of the same name.
        retry_after: The argument of the same name.
        nbytes_done: The argument of the same name.

    Example:
        In a driver's `read_into`:

        ```python
        raise aiotensor.TransportError("connection lost", retryable=True, nbytes_done=received)
        ```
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
    """The disk, the bucket or the Redis server has no room for the save.

    This is a `TransportError`. Free some space or raise the quota, and save again.
    """


class SourceChangedError(AiotensorError):
    """The data changed while it was being read. Start the call again.

    In a load, an object was replaced or modified, so the bytes would have come from two versions.
    In a save, the application modified a tensor; `start_save` avoids that by taking a copy first.
    In `load_into`, the application may also have freed or replaced a tensor of the module. In
    `rekey`, another save replaced the object.
    """


class FormatError(AiotensorError):
    """The bytes are not a checkpoint that this release can read.

    The file may be in an unknown format, be truncated or malformed, or need a newer release.
    """


class LimitError(FormatError):
    """The checkpoint exceeds a limit, such as the size of its index or its number of tensors.

    The limits, which docs/formats.md lists, bound the memory and time that an untrusted file can
    demand. The error is also raised if the process runs out of host memory or of threads, or if an
    object is too large for its store. This is a `FormatError`.
    """


class IntegrityError(AiotensorError):
    """The bytes are not the ones that were saved, or cannot be shown to be.

    A checksum is wrong, encrypted data is not authentic, the digest is not the one given as
    `expect`, or the file lacks the checksums that `verify="required"` or `expect` needs.
    """


class WrongKeyError(AiotensorError):
    """None of the given keys opens the file.

    The error is also raised if the file is encrypted and no key was given, or if a key was given
    and the file is not encrypted. The second rule stops a store from swapping in a plaintext file.
    No tensor data has been fetched when it is raised.
    """


class MismatchError(AiotensorError):
    """The checkpoint's tensors do not fit the module that they are to be loaded into.

    The message summarizes the differences, such as missing names, unexpected names and wrong
    shapes, and suggests a `root` or `rename` that would fit. `verify` also raises this error if the
    module's values differ from the checkpoint's.

    Attributes:
        missing: All the missing names that the error is about.
        unexpected: All the unexpected names that the error is about.
    """

    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()


def already_exists() -> AlreadyExistsError:
    """Return the error for a write with `overwrite=False` that finds an object at its URL."""
    return AlreadyExistsError("already exists, and overwrite is false")


@contextmanager
def error_context(url: str) -> Iterator[None]:
    """Attach the redacted `url` to any `AiotensorError` that the block raises.

    The innermost context wins: an error that already has a URL keeps it.
    """
    try:
        yield
    except AiotensorError as error:
        if error.url is None and url:
            error.url = redact(url)
            # A third-party driver may have quoted the URL with its secrets, either in the message
            # or in the exception that caused this one.
            error.args = tuple(
                part.replace(url, error.url) if isinstance(part, str) else part
                for part in error.args
            )
            cause = str(error.__cause__ or error.__context__)
            if error.url != url and (url in cause or repr(url)[1:-1] in cause):
                error.__cause__ = error.__context__ = None
        raise


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn an `OSError` that the block raises into the matching `AiotensorError`."""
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
        is_transient = isinstance(error, ConnectionError | TimeoutError)
        raise TransportError(cause, retryable=is_transient) from error
