"""A small hub of data sets on loopback. Each folder OWNER/NAME below its root is a repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "d" * 40
ADDRESS = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w[\w-]*)/[^/]+/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def body(self):
        """None for what is not there."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = ADDRESS.fullmatch(unquote(urlparse(self.path).path))
        if not found or not (folder := self.server.root / found[1]).is_dir():
            return None
        name, action, below = found.groups()
        if action == "resolve":
            return (folder / below).read_bytes() if (folder / below).is_file() else None
        files = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
        if action in ("tree", "paths-info"):
            return json.dumps([{"type": "file", "path": n, "size": files[n], "oid": n} for n in files]).encode()
        siblings = [{"rfilename": file, "size": size} for file, size in files.items()]
        return json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()

    def do_GET(self):
        body = self.body()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_of_data(root, home):
    """Gives the environment of a process that uses it, with its cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": home,
                "HF_HUB_CACHE": home / "hub",
                "HF_HUB_OFFLINE": 0,
                "HF_HUB_DISABLE_TELEMETRY": 1,
                "HF_HUB_DISABLE_UPDATE_CHECK": 1,
                "HF_UPDATE_DOWNLOAD_COUNTS": 0,
            }
        finally:
            server.shutdown()
