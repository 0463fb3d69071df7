"""A loopback proxy before the test's S3 server, which can answer "slow down" instead."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.throttles(self.command, self.path):
            self.server.throttled += 1
            status, headers, content = 503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN
        else:
            self.server.passed.append((self.command, self.path))
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            status, content = answer.status, answer.read()
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            if answer.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(content)))
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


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
    """Set `.throttles(method, path)` on it. It keeps `.passed` and counts `.throttled`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.target_port = int(s3.endpoint.rpartition(":")[2])
    server.throttles, server.throttled, server.passed = lambda *_: False, 0, []
    with serving(server) as endpoint:
        server.environment = {**s3.environment, "AWS_ENDPOINT_URL": endpoint}
        yield server
