"""A fake Hugging Face Hub, with the redirects and errors that a mirror does not reproduce."""

import hashlib
import json
import re
from contextlib import ExitStack
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.web import Web


class Hub:
    """A context manager that serves one repository, org/repo, at `url`.

    The `origin` server resolves revisions and redirects to the `cdn` server, with a URL that is
    valid only for the range that was requested. A test can set `token` to gate the repository,
    clear `can_list` to forbid listing its files, or set `after_request` to a function that the
    origin calls after it has resolved a revision.
    """

    def __init__(self):
        self.commits, self.refs = {}, {}
        self.token = None
        self.can_list = True
        self.after_request = lambda: None
        self.origin, self.cdn = Web(), Web()
        self.origin.handler, self.cdn.handler = self._handle_origin, self._handle_cdn
        self.url = self.origin.url
        self._servers = ExitStack()
        self.commit({})

    def commit(self, files, ref="main"):
        """Point `ref` at a new commit that holds `files` (path to bytes), and return its hash."""
        commit = self.refs[ref] = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = files
        self.cdn.files |= {f"/{commit}/{path}": data for path, data in files.items()}
        return commit

    def _handle_origin(self, request):
        found = re.fullmatch(
            r"(/api/models)?/org/repo/(?:resolve|revision)/([^/]+)/?(.*)", request.path
        )
        if not found:
            request.reply(401, {"X-Error-Code": "RepoNotFound"})
            return
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            request.reply(401, {"X-Error-Code": "GatedRepo"})
            return
        is_listing, revision, path = found.groups()
        commit = self.refs.get(unquote(revision), revision)
        self.after_request()
        if commit not in self.commits:
            request.reply(404, {"X-Error-Code": "RevisionNotFound"})
            return
        if is_listing:
            listing = {"sha": commit, "siblings": [{"rfilename": f} for f in self.commits[commit]]}
            request.reply(200 if self.can_list else 403, body=json.dumps(listing).encode())
            return
        if unquote(path) not in self.commits[commit]:
            request.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        signed = f"{self.cdn.url}/{commit}/{path}?for={request.headers['Range'] or 'any'}"
        request.reply(302, {"Location": signed, "X-Repo-Commit": commit})

    def _handle_cdn(self, request):
        [signed_for] = parse_qs(urlsplit(request.path).query)["for"]
        if signed_for in ("any", request.headers["Range"]):
            request.serve()
        else:
            request.reply(403)

    def __enter__(self):
        self._servers.enter_context(self.origin)
        self._servers.enter_context(self.cdn)
        return self

    def __exit__(self, *_):
        self._servers.close()
