"""A web server on loopback that plays a file host, a model hub or an S3 bucket, and misbehaves on request."""

import json
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0123abcd" * 5


class Server(ThreadingHTTPServer):
    """Serves `files`, by path. `before(request)` runs first, and may answer in its place by returning True."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.sent = {}, [], 0
        self.ranges = self.etags = True
        self.before = lambda request: None

    def add(self, name, path):
        self.files[name] = path.read_bytes()
        return f"{self.url}/{name}"

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    cut = None
    """How many bytes of the body to send before hanging up."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.number, self.cut = len(self.server.requests), None
        parts = urlsplit(self.path)
        name, query = unquote(parts.path).strip("/"), parse_qs(parts.query)
        if self.server.before(self):
            return
        if match := re.fullmatch(r"api/models/(.+)/revision/\w+", name):
            self._list_repository(match[1])
        elif "list-type" in query:
            self._list_bucket(name, query.get("prefix", [""])[0])
        elif (name := re.sub(rf"/resolve/(main|{COMMIT})/", "/", name)) in self.server.files:
            self._send_file(self.server.files[name])
        else:
            self.answer(404)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body[: self.cut])
            with suppress(OSError):
                self.wfile.write(body[: self.cut])
        self.close_connection |= self.cut is not None
        return True

    def _send_file(self, data):
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if self.server.etags else {}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.headers.get("If-Match", headers.get("ETag")) != headers.get("ETag"):
            message = b"<Message>At least one of the pre-conditions you specified did not hold</Message>"
            self.answer(412, b"<Error><Code>PreconditionFailed</Code>%s</Error>" % message)
        elif not span or not self.server.ranges:
            self.answer(200, data, **headers)
        elif (start := int(span[1])) >= len(data):
            self.answer(416)
        else:
            part = data[start : int(span[2]) + 1]
            self.answer(206, part, Content_Range=f"bytes {start}-{start + len(part) - 1}/{len(data)}", **headers)

    def _list_repository(self, repository):
        inside = [name.removeprefix(f"{repository}/") for name in self.server.files if name.startswith(repository)]
        self.answer(200, json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in inside]}).encode())

    def _list_bucket(self, bucket, prefix):
        sizes = {name.removeprefix(f"{bucket}/"): len(data) for name, data in self.server.files.items()}
        keys = [f"<Key>{key}</Key><Size>{size}</Size>" for key, size in sizes.items() if key.startswith(prefix)]
        contents = "".join(f"<Contents>{key}</Contents>" for key in keys)
        self.answer(200, f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{contents}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
