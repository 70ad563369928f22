"""Writing a native file, or shards and a native file as their index."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

import msgspec

from aiotensor.format import checksums, limits, tree
from aiotensor.format.checksums import count_chunks
from aiotensor.format.encoding import (
    Encoder,
    OutputFiles,
    Placement,
    WriteSettings,
    split_into_shards,
)
from aiotensor.format.manifest import TAG_NBYTES, TensorEntry, Tree
from aiotensor.format.native import layout, nodes
from aiotensor.format.native.layout import (
    HEADER,
    Extra,
    FullRecord,
    Index,
    Record,
    ShardRecord,
    TileRecord,
)

_PAGE_ALIGNED_FROM = 256 << 10


class NativeEncoder(Encoder):
    """Tensors are added one by one, and then the tree that holds them."""

    def __init__(self, settings: WriteSettings, shards: Sequence[ShardRecord] = ()) -> None:
        self.algorithm = settings.algorithm
        self.chunk_nbytes = checksums.CHUNK_NBYTES
        self.chunk_count = 0
        self._keying = settings.keying
        self._key_block = b""
        if self._keying:
            from aiotensor.format.native import encryption  # a slow import

            self.encryptor = encryption.ChunkCipher(self._keying.key)
            self._key_block = encryption.key_block(self._keying)
        self._end = HEADER.size
        self._numbers: dict[TensorEntry, int] = {}
        self._index = Index(
            [layout.SHARDS_FEATURE] if shards else [],
            dict(sorted(settings.metadata.items())),  # so that equal metadata gives equal bytes
            settings.algorithm.name,
            self.chunk_nbytes,
            b"",
            [],
            None,
            shards=tuple(shards),
        )

    @classmethod
    def of(
        cls,
        structure: Tree,
        settings: WriteSettings,
        shards: Sequence[ShardRecord] = (),
        tiles: Mapping[TensorEntry, Sequence[TileRecord]] | None = None,
    ) -> "NativeEncoder":
        """Entries that have `tiles` are stored in the shards."""
        encoder, tiles = cls(settings, shards), tiles or {}
        encoder.placements = [
            placement
            for _, leaf in tree.leaves(structure)
            if isinstance(leaf, TensorEntry)
            for placement in encoder.add(leaf, tiles.get(leaf, ()))
        ]
        encoder.finish(structure)
        return encoder

    def add(self, entry: TensorEntry, tiles: Sequence[TileRecord] = ()) -> list[Placement]:
        """Gives the entry's placement, unless it has no data here or was added before."""
        if entry in self._numbers:
            return []
        limits.check("the tensor count", len(self._numbers) + 1, limits.TENSORS)
        self._numbers[entry] = len(self._numbers)
        record = Record(entry.dtype, entry.shape, None, entry.kind)
        if tiles or entry.notes:
            record = FullRecord(
                entry.dtype, entry.shape, None, entry.kind, Extra(tuple(tiles), entry.notes)
            )
        self._index.tensors.append(record)  # type: ignore[arg-type]
        if tiles or not entry.stored_nbytes:
            return []
        alignment = layout.PAGE_NBYTES if entry.nbytes >= _PAGE_ALIGNED_FROM else 64
        # Zeros between encrypted tensors would show their sizes.
        padding = 0 if self._keying else -self._end % alignment
        record.offset = self._end + padding
        self._end = record.offset + entry.nbytes
        self.chunk_count += count_chunks(entry.nbytes, self.chunk_nbytes)
        return [(bytes(padding), entry)]

    def finish(self, structure: Tree) -> None:
        assert self.algorithm
        self._index.tree = nodes.encode(structure, self._numbers)
        tag_nbytes = TAG_NBYTES if self._keying else 0
        digests = bytes(self.chunk_count * self.algorithm.digest_nbytes)
        index_nbytes = len(self._pack_index(digests, bytes(self.chunk_count * tag_nbytes)))
        self.size = (
            self._end + index_nbytes + tag_nbytes + len(self._key_block) + layout.TRAILER.size
        )

    def _pack_index(self, digests: bytes, tags: bytes) -> bytes:
        self._index.checksums, self._index.tags = digests, tags
        packed = msgspec.msgpack.encode(self._index)
        limits.check("the index size", len(packed) + TAG_NBYTES, limits.INDEX_NBYTES)
        return packed

    def head(self, digests: bytes) -> bytes:
        return HEADER.pack(layout.MAGIC, layout.VERSION)

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        index = self._pack_index(digests, tags)
        self.digest = layout.digest_of(index)
        if self._keying:
            from aiotensor.format.native import encryption

            index = encryption.encrypt_index(self._keying.key, index, self.head(b""))
        return index + layout.ending(self._end, index, self._key_block)


def shard_settings(
    settings: WriteSettings, is_encrypted: bool
) -> tuple[WriteSettings, bytes | None]:
    """A shard gets a key of its own, which the index holds: then only that has to be rekeyed."""
    plain = dataclasses.replace(settings, metadata={}, keying=None, max_shard_nbytes=None)
    if not is_encrypted:
        return plain, None
    from aiotensor.format.native import encryption

    key = encryption.new_key()
    return dataclasses.replace(plain, keying=encryption.keying_for(key)), key


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    if not settings.max_shard_nbytes:
        return OutputFiles.single(NativeEncoder.of(structure, settings))
    encoders, keys = {}, {}
    tiles: dict[TensorEntry, list[TileRecord]] = {}
    shards = split_into_shards(_named_once(structure), settings, ".aiot")
    for number, (file, entries) in enumerate(shards):
        own, keys[file] = shard_settings(settings, settings.keying is not None)
        encoders[file] = NativeEncoder.of(entries, own)
        for name, entry in entries.items():
            tiles[entry] = [TileRecord(number, name, (0,) * len(entry.shape))]
    return OutputFiles(partial(_index_of, structure, settings, encoders, keys, tiles), encoders)


def _named_once(structure: Tree) -> dict[str, TensorEntry]:
    entries: dict[str, TensorEntry] = {}
    seen = set()
    for name, leaf in tree.leaves(structure):
        if isinstance(leaf, TensorEntry) and leaf.stored_nbytes and leaf not in seen:
            seen.add(leaf)
            while name in entries:
                name += f"#{len(entries)}"
            entries[name] = leaf
    return entries


def _index_of(
    structure: Tree,
    settings: WriteSettings,
    encoders: Mapping[str, Encoder],
    keys: Mapping[str, bytes | None],
    tiles: Mapping[TensorEntry, Sequence[TileRecord]],
) -> Encoder:
    shards = [ShardRecord(file, str(done.digest), keys[file]) for file, done in encoders.items()]
    return NativeEncoder.of(structure, settings, shards, tiles)
