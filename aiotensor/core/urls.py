"""URLs as text: finding the scheme and the name, building related URLs, and hiding secrets.

A "URL" here may also be a local path. Nothing in this module does any I/O.
"""

import hashlib
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:::[A-Za-z0-9]+)*://")  # fsspec chains with ::
# Under these schemes (None is a local path), `%` and `?` are ordinary characters of a name.
_LITERAL_SCHEMES = (None, "s3", "hf", "memory")
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
# A URL with leading whitespace, or with one slash after the scheme, as `pathlib.Path` leaves it.
_MANGLED = re.compile(r"\s+[\w+.-]+://|(https?|s3|rediss?|hf):/", re.IGNORECASE)
# The query parameters that sign a URL for S3, Google Cloud Storage or CloudFront.
_SIGNATURE = re.compile(
    r"x-amz-.+|x-goog-.+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid",
    re.IGNORECASE,
)
# Azure's parameters have names so short that another server could use them for something else.
# They count as a signature only in a query that also has `sig`.
_AZURE_SIGNATURE = re.compile(r"sig|s[veptris]|spr|sip|srt|ses|sk(oid|tid|[tesv])")


def scheme_of(url: str) -> str | None:
    """Return the scheme in lower case, or None for a local path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else None


def printable(text: str) -> str:
    """Escape control characters, which a terminal would act on instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact(url: str) -> str:
    """Return `url` without its user, password, query and fragment, for messages and logs.

    The `db` parameter of a Redis URL is kept, because it is not a secret. An S3 URL keeps any `?`
    and `#`, which are part of the object's key.
    """
    scheme = scheme_of(url)
    if scheme in (None, "hf", "memory"):  # an `@` or `?` in these is part of the name
        return printable(url)
    start, _, rest = url.partition("://")
    database = re.search(r"[?&](db=\d+)(&|$)", url) if scheme in ("redis", "rediss") else None
    host = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    # If `host` is not a valid host, the password has an unescaped `/`, `?` or `#`. Everything up
    # to the last `@` is then dropped.
    rest = (
        re.sub(r"^[^/?#]*@", "", rest)
        if _HOST_AND_PORT.fullmatch(host)
        else rest.rpartition("@")[2]
    )
    rest = re.sub(r"(?<=://)[^/]*@", "", rest)  # the credentials of URLs that fsspec chains
    if scheme != "s3":
        rest = re.split(r"[?#]", rest, maxsplit=1)[0]
    return printable(f"{start}://{rest}" + (f"?{database[1]}" if database else ""))


def fingerprint(url: str) -> str:
    """Return a hash of `url` that is safe to store or send.

    URLs that differ only in their signature, such as two presigned URLs, have the same hash.
    """
    path, _, query = url.partition("?")
    fields = [field.partition("=") for field in query.split("&")]
    is_azure = any(name == "sig" for name, _, _ in fields)
    signature = _AZURE_SIGNATURE if is_azure else _SIGNATURE
    kept = [field for field in fields if field[0] and not signature.fullmatch(field[0])]
    return hashlib.sha256(repr((path, kept)).encode()).hexdigest()


def check_not_mangled(path: str) -> None:
    """Raise `ValueError` if `path` looks like a damaged URL.

    Messages show local paths unredacted, so a URL that was taken for a path would leak its secrets.
    """
    if _MANGLED.match(path):
        raise ValueError(
            "this looks like a URL that has lost a slash or gained a space; pass a URL as a "
            "str, or start the path with ./ if it really is a path"
        )


def path_of(url: str) -> str:
    """Return `url` up to the end of the object's name, without credentials or query."""
    return redact(url).partition("?db=")[0] if scheme_of(url) else url


def name_of(url: str) -> str:
    """Return the last segment of the path, unescaped, which is the form that `sibling` takes."""
    name = path_of(url).rpartition("/")[2]
    return name if scheme_of(url) in _LITERAL_SCHEMES else unquote(name)


def with_name_suffix(url: str, suffix: str) -> str:
    """Return `url` with `suffix` added to the object's name. A query is kept."""
    if scheme_of(url) in _LITERAL_SCHEMES:
        return url + suffix
    path, mark, query = url.partition("?")
    return path + suffix + mark + query


def sibling(url: str, name: str) -> str:
    """Return the URL of the object called `name` in the same folder as `url`.

    The query is dropped, because a signature in it is valid for only one object.
    """
    folder, _, _ = re.split(r"[?#]", url, maxsplit=1)[0].rpartition("/")
    return f"{folder}/{quote(name)}"


def is_under(url: str, prefix: str) -> bool:
    """Return whether `url` starts with `prefix`, and the match ends at a boundary of the URL.

    For example, `https://a.b/x` is under `https://a.b`, but is not under `https://a`.
    """
    if not url.startswith(prefix):
        return False
    return prefix.endswith("/") or url[len(prefix) : len(prefix) + 1] in ("", "/", "?")
