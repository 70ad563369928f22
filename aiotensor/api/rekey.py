"""`rekey`, which changes the keys that open an encrypted file.

The data and the index are encrypted under a random file key. The caller's keys only wrap that file
key, in key slots near the end of the file. So `rekey` copies the data and the index unchanged, and
writes new slots and a new trailer after them.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import FormatError, WrongKeyError, error_context
from aiotensor.core.urls import without_secrets
from aiotensor.drivers.base import Buffers
from aiotensor.drivers.store import Reader
from aiotensor.format.encoding import FileKey
from aiotensor.format.native import layout
from aiotensor.format.native import reader as native
from aiotensor.format.parsing import ObjectInfo, ParseSteps
from aiotensor.pipeline import prefetch
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.keys import Keys, checked_keys
from aiotensor.pipeline.open import ManifestLoader
from aiotensor.pipeline.progress import (
    Progress,
    ProgressCallback,
    check_progress,
    progress_reporter,
)
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.pipeline.save.objects import write_object


@with_option_docs
@public_call
async def rekey(
    url: URL,
    *,
    key: Keys,
    new_key: Keys,
    durable: bool = True,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Receipt:
    """Replace the keys that open an encrypted .aiot file.

    Afterwards, only `new_key` opens the file. The whole object is rewritten, all or nothing, but
    the ciphertext is copied without being decrypted or checked, and the digest stays the same. For
    a sharded checkpoint, only the index is rewritten.

    The data is encrypted with a random file key, which does not change. Anyone who could open the
    file before may have kept that key. To lock them out, write a new copy with `save` or `convert`.

    Args:
        url: The encrypted checkpoint: a local path, or a URL on a store that can be written
            and that reports the versions of its objects.
        key: A key that opens the file: 32 bytes or their 64 hexadecimal digits, a
            `Passphrase`, a `KeyProvider`, or a list of candidates.
        new_key: The key that will open the file. With a list of keys, any one of them will.

    Returns:
        A `Receipt` for the rewritten object.

    Raises:
        WrongKeyError: `key` does not open the file, or the file is not encrypted.
        SourceChangedError: Another save replaced the file meanwhile. That save is kept.
        FormatError: The file is not an .aiot file.
        IntegrityError: The index or the key slots are damaged.
        NotFoundError, AccessError, TransportError: The store has no such object, refused
            the operation, or failed.
        TypeError, ValueError: An argument is wrong, or the store does not report versions.

    Example:
        old_key, new_key = aiotensor.generate_key(), aiotensor.generate_key()
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot", key=old_key)
        await aiotensor.rekey("model.aiot", key=old_key, new_key=new_key)
        state = await aiotensor.load("model.aiot", key=new_key)
    """
    check_flags(durable=durable)
    check_progress(progress)
    keys, new_keys = checked_keys(key), checked_keys(new_key, "new_key")
    if not new_keys:
        raise ValueError("rekey needs a new_key; convert can remove the encryption")
    async with (
        locate(url, client, storage_options) as location,
        aclosing(ManifestLoader(location.store, location.resources, keys)) as loader,
    ):
        location.store.check_writable(location.url)
        resources = location.resources
        with error_context(location.url):
            reader = await loader.open_main_file(location.url)
            if reader.source.version is None:
                raise ValueError("rekey needs a store that tells the versions of an object apart")
            envelope = await loader.run_parser("", reader, _open_envelope)
            file_key = await resources.keyring.file_key_for(new_keys, envelope.key)
            ending, digest = await resources.workers.run(_new_ending, envelope, file_key)
        size = envelope.index_offset + len(ending)
        async with progress_reporter(progress, envelope.index_offset, resources.workers) as advance:
            await write_object(
                location,
                reader.url,
                _rewritten_chunks(reader, envelope.index_offset, ending, resources, advance),
                size=size,
                overwrite=True,
                durable=durable,
                if_version=reader.source.version,
                close_input=loader.aclose,
            )
        return Receipt(without_secrets(reader.url), size, digest)


def _open_envelope(stored: ObjectInfo) -> ParseSteps[native.Envelope]:
    """Read the index and the key slots of a file, which must be an encrypted .aiot file."""
    if not native.looks_like(stored.head):
        raise FormatError("only an .aiot file has key slots")
    envelope = yield from native.open_envelope(stored)
    if envelope.key is None:
        raise WrongKeyError("the file is not encrypted; convert can encrypt it")
    return envelope


def _new_ending(envelope: native.Envelope, file_key: FileKey) -> tuple[bytes, str]:
    """Return the bytes that follow the data (index, key slots, trailer), and the digest."""
    from aiotensor.format.native import encryption

    index = envelope.stored_index
    ending = layout.ending(envelope.index_offset, index, encryption.key_block(file_key))
    return bytes(index) + ending, native.unwrap_index(envelope.plain_index)[1]


@dataclass
class _RangeRead:
    """A job for `prefetch.fill_in_order` that reads `lease_nbytes` bytes from `offset`."""

    reader: Reader
    offset: int
    lease_nbytes: int

    async def wait_ready(self) -> None:
        """A read has no input to wait for."""

    async def fill(self, buffer: memoryview) -> memoryview:
        await self.reader.read_into(buffer[: self.lease_nbytes], self.offset)
        return buffer[: self.lease_nbytes]


async def _rewritten_chunks(
    reader: Reader, nbytes: int, ending: bytes, resources: Resources, advance: ProgressCallback
) -> AsyncGenerator[Buffers]:
    """Yield the first `nbytes` bytes of the stored file, and then the new ending."""
    store = reader.store
    read_nbytes = resources.batch_nbytes(store.request_nbytes, 2 * store.concurrency)
    reads = [
        _RangeRead(reader, offset, min(read_nbytes, nbytes - offset))
        for offset in range(0, nbytes, read_nbytes)
    ]
    filled = prefetch.fill_in_order(reads, resources.budget, allocate_pageable, store.concurrency)
    async with aclosing(filled):
        async for group in filled:
            yield [chunk for _, chunk in group]
            advance(sum(len(chunk) for _, chunk in group))
    yield memoryview(ending)
