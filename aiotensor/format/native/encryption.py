"""The ciphers and key slots of a native file. docs/security.md explains the construction.

Each file has a random file key, from which the keys for its index and data are derived. The key
block stores the file key once for each of the application's keys, in a key slot.

AES-GCM must never reuse a nonce with the same key. Every AES-GCM key here encrypts either a single
message, or the chunks of one file with each chunk's number as the nonce.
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


class _RawKeySlot(msgspec.Struct, array_like=True, tag="key"):
    """The file key, encrypted with a key that is derived from a raw key and `salt`."""

    salt: _Bytes32
    wrapped: bytes


class _PassphraseSlot(_RawKeySlot, tag="argon2id"):
    """A slot whose raw key is derived from a passphrase with these Argon2id settings."""

    argon2_salt: bytes
    iterations: int
    memory_kib: int
    lanes: int


class _ProviderSlot(msgspec.Struct, array_like=True, tag="provider"):
    """The file key, as a key provider wrapped it."""

    wrapped: bytes


class _CipherName(msgspec.Struct):
    """The member of the key block that is decoded first. Another cipher may change the rest."""

    cipher: str


class _KeyBlock(_CipherName):
    commitment: _Bytes32
    """A value derived from the file key. GCM alone does not tie a ciphertext to one key."""
    slots: list[_RawKeySlot | _PassphraseSlot | _ProviderSlot]


def _subkey(key: bytes, purpose: str, salt: bytes | None = None) -> bytes:
    """Derive an independent key for one purpose, with HKDF-SHA256."""
    return HKDF(SHA256(), KEY_NBYTES, salt, f"aiotensor 1 {purpose}".encode()).derive(key)


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")


def new_key() -> bytes:
    return secrets.token_bytes(KEY_NBYTES)


def slot(file_key: bytes, secret: bytes, argon2: Argon2 | None = None) -> object:
    """Return a key slot that stores `file_key` encrypted under `secret`.

    `secret` is a raw key, or a key that was derived from a passphrase with the settings `argon2`.
    """
    salt = secrets.token_bytes(32)
    wrapped = AESGCM(_subkey(secret, "slot", salt)).encrypt(_nonce(0), file_key, None)
    if argon2 is None:
        return _RawKeySlot(salt, wrapped)
    cost = (argon2.iterations, argon2.memory_kib, argon2.lanes)
    return _PassphraseSlot(salt, wrapped, argon2.salt, *cost)


def provider_slot(wrapped: bytes) -> object:
    """Return a key slot for a file key that a key provider has wrapped."""
    return _ProviderSlot(wrapped)


def new_file_key(secret: bytes) -> FileKey:
    """Create a random file key, with one slot that the raw key `secret` opens."""
    file_key = new_key()
    return FileKey(file_key, [slot(file_key, secret)])


def key_block(file_key: FileKey) -> bytes:
    """Return the key block as it is stored: the encoded slots, followed by their MAC."""
    commitment = _subkey(file_key.key, "commitment")
    packed = msgspec.msgpack.encode(_KeyBlock(_CIPHER, commitment, list(file_key.slots)))  # type: ignore[arg-type]
    limits.check("the key block's size", len(packed) + _MAC_NBYTES, limits.KEY_BLOCK_NBYTES)
    return packed + _mac(file_key.key, packed)


def _mac(file_key: bytes, packed: bytes) -> bytes:
    return hmac.digest(_subkey(file_key, "slots"), packed, "sha256")


def key_slots(block: bytes) -> list[KeySlot]:
    """Decode the slots of a key block. They are not authenticated until `check_key_block`."""
    try:
        packed = block[:-_MAC_NBYTES]
        cipher = msgspec.msgpack.decode(packed, type=_CipherName).cipher
        if cipher != _CIPHER:
            raise FormatError(f"the cipher {cipher[:80]!r} is unknown to this release")
        decoded = msgspec.msgpack.decode(packed, type=_KeyBlock)
    except (msgspec.MsgspecError, RecursionError, ValueError):
        raise FormatError("the key block is malformed") from None
    return [_as_key_slot(stored, decoded.commitment) for stored in decoded.slots]


def _as_key_slot(stored: _RawKeySlot | _ProviderSlot, commitment: bytes) -> KeySlot:
    if isinstance(stored, _ProviderSlot):
        return KeySlot(partial(_key_if_committed, commitment), wrapped=stored.wrapped)
    unwrap = partial(_unwrap_file_key, stored, commitment)
    if not isinstance(stored, _PassphraseSlot):
        return KeySlot(unwrap)
    cost = (stored.iterations, stored.memory_kib, stored.lanes)
    return KeySlot(unwrap, Argon2(stored.argon2_salt, *cost))


def _unwrap_file_key(stored: _RawKeySlot, commitment: bytes, secret: bytes) -> bytes | None:
    """Return the file key in a slot, or None if `secret` is the wrong key."""
    cipher = AESGCM(_subkey(secret, "slot", stored.salt))
    try:
        return _key_if_committed(commitment, cipher.decrypt(_nonce(0), stored.wrapped, None))
    except InvalidTag:
        return None


def _key_if_committed(commitment: bytes, key: bytes) -> bytes | None:
    """Return `key` if it is the file key that the key block commits to, and otherwise None."""
    if len(key) == KEY_NBYTES and hmac.compare_digest(_subkey(key, "commitment"), commitment):
        return key
    return None


def check_key_block(block: bytes, file_key: bytes) -> None:
    """Raise `IntegrityError` if the key block does not match its MAC."""
    if not hmac.compare_digest(_mac(file_key, block[:-_MAC_NBYTES]), block[-_MAC_NBYTES:]):
        raise IntegrityError("the key slots have been changed")


def encrypt_index(file_key: bytes, index: bytes, header: bytes) -> bytes:
    """Encrypt the index. The file's `header` is authenticated with it, as associated data."""
    return AESGCM(_subkey(file_key, "index")).encrypt(_nonce(0), index, header)


def decrypt_index(file_key: bytes, stored: memoryview, header: bytes) -> bytes:
    try:
        return AESGCM(_subkey(file_key, "index")).decrypt(_nonce(0), stored, header)
    except InvalidTag:
        raise IntegrityError("the index has been changed") from None


class ChunkCipher:
    """The `Cipher` and `ChunkEncryptor` of one file.

    `tags` is the concatenated tags of all chunks, from the index. Only decrypting needs it.
    """

    def __init__(self, file_key: bytes, tags: bytes = b"") -> None:
        self._cipher = AESGCM(_subkey(file_key, "data"))
        self._tags = tags

    def encrypt(self, chunk: int, plaintext: memoryview, ciphertext: memoryview) -> None:
        self._cipher.encrypt_into(_nonce(chunk), plaintext, None, ciphertext)

    def decrypt(self, chunk: int, ciphertext: memoryview, plaintext: memoryview) -> bool:
        # cryptography expects the tag right after the ciphertext, where the next chunk begins.
        # Save the bytes there, put the tag in their place, and restore them afterwards.
        overwritten = ciphertext[-TAG_NBYTES:].tobytes()
        ciphertext[-TAG_NBYTES:] = self._tags[chunk * TAG_NBYTES : (chunk + 1) * TAG_NBYTES]
        try:
            self._cipher.decrypt_into(_nonce(chunk), ciphertext, None, plaintext)
        except InvalidTag:
            # Before version 51, cryptography leaves the unauthenticated plaintext in the buffer.
            plaintext[:] = bytes(len(plaintext))
            return False
        ciphertext[-TAG_NBYTES:] = overwritten
        return True
