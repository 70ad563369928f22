"""What the `key` option takes."""

import secrets
import unicodedata
from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from aiotensor.core.checks import checked_count
from aiotensor.format import limits

_KEY_NBYTES = 32


def generate_key() -> bytes:
    """32 random bytes. Keep them safe: without them, what they encrypt is lost."""
    return secrets.token_bytes(_KEY_NBYTES)


class Passphrase:
    """A key derived from text with Argon2id. The cost is for saving; a file records its own."""

    __slots__ = ("_iterations", "_memory_nbytes", "_spellings")

    def __init__(self, text: str, *, memory_bytes: int = 64 << 20, iterations: int = 3) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a passphrase must be a string, not {type(text).__name__}")
        if not text:
            raise ValueError("the passphrase is empty")
        self._memory_nbytes = checked_count("memory_bytes", memory_bytes, least=32 << 10)
        self._iterations = checked_count("iterations", iterations)
        is_too_much = memory_bytes > limits.ARGON2_NBYTES or iterations > limits.ARGON2_PASSES
        if is_too_much or memory_bytes * iterations > limits.ARGON2_WORK_NBYTES:
            raise ValueError("the cost is at most 1 GiB, 256 iterations, and 4 GiB multiplied")
        # Keyboards differ in how they compose accents. Other formats take the text as typed.
        forms = dict.fromkeys((unicodedata.normalize("NFC", text), text))
        self._spellings = tuple(form.encode(errors="surrogatepass") for form in forms)

    def __repr__(self) -> str:
        return "Passphrase(...)"


@runtime_checkable
class KeyProvider(Protocol):
    """Keeps a file's key with a key management service."""

    async def wrap(self, key: bytes) -> bytes:
        """Encrypt 32 bytes. The result is stored in the file, in the clear."""

    async def unwrap(self, wrapped: bytes) -> bytes:
        """Undo `wrap`. Raise `WrongKeyError` for what is not this provider's."""


Key: TypeAlias = bytes | Passphrase | KeyProvider
Keys: TypeAlias = Key | Sequence[Key] | None


def checked_keys(keys: object, option: str = "key") -> tuple[Key, ...]:
    """Messages never quote a value."""
    if keys is None:
        return ()
    several = keys if isinstance(keys, list | tuple) else [keys]
    if not several:
        raise ValueError(f"{option} is an empty list; for no encryption, pass None")
    checked: list[Key] = []
    for key in several:
        if isinstance(key, bytes | bytearray | memoryview):
            key = bytes(key)
            if len(key) != _KEY_NBYTES:
                raise ValueError(f"a raw {option} must be 32 bytes, not {len(key)}")
        elif not isinstance(key, Passphrase | KeyProvider):
            raise TypeError(
                f"{option} must be 32 bytes, an aiotensor.Passphrase, a KeyProvider or a list of "
                f"those, not {type(key).__name__}"
            )
        checked.append(key)
    return tuple(checked)
