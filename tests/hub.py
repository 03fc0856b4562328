"""A model hub on loopback that has one model, someone/small."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "0" * 40


@contextlib.contextmanager
def hub_serving(folder, home):
    """Yields the environment that points the hub client at it."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    about = {"id": "someone/small", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, body = self.path.partition("?")[0], None
            if path.startswith("/someone/small/resolve/"):
                body = files.get(path.rpartition("/")[2])
            elif path.startswith("/api/models/someone/small"):
                body = json.dumps(tree if "/tree/" in path else about).encode()
            self.send_response(200 if body else 404)
            found = {"ETag": f'"{hashlib.sha1(body or b"").hexdigest()}"', "X-Repo-Commit": COMMIT}
            for name, value in (found if body else {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(home),
                "HF_HUB_OFFLINE": "0",
            }
        finally:
            server.shutdown()
