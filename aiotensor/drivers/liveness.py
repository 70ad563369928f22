"""Tells whether the writer of a temporary file or of a save's record has ended.

A writer's ID names its machine and its process. On the same machine, the kernel knows whether that
process still runs, however long it has been silent. From anywhere else, which includes another
container, a writer counts as ended once it has given no sign of life for `LEASE_SECONDS`.
"""

import asyncio
import hashlib
import os
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path

from aiotensor.core.errors import AiotensorError
from aiotensor.core.tasks import cancel_and_wait

# Far longer than clocks are off, and than the 15 minutes for which S3 accepts a signed request.
LEASE_SECONDS = 3600.0
RENEW_SECONDS = 300.0

WRITER_ID = r"([0-9a-f]{12})-([1-9]\d{0,8})-(\d+)-[0-9a-f]{12}"
"""The pattern of an ID: the machine, the process ID, the process's start, and a random part."""

_ended: deque[str] = deque(maxlen=10_000)


def new_writer_id() -> str:
    pid = os.getpid()
    machine, start = _identity(pid)
    return f"{machine}-{pid}-{start}-{secrets.token_hex(6)}"


def mark_ended(writer_id: str) -> None:
    """Remember that one of this process's writers has ended, in case the store was not told."""
    _ended.append(writer_id)


def has_ended(writer_id: str, renewed: float) -> bool:
    """Return whether a writer has ended. `renewed` is the time of its last sign of life."""
    if writer_id in _ended:
        return True
    match = re.fullmatch(WRITER_ID, writer_id)
    if match and match[1] == _identity(os.getpid())[0]:
        pid = int(match[2])
        try:
            os.kill(pid, 0)  # sends nothing, and only checks that the process exists
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
        with suppress(OSError):  # /proc may hide the processes of other users
            state, start = _state_and_start(pid)
            return state == "Z" or start != match[3]  # dead but not reaped, or the ID was reused
    return is_past_lease(renewed)


def is_past_lease(renewed: float) -> bool:
    return time.time() - renewed > LEASE_SECONDS


@asynccontextmanager
async def renewing(renew: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Call `renew` every `RENEW_SECONDS` for the length of the block, and ignore its failures."""

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(AiotensorError, OSError):
                await renew()

    task = asyncio.create_task(keep_renewing())
    try:
        yield
    finally:
        await cancel_and_wait([task])


@cache  # by process ID, because a forked child has another start
def _identity(pid: int) -> tuple[str, str]:
    """Return a name for the set of processes that share this one's IDs, and this one's start."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):  # otherwise /proc shows another namespace
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            machine = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.uname().nodename!a}"
            return hashlib.sha256(machine.encode()).hexdigest()[:12], _state_and_start(pid)[1]
    return secrets.token_hex(6), "0"  # matches no other process, so only the lease applies


def _state_and_start(pid: int) -> tuple[str, str]:
    """Return the fields `state` and `starttime` of proc_pid_stat(5)."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
