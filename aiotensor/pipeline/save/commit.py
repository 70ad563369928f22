"""Writes the files of a save in an order that makes the whole save all or nothing.

This is the commit protocol of `drivers.commit`, applied to a checkpoint of several files:

1. Check the destination for conflicts (`destination`).
2. Store a record that lists the save's files, so that none can be lost track of (`leftovers`).
3. Write any shards or data files, several at a time. Their names contain a random token, so they
   do not replace the files of an earlier save, and no reader knows of them yet.
4. Write the main file, which lists the others. Its commit is the commit of the save.
5. Act on the state of that commit, however the save has ended:

   - NOT_SENT: delete the new shards.
   - UNKNOWN: delete nothing, and leave the record for the next pruning save.
   - COMMITTED: with `prune`, delete the superseded shards and what earlier saves left. If the save
     was cancelled or failed after its commit, leave that to the next pruning save too.
6. Write the companion files, unless the format holds them itself (`companions`).

A failure to delete a file is logged, and does not fail the save. The one exception is an earlier
single file that would hide the new index from a load.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

from aiotensor.core import urls
from aiotensor.core.errors import AiotensorError, FormatError, WrongKeyError, error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.drivers.commit import SAVE_CLEAN_UP_SECONDS, Commit, State, clean_up
from aiotensor.format import registry, shards
from aiotensor.format.encoding import Encoder, OutputFiles
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.progress import ProgressCallback, progress_reporter
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.blocks import BLOCK_NBYTES, FileProducer, TensorSource
from aiotensor.pipeline.save.companions import FilesBeside
from aiotensor.pipeline.save.delta import DeltaBase, KeptCopy, open_base
from aiotensor.pipeline.save.destination import Destination
from aiotensor.pipeline.save.leftovers import Leftovers
from aiotensor.pipeline.save.objects import CloseInput, write_object
from aiotensor.pipeline.save.options import SaveOptions

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Receipt:
    """Describes a checkpoint that has been written. `save`, `convert` and `rekey` return one.

    Attributes:
        url: The URL of the file to load, without credentials or query. For a sharded checkpoint,
            this is the URL of its index.
        nbytes: The total size of the files that the call wrote, including shards, indexes and
            companion files.
        digest: `"blake3:<hex>"` for an `.aiot` checkpoint, and None for other formats. It equals
            `Checkpoint.digest`. If the checkpoint was saved with `checksum="blake3"`, pass it as
            `expect` to make a load refuse any other content.

    Example:
        ```python
        receipt = await aiotensor.save(state, "model.aiot", checksum="blake3")
        state = await aiotensor.load("model.aiot", expect=receipt.digest)
        ```
    """

    url: str
    nbytes: int
    digest: str | None


async def publish(
    location: Location,
    save_options: SaveOptions,
    source: TensorSource,
    *,
    serial: bool = False,
    close_input: CloseInput = None,
    kept: KeptCopy | None = None,
) -> Receipt:
    """Write the tensors of `source` as a checkpoint at `location`, and commit it.

    Set `serial` if the source can supply only one file at a time. `kept` spares a delta the
    fetching of its base.
    """
    format = save_options.format_for(location)
    settings = await save_options.settings_for(location)
    assert format.output
    files = {} if format is registry.NATIVE else settings.files
    beside = FilesBeside(
        location, files, overwrite=save_options.overwrite, durable=save_options.durable
    )
    await beside.check(reserved={settings.name, settings.name + shards.INDEX_SUFFIX})
    async with AsyncExitStack() as stack:
        base = None
        if save_options.base is not None:
            opening = open_base(location, os.fsdecode(save_options.base), save_options.key, kept)
            base = await stack.enter_async_context(opening)
            settings = replace(settings, base=base.index)
        with error_context(location.url):
            output = await location.resources.workers.run(format.output, source.tree, settings)
        publication = _Publication(location, save_options, source, output, base=base)
        receipt = await publication.run(serial, close_input)
    await beside.write("the weights were saved, but ")
    receipt = replace(receipt, nbytes=receipt.nbytes + sum(map(len, files.values())))
    _log.info("saved %s: %d bytes", urls.redact(receipt.url), receipt.nbytes)
    return receipt


async def announce_shard(location: Location, name: str) -> None:
    """Record a shard that a rank is about to write beside the index at `location`.

    If `publish_index` is never reached, a later pruning save can then find the shard.
    """
    await Leftovers(location.store, location.url, [name]).store_record()


async def publish_index(
    location: Location,
    save_options: SaveOptions,
    source: TensorSource,
    index: Encoder,
    shard_names: Sequence[str],
) -> Receipt:
    """Commit shards that have already been written, by writing the index that lists them.

    A distributed save uses this after each rank has written its shard. If the commit fails, the
    shards are rolled back like those of any other save.
    """
    output = OutputFiles.single(index)
    return await _Publication(location, save_options, source, output, shard_names).run()


class _Publication:
    """One attempt to write and commit the files of a save. The shards `adopted` already exist."""

    def __init__(
        self,
        location: Location,
        save_options: SaveOptions,
        source: TensorSource,
        output: OutputFiles,
        adopted: Sequence[str] = (),
        base: DeltaBase | None = None,
    ) -> None:
        self._base = base
        self._location = location
        self._save_options = save_options
        self._source = source
        self._output = output
        self._adopted = adopted
        self._destination = Destination(location, save_options, output.suffix)
        self._shards = output.others  # data files are treated like shards
        try:
            self._shard_commits = {
                name: Commit(location.store.sibling(location.url, name)) for name in self._shards
            }
        except FormatError as error:  # a file object has no siblings, so the arguments are wrong
            raise ValueError(*error.args) from None
        self._started = list(adopted)
        """The shards whose writes have begun."""
        names = [*adopted, *self._shards]
        self._commit = Commit(self._destination.url, needs_fence=bool(names))
        needed = base.file_names if base else set()
        self._leftovers = Leftovers(location.store, self._destination.url, names, needed)
        self._is_pruned = False

    async def run(self, serial: bool = False, close_input: CloseInput = None) -> Receipt:
        if self._commit.needs_fence or self._save_options.prune:
            try:
                async with self._leftovers.renewed():
                    main = await self._write_files(serial, close_input)
                    if self._save_options.prune:
                        await self._prune()
            finally:
                try:
                    await clean_up(self._settle, SAVE_CLEAN_UP_SECONDS)
                finally:
                    self._leftovers.mark_ended()
        else:  # there is one file, and the driver cleans up after it
            main = await self._write_files(serial, close_input)
        nbytes = main.size + sum(encoder.size for encoder in self._shards.values())
        return Receipt(urls.without_secrets(self._commit.url), nbytes, main.digest)

    async def _write_files(self, serial: bool, close_input: CloseInput) -> Encoder:
        """Write the shards and commit the main file. Returns the main file's encoder."""
        save_options, workers = self._save_options, self._location.resources.workers
        if self._adopted:
            await self._leftovers.adopt()
        superseded = await self._destination.check(has_shards=bool(self._shards))
        # An index may hold the digests of its shards, so it is laid out after they are written.
        main = None if self._shards else await workers.run(self._output.main)
        encoders = [main] if main else self._shards.values()
        total = await workers.run(_data_nbytes, encoders)
        async with progress_reporter(save_options.progress, total, workers) as advance:
            if self._shards:
                await self._leftovers.store_record(overwrite=save_options.overwrite)
                await self._write_shards(advance, serial)
            with error_context(self._commit.url):
                main = main or await workers.run(self._output.main)
            if self._commit.needs_fence or save_options.prune:
                await self._prepare_commit(superseded)
            await self._write(
                self._commit, main, advance, overwrite=save_options.overwrite, close=close_input
            )
        return main

    async def _prepare_commit(self, superseded: set[str]) -> None:
        await self._leftovers.announce_commit(superseded)
        if self._save_options.prune:
            await self._leftovers.find_ended_saves()
            # Another save may have committed meanwhile. If it used another key, its shards stay.
            with suppress(WrongKeyError):
                superseded = await self._destination.check(has_shards=bool(self._shards))
                await self._leftovers.announce_commit(superseded)
        await self._leftovers.check_not_swept()

    async def _prune(self) -> None:
        destination = self._destination
        try:
            await destination.remove_alternate()  # an index must go before the files that it lists
            self._is_pruned = await self._leftovers.prune(
                destination.names_in_use, replaced_an_index=destination.was_taken
            )
        except AiotensorError as error:
            if destination.is_hidden:
                error.args = (f"still hides the index that was saved beside it: {error.args[0]}",)
                raise
            _log.warning("could not prune: %s", str(error))

    async def _settle(self) -> None:
        """Do what the state of the commit allows."""
        state = self._commit.state
        if state is State.NOT_SENT:
            unsure = [name for name, c in self._shard_commits.items() if c.state is State.UNKNOWN]
            await self._leftovers.roll_back(self._started, may_appear=unsure)
        elif state is State.COMMITTED and (self._is_pruned or not self._save_options.prune):
            await self._leftovers.finish()
        else:
            await self._leftovers.leave(state)

    async def _write_shards(self, advance: ProgressCallback, serial: bool) -> None:
        lanes = 1 if serial else self._lanes()

        async def write_shard(name: str) -> None:
            self._started.append(name)
            commit, encoder = self._shard_commits[name], self._shards[name]
            await self._write(commit, encoder, advance, overwrite=True, num_writes=lanes)

        await map_concurrently(list(self._shards), write_shard, lanes)

    def _lanes(self) -> int:
        """Return how many shards to write at a time.

        A write to a stalled store keeps its leases. So the writes together stay within half of the
        budget, as a single write does, and other calls can go on.
        """
        resources = self._location.resources
        largest = max(encoder.size for encoder in self._shards.values())
        # A write should have room for a block for each worker and one more. A small file needs
        # less: its own size, and as much again for the cipher's headroom.
        per_write = min(
            (resources.workers.limit + 1) * BLOCK_NBYTES,
            resources.budget.cost(2 * largest, allocate_pageable),
        )
        affordable = resources.budget.limit // 2 // per_write
        return max(1, min(self._location.store.concurrency, affordable, len(self._shards)))

    async def _write(
        self,
        commit: Commit,
        encoder: Encoder,
        advance: ProgressCallback,
        *,
        overwrite: bool,
        num_writes: int = 1,
        close: CloseInput = None,
    ) -> None:
        producer = FileProducer(encoder, self._location.resources, num_writes, self._base)
        await write_object(
            self._location,
            commit.url,
            producer.whole_file(self._source, advance),
            size=encoder.size,
            overwrite=overwrite,
            durable=self._save_options.durable,
            commit=commit,
            close_input=close,
            is_exact=not encoder.is_coded,
        )


def _data_nbytes(encoders: Iterable[Encoder]) -> int:
    """Return the total size of the tensors in these files."""
    return sum(entry.nbytes for encoder in encoders for _, entry in encoder.placements)
