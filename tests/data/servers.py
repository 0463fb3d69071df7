"""A loopback web server that can be told to misbehave."""

import hashlib
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request first takes the next of `server.faults`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, body=b"", headers=None, promised=None):
        self.send_response(status)
        for name, value in {"Content-Length": promised or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.logins.append(self.headers["Authorization"])
        self.server.before_reply()
        self.serve(self.server.files.get(self.path.partition("?")[0]))

    do_HEAD = do_PUT = do_DELETE = do_GET

    def serve(self, content):
        fault = next(self.server.faults, None)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.close_connection = fault in ("hang", "drop", "cut") or self.command == "PUT"
        about = {
            "ETag": f'"{hashlib.sha1(content or b"").hexdigest()}"',
            "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT",
        }
        if fault == "hang":
            self.server.closing.wait(60)
        elif fault == "drop":
            pass
        elif isinstance(fault, int) or content is None:
            self.reply(fault or 404, b"a page about the error")
        elif fault == "no ranges" or not asked:
            self.reply(200, content, about)
        elif int(asked[1]) >= len(content):
            self.reply(416, headers={"Content-Range": f"bytes */{len(content)}"})
        else:
            first = int(asked[1]) + (fault == "shifted")
            body = content[first : first + int(asked[2]) + 1 - int(asked[1])]
            span = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(content)}"}
            sent = body[:-1] if fault in ("short", "cut") else body
            self.reply(206, sent, span | about, promised=len(body) if fault == "cut" else None)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.files, self.faults, self.requests, self.logins = {}, iter(()), [], []
        self.closing, self.before_reply = threading.Event(), lambda: None
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def serving(handler=Handler):
    with Server(handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def use_hub(patch, url, cache):
    """Point this process's client of the Hugging Face Hub at a stand-in, with no login."""
    from huggingface_hub import constants, file_download, hf_hub_url

    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # Older versions copy it at import.
        patch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HF_HUB_CACHE", str(cache))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert hf_hub_url("a/b", "c").startswith(url)


class Mirrors(Handler):
    """Three answer in turn."""

    def send_header(self, name, value):
        mirror = len(self.server.requests) % 3
        super().send_header(name, f'"{mirror}{value[1:]}' if name == "ETag" else value)
