"""A model hub on loopback, for the real client to talk to."""

import hashlib
import importlib
import json
import re
import threading
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from afinar.storage import hub

httpx = importlib.import_module("httpx" if huggingface_hub.__version__ < "2" else "httpx2")

TOKEN, PASSWORD = "hf_" + "s3cret" * 6, "open-sesame"


@dataclass
class FakeHub:
    commits: dict = field(default_factory=dict)
    revisions: dict = field(default_factory=dict)
    private: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)
    downloaded: list = field(default_factory=list)
    """The files that were asked for whole."""
    bytes_in_pieces: int = 0
    requests: list = field(default_factory=list)
    fault: str | None = None
    """failing, hanging up, silent, cutting files short, or ignoring ranges."""
    busy: int | None = None
    """A status to answer each request with, the first time that it is made."""

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def files(self, repository):
        return self.commits[self.revisions[repository]["main"]]

    def answer(self, request):
        self.requests.append(asked := (request.method, request.url.path))
        if self.fault == "failing":  # as a careless proxy would
            return httpx.Response(503, json={"error": f"No {request.headers['authorization']}"})
        if self.busy and self.requests.count(asked) == 1:
            return httpx.Response(self.busy, json={})
        if request.method in ("POST", "PUT"):
            return self._write(request)
        kind = "(?:/api/models|/api/datasets|/datasets)?"
        route = kind + r"/(\w+/[\w.-]+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        match = re.fullmatch(route, request.url.path)
        repository, action, revision, name = match.groups() if match else [None] * 4
        if repository == "owner/gated":
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if repository not in self.revisions:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self.revisions[repository].get(revision or "main")):
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": p, "size": len(files[p]), "oid": oids[p]} for p in files
            ]
            return httpx.Response(200, json=tree)
        if action != "resolve":
            private = self.private.get(repository, False)
            return httpx.Response(200, json={"id": repository, "sha": commit, "private": private})
        if name not in files:
            return httpx.Response(404)  # as a mirror does, without the hub's own error code
        return self._file(request, name, files[name], {"X-Repo-Commit": commit, "ETag": oids[name]})

    def _file(self, request, name, content, headers):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if span and self.fault != "ignoring ranges":
            content = content[int(span[1]) : int(span[2]) + 1]
            self.bytes_in_pieces += len(content)
            return httpx.Response(206, headers=headers, content=content)
        if request.method == "GET" and not span:
            self.downloaded.append(name)
        return httpx.Response(200, headers=headers, content=content)

    def _write(self, request):
        """Uploads, by way of Git LFS for weights. Only the owner `me` may make them."""
        path, address = request.url.path, f"http://{request.headers['host']}"
        if request.method == "PUT":
            self.blobs[hashlib.sha256(request.content).hexdigest()] = request.content
            return httpx.Response(200)
        first, *lines = map(json.loads, request.content.splitlines())
        if path == "/api/validate-yaml":
            huggingface_hub.ModelCard(first["content"])
            return httpx.Response(200, json={})
        if path == "/api/repos/create":
            if first["organization"] != "me":
                return httpx.Response(403, json={"error": "No rights"})
            self.publish(repository := f"me/{first['name']}", {".gitattributes": b""})
            self.private[repository] = first.get("visibility") == "private"
            return httpx.Response(200, json={"url": f"{address}/{repository}"})
        if path.endswith("/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{address}/blob"}}}
            return httpx.Response(200, json={"objects": [o | actions for o in first["objects"]]})
        repository, action = re.fullmatch(r"/api/models/(.+)/(\w+)/main", path).groups()
        if action == "preupload":
            for file in first["files"]:
                is_large = file["path"].endswith((".safetensors", ".gguf"))
                file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
            return httpx.Response(200, json=first)
        files = dict(self.files(repository))
        for kind, file in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[file["path"]]
            else:
                files[file["path"]] = self.blobs.get(file.get("oid")) or b64decode(file["content"])
        commit = self.publish(repository, files)
        url = f"{address}/{repository}/commit/{commit}"
        return httpx.Response(200, json={"commitUrl": url, "commitOid": commit})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fake = self.server.fake
        if fake.fault == "silent":
            self.rfile.read()  # until the client gives up
        if fake.fault in ("silent", "hanging up"):
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = fake.answer(
            httpx.Request(self.command, self.path, headers=self.headers.items(), content=body)
        )
        self.send_response(response.status_code)
        for header in response.headers.items():
            self.send_header(*header)
        self.end_headers()
        is_cut = fake.fault == "cutting files short" and "/resolve/" in self.path
        if self.command != "HEAD":
            self.wfile.write(response.content[: 0 if is_cut else None])

    do_HEAD = do_POST = do_PUT = do_GET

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
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_CACHE": str(cache),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(huggingface_hub.constants, name, value)
        patch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        patch.setenv("HF_TOKEN", TOKEN)
        # No timeout, like the default client; but no proxy, and no certificates to load.
        huggingface_hub.set_client_factory(
            lambda: httpx.Client(timeout=None, trust_env=False, verify=False)
        )
        hub.fetch.cache_clear()
        try:
            yield server.fake
        finally:
            huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)
            hub.fetch.cache_clear()
            server.shutdown()
            server.server_close()
