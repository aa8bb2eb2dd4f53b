"""A Hugging Face Hub on loopback, with the endpoints that huggingface_hub uses to list and download."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE_PATTERN = re.compile(
    r"(?:/api/models)?/(?P<repository>.+?)/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)(?:/(?P<path>.*))?"
)


@dataclass
class FakeRepository:
    commits: dict = field(default_factory=dict)  # {commit: {path: content}}
    branches: dict = field(default_factory=dict)
    is_gated: bool = False  # as on the Hub, its files can be listed but not downloaded


class FakeHubServer(ThreadingHTTPServer):
    """Serves `repositories`. Every error response repeats the Authorization header, so that a leak is detected."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests = []
        self.downloads = []
        self.authorizations = set()
        self.failure_status = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push_directory(self, name, directory, branch="main"):
        """Commit the files under `directory`, and return the commit."""
        repository = self.repositories.setdefault(name, FakeRepository())
        commit = hashlib.sha1(f"{name}{len(repository.commits)}".encode()).hexdigest()
        paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
        repository.commits[commit] = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        repository.branches[branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.authorizations.add(self.headers.get("Authorization"))
        route = ROUTE_PATTERN.fullmatch(urlsplit(self.path).path)
        if not route:
            return self.send_failure(404, "")
        server.requests.append(route["action"])
        if server.failure_status:
            return self.send_failure(server.failure_status, "")
        repository = server.repositories.get(route["repository"])
        if repository is None:
            return self.send_failure(401, "RepoNotFound")
        revision = unquote(route["revision"])
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return self.send_failure(404, "RevisionNotFound")
        files = repository.commits[commit]
        if route["action"] == "revision":
            return self.send_content(json.dumps({"id": route["repository"], "sha": commit}).encode())
        if route["action"] == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
            return self.send_content(json.dumps(entries).encode())
        if repository.is_gated:
            return self.send_failure(403, "GatedRepo")
        path = unquote(route["path"])
        if path not in files:
            return self.send_failure(404, "EntryNotFound")
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_content(files[path][int(byte_range[1]) : int(byte_range[2]) + 1], 206)
        if self.command == "GET":
            server.downloads.append(path)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        return self.send_content(files[path], headers=headers)

    def do_HEAD(self):
        self.do_GET()

    def send_failure(self, status, code):
        message = f"Rejected {self.headers.get('Authorization')}"
        headers = {"X-Error-Code": code, "X-Error-Message": message}
        self.send_content(json.dumps({"error": message}).encode(), status, headers)

    def send_content(self, content, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
