"""The zip layout: `data.pkl`, and an entry for each storage."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import decoders, limits
from aiotensor.format.manifest import Decoder, Extent, Header, Manifest
from aiotensor.format.parsing import HEAD_NBYTES, ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.pytorch.pickles import Machine
from aiotensor.format.pytorch.values import Converter, Storage
from aiotensor.format.whole import Hashes

_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, the sizes of the name and the extra field
_MOST_DEFLATION = 1032
_INFLATED_NBYTES = 1 << 20


def looks_like(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def parse(stored: ObjectInfo) -> Parser:
    members = yield from _directory(stored)
    folder = next((name[:-8] for name in members if name.partition("/")[2] == "data.pkl"), None)
    if folder is None:
        raise FormatError("this is a zip archive, but not one that torch.save wrote")
    if f"{folder}constants.pkl" in members:
        raise FormatError("this is a TorchScript program; save its state_dict() instead")
    if sum(member.compress_size for member in members.values()) > stored.size:
        raise FormatError("the file is cut short, or its entries overlap")
    # With their computation turned off, they are all zero.
    archive = _Archive(stored, folder, members, any(member.CRC for member in members.values()))
    pickle = yield from archive.read("data.pkl")
    if f"{folder}byteorder" in members:
        archive.is_big_endian = (yield from archive.read("byteorder")) == b"big"
    top = (machine := Machine()).run(io.BytesIO(pickle))
    converter = Converter(archive.extent_of, machine.steps)
    return Manifest(
        "pytorch",
        converter.tree_of(top),
        unverifiable=None if archive.has_crcs else "it was saved without CRCs",
        omitted=converter.omitted(machine.references),
    )


class _NotFetchedError(Exception):
    pass


class _Tail(io.RawIOBase):
    """A file of which only the end is known, for `zipfile` to find the directory in."""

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


def _directory(stored: ObjectInfo) -> ParseSteps[dict[str, zipfile.ZipInfo]]:
    tail, missing = b"", min(stored.size, HEAD_NBYTES)
    while True:
        limits.check("the size of the zip directory", len(tail) + missing, limits.INDEX_NBYTES)
        tail = (yield Span(stored.size - len(tail) - missing, missing)) + tail
        try:
            with zipfile.ZipFile(_Tail(stored.size, tail)) as archive:
                return {member.filename: member for member in archive.infolist()}
        except _NotFetchedError as error:
            [missing] = error.args
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise FormatError("the file is cut short or damaged: it has no zip directory") from None


@dataclass
class _Archive:
    stored: ObjectInfo
    folder: str
    members: dict[str, zipfile.ZipInfo]
    has_crcs: bool
    is_big_endian: bool = False

    def __post_init__(self) -> None:
        self._extents: dict[tuple[str, str], Extent] = {}

    def read(self, name: str) -> ParseSteps[bytes]:
        member = self._member(name)
        limits.check(
            f"the size of {name}", max(member.file_size, member.compress_size), limits.PICKLE_NBYTES
        )
        most_nbytes = HEAD_NBYTES + member.compress_size * limits.PICKLE_INFLATION
        limits.check(f"the inflated size of {name}", member.file_size, most_nbytes)
        extent = self._located(member, None, (yield Span(member.header_offset, _LOCAL_HEADER.size)))
        data = memoryview((yield Span(extent.offset, extent.nbytes)))
        if extent.whole_checksum:
            running = extent.whole_checksum.begin()
            running.update(data)
            if mismatch := running.mismatch():
                raise IntegrityError(f"{name} is damaged: {mismatch}")
        return bytes(extent.decoder.decode(data) if extent.decoder else data)

    def extent_of(self, storage: Storage, dtype: str) -> Extent:
        member = self._member(f"data/{storage.key}")
        if member.file_size < storage.nbytes:
            raise FormatError(f"the storage {storage.key!r} is smaller than the pickle says")
        key = (storage.key, dtype if self.is_big_endian else "")
        if key not in self._extents:
            swap = decoders.from_big_endian(dtype, member.file_size) if self.is_big_endian else None
            # Only the local header tells how much padding precedes the data.
            locate = partial(self._located, member, swap)
            header = Header(member.header_offset, _LOCAL_HEADER.size, locate, self.has_crcs)
            self._extents[key] = Extent(
                self.stored.name, member.header_offset, member.file_size, header=header
            )
        return self._extents[key]

    def _member(self, name: str) -> zipfile.ZipInfo:
        member = self.members.get(self.folder + name)
        if member is None:
            raise FormatError(f"the archive lacks its entry {name[:200]!r}")
        if member.flag_bits & 1 or member.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise FormatError("the archive is encrypted, or compressed other than by deflate")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        fits = 0 <= member.header_offset <= self.stored.size - _LOCAL_HEADER.size
        if not fits or not (
            member.file_size == member.compress_size
            if is_stored
            else member.file_size <= member.compress_size * _MOST_DEFLATION
        ):
            raise FormatError(f"the directory's figures for {name[:200]!r} cannot be right")
        return member

    def _located(self, member: zipfile.ZipInfo, swap: Decoder | None, header: bytes) -> Extent:
        magic, name_nbytes, extra_nbytes = _LOCAL_HEADER.unpack(header)
        offset = member.header_offset + _LOCAL_HEADER.size + name_nbytes + extra_nbytes
        if magic != _MAGIC or offset + member.compress_size > self.stored.size:
            raise FormatError(f"the header of the entry {member.filename!r} is damaged")
        hashes = Hashes(crc32=member.CRC)
        is_stored = member.compress_type == zipfile.ZIP_STORED
        checksum = hashes if is_stored else _OfInflated(hashes)
        decoder = swap if is_stored else Decoder(partial(_inflate, member, swap), member.file_size)
        return Extent(
            self.stored.name,
            offset,
            member.compress_size,
            whole_checksum=checksum if self.has_crcs else None,
            decoder=decoder,
        )


def _inflated_pieces(data: memoryview) -> Iterator[bytes]:
    """Ends early if the stream is damaged, which its length or CRC then shows."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for start in range(0, len(data), _INFLATED_NBYTES // 4):
            rest: bytes | memoryview = data[start : start + _INFLATED_NBYTES // 4]
            while piece := inflater.decompress(rest, _INFLATED_NBYTES):
                yield piece
                rest = inflater.unconsumed_tail
    except zlib.error:
        return


def _inflate(member: zipfile.ZipInfo, swap: Decoder | None, data: memoryview) -> object:
    plain = bytearray()
    for piece in _inflated_pieces(data):
        plain += piece
        if len(plain) > member.file_size:
            break
    if len(plain) != member.file_size:
        raise IntegrityError(f"the compressed entry {member.filename!r} is damaged")
    return swap.decode(memoryview(plain)) if swap else plain


class _OfInflated:
    """A checksum of what an extent inflates to. Such an extent comes in one piece."""

    def __init__(self, hashes: Hashes) -> None:
        self._hashes = hashes
        self._running = hashes.begin()

    def begin(self) -> "_OfInflated":
        return _OfInflated(self._hashes)

    def update(self, data: memoryview) -> None:
        for piece in _inflated_pieces(data):
            self._running.update(piece)

    def mismatch(self) -> str | None:
        return self._running.mismatch()
