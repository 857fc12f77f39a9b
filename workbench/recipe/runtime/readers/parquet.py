"""Parquet files."""

from datasets import Features
from pyarrow.parquet import ParquetFile

from .arrow import read_batches
from .files import Dialect, Records, open_files


def read_parquet(location: str, dialect: Dialect) -> Records:
    for name, file in open_files(location, dialect, "rb"):
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema = table.schema_arrow
        features = Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else None
        yield from read_batches(name, table.iter_batches(batch_size=1000, use_threads=False), features)
