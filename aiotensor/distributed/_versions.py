"""Decides whether the ranks have opened the same checkpoint.

Usually a verified digest, or else the URL and the store's version, settles it. But each node may
have its own copy of a local file, and copies differ in their inode numbers, their times and perhaps
their paths. Only their bytes can show that they are the same, so each rank then hashes its files.
Remote objects are not compared in this way, because every rank would have to download them whole.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from aiotensor.core.tasks import map_concurrently
from aiotensor.drivers.store import Reader
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.load.session import ContentId, ReadSession, is_one_version
from aiotensor.pipeline.resources import Resources

_BLOCK_NBYTES = 4 << 20  # the same on every rank, whatever its budget, because hashes depend on it


class OpenedVersion(NamedTuple):
    """What a rank tells the others about the checkpoint that it has opened."""

    identity: ContentId
    outline: ContentId | None
    """The digest and the file sizes, which copies share. None if the checkpoint is not local."""

    @classmethod
    def of(cls, session: ReadSession) -> "OpenedVersion":
        is_local = session.opened.store.is_local
        return cls(session.identity(), _identify(session, {}) if is_local else None)


def needs_hashing(versions: Sequence[OpenedVersion]) -> bool:
    """Return True if the ranks have opened different files that may be copies of one another."""
    if is_one_version(version.identity for version in versions):
        return False
    outlines = [version.outline for version in versions if version.outline]
    return len(outlines) == len(versions) and is_one_version(outlines)


async def identify_by_content(session: ReadSession) -> ContentId:
    """Read the checkpoint's open files whole, and return an identity that copies share."""
    hashes = {
        name: await _hash_file(reader, session.resources)
        for name, reader in _unpinned_files(session).items()
    }
    return _identify(session, hashes)


def _unpinned_files(session: ReadSession) -> dict[str, Reader]:
    """Return the open files, except the shards whose digests are in the main file."""
    opened = session.opened
    return {
        name: file for name, file in opened.readers.items() if name not in opened.manifest.shards
    }


def _identify(session: ReadSession, hashes: dict[str, str]) -> ContentId:
    files = tuple(
        (name, reader.source.size, hashes.get(name))
        for name, reader in _unpinned_files(session).items()
    )
    return ContentId(session.opened.manifest.digest, bool(hashes), files)


async def _hash_file(reader: Reader, resources: Resources) -> str:
    offsets = range(0, reader.source.size, _BLOCK_NBYTES)
    lanes = max(1, min(reader.store.concurrency, resources.max_transfer_nbytes // _BLOCK_NBYTES))
    digests = await map_concurrently(offsets, partial(_hash_block, reader, resources), lanes)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


async def _hash_block(reader: Reader, resources: Resources, offset: int) -> bytes:
    nbytes = min(_BLOCK_NBYTES, reader.source.size - offset)
    lease = await resources.budget.lease(nbytes, allocate_pageable)
    try:
        assert lease.buffer is not None
        block = lease.buffer[:nbytes]
        await reader.read_into(block, offset)
        return await resources.bulk_workers.run(xxhash.xxh3_128_digest, block)
    finally:
        resources.budget.release(lease)
