"""Limits how many file descriptors the shards of open checkpoints hold, across the process.

A checkpoint may have more shards than the process may open files. A shard's file, or its entry in
the disk cache, stays open only if it gets a slot here. Otherwise it is opened for each read.
"""

import resource

_holders: set[object] = set()  # a set needs no lock, and a race costs at most a slot per thread


def take_slot(holder: object) -> bool:
    """Return True if `holder` may keep a descriptor open, until it calls `release_slot`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A mapped file takes a second descriptor, so a quarter still leaves half to the application.
    if limit != resource.RLIM_INFINITY and len(_holders) >= limit // 4:
        return False
    _holders.add(holder)
    return True


def release_slot(holder: object) -> None:
    """Free the slot of `holder`, if it has one."""
    _holders.discard(holder)
