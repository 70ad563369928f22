"""`save`."""

import logging
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

from aiotensor._client import access
from aiotensor._errors import blaming
from aiotensor._options import URL, AnyClient, StorageOptions, checked_metadata
from aiotensor._tracebacks import forgetful
from aiotensor._urls import path_of, redact
from aiotensor.drivers.options import check_flags
from aiotensor.format import registry
from aiotensor.format.checksums import XXH3
from aiotensor.pipeline import caller
from aiotensor.pipeline.progress import Progress, check_progress, reporting
from aiotensor.pipeline.saving import Saving

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Receipt:
    url: str
    """Without credentials or query."""
    nbytes: int
    """The size of what was stored."""
    digest: str | None
    """What `Checkpoint.digest` will be."""


@forgetful
async def save(
    state: object,
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Receipt:
    """Store a tree of tensors and plain values, all or nothing.

    What cannot be stored is refused, by its path, before anything is written. A save that fails,
    is cancelled or is killed leaves what was at `url` as it was. The tensors must not be changed
    until it returns; `SourceChangedError` reports the changes that torch keeps count of.

        receipt = await aiotensor.save(model.state_dict(), "model.aiot")
    """
    check_flags(overwrite=overwrite, durable=durable)
    check_progress(progress)
    metadata = checked_metadata(metadata)
    origin = caller.current()
    async with access(url, client, storage_options) as way:
        way.store.check_writable(way.url)
        encoder_for = registry.for_writing(path_of(way.url), format).encoder
        workers, budget = way.resources.workers, way.resources.budget

        def prepare() -> Saving:
            from aiotensor.pipeline.state import State  # imports torch, so only in a worker

            held = State(state, origin)
            return Saving(held, encoder_for(held.tree, metadata, XXH3), XXH3, way.resources)

        with blaming(way.url):
            saving = await workers.run(prepare)
        room = way.store.room_for_writing(saving.size, budget.limit // 2)
        async with (
            budget.room(room, waits=True),
            reporting(progress, saving.data_nbytes, workers) as advance,
            aclosing(saving.chunks(advance)) as chunks,
        ):
            await way.store.write(
                way.url,
                chunks,
                size=saving.size,
                overwrite=overwrite,
                durable=durable,
                room_nbytes=room,
            )
        _log.info("saved %s: %d bytes", redact(way.url), saving.size)
        return Receipt(redact(way.url), saving.size, saving.digest)
