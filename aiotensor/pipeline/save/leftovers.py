"""Finds and removes the files that earlier saves left, without touching those of a live save.

Before a sharded or pruning save writes anything, it stores a *record* that lists its files. It
removes the record once each of them is either in use or deleted. So a record that outlives its
writer lists everything that the writer can have left. Nothing is ever deleted because of its name
alone: shards that look unused may belong to an index that the user has renamed.

Two saves that race may each replace an index that the other never saw. To cover that, a save marks
its record as *committing* before it last looks at the destination, and a save that finds such a
record after its own commit leaves its own record in place, for the next pruning save.

A store that cannot list or delete keeps no records. A pruning save then deletes only the files of
the index that it replaces.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress

import msgspec

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    FormatError,
    NotFoundError,
    TransportError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.drivers import liveness
from aiotensor.drivers.commit import State
from aiotensor.drivers.records import short_hash
from aiotensor.drivers.store import Store
from aiotensor.format import shards
from aiotensor.format.parsing import check_relative

_log = logging.getLogger("aiotensor")


class Record(msgspec.Struct):
    """What one save may leave. It is stored as JSON, with these names."""

    writer: str
    """An ID from `liveness`."""
    renewed: float
    """The time of the writer's last sign of life, in seconds since the epoch."""
    written: list[str]
    """The names of the shards that the save writes."""
    replaced: list[str] = []
    """The names of the shards of the checkpoint that it replaces, if it prunes."""
    is_committing: bool = False
    """True if the save's commit may yet take effect."""
    has_committed: bool = False
    """True if the save ended after its commit had taken effect."""
    has_ended: bool = False

    @classmethod
    def decode(cls, data: bytes) -> "Record | None":
        """Return the record, or None if this release cannot read it."""
        if not data:  # it was withdrawn, or emptied by a power failure, as it is not synced
            return cls("", 0, [])
        with suppress(msgspec.MsgspecError, FormatError):
            record = msgspec.json.decode(data, type=cls)
            for name in (*record.written, *record.replaced):
                check_relative(name)
            return record
        return None

    def is_live(self) -> bool:
        return not (self.has_ended or liveness.has_ended(self.writer, self.renewed))

    def files_to_prune(self, *, may_be_moved: bool) -> set[str]:
        """Return the files that this ended save may have left unused.

        If the destination was empty after the save had ended, an index may have been moved, and
        still need its shards. That can be the index that the save replaced, or its own.
        """
        if not may_be_moved:
            return {*self.written, *self.replaced}
        return set() if self.is_committing or self.has_committed else set(self.written)


class Leftovers:
    """One save's record, and its view of the records of the other saves to the same URL.

    `needed` names the files of earlier saves that this one is built on. They are never pruned.
    """

    def __init__(
        self, store: Store, url: str, written: Collection[str], needed: Collection[str] = ()
    ) -> None:
        self._store = store
        self._needed = needed
        self._url = url
        self._main_name = urls.name_of(url).removesuffix(shards.INDEX_SUFFIX)
        self._records = store.records(url, self._main_name)
        self._record = Record(liveness.new_writer_id(), 0, list(written))
        self._id = short_hash(" ".join(written) or self._record.writer)
        self._was_stored = self._may_be_stored = False
        self._storing = asyncio.Lock()
        self._is_kept = False
        self._may_be_swept = False
        """True if another save may have taken this one for dead."""
        self._ended_earlier: set[str] = set()
        """The records of the saves that had ended when this one last looked at the destination."""

    def renewed(self) -> AbstractAsyncContextManager[None]:
        """Keep the record's lease from running out for the length of the block."""
        return liveness.renewing(self.store_record)

    async def store_record(self, *, overwrite: bool = True) -> None:
        """Store or renew the record. Credentials that do not allow it only cost the clean-up.

        A new record takes the save's `overwrite`, so that a store that cannot honour the option
        refuses before any shard is written.
        """
        if not self._records:
            return
        async with self._storing:  # a renewal must not overtake a change
            with suppress(AccessError), self._errors_name_the_save():
                if self._was_stored:
                    is_late = time.time() - self._record.renewed > liveness.LEASE_SECONDS / 2
                    with suppress(AccessError):
                        self._may_be_swept |= is_late or not await self._records.exists(self._id)
                await self._put(overwrite or self._may_be_stored)
                self._was_stored = True

    async def _put(self, overwrite: bool = True) -> None:
        assert self._records
        self._may_be_stored, now = True, time.time()
        record = msgspec.structs.replace(self._record, renewed=now)
        await self._records.put(self._id, msgspec.json.encode(record), overwrite=overwrite)
        self._record.renewed = now

    @contextmanager
    def _errors_name_the_save(self) -> Iterator[None]:
        try:
            yield
        except AiotensorError as error:
            error.url = urls.redact(self._url)
            raise

    async def adopt(self) -> None:
        """Take over the shards from the ranks that wrote them, each under a record of its own."""
        await self.store_record()
        if self._records and self._was_stored:
            ids = [short_hash(name) for name in self._record.written]
            self._may_be_swept = True  # nothing has renewed the ranks' records
            others = [id_ for id_ in ids if id_ != self._id]
            await map_concurrently(others, self._withdraw, self._store.concurrency)

    async def announce_commit(self, replaced: Collection[str]) -> None:
        """Mark the record as committing, and list the shards that the commit would supersede."""
        record = self._record
        replaced = sorted(name for name in replaced if name not in self._needed)
        if not record.is_committing or replaced != record.replaced:
            record.is_committing, record.replaced = True, replaced
            await self.store_record()

    async def find_ended_saves(self) -> None:
        """Before the last look at the destination, note which other saves have ended.

        Any other save races this one. Its commit may come after that look, or even be sent to
        replace this save's own.
        """
        others = await self._read_others()
        self._ended_earlier = {id_ for id_, record in others.items() if not record.is_live()}

    async def check_not_swept(self) -> None:
        """Raise if a save that took this one for dead has deleted any of its shards."""

        async def check(name: str) -> None:
            async with self._store.open(self._store.sibling(self._url, name)):
                pass

        try:
            if self._may_be_swept:
                with suppress(AccessError):  # credentials may allow writing but not reading
                    await map_concurrently(self._record.written, check, self._store.concurrency)
        except NotFoundError:
            with error_context(self._url):
                raise TransportError(
                    "a shard was deleted before the save could commit, perhaps by a pruning save "
                    "that took this one for dead; save again"
                ) from None

    async def roll_back(self, started: Collection[str], may_appear: Collection[str]) -> None:
        """Delete the shards of a save that was not committed.

        `may_appear` are those whose own write may still take effect, after their deletion.
        """
        record = self._record
        record.written, record.replaced = list(started), []
        if started:
            with suppress(AiotensorError):  # first, because the deadline may cut the rest short
                await self.leave(State.NOT_SENT)
        if not await self._delete(started) and not may_appear:
            await self.finish()

    async def leave(self, state: State) -> None:
        """End the save, and leave its record for the next pruning save."""
        self._record.has_ended = True
        self._record.is_committing = state is State.UNKNOWN
        self._record.has_committed = state is State.COMMITTED
        if not (self._record.written or self._record.replaced or self._is_kept):
            await self.finish()
        elif self._may_be_stored:
            await self._put()

    async def finish(self) -> None:
        """End a save that leaves nothing."""
        if self._may_be_stored:
            await self._withdraw(self._id)

    def mark_ended(self) -> None:
        """Let this process's later saves know that this one has ended, whatever the store says."""
        liveness.mark_ended(self._record.writer)

    async def prune(
        self, names_in_use: Callable[[], Awaitable[set[str]]], *, replaced_an_index: bool
    ) -> bool:
        """After the commit, delete the replaced shards and whatever ended saves have left.

        Returns True if this save's record is no longer needed.
        """
        store, own = self._store, self._record
        others = await self._read_others()
        live = [record for record in others.values() if record.is_live()]
        ended = {id_: record for id_, record in others.items() if record not in live}
        dead_urls = [store.sibling(self._url, n) for r in ended.values() for n in r.written]
        await store.remove_unfinished(self._url, dead_urls)

        # Read after the records, so that it shows any commit of a writer that has ended.
        in_use = await names_in_use() if others else set()
        was_overtaken = not in_use <= set(own.written)
        fenced = self._ended_earlier if store.fences_commits else set()
        ended = {
            id_: record
            for id_, record in ended.items()
            if not was_overtaken and (id_ in fenced or not self._may_yet_commit(record))
        }
        spared = {*in_use, *own.written, self._main_name, self._main_name + shards.INDEX_SUFFIX}
        spared.update(self._needed)
        spared.update(name for id_, r in others.items() if id_ not in ended for name in r.written)

        # An empty destination says nothing about a save that may have committed since.
        moved = set() if replaced_an_index else self._ended_earlier
        files = {id_: r.files_to_prune(may_be_moved=id_ in moved) for id_, r in ended.items()}
        listed = set(own.replaced).union(*files.values())
        remaining = (listed & spared) | await self._delete(sorted(listed - spared))
        await self._remove_records([id_ for id_ in ended if remaining.isdisjoint(files[id_])])
        own.replaced = [name for name in own.replaced if name in remaining]
        self._is_kept = any(r.is_committing and (r.written or own.written) for r in live)
        return not (self._is_kept or was_overtaken or own.replaced)

    def _may_yet_commit(self, record: Record) -> bool:
        """Whether the index of an ended save could still be on its way to the store."""
        was_seen = not set(record.written).isdisjoint(self._record.replaced)
        return (
            record.is_committing
            and bool(record.written)
            and not (was_seen or liveness.is_past_lease(record.renewed))
        )

    async def _read_others(self) -> dict[str, Record]:
        found = {}
        with suppress(AccessError):
            found = await self._records.read_others(self._id) if self._records else {}
        return {id_: record for id_, data in found.items() if (record := Record.decode(data))}

    async def _withdraw(self, record_id: str) -> None:
        """Remove a record of this save, or else empty it, so that its files are not pruned."""
        assert self._records
        try:
            await self._records.remove(record_id)
        except AccessError:
            if self._was_stored:
                with suppress(AccessError):
                    await self._records.put(record_id, b"")

    async def _remove_records(self, ids: list[str]) -> None:
        if self._records:
            with suppress(AccessError):
                await map_concurrently(ids, self._records.remove, self._store.concurrency)

    async def _delete(self, names: Iterable[str]) -> set[str]:
        """Delete files, and return the names of those that remain. Raises if the store is down."""
        store, remaining = self._store, set(names)

        async def delete(name: str) -> None:
            try:
                with suppress(NotFoundError):
                    await store.delete(store.sibling(self._url, name))
                remaining.remove(name)
            except AiotensorError as error:
                if isinstance(error, TransportError) and error.retryable:
                    raise
                _log.warning("could not delete %s", str(error))

        if store.can_delete:
            await map_concurrently(sorted(remaining), delete, store.concurrency)
        return remaining
