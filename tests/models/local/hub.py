"""A model hub on loopback, which serves folders and notes what it is asked."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api
from transformers.utils import hub as transformers_hub

_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(/.*)?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests, self.elsewhere, self.failing = {}, [], [], ()

    def publish(self, name, folder):
        """A new commit on `main` with the folder's files. Returns its hash."""
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        revisions = self.repositories.setdefault(name, {})
        revisions["main"] = revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if found := _FILE.fullmatch(path):
            name, revision, file = found.groups()
            kind = "file"
        elif found := _API.fullmatch(path):
            name, kind, revision, file = found.groups()
        else:
            return self.send(404)
        if name not in self.server.repositories:
            return self.send(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in self.server.repositories[name]:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repositories[name][revision or "main"]
        if file in self.server.failing:
            return self.send(400)
        if file and file not in files:
            return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "file":
            etag = hashlib.sha1(files[file]).hexdigest()
            return self.send(200, {"X-Repo-Commit": commit, "ETag": etag}, files[file])
        if kind == "tree":
            listed = [{"type": "file", "path": n, "size": 1, "oid": commit} for n in files]
            return self.send(200, body=json.dumps(listed).encode())
        siblings = [{"rfilename": each} for each in files]
        info = {"id": name, "sha": commit, "private": False, "siblings": siblings}
        return self.send(200, body=json.dumps(info).encode())

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """The hub that this process uses meanwhile. Any other address is refused, and noted."""
    hub, resolve = Hub(), socket.getaddrinfo

    def only_the_hub(host, port, *arguments, **options):
        if (host, port) != hub.server_address:
            hub.elsewhere.append((host, port))
            raise socket.gaierror("This test may reach only its own hub.")
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for client in (hf_api.api, transformers_hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", hub.url)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
