"""Translates S3's error codes and botocore's exceptions into aiotensor's errors."""

import re

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    StoreFullError,
    TransportError,
)
from aiotensor.drivers.http.response import (
    RETRYABLE_STATUSES,
    THROTTLING_STATUSES,
    parse_retry_after,
)

_CREDENTIAL_CODES = frozenset(
    {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
)
_RETRYABLE_CODES = frozenset(
    {"RequestTimeout", "InternalError", "IncompleteBody", "ConditionalRequestConflict"}
)
# Some services send these with the status 400 or 403. The names are those of AWS, and of its KMS
# for encrypted buckets.
_THROTTLING_CODES = frozenset(
    {
        "KMS.ThrottlingException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "SlowDown",
        "Throttling",
        "ThrottlingException",
        "TooManyRequests",
    }
)
# The status that an error has when it does not come inside a 200. Any other code counts as a 500.
_STATUS_OF_CODE = {
    "BadDigest": 400,
    "EntityTooLarge": 400,
    "EntityTooSmall": 400,
    "InvalidArgument": 400,
    "InvalidPart": 400,
    "InvalidPartOrder": 400,
    "InvalidRequest": 400,
    "MalformedXML": 400,
    "AccessDenied": 403,
    "AccountProblem": 403,
    "AllAccessDisabled": 403,
    "InvalidAccessKeyId": 403,
    "SignatureDoesNotMatch": 403,
    "NoSuchBucket": 404,
    "NoSuchKey": 404,
    "NoSuchUpload": 404,
    "ConditionalRequestConflict": 409,
    "PreconditionFailed": 412,
    "NotImplemented": 501,
    "ServiceUnavailable": 503,
    "SlowDown": 503,
    "XMinioStorageFull": 507,
}
_ERROR_DOCUMENT = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<Error[\s>]")


def xml_text(name: str, document: bytes) -> str:
    """Return the text of an element in S3's XML error document, or "" if there is none."""
    found = re.search(rb"<%b>([\w.-]+)<" % name.encode(), document)
    return found[1].decode() if found else ""


def true_status(status: int, document: bytes) -> int:
    """Return `status`, or for an error inside a 200, the status that the error usually has.

    S3 sends the 200 of a slow operation before it knows the outcome, to keep the connection open.
    """
    if status == 200 and _ERROR_DOCUMENT.match(document):
        return _STATUS_OF_CODE.get(xml_text("Code", document), 500)
    return status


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
    if code == "NoSuchBucket":
        return NotFoundError(
            f"the bucket does not exist; check its name and the endpoint ({message})"
        )
    if code == "InvalidBucketName":
        return TransportError(f"the bucket's name is not valid ({message})")
    if code in _THROTTLING_CODES:
        return TransportError(message, retryable=True, retry_after=wait or 0.0)
    if status == 404 and code != "NoSuchUpload":
        return NotFoundError(f"not found: {message}")
    if status == 507 or "QuotaExceeded" in code:  # Ceph sends that code with a 403
        return StoreFullError(f"the store is full: {message}")
    if status in (401, 403) or code in _CREDENTIAL_CODES:
        return AccessError(f"access denied: {message}")
    if status in THROTTLING_STATUSES:
        wait = wait or 0.0
    retryable = status in RETRYABLE_STATUSES or code in _RETRYABLE_CODES
    return TransportError(message, retryable=retryable, retry_after=wait)


def translate_error(error: Exception) -> AiotensorError | ValueError:
    """Translate an exception from botocore or aiohttp, without quoting its message."""
    if isinstance(error, exceptions.ClientError):
        metadata = error.response.get("ResponseMetadata", {})
        code = error.response.get("Error", {}).get("Code") or ""
        wait = parse_retry_after(metadata.get("HTTPHeaders", {}).get("retry-after", ""))
        return error_for_code(metadata.get("HTTPStatusCode", 500), code, wait)
    if isinstance(error, ResponseParserError):
        return TransportError("the reply is not the XML that S3 sends", retryable=True)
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
