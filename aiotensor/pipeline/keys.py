"""The kinds of key that the `key` option takes, and the validation of that option."""

import re
import secrets
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from aiotensor.core.checks import checked_count
from aiotensor.core.sizes import Size, checked_size
from aiotensor.format import limits

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import (
        EllipticCurvePrivateKey,
        EllipticCurvePublicKey,
    )
    from cryptography.hazmat.primitives.asymmetric.ed25519 import (
        Ed25519PrivateKey,
        Ed25519PublicKey,
    )

_KEY_NBYTES = 32
# What `keygen` prints. Its file ends in a line break, and Windows editors may add a BOM.
_HEX_KEY = re.compile(r"\ufeff?\s*([0-9a-fA-F]{64})\s*")


def generate_key() -> bytes:
    """Create a random key for encrypting checkpoints.

    Store the key safely. A checkpoint cannot be recovered without one of its keys.

    Returns:
        32 bytes from the operating system's secure random source, to pass as `key`.

    Example:
        ```python
        key = aiotensor.generate_key()
        await aiotensor.save(state, "model.aiot", key=key)
        state = await aiotensor.load("model.aiot", key=key)
        ```
    """
    return secrets.token_bytes(_KEY_NBYTES)


class Passphrase:
    """A key that is derived from text with Argon2id. Pass it as `key`.

    The two cost arguments apply only when saving. A file records the cost that it was saved with,
    so loading needs just the text. The derivation runs in a worker thread and cannot be cancelled.
    A `Client` remembers the result, so that its later calls need not repeat the work.

    `repr` hides the text, but a pickled `Passphrase` contains it.

    Args:
        text: The passphrase, which must not be empty. It is normalized to Unicode NFC, so it does
            not matter how a keyboard composes accents.
        memory_bytes: The memory that one derivation uses, from 32 KiB to 1 GiB, as a number or
            a size. The default is "64MiB".
        iterations: The number of passes over that memory, from 1 to 256. `memory_bytes` times
            `iterations` may be at most 4 GiB.

    Raises:
        TypeError: `text` is not a string, or a cost has the wrong type.
        ValueError: `text` is empty, or a cost is out of range.

    Example:
        ```python
        key = aiotensor.Passphrase("a long and random phrase")
        await aiotensor.save(state, "model.aiot", key=key)
        state = await aiotensor.load("model.aiot", key=key)
        ```
    """

    __slots__ = ("_iterations", "_memory_nbytes", "_spellings")

    def __init__(self, text: str, *, memory_bytes: Size = 64 << 20, iterations: int = 3) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a passphrase must be a string, not {type(text).__name__}")
        if not text:
            raise ValueError("the passphrase is empty")
        memory_bytes = checked_size("memory_bytes", memory_bytes, minimum=32 << 10)
        self._memory_nbytes = memory_bytes
        self._iterations = checked_count("iterations", iterations)
        is_too_costly = memory_bytes > limits.ARGON2_NBYTES or iterations > limits.ARGON2_PASSES
        if is_too_costly or memory_bytes * iterations > limits.ARGON2_WORK_NBYTES:
            raise ValueError("the cost is at most 1 GiB, 256 iterations, and 4 GiB multiplied")
        # Saves use the NFC form, because keyboards differ in how they compose accents. Loads also
        # try the text as it was typed, because tensorizer does not normalize it.
        forms = dict.fromkeys((unicodedata.normalize("NFC", text), text))
        self._spellings = tuple(form.encode(errors="surrogatepass") for form in forms)

    def __repr__(self) -> str:
        return "Passphrase(...)"


@runtime_checkable
class KeyProvider(Protocol):
    """The protocol for protecting a file's key with a key management service (KMS).

    Each encrypted file has its own random key. A save asks the provider to wrap (encrypt) that key
    and stores the result in the file, and a load asks the provider to unwrap it. The provider never
    sees tensor data. Any object with the two async methods can be passed as `key`; it need not
    inherit from this class.

    If `wrap` needs no secret, as with a public key, then anyone can create a file that the provider
    opens. Load with `expect` in that case.

    Example:
        With a client `kms` for your service (examples/kms_provider.py has one for AWS KMS):

        ```python
        class Provider:
            async def wrap(self, key: bytes) -> bytes:
                return await kms.encrypt(key)

            async def unwrap(self, wrapped: bytes) -> bytes:
                return await kms.decrypt(wrapped)

        await aiotensor.save(state, "model.aiot", key=Provider())
        ```
    """

    async def wrap(self, key: bytes) -> bytes:
        """Encrypt a file's key. An exception from this method fails the save.

        Args:
            key: The file's 32-byte key.

        Returns:
            The bytes that `unwrap` will be given. They are stored in the file as they are, so
            anyone who can read the file can see them.
        """

    async def unwrap(self, wrapped: bytes) -> bytes:
        """Recover a file's key from the result of `wrap`.

        Args:
            wrapped: Bytes from the file. They are not yet authenticated, and may have been wrapped
                by a different provider.

        Returns:
            The file's 32-byte key.

        Raises:
            WrongKeyError: This provider did not wrap these bytes. The load tries its other keys
                and the file's other slots. Any exception not listed here has the same effect.
            OSError: The service is unavailable. If no other key opens the file, the load raises
                this error rather than `WrongKeyError`. The same holds for other aiotensor errors.
            TypeError: The load raises this at once, without trying other keys.
        """


Key: TypeAlias = bytes | Passphrase | KeyProvider
Keys: TypeAlias = Key | str | Sequence[Key | str] | None
"""The `key` option. A save lets each key of a list open the file, and a load tries each."""
Sign: TypeAlias = "Ed25519PrivateKey | EllipticCurvePrivateKey | bytes | str | None"
PublicKey: TypeAlias = "Ed25519PublicKey | EllipticCurvePublicKey | bytes | str"
Trust: TypeAlias = "PublicKey | Sequence[PublicKey] | None"


def checked_keys(keys: object, option: str = "key") -> tuple[Key, ...]:
    """Validate a key option and return its keys, or an empty tuple for None.

    `option` is the name to use in messages. Messages never quote a value, which may be a secret.
    """
    if keys is None:
        return ()
    given = keys if isinstance(keys, list | tuple) else [keys]
    if not given:
        raise ValueError(f"{option} is an empty list; for no encryption, pass None")
    checked: list[Key] = []
    for key in given:
        if isinstance(key, bytes | bytearray | memoryview):
            key = bytes(key)
            if len(key) != _KEY_NBYTES:
                raise ValueError(f"a raw {option} must be 32 bytes, not {len(key)}")
        elif isinstance(key, str) and not isinstance(key, KeyProvider):
            if not (digits := _HEX_KEY.fullmatch(key)):
                raise TypeError(
                    f"{option} can be text only if that is the 64 hexadecimal digits from "
                    "`aiotensor keygen`; for a passphrase, pass aiotensor.Passphrase(text)"
                )
            key = bytes.fromhex(digits[1])
        elif not isinstance(key, Passphrase | KeyProvider):
            raise TypeError(
                f"{option} must be 32 bytes, 64 hexadecimal digits, an aiotensor.Passphrase, "
                f"a KeyProvider or a list of those, not {type(key).__name__}"
            )
        checked.append(key)
    return tuple(checked)
