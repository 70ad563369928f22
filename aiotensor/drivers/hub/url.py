"""The parts of an hf:// URL, and the paths on the hub that they lead to."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

_URL = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_commit(revision: str) -> bool:
    """Return whether a revision is a commit's full hash, as opposed to a branch or a tag."""
    return bool(_COMMIT.fullmatch(revision))


@dataclass(frozen=True)
class HubUrl:
    """The components of an hf:// URL. `str()` turns them back into a URL."""

    kind: str
    """The type of repository: models, datasets or spaces."""
    repo: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubUrl":
        match = _URL.fullmatch(url)
        revision = unquote(match["revision"] or "main") if match else ""
        # Both the path and the revision become paths in the cache.
        if not match or {".", ".."} & {*url.split("/"), *revision.split("/")}:
            raise ValueError("a hub URL has the form hf://org/repo[@revision][/path]")
        kind = (match["kind"] or "models").lower()
        return cls(kind, match["repo"], revision, match["path"] or "")

    def __str__(self) -> str:
        return f"hf://{self._prefix}{self.repo}@{quote(self.revision, safe='')}/{self.path}"

    @property
    def _prefix(self) -> str:
        return "" if self.kind == "models" else f"{self.kind}/"

    @property
    def file_path(self) -> str:
        """The path, on the hub's endpoint, from which the file is downloaded."""
        revision = quote(self.revision, safe="")
        return f"/{self._prefix}{self.repo}/resolve/{revision}/{quote(self.path)}"

    @property
    def listing_path(self) -> str:
        """The path, on the hub's endpoint, that lists all the files of the revision."""
        return f"/api/{self.kind}/{self.repo}/revision/{quote(self.revision, safe='')}"
