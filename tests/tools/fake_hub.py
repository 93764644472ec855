"""A small Hugging Face hub on loopback, which serves the folders that a test gives it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
ROUTE = re.compile(
    r"/(?P<api>api/models/)?(?P<repo>[^/]+/[^/]+)(?:/(?P<verb>\w+)/?(?P<revision>[^/]+)?/?(?P<file>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.commit = COMMIT
        self.busy = {}  # by a part of a request's method and path: the statuses to answer first
        self.busy_headers = {"Retry-After": 0}
        self.is_stalled = False  # it takes a request, and answers nothing until the client leaves
        self.pulls = []  # pull requests, each with an author, its commits (newest first) and a folder
        self.sent = {}  # bytes, by file
        self.has_ranges = True
        self.most_at_once = None  # a longer range breaks off after this many bytes
        self.most_in_all = None  # and after this many of a file, every range breaks off at once


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_stalled:
            return self.rfile.read()
        for part, statuses in self.server.busy.items():
            if part in f"{self.command} {self.path}" and statuses:
                return self.answer(statuses.pop(), headers=self.server.busy_headers)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if route and route["repo"] == "org/gated":
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        if not route or route["repo"] not in self.server.repositories:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        pulls, name = self.server.pulls, unquote(route["file"] or "")
        if route["verb"] == "discussions":
            found = [{"num": n, "author": {"name": pull["author"]}} for n, pull in enumerate(pulls)]
            return self.answer(200, json.dumps({"discussions": found}).encode())
        if route["verb"] == "commits":
            commits = pulls[int(unquote(route["revision"]).removeprefix("refs/pr/"))]["commits"]
            return self.answer(200, json.dumps([{"id": commit} for commit in commits]).encode())
        folder, commit = self.server.repositories[route["repo"]], self.server.commit
        if pull := next((pull for pull in pulls if pull["commits"][0] == route["revision"]), None):
            folder, commit = pull["folder"], route["revision"]
        if route["revision"] not in (None, "main", COMMIT, commit):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if route["api"]:
            siblings = [{"rfilename": name, "size": path.stat().st_size} for name, path in files.items()]
            return self.answer(
                200,
                json.dumps({"id": route["repo"], "sha": commit, "siblings": siblings}).encode(),
            )
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(name, files[name].read_bytes(), commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        status, hub = 200, self.server
        if hub.has_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, headers["Content-Range"] = 206, f"bytes {span[1]}-{span[2]}/{len(data)}"
            data = data[int(span[1]) : int(span[2]) + 1]
            headers["Content-Length"] = len(data)
            data = data[: hub.most_at_once][: hub.most_in_all and hub.most_in_all - hub.sent.get(name, 0)]
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(data)
        self.answer(status, data, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted a range leaves when it gets the whole
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
