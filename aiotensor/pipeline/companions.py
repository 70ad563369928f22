"""Finds and reads the companion files of an open checkpoint.

Those of an .aiot file are listed in its index, and are read through the pipeline like tensors. For
other formats the folder is searched. Every `open` pays for that search, so it is bounded: a folder
that is crowded, or cannot be listed, is only asked for names that models usually have.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aiotensor.core.errors import (
    AccessError,
    NotFoundError,
    SourceChangedError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.warnings import list_names, warn
from aiotensor.drivers.base import IsFolderError
from aiotensor.format import companions
from aiotensor.pipeline.load.file_request import FileRequest
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import MAX_CONCURRENT_OPENS
from aiotensor.pipeline.selection import did_you_mean

MAX_LISTED = 1000
"""The most entries of a folder that are looked at, which is one page of an S3 listing."""
MAX_CANDIDATES = 200
"""The most files of a listing whose sizes are asked for."""


@dataclass(frozen=True)
class _Found:
    size: int
    version: str | None = None


class CompanionFiles:
    """The companion files of one open checkpoint. Call `find` before asking for `sizes`."""

    def __init__(self, session: ReadSession) -> None:
        self._session = session
        self._store = session.opened.store
        self._main = session.opened.readers[""]
        self._manifest = session.opened.manifest
        self.are_beside = self._manifest.format != "aiot" and self._store.has_folders
        """True if the files are objects of their own, which nothing verifies."""
        self._found: dict[str, _Found] | None = None
        if not self.are_beside:
            self._found = {name: _Found(file.nbytes) for name, file in self._manifest.files.items()}
        self._error: Exception | None = None
        self._unreadable: list[str] = []
        self._is_crowded = False

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each file, by name. If the search failed, this raises its error."""
        if self._error:
            raise self._error.with_traceback(None)
        if self._found is None:
            raise ValueError("the checkpoint was opened with files=False")
        return {name: found.size for name, found in self._found.items()}

    async def find(self) -> None:
        """Search the folder. A failure is kept for `sizes`, as the weights can still be read."""
        if self.are_beside:
            try:
                self._found = dict(sorted((await self._search()).items()))
            except Exception as error:  # a driver may raise anything for a name that it lacks
                self._error = error

    async def _search(self) -> dict[str, _Found]:
        saved = list(filter(companions.is_plain_name, self._manifest.names_beside))
        listed = await self._list_candidates()
        if listed is not None:
            return await self._look_up([*listed, *saved], are_guesses=False)
        found = await self._look_up([*companions.CONFIG_NAMES, *saved], are_guesses=True)
        if found:
            rest = {*companions.USUAL_NAMES} - {*companions.CONFIG_NAMES, *saved}
            found |= await self._look_up(sorted(rest), are_guesses=True)
        return found

    async def _list_candidates(self) -> list[str] | None:
        """Return the names in the folder that may be companions, or None for lack of a listing."""
        entries = await self._list("")
        if entries is None:
            return None
        subfolders = list(filter(companions.is_model_subfolder, entries))
        names = [name for name in entries if companions.is_companion(name)]
        if len(names) <= MAX_CANDIDATES:
            listings = await map_concurrently(subfolders, self._list, MAX_CONCURRENT_OPENS)
            for subfolder, listing in zip(subfolders, listings, strict=True):
                paths = (f"{subfolder}/{name}" for name in listing or ())
                names += filter(companions.is_plain_name, paths)
        self._is_crowded |= len(names) > MAX_CANDIDATES
        return None if self._is_crowded else names

    async def _list(self, subfolder: str) -> list[str] | None:
        url = self._store.resolve(self._main, f"{subfolder}/" if subfolder else "")
        with suppress(NotFoundError, AccessError):
            entries = await self._store.list_entries(url, MAX_LISTED)
            self._is_crowded |= entries is not None and len(entries) >= MAX_LISTED
            return None if self._is_crowded else entries
        return None

    async def _look_up(self, names: Iterable[str], *, are_guesses: bool) -> dict[str, _Found]:
        """Return those of `names` that are files, and are not the checkpoint's own."""
        own = {self._session.opened.file_name, *self._session.opened.readers}
        found = {}

        async def look_up(name: str) -> None:
            try:
                found[name] = _Found(*await self._store.stat(self._store.resolve(self._main, name)))
            except NotFoundError:  # a folder too
                pass
            except AccessError:
                # A store that may not be listed denies access to a missing object.
                if not are_guesses and name in companions.USUAL_NAMES:
                    raise
                if not are_guesses:
                    self._unreadable.append(name)

        unique = [name for name in dict.fromkeys(names) if name not in own]
        await map_concurrently(unique, look_up, MAX_CONCURRENT_OPENS)
        return found

    async def read_all(self) -> dict[str, bytes]:
        """Find and read every file, for a call that copies them. Warns of any that it misses."""
        await self.find()
        sizes = self.sizes
        with error_context(self._main.url):
            companions.check_total(sum(sizes.values()))
        if self._unreadable:
            warn(f"left out {list_names(sorted(self._unreadable))}, which cannot be read")
        if self._is_crowded:
            warn(
                "the folder has too many files to be one model's, so only the usual config and "
                "tokenizer files were taken; give the model a folder of its own"
            )
        return await self._read(list(sizes))

    async def read(self, name: str) -> bytes:
        """Return the content of one file. Beside the weights, it need not be in `sizes`."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        self._session.check_open()
        with error_context(self._main.url):
            companions.check_names([name])
            if not self.are_beside and name not in self._manifest.files:
                hint = did_you_mean(name, self._manifest.files)
                raise NotFoundError(f"the checkpoint has no companion file {name!r}{hint}")
        return (await self._read([name]))[name]

    async def _read(self, names: Sequence[str]) -> dict[str, bytes]:
        session = self._session
        if self.are_beside:
            reading = partial(map_concurrently, names, self._read_beside, MAX_CONCURRENT_OPENS)
            return dict(zip(names, await session.run_until_closed(reading), strict=True))
        request = FileRequest({name: self._manifest.files[name] for name in names})
        await session.plan(request)
        await session.transfer(request, None)
        return await session.run_in_worker(request.take_contents)

    async def _read_beside(self, name: str) -> bytes:
        store, workers = self._store, self._session.resources.workers
        url = store.resolve(self._main, name)
        with error_context(url):
            await store.check_within_folder(self._main, name)
            try:
                async with store.open(url) as reader:
                    current = _Found(reader.source.size, reader.source.version)
                    if (self._found or {}).get(name, current) != current:
                        raise SourceChangedError("the file changed after its checkpoint was opened")
                    companions.check_total(current.size)
                    data = memoryview(await workers.run(bytearray, current.size))
                    step = store.request_nbytes
                    await map_concurrently(
                        range(0, current.size, step),
                        lambda offset: reader.read_into(data[offset : offset + step], offset),
                        store.concurrency,
                    )
            except IsFolderError:  # which is private
                raise NotFoundError("this is a folder") from None
        return await workers.run(bytes, data)
