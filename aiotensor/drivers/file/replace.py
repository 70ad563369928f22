"""Writes a temporary file, and publishes it in one atomic step. Run all of this in a worker.

The commit (see `drivers.commit`) is a rename, or a link if the destination must not exist. Two
details matter on NFS and FUSE:

- The file is closed before the commit, because `close` may be the first to report a failed write.
- The destination is not open during the commit. NFS moves an open file aside before it renames
  another over it, so the name would be missing for a moment.

A mount may lack any call. Those that the commit needs are tried on empty files before any data is
written. The others are left out where they are refused: chmod, fsync, unlink and the lock.
"""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from aiotensor.core.errors import AccessError, TransportError
from aiotensor.drivers import liveness
from aiotensor.drivers.base import check_conditions
from aiotensor.drivers.commit import Commit, State
from aiotensor.drivers.records import short_hash

_PREFIX = ".aiotensor-"
_TEMPORARY_NAME = re.compile(rf"\.aiotensor-(?P<writer>{liveness.WRITER_ID})(-[ab])?")
_LOCK_NAME = re.compile(r"\.aiotensor-lock-[0-9a-f]{16}")
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# How mounts say that they lack a call.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_REFUSED = {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.ENOLCK, errno.EMLINK}
_NEEDS = {
    "rename": "cannot rename a file, which a save needs in order to be all or nothing. Save to "
    "the store's own URL, such as s3://, or pass a file object that you have opened",
    "link": "cannot make a hard link, which overwrite=False needs in place of a rename. Leave "
    "that option out, or save to the store's own URL, such as s3://",
    "lock": "cannot lock a file, which rekey needs in order to replace it conditionally. Use "
    "convert with new_key",
}


def version_of(status: os.stat_result) -> str:
    """Return a version that changes when the file is replaced or written to."""
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


class Replacement:
    """One write. Call `create`, write to `fd`, call `close` and `publish`, then `discard`."""

    def __init__(self, commit: Commit, overwrite: bool, if_version: str | None) -> None:
        self.fd = -1
        self._commit = commit
        self._overwrite = overwrite
        self._if_version = if_version
        self._path = self._temporary = self._writer_id = ""
        self._names: set[str] = set()
        """The paths that this write may have created, and has not yet removed."""
        self._new_folders: list[str] = []

    def create(self, path: str, proven: set[tuple[str, str]]) -> None:
        """Raise if the commit cannot succeed, and otherwise open the temporary file.

        `proven` holds the folders and calls that are already known to work, and is added to.
        """
        # Follow a symbolic link and keep the file's mode, as an ordinary write would.
        self._path = os.path.realpath(path)
        mode = _check_destination(self._path, self._overwrite)
        folder = os.path.dirname(self._path)
        if not path.startswith("~"):  # which is a shell's home folder, and not one to create
            self._new_folders = _make_folders(folder)
        self._writer_id = liveness.new_writer_id()
        self._temporary = os.path.join(folder, _PREFIX + self._writer_id)
        need = "link" if not self._overwrite else "rename" if self._if_version is None else "lock"
        if (folder, need) not in proven:
            self._rehearse(need)
            proven.add((folder, need))
        # With the old mode from the start, a private file stays private even if chmod is refused.
        self.fd = self._create(self._temporary, 0o666 if mode is None else mode & 0o777 | 0o200)
        if mode is not None:
            with suppress(OSError):
                os.fchmod(self.fd, mode)

    def _create(self, path: str, mode: int = 0o666) -> int:
        self._names.add(path)
        return os.open(path, _CREATE, mode)

    def _rehearse(self, need: str) -> None:
        """Commit an empty file under another name, to find out whether the mount can."""
        source, target = f"{self._temporary}-a", f"{self._temporary}-b"
        fd = self._create(source)
        try:
            if need == "lock":
                with _needing("lock"):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(fd)
        self._names.add(target)
        with _needing("link" if need == "link" else "rename"):
            (os.link if need == "link" else os.rename)(source, target)
        self._remove_names()

    def renew(self) -> None:
        """Show that the writer is alive, although it may have had nothing to write for long."""
        os.utime(self._temporary)

    def close(self, durable: bool) -> None:
        """Close the temporary file, and raise if any of its data could not be stored."""
        if durable:
            with _unless_errno_in(_UNSUPPORTED):
                os.fsync(self.fd)
        fd, self.fd = self.fd, -1  # a descriptor is gone even if closing it fails
        os.close(fd)

    def publish(self) -> bool:
        """Move the temporary file to the destination, or raise if the conditions do not hold.

        Returns False, having changed nothing, if the destination is locked.
        """
        if not self._overwrite:
            self._send("link")  # unlike a rename, a link fails if the name is taken
            return True
        with ExitStack() as held:
            # Every save takes the lock. Otherwise one could publish between the version check and
            # the rename of another.
            version = None
            try:
                if self._if_version is not None or os.path.exists(self._path):
                    folder, name = os.path.split(self._path)
                    held.enter_context(_locked(f"{folder}/{_PREFIX}lock-{short_hash(name)}"))
                    version = _version_unless_locked(self._path)
            except BlockingIOError:
                return False
            except OSError:
                if self._if_version is not None:
                    with _needing("lock"):
                        raise
            check_conditions(version, True, self._if_version)
            self._send("rename")
        return True

    def _send(self, call: str) -> None:
        status = os.stat(self._temporary)
        self._commit.state = State.UNKNOWN
        try:
            (os.link if call == "link" else os.replace)(self._temporary, self._path)
        except OSError:
            # NFS repeats a request whose reply was lost, and then reports that the repeat failed.
            if not _is_file(self._path, status):
                with suppress(OSError):
                    if os.stat(self._temporary).st_nlink <= 1:
                        os.unlink(self._temporary)  # without it, the request can never succeed
                        self._commit.state = State.NOT_SENT
                with _needing(call, _UNSUPPORTED):
                    raise
        self._commit.state = State.COMMITTED
        if call == "rename":
            self._names.remove(self._temporary)

    def sync_folder(self) -> None:
        """Flush the destination's folder, so that the new name survives a power failure."""
        try:
            for path in (self._path, *self._new_folders):
                with _unless_errno_in({*_REFUSED, errno.EBADF, errno.EISDIR}):
                    folder = os.open(os.path.dirname(path), os.O_RDONLY)
                    try:
                        os.fsync(folder)
                    finally:
                        os.close(folder)
        except OSError as error:
            message = f"written, but its folder could not be flushed to disk: {error.strerror}"
            raise TransportError(message) from error

    @property
    def has_leftovers(self) -> bool:
        return bool(self._names)

    def discard(self) -> None:
        """Close and remove whatever is left."""
        if self.fd >= 0:
            with suppress(OSError):
                self.close(durable=False)
        self._remove_names()
        if self._names:
            liveness.mark_ended(self._writer_id)

    def _remove_names(self) -> None:
        for path in sorted(self._names):
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    os.unlink(path)
                self._names.remove(path)


def remove_abandoned(path: str) -> None:
    """Remove the temporary files and locks that ended writers left in the folder of `path`."""
    # If `path` is a link, the shards are written beside it, and the main file beside its target.
    for folder in {
        os.path.realpath(os.path.dirname(path)),
        os.path.dirname(os.path.realpath(path)),
    }:
        for name in os.listdir(folder):
            if not name.startswith(_PREFIX):
                continue
            found = os.path.join(folder, name)
            with suppress(OSError):  # it is in use, gone, or another user's
                if match := _TEMPORARY_NAME.fullmatch(name):
                    if liveness.has_ended(match["writer"], os.stat(found).st_mtime):
                        os.unlink(found)
                elif _LOCK_NAME.fullmatch(name):
                    with _locked(found):
                        pass


def _make_folders(folder: str) -> list[str]:
    """Create the absolute path `folder` with its parents, and return those that were missing."""
    missing = [folder]
    while not os.path.lexists(missing[-1]):
        missing.append(os.path.dirname(missing[-1]))
    missing.pop()
    if missing:
        os.makedirs(folder, exist_ok=True)
    return missing


def _check_destination(path: str, overwrite: bool) -> int | None:
    """Raise if a save may not replace `path`. Returns the file's permission bits, if it exists."""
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


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Hold a lock file, which exists only meanwhile. Raises `BlockingIOError` if it is taken."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    is_taken = False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_file(path, os.fstat(fd)):  # its last holder has just removed it
            raise BlockingIOError
        yield
    except BlockingIOError:
        is_taken = True
        raise
    finally:
        if not is_taken:
            with suppress(OSError):
                os.unlink(path)
        _unlock_and_close(fd)


def _version_unless_locked(path: str) -> str | None:
    """Return the file's version, or raise `BlockingIOError` if another program has locked it."""
    try:
        # Unlike stat, open makes NFS ask the server rather than its cache.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return version_of(os.fstat(fd))
    finally:
        _unlock_and_close(fd)


def _unlock_and_close(fd: int) -> None:
    # Closing is not enough to unlock, because a forked child would still hold the lock.
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)
    with suppress(OSError):
        os.close(fd)


def _is_file(path: str, status: os.stat_result) -> bool:
    """Return whether `path` names the file that `status` describes."""
    with suppress(OSError):
        return version_of(os.stat(path)) == version_of(status)
    return False


@contextmanager
def _needing(call: str, refusals: set[int] = _REFUSED) -> Iterator[None]:
    """If the mount refuses the call in the block, say what it is needed for and what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in refusals:
            raise
        raise TransportError(f"{error.strerror}: this file system {_NEEDS[call]}") from error


@contextmanager
def _unless_errno_in(ignored: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in ignored:
            raise
