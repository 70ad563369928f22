"""The zip layout of `torch.save`.

The archive has one folder, which holds the pickle `data.pkl` and an entry `data/<key>` for each
storage. torch does not compress the entries, but another tool may have deflated them.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.core.warnings import list_names
from aiotensor.format import limits
from aiotensor.format.checksums import ExpectedHashes
from aiotensor.format.manifest import (
    Decoder,
    Extent,
    Manifest,
    RecordHeader,
    Skipped,
    big_endian_decoder,
)
from aiotensor.format.parsing import HEAD_NBYTES, ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.pytorch.pickles import PickleMachine
from aiotensor.format.pytorch.tensors import Storage
from aiotensor.format.pytorch.values import TreeBuilder

_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, the sizes of the name and the extra field
_END_MAGIC = b"PK\x05\x06"
_END_RECORD = struct.Struct("<4s16xH")  # magic, the size of the comment
# A local header whose name and extra field have the largest size, and a data descriptor.
_MAX_ENTRY_OVERHEAD_NBYTES = _LOCAL_HEADER.size + 2 * 0xFFFF + 24
_OWN_ENTRIES = (
    "data.pkl",
    "byteorder",
    "version",
    ".format_version",
    ".storage_alignment",
    ".data/version",
    ".data/serialization_id",
)
_MAX_DEFLATE_RATIO = 1032  # the highest compression ratio that deflate can reach
_INFLATE_STEP_NBYTES = 1 << 20  # the most that is inflated in one step


def looks_like(head: bytes) -> bool:
    return head.startswith(_MAGIC)


@dataclass
class PickleTotals:
    """What the pickles of one checkpoint have used of their limits, if it has many archives."""

    nbytes: int = 0
    steps: int = 0
    nodes: int = 0
    repeated_nodes: int = 0


def parse(stored: ObjectInfo, totals: PickleTotals | None = None) -> Parser:
    totals = totals or PickleTotals()
    directory = yield from _read_directory(stored)
    members = {member.filename: member for member in directory.members}
    pickles = (name for name in members if name.partition("/")[2] == "data.pkl")
    folder = next((name.removesuffix("data.pkl") for name in pickles), None)
    if folder is None:
        raise FormatError("this is a zip archive, but not one that torch.save wrote")
    if f"{folder}constants.pkl" in members:
        raise FormatError("this is a TorchScript program; save its state_dict() instead")
    if sum(member.compress_size for member in members.values()) > stored.size:
        raise FormatError("the file is cut short, or its entries overlap")
    if len(members) < len(directory.members):
        raise FormatError("the archive has two entries of the same name")
    if start := min(member.header_offset for member in directory.members):
        if start < 0:
            raise FormatError("the file is damaged: bytes are missing before its zip directory")
        raise FormatError(
            f"the file has {start:,} bytes before its zip archive, so it is damaged or is several "
            "archives in a row; for a .distcp file, load the folder that holds it"
        )
    archive = _Archive(stored, folder, members)
    totals.nbytes += members[f"{folder}data.pkl"].file_size
    limits.check("the size of data.pkl", totals.nbytes, limits.PICKLE_NBYTES)
    pickle = yield from archive.read("data.pkl")
    if f"{folder}byteorder" in members:
        archive.is_big_endian = (yield from archive.read("byteorder")) == b"big"
    machine = PickleMachine()
    machine.steps = totals.steps
    root = machine.run(stream := io.BytesIO(pickle))
    builder = TreeBuilder(archive.extent_of, machine.steps)
    builder.node_count, builder.repeated_node_count = totals.nodes, totals.repeated_nodes
    structure = builder.build(root)
    totals.steps = machine.steps
    totals.nodes, totals.repeated_nodes = builder.node_count, builder.repeated_node_count
    skipped = builder.skipped(structure, machine.references)
    keys = {storage.key for storage in map(Storage.of, machine.references) if storage}
    skipped += _unexplained(directory, folder, keys, len(pickle) - stream.tell())
    return Manifest("pytorch", structure, unverifiable=archive.unverifiable, skipped=skipped)


@dataclass(frozen=True)
class _Directory:
    members: list[zipfile.ZipInfo]
    offset: int
    trailing: range
    """The offsets of the bytes after the archive's end record."""


def _unexplained(
    directory: _Directory, folder: str, storage_keys: set[str], after_pickle_nbytes: int
) -> Iterator[Skipped]:
    """Describe what the file has besides the checkpoint. `torch.load` ignores all of it."""
    advice = "load and save the checkpoint to be rid of that"
    known = {folder + name for name in _OWN_ENTRIES}
    known.update(f"{folder}data/{key}" for key in storage_keys)
    others = [m.filename for m in directory.members if m.file_size and m.filename not in known]
    if others:
        what = f"the zip entries {list_names(others)}, to which the pickle does not refer"
        yield Skipped(what, "read them with a zip tool")
    if after_pickle_nbytes:
        yield Skipped(f"{after_pickle_nbytes:,} bytes after the pickle in data.pkl", advice)
    # The directory does not give the size of a local header, so only a larger gap shows.
    members = sorted(directory.members, key=lambda member: member.header_offset)
    ends = [*(member.header_offset for member in members[1:]), directory.offset]
    for member, end in zip(members, ends, strict=True):
        if end - member.header_offset - member.compress_size > _MAX_ENTRY_OVERHEAD_NBYTES:
            yield Skipped(f"the bytes after the zip entry {member.filename[:200]!r}", advice)
            break
    if trailing := directory.trailing:
        advice = f"truncate the file to {trailing.start} bytes to be rid of them"
        yield Skipped(f"{len(trailing):,} bytes after the zip archive", advice)


class _NotFetchedError(Exception):
    """`zipfile` tried to read before the fetched bytes. The argument is how many are missing."""


class _PartialFile(io.RawIOBase):
    """A file of which only the end has been fetched, for `zipfile` to read the directory from."""

    def __init__(self, size: int, data: bytes) -> None:
        self._size, self._data, self._position = size, data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = self._position - (self._size - len(self._data))
        if start < 0:
            raise _NotFetchedError(-start)
        data = self._data[start : None if size < 0 else start + size]
        self._position += len(data)
        return data


def _read_directory(stored: ObjectInfo) -> ParseSteps[_Directory]:
    """Return the archive's directory.

    `zipfile` cannot wait for bytes. It is given the end of the file, and is run again with more
    whenever that turns out to be too little.
    """
    tail, missing = b"", min(stored.size, HEAD_NBYTES)
    while True:
        limits.check("the size of the zip directory", len(tail) + missing, limits.INDEX_NBYTES)
        tail = (yield Span(stored.size - len(tail) - missing, missing)) + tail
        try:
            with zipfile.ZipFile(_PartialFile(stored.size, tail)) as archive:
                end = _end_of_archive(tail) + stored.size - len(tail)
                return _Directory(archive.infolist(), archive.start_dir, range(end, stored.size))
        except _NotFetchedError as error:
            [missing] = error.args
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise FormatError(
                "the file is cut short or damaged: it has no zip directory in its last 64 KiB"
            ) from None


def _end_of_archive(tail: bytes) -> int:
    """Return where the end record and its comment end in `tail`, in which `zipfile` found them."""
    start = tail.rindex(_END_MAGIC, 0, len(tail) - _END_RECORD.size + len(_END_MAGIC))
    _, comment_nbytes = _END_RECORD.unpack_from(tail, start)
    return start + _END_RECORD.size + int(comment_nbytes)


def _has_crc(member: zipfile.ZipInfo) -> bool:
    """Return False if torch wrote zero in place of an entry's CRC.

    It does so for every entry if it is told not to compute CRCs, and for the storages under
    `skip_data`, which another program then fills.
    """
    return bool(member.CRC or not member.file_size)


@dataclass
class _Archive:
    """The entries of one archive. Its methods take names that are relative to `folder`."""

    stored: ObjectInfo
    folder: str
    members: dict[str, zipfile.ZipInfo]
    unverifiable: str | None = None
    """Set once an entry that has no CRC is used."""
    is_big_endian: bool = False

    def __post_init__(self) -> None:
        self._extents: dict[tuple[str, str], Extent] = {}

    def read(self, name: str) -> ParseSteps[bytes]:
        """Return the whole content of an entry, verified and inflated."""
        member = self._member(name)
        limits.check(
            f"the size of {name}", max(member.file_size, member.compress_size), limits.PICKLE_NBYTES
        )
        max_nbytes = HEAD_NBYTES + member.compress_size * limits.PICKLE_INFLATION
        limits.check(f"the inflated size of {name}", member.file_size, max_nbytes)
        local_header = yield Span(member.header_offset, _LOCAL_HEADER.size)
        extent = self._extent_from_header(member, None, local_header)
        data = memoryview((yield Span(extent.offset, extent.nbytes)))
        if extent.whole_checksum:
            running = extent.whole_checksum.begin()
            running.update(data)
            if mismatch := running.mismatch():
                raise IntegrityError(f"{name} is damaged: {mismatch}")
        return bytes(extent.decoder.decode(data) if extent.decoder else data)

    def extent_of(self, storage: Storage, dtype: str) -> Extent:
        """Return a storage's provisional extent, which all tensors of that storage share.

        In a big-endian file there is one extent for each dtype, because the dtype decides which
        bytes are swapped.
        """
        member = self._member(f"data/{storage.key}")
        if member.file_size < storage.nbytes:
            raise FormatError(f"the storage {storage.key!r} is smaller than the pickle says")
        key = (storage.key, dtype if self.is_big_endian else "")
        if key not in self._extents:
            byte_swapper = (
                big_endian_decoder(dtype, member.file_size) if self.is_big_endian else None
            )
            # Only the entry's local header says how much padding precedes the data.
            extent_from = partial(self._extent_from_header, member, byte_swapper)
            header = RecordHeader(
                member.header_offset, _LOCAL_HEADER.size, extent_from, _has_crc(member)
            )
            self._extents[key] = Extent(
                self.stored.name, member.header_offset, member.file_size, header=header
            )
        return self._extents[key]

    def _member(self, name: str) -> zipfile.ZipInfo:
        """Return an entry's directory record, after checking that it is supported and plausible."""
        member = self.members.get(self.folder + name)
        if member is None:
            raise FormatError(f"the archive lacks its entry {name[:200]!r}")
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the archive is encrypted, or compressed other than by deflate")
        if member.compress_type == zipfile.ZIP_STORED:
            is_size_possible = member.file_size == member.compress_size
        else:
            is_size_possible = member.file_size <= member.compress_size * _MAX_DEFLATE_RATIO
        is_header_in_file = 0 <= member.header_offset <= self.stored.size - _LOCAL_HEADER.size
        if not (is_header_in_file and is_size_possible):
            raise FormatError(f"the directory's figures for {name[:200]!r} cannot be right")
        if not _has_crc(member):
            self.unverifiable = "it was saved without CRCs, or under torch's skip_data"
        return member

    def _extent_from_header(
        self, member: zipfile.ZipInfo, byte_swapper: Decoder | None, header: bytes
    ) -> Extent:
        """Return the extent of an entry's data, given the bytes of its local header."""
        magic, name_nbytes, extra_nbytes = _LOCAL_HEADER.unpack(header)
        offset = member.header_offset + _LOCAL_HEADER.size + name_nbytes + extra_nbytes
        if magic != _MAGIC or offset + member.compress_size > self.stored.size:
            raise FormatError(f"the header of the entry {member.filename!r} is damaged")
        hashes = ExpectedHashes(crc32=member.CRC)
        is_uncompressed = member.compress_type == zipfile.ZIP_STORED
        checksum = hashes if is_uncompressed else _InflatedChecksum(hashes)
        decoder = (
            byte_swapper
            if is_uncompressed
            else Decoder(partial(_inflate, member, byte_swapper), member.file_size)
        )
        return Extent(
            self.stored.name,
            offset,
            member.compress_size,
            whole_checksum=checksum if _has_crc(member) else None,
            decoder=decoder,
        )


def _inflate_in_steps(data: memoryview) -> Iterator[bytes]:
    """Yield the inflated data in parts of bounded size.

    A damaged stream just ends early. The caller notices that from the length or the CRC.
    """
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for start in range(0, len(data), _INFLATE_STEP_NBYTES // 4):
            rest: bytes | memoryview = data[start : start + _INFLATE_STEP_NBYTES // 4]
            while output := inflater.decompress(rest, _INFLATE_STEP_NBYTES):
                yield output
                rest = inflater.unconsumed_tail
    except zlib.error:
        return


def _inflate(member: zipfile.ZipInfo, byte_swapper: Decoder | None, data: memoryview) -> object:
    """Return the content of a deflated entry, in little-endian byte order."""
    inflated = bytearray()
    for output in _inflate_in_steps(data):
        inflated += output
        if len(inflated) > member.file_size:
            break
    if len(inflated) != member.file_size:
        raise IntegrityError(f"the compressed entry {member.filename!r} is damaged")
    return byte_swapper.decode(memoryview(inflated)) if byte_swapper else inflated


class _InflatedChecksum:
    """The checksum of a deflated entry, which covers the inflated bytes.

    The class is both a `WholeChecksum` and a `RunningChecksum`. `update` gets the whole extent in
    one call, because an extent with a decoder is never split.
    """

    def __init__(self, hashes: ExpectedHashes) -> None:
        self._hashes = hashes
        self._running = hashes.begin()

    def begin(self) -> "_InflatedChecksum":
        return _InflatedChecksum(self._hashes)

    def update(self, data: memoryview) -> None:
        for output in _inflate_in_steps(data):
            self._running.update(output)

    def mismatch(self) -> str | None:
        return self._running.mismatch()
