"""A hub on loopback with the routes that huggingface_hub uses, a log of requests, and faults on demand."""

import hashlib
import json
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

MODEL = "acme/tiny"
PAGE_SIZE = 5


@dataclass
class Request:
    target: str
    headers: dict[str, str]

    @property
    def file(self) -> str | None:
        _, found, rest = urlsplit(self.target).path.partition("/resolve/")
        return unquote(rest.partition("/")[2]) if found else None


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    cut_after: int | None = None  # the connection closes after this many bytes of the body


def is_lfs(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".model"))


def git_hash(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def blob_name(name: str, data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() if is_lfs(name) else git_hash(data)


def tree_entry(name: str, data: bytes) -> dict:
    entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
    if is_lfs(name):
        entry["oid"] = git_hash(b"pointer to " + data)
        entry["lfs"] = {"oid": blob_name(name, data), "size": len(data), "pointerSize": 134}
        entry["xetHash"] = hashlib.sha256(b"xet" + data).hexdigest()
    return entry


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(request)
        reply = self.server.tamper(request, self.server.answer(request))
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(len(reply.body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body[: reply.cut_after])
        self.close_connection = reply.cut_after is not None

    do_HEAD = do_GET

    def handle(self):
        try:
            super().handle()
        except (ConnectionError, ssl.SSLError):
            pass  # clients hang up on replies that they refuse

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, tls: ssl.SSLContext | None = None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.requests: list[Request] = []
        self.tamper: Callable[[Request, Reply], Reply] = lambda request, reply: reply
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, files: dict[str, bytes], ref: str = "main") -> str:
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def fetched(self) -> list[str]:
        return sorted(request.file for request in self.requests if request.file)

    def ranges(self, name: str) -> list[str | None]:
        return [request.headers.get("range") for request in self.requests if request.file == name]

    def answer(self, request: Request) -> Reply:
        url = urlsplit(request.target)
        owner, name, route, revision, *_ = map(unquote, url.path.removeprefix("/api/models")[1:].split("/"))
        if f"{owner}/{name}" != MODEL:
            return Reply(401, headers={"X-Error-Message": "Invalid username or password."})
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            return Reply(body=json.dumps({"id": MODEL, "sha": commit}).encode())
        if route == "tree":
            return self.tree_page(commit, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        return self.file(commit, request)

    def tree_page(self, commit: str, start: int) -> Reply:
        files = self.commits[commit]
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "size": 0, "oid": git_hash(b"")} for name in folders]
        entries += [tree_entry(name, data) for name, data in files.items()]
        end = start + PAGE_SIZE
        link = f'<{self.url}/api/models/{MODEL}/tree/{quote(commit)}?recursive=true&cursor={end}>; rel="next"'
        return Reply(body=json.dumps(entries[start:end]).encode(), headers={"Link": link} if end < len(entries) else {})

    def file(self, commit: str, request: Request) -> Reply:
        data = self.commits[commit].get(request.file)
        if data is None:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{blob_name(request.file, data)}"'}
        if "range" not in request.headers:
            return Reply(200, data, headers)
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(data) - 1)
        return Reply(206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
