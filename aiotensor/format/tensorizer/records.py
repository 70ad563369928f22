"""A record's header: the hashes and the cipher of one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format.checksums import count_chunks
from aiotensor.format.cursor import Cursor, at_once
from aiotensor.format.manifest import TAG_NBYTES, Extent
from aiotensor.format.parsing import Argon2, KeySlot, ParseSteps, Span, Unlock
from aiotensor.format.whole import Hashes

_CRC32, _SHA256 = 0, 1
_DERIVATION, _CHUNKED, _SINGLE = 1, 2, 3
_NONCE_NBYTES = 24
_SCALAR_ADVICE = "; tensorizer also writes wrong hashes for a meta tensor of rank 0"


class Listed(NamedTuple):
    """An entry of the index."""

    name: bytes
    kind: int
    dtype: bytes
    dims_layout: str
    shape: tuple[int, ...]
    header_offset: int
    data_offset: int
    nbytes: int

    @property
    def label(self) -> str:
        return self.name.removeprefix(b"\x1e").decode(errors="replace")


@dataclass(frozen=True)
class _Secretbox:
    """XSalsa20-Poly1305 with detached tags, whose nonce counts up from chunk to chunk."""

    chunk_nbytes: int
    nonce: int
    tags: bytes
    key: bytes = field(default=b"", repr=False)

    def decrypt(self, chunk: int, sealed: memoryview, plain: memoryview) -> bool:
        opened = self.open(chunk, sealed[:-TAG_NBYTES], self.key)
        if opened is not None:
            plain[:] = opened
        return opened is not None

    def open(self, chunk: int, ciphertext: bytes | memoryview, key: bytes) -> bytes | None:
        from nacl import bindings, exceptions

        nonce = ((self.nonce + chunk) % (1 << 8 * _NONCE_NBYTES)).to_bytes(_NONCE_NBYTES, "little")
        boxed = self.tags[chunk * TAG_NBYTES : (chunk + 1) * TAG_NBYTES] + ciphertext
        try:
            return bindings.crypto_secretbox_open_easy(boxed, nonce, key)
        except exceptions.CryptoError:
            return None


class _Record(NamedTuple):
    hashes: Hashes
    box: _Secretbox | None
    argon2: Argon2 | None


def extent_from(one: Listed, plain: Extent, key: bytes | None, header: bytes) -> Extent:
    hashes, box, _ = _record(one, header, is_encrypted=key is not None)
    if not one.nbytes:
        if mismatch := hashes.begin().mismatch():
            raise IntegrityError(f"tensor {one.label!r} is damaged: {mismatch}")
        return plain
    if box is None or key is None:
        return replace(plain, whole_checksum=hashes)
    cipher = _Secretbox(box.chunk_nbytes, box.nonce, box.tags, key)
    return replace(plain, whole_checksum=hashes, cipher=cipher, chunk_nbytes=box.chunk_nbytes)


def unlock(listed: Sequence[Listed]) -> ParseSteps[bytes]:
    """A wrong key shows only as a failed tag, so keys are tried on the smallest tensor."""
    if not find_spec("nacl"):
        raise ImportError("encrypted .tensors need an extra: pip install 'aiotensor[tensorizer]'")
    smallest = min((one for one in listed if one.nbytes), key=lambda one: one.nbytes, default=None)
    if smallest is None:
        return b""
    header = yield Span(smallest.header_offset, smallest.data_offset - smallest.header_offset)
    _, box, argon2 = _record(smallest, header, is_encrypted=True)
    assert box
    sample = yield Span(smallest.data_offset, min(smallest.nbytes, box.chunk_nbytes))
    opener = partial(_if_it_opens, box, sample)
    key: bytes = yield Unlock([KeySlot(opener), *([KeySlot(opener, argon2)] if argon2 else [])])
    return key


def _if_it_opens(box: _Secretbox, sample: bytes, key: bytes) -> bytes | None:
    return None if box.open(0, sample, key) is None else key


def _record(one: Listed, header: bytes, *, is_encrypted: bool) -> _Record:
    try:
        return at_once(_parse(one, header, is_encrypted))
    except FormatError as error:
        raise IntegrityError(f"the record of {one.label!r} is damaged: {error.args[0]}") from None


def _parse(one: Listed, header: bytes, is_encrypted: bool) -> ParseSteps[_Record]:
    cursor = Cursor.over(header)
    size, _, kind = yield from cursor.unpack("QHB")
    name, dtype = (yield from cursor.sized("H")), (yield from cursor.sized("B"))
    rank, *shape = yield from cursor.unpack(f"B{one.dims_layout}")
    # The hashes cover the header too, but for their own values and the cipher's block.
    hashed, values = bytearray(header), {}
    _, count = yield from cursor.unpack("HB")
    for _ in range(count):
        (algorithm,) = yield from cursor.unpack("B")
        value = values[algorithm] = yield from cursor.sized("B")
        hashed[cursor.position - len(value) : cursor.position] = bytes(len(value))
    block_start = cursor.position
    block = (yield from cursor.sized("Q")) if is_encrypted else b""
    del hashed[block_start : cursor.position]
    (nbytes,) = yield from cursor.unpack("q")
    found = (size, cursor.position, kind, name, dtype, rank, tuple(shape), nbytes)
    if found != (
        len(header),
        len(header),
        one.kind,
        one.name,
        one.dtype,
        len(one.shape),
        one.shape,
        one.nbytes,
    ):
        raise FormatError("it does not agree with the index")
    if not values or values.keys() - {_CRC32, _SHA256}:
        raise FormatError("it has no hash, or one of an unknown type")
    crc32 = int.from_bytes(values[_CRC32], "little") if _CRC32 in values else None
    hashes = Hashes(crc32, values.get(_SHA256), bytes(hashed), "" if shape else _SCALAR_ADVICE)
    box, argon2 = (yield from _crypt_block(Cursor.over(block), nbytes)) if block else (None, None)
    if is_encrypted and nbytes and not box:
        raise FormatError("it has data that is not encrypted, in a file that is")
    return _Record(hashes, box, argon2)


def _crypt_block(block: Cursor, nbytes: int) -> ParseSteps[tuple[_Secretbox | None, Argon2 | None]]:
    box = argon2 = None
    for _ in range(*(yield from block.unpack("H"))):
        item = Cursor.over((yield from block.sized("Q")))
        (kind,) = yield from item.unpack("H")
        if kind == _DERIVATION:
            method, passes, memory_nbytes, algorithm = yield from item.unpack("HQQi")
            if (method, algorithm) != (1, 2):
                raise FormatError("its key derivation is not Argon2id")
            argon2 = Argon2((yield from item.sized("H")), passes, memory_nbytes >> 10, 1)
        elif kind in (_CHUNKED, _SINGLE) and not box:
            box = yield from _box(item, kind, nbytes)
        else:
            raise FormatError(f"it has a second cipher, or one of the unknown type {kind}")
    return box, argon2


def _box(item: Cursor, kind: int, nbytes: int) -> ParseSteps[_Secretbox]:
    whole = max(64, nbytes + -nbytes % 64)
    if kind == _SINGLE:
        chunk_nbytes, count, nonce = whole, 1, (yield from item.read(_NONCE_NBYTES))
    else:
        chunk_nbytes, nonce, count = yield from item.unpack(f"Q{_NONCE_NBYTES}sQ")
    if (
        not chunk_nbytes
        or chunk_nbytes % 64
        or (nbytes and count != count_chunks(nbytes, chunk_nbytes))
    ):
        raise FormatError("it does not have one tag per chunk")
    tags = yield from item.read(count * TAG_NBYTES)
    return _Secretbox(min(chunk_nbytes, whole), int.from_bytes(nonce, "little"), tags)
