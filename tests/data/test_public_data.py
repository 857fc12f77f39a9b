"""Public datasets as their authors saved them. These tests skip where there is no copy of them."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("WORKBENCH_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="Needs the public datasets, in $WORKBENCH_TEST_DATA.")


def test_sst2_as_a_folder_of_splits(facts):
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
def test_datasets_for_language_models_get_the_right_layout(name, layout, rows, facts):
    found = facts(DATA / name)
    assert (found.layout, found.train.rows, found.warnings) == (layout, rows, [])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("pawsx/dev-de.tsv", "cp1252"),
        ("pawsx/dev-fr.tsv", "cp1252"),
        ("pawsx/dev-ja.tsv", "cp932"),
        ("pawsx/dev-ja.tsv", "utf-16-be"),
        ("sst2/dev.tsv", "cp1252"),
        ("wmt16_en_ro/newsdev2016.ro", "cp1250"),
    ],
)
@pytest.mark.parametrize("lines", [3, 50, 2000])
def test_real_text_reads_the_same_in_another_encoding(name, encoding, lines, write, facts, values):
    text = "\n".join((DATA / name).read_text(encoding="utf-8").split("\n")[:lines])
    content = text.encode(encoding, errors="replace")
    in_utf8 = facts(write("a.txt", content.decode(encoding)), file_format="text")
    assert values(facts(write("b.txt", content), file_format="text").train) == values(in_utf8.train)


@pytest.mark.parametrize(("name", "context", "rows"), [("alpaca", {}, 999), ("tool_calls", {"tools": "tools"}, 300)])
def test_datasets_for_chat_models_are_read_whole_with_no_setting(name, context, rows, facts):
    found = facts(DATA / name, has_template=True)
    assert (found.templated, found.context, found.train.rows, found.warnings) == (True, context, rows, [])


def test_preference_pairs_as_llama_factory_has_them(facts):
    found = facts(DATA / "preference")
    assert (found.task, found.text, found.target, found.rejected) == (
        "preference",
        ["conversations"],
        "chosen",
        "rejected",
    )


def test_goemotions_with_its_file_of_names(facts):
    found = facts(DATA / "goemotions" / "dev.tsv", "encoder")
    assert (found.task, len(found.label_counts), found.label_counts["joy"]) == ("multi_label", 7, 2219)


def test_wnut17_as_a_folder_of_splits(facts):
    found = facts(DATA / "wnut17", "encoder")
    assert (found.train.rows, found.validation.rows, sum(found.label_counts.values())) == (3394, 1009, 62_730)


def test_the_chosen_answers_of_a_preference_file_can_be_trained_on(facts, rows):
    found = facts(DATA / "preference", text="conversations", target="chosen")
    assert {row["chosen"][0]["role"] for row in rows(found.train)} == {"assistant"} and found.train.rows == 300
