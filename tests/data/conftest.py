import json
from functools import cache
from pathlib import Path

import datasets
import pytest

from workbench.data.describe import describe
from workbench.errors import UserError
from workbench.recipe.choices import Choices
from workbench.script.assemble import Assembly
from workbench.spec import Spec

JSON_CONVERTERS = ("chat", "user_turn", "assistant_turn", "history", "tools")
JSON_CONVERTERS += ("label_set", "label_vector", "label_columns", "words", "words_or_text", "tags")


@cache
def assembled_reader(reader, converters):
    """`convert_records` with only the definitions that a script would get."""
    choices, code = Choices(readers=(reader,), converters=converters), {}
    text = Assembly(choices, ["runtime.readers.rows.convert_records"], {}, annotated=False).text()
    exec(text, code)  # noqa: S102
    return code["convert_records"]


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def write():
    """Returns a function that writes a file: text or bytes as they are, and a list as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def facts():
    """Returns a function that describes the data of a spec, as the planner does."""

    def facts(train, kind="decoder", has_template=False, **keys):
        return describe(Spec(train=train, **keys), kind, has_template)

    return facts


@pytest.fixture
def rows():
    """Returns a function that reads a split as the script does, and parses the columns that are kept as JSON."""

    def rows(split):
        dialect = json.loads(json.dumps(split.dialect))
        is_plain = {name: kind not in JSON_CONVERTERS for name, kind in dialect["convert"].items()}
        convert_records = assembled_reader(dialect["reader"], tuple(sorted(set(dialect["convert"].values()))))
        rows = [row for _, row in convert_records(split.location, dialect)]
        assert len(rows) == split.rows
        return [{name: text if is_plain[name] else json.loads(text) for name, text in row.items()} for row in rows]

    return rows


@pytest.fixture
def values(rows):
    """Like `rows`, but gives each row as a tuple."""
    return lambda split: [tuple(row.values()) for row in rows(split)]


@pytest.fixture
def refusal(facts):
    """Like `facts`, but expects the data to be rejected, and gives the message."""

    def refusal(*arguments, **keys):
        with pytest.raises(UserError) as error:
            facts(*arguments, **keys)
        return str(error.value)

    return refusal
