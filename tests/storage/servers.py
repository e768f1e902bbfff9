"""A web server and a Hugging Face hub on 127.0.0.1, for what the buckets' emulators cannot do."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, unquote


class Site(http.server.ThreadingHTTPServer):
    """Serves `files`, by path. `refuse` takes a request, and gives a status to fail it with."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.files, self.headers, self.has_ranges = {}, {}, True
        self.refuse = lambda request: None
        self.log = []
        """The method, the path as it was sent, and the size of the reply."""

    def handle_error(self, request, address):
        """A client may hang up once it has the headers."""


class Web(http.server.BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def do_GET(self):
        if status := self.server.refuse(self):
            return self.reply(status)
        return self.answer(unquote(self.path.partition("?")[0]))

    do_HEAD = do_POST = do_GET

    def answer(self, path):
        self.send_file(self.server.files.get(self.path, self.server.files.get(path)))

    def send_file(self, data):
        if data is None:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": hashlib.md5(data).hexdigest(), **self.server.headers}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.has_ranges:
            return self.reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.reply(200, data, headers)

    def reply(self, status, data=b"", headers=None):
        self.server.log.append((self.command, self.path, len(data) * (self.command != "HEAD")))
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))


class Hub(Web):
    """One dataset with no subfolders. `files` maps each commit to its files; the last is main."""

    def answer(self, path):
        kind, revision, name = re.fullmatch(
            r"(?:/api)?/datasets/me/data(?:/([\w-]+)/(\w+)(?:/(.*))?)?", path
        ).groups()
        commit = revision if revision in self.server.files else list(self.server.files)[-1]
        files = self.server.files[commit]
        if kind == "resolve" or name:
            return self.send_file(files.get(name))
        if kind == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            files = {name: files[name] for name in asked["paths"] if name in files}
        found = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        found = found if kind in ("tree", "paths-info") else {"id": "me/data", "sha": commit}
        return self.reply(200, json.dumps(found).encode())


@contextlib.contextmanager
def serving(handler=Web):
    with Site(handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
