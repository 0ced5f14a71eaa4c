"""A model hub on loopback that speaks as much of the real one's protocol as `huggingface_hub` needs."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROUTES = {
    "tree": r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()",
    "info": r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()",
    "file": r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # model: {branch, tag or commit: (commit, {file: bytes})}
        self.gated = set()
        self.announced = {}  # model: a commit that the API names, as a mirror's may before it has the files
        self.num_requests = 0
        self.downloads = []  # (model, file)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, model, folder, tag="main"):
        files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()}
        commit = hashlib.sha1(model.encode() + b"".join(files.values())).hexdigest()
        self.revisions.setdefault(model, {}).update(dict.fromkeys([tag, commit], (commit, files)))
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.num_requests += 1
        for route, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                return self.answer(route, *match.groups())
        return self.refuse(404, "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, route, model, revision, name):
        if model not in self.server.revisions:
            return self.refuse(401, "RepoNotFound")
        if (revision or "main") not in self.server.revisions[model]:
            return self.refuse(404, "RevisionNotFound")
        commit, files = self.server.revisions[model][revision or "main"]
        if route == "info":
            return self.send(200, json.dumps({"id": model, "sha": self.server.announced.get(model, commit)}).encode())
        if route == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
            return self.send(200, json.dumps(tree).encode())
        if model in self.server.gated:
            return self.refuse(401, "GatedRepo")
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            self.server.downloads.append((model, name))
        return self.send(200, files[name], {"X-Repo-Commit": commit, "ETag": digest(files[name])})

    def refuse(self, status, code):
        self.send(status, b"{}", {"X-Error-Code": code})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()
