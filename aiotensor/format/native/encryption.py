"""The ciphers and key slots of a native file. docs/security.md gives the reasoning.

Every AES-GCM key here is either used once, or with the distinct numbers of one file's chunks.
"""

import hmac
import secrets
from functools import partial
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import limits
from aiotensor.format.encoding import FileKey
from aiotensor.format.manifest import TAG_NBYTES
from aiotensor.format.parsing import Argon2, KeySlot

KEY_NBYTES = 32
_CIPHER = "aes-256-gcm"
_MAC_NBYTES = 32

_Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class _KeySlot(msgspec.Struct, array_like=True, tag="key"):
    salt: _Bytes32
    wrapped: bytes


class _PassphraseSlot(_KeySlot, tag="argon2id"):
    argon2_salt: bytes
    iterations: int
    memory_kib: int
    lanes: int


class _ProviderSlot(msgspec.Struct, array_like=True, tag="provider"):
    wrapped: bytes


class _Named(msgspec.Struct):
    cipher: str


class _KeyBlock(_Named):
    commitment: _Bytes32
    slots: list[_KeySlot | _PassphraseSlot | _ProviderSlot]


def _subkey(key: bytes, purpose: str, salt: bytes | None = None) -> bytes:
    return HKDF(SHA256(), KEY_NBYTES, salt, f"aiotensor 1 {purpose}".encode()).derive(key)


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")


def new_key() -> bytes:
    return secrets.token_bytes(KEY_NBYTES)


def slot(file_key: bytes, secret: bytes, argon2: Argon2 | None = None) -> object:
    """For a raw key, or for one that was derived from a passphrase as `argon2` says."""
    salt = secrets.token_bytes(32)
    wrapped = AESGCM(_subkey(secret, "slot", salt)).encrypt(_nonce(0), file_key, None)
    if argon2 is None:
        return _KeySlot(salt, wrapped)
    cost = (argon2.iterations, argon2.memory_kib, argon2.lanes)
    return _PassphraseSlot(salt, wrapped, argon2.salt, *cost)


def provider_slot(wrapped: bytes) -> object:
    return _ProviderSlot(wrapped)


def keying_for(secret: bytes) -> FileKey:
    file_key = new_key()
    return FileKey(file_key, [slot(file_key, secret)])


def key_block(keying: FileKey) -> bytes:
    commitment = _subkey(keying.key, "commitment")
    packed = msgspec.msgpack.encode(_KeyBlock(_CIPHER, commitment, list(keying.slots)))  # type: ignore[arg-type]
    limits.check("the key block's size", len(packed) + _MAC_NBYTES, limits.KEY_BLOCK_NBYTES)
    return packed + _mac(keying.key, packed)


def _mac(file_key: bytes, packed: bytes) -> bytes:
    return hmac.digest(_subkey(file_key, "slots"), packed, "sha256")


def key_slots(block: bytes) -> list[KeySlot]:
    try:
        packed = block[:-_MAC_NBYTES]
        if (cipher := msgspec.msgpack.decode(packed, type=_Named).cipher) != _CIPHER:
            raise FormatError(f"the cipher {cipher[:80]!r} is unknown to this release")
        decoded = msgspec.msgpack.decode(packed, type=_KeyBlock)
    except (msgspec.MsgspecError, RecursionError, ValueError):
        raise FormatError("the key block is malformed") from None
    return [_lock(one, decoded.commitment) for one in decoded.slots]


def _lock(stored: _KeySlot | _ProviderSlot, commitment: bytes) -> KeySlot:
    if isinstance(stored, _ProviderSlot):
        return KeySlot(partial(_committed, commitment), wrapped=stored.wrapped)
    opener = partial(_unwrapped, stored, commitment)
    if not isinstance(stored, _PassphraseSlot):
        return KeySlot(opener)
    cost = (stored.iterations, stored.memory_kib, stored.lanes)
    return KeySlot(opener, Argon2(stored.argon2_salt, *cost))


def _unwrapped(stored: _KeySlot, commitment: bytes, secret: bytes) -> bytes | None:
    cipher = AESGCM(_subkey(secret, "slot", stored.salt))
    try:
        return _committed(commitment, cipher.decrypt(_nonce(0), stored.wrapped, None))
    except InvalidTag:
        return None


def _committed(commitment: bytes, key: bytes) -> bytes | None:
    is_right = len(key) == KEY_NBYTES and hmac.compare_digest(
        _subkey(key, "commitment"), commitment
    )
    return key if is_right else None


def check_key_block(block: bytes, file_key: bytes) -> None:
    if not hmac.compare_digest(_mac(file_key, block[:-_MAC_NBYTES]), block[-_MAC_NBYTES:]):
        raise IntegrityError("the key slots have been changed")


def encrypt_index(file_key: bytes, index: bytes, header: bytes) -> bytes:
    return AESGCM(_subkey(file_key, "index")).encrypt(_nonce(0), index, header)


def decrypt_index(file_key: bytes, stored: memoryview, header: bytes) -> bytes:
    try:
        return AESGCM(_subkey(file_key, "index")).decrypt(_nonce(0), stored, header)
    except InvalidTag:
        raise IntegrityError("the index has been changed") from None


class ChunkCipher:
    def __init__(self, file_key: bytes, tags: bytes = b"") -> None:
        self._cipher = AESGCM(_subkey(file_key, "data"))
        self._tags = tags

    def encrypt(self, chunk: int, plain: memoryview, sealed: memoryview) -> None:
        self._cipher.encrypt_into(_nonce(chunk), plain, None, sealed)

    def decrypt(self, chunk: int, sealed: memoryview, plain: memoryview) -> bool:
        # The library wants the tag right after the ciphertext, where the next chunk begins.
        borrowed = sealed[-TAG_NBYTES:].tobytes()
        sealed[-TAG_NBYTES:] = self._tags[chunk * TAG_NBYTES : (chunk + 1) * TAG_NBYTES]
        try:
            self._cipher.decrypt_into(_nonce(chunk), sealed, None, plain)
        except InvalidTag:
            plain[:] = bytes(len(plain))  # before 51, cryptography leaves what it decrypted
            return False
        sealed[-TAG_NBYTES:] = borrowed
        return True
