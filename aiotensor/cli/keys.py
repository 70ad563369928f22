"""Reads keys and passphrases from files and environment variables.

Keys are never command-line arguments, because those are visible in the list of processes. Error
messages name the flag and never its value, which may be a key that was put there by mistake.
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from aiotensor.pipeline.keys import Key, Passphrase

_MAX_FILE_NBYTES = 1 << 16  # in case a flag names a checkpoint or a device by mistake


def read_keys(arguments: argparse.Namespace, prefix: str = "") -> list[Key] | None:
    """Return the keys that the flags name, or None. The prefix "new_" reads the `--new-` flags."""
    keys: list[Key] = []
    for flag, content in _read_flags(arguments, f"{prefix}key"):
        keys.append(_parse_key(flag, content))
    for flag, content in _read_flags(arguments, f"{prefix}passphrase"):
        keys.append(_parse_passphrase(flag, content))
    return keys or None


def _read_flags(arguments: argparse.Namespace, stem: str) -> list[tuple[str, bytes]]:
    """Return `(flag, content)` for each use of `--<stem>-file` and `--<stem>-env`."""
    contents = []
    for origin, read in [("file", _read_file), ("env", _read_variable)]:
        flag = f"--{stem.replace('_', '-')}-{origin}"
        for value in getattr(arguments, f"{stem}_{origin}"):
            contents.append((flag, read(flag, value)))
    return contents


def _read_file(flag: str, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_NBYTES)
    except OSError as error:
        raise ValueError(f"the file of {flag} cannot be read: {error.strerror}") from None


def _read_variable(flag: str, name: str) -> bytes:
    if name not in os.environ:
        raise ValueError(f"the variable that {flag} names is not set")
    return os.fsencode(os.environ[name])


def _parse_key(flag: str, content: bytes) -> bytes:
    with suppress(ValueError):
        key = bytes.fromhex(content.decode("utf-8-sig"))  # Windows editors may add a BOM
        if len(key) == 32:
            return key
    # Random bytes are almost never all ASCII, so 32 ASCII bytes are text and not a raw key.
    if len(content) == 32 and not content.isascii():
        return content
    raise ValueError(f"{flag} needs 64 hexadecimal digits in UTF-8, or 32 raw bytes")


def _parse_passphrase(flag: str, content: bytes) -> Passphrase:
    try:
        return Passphrase(content.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError:
        raise ValueError(f"{flag} needs text in UTF-8") from None
