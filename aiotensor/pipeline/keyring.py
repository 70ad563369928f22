"""From the caller's keys to a file's own, and back."""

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

_LANES = 4
_REMEMBERED = 256


class Keyring:
    """A client's: it derives each passphrase once, and one at a time, for the memory's sake."""

    def __init__(self, workers: ThreadPool) -> None:
        self._workers = workers
        self._salt = secrets.token_bytes(16)
        self._derived: dict[tuple[bytes, Argon2], bytes] = {}
        self._deriving = asyncio.Lock()

    async def unlock(self, key_slots: Sequence[KeySlot], keys: Sequence[Key]) -> bytes:
        if not keys:
            raise WrongKeyError("the file is encrypted, and no key was given")
        _check_cost([key_slot.argon2 for key_slot in key_slots])
        failure: Exception | None = None
        for key in sorted(keys, key=lambda key: not isinstance(key, bytes)):  # cheapest first
            for key_slot in key_slots:
                try:
                    candidates = await self._secrets(key, key_slot)
                except Exception as error:
                    if not isinstance(key, KeyProvider) or isinstance(error, TypeError):
                        raise
                    failure = failure if failure and _is_outage(failure) else error
                    continue
                for secret in candidates:
                    if opened := await self._workers.run(key_slot.open, secret):
                        return opened
        if failure and _is_outage(failure):
            raise failure
        cause = f"; a key provider raised {type(failure).__name__}" if failure else ""
        raise WrongKeyError(f"no key that was given opens the file{cause}") from failure

    async def _secrets(self, key: Key, key_slot: KeySlot) -> list[bytes]:
        if isinstance(key, bytes):
            return [] if key_slot.argon2 or key_slot.wrapped is not None else [key]
        if isinstance(key, Passphrase):
            argon2 = key_slot.argon2
            return [await self._derive(text, argon2) for text in key._spellings] if argon2 else []
        return (
            [] if key_slot.wrapped is None else [_from_provider(await key.unwrap(key_slot.wrapped))]
        )

    async def file_key_for(self, keys: Sequence[Key], file_key: bytes | None = None) -> FileKey:
        """A slot for each key, around `file_key` or a new one."""
        costs = [self._cost(key) if isinstance(key, Passphrase) else None for key in keys]
        _check_cost(costs)
        module = "aiotensor.format.native.encryption"
        encryption = await self._workers.run(importlib.import_module, module)
        file_key = file_key or encryption.new_key()
        slots = []
        for key, argon2 in zip(keys, costs, strict=True):
            if isinstance(key, Passphrase):
                assert argon2
                key = await self._derive(key._spellings[0], argon2)
            if isinstance(key, bytes):
                slots.append(await self._workers.run(encryption.slot, file_key, key, argon2))
            else:
                slots.append(encryption.provider_slot(_from_provider(await key.wrap(file_key))))
        return FileKey(file_key, slots)

    def _cost(self, passphrase: Passphrase) -> Argon2:
        return Argon2(self._salt, passphrase._iterations, passphrase._memory_nbytes >> 10, _LANES)

    async def _derive(self, text: bytes, argon2: Argon2) -> bytes:
        if (text, argon2) not in self._derived:
            async with self._deriving:
                if (text, argon2) not in self._derived:
                    self._derived[text, argon2] = await self._workers.run(_argon2id, text, argon2)
                if len(self._derived) > _REMEMBERED:
                    del self._derived[next(iter(self._derived))]
        return self._derived[text, argon2]

    def forget(self) -> None:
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


def _check_cost(slots: Sequence[Argon2 | None]) -> None:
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


def _from_provider(answer: object) -> bytes:
    if not isinstance(answer, bytes | bytearray):
        raise TypeError(f"a key provider must return bytes, not {type(answer).__name__}")
    return bytes(answer)


def _is_outage(error: Exception) -> bool:
    """A service that is out of reach says nothing about whether the key is right."""
    return isinstance(error, AiotensorError | OSError) and not isinstance(error, WrongKeyError)
