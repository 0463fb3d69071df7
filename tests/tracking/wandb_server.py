"""Just enough of a W&B server, on loopback, for the real client to log to."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down, self.run, self.tags, self.rows, self.bodies = False, None, [], [], []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        pass  # A client that gives up hangs up.

    def answer(self, path, request):
        if path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows += map(json.loads, lines)
            return {"exitcode": None, "limits": {}}
        query, variables = request["query"], request.get("variables") or {}
        if "upsertBucket" in query:
            self.run = variables.get("name") or self.run
            self.tags = self.tags if variables.get("tags") is None else variables["tags"]
        last = json.dumps(self.rows[-1] if self.rows else {})
        project = {"name": "p", "entity": {"name": "me"}}
        run = self.run and {
            **{"id": "1", "name": self.run, "displayName": "n", "project": project},
            **{"tags": self.tags, "state": "running", "config": "{}", "summaryMetrics": last},
            **{"historyLineCount": len(self.rows), "historyTail": json.dumps([last])},
            **{
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "wandbConfig": '{"t":1}',
            },
        }
        viewer = {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}
        data = {"viewer": viewer, "upsertBucket": {"bucket": run}, "project": {"run": run}}
        files = {"runID": "1", "uploadHeaders": [], "files": []}
        return {"data": data | {"model": {"bucket": run}, "createRunFiles": files}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.bodies.append(body)
        request, status, answer = json.loads(body), 503, {}
        if not self.server.down:
            status, answer = 200, self.server.answer(self.path, request)
        reply = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
