"""What a file's name says of its format."""

import re

FORMATS = {
    ".csv": "csv", ".tsv": "csv", ".tab": "csv", ".psv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json",
    ".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx", ".xls": "xlsx", ".txt": "text",
    ".text": "text", ".md": "text", ".conll": "conll", ".conllu": "conll", ".iob": "conll", ".iob2": "conll",
    ".bio": "conll",
}  # fmt: skip


def data_suffix(name: str) -> str:
    """The file's extension, including that of its compression, as in .jsonl.gz."""
    name = name.partition("?")[0] if name.startswith("http") else name
    found = re.search(r"\.\w+(\.(gz|bz2|xz|lzma|zip|zst|lz4))?$", name, re.IGNORECASE)
    return found[0] if found else ""


def format_of(name: str) -> str | None:
    return FORMATS.get("." + data_suffix(name).lower()[1:].partition(".")[0])
