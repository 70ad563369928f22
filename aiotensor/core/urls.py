"""URLs as text: finding the scheme and the name, building related URLs, and hiding secrets.

A "URL" here may also be a local path. Nothing in this module does any I/O.
"""

import hashlib
import re
from urllib.parse import quote, unquote, urlsplit

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:::[A-Za-z0-9]+)*://")  # fsspec chains with ::
# Under these schemes (None is a local path), `%` and `?` are ordinary characters of a name.
_LITERAL_SCHEMES = (None, "s3", "hf", "memory")
_TEXT_SCHEMES = ("s3", "hf", "redis", "rediss")  # their names are UTF-8
# The drivers of these schemes call `urlsplit`, whose errors quote the password.
_SPLIT_SCHEMES = ("file", "http", "https", "redis", "rediss")
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
# A URL after whitespace, a quote or a byte order mark, or with one slash after the scheme, as
# `pathlib.Path` leaves it.
_MANGLED = re.compile(r"[^\w./~]+[\w+.-]+://|[^\w./~]*(https?|s3|rediss?|hf):/", re.IGNORECASE)
_HIDDEN = "***"
_QUERY = re.compile(r"\?[^/?=]*=.*", re.DOTALL)
_SIGNED_QUERY = re.compile(
    r"\?([^?]*&)?(x-amz-[\w-]+|x-goog-[\w-]+|signature|sig|token)=.*", re.IGNORECASE | re.DOTALL
)
# A password may hold a slash only where a URL could have one. Elsewhere, the colon and the `@` are
# more likely in two names, as in `runs/12:30/model@best`.
_USER_AND_PASSWORD = re.compile(r"(^|(?<=[:/]/))[^/:]*:(?!/).*@|(?<=/)[^/:]*:[^/]*@", re.DOTALL)
# In `user:123/abc@host/name`, the password reads as a port and the start of a path. A password
# with an `@` and then a slash likewise reads as a host and a path.
_PASSWORD_AS_PATH = re.compile(r"[^/?#]*[:@][^/?#]*/[^?#]*@(?=[^/?#@]+/)")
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


def without_secrets(url: str) -> str:
    """Return a valid `url` without its user, password, query and fragment, as a receipt has it.

    The `db` parameter of a Redis URL is kept, because it is not a secret. An S3 URL keeps any `?`
    and `#`, which are part of the object's key. For a message, use `redact`.
    """
    scheme = scheme_of(url)
    if scheme in (None, "hf", "memory"):  # an `@` or `?` in these is part of the name
        return url
    start, _, rest = url.partition("://")
    database = re.search(r"[?&](db=\d+)(&|$)", url) if scheme in ("redis", "rediss") else None
    # If the host is not valid, the password has an unescaped `/`, `?` or `#`. Everything up to the
    # last `@` is then dropped.
    rest = re.sub(r"^[^/?#]*@", "", rest) if _has_valid_host(rest) else rest.rpartition("@")[2]
    rest = re.sub(r"(?<=://)[^/]*@", "", rest)  # the credentials of URLs that fsspec chains
    if scheme != "s3":
        rest = re.split(r"[?#]", rest, maxsplit=1)[0]
    return f"{start}://{rest}" + (f"?{database[1]}" if database else "")


def _has_valid_host(after_scheme: str) -> bool:
    host = re.split(r"[/?#]", after_scheme)[0].rpartition("@")[2]
    return bool(_HOST_AND_PORT.fullmatch(host))


def redact(url: str) -> str:
    """Return `url` for a message or a log: without secrets, and with control characters escaped.

    `url` may be malformed. Any part of it that could be a secret is then left out.
    """
    scheme = scheme_of(url)
    if scheme is None:
        return printable(_redact_path(url))
    start, _, rest = url.partition("://")
    if scheme == "memory":
        return printable(url)
    if scheme == "hf":  # an `@` after the first slash names a revision
        rest = re.sub(r"^[^/]*:[^/]*@|^hf_\w+@", "", rest)
        return printable(f"{start}://{_QUERY.sub('', rest)}")
    if not _has_valid_host(rest):
        # An `@` after a `?` may end the password, or be part of the query. Without any `@`, what
        # stands in the port's place may be a password.
        if "@" not in rest and "::" not in rest:
            return printable(f"{start}://{re.split(r'[:/?#]', rest)[0]}:{_HIDDEN}")
        if re.search(r"[?#].*@", rest, re.DOTALL):
            return printable(f"{start}://{_HIDDEN}")
    elif scheme != "file" and (misread := _PASSWORD_AS_PATH.match(rest)):
        url = f"{start}://{rest[misread.end() :]}"
        return printable(without_secrets(url).replace("://", f"://{_HIDDEN}@", 1))
    shown = without_secrets(url)
    return printable(_SIGNED_QUERY.sub("", shown) if scheme == "s3" else shown)


def _redact_path(path: str) -> str:
    """Hide the secrets of a URL that was taken for a path, for example for lack of a scheme."""
    if path.startswith(("/", "./", "../")) and not path.startswith("//") and ":/" not in path:
        return _SIGNED_QUERY.sub("", path)
    return _USER_AND_PASSWORD.sub(f"{_HIDDEN}@", _QUERY.sub("", path))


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


def check_url(url: str) -> None:
    """Raise `ValueError`, without quoting `url`, if it is neither a URL nor a possible path."""
    if not url:
        raise ValueError("the URL is empty")
    scheme = scheme_of(url)
    if not scheme and _MANGLED.match(url):
        raise ValueError(
            "this looks like a URL that has lost a slash, or gained a space or a quote; pass a URL "
            "as a str, or start the path with ./ if it really is a path"
        )
    try:
        # A file's name need not be UTF-8, and Python then spells its bytes as surrogates.
        url.encode(errors="strict" if scheme in _TEXT_SCHEMES else "surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("the URL has a lone surrogate, which is not valid Unicode") from None
    if scheme in _SPLIT_SCHEMES:
        try:
            urlsplit(url)
        except ValueError:
            raise ValueError(
                "the URL is malformed; percent-encode any special characters in its password"
            ) from None


def path_of(url: str) -> str:
    """Return `url` up to the end of the object's name, without credentials or query."""
    return without_secrets(url).partition("?db=")[0] if scheme_of(url) else url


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


def as_folder(url: str) -> str:
    """Return `url` with a slash at the end of its path."""
    return in_folder(url, "")


def in_folder(url: str, name: str) -> str:
    """Return the URL of `name`, which needs no escaping, in the folder `url`."""
    # fsspec chains URLs with "::", and the first of them has the path.
    is_chain = scheme_of(url) not in (None, "file", "memory", "http", "https", *_TEXT_SCHEMES)
    inner, separator, outer = url.partition("::") if is_chain else (url, "", "")
    slash = "/" if url and not path_of(inner).endswith("/") else ""
    return with_name_suffix(inner, slash + name) + separator + outer


def sibling(url: str, name: str) -> str:
    """Return the URL of the object called `name` in the same folder as `url`.

    The query is dropped, because a signature in it is valid for only one object.
    """
    path = re.split(r"[?#]", url, maxsplit=1)[0]
    if scheme_of(url) in ("http", "https") and path.count("/") == 2:
        path += "/"  # without a path, `name` would take the place of the host
    return f"{path.rpartition('/')[0]}/{quote(name)}"


def is_under(url: str, prefix: str) -> bool:
    """Return whether `url` starts with `prefix`, and the match ends at a boundary of the URL.

    For example, `https://a.b/x` is under `https://a.b`, but is not under `https://a`.
    """
    if not url.startswith(prefix):
        return False
    return prefix.endswith("/") or url[len(prefix) : len(prefix) + 1] in ("", "/", "?")
