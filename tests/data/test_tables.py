"""CSV, TSV and Excel files, in the many forms in which people save them."""

import gzip

import openpyxl
import pytest

CLEAN = 'text,label\n"good, très good",1\nquite bad,0\n"say ""hi""",1\n'
ROWS = [("good, très good", "1"), ("quite bad", "0"), ('say "hi"', "1")]
VARIANTS = {
    "clean": CLEAN,
    "semicolons": 'text;label\ngood, très good;1\nquite bad;0\n"say ""hi""";1\n',
    "tabs": 'text\tlabel\ngood, très good\t1\nquite bad\t0\nsay "hi"\t1\n',
    "pipes": 'text|label\ngood, très good|1\nquite bad|0\nsay "hi"|1',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a BOM": CLEAN.encode("utf-16-le"),
    "cp1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("è", "e\u0300"),
    "title": "Reviews of May\n\n" + CLEAN,
    "title as wide as the table": "Exported,2024-05-01\n" + CLEAN,
    "excel's separator line": "sep=,\n" + CLEAN,
    "no header": CLEAN.partition("\n")[2],
    "blank rows": CLEAN.replace("1\nq", "1\n\n  \n,\nq") + ",\n\n",
    "spaces and case in names": CLEAN.replace("text,label", " Text , LABEL "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "labels as floats": CLEAN.replace(",1", ", 1.0").replace(",0", ",0.0e+00"),
    "pandas index": ',text,label\n0,"good, très good",1\n1,quite bad,0\n2,"say ""hi""",1\n',
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_like_the_clean_file(name, write, facts, values):
    found = facts(write("a.csv", VARIANTS[name]))
    assert (found.task, values(found.train)) == ("classification", ROWS)


def test_compressed_files_and_names_that_look_like_globs_are_read(write, facts, values):
    assert values(facts(write("copy [2]/A.CSV.gz", gzip.compress(CLEAN.encode()))).train) == ROWS
    assert values(facts("copy [2]").train) == ROWS


def test_a_table_is_recognized_in_a_txt_file(write, facts, values):
    assert values(facts(write("a.txt", VARIANTS["tabs"])).train) == ROWS


def test_named_columns_match_in_any_case_and_keep_the_users_spelling(write, facts):
    found = facts(write("a.csv", VARIANTS["spaces and case in names"]), text="text", target="Label")
    assert list(found.train.dialect["convert"]) == ["text", "Label"]
    assert found.columns == ["Text", "LABEL"]


@pytest.mark.parametrize("later", ["third", 'five foot 2"'])
def test_an_unmatched_quote_in_a_tsv_swallows_no_row(later, write, facts, values):
    found = facts(write("a.tsv", f'text\tlabel\nfirst\t1\n"second\t0\n{later}\t1\n'))
    assert values(found.train) == [("first", "1"), ('"second', "0"), (later, "1")]
    assert "line 3" in found.warnings[0]


def test_a_stray_quote_is_text_while_other_quotes_enclose_fields(write, facts, values):
    found = facts(write("a.csv", 'text,label\n"stray,0\n"a, b",1\nplain,0\n'))
    assert values(found.train) == [('"stray', "0"), ("a, b", "1"), ("plain", "0")]


def test_a_quoted_field_may_hold_line_breaks(write, facts, values):
    found = facts(write("a.csv", 'text,label\r\n"  one\r\n\r\ntwo",0\r\nthree,1\r\n'))
    assert values(found.train) == [("  one\n\ntwo", "0"), ("three", "1")]


def test_lines_that_quotes_join_in_a_single_column_are_reported(write, facts, values):
    found = facts(write("a.csv", 'text\n"one\ntwo"\nthree, four\n'))
    assert values(found.train) == [("one\ntwo",), ("three, four",)]
    assert "line 2: quotes join" in found.warnings[0]


def test_ambiguous_quotes_ask_for_the_quoting_setting(write, facts, refusal):
    write("a.csv", 'text,label\nfirst,1\n"second,1\nthird",0\n')
    assert "line 3" in refusal("a.csv") and "Set quoting" in refusal("a.csv")
    assert [facts("a.csv", quoting=quoting).train.rows for quoting in (True, False)] == [2, 3]


@pytest.mark.parametrize("row", ["too, many,1", "too few"])
@pytest.mark.parametrize("quoting", ["auto", True])
def test_a_row_with_the_wrong_number_of_fields_is_named(row, quoting, write, refusal):
    content = "text,label\n" + "fine,1\nfine,0\n" * 600 + row + "\n"
    assert "a.csv, line 1202" in refusal(write("a.csv", content), quoting=quoting)


def test_null_and_na_are_text_and_an_empty_text_is_reported(write, facts, values):
    found = facts(write("a.csv", "text,label\nnull,0\nNA,1\nNone,0\n,1\n"))
    assert [text for text, _ in values(found.train)] == ["null", "NA", "None", ""]
    assert "a.csv, line 5: the text is empty" in found.warnings[0]


def test_an_ambiguous_first_row_asks_for_the_header_setting(write, facts, refusal):
    assert "Set header" in refusal(write("a.csv", "cat,gato\ndog,perro\nbird,ave\n"))
    assert [facts("a.csv", header=header).train.rows for header in (True, False)] == [2, 3]


def test_a_first_row_with_a_missing_value_is_not_taken_for_a_header(write, refusal):
    assert "line 1" in refusal(write("a.tsv", "It was fine.\tn/a\nIt was bad.\t0\nIt was good.\t1\n"))


def test_a_title_above_a_table_without_a_header_asks_for_skip_rows(write, facts, refusal):
    assert "skip_rows = 1" in refusal(write("a.csv", "Reviews\n" + VARIANTS["no header"]))
    assert facts("a.csv", skip_rows=1).train.rows == 3


def test_the_training_files_settings_skip_no_row_of_a_clean_file(write, facts, values):
    write("a.csv", VARIANTS["title"].encode("cp1252"))
    found = facts("a.csv", skip_rows=2, encoding="cp1252", validation=write("b.csv", CLEAN))
    assert values(found.train) == values(found.validation) == ROWS


def test_a_repeated_column_name_is_refused(write, refusal):
    assert "more than one column" in refusal(write("a.csv", "text,Text,label\na b,c d,0\ne f,g h,1\n"))


def test_a_row_of_totals_is_refused(write, refusal):
    assert "line 5 looks like a row of totals" in refusal(write("a.csv", CLEAN + "Total,2\n"))


def save_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


TABLE = [("Text", "Label"), *((text, int(label)) for text, label in ROWS)]


def test_a_table_is_found_below_a_title_and_after_a_sheet_of_notes(facts, values):
    rows = [("Reviews",), (), *((None, *row) for row in TABLE[:2]), (), *((None, *row) for row in TABLE[2:])]
    found = facts(save_workbook(Notes=[("Read me",)], Data=rows))
    assert (found.columns, values(found.train)) == (["Text", "Label"], ROWS)


def test_several_sheets_ask_for_the_sheet_setting_unless_named_after_splits(facts, refusal):
    assert "Set sheet to one of: May, June" in refusal(save_workbook(May=TABLE, June=TABLE[:3]))
    assert facts("a.xlsx", sheet="june").train.rows == 2
    found = facts(save_workbook(Train=TABLE, Dev=TABLE[:3]), validation="a.xlsx")
    assert (found.train.rows, found.validation.rows) == (3, 2)
