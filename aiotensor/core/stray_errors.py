"""Translates the errors that almost any line can raise, at the boundary of a public call.

A process can run out of memory, descriptors or threads anywhere, and any text can hold a lone
surrogate. Translating these errors further in would mislead the code in between, which takes a
`FormatError` for a verdict on the file. An error from the application's own code is left as it is.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from aiotensor.core.errors import AiotensorError, LimitError, TransportError
from aiotensor.core.tracebacks import is_raised_by_aiotensor
from aiotensor.core.urls import redact


def translated(error: BaseException) -> Exception | None:
    """Return the error to raise in place of `error`, or None if it is not a stray error."""
    if isinstance(error, AiotensorError):
        return None
    number = error.errno if isinstance(error, OSError) else None
    # Python's threads and torch's allocator have no error classes of their own.
    text = str(error) if type(error) is RuntimeError else ""
    if isinstance(error, MemoryError) or number == errno.ENOMEM or "DefaultCPUAllocator" in text:
        return LimitError("the process is out of host memory")
    if number in (errno.EMFILE, errno.ENFILE):
        return TransportError("too many open files; close some, or raise `ulimit -n`")
    if "can't start new thread" in text:
        return LimitError("the process cannot start a thread: it is out of memory or of threads")
    if isinstance(error, UnicodeEncodeError) and "surrogate" in error.reason:
        return ValueError("a name or an option has a lone surrogate, which is not valid Unicode")
    return None


@contextmanager
def translate_stray_errors(url: str | None = None) -> Iterator[None]:
    """Replace a stray error of the block by a public error that names `url`."""
    try:
        yield
    except Exception as error:
        if not translated(error) or not is_raised_by_aiotensor(error):
            raise
        # A `UnicodeEncodeError` holds the whole text, which may be a secret.
        raise _naming(url, error) from (None if isinstance(error, UnicodeError) else error)


def _naming(url: str | None, error: Exception) -> Exception:
    replacement = translated(error) or error
    if url and isinstance(replacement, AiotensorError):
        replacement.url = redact(url)
    return replacement
