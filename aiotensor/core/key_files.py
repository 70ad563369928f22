"""Reads keys and passphrases from files and environment variables.

Error messages name the option and never its value, which may be a key that was put there by
mistake.
"""

import os
from contextlib import suppress
from pathlib import Path

_MAX_FILE_NBYTES = 1 << 16  # in case an option names a checkpoint or a device by mistake


def read_file(option: str, path: str) -> bytes:
    """Return the content of the small file that `option` names."""
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_NBYTES)
    except OSError as error:
        raise ValueError(f"the file of {option} cannot be read: {error.strerror}") from None


def read_variable(option: str, name: str) -> bytes:
    """Return the content of the environment variable that `option` names."""
    if name not in os.environ:
        raise ValueError(f"the variable that {option} names is not set")
    return os.fsencode(os.environ[name])


def parse_key(option: str, content: bytes) -> bytes:
    """Return the key that `content` holds, as hexadecimal digits or as raw bytes."""
    with suppress(ValueError):
        key = bytes.fromhex(content.decode("utf-8-sig"))  # Windows editors may add a BOM
        if len(key) == 32:
            return key
    # Random bytes are almost never all ASCII, so 32 ASCII bytes are text and not a raw key.
    if len(content) == 32 and not content.isascii():
        return content
    raise ValueError(f"{option} needs 64 hexadecimal digits in UTF-8, or 32 raw bytes")


def parse_text(option: str, content: bytes) -> str:
    """Return the text that `content` holds, such as a passphrase, without its last line break."""
    try:
        return content.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ValueError(f"{option} needs text in UTF-8") from None
