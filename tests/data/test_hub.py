"""A dataset on a local stand-in for the Hub, which answers the few requests that `datasets` makes."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c0ffee00" * 5
CONFIGS = [
    {"config_name": "en", "data_files": [{"split": split, "path": f"{split}.csv"} for split in ("train", "validation")]}
]
FILES = {
    "README.md": f"---\nconfigs: {json.dumps(CONFIGS)}\n---\n".encode(),
    "train.csv": b"text,label\na b,0\nc d,1\ne f,1\n",
    "validation.csv": b"text,label\ng h,0\n",
}
ENTRIES = [
    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    for name, content in FILES.items()
]
# The libraries read the Hub's address when they are imported, so this runs in a separate process.
JOB = """
import datasets, json
from workbench import Spec
from workbench.data import limits
from workbench.data.describe import describe
from workbench.recipe.runtime.readers.rows import read_rows

datasets.config.USE_PARQUET_EXPORT = False  # Otherwise it would contact another host.
results = []
for location, limits.STREAM_BYTES in (("someone/reviews:en", 10**9), ("someone/reviews:en@train", 10)):
    facts = describe(Spec(train=location, max_steps=1, batch_size=2), "encoder")
    results.append([read_rows(split.location, split.dialect)[:]["text"] for split in (facts.train, facts.validation)])
print(json.dumps(results))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        name = path.rpartition("/")[2]
        if "/resolve" in path:
            self.answer(FILES.get(name))
        elif "/tree/" in path:
            self.answer(json.dumps(ENTRIES).encode() if name in (COMMIT, "main") else None)
        else:
            siblings = [{"rfilename": name} for name in FILES]
            self.answer(json.dumps({"id": "someone/reviews", "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer(json.dumps([entry for entry in ENTRIES if entry["path"] in paths]).encode())

    def answer(self, content):
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content or b"")


def test_a_hub_dataset_is_downloaded_or_streamed(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        try:
            job = subprocess.run(
                [sys.executable, "-c", JOB], env=environment, capture_output=True, text=True, check=False
            )
        finally:
            hub.shutdown()
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout) == [[["a b", "c d", "e f"], ["g h"]], [["a b", "c d"], ["g h"]]]
