"""URLs as text: their scheme, their neighbours, and what is safe to show of them."""

import re
from urllib.parse import quote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def scheme_of(url: str) -> str | None:
    """The scheme in lower case, or None for a plain path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else None


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact(url: str) -> str:
    """Remove the user, password, query and fragment."""
    if scheme_of(url):
        url = re.sub(r"(?<=://)[^/]*@", "", url, count=1)
        url = re.split(r"[?#]", url, maxsplit=1)[0]
    return printable(url)


def sibling(url: str, name: str) -> str:
    """The URL of `name` beside `url`. A query is dropped: it is signed for one object."""
    folder, _, _ = re.split(r"[?#]", url, maxsplit=1)[0].rpartition("/")
    return f"{folder}/{quote(name)}"


def is_under(url: str, prefix: str) -> bool:
    """Whether `prefix` covers `url`. It must end at a boundary, so `//a` is not `//a.b`."""
    if not url.startswith(prefix):
        return False
    return prefix.endswith("/") or url[len(prefix) : len(prefix) + 1] in ("", "/", "?")
