"""Putting a finished file in the place of another, in one step. All of it blocks."""

import errno
import fcntl
import os
import stat
from contextlib import ExitStack

from aiotensor.core.errors import AccessError, TransportError
from aiotensor.drivers.base import check_conditions


def version_of(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def mode_to_keep(path: str, overwrite: bool) -> int | None:
    """Refuse early what cannot be replaced; give the mode of the file that will be."""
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
    """False if another save is publishing just now."""
    if not overwrite:
        os.link(temporary, path)  # unlike a rename, fails if the name is taken
        os.unlink(temporary)
        return True
    with ExitStack() as cleanup:
        # Saves lock the file that they replace, so that none slips between another's check of
        # its version and the rename.
        version = None
        try:
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            cleanup.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # a forked child shares the lock
            version = version_of(os.fstat(fd))
            if version != version_of(os.stat(path)):
                return False
        except BlockingIOError:
            return False
        except OSError as error:
            if if_version is not None and not isinstance(error, FileNotFoundError):
                raise TransportError("this file system cannot replace conditionally") from error
        check_conditions(version, overwrite, if_version)
        os.replace(temporary, path)
    return True


def sync_folder(path: str) -> None:
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync
            raise
    finally:
        os.close(folder)
