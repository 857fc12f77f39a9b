"""A release's files hold placeholders in place of the names of the machine that wrote them."""

import json

import pyarrow.parquet
import xxhash


def replace_in(file, replacements):
    def replaced(content):
        for old, new in replacements.items():
            content = content.replace(old.encode(), new.encode())
        return content

    if file.suffix == ".parquet":
        table = pyarrow.parquet.read_table(file)
        metadata = {key: replaced(value) for key, value in table.schema.metadata.items()}
        if metadata != table.schema.metadata:
            pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), file)
    elif file.suffix != ".safetensors":
        file.write_bytes(replaced(file.read_bytes()))
    if file.name == "state.json":
        reseal(file)


def reseal(file):
    """A checkpoint's checksum covers its paths. This is not today's function, so that a change to that is noticed."""
    state = json.loads(file.read_text())
    if state.pop("checksum", None):
        checksum = xxhash.xxh3_64_hexdigest(json.dumps(state, sort_keys=True).encode())
        file.write_text(json.dumps(state | {"checksum": checksum}, indent=1))
