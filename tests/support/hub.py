"""What the local stand-ins for the hub have in common."""

import hashlib
from http.server import BaseHTTPRequestHandler


class HubHandler(BaseHTTPRequestHandler):
    """A subclass sets `commit` for each request."""

    def answer(self, content):
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content or b"")

    def log_message(self, *_):
        pass
