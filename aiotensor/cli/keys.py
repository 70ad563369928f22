"""Keys from files and the environment. Arguments would show in the list of processes."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from aiotensor.pipeline.keys import Key, Passphrase


def given(arguments: argparse.Namespace, prefix: str = "") -> list[Key] | None:
    def contents(kind: str) -> list[tuple[str, bytes]]:
        files, variables = (
            getattr(arguments, f"{prefix}{kind}_{place}") for place in ("file", "env")
        )
        flag = f"--{prefix.replace('_', '-')}{kind}"
        return [(f"{flag}-file", _file(f"{flag}-file", path)) for path in files] + [
            (f"{flag}-env", _variable(f"{flag}-env", name)) for name in variables
        ]

    keys: list[Key] = [_raw_key(*found) for found in contents("key")]
    return keys + [_passphrase(*found) for found in contents("passphrase")] or None


# Messages name the flag, never its value: that may be a key, put there by mistake.
def _file(flag: str, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise ValueError(f"the file of {flag} cannot be read: {error.strerror}") from None


def _variable(flag: str, name: str) -> bytes:
    if name not in os.environ:
        raise ValueError(f"the variable that {flag} names is not set")
    return os.fsencode(os.environ[name])


def _raw_key(flag: str, content: bytes) -> bytes:
    with suppress(ValueError):
        if len(key := bytes.fromhex(content.decode("utf-8-sig"))) == 32:
            return key
    if len(content) == 32 and not content.isascii():
        return content
    raise ValueError(f"{flag} needs 64 hexadecimal digits in UTF-8, or 32 raw bytes")


def _passphrase(flag: str, content: bytes) -> Passphrase:
    try:
        return Passphrase(content.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError:
        raise ValueError(f"{flag} needs text in UTF-8") from None
