"""What is stored where a save is about to commit: conflicts, and the files that it supersedes.

A safetensors checkpoint has two forms with different URLs: the single file `x.safetensors`, and
shards listed in `x.safetensors.index.json`. A load of `x.safetensors` prefers the single file. So a
save in one form also looks for the *alternate* form, which could hide it or be left behind stale.
"""

import posixpath
from contextlib import aclosing, suppress
from dataclasses import dataclass

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    AlreadyExistsError,
    FormatError,
    NotFoundError,
    SourceChangedError,
    WrongKeyError,
    already_exists,
    error_context,
)
from aiotensor.format import shards
from aiotensor.pipeline.open import ManifestLoader
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.options import SaveOptions

_MAX_READS = 5  # of a main file that other saves keep replacing


@dataclass(frozen=True)
class _MainFile:
    """One version of a stored main file, and the names of the files that it refers to."""

    version: str | None
    names: frozenset[str]


class Destination:
    """The main file of a save, in both forms. `suffix` is `OutputFiles.suffix`."""

    def __init__(self, location: Location, save_options: SaveOptions, suffix: str) -> None:
        self._location = location
        self._save_options = save_options
        self.url = location.url
        """Where the main file goes."""
        self._alternate_url: str | None = None
        if urls.path_of(location.url).endswith(shards.INDEX_SUFFIX):
            if not suffix:
                raise ValueError("a shard index needs max_shard_bytes, and the format safetensors")
        elif suffix:
            self.url, self._alternate_url = urls.with_name_suffix(self.url, suffix), self.url
        elif urls.path_of(location.url).endswith(".safetensors") and location.store.has_folders:
            self._alternate_url = urls.with_name_suffix(location.url, shards.INDEX_SUFFIX)
        self._is_index = bool(suffix)
        self._is_alternate_removed = False
        self._found: dict[str, _MainFile | None] = {}
        """What the latest `check` found at each URL."""

    @property
    def was_taken(self) -> bool:
        """True if `check` found a main file."""
        return any(self._found.values())

    @property
    def is_hidden(self) -> bool:
        """True if a load would find an earlier single file instead of this save's index."""
        has_alternate = bool(self._found.get(self._alternate_url or ""))
        return self._is_index and has_alternate and not self._is_alternate_removed

    async def check(self, *, has_shards: bool) -> set[str]:
        """Raise if the destination conflicts with the save, or return the shards to prune."""
        options, name = self._save_options, urls.name_of(self.url)
        # The driver enforces `overwrite` at the commit. Checking here too saves writing the shards.
        if options.prune or (has_shards and not options.overwrite):
            found = await self._read(self.url, list_files=options.prune and options.overwrite)
            if found and not options.overwrite:
                with error_context(self.url):
                    raise already_exists()
            self._found[self.url] = found
        if self._alternate_url:
            found = self._found[self._alternate_url] = await self._read_alternate()
            # An index that lists only the file being saved stays correct, so it is no conflict.
            if found and not (options.overwrite and (options.prune or found.names == {name})):
                with error_context(self._alternate_url):
                    raise AlreadyExistsError(
                        "is an earlier save of this name; prune=True replaces it"
                    )
        # An old index may list the single file, which is dealt with as a main file.
        main_names = {name, urls.name_of(self._alternate_url or self.url)}
        listed = {name for found in self._found.values() if found for name in found.names}
        return listed - main_names if options.prune else set()

    async def remove_alternate(self) -> None:
        """Delete the other form's main file, or raise if another save has just written it."""
        if not self._alternate_url or not (checked := self._found.get(self._alternate_url)):
            return
        current = await self._read(self._alternate_url, list_files=False)
        if current and current.version != checked.version:
            with error_context(self._alternate_url):
                raise SourceChangedError("another save wrote this file meanwhile, so it is kept")
        with suppress(NotFoundError):
            await self._location.store.delete(self._alternate_url)
        self._is_alternate_removed = True

    async def names_in_use(self) -> set[str]:
        """Return the names of the files that the main files refer to at this moment."""
        found = [await self._read(self.url), await self._read_alternate()]
        return {name for main in found if main for name in main.names}

    async def _read_alternate(self) -> _MainFile | None:
        with suppress(AccessError):  # credentials may allow writing but not reading
            return await self._read(self._alternate_url) if self._alternate_url else None
        return None

    async def _read(self, url: str, *, list_files: bool = True) -> _MainFile | None:
        """Return the main file at `url`, if any. Without `list_files`, its names may be empty."""
        for _ in range(_MAX_READS - 1):
            with suppress(SourceChangedError):
                return await self._read_once(url, list_files)
        return await self._read_once(url, list_files)

    async def _read_once(self, url: str, list_files: bool) -> _MainFile | None:
        store, resources = self._location.store, self._location.resources
        keys = self._save_options.keys_for_pruning
        async with aclosing(ManifestLoader(store, resources, keys)) as loader:
            try:
                reader = await loader.open_object(url)
            except NotFoundError:
                return None
            version, known = reader.source.version, self._found.get(url)
            if known and version is not None and version == known.version:
                return known  # parsing it again could cost a call to a key service
            try:
                names = await loader.referenced_names(reader) if list_files else ()
            except FormatError:  # the object is not a checkpoint, so it has no shards
                names = ()
            except WrongKeyError as error:
                error.args = ("prune has to open the file that is there, and no key given does",)
                raise
            return _MainFile(version, frozenset(map(posixpath.normpath, names)))
