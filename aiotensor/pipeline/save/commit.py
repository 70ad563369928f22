"""Writes the files of a save in an order that makes the whole save all or nothing.

A driver writes one object atomically, but a checkpoint may have several. `publish` therefore:

1. Checks the destination for conflicts, and notes the files that the save will supersede.
2. Writes any shards or data files, several at a time. Their names contain a random token, so they
   do not replace the files of an earlier save, and no reader knows of them yet.
3. Writes the main file, which lists the others. This one write is the commit.
4. Deletes the superseded files, if `prune` is set.

Invariants:

- Until the commit, readers see the earlier checkpoint, complete. Nothing of it is deleted before
  the commit has succeeded.
- A failed or cancelled save deletes the shards that it wrote, but only if it is sure that they were
  not committed. A write can take effect and still report an error, so the main file is read back
  first. In case of doubt the shards stay: unused files do less harm than missing ones.
- A failure to delete a file is logged, and does not fail the save.

A safetensors checkpoint has two forms with different URLs: the single file `x.safetensors`, and
shards listed in `x.safetensors.index.json`. A load of `x.safetensors` prefers the single file. So a
save in one form also looks for the *alternate* form, which could hide it or be left behind stale.
"""

import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    AlreadyExistsError,
    FormatError,
    NotFoundError,
    WrongKeyError,
    already_exists,
    error_context,
)
from aiotensor.core.tasks import map_concurrently, run_shielded
from aiotensor.drivers.base import Buffers
from aiotensor.format import shards
from aiotensor.format.encoding import Encoder, OutputFiles
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.open import ManifestLoader
from aiotensor.pipeline.progress import ProgressCallback, progress_reporter
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.blocks import BLOCK_NBYTES, FileProducer, TensorSource
from aiotensor.pipeline.save.options import SaveOptions

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Receipt:
    """Describes a checkpoint that has been written. `save`, `convert` and `rekey` return one.

    Attributes:
        url: The URL of the file to load, without credentials or query. For a sharded checkpoint,
            this is the URL of its index.
        nbytes: The total size of the files that the call wrote, including shards and indexes.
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


async def write_object(
    location: Location,
    url: str,
    buffers: AsyncGenerator[Buffers],
    *,
    size: int | None,
    overwrite: bool,
    durable: bool,
    if_version: str | None = None,
) -> None:
    """Write `buffers` as one object, atomically, and close the generator.

    Memory that the driver needs for its own buffers is reserved from the budget meanwhile. `size`
    is None if the application supplies the data as it goes. With `if_version`, the write replaces
    only that version of the object.
    """
    budget = location.resources.budget
    with error_context(url):
        buffer_nbytes = location.store.write_buffer_nbytes(size, budget.limit // 2)
    async with budget.reserve(buffer_nbytes, may_wait=size is not None), aclosing(buffers):
        await location.store.write(
            url,
            buffers,
            size=size,
            overwrite=overwrite,
            durable=durable,
            if_version=if_version,
            buffer_nbytes=buffer_nbytes,
        )


async def publish(
    location: Location, save_options: SaveOptions, source: TensorSource, *, serial: bool = False
) -> Receipt:
    """Write the tensors of `source` as a checkpoint at `location`, and commit it.

    Set `serial` if the source can supply only one file at a time.
    """
    format = save_options.format_for(location)
    settings = await save_options.settings_for(location)
    assert format.output
    with error_context(location.url):
        output = await location.resources.workers.run(format.output, source.tree, settings)
    receipt = await _Publication(location, save_options, source, output).run(serial=serial)
    _log.info("saved %s: %d bytes", receipt.url, receipt.nbytes)
    return receipt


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
    written = [location.store.sibling(location.url, name) for name in shard_names]
    publication = _Publication(location, save_options, source, OutputFiles.single(index))
    return await publication.run(written)


class _Publication:
    """One attempt to write and commit the files of a save."""

    def __init__(
        self,
        location: Location,
        save_options: SaveOptions,
        source: TensorSource,
        output: OutputFiles,
    ) -> None:
        self._location = location
        self._save_options = save_options
        self._source = source
        self._output = output
        # `_url` is where the main file goes. `_alternate_url` is where the main file of the other
        # form (single file or shard index) would be, if the format has two forms.
        self._url, self._alternate_url = location.url, None
        if urls.path_of(location.url).endswith(shards.INDEX_SUFFIX):
            if not output.suffix:
                raise ValueError("a shard index needs max_shard_bytes, and the format safetensors")
        elif output.suffix:
            self._url, self._alternate_url = (
                urls.with_name_suffix(location.url, output.suffix),
                location.url,
            )
        elif urls.path_of(location.url).endswith(".safetensors") and location.store.has_folders:
            self._alternate_url = urls.with_name_suffix(location.url, shards.INDEX_SUFFIX)
        try:
            # Every file but the main one, by URL. Data files are treated like shards.
            self._shards = {
                location.store.sibling(location.url, name): encoder
                for name, encoder in output.others.items()
            }
        except FormatError as error:  # a file object has no siblings, so the arguments are wrong
            raise ValueError(*error.args) from None

    async def run(self, written: Sequence[str] = (), *, serial: bool = False) -> Receipt:
        """Write and commit the files. `written` are the URLs of shards that already exist."""
        save_options, workers = self._save_options, self._location.resources.workers
        superseded = await self._check_destination()
        # An index may hold the digests of its shards, so it is laid out after they are written.
        main = None if self._shards else await workers.run(self._output.main)
        encoders = [main] if main else self._shards.values()
        total = await workers.run(_data_nbytes, encoders)
        started = list(written)
        try:
            async with progress_reporter(save_options.progress, total, workers) as advance:
                if self._shards:
                    await self._write_shards(started, advance, serial)
                with error_context(self._url):
                    main = main or await workers.run(self._output.main)
                await self._write(self._url, main, advance, overwrite=save_options.overwrite)
        except BaseException as error:
            if started:
                may_be_committed = main is not None and not isinstance(error, AlreadyExistsError)
                await run_shielded(self._roll_back(started, may_be_committed))
            raise
        if self._alternate_url in superseded:  # an index must go before the files that it lists
            await self._delete([self._alternate_url])
        await self._delete([url for url in superseded if url != self._alternate_url])
        nbytes = main.size + sum(encoder.size for encoder in self._shards.values())
        return Receipt(urls.redact(self._url), nbytes, main.digest)

    async def _write_shards(
        self, started: list[str], advance: ProgressCallback, serial: bool
    ) -> None:
        """Write the shards, and add the URL of each to `started` before its write begins."""
        lanes = 1 if serial else self._lanes()

        async def write_shard(url: str) -> None:
            started.append(url)
            await self._write(url, self._shards[url], advance, overwrite=True, num_writes=lanes)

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
        url: str,
        encoder: Encoder,
        advance: ProgressCallback,
        *,
        overwrite: bool,
        num_writes: int = 1,
    ) -> None:
        producer = FileProducer(encoder, self._location.resources, num_writes)
        buffers = producer.whole_file(self._source, advance)
        durable = self._save_options.durable
        await write_object(
            self._location, url, buffers, size=encoder.size, overwrite=overwrite, durable=durable
        )

    async def _check_destination(self) -> list[str]:
        """Raise if the destination conflicts with this save, or return the URLs to prune."""
        save_options, superseded = self._save_options, []
        # The driver enforces `overwrite` at the commit. Checking here too saves writing the shards.
        if save_options.prune or (self._shards and not save_options.overwrite):
            will_prune = save_options.prune and save_options.overwrite
            files = await self._files_of(self._url, list_files=will_prune)
            if files is not None and not save_options.overwrite:
                with error_context(self._url):
                    raise already_exists()
            superseded += files or []
        files = await self._files_of_alternate()
        if self._alternate_url and files is not None:
            # An index that lists only the file being saved stays correct, so it is no conflict.
            lists_only_this_file = files == [self._location.store.sibling(self._url, self._name)]
            if not (save_options.overwrite and (save_options.prune or lists_only_this_file)):
                with error_context(self._alternate_url):
                    raise AlreadyExistsError(
                        "is an earlier save of this name; prune=True replaces it"
                    )
            if save_options.prune:
                superseded += [self._alternate_url, *files]
        if superseded:  # an old index may list a file that this save writes, which must stay
            new_files = {self._location.store.sibling(self._url, self._name), *self._shards}
            superseded = [url for url in superseded if url not in new_files]
        return superseded

    @property
    def _name(self) -> str:
        return urls.name_of(self._url)

    async def _files_of_alternate(self) -> list[str] | None:
        """Return `_files_of` the alternate form, or None if it is absent or may not be read."""
        with suppress(AccessError):  # credentials may allow writing but not reading
            return await self._files_of(self._alternate_url) if self._alternate_url else None
        return None

    async def _files_of(self, url: str, *, list_files: bool = True) -> list[str] | None:
        """Return the URLs of the files that the main file at `url` refers to.

        Returns None if nothing is stored at `url`. If `list_files` is False, only existence is
        checked, and the list is empty.
        """
        store = self._location.store
        async with aclosing(
            ManifestLoader(store, self._location.resources, self._save_options.keys_for_pruning)
        ) as loader:
            try:
                reader = await loader.open_object(url)
            except NotFoundError:
                return None
            try:
                names = await loader.referenced_names(reader) if list_files else ()
            except FormatError:  # the object is not a checkpoint, so it has no shards
                return []
            except WrongKeyError as error:
                error.args = ("prune has to open the file that is there, and no key given does",)
                raise
            return [store.sibling(url, name) for name in names]

    async def _roll_back(self, file_urls: list[str], may_be_committed: bool) -> None:
        """Delete this save's shards, unless the main file in the store turns out to list them."""
        with suppress(AiotensorError):  # if the main file cannot be read, the shards stay
            if may_be_committed:
                committed = await self._files_of(self._url) or ()
                if file_urls[0] in committed:
                    return
            await self._delete(file_urls)

    async def _delete(self, file_urls: list[str]) -> None:
        """Delete the files, if the store can. A failure is logged rather than raised."""
        store = self._location.store

        async def delete(url: str) -> None:
            try:
                with suppress(NotFoundError):
                    await store.delete(url)
            except AiotensorError as error:
                _log.warning("could not delete %s", str(error))

        if file_urls and store.can_delete:
            await map_concurrently(file_urls, delete, store.concurrency)


def _data_nbytes(encoders: Iterable[Encoder]) -> int:
    """Return the total size of the tensors in these files."""
    return sum(entry.nbytes for encoder in encoders for _, entry in encoder.placements)
