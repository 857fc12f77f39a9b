"""Files, folders, globs, URLs and dataset repositories."""

import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import fsspec
import huggingface_hub
import pytest

from workbench.data import limits

TABLE = "text,label\na b,0\nc d,1\n"
ROWS = [("a b", "0"), ("c d", "1")]


@pytest.fixture
def server(tmp_path):
    """Serves the working folder, and like many servers does not support range requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def classes():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    return datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": [1, 0, -1]}, features)


@pytest.mark.parametrize("location", ["shards", "shards/*.csv", "shards/**/*.csv"])
def test_shards_are_read_in_order_and_jupyter_checkpoints_are_ignored(location, write, facts, values):
    write("shards/b.csv", "Label,Text\n1,e f\n")
    write("shards/a.csv", TABLE)
    write("shards/.ipynb_checkpoints/a-checkpoint.csv", TABLE)
    write("shards/README.md", "Some shards.")
    found = facts(location)
    assert values(found.train) == [*ROWS, ("e f", "1")]
    assert Path(found.train.location).is_absolute()


def test_a_shard_that_lacks_a_column_is_named(write, refusal):
    write("shards/a.csv", TABLE)
    write("shards/b.csv", "words,label\ne f,1\n")
    assert "b.csv, line 2, column 'text'" in refusal("shards")


def test_the_files_of_a_folder_are_assigned_to_splits_by_name(write, facts):
    for name in ("train-0", "train-1", "dev", "test", "extra"):
        write(f"set/{name}.csv", TABLE)
    found = facts("set", test="set")
    assert (found.train.rows, found.validation.rows, found.tests["test"].rows) == (4, 2, 2)
    assert "extra.csv" in found.warnings[0]


@pytest.mark.parametrize("location", ["trian.csv", "data/trian", "./nowhere/x", "nowhere/x.tsv", "nowhere", "*.tsv"])
def test_a_mistyped_path_never_goes_to_the_hub(location, write, refusal, monkeypatch):
    monkeypatch.setattr("workbench.data.locations.find_dataset", None)
    write("data/train.csv", TABLE)
    assert "no such file" in refusal(location)


def test_files_with_no_readable_data_are_refused(write, refusal):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.csv", TABLE)
        archive.writestr("b.csv", TABLE)
    assert "holds 2 files" in refusal("a.zip")
    assert "is empty" in refusal(write("a.csv", ""))
    assert "no rows below its header" in refusal(write("a.csv", "text,label\n"))
    assert "Git LFS" in refusal(write("a.parquet", "version https://git-lfs.github.com/spec/v1\n"))
    assert "Cannot read" in refusal(write("a.parquet", "PAR1 cut off"))
    assert "Cannot read" in refusal(write("a.csv.gz", TABLE))


def test_data_is_read_from_urls(server, write, facts, values, refusal, classes, tmp_path):
    classes.to_parquet("a.parquet")
    assert values(facts(f"{server}/{write('a.csv', TABLE)}?raw=1").train) == ROWS
    assert values(facts(f"{server}/a.parquet").train) == [("a b", "no"), ("c d", "yes")]
    assert "no such file" in refusal(f"{server}/b.csv")
    assert "Cannot reach" in refusal("nothing://a.csv")
    for name in ("train", "val"):
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}.csv", TABLE.encode())
    assert values(facts(f"memory://{tmp_path.name}").validation) == ROWS


def test_a_saved_dataset_keeps_its_class_names_and_their_order(classes, facts, values):
    datasets.DatasetDict(train=classes, validation=classes.select([0])).save_to_disk("saved")
    found = facts("saved")
    assert list(found.label_counts) == ["yes", "no"]
    assert (values(found.train), values(found.validation)) == ([("a b", "no"), ("c d", "yes")], [("a b", "no")])


@pytest.fixture
def repository(write):
    configs = []
    for subset in ("en", "de"):
        for split, rows in (("train", 30), ("validation", 4)):
            write(f"repo/{subset}/{split}.jsonl", [{"text": f"{subset} {split} {row}"} for row in range(rows)])
        files = [{"split": split, "path": f"{subset}/{split}.jsonl"} for split in ("train", "validation")]
        configs.append({"config_name": subset, "data_files": files})
    write("repo/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return "repo"


def test_a_location_can_select_a_subset_and_a_split(repository, facts, values, refusal):
    found = facts("repo:de", test="repo:en@train[:2]")
    assert (values(found.train)[0], values(found.validation)[0]) == (("de train 0",), ("de validation 0",))
    assert values(found.tests["test"]) == [("en train 0",), ("en train 1",)]
    assert "'en', 'de'" in refusal("repo") and "train, validation" in refusal("repo:de@dev")


def test_a_large_dataset_is_streamed_only_as_far_as_needed(repository, facts, values, refusal, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BYTES", 100)
    assert "Set max_rows or max_steps" in refusal("repo:en")
    assert len(values(facts("repo:en", max_steps=2, batch_size=4).train)) == 8
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 5)
    assert facts("repo:en", max_rows=20).train.rows is None


def test_a_name_that_the_hub_does_not_know_is_refused(server, refusal, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert "someone/nothing: no such file or folder, and" in refusal("someone/nothing:en@train")
