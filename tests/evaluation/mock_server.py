"""An OpenAI-compatible server on loopback, whose answers and failures a test chooses."""

import base64
import io
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from PIL import Image


def files_in(request):
    parts = [part for turn in request["messages"] if isinstance(turn["content"], list) for part in turn["content"]]
    urls = [part[part["type"]]["url"] for part in parts if part["type"] != "text"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def width_in(request):
    return Image.open(io.BytesIO(files_in(request)[0])).width


def completion(text, tokens=10, ending="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": ending}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": tokens}}


def failure(status, message="It failed."):
    return status, {"error": {"message": message}}


def tell_width(request):
    return completion(f" {width_in(request)}\n", width_in(request))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(*(self.server.listing if self.path == "/v1/models" else failure(404)))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        self.send(*(self.server.reply(request) if self.path == "/v1/chat/completions" else failure(404)))

    def send(self, status, body):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if content.startswith(b"<") else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.listing, server.reply, server.requests = (200, {"data": [{"id": "small"}]}), tell_width, []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
