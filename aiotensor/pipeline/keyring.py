"""Uses the caller's keys to unlock a file, or to create the key slots of a new one.

An encrypted file has its own random *file key*. The file stores a *key slot* for each of the
caller's keys, which holds the file key wrapped (encrypted) by that key. Any one slot opens the
file. docs/security.md describes the construction.
"""

import asyncio
import importlib
import secrets
from collections.abc import Sequence

from aiotensor.core.errors import AiotensorError, FormatError, WrongKeyError
from aiotensor.core.threads import ThreadPool
from aiotensor.format import limits
from aiotensor.format.encoding import FileKey
from aiotensor.format.parsing import Argon2, KeySlot
from aiotensor.pipeline.keys import Key, KeyProvider, Passphrase

_ARGON2_LANES = 4
_MAX_DERIVED_KEYS = 256


class Keyring:
    """A client's key operations, with a cache of the keys that it has derived from passphrases.

    Derivations run one at a time, because each one may need up to 1 GiB of memory.
    """

    def __init__(self, workers: ThreadPool) -> None:
        self._workers = workers
        # All saves of a client share one salt, so that each passphrase is derived only once.
        self._salt = secrets.token_bytes(16)
        self._derived: dict[tuple[bytes, Argon2], bytes] = {}
        self._derive_lock = asyncio.Lock()

    async def unlock(self, key_slots: Sequence[KeySlot], keys: Sequence[Key]) -> bytes:
        """Try each key on each slot, and return the file key.

        Raises `WrongKeyError` if no key fits. If a key provider was unavailable, raises that
        provider's error instead, because its key might have been the right one.
        """
        if not keys:
            raise WrongKeyError("the file is encrypted, and no key was given")
        _check_slot_limits([key_slot.argon2 for key_slot in key_slots])
        failure: Exception | None = None
        # Raw keys come first, because they need neither a derivation nor a request to a service.
        for key in sorted(keys, key=lambda key: not isinstance(key, bytes)):
            for key_slot in key_slots:
                try:
                    candidates = await self._secrets_to_try(key, key_slot)
                except Exception as error:
                    if not isinstance(key, KeyProvider) or isinstance(error, TypeError):
                        raise
                    if not (failure and _is_outage(failure)):  # keep the first outage
                        failure = error
                    continue
                for secret in candidates:
                    if file_key := await self._workers.run(key_slot.open, secret):
                        return file_key
        if failure and _is_outage(failure):
            raise failure
        cause = f"; a key provider raised {type(failure).__name__}" if failure else ""
        raise WrongKeyError(f"no key that was given opens the file{cause}") from failure

    async def _secrets_to_try(self, key: Key, key_slot: KeySlot) -> list[bytes]:
        """Return the secrets to try on the slot: the raw key, or what `key` derives or unwraps.

        The list is empty if the slot is for another kind of key.
        """
        if isinstance(key, bytes):
            return [] if key_slot.argon2 or key_slot.wrapped is not None else [key]
        if isinstance(key, Passphrase):
            argon2 = key_slot.argon2
            return [await self._derive(text, argon2) for text in key._spellings] if argon2 else []
        if key_slot.wrapped is None:
            return []
        return [_checked_provider_result(await key.unwrap(key_slot.wrapped))]

    async def file_key_for(self, keys: Sequence[Key], file_key: bytes | None = None) -> FileKey:
        """Wrap `file_key`, or a new random file key, in one slot for each of `keys`."""
        settings = [
            self._argon2_settings(key) if isinstance(key, Passphrase) else None for key in keys
        ]
        _check_slot_limits(settings)
        # The module imports `cryptography`, and that import would stall the event loop.
        module = "aiotensor.format.native.encryption"
        encryption = await self._workers.run(importlib.import_module, module)
        file_key = file_key or encryption.new_key()
        slots = []
        for key, argon2 in zip(keys, settings, strict=True):
            if isinstance(key, Passphrase):
                assert argon2
                key = await self._derive(key._spellings[0], argon2)
            if isinstance(key, bytes):
                slots.append(await self._workers.run(encryption.slot, file_key, key, argon2))
            else:
                wrapped = _checked_provider_result(await key.wrap(file_key))
                slots.append(encryption.provider_slot(wrapped))
        return FileKey(file_key, slots)

    def _argon2_settings(self, passphrase: Passphrase) -> Argon2:
        return Argon2(
            self._salt, passphrase._iterations, passphrase._memory_nbytes >> 10, _ARGON2_LANES
        )

    async def _derive(self, text: bytes, argon2: Argon2) -> bytes:
        """Return the key for a passphrase, from the cache if possible."""
        if (text, argon2) not in self._derived:
            async with self._derive_lock:
                if (text, argon2) not in self._derived:
                    self._derived[text, argon2] = await self._workers.run(_argon2id, text, argon2)
                if len(self._derived) > _MAX_DERIVED_KEYS:
                    del self._derived[next(iter(self._derived))]
        return self._derived[text, argon2]

    def forget(self) -> None:
        """Drop the cached keys."""
        self._derived.clear()


def _argon2id(text: bytes, argon2: Argon2) -> bytes:
    from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

    return Argon2id(
        salt=argon2.salt,
        length=32,
        iterations=argon2.iterations,
        lanes=argon2.lanes,
        memory_cost=argon2.memory_kib,
    ).derive(text)


def _check_slot_limits(slots: Sequence[Argon2 | None]) -> None:
    """Raise if a file has too many slots, or if their Argon2 settings are invalid or too costly.

    `slots` has the settings of each slot, or None for a slot that takes no passphrase.
    """
    limits.check("the number of key slots", len(slots), limits.KEY_SLOTS)
    work = 0
    for argon2 in filter(None, slots):
        if (
            len(argon2.salt) < 8
            or argon2.iterations < 1
            or not 0 < argon2.lanes <= argon2.memory_kib // 8
        ):
            raise FormatError("the file's Argon2 settings are not valid")
        limits.check("Argon2's memory in bytes", argon2.memory_kib << 10, limits.ARGON2_NBYTES)
        limits.check("Argon2's number of lanes", argon2.lanes, limits.ARGON2_LANES)
        limits.check("Argon2's number of passes", argon2.iterations, limits.ARGON2_PASSES)
        work += argon2.iterations * (argon2.memory_kib << 10)
    limits.check("Argon2's memory times its passes", work, limits.ARGON2_WORK_NBYTES)


def _checked_provider_result(answer: object) -> bytes:
    if not isinstance(answer, bytes | bytearray):
        raise TypeError(f"a key provider must return bytes, not {type(answer).__name__}")
    return bytes(answer)


def _is_outage(error: Exception) -> bool:
    """Return whether a provider's error means an outage, as opposed to a wrong key."""
    return isinstance(error, AiotensorError | OSError) and not isinstance(error, WrongKeyError)
