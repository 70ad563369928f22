"""Stops an exception that the application stores from keeping tensors and keys alive.

A traceback refers to every frame that the exception passed through, and so to all their local
variables. The public calls are decorated to clear aiotensor's own frames before they raise.

Clearing a frame does not clear its function's closure. A nested function that can raise must
therefore not close over a buffer: pass the buffer as an argument instead.
"""

import gc
import sys
import traceback
from contextlib import suppress

# Libraries that aiotensor calls with buffers or keys. A frame of one of these is cleared if its
# nearest caller outside these libraries is aiotensor, and is kept if that is the application.
_LIBRARIES = sys.stdlib_module_names | {
    *("aiobotocore", "aiofiles", "aiohttp", "botocore", "cryptography"),
    *("fsspec", "nacl", "numpy", "redis", "torch", "uvloop"),
}


def is_raised_by_aiotensor(error: BaseException) -> bool:
    """Return False if the error came from or through the application's own code."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "importlib":  # any package may run below an import
            break
        if package != "aiotensor" and package not in _LIBRARIES:
            return False
    return True


def clear_frames(error: BaseException, *, up_to: BaseException | None = None) -> None:
    """Clear aiotensor's finished frames in the tracebacks of `error` and its causes.

    File names and line numbers stay. The frames of the application's own functions, such as a
    `transform` or a driver, keep their locals for debuggers and error reporters, and so do the
    library frames that those functions called. `up_to` is an exception that the application was
    already handling, which is left alone.
    """
    pending: list[tuple[BaseException | None, bool]] = [(error, True)]
    seen = {id(up_to), id(None)}
    while pending:
        exception, is_ours = pending.pop()
        if exception is None or id(exception) in seen:
            continue
        seen.add(id(exception))
        for frame, _ in traceback.walk_tb(exception.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _LIBRARIES:
                is_ours = package == "aiotensor"
            # Before Python 3.13, clearing a suspended frame closes its coroutine. The garbage
            # collector tracks only finished frames, so `is_tracked` tells the two kinds apart.
            if is_ours and gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
        pending += [(exception.__cause__, is_ours), (exception.__context__, is_ours)]
