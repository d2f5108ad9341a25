"""A model hub on loopback, for the real client to talk to."""

import hashlib
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import huggingface_hub
import pytest

from afinar.storage import hub

TOKEN, PASSWORD = "hf_" + "s3cret" * 6, "open-sesame"


@dataclass
class FakeHub:
    commits: dict = field(default_factory=dict)
    revisions: dict = field(default_factory=dict)
    downloaded: list = field(default_factory=list)
    fault: str | None = None
    """failing, hanging up, silent, or cutting files short."""

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def answer(self, request):
        if self.fault == "failing":  # as a careless proxy would
            return httpx2.Response(503, json={"error": f"No {request.headers['authorization']}"})
        kind = "(?:/api/models|/api/datasets|/datasets)?"
        route = kind + r"/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        match = re.fullmatch(route, request.url.path)
        repository, action, revision, name = match.groups() if match else [None] * 4
        if repository == "owner/gated":
            return httpx2.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if repository not in self.revisions:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self.revisions[repository].get(revision or "main")):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": p, "size": len(files[p]), "oid": oids[p]} for p in files
            ]
            return httpx2.Response(200, json=tree)
        if action != "resolve":
            return httpx2.Response(200, json={"id": repository, "sha": commit})
        if name not in files:
            return httpx2.Response(404)  # as a mirror does, without the hub's own error code
        if request.method == "GET":
            self.downloaded.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": oids[name]}
        return httpx2.Response(200, headers=headers, content=files[name])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fake = self.server.fake
        if fake.fault == "silent":
            self.rfile.read()  # until the client gives up
        if fake.fault in ("silent", "hanging up"):
            return
        response = fake.answer(
            httpx2.Request(self.command, self.path, headers=self.headers.items())
        )
        self.send_response(response.status_code)
        for header in response.headers.items():
            self.send_header(*header)
        self.end_headers()
        is_cut = fake.fault == "cutting files short" and "/resolve/" in self.path
        if self.command == "GET":
            self.wfile.write(response.content[: 0 if is_cut else None])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache):
    """The client has a token, and an address with a password in it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.fake = FakeHub()
    threading.Thread(target=server.serve_forever, args=[0.005]).start()
    endpoint = f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}"
    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(cache),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(huggingface_hub.constants, name, value)
        patch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        patch.setenv("HF_TOKEN", TOKEN)
        # No timeout, like the default client; but no proxy, and no certificates to load.
        huggingface_hub.set_client_factory(
            lambda: httpx2.Client(timeout=None, trust_env=False, verify=False)
        )
        hub.fetch.cache_clear()
        try:
            yield server.fake
        finally:
            huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)
            hub.fetch.cache_clear()
            server.shutdown()
            server.server_close()
