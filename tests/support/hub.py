"""The hub's redirects and errors, which a mirror does not show. It has one repository, org/repo."""

import hashlib
import json
import re
from contextlib import ExitStack
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.web import Web


class Hub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.token = None
        self.can_list = True
        self.after_request = lambda: None
        self.origin, self.cdn = Web(), Web()
        self.origin.handler, self.cdn.handler = self._answer, self._deliver
        self.url = self.origin.url
        self._running = ExitStack()
        self.commit({})

    def commit(self, files, ref="main"):
        commit = self.refs[ref] = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = files
        self.cdn.files |= {f"/{commit}/{path}": data for path, data in files.items()}
        return commit

    def _answer(self, request):
        found = re.fullmatch(
            r"(/api/models)?/org/repo/(?:resolve|revision)/([^/]+)/?(.*)", request.path
        )
        if not found:
            return request.reply(401, {"X-Error-Code": "RepoNotFound"})
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(401, {"X-Error-Code": "GatedRepo"})
        commit, path = self.refs.get(unquote(found[2]), found[2]), found[3]
        self.after_request()
        if commit not in self.commits:
            return request.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if found[1]:
            listing = {"sha": commit, "siblings": [{"rfilename": f} for f in self.commits[commit]]}
            return request.reply(200 if self.can_list else 403, body=json.dumps(listing).encode())
        if unquote(path) not in self.commits[commit]:
            return request.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        signed = f"{self.cdn.url}/{commit}/{path}?for={request.headers['Range'] or 'any'}"
        request.reply(302, {"Location": signed, "X-Repo-Commit": commit})

    def _deliver(self, request):
        [signed_for] = parse_qs(urlsplit(request.path).query)["for"]
        is_allowed = signed_for in ("any", request.headers["Range"])
        request.serve() if is_allowed else request.reply(403)

    def __enter__(self):
        self._running.enter_context(self.origin)
        self._running.enter_context(self.cdn)
        return self

    def __exit__(self, *_):
        self._running.close()
