"""Multi-label files: a list of labels, labels joined in one text, or a column of 0 and 1 for each label."""

import datasets
import pandas as pd
import pytest

from workbench.spec import Spec

SETS = [["billing", "bug"], ["bug"], ["billing"], ["bug", "refund"], ["refund"]]
NAMES = ["refund", "bug", "billing"]
NUMBERS = [sorted(map(NAMES.index, labels)) for labels in SETS]
VECTORS = [[int(name in labels) for name in NAMES] for labels in SETS]


def labelled(values, name="label"):
    return [{"text": f"Ticket {index} is here.", name: value} for index, value in enumerate(values * 6)]


def joined(lists, separator, template="{}"):
    return [template.format(separator.join(map(str, items))) for items in lists]


def labels_of(rows, found):
    return [row[found.target] for row in rows(found.train)[: len(SETS)]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("labels", SETS),
        ("genres", SETS),
        ("label", [labels if len(labels) > 1 else labels[0] for labels in SETS]),
        ("labels", joined(SETS, ";")),
        ("label", joined([labels[::-1] for labels in SETS], ", ")),
        ("Thema", joined(SETS, " | ")),
        ("tags", joined(SETS, " ")),
        ("tags", joined(SETS, "\n")),
        ("labels", joined([[*labels, labels[0], ""] for labels in SETS], ";")),
        ("label", list(map(str, SETS))),
        ("label", joined(SETS, "' '", "['{}']")),
        ("label", joined(SETS, "', '", "('{}',)")),
        ("label", joined(SETS, ", ", "[{}]")),
    ],
)
def test_labels_by_name(name, values, write, facts, rows):
    found = facts(write("a.jsonl", labelled(values, name)), "encoder")
    assert (found.task, found.layout, found.text, found.target) == ("multi_label", "label_sets", ["text"], name)
    assert labels_of(rows, found) == SETS and found.columns == ["text", name] and not found.warnings
    assert list(found.label_counts.items()) == [("billing", 12), ("bug", 18), ("refund", 12)]
    for keys in ({}, {"target": name}, {"task": "multi_label"}, {"task": "multi_label", "target": name}):
        assert facts("a.jsonl", **keys).train == found.train


@pytest.mark.parametrize(
    "values",
    [
        *(NUMBERS, joined(NUMBERS, ","), joined(NUMBERS, " ", "[{}]")),
        *(VECTORS, joined(VECTORS, ","), joined(VECTORS, ". ", "[{}.]"), [list(map(bool, row)) for row in VECTORS]),
    ],
)
def test_labels_by_number_or_as_a_vector(values, write, facts, rows):
    write("a.jsonl", labelled(values, "labels"))
    assert facts("a.jsonl").label_counts == {"0": 12, "1": 18, "2": 12}
    found = facts("a.jsonl", label_names=NAMES)
    assert labels_of(rows, found) == SETS and list(found.label_counts) == NAMES


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffrefund\r\nbug\r\nbilling\r\n\r\n",
        "0\trefund\n2\tbilling\n1\tbug",
        '["refund", "bug", "billing"]',
        '{"bug": 1, "refund": 0, "billing": 2}',
    ],
)
def test_names_from_a_file(content, write, facts, rows):
    write("set/train.jsonl", labelled(NUMBERS, "labels"))
    assert labels_of(rows, facts("set", label_names=write("names.txt", content))) == SETS
    write("set/labels.txt", content)
    found = facts("set")
    assert labels_of(rows, found) == SETS and "labels.txt, so that 0 is 'refund'" in found.notes[1]
    assert not found.warnings


def test_names_that_do_not_fit(write, facts, refusal):
    write("a.jsonl", labelled(NUMBERS, "labels"))
    assert "line 1, column 'labels': the label 2 has no name" in refusal("a.jsonl", label_names=NAMES[:2])
    assert "more than once" in refusal("a.jsonl", label_names=["a", "b", "a"])
    assert "no such file" in refusal("a.jsonl", label_names="names.txt")
    write("labels.txt", "refund\nbug\n")
    found = facts("a.jsonl")
    assert list(found.label_counts) == ["0", "1", "2"] and "labels.txt is not used" in found.warnings[0]
    assert "2 names, but there are 3" in refusal(write("b.jsonl", labelled(VECTORS)), label_names=NAMES[:2])


def test_a_spec_finds_its_file_of_names_beside_it(write, tmp_path):
    write("job/bug", "")
    assert Spec.load(write("job/a.toml", 'label_names = "bug"')).label_names == [str(tmp_path / "job/bug")]
    assert Spec.load(write("job/b.toml", 'label_names = ["bug", "b"]')).label_names == ["bug", "b"]


def test_a_dataset_names_its_own_labels(facts, rows):
    for name, names in (("a.parquet", NAMES), ("b.parquet", NAMES[::-1])):
        features = {"text": datasets.Value("string"), "labels": datasets.Sequence(datasets.ClassLabel(names=names))}
        records = labelled([list(map(names.index, labels)) for labels in SETS], "labels")
        datasets.Dataset.from_list(records, datasets.Features(features)).to_parquet(name)
    found = facts("a.parquet", validation="b.parquet")
    assert labels_of(rows, found) == SETS and list(found.label_counts) == NAMES
    assert rows(found.validation) == rows(found.train)
    pd.read_parquet("a.parquet").to_csv("numpy.csv", index=False)
    assert rows(facts("numpy.csv", label_names=NAMES).train) == rows(found.train)


def flags(yes="1", no="0"):
    lines = [f"{n},Ticket {n},{','.join(yes if flag else no for flag in row)}\n" for n, row in enumerate(VECTORS)]
    return f"id,text,{','.join(NAMES)}\n" + "".join(lines)


@pytest.mark.parametrize("marks", [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("yes", "no"), ("x", "")])
def test_a_column_for_each_label(marks, write, facts, rows):
    found = facts(write("a.csv", flags(*marks)))
    assert (found.text, found.target, found.label_columns) == (["text"], "labels", NAMES)
    assert labels_of(rows, found) == SETS and list(found.label_counts) == NAMES
    assert ["read as 0" in warning for warning in found.warnings] == [True] * (not marks[1])
    assert facts("a.csv", task="multi_label", text="text", target="labels").train == found.train


def test_the_user_chooses_among_the_columns(write, facts, refusal):
    write("a.csv", flags())
    found = facts("a.csv", label_columns=["bug", "Refund"])
    assert found.label_counts == {"bug": 3, "refund": 2} and "'billing' is not used" in found.warnings[0]
    found = facts("a.csv", "encoder", target="bug")
    assert found.layout == "labels" and "'refund' and 'billing' are not used" in found.warnings[0]
    assert "Set task = multi_label" in refusal("a.csv", task="classification")
    assert "line 7, column 'labels': for 'bug', '2'" in refusal(
        write("b.csv", flags() + "5,A b,0,2,0\n"), label_columns=NAMES
    )
    assert "line 22, column 'labels': for 'bug', 'N/A'" in refusal(
        write("d.csv", flags() + flags().partition("\n")[2] * 3 + "5,A b,0,N/A,0\n")
    )
    write("c.csv", "text,label,verified\n" + "".join(f"Ticket {n},{n % 2},{n // 2 % 2}\n" for n in range(8)))
    assert facts("c.csv", "encoder").target == "label"


def test_a_late_row_with_several_labels_is_found(write, facts):
    for one, other, both in (("bug", "billing", "bug;billing"), (["bug"], ["billing"], ["bug", "billing"])):
        found = facts(write("a.jsonl", [*labelled([one, other] * 200), {"text": "A b.", "label": both}]))
        assert (found.task, found.label_counts) == ("multi_label", {"billing": 1201, "bug": 1201})


@pytest.mark.parametrize(
    ("values", "layout"),
    [
        (["Food, Drink", "Arts, Culture", "Sport"], "labels"),
        (["Hotels", "Hotels, Resorts", "Food"], "labels"),
        (["Paris, France", "Lyon, France", "Paris, Texas", "Other"], "labels"),
        (["Sport", "Sport|Tennis", "Sport|Golf"], "labels"),
        (["very good", "good", "very bad", "bad"], "labels"),
        ([["bug"], ["billing"]], "labels"),
        (["1,5", "2", "2,5", "3,5", "4,5", "5", "1"], "numbers"),
        (["0,1", "0,25", "0,7", "0,9", "1", "0"], "numbers"),
        (["1,234,567", "12", "234"], "numbers"),
    ],
)
def test_single_classes_and_numbers_that_hold_a_separator_are_read(values, layout, write, facts):
    assert facts(write("a.jsonl", labelled(values)), "encoder").layout == layout


def test_joined_labels_can_be_asked_for_as_classes_or_as_text(write, facts):
    write("a.jsonl", labelled(["bug;billing", "bug", "billing"]))
    found = facts("a.jsonl", task="classification", target="label")
    assert len(found.label_counts) == 3 and "each combination is one class" in found.warnings[0]
    assert facts("a.jsonl", task="causal_lm", target="label").layout == "answers"


def test_the_user_sets_the_separator(write, facts):
    write("a.jsonl", labelled(["Food, Drink/Sport", "Sport", "Arts"]))
    assert list(facts("a.jsonl", label_separator="/").label_counts) == ["Arts", "Food, Drink", "Sport"]
    write("b.jsonl", labelled(["bug;billing", "bug", "billing"]))
    assert facts("b.jsonl", label_separator="none").task == "classification"
    write("c.jsonl", labelled(["bug;billing", "bug", "billing", "billing, bug"]))
    assert "line 4: 'billing, bug' is trained as one label" in facts("c.jsonl").warnings[0]
    write("d.jsonl", labelled(["Food, Drink", "Arts, Culture", "Sport"]))
    assert "Drink" in facts("d.jsonl", task="multi_label").label_counts
    assert list(facts("d.jsonl", task="multi_label", label_separator="none").label_counts) == [
        "Arts, Culture",
        "Food, Drink",
        "Sport",
    ]


def test_a_row_may_have_no_label(write, facts, rows):
    found = facts(write("a.jsonl", labelled([["bug"], [], ["billing"]])))
    assert rows(found.train)[1]["label"] == [] and not found.warnings
    found = facts(write("b.csv", "text,labels\nA b,bug;billing\nC d,\nE f,billing\n"))
    assert rows(found.train)[1]["labels"] == [] and "line 3: 'labels' is empty" in found.warnings[0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*VECTORS * 3, [0, 1]], "line 16, column 'labels': it has 2 values"),
        ([*VECTORS, [0, 2, 0]], "line 6, column 'labels': 2 is neither 0 nor 1"),
        ([[0.25, 0.75], [0.5, 0.5]], "line 1: 0.25 is a share"),
        ([*NUMBERS, [-1]], "line 6: the label -1"),
        ([*map(str, SETS), "['bug', 'bill"], "line 6, column 'labels'"),
    ],
)
def test_bad_labels_are_refused_with_their_line(values, message, write, refusal):
    assert message in refusal(write("a.jsonl", labelled(values, "labels")))


def test_other_splits(write, facts, rows, refusal):
    write("a.jsonl", labelled(SETS, "labels"))
    write("b.csv", "Labels,Text\nbug;spam,A b\n")
    found = facts("a.jsonl", validation="b.csv", test=write("c.csv", "text,labels\nA b,\n"))
    assert rows(found.validation) == [{"text": "A b", "labels": ["bug", "spam"]}] and found.label_counts["spam"] == 0
    assert rows(found.tests["test"]) == [{"text": "A b"}]
    assert "no training row has the label 'spam'" in found.warnings[0] and "predictions only" in found.warnings[1]
    assert "same label names" in refusal("a.jsonl", validation=write("d.jsonl", labelled(NUMBERS, "labels")))
    write("flags.csv", flags())
    tests = {"order": write("e.csv", "bug,billing,refund,text\n1,0,0,A b\n"), "bare": write("f.csv", "text\nA b\n")}
    found = facts("flags.csv", test=tests | {"withheld": write("g.csv", flags() + "5,A b,-1,-1,-1\n")})
    assert rows(found.tests["order"]) == [{"text": "A b", "labels": ["bug"]}]
    assert [list(rows(found.tests[name])[0]) for name in ("bare", "withheld")] == [["text"]] * 2
    assert "no column 'refund'" in refusal("flags.csv", validation=write("h.csv", "text,bug\nA b,1\n"))
