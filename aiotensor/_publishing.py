"""Writing the files of a save, so that the last one commits them all."""

import logging
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from aiotensor import _urls
from aiotensor._client import Access
from aiotensor._errors import (
    AccessError,
    AiotensorError,
    AlreadyExistsError,
    FormatError,
    NotFoundError,
    WrongKeyError,
    already_exists,
    blaming,
)
from aiotensor._keys import Keys, checked_keys
from aiotensor._options import checked_metadata
from aiotensor._tasks import uninterrupted
from aiotensor.drivers.options import check_flags, checked_count
from aiotensor.format import limits, registry, shards
from aiotensor.format.checksums import ALGORITHMS
from aiotensor.format.encoding import Encoder, Output, Settings
from aiotensor.pipeline.opening import Opener
from aiotensor.pipeline.progress import Advance, Progress, check_progress, reporting
from aiotensor.pipeline.saving import Staging, Supply

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Receipt:
    url: str
    """Of the file to load, without credentials or query."""
    nbytes: int
    """The size of all that was stored."""
    digest: str | None
    """What `Checkpoint.digest` will be."""


@dataclass
class Saving:
    """The options that say how to write a checkpoint."""

    metadata: Mapping[str, str] | None
    format: str | None
    key: Keys = field(repr=False)
    checksum: str
    max_shard_bytes: int | None
    prune: bool
    overwrite: bool
    durable: bool
    progress: Progress

    def __post_init__(self) -> None:
        check_flags(prune=self.prune, overwrite=self.overwrite, durable=self.durable)
        check_progress(self.progress)
        self.metadata = checked_metadata(self.metadata)
        self.keys = self.keys_of_superseded = checked_keys(self.key)
        if len(self.keys) > limits.KEY_SLOTS:
            raise ValueError(f"a file has at most {limits.KEY_SLOTS} key slots")
        if self.checksum not in ALGORITHMS:
            raise ValueError(f"checksum must be one of {list(ALGORITHMS)}, not {self.checksum!r}")
        if self.max_shard_bytes is not None:
            checked_count("max_shard_bytes", self.max_shard_bytes)

    def format_for(self, way: Access) -> registry.Format:
        way.store.check_writable(way.url)
        if self.prune and not way.store.can_delete:
            raise ValueError("prune needs a store that can delete")
        format = registry.for_writing(_urls.path_of(way.url), self.format)
        asked = {
            "key": self.keys,
            "checksum": self.checksum != "xxh3",
            "max_shard_bytes": self.max_shard_bytes,
        }
        for option, value in asked.items():
            if value and option not in format.save_options:
                raise ValueError(f"the format {format.name} cannot honour {option}; .aiot can")
        return format

    async def settings_for(self, way: Access) -> Settings:
        with blaming(way.url):
            keying = await way.resources.keyring.keying(self.keys) if self.keys else None
        name = _urls.name_of(way.url).removesuffix(shards.INDEX_SUFFIX)
        algorithm, token = ALGORITHMS[self.checksum], secrets.token_hex(6)
        return Settings(name, self.metadata or {}, algorithm, keying, self.max_shard_bytes, token)


async def write_object(
    way: Access,
    url: str,
    chunks: AsyncGenerator[memoryview],
    *,
    size: int | None,
    overwrite: bool,
    durable: bool,
    if_version: str | None = None,
) -> None:
    budget = way.resources.budget
    with blaming(url):
        room = way.store.room_for_writing(size, budget.limit // 2)
    async with budget.room(room, waits=size is not None), aclosing(chunks):
        await way.store.write(
            url,
            chunks,
            size=size,
            overwrite=overwrite,
            durable=durable,
            if_version=if_version,
            room_nbytes=room,
        )


async def publish(way: Access, saving: Saving, supply: Supply) -> Receipt:
    format, settings = saving.format_for(way), await saving.settings_for(way)
    assert format.output
    with blaming(way.url):
        output = await way.resources.workers.run(format.output, supply.tree, settings)
    receipt = await _Publication(way, saving, supply, output).run()
    _log.info("saved %s: %d bytes", receipt.url, receipt.nbytes)
    return receipt


async def publish_index(
    way: Access, saving: Saving, supply: Supply, index: Encoder, shard_names: Sequence[str]
) -> Receipt:
    """Commit shards that others have written."""
    written = [way.store.sibling(way.url, name) for name in shard_names]
    return await _Publication(way, saving, supply, Output.single(index)).run(written)


class _Publication:
    def __init__(self, way: Access, saving: Saving, supply: Supply, output: Output) -> None:
        self._way = way
        self._saving = saving
        self._supply = supply
        self._output = output
        # The same checkpoint in its other form: one file, or an index with a name of its own.
        self._url, self._rival = way.url, None
        if _urls.path_of(way.url).endswith(shards.INDEX_SUFFIX):
            if not output.suffix:
                raise ValueError("a shard index needs max_shard_bytes, and the format safetensors")
        elif output.suffix:
            self._url, self._rival = _urls.appended(way.url, output.suffix), way.url
        elif _urls.path_of(way.url).endswith(".safetensors") and way.store.has_folders:
            self._rival = _urls.appended(way.url, shards.INDEX_SUFFIX)
        try:
            self._others = {way.store.sibling(way.url, n): e for n, e in output.others.items()}
        except FormatError as error:
            raise ValueError(*error.args) from None

    async def run(self, written: Sequence[str] = ()) -> Receipt:
        saving, workers = self._saving, self._way.resources.workers
        superseded = await self._survey()
        main = None if self._others else await workers.run(self._output.main)
        encoders = [main] if main else self._others.values()
        total = await workers.run(lambda: sum(t.nbytes for e in encoders for _, t in e.placements))
        begun = list(written)
        try:
            async with reporting(saving.progress, total, workers) as advance:
                for url, encoder in self._others.items():
                    begun.append(url)
                    await self._write(url, encoder, advance, overwrite=True)
                with blaming(self._url):
                    main = main or await workers.run(self._output.main)
                await self._write(self._url, main, advance, overwrite=saving.overwrite)
        except BaseException as error:
            if begun:
                may_be_committed = main is not None and not isinstance(error, AlreadyExistsError)
                await uninterrupted(self._take_back(begun, may_be_committed))
            raise
        await self._delete(superseded)
        nbytes = main.size + sum(encoder.size for encoder in self._others.values())
        return Receipt(_urls.redact(self._url), nbytes, main.digest)

    async def _write(
        self, url: str, encoder: Encoder, advance: Advance, *, overwrite: bool
    ) -> None:
        chunks = Staging(encoder, self._way.resources).whole_file(self._supply, advance)
        durable = self._saving.durable
        await write_object(
            self._way, url, chunks, size=encoder.size, overwrite=overwrite, durable=durable
        )

    async def _survey(self) -> list[str]:
        """Refuse early what is in the way. Gives what to delete afterwards."""
        saving, superseded = self._saving, []
        if saving.prune or (self._others and not saving.overwrite):
            files = await self._files_of(self._url, saving.prune and saving.overwrite)
            if files is not None and not saving.overwrite:
                with blaming(self._url):
                    raise already_exists()
            superseded += files or []
        files = await self._files_of_rival()
        if self._rival and files is not None:
            is_index_of_ours = files == [self._way.store.sibling(self._url, self._name)]
            if not (saving.overwrite and (saving.prune or is_index_of_ours)):
                with blaming(self._rival):
                    raise AlreadyExistsError(
                        "is an earlier save of this name; prune=True replaces it"
                    )
            superseded += [self._rival, *files] if saving.prune else []
        if superseded:  # an index may list the very file that is being saved
            ours = {self._way.store.sibling(self._url, self._name), *self._others}
            superseded = [url for url in superseded if url not in ours]
        return superseded

    @property
    def _name(self) -> str:
        return _urls.name_of(self._url)

    async def _files_of_rival(self) -> list[str] | None:
        with suppress(AccessError):  # a writer need not be allowed to read
            return await self._files_of(self._rival) if self._rival else None
        return None

    async def _files_of(self, url: str, is_needed: bool = True) -> list[str] | None:
        """The other files of the checkpoint at `url`, or None if there is none."""
        store = self._way.store
        async with aclosing(
            Opener(store, self._way.resources, self._saving.keys_of_superseded)
        ) as opener:
            try:
                reader = await opener.object(url)
            except NotFoundError:
                return None
            try:
                names = await opener.companions(reader) if is_needed else ()
            except FormatError:  # what is no checkpoint has no shards
                return []
            except WrongKeyError as error:
                error.args = ("prune has to open the file that is there, and no key given does",)
                raise
            return [store.sibling(url, name) for name in names]

    async def _take_back(self, urls: list[str], may_be_committed: bool) -> None:
        with suppress(AiotensorError):  # when in doubt they stay
            if not may_be_committed or urls[0] not in (await self._files_of(self._url) or ()):
                await self._delete(urls)

    async def _delete(self, urls: list[str]) -> None:
        for url in urls if self._way.store.can_delete else ():
            try:
                with suppress(NotFoundError):
                    await self._way.store.delete(url)
            except AiotensorError as error:
                _log.warning("could not delete %s", str(error))
