"""The header of a tensorizer record, which has one tensor's hashes and encryption parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format.checksums import ExpectedHashes, count_chunks
from aiotensor.format.cursor import Cursor, run_in_memory
from aiotensor.format.manifest import TAG_NBYTES, Extent
from aiotensor.format.parsing import Argon2, KeySlot, ParseSteps, Span, Unlock

# The types of hash in a record's header.
_CRC32, _SHA256 = 0, 1
# The types of item in its encryption block: a key derivation, or one of two kinds of cipher.
_DERIVATION, _CHUNKED, _SINGLE = 1, 2, 3
_NONCE_NBYTES = 24
_SCALAR_ADVICE = "; tensorizer also writes wrong hashes for a meta tensor of rank 0"


class IndexEntry(NamedTuple):
    """What the index says about one tensor. The record's header repeats most of it."""

    name: bytes
    kind: int
    """tensorizer's tensor type, such as parameter or buffer."""
    dtype: bytes
    dims_layout: str
    """The `struct` format of the shape."""
    shape: tuple[int, ...]
    header_offset: int
    data_offset: int
    nbytes: int
    """The stored size, which is zero for a meta tensor."""

    @property
    def label(self) -> str:
        """The name as text, for error messages."""
        return self.name.removeprefix(b"\x1e").decode(errors="replace")


@dataclass(frozen=True)
class _Secretbox:
    """The `Cipher` of one tensor: NaCl's secretbox (XSalsa20-Poly1305) with detached tags.

    The nonce increases by one from each chunk to the next.
    """

    chunk_nbytes: int
    nonce: int
    tags: bytes
    key: bytes = field(default=b"", repr=False)

    def decrypt(self, chunk: int, ciphertext: memoryview, plaintext: memoryview) -> bool:
        opened = self.open(chunk, ciphertext[:-TAG_NBYTES], self.key)
        if opened is not None:
            plaintext[:] = opened
        return opened is not None

    def open(self, chunk: int, ciphertext: bytes | memoryview, key: bytes) -> bytes | None:
        """Return the plaintext of a chunk, or None if it is not authentic under `key`."""
        from nacl import bindings, exceptions

        nonce = ((self.nonce + chunk) % (1 << 8 * _NONCE_NBYTES)).to_bytes(_NONCE_NBYTES, "little")
        boxed = self.tags[chunk * TAG_NBYTES : (chunk + 1) * TAG_NBYTES] + ciphertext
        try:
            return bindings.crypto_secretbox_open_easy(boxed, nonce, key)
        except exceptions.CryptoError:
            return None


class _ParsedHeader(NamedTuple):
    hashes: ExpectedHashes
    box: _Secretbox | None
    argon2: Argon2 | None


def extent_from(
    listed: IndexEntry, bare_extent: Extent, key: bytes | None, header: bytes
) -> Extent:
    """Return `bare_extent` with the hashes and the cipher from the record's `header` added.

    A tensor without data is verified here, because its hashes cover only the header.
    """
    hashes, box, _ = _decode_header(listed, header, is_encrypted=key is not None)
    if not listed.nbytes:
        if mismatch := hashes.begin().mismatch():
            raise IntegrityError(f"tensor {listed.label!r} is damaged: {mismatch}")
        return bare_extent
    if box is None or key is None:
        return replace(bare_extent, whole_checksum=hashes)
    cipher = _Secretbox(box.chunk_nbytes, box.nonce, box.tags, key)
    return replace(bare_extent, whole_checksum=hashes, cipher=cipher, chunk_nbytes=box.chunk_nbytes)


def unlock(index_entries: Sequence[IndexEntry]) -> ParseSteps[bytes]:
    """Ask the caller for the file's key, and return it.

    The format has no key slots, and a wrong key shows only as a tag that does not match. Keys are
    therefore tried on the first chunk of the smallest tensor. If no tensor has data, no key is
    needed and the result is empty.
    """
    if not find_spec("nacl"):
        raise ImportError("encrypted .tensors need an extra: pip install 'aiotensor[tensorizer]'")
    smallest = min(
        (listed for listed in index_entries if listed.nbytes),
        key=lambda listed: listed.nbytes,
        default=None,
    )
    if smallest is None:
        return b""
    header = yield Span(smallest.header_offset, smallest.data_offset - smallest.header_offset)
    _, box, argon2 = _decode_header(smallest, header, is_encrypted=True)
    assert box
    sample = yield Span(smallest.data_offset, min(smallest.nbytes, box.chunk_nbytes))
    try_key = partial(_key_if_correct, box, sample)
    slots = [KeySlot(try_key)]
    if argon2:
        slots.append(KeySlot(try_key, argon2))
    key: bytes = yield Unlock(slots)
    return key


def _key_if_correct(box: _Secretbox, sample: bytes, key: bytes) -> bytes | None:
    return None if box.open(0, sample, key) is None else key


def _decode_header(listed: IndexEntry, header: bytes, *, is_encrypted: bool) -> _ParsedHeader:
    """Decode a record's header. Any fault in it is an `IntegrityError`."""
    try:
        return run_in_memory(_read_header(listed, header, is_encrypted))
    except FormatError as error:
        raise IntegrityError(
            f"the record of {listed.label!r} is damaged: {error.args[0]}"
        ) from None


def _read_header(
    listed: IndexEntry, header: bytes, is_encrypted: bool
) -> ParseSteps[_ParsedHeader]:
    cursor = Cursor.from_bytes(header)
    size, _, kind = yield from cursor.unpack("QHB")
    name, dtype = (yield from cursor.read_prefixed("H")), (yield from cursor.read_prefixed("B"))
    rank, *shape = yield from cursor.unpack(f"B{listed.dims_layout}")
    # The hashes also cover the header, in a form that has the hash values set to zero and the
    # encryption block removed.
    hashed, values = bytearray(header), {}
    _, count = yield from cursor.unpack("HB")
    for _ in range(count):
        (algorithm,) = yield from cursor.unpack("B")
        value = values[algorithm] = yield from cursor.read_prefixed("B")
        hashed[cursor.position - len(value) : cursor.position] = bytes(len(value))
    block_start = cursor.position
    block = (yield from cursor.read_prefixed("Q")) if is_encrypted else b""
    del hashed[block_start : cursor.position]
    (nbytes,) = yield from cursor.unpack("q")
    has_right_size = size == cursor.position == len(header)
    found = (kind, name, dtype, rank, tuple(shape), nbytes)
    expected = (
        listed.kind,
        listed.name,
        listed.dtype,
        len(listed.shape),
        listed.shape,
        listed.nbytes,
    )
    if not has_right_size or found != expected:
        raise FormatError("it does not agree with the index")
    if not values or values.keys() - {_CRC32, _SHA256}:
        raise FormatError("it has no hash, or one of an unknown type")
    crc32 = int.from_bytes(values[_CRC32], "little") if _CRC32 in values else None
    hashes = ExpectedHashes(
        crc32, values.get(_SHA256), bytes(hashed), "" if shape else _SCALAR_ADVICE
    )
    box = argon2 = None
    if block:
        box, argon2 = yield from _read_encryption_block(Cursor.from_bytes(block), nbytes)
    if is_encrypted and nbytes and not box:
        raise FormatError("it has data that is not encrypted, in a file that is")
    return _ParsedHeader(hashes, box, argon2)


def _read_encryption_block(
    block: Cursor, nbytes: int
) -> ParseSteps[tuple[_Secretbox | None, Argon2 | None]]:
    """Return the cipher and the passphrase settings of a tensor. Either may be absent."""
    box = argon2 = None
    (count,) = yield from block.unpack("H")
    for _ in range(count):
        item = Cursor.from_bytes((yield from block.read_prefixed("Q")))
        (kind,) = yield from item.unpack("H")
        if kind == _DERIVATION:
            method, passes, memory_nbytes, algorithm = yield from item.unpack("HQQi")
            if (method, algorithm) != (1, 2):
                raise FormatError("its key derivation is not Argon2id")
            argon2 = Argon2((yield from item.read_prefixed("H")), passes, memory_nbytes >> 10, 1)
        elif kind in (_CHUNKED, _SINGLE) and not box:
            box = yield from _read_secretbox(item, kind, nbytes)
        else:
            raise FormatError(f"it has a second cipher, or one of the unknown type {kind}")
    return box, argon2


def _read_secretbox(item: Cursor, kind: int, nbytes: int) -> ParseSteps[_Secretbox]:
    """Read a cipher's chunk size, nonce and tags. The result does not have its key yet."""
    # No chunk needs to be larger than the tensor, rounded up to a valid chunk size.
    max_chunk_nbytes = max(64, nbytes + -nbytes % 64)
    if kind == _SINGLE:
        chunk_nbytes, count, nonce = max_chunk_nbytes, 1, (yield from item.read(_NONCE_NBYTES))
    else:
        chunk_nbytes, nonce, count = yield from item.unpack(f"Q{_NONCE_NBYTES}sQ")
    if (
        not chunk_nbytes
        or chunk_nbytes % 64
        or (nbytes and count != count_chunks(nbytes, chunk_nbytes))
    ):
        raise FormatError("it does not have one tag per chunk")
    tags = yield from item.read(count * TAG_NBYTES)
    return _Secretbox(min(chunk_nbytes, max_chunk_nbytes), int.from_bytes(nonce, "little"), tags)
