"""Opening a checkpoint: from a URL to a manifest and the open objects that it refers to.

Formats do no I/O. A format's parser is a generator that yields requests: for a span of bytes, for
the file key, or for other files such as shards. `ManifestLoader` runs the parser in a worker, and
answers each request from the store or the keyring. `open_checkpoint` is the entry point.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from aiotensor.cache.reader import CachedReader
from aiotensor.core import urls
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
from aiotensor.drivers.store import Reader, Store
from aiotensor.format import folders, limits, registry, shards
from aiotensor.format.encoding import is_generated_name
from aiotensor.format.manifest import BaseFile, Manifest
from aiotensor.format.native import reader as native
from aiotensor.format.parsing import (
    HEAD_NBYTES,
    DataFiles,
    FileSpans,
    ObjectInfo,
    Parser,
    ParserRequest,
    ParseSteps,
    Shards,
    Span,
    Unlock,
    check_relative,
)
from aiotensor.pipeline.keys import Key, checked_keys
from aiotensor.pipeline.open_options import UNTRUSTED, OpenOptions
from aiotensor.pipeline.reopening import noticing_pruning, open_within_file_limit
from aiotensor.pipeline.resources import Location, Resources
from aiotensor.pipeline.spans import fetch_spans
from aiotensor.pipeline.wanted import Wanted

T = TypeVar("T")

MAX_CONCURRENT_OPENS = 16  # of the shards or data files of one checkpoint

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class OpenCheckpoint:
    """A parsed checkpoint, whose objects are open and each pinned to one version."""

    url: str
    """The URL of the main file, even if the caller named a folder."""
    store: Store
    manifest: Manifest
    readers: dict[str, Reader]
    """The open objects, keyed by `Extent.source`. The main file has the empty name."""
    cached: dict[str, CachedReader]
    """Readers through the disk cache, for the objects that can be cached.

    They are used only for tensor data. The index always comes from the store, so stale data in the
    cache fails its checksums.
    """
    open_shard: Callable[[str], Awaitable[Manifest]]
    """Parses one of `manifest.shards`, and adds it to `readers` and `cached`."""
    open_base: Callable[[BaseFile], Awaitable[Manifest]]
    """Does the same for one of `manifest.bases`, but does not check its digest."""

    @property
    def file_name(self) -> str:
        """The name of the main file in its folder."""
        return urls.name_of(self.url)


class ManifestLoader:
    """Runs parsers and answers their requests. Objects that it opens stay open until `aclose`.

    If `format` is given, files of other formats are refused. If `choose_shards` is given, it takes
    the weight map of a JSON index, and returns the shards to open.
    """

    def __init__(
        self,
        store: Store,
        resources: Resources,
        keys: Sequence[Key] = (),
        format: registry.Format | None = None,
        choose_shards: Callable[[Mapping[str, str]], list[str]] | None = None,
        allows_plaintext: bool = False,
    ) -> None:
        self._allows_plaintext = allows_plaintext
        self._store = store
        self._workers = resources.workers
        self._keyring = resources.keyring
        self._cache = resources.cache
        self._keys = keys
        self._format = format
        self._exit_stack = AsyncExitStack()
        self._choose_shards = choose_shards
        self._readers: dict[str, Reader] = {}
        self._cached: dict[str, CachedReader] = {}
        self._shard_keys: dict[str, bytes] = {}
        self._bases: dict[str, BaseFile] = {}
        self._shard_manifests: dict[str, Manifest] = {}

    async def aclose(self) -> None:
        await run_shielded(self._exit_stack.aclose())

    async def load_checkpoint(self, url: str, *, needs_signature: bool = False) -> OpenCheckpoint:
        """Find the main file, parse it, and open the other files that its parser needs.

        With `needs_signature`, a file of a format that has no signatures is refused unparsed.
        """
        with error_context(url):
            main = await self.open_main_file(url)
        parse = _parse_signable if needs_signature else registry.parse
        manifest = await self._parse_manifest("", main, self._keys, parse)
        return OpenCheckpoint(
            main.url,
            self._store,
            manifest,
            self._readers,
            self._cached,
            self._open_shard,
            self._open_base,
        )

    def _add_reader(self, name: str, reader: Reader) -> None:
        if name in self._readers:
            return
        self._readers[name] = reader
        if self._cache and reader.source.version is not None and not self._store.is_local:
            self._cached[name] = CachedReader(reader, self._cache)
            self._exit_stack.push_async_callback(self._cached[name].aclose)

    async def open_object(self, url: str) -> Reader:
        """Open exactly the object at `url`."""
        return await self._exit_stack.enter_async_context(self._store.open(url))

    async def open_main_file(self, url: str) -> Reader:
        """Open the main file of the checkpoint at `url`, which may name an object or a folder.

        A folder is listed if the store can do that. Otherwise the usual file names are tried in
        it, and finally the URL itself.
        """
        if not url.endswith("/"):
            with suppress(IsFolderError):
                return await self._open_object_or_shard_index(url)
        format_name = self._format.name if self._format else None
        listing = await self._store.list_folder(url)
        if listing is not None:
            return await self.open_object(listing[folders.choose_file(listing, format_name)])
        names = folders.usual_names(format_name)
        error: type[Exception] = NotFoundError
        for name in names:
            try:
                with suppress(NotFoundError):
                    return await self.open_object(self._store.sibling(url, name))
            except AccessError:  # a bucket that may not be listed says this for missing objects
                # Many web servers deny all hidden names, which says nothing about the folder.
                if format_name or not name.startswith("."):
                    error = AccessError
        with suppress(NotFoundError, AccessError):
            return await self.open_object(url)
        cause = "access denied to" if error is AccessError else "the folder has none of"
        raise error(f"{cause} {', '.join(names)}")

    async def _open_object_or_shard_index(self, url: str) -> Reader:
        try:
            return await self.open_object(url)
        except NotFoundError:
            if urls.path_of(url).endswith(".safetensors"):  # it may have been saved in shards
                with suppress(NotFoundError, AccessError):
                    return await self.open_object(urls.with_name_suffix(url, shards.INDEX_SUFFIX))
                # A pruning save may have replaced the index with the single file meanwhile.
                return await self.open_object(url)
            raise

    async def referenced_names(self, reader: Reader) -> Sequence[str]:
        """Return the names of the other files that belong to a checkpoint, without opening them.

        A save uses this to find the files that it supersedes, and `delete` those to remove.
        """

        def parse_until_other_files(stored: ObjectInfo) -> ParseSteps[Sequence[str]]:
            parser, answer = registry.parse(stored, None), None
            while isinstance(request := _resume(parser, answer), Span | Unlock):
                answer = yield request
            if isinstance(request, DataFiles):
                # Another model may share a data file, unless aiotensor generated its name.
                names = _checked_names(request)
                return [n for n in names if is_generated_name(n) or n.endswith(".distcp")]
            return _checked_names(request) if isinstance(request, Shards) else ()

        return await self.run_parser("", reader, parse_until_other_files)

    async def _parse_manifest(
        self,
        name: str,
        reader: Reader,
        keys: Sequence[Key],
        parse: Callable[[ObjectInfo, registry.Format | None], Parser] = registry.parse,
    ) -> Manifest:
        """Parse one file, which must be encrypted if keys are given.

        Otherwise a store could replace an encrypted file with a plaintext file of its own.
        """
        manifest = await self.run_parser(name, reader, lambda info: parse(info, self._format), keys)
        if keys and not manifest.is_encrypted and (name or not self._allows_plaintext):
            with error_context(reader.url):
                raise WrongKeyError("a key was given, but the file is not encrypted")
        return manifest

    async def run_parser(
        self,
        name: str,
        reader: Reader,
        parse: Callable[[ObjectInfo], ParseSteps[T]],
        keys: Sequence[Key] | None = None,
    ) -> T:
        """Run a parser over one object, answer its requests, and return its result.

        `name` is the object's name relative to the main file, and is empty for the main file
        itself. A shard may not refer to other files. `keys` overrides the loader's keys.
        """
        self._add_reader(name, reader)
        size = reader.source.size
        with error_context(reader.url):
            head = bytearray(min(size, HEAD_NBYTES))
            await reader.read_into(memoryview(head), 0)
            parser = parse(ObjectInfo(name, size, bytes(head), urls.name_of(reader.url)))
            step = await self._workers.run(_resume_past_head, parser, None, head)
            while isinstance(step, ParserRequest):
                answer: Any
                if isinstance(step, Span):
                    answer = await self._read_span(reader, step, head)
                elif isinstance(step, Unlock) and name in self._bases:
                    # The delta has the file key itself, so it survives a `rekey` of its base.
                    if (answer := self._bases[name].file_key) is None:
                        raise WrongKeyError("it is encrypted")
                elif isinstance(step, Unlock):
                    given = self._keys if keys is None else keys
                    answer = await self._keyring.unlock(step.key_slots, given)
                elif name and name not in self._bases:
                    raise FormatError(f"the shard {name!r} itself refers to other files")
                elif isinstance(step, FileSpans):
                    answer = await fetch_spans(
                        step.spans, self._readers, self._workers, self._store.concurrency
                    )
                else:
                    answer = await self._open_referenced(step)
                step = await self._workers.run(_resume_past_head, parser, answer, head)
        return step

    async def _open_referenced(self, request: Shards | DataFiles) -> dict[str, Any]:
        """Open the files, and return by name each shard's manifest or each data file's size."""
        names = await self._workers.run(self._names_to_open, request)
        open_file: Callable[[str], Awaitable[Manifest | int | None]] = self._open_data_file
        if isinstance(request, Shards):
            open_file = self._open_shard
            self._shard_keys |= request.keys
        elif request.are_optional:
            open_file = self._open_optional_file
        async with noticing_pruning(self._readers[""]):
            answers = await map_concurrently(names, open_file, MAX_CONCURRENT_OPENS)
        pairs = zip(names, answers, strict=True)
        return {name: answer for name, answer in pairs if answer is not None}

    def _names_to_open(self, request: Shards | DataFiles) -> list[str]:
        names = _checked_names(request)  # all are checked, because any may be opened later
        if isinstance(request, Shards) and request.needed is not None:
            return list(dict.fromkeys(request.needed))
        if isinstance(request, Shards) and request.weight_map and self._choose_shards:
            return self._choose_shards(request.weight_map)
        return names

    async def _open_shard(self, name: str) -> Manifest:
        if name not in self._shard_manifests:
            keys = [self._shard_keys[name]] if name in self._shard_keys else []
            reader = await self._open_beside_main(name)
            self._shard_manifests[name] = await self._parse_manifest(name, reader, keys)
        return self._shard_manifests[name]

    async def _open_base(self, base: BaseFile) -> Manifest:
        self._bases[base.name] = base
        reader = await self._open_beside_main(base.name)
        return await self.run_parser(
            base.name, reader, partial(registry.parse, only=registry.NATIVE)
        )

    async def _open_data_file(self, name: str) -> int:
        await self._store.check_within_folder(self._readers[""], name)
        return (await self._open_beside_main(name)).source.size

    async def _open_optional_file(self, name: str) -> int | None:
        # A bucket that may not be listed denies access to a missing object.
        absent = (NotFoundError,) if self._store.is_local else (NotFoundError, AccessError)
        with suppress(*absent):
            return await self._open_data_file(name)
        return None

    async def _open_beside_main(self, name: str) -> Reader:
        if name not in self._readers:
            opening = open_within_file_limit(
                self._store, self._store.resolve(self._readers[""], name), self._workers
            )
            self._add_reader(name, await self._exit_stack.enter_async_context(opening))
        return self._readers[name]

    async def _read_span(self, reader: Reader, span: Span, head: bytearray) -> bytearray:
        """Return the bytes of `span`. Only what is not already in `head` is fetched."""
        if span.offset + span.nbytes > reader.source.size:
            raise FormatError("the file is cut short")
        # Zeroing a large buffer would stall the event loop.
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
    location: Location, options: OpenOptions, wanted: Wanted | None = None
) -> AsyncIterator[OpenCheckpoint]:
    """Parse the checkpoint's index and check that it can be trusted. Fetches no tensor data.

    With `wanted`, the manifest of a JSON index may lack tensors that are not wanted, and the
    metadata of their shards.
    """
    keys = checked_keys(options.key)
    format = None if options.format is None else registry.named(options.format)
    choose_shards = partial(wanted.shards, root=options.root) if wanted else None
    loader = ManifestLoader(
        location.store, location.resources, keys, format, choose_shards, options.allows_plaintext
    )
    async with aclosing(loader):
        with error_context(location.url):
            with options.checking_expected():
                opened = await loader.load_checkpoint(
                    location.url, needs_signature=bool(options.signers)
                )
            options.check_trust(opened.manifest)
        _log.debug("opened %s as %s", urls.redact(opened.url), opened.manifest.format)
        yield opened


def _parse_signable(stored: ObjectInfo, only: registry.Format | None) -> Parser:
    """Like `registry.parse`, but a store cannot choose a parser, such as that of pickles."""
    if not native.looks_like(stored.head):
        raise IntegrityError(f"{UNTRUSTED}: it is not an .aiot file, and so has no signature")
    return (yield from registry.parse(stored, only))


def _checked_names(request: Shards | DataFiles) -> list[str]:
    """Return the distinct names, after checking their number and that none leaves the folder."""
    names = list(dict.fromkeys(request.names))
    limits.check("the number of files", len(names), limits.SHARDS)
    for name in names:
        check_relative(name)
    return names


def _resume_past_head(parser: ParseSteps[T], answer: object, head: bytearray) -> ParserRequest | T:
    """Resume the parser until it needs more than the object's head, which is already here."""
    step = _resume(parser, answer)
    while isinstance(step, Span) and step.offset + step.nbytes <= len(head):
        step = _resume(parser, head[step.offset : step.offset + step.nbytes])
    return step


def _resume(parser: ParseSteps[T], answer: object) -> ParserRequest | T:
    """Send the parser an answer, and return its next request or its final result."""
    try:
        return parser.send(bytes(answer) if isinstance(answer, bytearray) else answer)
    except StopIteration as end:
        result: T = end.value
        return result
