"""Laying out a native file, or several shards and a native file that is their index."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import msgspec

from aiotensor.format import checksums, companions, limits, torchao, tree
from aiotensor.format.checksums import count_chunks
from aiotensor.format.encoding import (
    Encoder,
    OutputFiles,
    Placement,
    WriteSettings,
    check_storable,
    split_into_shards,
)
from aiotensor.format.manifest import TAG_NBYTES, Encoding, TensorEntry, Tree
from aiotensor.format.native import layout, nodes
from aiotensor.format.native.layout import (
    HEADER,
    FileRecord,
    FullTensorRecord,
    Index,
    RecordExtra,
    ShardRecord,
    TensorRecord,
    TileRecord,
)
from aiotensor.format.parsing import HEAD_NBYTES

# A tensor of at least this size is aligned to a page, and a smaller one to 64 bytes.
_PAGE_ALIGN_MIN_NBYTES = 256 << 10


class NativeEncoder(Encoder):
    """The layout of one native file.

    Call `add` for each tensor, and then `finish` with the tree that holds them. `of` does both for
    a tree that is known in advance.
    """

    def __init__(self, settings: WriteSettings, shards: Sequence[ShardRecord] = ()) -> None:
        self.algorithm = settings.algorithm
        self.chunk_nbytes = checksums.CHUNK_NBYTES
        self.chunk_count = 0
        self._file_key = settings.file_key
        self._key_block = b""
        self._files = settings.files
        self._base, self._signer = settings.base, settings.signer
        self.compresses = settings.compress
        self.is_coded = settings.compress or settings.base is not None
        self.origins: dict[TensorEntry, int] = {}
        self._used_origins: set[int] = set()
        self._encodings = bytearray()
        self._sizes: list[int] = []
        self._chunks: list[tuple[TensorEntry, range]] = []
        """In a coded file, the entry of each record and the numbers of its chunks."""
        if self._file_key:
            from aiotensor.format.native import encryption  # importing cryptography is slow

            self.encryptor = encryption.ChunkCipher(self._file_key.key)
            self._key_block = encryption.key_block(self._file_key)
        self._end = HEADER.size
        self._numbers: dict[TensorEntry, int] = {}
        self._index = Index(
            requires=[layout.SHARDS_FEATURE] if shards else [],
            metadata=dict(sorted(settings.metadata.items())),  # equal metadata gives equal bytes
            checksum=settings.algorithm.name,
            chunk_nbytes=self.chunk_nbytes,
            checksums=b"",
            tensors=[],
            tree=None,
            shards=tuple(shards),
        )
        if settings.compress:
            self._index.requires.append(layout.COMPRESSION_FEATURE)
        if settings.base:
            self._index.requires.append(layout.DELTA_FEATURE)
            self._index.bases = tuple(settings.base.chain)

    @classmethod
    def of(
        cls,
        structure: Tree,
        settings: WriteSettings,
        shards: Sequence[ShardRecord] = (),
        tiles: Mapping[TensorEntry, Sequence[TileRecord]] | None = None,
    ) -> "NativeEncoder":
        """Return the finished layout of a tree.

        An entry that is a key of `tiles` has its data in `shards`, not in this file.
        """
        encoder, tiles = cls(settings, shards), tiles or {}
        encoder.placements = [
            placement
            for _, leaf in tree.leaves(structure)
            if isinstance(leaf, TensorEntry)
            for placement in encoder.add(leaf, tiles.get(leaf, ()))
        ]
        if settings.base:
            for name, leaf in tree.leaves(structure):
                if isinstance(leaf, TensorEntry):
                    encoder._match(leaf, settings.base.tensors.get(name))
        encoder.finish(structure)
        return encoder

    def _match(self, entry: TensorEntry, origin: int | None) -> None:
        """Build `entry` on the base's entry of the same name, if that has its dtype and size."""
        if self._base and origin is not None and origin not in self._used_origins:
            old = self._base.entries[origin]
            is_alike = (old.dtype, old.nbytes) == (entry.dtype, entry.stored_nbytes)
            if is_alike and self.origins.setdefault(entry, origin) == origin:
                self._used_origins.add(origin)

    def add(self, entry: TensorEntry, tiles: Sequence[TileRecord] = ()) -> list[Placement]:
        """Add a tensor to the index, and return a list with its placement.

        The list is empty if the entry was added before, or has no data in this file.
        """
        if entry in self._numbers:
            return []
        limits.check("the tensor count", len(self._numbers) + 1, limits.TENSORS)
        self._numbers[entry] = len(self._numbers)
        record = TensorRecord(entry.dtype, entry.shape, None, entry.kind)
        if tiles or entry.notes:
            record = FullTensorRecord(
                entry.dtype, entry.shape, None, entry.kind, RecordExtra(tuple(tiles), entry.notes)
            )
            if torchao.part_of(entry) and torchao.FEATURE not in self._index.requires:
                self._index.requires.append(torchao.FEATURE)
        self._index.tensors.append(record)  # type: ignore[arg-type]
        placements, first_chunk = [], self.chunk_count
        if entry.stored_nbytes and not tiles:
            record.offset, placement = self._place(entry)
            placements.append(placement)
        if self.is_coded:
            self._chunks.append((entry, range(first_chunk, self.chunk_count)))
        return placements

    def _place(self, entry: TensorEntry) -> tuple[int, Placement]:
        """Append an entry's data to the file, and return its offset and its placement."""
        alignment = layout.PAGE_NBYTES if entry.nbytes >= _PAGE_ALIGN_MIN_NBYTES else 64
        # An encrypted file has no padding, because zeros between tensors would reveal their sizes.
        padding = 0 if self._file_key or self.is_coded else -self._end % alignment
        offset = self._end + padding
        self._end = offset + entry.nbytes
        self.chunk_count += count_chunks(entry.nbytes, self.chunk_nbytes)
        return 0 if self.is_coded else offset, (bytes(padding), entry)

    def _add_files(self) -> None:
        records, placements, contents = [], [], {}
        for name, content in sorted(self._files.items()):  # equal files give equal bytes
            entry, offset = TensorEntry("uint8", (len(content),), len(content)), None
            first_chunk = self.chunk_count
            if content:
                offset, placement = self._place(entry)
                placements.append(placement)
                contents[entry] = content
            records.append(FileRecord(name, len(content), offset))
            self._chunks.append((entry, range(first_chunk, self.chunk_count)))
            # Opening a base to read a small file, such as a config, would cost more than the file.
            if self._base and len(content) >= HEAD_NBYTES:
                self._match(entry, self._base.files.get(name))
        self.file_placements, self.file_contents = placements, contents
        self._index.files = tuple(records)
        self._index.requires.append(companions.FEATURE)

    def finish(self, structure: Tree) -> None:
        """Add the companion files and the tree, whose tensors must have been added. Sets `size`."""
        assert self.algorithm
        if self._files:
            self._add_files()
        node_encoder = nodes.NodeEncoder(self._numbers)
        self._index.tree = node_encoder.encode(structure)
        self._index.requires = sorted(node_encoder.features.union(self._index.requires))
        tag_nbytes = TAG_NBYTES if self._file_key else 0
        # The checksums and tags are not known yet, but zeros of the same length give the size.
        digests = bytes(self.chunk_count * self.algorithm.digest_nbytes)
        if self.is_coded:
            count = self.chunk_count
            self._set_encodings(bytes([Encoding.CHANGES]) * count, [self.chunk_nbytes] * count)
        index = self._pack_index(digests, bytes(self.chunk_count * tag_nbytes))
        index_nbytes = len(self._signer.wrap(index, is_draft=True) if self._signer else index)
        limits.check("the index size", index_nbytes + TAG_NBYTES, limits.INDEX_NBYTES)
        self.size = (
            self._end + index_nbytes + tag_nbytes + len(self._key_block) + layout.TRAILER.size
        )

    def add_encodings(self, encodings: bytes, sizes: Sequence[int]) -> None:
        self._encodings += encodings
        self._sizes += sizes

    def _set_encodings(self, encodings: bytes, sizes: Sequence[int]) -> None:
        self._index.encodings, self._index.sizes = encodings, tuple(sizes)
        if self._base:  # a tensor that is stored whole has no origin, and so loads without the base
            self._index.origins = tuple(
                self.origins.get(entry)
                if any(encodings[n] in (Encoding.UNCHANGED, Encoding.CHANGES) for n in chunks)
                else None
                for entry, chunks in self._chunks
            )

    def _pack_index(self, digests: bytes, tags: bytes) -> bytes:
        self._index.checksums, self._index.tags = digests, tags
        return msgspec.msgpack.encode(self._index)

    def head(self, digests: bytes) -> bytes:
        return HEADER.pack(layout.MAGIC, layout.VERSION)

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        if self.is_coded:
            self._set_encodings(bytes(self._encodings), self._sizes)
            self._end = HEADER.size + sum(self._sizes)
        index = self._pack_index(digests, tags)
        self.digest = layout.digest_of(index)
        if self._signer:
            index = self._signer.wrap(index)
        if self._file_key:
            from aiotensor.format.native import encryption

            index = encryption.encrypt_index(self._file_key.key, index, self.head(b""))
        tail = index + layout.ending(self._end, index, self._key_block)
        self.size = self._end + len(tail)
        return tail


def _shard_settings(
    settings: WriteSettings, is_encrypted: bool
) -> tuple[WriteSettings, bytes | None]:
    """Return the settings for one shard, and the raw key that opens it if it is encrypted.

    Each shard gets a random key, which the index stores. Rekeying then rewrites only the index.
    """
    unencrypted = dataclasses.replace(
        settings, metadata={}, file_key=None, max_shard_nbytes=None, files={}, signer=None
    )
    if not is_encrypted:
        return unencrypted, None
    from aiotensor.format.native import encryption

    key = encryption.new_key()
    return dataclasses.replace(unencrypted, file_key=encryption.new_file_key(key)), key


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    """Lay out one file, or shards and their index if the settings have a shard size."""
    check_storable(structure)
    if not settings.max_shard_nbytes:
        return OutputFiles.single(NativeEncoder.of(structure, settings))
    # Encoding the tree refuses a key that cannot be stored, before any shard is written.
    nodes.NodeEncoder(defaultdict(int)).encode(structure)
    encoders, keys = {}, {}
    tiles: dict[TensorEntry, list[TileRecord]] = {}
    shards = split_into_shards(_unique_entries(structure), settings, ".aiot")
    for number, (file, entries) in enumerate(shards):
        settings_for_shard, keys[file] = _shard_settings(settings, settings.file_key is not None)
        encoders[file] = NativeEncoder.of(entries, settings_for_shard)
        for name, entry in entries.items():
            tiles[entry] = [TileRecord(number, name, (0,) * len(entry.shape))]
    return OutputFiles(
        partial(_index_encoder, structure, settings, encoders, keys, tiles), encoders
    )


def _unique_entries(structure: Tree) -> dict[str, TensorEntry]:
    """Return the tensors that have data, under unique names. A tied tensor is listed once."""
    entries: dict[str, TensorEntry] = {}
    seen = set()
    for name, leaf in tree.leaves(structure):
        if isinstance(leaf, TensorEntry) and leaf.stored_nbytes and leaf not in seen:
            seen.add(leaf)
            while name in entries:
                name += f"#{len(entries)}"
            entries[name] = leaf
    return entries


def _index_encoder(
    structure: Tree,
    settings: WriteSettings,
    encoders: Mapping[str, Encoder],
    keys: Mapping[str, bytes | None],
    tiles: Mapping[TensorEntry, Sequence[TileRecord]],
) -> Encoder:
    """Lay out the index file. The shards must have been written, because it lists their digests."""
    shards = [
        ShardRecord(file, str(encoder.digest), keys[file]) for file, encoder in encoders.items()
    ]
    return NativeEncoder.of(structure, settings, shards, tiles)
