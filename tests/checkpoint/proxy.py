"""A loopback proxy before the test's S3 server, with the faults of real networks and stores."""

import http.client
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.deadlines import until
from tests.s3 import BUCKET

FAULTS = {
    "throttle": "Answers 503, and passes nothing on",
    "drop": "Hangs up, and passes nothing on",
    "lose": "Passes the request on, and hangs up with no answer",
    "delay": "Passes the request on late",
    "truncate": "Hangs up halfway through the answer",
    "garble": "Has the store keep an upload with a chunk's framing around it, and report success",
    "flip": "Has the store keep an upload with one bit changed, and report success",
}
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.clients.add(self)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self.server.clients.remove(self)

    def forward(self):
        server, length = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        fault = server.fault(self.command, self.path) if len(body) == length else "drop"
        if fault in ("garble", "flip") and (self.command != "PUT" or "?" in self.path or not body):
            fault = None
        server.injected.update([fault] if fault else [])
        self.close_connection = fault in ("drop", "lose", "truncate")
        time.sleep(0.2 if fault == "delay" else 0)
        if fault == "throttle":
            self.reply(503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN)
        elif fault != "drop":
            with server.lock:  # So that `changed` sees each state of the bucket.
                status, headers, content = self.pass_on(body, fault)
                server.passed.append((self.command, self.path))
                if self.command not in ("GET", "HEAD"):
                    try:
                        server.changed()
                    except Exception as error:
                        server.errors.append(error)
            if fault != "lose":
                self.reply(
                    status,
                    headers,
                    content[: len(content) // 2 + 1 if self.close_connection else None],
                )

    def pass_on(self, body, fault):
        if fault in ("garble", "flip"):
            framed = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
            kept = framed if fault == "garble" else body[:-1] + bytes([body[-1] ^ 1])
            key = unquote(self.path).removeprefix(f"/{BUCKET}/")
            tag = self.server.client.put_object(Bucket=BUCKET, Key=key, Body=kept)["ETag"]
            return 200, [("ETag", tag), ("Content-Length", 0)], b""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
        connection.request(self.command, self.path, body, dict(self.headers))
        answer = connection.getresponse()
        content = answer.read()
        headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        connection.close()
        return answer.status, headers, content

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def settle(self):
        """Wait until every client has hung up, and all that it sent has been passed on."""
        time.sleep(0.1)  # For a connection that is not yet accepted.
        until(lambda: not self.clients, lambda: "A client never hung up.", seconds=300)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def proxy_to(s3):
    """Set `.fault(method, path)` on it, to give one of FAULTS or None.

    It keeps `.passed`, counts `.injected`, and calls `.changed()` after each write or deletion.
    What that raises goes to `.errors`.
    """
    server = _Server(("127.0.0.1", 0), _Handler)
    server.target_port, server.client = int(s3.endpoint.rpartition(":")[2]), s3.client()
    server.fault, server.changed = lambda *_: None, lambda: None
    server.injected, server.passed, server.lock = Counter(), [], threading.Lock()
    server.clients, server.errors = set(), []
    with serving(server) as endpoint:
        server.environment = {**s3.environment, "AWS_ENDPOINT_URL": endpoint}
        yield server
