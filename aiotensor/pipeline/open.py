"""From a URL to a manifest and the open objects that it refers to."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from aiotensor.cache.reader import CachedReader
from aiotensor.core import urls
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import (
    AccessError,
    FormatError,
    IntegrityError,
    NotFoundError,
    WrongKeyError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently, run_shielded
from aiotensor.drivers.base import IsFolderError
from aiotensor.drivers.pace import Pace
from aiotensor.drivers.store import Reader, Store
from aiotensor.format import limits, registry, shards
from aiotensor.format.encoding import is_generated_name
from aiotensor.format.manifest import Manifest
from aiotensor.format.parsing import (
    HEAD_NBYTES,
    DataFiles,
    ObjectInfo,
    ParserRequest,
    ParseSteps,
    Shards,
    Span,
    Unlock,
    check_relative,
)
from aiotensor.pipeline.keys import Key, Keys, checked_keys
from aiotensor.pipeline.resources import Location, Resources

T = TypeVar("T")

_FILES_AT_ONCE = 16


Verify: TypeAlias = bool | Literal["required"]

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class OpenOptions:
    root: str | None
    verify: Verify
    expect: str | None
    key: Keys = field(repr=False)
    format: str | None
    u16_as_bfloat16: bool

    def __post_init__(self) -> None:
        check_flags(u16_as_bfloat16=self.u16_as_bfloat16)
        if not isinstance(self.verify, bool) and self.verify != "required":
            raise ValueError(f"verify must be True, False or 'required', not {self.verify!r}")
        if not isinstance(self.root, str | None):
            raise TypeError(f"root must be a string, not {type(self.root).__name__}")
        if self.expect is not None:
            if not isinstance(self.expect, str) or not re.fullmatch(
                "blake3:[0-9a-f]{64}", self.expect
            ):
                raise ValueError("expect must be a digest: 'blake3:' and 64 hexadecimal digits")
            if not self.verify:
                raise ValueError("expect cannot be honoured with verify=False")

    def check_trust(self, manifest: Manifest) -> None:
        if self.verify == "required" and manifest.unverifiable:
            raise IntegrityError(f"cannot be verified: {manifest.unverifiable}")
        if self.expect and manifest.digest != self.expect:
            found = "another" if manifest.is_encrypted else manifest.digest or "none"
            raise IntegrityError(f"not the content expected: its digest is {found}")
        if self.expect and not manifest.is_tamper_proof:
            raise IntegrityError("expect needs a file that was saved with checksum='blake3'")


@dataclass(frozen=True)
class OpenCheckpoint:
    url: str
    store: Store
    manifest: Manifest
    readers: dict[str, Reader]
    """By the `source` of an extent."""
    cached: dict[str, CachedReader]
    """For tensors' bytes only. An index is always fetched, so a stale entry fails its checksums."""
    pace: Pace | None


class ManifestLoader:
    """Answers what parsers ask for, and keeps the objects that it opens until it is closed."""

    def __init__(
        self,
        store: Store,
        resources: Resources,
        keys: Sequence[Key] = (),
        only: registry.Format | None = None,
    ) -> None:
        self._store = store
        self._workers = resources.workers
        self._keyring = resources.keyring
        self._cache = resources.cache
        self._pace_for = resources.pace_for
        self._keys = keys
        self._only = only
        self._objects = AsyncExitStack()
        self._readers: dict[str, Reader] = {}

    async def aclose(self) -> None:
        await run_shielded(self._objects.aclose())

    async def checkpoint(self, url: str) -> OpenCheckpoint:
        pace = self._pace_for(url) if self._store.is_paced else None
        async with pace.opening() if pace else nullcontext():
            with error_context(url):
                main = await self.find(url)
            manifest = await self._manifest("", main, self._keys)
        cached = {
            name: await self._objects.enter_async_context(
                aclosing(CachedReader(reader, self._cache))
            )
            for name, reader in self._readers.items()
            if self._cache and reader.source.version is not None and not self._store.is_local
        }
        return OpenCheckpoint(main.url, self._store, manifest, self._readers, cached, pace)

    async def object(self, url: str) -> Reader:
        return await self._objects.enter_async_context(self._store.open(url))

    async def find(self, url: str) -> Reader:
        """The object at the URL, or the one that stands for a folder or a set of shards."""
        if not url.endswith("/"):
            with suppress(IsFolderError):
                return await self._object_or_index(url)
        only = self._only.name if self._only else None
        listing = await self._store.list_folder(url)
        if listing is not None:
            return await self.object(listing[shards.choose(listing, only)])
        names = [name for name, format in shards.USUAL_NAMES.items() if only in (None, format)]
        error: type[Exception] = NotFoundError
        for name in names:
            try:
                with suppress(NotFoundError):
                    return await self.object(self._store.sibling(url, name))
            except AccessError:  # as a bucket that may not be listed says of what it lacks
                error = AccessError
        with suppress(NotFoundError, AccessError):
            return await self.object(url)
        cause = "access denied to" if error is AccessError else "the folder has none of"
        raise error(f"{cause} {', '.join(names)}")

    async def _object_or_index(self, url: str) -> Reader:
        try:
            return await self.object(url)
        except NotFoundError:
            if urls.path_of(url).endswith(".safetensors"):  # it may have been saved in shards
                with suppress(NotFoundError, AccessError):
                    return await self.object(urls.appended(url, shards.INDEX_SUFFIX))
            raise

    async def companions(self, reader: Reader) -> Sequence[str]:
        """The names of a checkpoint's other files, which are not opened."""

        def until_asked(stored: ObjectInfo) -> ParseSteps[Sequence[str]]:
            parser, answer = registry.parse(stored, None), None
            while isinstance(need := _resume(parser, answer), Span | Unlock):
                answer = yield need
            if isinstance(need, DataFiles):  # another model may use one that is not ours
                return list(filter(is_generated_name, _checked_names(need)))
            return _checked_names(need) if isinstance(need, Shards) else ()

        return await self.run("", reader, until_asked)

    async def _manifest(self, name: str, reader: Reader, keys: Sequence[Key]) -> Manifest:
        manifest = await self.run(name, reader, lambda s: registry.parse(s, self._only), keys)
        if keys and not manifest.is_encrypted:
            with error_context(reader.url):
                raise WrongKeyError("a key was given, but the file is not encrypted")
        return manifest

    async def run(
        self,
        name: str,
        reader: Reader,
        parse: Callable[[ObjectInfo], ParseSteps[T]],
        keys: Sequence[Key] | None = None,
    ) -> T:
        self._readers[name] = reader
        size = reader.source.size
        with error_context(reader.url):
            head = bytearray(min(size, HEAD_NBYTES))
            await reader.read_into(memoryview(head), 0)
            parser = parse(ObjectInfo(name, size, bytes(head)))
            step = await self._workers.run(_resume, parser, None)
            while isinstance(step, ParserRequest):
                answer: Any
                if isinstance(step, Span):
                    answer = await self._read(reader, step, head)
                elif isinstance(step, Unlock):
                    given = self._keys if keys is None else keys
                    answer = await self._keyring.unlock(step.key_slots, given)
                elif name:
                    raise FormatError(f"the shard {name!r} itself refers to other files")
                else:
                    answer = await self._beside(reader, step)
                step = await self._workers.run(_resume, parser, answer)
        return step

    async def _beside(self, main: Reader, need: Shards | DataFiles) -> dict[str, Any]:
        async def one(name: str) -> Manifest | int:
            if isinstance(need, DataFiles):
                await self._store.check_within_folder(main, name)
            reader = await self.object(self._store.resolve(main, name))
            if isinstance(need, DataFiles):
                self._readers[name] = reader
                return reader.source.size
            keys = [need.keys[name]] if name in need.keys else []
            return await self._manifest(name, reader, keys)

        names = await self._workers.run(_checked_names, need)
        return dict(zip(names, await map_concurrently(names, one, _FILES_AT_ONCE), strict=True))

    async def _read(self, reader: Reader, span: Span, head: bytearray) -> bytearray:
        if span.offset + span.nbytes > reader.source.size:
            raise FormatError("the file is cut short")
        is_large = span.nbytes > HEAD_NBYTES
        data = (
            await self._workers.run(bytearray, span.nbytes) if is_large else bytearray(span.nbytes)
        )
        known = head[span.offset : span.offset + span.nbytes]
        data[: len(known)] = known
        await reader.read_into(memoryview(data)[len(known) :], span.offset + len(known))
        return data


@asynccontextmanager
async def open_checkpoint(
    location: Location, options: OpenOptions
) -> AsyncIterator[OpenCheckpoint]:
    """Parse the checkpoint's index and check that it can be trusted. Fetches no tensor data."""
    keys = checked_keys(options.key)
    only = None if options.format is None else registry.named(options.format)
    async with aclosing(ManifestLoader(location.store, location.resources, keys, only)) as loader:
        with error_context(location.url):
            try:
                opened = await loader.checkpoint(location.url)
            except FormatError as error:
                if options.expect:
                    raise IntegrityError(f"not the content expected: {error.args[0]}") from error
                raise
            options.check_trust(opened.manifest)
        _log.debug("opened %s as %s", urls.redact(opened.url), opened.manifest.format)
        yield opened


def _checked_names(need: Shards | DataFiles) -> list[str]:
    names = list(dict.fromkeys(need.names))
    limits.check("the number of files", len(names), limits.SHARDS)
    for name in names:
        check_relative(name)
    return names


def _resume(parser: ParseSteps[T], answer: object) -> ParserRequest | T:
    try:
        return parser.send(bytes(answer) if isinstance(answer, bytearray) else answer)
    except StopIteration as end:
        result: T = end.value
        return result
