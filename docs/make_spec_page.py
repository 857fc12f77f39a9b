"""Writes spec.md from `Spec`. Run it after changing a key: a test fails while the page is stale."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

from workbench.spec import Spec, group_of

PAGE = Path(__file__).with_name("spec.md")
INTRO = """\
# The spec

A job is one flat set of keys. The same names serve in `Spec(...)`, in a TOML file, in `--set key=value` and, with
dashes, as [flags of the script](script.md#flags) where the job reads them. An unknown key is an error.

```toml
model = "sentence-transformers/all-MiniLM-L6-v2"
train = "reviews.csv"  # Looked for beside this file, then in the working folder.
text = ["review"]
target = "stars"
strategy = "zero2"
```

In Python, `Spec.load(path)` reads such a file, `spec.save(path)` writes one, and `spec.replace(key=value)` gives a
changed copy. In `--set`, `none` unsets a key and a dot reaches into a table: `--set model_overrides.n_layer=4`.
"""
KINDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "`true`, `false`", "array": "list"}


def values(schema: dict[str, Any]) -> list[str]:
    if "anyOf" in schema:
        return [value for option in schema["anyOf"] for value in values(option)]
    words = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    return [f"`{word}`" for word in words] or [KINDS.get(schema["type"], "table")] * (schema["type"] != "null")


def page() -> str:
    lines, schemas = [INTRO], Spec.model_json_schema()["properties"]
    for group, keys in groupby(Spec.model_fields, group_of):
        lines += [f"## {group}\n", "| Key | Values | Default | Meaning |", "|---|---|---|---|"]
        for key in keys:
            field = Spec.model_fields[key]
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {', '.join(values(schemas[key]))} | {default} | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
