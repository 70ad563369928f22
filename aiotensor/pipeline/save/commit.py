"""Writing the files of a save, so that the last one commits them all."""

import logging
from collections.abc import AsyncGenerator, Sequence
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
from aiotensor.core.tasks import run_shielded
from aiotensor.format import shards
from aiotensor.format.encoding import Encoder, OutputFiles
from aiotensor.pipeline.open import ManifestLoader
from aiotensor.pipeline.progress import (
    ProgressCallback,
    progress_reporter,
)
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.blocks import FileProducer, TensorSource
from aiotensor.pipeline.save.options import SaveOptions

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Receipt:
    url: str
    """Of the file to load, without credentials or query."""
    nbytes: int
    """The size of all that was stored."""
    digest: str | None
    """What `Checkpoint.digest` will be."""


async def write_object(
    location: Location,
    url: str,
    chunks: AsyncGenerator[memoryview],
    *,
    size: int | None,
    overwrite: bool,
    durable: bool,
    if_version: str | None = None,
) -> None:
    budget = location.resources.budget
    with error_context(url):
        room = location.store.write_buffer_nbytes(size, budget.limit // 2)
    async with budget.room(room, waits=size is not None), aclosing(chunks):
        await location.store.write(
            url,
            chunks,
            size=size,
            overwrite=overwrite,
            durable=durable,
            if_version=if_version,
            buffer_nbytes=room,
        )


async def publish(location: Location, save_options: SaveOptions, source: TensorSource) -> Receipt:
    format, settings = save_options.format_for(location), await save_options.settings_for(location)
    assert format.output
    with error_context(location.url):
        output = await location.resources.workers.run(format.output, source.tree, settings)
    receipt = await _Publication(location, save_options, source, output).run()
    _log.info("saved %s: %d bytes", receipt.url, receipt.nbytes)
    return receipt


async def publish_index(
    location: Location,
    save_options: SaveOptions,
    source: TensorSource,
    index: Encoder,
    shard_names: Sequence[str],
) -> Receipt:
    """Commit shards that others have written."""
    written = [location.store.sibling(location.url, name) for name in shard_names]
    return await _Publication(location, save_options, source, OutputFiles.single(index)).run(
        written
    )


class _Publication:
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
        # The same checkpoint in its other form: one file, or an index with a name of its own.
        self._url, self._rival = location.url, None
        if urls.path_of(location.url).endswith(shards.INDEX_SUFFIX):
            if not output.suffix:
                raise ValueError("a shard index needs max_shard_bytes, and the format safetensors")
        elif output.suffix:
            self._url, self._rival = urls.appended(location.url, output.suffix), location.url
        elif urls.path_of(location.url).endswith(".safetensors") and location.store.has_folders:
            self._rival = urls.appended(location.url, shards.INDEX_SUFFIX)
        try:
            self._others = {
                location.store.sibling(location.url, n): e for n, e in output.others.items()
            }
        except FormatError as error:
            raise ValueError(*error.args) from None

    async def run(self, written: Sequence[str] = ()) -> Receipt:
        save_options, workers = self._save_options, self._location.resources.workers
        superseded = await self._survey()
        main = None if self._others else await workers.run(self._output.main)
        encoders = [main] if main else self._others.values()
        total = await workers.run(lambda: sum(t.nbytes for e in encoders for _, t in e.placements))
        begun = list(written)
        try:
            async with progress_reporter(save_options.progress, total, workers) as advance:
                for url, encoder in self._others.items():
                    begun.append(url)
                    await self._write(url, encoder, advance, overwrite=True)
                with error_context(self._url):
                    main = main or await workers.run(self._output.main)
                await self._write(self._url, main, advance, overwrite=save_options.overwrite)
        except BaseException as error:
            if begun:
                may_be_committed = main is not None and not isinstance(error, AlreadyExistsError)
                await run_shielded(self._take_back(begun, may_be_committed))
            raise
        await self._delete(superseded)
        nbytes = main.size + sum(encoder.size for encoder in self._others.values())
        return Receipt(urls.redact(self._url), nbytes, main.digest)

    async def _write(
        self, url: str, encoder: Encoder, advance: ProgressCallback, *, overwrite: bool
    ) -> None:
        chunks = FileProducer(encoder, self._location.resources).whole_file(self._source, advance)
        durable = self._save_options.durable
        await write_object(
            self._location, url, chunks, size=encoder.size, overwrite=overwrite, durable=durable
        )

    async def _survey(self) -> list[str]:
        """Refuse early what is in the way. Gives what to delete afterwards."""
        save_options, superseded = self._save_options, []
        if save_options.prune or (self._others and not save_options.overwrite):
            files = await self._files_of(self._url, save_options.prune and save_options.overwrite)
            if files is not None and not save_options.overwrite:
                with error_context(self._url):
                    raise already_exists()
            superseded += files or []
        files = await self._files_of_rival()
        if self._rival and files is not None:
            is_index_of_ours = files == [self._location.store.sibling(self._url, self._name)]
            if not (save_options.overwrite and (save_options.prune or is_index_of_ours)):
                with error_context(self._rival):
                    raise AlreadyExistsError(
                        "is an earlier save of this name; prune=True replaces it"
                    )
            superseded += [self._rival, *files] if save_options.prune else []
        if superseded:  # an index may list the very file that is being saved
            ours = {self._location.store.sibling(self._url, self._name), *self._others}
            superseded = [url for url in superseded if url not in ours]
        return superseded

    @property
    def _name(self) -> str:
        return urls.name_of(self._url)

    async def _files_of_rival(self) -> list[str] | None:
        with suppress(AccessError):  # a writer need not be allowed to read
            return await self._files_of(self._rival) if self._rival else None
        return None

    async def _files_of(self, url: str, is_needed: bool = True) -> list[str] | None:
        """The other files of the checkpoint at `url`, or None if there is none."""
        store = self._location.store
        async with aclosing(
            ManifestLoader(store, self._location.resources, self._save_options.keys_for_pruning)
        ) as loader:
            try:
                reader = await loader.object(url)
            except NotFoundError:
                return None
            try:
                names = await loader.companions(reader) if is_needed else ()
            except FormatError:  # what is no checkpoint has no shards
                return []
            except WrongKeyError as error:
                error.args = ("prune has to open the file that is there, and no key given does",)
                raise
            return [store.sibling(url, name) for name in names]

    async def _take_back(self, targets: list[str], may_be_committed: bool) -> None:
        with suppress(AiotensorError):  # when in doubt they stay
            if not may_be_committed or targets[0] not in (await self._files_of(self._url) or ()):
                await self._delete(targets)

    async def _delete(self, targets: list[str]) -> None:
        for url in targets if self._location.store.can_delete else ():
            try:
                with suppress(NotFoundError):
                    await self._location.store.delete(url)
            except AiotensorError as error:
                _log.warning("could not delete %s", str(error))
