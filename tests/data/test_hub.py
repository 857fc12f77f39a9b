"""Datasets on a local stand-in for the Hub, which answers the few requests that `datasets` makes."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pytest
from support.hub import HubHandler

FIRST, LATER, OTHER, SORTED = (digit * 40 for digit in "abcd")
LANGUAGES = ["de", "en", "fr", "zu"]


def repository(pattern, files):
    data_files = [{"split": split, "path": pattern.format(split)} for split in ("train", "validation")]
    readme = f"---\nconfigs: {json.dumps([{'config_name': 'all', 'data_files': data_files}])}\n---\n"
    return {name: text.encode() for name, text in ({"README.md": readme} | files).items()}


def reviews(*texts):
    train = "".join(f"{text},{index % 2}\n" for index, text in enumerate(texts))
    return repository("{}.csv", {"train.csv": f"text,label\n{train}", "validation.csv": "text,label\ng h,0\n"})


def shard(language, number, rows):
    return "".join(json.dumps({"text": f"{language} shard {number} row {row}"}) + "\n" for row in range(rows))


# The shards are sorted by language, and the last language has too few rows to keep its turn.
SHARDS = {
    f"{split}-{language}-{number}.json": shard(language, number, 1 if language == "zu" else 3)
    for split, count in (("train", 2), ("validation", 1))
    for language in LANGUAGES
    for number in range(count)
}
COMMITS = {
    FIRST: reviews("a b", "c d", "e f"),
    LATER: reviews("new one", "new two"),
    OTHER: reviews("other one", "other two"),
    SORTED: repository("{}-*.json", SHARDS),
}
HEADS = {"reviews": FIRST, "other": OTHER, "pages": SORTED}
# The libraries read the Hub's address when they are imported, so this runs in a separate process.
JOB = """
import datasets, huggingface_hub, json, os, urllib.request
from workbench import Spec
from workbench.data import hub, limits
from workbench.data.describe import describe
from workbench.recipe.runtime.readers import hub as reader
from workbench.recipe.runtime.readers.rows import convert_records, read_rows

def texts(split, location=None):
    try:
        return [row["text"] for _, row in convert_records(location or split.location, split.dialect)]
    except ValueError as error:
        return str(error)

def set_offline(value):
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = value
    hub.find_dataset.cache_clear()

datasets.config.USE_PARQUET_EXPORT = False  # Otherwise it would contact another host.
results, spec = {}, Spec(train="someone/reviews:all", max_steps=1, batch_size=2)
whole = describe(spec, "encoder")
results["downloaded"] = [read_rows(one.location, one.dialect)[:]["text"] for one in (whole.train, whole.validation)]
set_offline(True)
results["offline"] = [describe(spec, "encoder").train.dialect == whole.train.dialect, texts(whole.train)]
set_offline(False)
limits.STREAM_BYTES = 10
streamed = describe(spec, "encoder")

urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/move")
results["pinned"] = [whole.train.dialect["revisions"], texts(whole.train), texts(streamed.train)]
results["another"] = texts(whole.train, "someone/other")
results["moved"] = datasets.load_dataset("someone/reviews", "all", split="train")[:]["text"]
set_offline(True)
results["stale"] = texts(whole.train)
set_offline(False)

reader.OPEN_SHARDS = 4
pages = describe(Spec(train="someone/pages:all", max_rows=18), "decoder")
results["mixed"] = [texts(pages.train), texts(pages.validation), pages.train.rows, pages.warnings]
print(json.dumps(results))
"""


class Hub(HubHandler):
    def locate(self):
        self.route = unquote(urlparse(self.path).path)
        self.name = re.search(r"someone/(\w+)", self.route)[1]
        named = re.search(r"[0-9a-f]{40}", self.route)
        self.commit = named[0] if named else self.server.heads[self.name]
        self.files = COMMITS[self.commit]
        self.entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.files.items()
        ]

    def do_GET(self):
        if self.path == "/move":
            self.server.heads["reviews"] = self.commit = LATER
            self.answer(b"")
            return
        self.locate()
        last = self.route.rpartition("/")[2]
        if "/resolve" in self.route:
            self.answer(self.files.get(last))
        elif "/tree/" in self.route:
            self.answer(json.dumps(self.entries).encode() if last in (self.commit, "main") else None)
        else:
            siblings = [{"rfilename": name} for name in self.files]
            self.answer(json.dumps({"id": f"someone/{self.name}", "sha": self.commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def do_POST(self):
        self.locate()
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer(json.dumps([entry for entry in self.entries if entry["path"] in paths]).encode())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.heads = dict(HEADS)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(folder),
            "HF_TOKEN": "dummy",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        try:
            job = subprocess.run(
                [sys.executable, "-c", JOB], cwd=folder, env=environment, capture_output=True, text=True, check=False
            )
        finally:
            hub.shutdown()
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


def test_a_hub_dataset_is_downloaded_and_then_read_offline_at_the_same_commit(results):
    assert results["downloaded"] == [["a b", "c d", "e f"], ["g h"]]
    assert results["offline"] == [True, ["a b", "c d", "e f"]]


def test_the_recorded_commit_is_read_after_the_dataset_has_moved_on(results):
    assert results["moved"] == ["new one", "new two"]
    assert results["pinned"] == [{"someone/reviews": FIRST}, ["a b", "c d", "e f"], ["a b", "c d"]]
    assert results["another"] == ["other one", "other two"]


def test_a_cached_copy_of_another_commit_is_not_read_in_its_place(results):
    assert FIRST in results["stale"] and LATER in results["stale"]


def test_a_streamed_dataset_is_read_in_turn_from_all_over_its_shards(results):
    train, validation, rows, warnings = results["mixed"]
    assert [text[:2] for text in train[:8]] == [text[:2] for text in validation[:4]] * 2 == LANGUAGES * 2
    assert len(set(train)) == rows == 18
    assert Counter(text[:2] for text in train) == {"de": 6, "en": 5, "fr": 5, "zu": 2}
    assert len(set(validation)) == 10
    assert all("spread evenly over the split" in warning for warning in warnings) and len(warnings) == 2
