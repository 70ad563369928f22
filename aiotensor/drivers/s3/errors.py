"""Translates S3's error codes and botocore's exceptions into aiotensor's errors."""

import re

import aiohttp
from botocore import exceptions

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    StoreFullError,
    TransportError,
)
from aiotensor.drivers.http.response import parse_retry_after

_CREDENTIAL_CODES = frozenset(
    {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
)
_RETRYABLE_CODES = frozenset(
    {"RequestTimeout", "InternalError", "SlowDown", "IncompleteBody", "ConditionalRequestConflict"}
)


def error_for_code(status: int, code: str, wait: float | None = None) -> AiotensorError:
    """Return the error for an HTTP status and an S3 error code, such as "SlowDown".

    Only the code is quoted, because the message that S3 sends with it may hold a signature. `wait`
    is the number of seconds that the server asked the client to wait.
    """
    message = f"S3 answered {status}"
    if re.fullmatch(r"[A-Za-z][\w.]{0,60}", code):
        message += f" {code}"
    if status == 412:
        return SourceChangedError("the object was replaced meanwhile")
    if status == 404 and code != "NoSuchUpload":
        return NotFoundError(f"not found: {message}")
    if status in (401, 403) or code in _CREDENTIAL_CODES:
        return AccessError(f"access denied: {message}")
    if status == 507 or "QuotaExceeded" in code:
        return StoreFullError(f"the store is full: {message}")
    retryable = status in (408, 429, 500, 502, 503, 504) or code in _RETRYABLE_CODES
    return TransportError(message, retryable=retryable, retry_after=wait)


def translate_error(error: Exception) -> AiotensorError | ValueError:
    """Translate an exception from botocore or aiohttp, without quoting its message."""
    if isinstance(error, exceptions.ClientError):
        metadata = error.response.get("ResponseMetadata", {})
        code = error.response.get("Error", {}).get("Code") or ""
        wait = parse_retry_after(metadata.get("HTTPHeaders", {}).get("retry-after", ""))
        return error_for_code(metadata.get("HTTPStatusCode", 500), code, wait)
    if isinstance(error, exceptions.ParamValidationError):
        return ValueError("not a valid S3 bucket and key")
    if isinstance(error, exceptions.NoCredentialsError):
        return AccessError("no AWS credentials were found; for a public bucket, set anonymous")
    if isinstance(error, exceptions.SSLError):
        return TransportError("TLS failed: the server's certificate may need ca_file")
    if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
        return TransportError("no progress within the timeout", retryable=True)
    name = type(error).__name__
    if isinstance(
        error, exceptions.ConnectionError | exceptions.HTTPClientError | aiohttp.ClientError
    ):
        return TransportError(f"the connection failed: {name}", retryable=True)
    if any(word in name for word in ("Credential", "Token", "SSO", "Login")):
        return AccessError(f"AWS credentials could not be obtained: {name}")
    return TransportError(f"botocore raised {name}")
