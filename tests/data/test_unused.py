"""Whatever is in a file is trained on or is named as unused, however late or in whichever split it appears."""

import json

import openpyxl
import pandas as pd
import pytest

from workbench.data import limits
from workbench.data.survey import survey

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "lamp"}}
ALPACA = [{"instruction": f"Add 1 to {number}.", "output": f"It is {number + 1}."} for number in range(2500)]
REVIEWS = [{"text": f"Review {number} is here.", "label": number % 2} for number in range(6)]


def test_columns_that_first_appear_late_are_used_or_named(write, facts, rows):
    late = {"input": "7", "system": "Digits.", "tools": [TOOL]}
    records = [*ALPACA[:2400], ALPACA[0] | late, ALPACA[1] | {"hint": "Count on your fingers."}, *ALPACA[2400:]]
    pd.DataFrame(records).to_csv("a.csv", index=False)
    for name, line in ((write("a.jsonl", records), 2402), ("a.csv", 2403)):
        found = facts(name, has_template=True)
        assert rows(found.train)[2400] == ALPACA[0] | late
        (warning,) = found.warnings
        assert f"the column 'hint' is not used. The first value is in line {line}." in warning


def test_a_list_that_first_has_several_items_late_is_named(write, facts):
    records = [{"question": row["instruction"], "answers": [row["output"]]} for row in ALPACA]
    records[2400]["answers"].append("One more.")
    (warning,) = facts(write("a.jsonl", records)).warnings
    assert "line 2401: the list 'answers' has more items" in warning


def test_the_sample_is_bounded_repeatable_and_spread_over_the_rows():
    def sample():
        return [record["row"] for record in survey((str(row), {"row": row}) for row in range(20_000)).sample]

    rows = sample()
    assert rows == sample() == sorted(rows) and rows[:5] == [0, 1, 2, 3, 4]
    assert len(rows) <= limits.SAMPLE_ROWS + 5
    assert all(
        sum(row // 2000 == tenth and row % 2 == odd for row in rows) > 15 for tenth in range(10) for odd in (0, 1)
    )


def test_keys_that_differ_in_every_row_do_not_fill_the_memory():
    found = survey((str(row), {"by_id": {f"user{row}": 1}}) for row in range(5000))
    assert len(found.leaves) == limits.NESTED_COLUMNS + 1 and ("by_id",) in found.filled


def test_a_column_of_another_split_is_named_once(write, facts):
    write("a.jsonl", [row | {"note": "Checked by hand."} for row in ALPACA[:3]])
    write("b.jsonl", [ALPACA[0] | {"note": "Not checked.", "input": "Use words."}])
    found = facts("a.jsonl", validation="b.jsonl", test=write("c.jsonl", [ALPACA[0] | {"context": "Some sums."}]))
    assert [warning.rpartition("/")[2].partition(" is not")[0] for warning in found.warnings] == [
        "a.jsonl: the column 'note'",
        "b.jsonl: the column 'input'",
        "c.jsonl: the column 'context'",
    ]


@pytest.mark.parametrize(
    ("base", "extra", "expected"),
    [
        (REVIEWS, {"title": "Late again", "reply": "We are sorry"}, "columns 'title' and 'reply' are not used"),
        (REVIEWS, {"stars": 4}, "'stars' is not used"),
        (ALPACA[:6], {"source": "A long passage that the question is asked about, in full."}, "'source' is not used"),
        (ALPACA[:6], {"system": "Digits."}, "set chat_template = true"),
        (ALPACA[:6], {"history": [["Hi", "Hello"]]}, "set chat_template = true"),
        ([{"messages": MESSAGES}], {"images": ["cat.png"]}, "no images"),
        ([{"messages": MESSAGES}], {"picture": {"path": "1"}}, "no images"),
        ([{"messages": MESSAGES}], {"documents": [{"text": "A b."}]}, "put its content in the messages"),
        ([{"messages": MESSAGES}], {"reasoning": "Greet them."}, "'reasoning' is not used"),
    ],
)
def test_what_may_be_meant_for_training_gets_a_warning(base, extra, expected, write, facts):
    found = facts(write("a.jsonl", [row | extra for row in base]), text=next(iter(base[0])))
    assert len(found.warnings) == 1 and expected in found.warnings[0] and not found.notes


def test_metadata_gets_a_note_and_an_empty_column_gets_nothing(write, facts):
    extra = {"url": "https://example.org/a", "meta": {"by": "Ann Lee"}, "input": "", "system": None, "tools": []}
    found = facts(write("a.jsonl", [{"id": index} | row | extra for index, row in enumerate(ALPACA[:6])]))
    assert found.warnings == []
    assert found.notes[0].endswith("the columns 'id', 'url' and 'meta.by' are not used.")


def test_a_text_column_that_the_prompt_leaves_out_is_named(write, facts):
    write("a.jsonl", [row | {"input": "Use words."} for row in ALPACA[:3]])
    (warning,) = facts("a.jsonl", text=["instruction", "input"], prompt="Q: {instruction}").warnings
    assert "'input' is in text, but the prompt leaves it out" in warning


def test_the_other_fields_of_a_json_document_are_named(write, facts):
    write("a.json", json.dumps({"version": 2, "system": "Digits.", "train": ALPACA[:3], "dev": ALPACA[3:5], "x": []}))
    found = facts("a.json")
    assert "the fields 'system' and 'dev' are not used" in found.warnings[0] and "'version'" in found.notes[0]
    (warning,) = facts("a.json", validation="a.json").warnings
    assert "the field 'system' is not used" in warning


def test_unread_sheets_and_cells_without_a_header_are_named(facts):
    book = openpyxl.Workbook()
    book.active.title = "train"
    for sheet in (book.active, book.create_sheet("More")):
        for cells in [("text", "label"), *(tuple(row.values()) for row in REVIEWS)]:
            sheet.append(cells)
    book.active["C4"] = "Ask Ann about this one."
    book.save("a.xlsx")
    cell, sheet = facts("a.xlsx").warnings
    assert "'column_3' is not used. The first value is in row 4" in cell and "the sheet 'More' is not used" in sheet


@pytest.mark.parametrize(
    ("header", "row", "empty"),
    [
        ("text,label", ",{word}", "text"),
        ("text,label", ",{bit}", "text"),
        ("id,comment,mood", "{n},,{word}", "comment"),
        ("prompt,completion", ",It is {n}.", "prompt"),
        ("instruction,input,output", "Add one to {n}.,Use words for {n}.,", "output"),
        ("question,answer", "What follows {n}?,", "answer"),
        ("messages,source", ",The web {n}", "messages"),
    ],
)
def test_no_other_column_stands_in_for_an_empty_text_or_answer(header, row, empty, write, refusal):
    lines = [row.format(n=n, bit=n % 2, word=["good", "bad"][n % 2]) for n in range(12)]
    write("a.csv", "\n".join([header, *lines]))
    for kind in ("decoder", "encoder_decoder"):
        assert f"{empty!r} is empty in every row" in refusal("a.csv", kind)


def test_an_empty_label_column_is_named_where_the_job_does_without(write, facts):
    found = facts(write("a.csv", "text,label\nA b.,\nC d.,\n"))
    assert found.layout == "documents" and "'label' is empty in every row" in found.warnings[0]
