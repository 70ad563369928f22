"""URLs as text: their scheme, their neighbours, and what is safe to show of them."""

import hashlib
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:::[A-Za-z0-9]+)*://")  # fsspec chains with ::
_WITHOUT_ESCAPES = (None, "s3", "hf", "memory")
_HOST = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
_MANGLED = re.compile(r"\s+[\w+.-]+://|(https?|s3|rediss?|hf):/", re.IGNORECASE)
_SIGNATURE = re.compile(
    r"x-amz-.+|x-goog-.+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid",
    re.IGNORECASE,
)
# Names this short could be any server's own, so they count only beside `sig`.
_AZURE_SIGNATURE = re.compile(r"sig|s[veptris]|spr|sip|srt|ses|sk(oid|tid|[tesv])")


def scheme_of(url: str) -> str | None:
    """The scheme in lower case, or None for a plain path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else None


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact(url: str) -> str:
    """Remove the user, password, query and fragment. Redis's database stays: it is no secret."""
    scheme = scheme_of(url)
    if scheme in (None, "hf", "memory"):  # these have neither, whatever they look like
        return printable(url)
    start, _, rest = url.partition("://")
    database = re.search(r"[?&](db=\d+)(&|$)", url) if scheme in ("redis", "rediss") else None
    if not _HOST.fullmatch(re.split(r"[/?#]", rest)[0].rpartition("@")[2]):
        rest = rest.rpartition("@")[2]  # a password with a character that should be escaped
    else:
        rest = re.sub(r"^[^/?#]*@", "", rest)
    rest = re.sub(r"(?<=://)[^/]*@", "", rest)  # fsspec chains URLs
    if scheme != "s3":
        rest = re.split(r"[?#]", rest, maxsplit=1)[0]
    return printable(f"{start}://{rest}" + (f"?{database[1]}" if database else ""))


def fingerprint(url: str) -> str:
    """Equal for URLs that differ only in their signature, and safe to store or send."""
    path, _, query = url.partition("?")
    fields = [field.partition("=") for field in query.split("&")]
    is_azure = any(name == "sig" for name, _, _ in fields)
    signature = _AZURE_SIGNATURE if is_azure else _SIGNATURE
    kept = [field for field in fields if field[0] and not signature.fullmatch(field[0])]
    return hashlib.sha256(repr((path, kept)).encode()).hexdigest()


def check_not_mangled(path: str) -> None:
    """Messages show a path whole, so a URL and its secrets must not pass for one."""
    if _MANGLED.match(path):
        raise ValueError(
            "this looks like a URL that has lost a slash or gained a space; pass it as a plain "
            "string, or start a path like it with ./"
        )


def path_of(url: str) -> str:
    """The part whose end is the object's name."""
    return redact(url).partition("?db=")[0] if scheme_of(url) else url


def name_of(url: str) -> str:
    """The last part of the path, as `sibling` takes it."""
    name = path_of(url).rpartition("/")[2]
    return name if scheme_of(url) in _WITHOUT_ESCAPES else unquote(name)


def appended(url: str, suffix: str) -> str:
    """The URL of the object whose name is this one's and `suffix`."""
    if scheme_of(url) in _WITHOUT_ESCAPES:
        return url + suffix
    path, mark, query = url.partition("?")
    return path + suffix + mark + query


def sibling(url: str, name: str) -> str:
    """The URL of `name` beside `url`. A query is dropped: it is signed for one object."""
    folder, _, _ = re.split(r"[?#]", url, maxsplit=1)[0].rpartition("/")
    return f"{folder}/{quote(name)}"


def is_under(url: str, prefix: str) -> bool:
    """Whether `prefix` covers `url`. It must end at a boundary, so `//a` is not `//a.b`."""
    if not url.startswith(prefix):
        return False
    return prefix.endswith("/") or url[len(prefix) : len(prefix) + 1] in ("", "/", "?")
