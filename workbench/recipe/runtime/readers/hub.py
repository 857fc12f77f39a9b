"""Datasets on the Hugging Face hub, and folders that `datasets` wrote."""

import re
from collections import deque
from itertools import islice
from typing import Any

from datasets import Dataset, load_dataset

from .arrow import read_batches
from .files import Dialect, Records

OPEN_SHARDS = 32  # Each one that is streamed holds a connection and a buffer.


def read_table(name: str, table: Any, batch_size: int = 1000) -> Records:
    # Through Arrow, so that columns of images and sound are not decoded.
    return read_batches(name, table.with_format("arrow").iter(batch_size=batch_size), table.features)


def load_split(location: str, dialect: Dialect) -> Any:
    """The commit is kept under the dataset's name, since --train may name another dataset."""
    revision = dialect.get("revisions", {}).get(location)
    table = load_dataset(
        location, dialect["subset"], split=dialect["split"], revision=revision, streaming="take" in dialect
    )
    # Without the Hub, datasets takes its latest copy whatever the revision. A copy's folder is named after its commit.
    for file in getattr(table, "cache_files", [])[:1]:
        cached = re.search(r"/([0-9a-f]{40})/[^/]+$", file["filename"])
        if revision and cached and cached[1] != revision:
            raise ValueError(
                f"This script reads {location} at commit {revision}, but without the Hub only the copy at "
                f"{cached[1]} can be read. Run it once with access to the Hub, or export it again."
            )
    return table


def read_in_turn(name: str, table: Any, parts: int) -> Records:
    """One row at a time from each of several parts that cover the split, since its shards may be sorted."""
    streams = deque(read_table(name, table.shard(parts, index, contiguous=True), 32) for index in range(parts))
    row = 0
    while streams:
        stream = streams.popleft()
        for _, record in islice(stream, 1):
            streams.append(stream)
            row += 1
            yield f"{name}, row {row}", record


def read_hub(location: str, dialect: Dialect) -> Records:
    """With `take`, only that many rows are streamed, and the rest is never downloaded."""
    name, table = f"{location}@{dialect['split']}", load_split(location, dialect)
    if take := dialect.get("take"):
        return islice(read_in_turn(name, table, min(OPEN_SHARDS, table.num_shards, take)), take)
    return read_table(name, table)


def read_saved(location: str, dialect: Dialect) -> Records:
    return read_table(location, Dataset.load_from_disk(location))
