"""Other people's files, where a copy lies beside the repository."""

from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not here")


def test_sst2(facts):
    found = facts(DATA / "sst2", "encoder", max_rows=2400)
    assert (found.text, found.target, found.train.rows, found.validation.rows) == (["sentence"], "label", 2400, 872)


def test_pawsx_with_and_without_header_and_quotes(facts, values):
    folder = DATA / "pawsx"
    found = facts(folder / "dev-en.tsv", validation=folder / "dev-fr.tsv", test=folder / "test-de.header.tsv")
    assert [len(values(split)) for split in (found.train, found.validation, found.tests["test"])] == [2000] * 3
    assert (len(found.text), found.label_counts) == (2, {"0": 1137, "1": 863})
    assert not any('""' in first for first, _, _ in values(found.validation))


def test_wmt16_as_nested_json_lines_and_as_aligned_files(facts):
    folder = DATA / "wmt16_en_ro"
    found = facts(
        folder / "train.json", "encoder_decoder", test=[folder / f"newsdev2016.{end}" for end in ("en", "ro")]
    )
    assert (found.text, found.target) == (["translation.en"], "translation.ro")
    assert (found.train.rows, found.tests["test"].rows) == (11, 1999)


@pytest.mark.parametrize(
    ("name", "layout", "rows"),
    [("chat", "chat", 500), ("self_instruct", "answers", 175), ("tinyshakespeare", "stream", 40_000)],
)
def test_data_for_decoders(name, layout, rows, facts):
    found = facts(DATA / name)
    assert (found.layout, found.train.rows, found.warnings) == (layout, rows, [])
