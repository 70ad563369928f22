"""Reads the keys and passphrases that the flags name.

Keys are never command-line arguments, because those are visible in the list of processes.
"""

import argparse

from aiotensor.core import key_files
from aiotensor.pipeline.keys import Key, Passphrase


def read_keys(arguments: argparse.Namespace, prefix: str = "") -> list[Key] | None:
    """Return the keys that the flags name, or None. The prefix "new_" reads the `--new-` flags."""
    keys: list[Key] = []
    for flag, content in _read_flags(arguments, f"{prefix}key"):
        keys.append(key_files.parse_key(flag, content))
    for flag, content in _read_flags(arguments, f"{prefix}passphrase"):
        keys.append(Passphrase(key_files.parse_text(flag, content)))
    return keys or None


def read_trust(arguments: argparse.Namespace) -> list[bytes] | None:
    """Return the PEM text of each `--trust-file`, or None if there is none."""
    paths = arguments.trust_file
    return [key_files.read_file("--trust-file", path) for path in paths] if paths else None


def read_signing_key(arguments: argparse.Namespace) -> bytes | None:
    path = arguments.sign_key_file
    return None if path is None else key_files.read_file("--sign-key-file", path)


def _read_flags(arguments: argparse.Namespace, stem: str) -> list[tuple[str, bytes]]:
    """Return `(flag, content)` for each use of `--<stem>-file` and `--<stem>-env`."""
    contents = []
    for origin, read in [("file", key_files.read_file), ("env", key_files.read_variable)]:
        flag = f"--{stem.replace('_', '-')}-{origin}"
        for value in getattr(arguments, f"{stem}_{origin}"):
            try:
                contents.append((flag, read(flag, value)))
            except ValueError as error:
                if flag != "--new-key-file":
                    raise
                raise ValueError(f"{error}; to create a key, run: aiotensor keygen PATH") from None
    return contents
