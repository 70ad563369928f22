"""`rekey`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import FormatError, WrongKeyError, error_context
from aiotensor.core.tracebacks import clears_frames
from aiotensor.core.urls import redact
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
from aiotensor.pipeline.save.commit import Receipt, write_object


@clears_frames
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
    """Replace the key slots of an encrypted file: afterwards `new_key`, and only it, opens it.

    The object is rewritten with the same ciphertext, and its digest stays. If another save
    replaces it meanwhile, that one stands and this raises `SourceChangedError`. Whoever could
    open the file before may have kept its data key; only a fresh save or `convert` changes that.

        await aiotensor.rekey("model.aiot", key=old, new_key=[new, recovery])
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
            reader = await loader.find(location.url)
            if reader.source.version is None:
                raise ValueError("rekey needs a store that tells the versions of an object apart")
            envelope = await loader.run("", reader, _open_envelope)
            file_key = await resources.keyring.file_key_for(new_keys, envelope.key)
            ending, digest = await resources.workers.run(_new_ending, envelope, file_key)
        size = envelope.index_offset + len(ending)
        async with progress_reporter(progress, envelope.index_offset, resources.workers) as advance:
            await write_object(
                location,
                reader.url,
                _copied(reader, envelope.index_offset, ending, resources, advance),
                size=size,
                overwrite=True,
                durable=durable,
                if_version=reader.source.version,
            )
        return Receipt(redact(reader.url), size, digest)


def _open_envelope(stored: ObjectInfo) -> ParseSteps[native.Envelope]:
    if not native.looks_like(stored.head):
        raise FormatError("only an .aiot file has key slots")
    envelope = yield from native.open_envelope(stored)
    if envelope.key is None:
        raise WrongKeyError("the file is not encrypted; convert can encrypt it")
    return envelope


def _new_ending(envelope: native.Envelope, file_key: FileKey) -> tuple[bytes, str]:
    from aiotensor.format.native import encryption

    index = envelope.stored_index
    ending = layout.ending(envelope.index_offset, index, encryption.key_block(file_key))
    return bytes(index) + ending, layout.digest_of(envelope.plain_index)


@dataclass
class _Range:
    reader: Reader
    offset: int
    lease_nbytes: int

    async def ready(self) -> None:
        pass

    async def fill(self, buffer: memoryview) -> memoryview:
        await self.reader.read_into(buffer[: self.lease_nbytes], self.offset)
        return buffer[: self.lease_nbytes]


async def _copied(
    reader: Reader, nbytes: int, ending: bytes, resources: Resources, advance: ProgressCallback
) -> AsyncGenerator[memoryview]:
    store = reader.store
    step = resources.batch_nbytes(store.request_nbytes, 2 * store.concurrency)
    ranges = [_Range(reader, at, min(step, nbytes - at)) for at in range(0, nbytes, step)]
    filled = prefetch.in_order(ranges, resources.budget, allocate_pageable, store.concurrency)
    async with aclosing(filled):
        async for _, chunk in filled:
            yield chunk
            advance(len(chunk))
    yield memoryview(ending)
