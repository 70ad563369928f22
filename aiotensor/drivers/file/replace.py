"""Publishing a finished temporary file in one atomic step. Run these functions in a worker."""

import errno
import fcntl
import os
import stat
from contextlib import ExitStack

from aiotensor.core.errors import AccessError, TransportError
from aiotensor.drivers.base import check_conditions


def version_of(status: os.stat_result) -> str:
    """Return a version that changes when the file is replaced or written to."""
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def check_destination(path: str, overwrite: bool) -> int | None:
    """Raise if a save may not replace `path`, so that it fails before it writes anything.

    Returns the permission bits of the existing file, or None if there is no file.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not overwrite:
        raise FileExistsError
    if not stat.S_ISREG(mode):
        raise AccessError("not a regular file, so a save will not replace it")
    if not os.access(path, os.W_OK):
        raise AccessError("the file is read-only")
    return stat.S_IMODE(mode)


def publish(temporary: str, path: str, overwrite: bool, if_version: str | None) -> bool:
    """Move `temporary` to `path`, or raise if the write's conditions do not hold.

    Returns False, having changed nothing, if the destination is locked or has just been replaced
    by another save. The caller should then try again.
    """
    if not overwrite:
        os.link(temporary, path)  # unlike a rename, a link fails if the name is taken
        os.unlink(temporary)
        return True
    with ExitStack() as cleanup:
        # Every save locks the file that it replaces. Otherwise one save could publish between
        # another save's version check and its rename.
        version = None
        try:
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            cleanup.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough to unlock, because a forked child would still hold the lock.
            cleanup.callback(fcntl.flock, fd, fcntl.LOCK_UN)
            version = version_of(os.fstat(fd))
            if version != version_of(os.stat(path)):  # the file changed before it was locked
                return False
        except BlockingIOError:
            return False
        except OSError as error:
            # There is no file to lock, or it cannot be locked. Only `if_version` needs the lock.
            if if_version is not None and not isinstance(error, FileNotFoundError):
                raise TransportError("this file system cannot replace conditionally") from error
        check_conditions(version, overwrite, if_version)
        os.replace(temporary, path)
    return True


def sync_folder(path: str) -> None:
    """Flush the folder that contains `path`, so that its new name survives a power failure."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync
            raise
    finally:
        os.close(folder)
