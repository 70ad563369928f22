"""Deletes a checkpoint with its shards, and what unfinished saves to its URL have left.

The main file goes first, so that no reader finds an index without its shards. Before that, the
shards are listed in a record, like those of a save (`save.leftovers`). If the deletion is killed
half way, the next deletion or pruning save of that URL then finishes it.
"""

import os
import time
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress

import msgspec

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    FormatError,
    IntegrityError,
    NotFoundError,
    StoreFullError,
    WrongKeyError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.warnings import list_names, warn
from aiotensor.drivers import liveness
from aiotensor.drivers.base import IsFolderError
from aiotensor.drivers.file.driver import local_path
from aiotensor.drivers.records import short_hash
from aiotensor.format import folders, shards
from aiotensor.format.encoding import is_generated_name, native_shards_among
from aiotensor.pipeline.keys import Key
from aiotensor.pipeline.open import ManifestLoader
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.leftovers import Record

_FOLDER_MESSAGE = "the URL names a folder; delete each checkpoint that list_checkpoints finds there"


class Removal:
    """Removes what is stored for one URL.

    `is_owner` says that the caller is the only one who ever saves to the URL, and has no save to
    it running. Everything that is named after the URL can then go, even without a key.
    """

    def __init__(self, location: Location, keys: Sequence[Key], *, is_owner: bool = False) -> None:
        self._store = location.store
        self._resources = location.resources
        self._url = location.url
        self._keys = keys
        self._is_owner = is_owner
        if not self._store.can_delete:
            raise ValueError(f"cannot delete {urls.redact(self._url)}: its driver has no delete")
        if urls.path_of(self._url).endswith("/"):
            raise ValueError(_FOLDER_MESSAGE)
        self._name = urls.name_of(self._url).removesuffix(shards.INDEX_SUFFIX)
        self._records = self._store.records(self._url, self._name)

    async def delete(self) -> bool:
        """Delete the checkpoint and the leftovers of ended saves. Returns whether it existed."""
        main_urls = [self._url]
        if urls.path_of(self._url).endswith(".safetensors"):  # it may have been saved in shards
            main_urls.insert(0, urls.with_name_suffix(self._url, shards.INDEX_SUFFIX))
        found = {}
        for url in main_urls:
            with error_context(url), suppress(*([] if url == self._url else [AccessError])):
                if (names := await self._files_of(url)) is not None:
                    found[url] = names
        for url, names in found.items():
            await self._delete_checkpoint(url, names)
        await self._clear_records()
        with suppress(NotFoundError):  # the folder may not exist
            await self._store.remove_unfinished(self._url, [])
        return bool(found)

    async def settle(self) -> bool:
        """Clear up after an owner's save or deletion that may not have finished.

        Returns whether the checkpoint exists.
        """
        if await self._store.exists(self._url):
            for record_id in await self._read_records():
                await self._remove_record(record_id)
            return True
        await self._clear_records()
        with suppress(NotFoundError):
            await self._store.remove_unpublished([self._url])
        return False

    async def _files_of(self, url: str) -> Sequence[str] | None:
        """Return the other files of the checkpoint at `url`, or None if there is no checkpoint."""
        is_link = self._store.is_local and await self._resources.workers.run(
            os.path.islink, local_path(url)
        )
        async with aclosing(ManifestLoader(self._store, self._resources, self._keys)) as loader:
            try:
                reader = await loader.open_object(url)
            except IsFolderError:
                raise ValueError(_FOLDER_MESSAGE) from None
            except NotFoundError:
                return [] if is_link else None
            try:
                names = await loader.referenced_names(reader)
            except (FormatError, IntegrityError, WrongKeyError) as error:
                return await self._files_of_unreadable(error)
        if is_link:  # the index that it points to stays, and needs its shards
            return []
        # An index is not trusted to name any other kind of file.
        return [
            name
            for name in names
            if folders.format_of(name) or is_generated_name(name) or name.endswith(".distcp")
        ]

    async def _files_of_unreadable(self, error: Exception) -> Sequence[str]:
        """Decide, by the names in the folder, what to do with a file whose index cannot be read."""
        is_locked = isinstance(error, WrongKeyError)
        if not self._is_owner:
            if is_locked and self._keys:
                raise error
            if isinstance(error, FormatError) and not folders.format_of(self._name):
                raise FormatError(f"not deleted, as it may be no checkpoint: {error.args[0]}")
        listing = None
        with suppress(AccessError):
            listing = await self._store.all_names(self._store.sibling(self._url, ""))
        names = native_shards_among(listing or (), self._name)
        if self._is_owner:
            return names
        if is_locked and (names or listing is None):
            raise WrongKeyError("it is encrypted and may have shards, which only its key can find")
        if names:
            warn(f"the index was damaged, so {list_names(names)}, which may be its shards, remain")
        return []

    async def _delete_checkpoint(self, url: str, names: Sequence[str]) -> None:
        record_id = short_hash(" ".join(["delete", *names]))
        if names and self._records:
            record = Record(liveness.new_writer_id(), time.time(), list(names), has_ended=True)
            with suppress(AccessError, StoreFullError):  # a full store must still be able to delete
                await self._records.put(record_id, msgspec.json.encode(record))
        try:
            with suppress(NotFoundError):
                await self._store.delete(url)
        except AccessError:
            await self._remove_record(record_id)  # the shards are still in use
            raise
        await self._delete_files(names)
        if names:
            await self._remove_record(record_id)

    async def _clear_records(self) -> None:
        """With no checkpoint at the URL, delete the files that the records of ended saves list."""
        for record_id, record in (await self._read_records()).items():
            if record.is_live() and not self._is_owner:
                continue
            # Unless the caller owns the URL, an index may have been renamed, and need its shards.
            names = record.files_to_prune(may_be_moved=not self._is_owner)
            await self._delete_files(names)
            if names:
                dead_urls = [self._store.sibling(self._url, name) for name in sorted(names)]
                await self._store.remove_unpublished(dead_urls)
            await self._remove_record(record_id)

    async def _read_records(self) -> dict[str, Record]:
        found = {}
        with suppress(AccessError, NotFoundError):
            found = await self._records.read_others("") if self._records else {}
        return {id_: record for id_, data in found.items() if (record := Record.decode(data))}

    async def _remove_record(self, record_id: str) -> None:
        with suppress(AccessError):
            if self._records:
                await self._records.remove(record_id)

    async def _delete_files(self, names: Collection[str]) -> None:
        async def delete(name: str) -> None:
            with suppress(NotFoundError):
                await self._store.delete(self._store.sibling(self._url, name))

        await map_concurrently(sorted(names), delete, self._store.concurrency)
