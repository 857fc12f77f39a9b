"""JSON, conversations and plain text."""

import json

import pytest

from workbench.data import limits

RECORDS = [{"text": "a b", "label": 1}, {"text": "c d", "label": 0}]
SHAPES = {
    "lines": "\n\n".join(map(json.dumps, RECORDS)),
    "array": json.dumps(RECORDS),
    "indented array": "\ufeff\n" + json.dumps(RECORDS, indent=1) + "\n",
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "lists by column": json.dumps({"text": ["a b", "c d"], "label": [1, 0]}),
    "pandas' default": json.dumps({"text": {"0": "a b", "1": "c d"}, "label": {"0": 1.0, "1": 0.0}}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_json_structure_gives_the_same_rows(shape, write, facts, values):
    assert values(facts(write("a.json", SHAPES[shape])).train) == [("a b", "1"), ("c d", "0")]


def test_an_array_longer_than_the_read_buffer_is_read_in_full(write, facts, values):
    texts = [f"{index} " + "x" * 1_300_001 for index in range(18)]
    assert [text for (text,) in values(facts(write("a.json", json.dumps(texts, indent=0))).train)] == texts


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ('{"text": "a"}\n{"text": "b"}\n{"text": \n', "line 3"),
        ('[\n{"text": "a"},\n{"text": "b"}\n', "line 4"),
        ('[\n{"text": "a"}]\n[{"text": "b"}]', "line 2"),
        ('{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2"),
        ('{"text": "a"}\n{"text": "b"}\n' * 600 + '{"text": ["c"]}\n', "line 1201"),
    ],
    ids=["truncated line", "truncated array", "two arrays", "unpaired surrogate", "a list instead of a text"],
)
def test_an_error_names_its_line(content, place, write, refusal):
    assert f"a.json, {place}" in refusal(write("a.json", content))


def test_nested_columns_get_dotted_names(write, facts):
    write(
        "a.jsonl",
        [{"translation": {"en": "A cat.", "ro": "O pisică."}}, {"translation": {"en": "No.", "ro": "Nu, nu."}}],
    )
    found = facts("a.jsonl", "encoder_decoder", source_language="ro_RO", target_language="en_XX")
    assert (found.task, found.text, found.target) == ("seq2seq", ["translation.ro"], "translation.en")
    assert found.first_rows[0] == {"translation.en": "A cat.", "translation.ro": "O pisică."}


def test_unused_items_of_a_list_are_reported(write, facts, values):
    write("a.jsonl", [{"question": "Why?", "answers": ["So.", "Thus."]}])
    found = facts("a.jsonl", target="answers.1", task="causal_lm")
    assert values(found.train) == [("Why?", "Thus.")]
    assert "more items" in found.warnings[0]


def test_rows_that_are_too_long_or_too_deeply_nested_are_refused(write, refusal):
    assert "nested deeper" in refusal(write("a.jsonl", '{"text": "a"}\n{"text": ' + "[" * 100_000 + "\n"))
    for name, start in (("a.txt", "one\n"), ("a.csv", "text,label\n"), ("a.jsonl", '{"text": "a"}\n')):
        assert "line 2: the row is longer" in refusal(write(name, start + "x" * (limits.ROW_CHARACTERS + 1)))


def test_pandas_split_orientation_is_refused(write, refusal):
    assert "orient='records'" in refusal(write("a.json", '{"columns": ["text", "y"], "data": [["a", 0], ["b", 1]]}'))


def test_plain_text_keeps_its_lines(write, facts, values):
    found = facts(write("a.txt", "One, two\r\n\r\n\tthree"), "encoder_decoder")
    assert (found.task, found.layout, found.text, found.target) == ("seq2seq", "stream", ["text"], None)
    assert values(found.train) == [("One, two\n",), ("\n",), ("\tthree\n",)]


def test_the_pydoc_sample_needs_no_file(facts, values):
    found = facts("sample:pydoc")
    assert found.layout == "stream"
    assert sum(len(text) for (text,) in values(found.train)) > 100_000


def test_line_aligned_files_are_paired_and_must_have_equal_lengths(write, facts, values, refusal):
    pair = [write("a.en", "One.\nTwo.\n\n"), write("a.de", "Eins.\r\nZwei.")]
    assert values(facts(pair, "encoder_decoder").train) == [("One.", "Eins."), ("Two.", "Zwei.")]
    write("a.en", "One.\nTwo.\nThree.\n")
    assert "a.en, line 3: the other file has no such line" in refusal(pair)
