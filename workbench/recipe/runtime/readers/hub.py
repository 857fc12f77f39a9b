"""Datasets on the Hugging Face hub, and folders that `datasets` wrote."""

from itertools import islice
from typing import Any

from datasets import Dataset, load_dataset

from .arrow import read_batches
from .files import Dialect, Records


def read_table(name: str, table: Any, take: int | None = None) -> Records:
    # Through Arrow, so that columns of images and sound are not decoded.
    batches = table.with_format("arrow").iter(batch_size=1000)
    return islice(read_batches(name, batches, table.features), take)


def read_hub(location: str, dialect: Dialect) -> Records:
    """With `take`, only that many rows are streamed, and the rest is never downloaded."""
    table = load_dataset(location, dialect["subset"], split=dialect["split"], streaming="take" in dialect)
    return read_table(f"{location}@{dialect['split']}", table, dialect.get("take"))


def read_saved(location: str, dialect: Dialect) -> Records:
    return read_table(location, Dataset.load_from_disk(location))
