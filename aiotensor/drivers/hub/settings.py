"""The user's token, and the environment variables that huggingface_hub documents.

huggingface_hub is optional, and reads most of its variables only once, when it is imported. So they
are read here, each time that they are needed. The package is asked for the token, because only it
can renew a login that is about to expire.
"""

import os
from pathlib import Path

from aiotensor.core.errors import AccessError


def _first_set(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def _is_true(*variables: str) -> bool:
    return _first_set(*variables).upper() in ("1", "ON", "YES", "TRUE")


def _expanded(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _home() -> str:
    return _first_set("HF_HOME") or f"{_first_set('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def endpoint() -> str:
    return _first_set("HF_ENDPOINT") or "https://huggingface.co"


def is_offline() -> bool:
    return _is_true("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def allows_implicit_token() -> bool:
    """Return whether the user's token may be sent although the call did not ask for that."""
    return not _is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")


def cache_folder() -> Path:
    return _expanded(_first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or f"{_home()}/hub")


def user_token() -> str:
    """Return the user's current token, or "" if there is none. This blocks."""
    path = _expanded(_first_set("HF_TOKEN_PATH") or f"{_home()}/token")
    token = _token_from_library(path) or _first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
    if not token and os.access(path, os.R_OK):
        token = path.read_text("utf-8")
    return token.removeprefix("\N{BYTE ORDER MARK}").strip()


def _token_from_library(path: Path) -> str | None:
    """Ask huggingface_hub, if it is installed and has the same idea of where the token is."""
    try:
        from huggingface_hub import constants, get_token
    except ImportError:  # it is absent, lacks a dependency, or is too old to have `get_token`
        return None
    if Path(constants.HF_TOKEN_PATH) != path:  # the variables have changed since its import
        return None
    try:
        return get_token()
    except (PermissionError, NotADirectoryError):  # as for a service with no home of its own
        return None
    except Exception as error:
        # The original is not chained, because it may quote a token.
        name = type(error).__name__
        raise AccessError(f"huggingface_hub.get_token() failed with {name}") from None
