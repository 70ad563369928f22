"""What S3's error codes mean."""

import re

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    StoreFullError,
    TransportError,
)

_CREDENTIALS = frozenset({"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"})
_RETRYABLE = frozenset(
    {"RequestTimeout", "InternalError", "SlowDown", "IncompleteBody", "ConditionalRequestConflict"}
)


def s3_refusal(status: int, code: str, wait: float | None = None) -> AiotensorError:
    """Only the code is quoted: the message beside it may hold a signature."""
    answer = f"S3 answered {status}" + (
        f" {code}" if re.fullmatch(r"[A-Za-z][\w.]{0,60}", code) else ""
    )
    if status == 412:
        return SourceChangedError("the object was replaced meanwhile")
    if status == 404 and code != "NoSuchUpload":
        return NotFoundError(f"not found: {answer}")
    if status in (401, 403) or code in _CREDENTIALS:
        return AccessError(f"access denied: {answer}")
    if status == 507 or "QuotaExceeded" in code:
        return StoreFullError(f"the store is full: {answer}")
    passing = status in (408, 429, 500, 502, 503, 504) or code in _RETRYABLE
    return TransportError(answer, retryable=passing, retry_after=wait)
