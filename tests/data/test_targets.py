"""Labels and numeric targets, and the task and columns that are proposed from the data."""

import pytest


def table(targets, name="label", separator=","):
    return "".join(f"{text}{separator}{target}\n" for text, target in [("text", name), *(("a b", t) for t in targets)])


@pytest.mark.parametrize(
    ("labels", "counts"),
    [
        ([1, 0, 1], {"0": 1, "1": 2}),
        ([2, 1, 2], {"1": 1, "2": 2}),
        (["yes", "no", " yes"], {"no": 1, "yes": 2}),
        ([10, 9, 10, 9], {"9": 2, "10": 2}),
        ([1, -1], {"-1": 1, "1": 1}),
    ],
)
def test_labels_are_kept_by_name_and_in_order(labels, counts, write, facts):
    found = facts(write("a.csv", table(labels)))
    assert (list(found.label_counts.items()), found.warnings) == (list(counts.items()), [])


def test_a_label_that_only_the_validation_set_has_is_added_with_a_warning(write, facts, refusal):
    found = facts(write("a.csv", table([0, 1])), validation=write("b.csv", table([0, 2])))
    assert found.label_counts == {"0": 1, "1": 1, "2": 0}
    assert "b.csv, line 3: no training row has the label '2'" in found.warnings[0]
    assert "Use the same label names" in refusal("a.csv", validation=write("b.csv", table(["no", "yes"])))


def test_minus_one_among_numeric_labels_is_a_class_with_a_warning(write, facts):
    found = facts(write("a.csv", table([0, 1, -1])))
    assert "-1" in found.label_counts and "line 4: the label -1" in found.warnings[0]


def test_minus_one_is_left_out_where_it_cannot_be_a_class(write, facts, values):
    found = facts(write("a.csv", table(["no", -1, "yes", "no"])), validation=write("b.csv", table([-1, "no"])))
    assert [label for _, label in values(found.train) + values(found.validation)] == ["no", "yes", "no", "no"]
    assert "1 of 4 rows are left out" in found.warnings[0] and "1 of 2 rows" in found.warnings[1]
    assert facts("a.csv", max_rows=2).label_counts == {"no": 1, "yes": 1}


@pytest.mark.parametrize("test", ["text\na b\nc d\n", table([-1, -1]), table(["", ""]), table([1, -1])])
def test_an_unlabelled_test_set_keeps_its_rows_and_loses_the_target(test, write, facts):
    found = facts(write("a.csv", table([0, 1])), test={"new": write("b.csv", test)})
    assert (found.tests["new"].rows, list(found.tests["new"].dialect["convert"])) == (2, ["text"])
    assert "predictions only" in found.warnings[0]


def test_invalid_labels_are_refused_and_suspicious_ones_reported(write, facts, refusal):
    assert "line 3: 'label' is empty" in refusal(write("a.csv", table([0, "", 1])))
    assert "line 4: 'label' is 'n/a'" in refusal(write("a.csv", table([0, 1, "n/a", 1])))
    assert "Raise max_rows" in refusal(write("a.csv", table([0, 0, 1])), max_rows=2)
    assert "two classes" in facts(write("a.csv", table(["yes", "no", "Yes"]))).warnings[0]
    assert "line 22: only this row" in facts(write("a.csv", table(["a", "b"] * 10 + ["c"] + ["a"] * 20))).warnings[0]


@pytest.mark.parametrize(
    "numbers", [["1234.5", "-0.25"], ["1234,5", "-0,25"], ["1.234,5", "-,25"], ["1,234.5", "-.25"]]
)
def test_numbers_are_read_with_any_decimal_mark_and_thousands_separator(numbers, write, facts, values):
    found = facts(write("a.csv", table(numbers, "score", ";")))
    assert (found.task, [float(number) for _, number in values(found.train)]) == ("regression", [1234.5, -0.25])


def test_an_ambiguous_number_asks_for_the_decimal_setting(write, facts, values, refusal):
    message = refusal(write("a.csv", table(["7", "1,234"], "score", ";")))
    assert "line 3" in message and "Set decimal" in message
    assert [values(facts("a.csv", decimal=mark).train)[1][1] for mark in ".,"] == ["1234.0", "1.234"]


def test_the_task_is_proposed_from_all_the_rows(write, facts):
    assert facts(write("a.csv", table([0, 1] * 600 + [0.5]))).task == "regression"
    assert facts(write("b.csv", table([120, 3400, 87], "price"))).task == "regression"
    assert facts(write("c.csv", table([0, 1])), task="regression").layout == "numbers"


QA = [{"id": index, "question": f"What follows {index}?", "answer": f"It is {index + 1}."} for index in range(6)]
PAIRS = [{"idx": index, "premise": "A b.", "hypothesis": "C d.", "label": index % 2} for index in range(6)]
PAGES = [{"text": f"Page {index} here.", "url": f"https://example.org/{index}", "lang": "en"} for index in range(6)]
GERMAN = [{"nr": index, "Satz": f"Satz Nummer {index}", "Urteil": "ab"[index % 2]} for index in range(6)]


@pytest.mark.parametrize(
    ("records", "kind", "keys", "proposal"),
    [
        (QA, "decoder", {}, ("causal_lm", "answers", ["question"], "answer")),
        (QA, "encoder_decoder", {}, ("seq2seq", "answers", ["question"], "answer")),
        (QA, "decoder", {"target": ""}, ("causal_lm", "documents", ["question"], None)),
        (PAIRS, "encoder_decoder", {}, ("classification", "labels", ["premise", "hypothesis"], "label")),
        (PAIRS, "encoder_decoder", {"task": "seq2seq"}, ("seq2seq", "answers", ["premise", "hypothesis"], "label")),
        (PAGES, "encoder_decoder", {}, ("seq2seq", "documents", ["text"], None)),
        (GERMAN, "encoder", {}, ("classification", "labels", ["Satz"], "Urteil")),
        (GERMAN, "decoder", {"task": "causal_lm"}, ("causal_lm", "documents", ["Satz"], None)),
    ],
)
def test_the_task_and_the_columns_are_proposed(records, kind, keys, proposal, write, facts):
    found = facts(write("a.jsonl", records), kind, **keys)
    assert (found.task, found.layout, found.text, found.target) == proposal


def test_a_prompt_template_selects_its_columns(write, facts, values):
    write("a.jsonl", [{"task": "Add.", "input": "1 2", "output": "It is 3."}, {"task": "Wave.", "output": "Hello."}])
    found = facts("a.jsonl", prompt='{task} {input} {tone} {"json": 1}')
    assert values(found.train) == [("Add.", "1 2", "It is 3."), ("Wave.", "", "Hello.")]
    assert len(found.warnings) == 1 and "{tone}" in found.warnings[0]


def test_a_wrong_choice_of_columns_is_refused(write, refusal):
    write("a.jsonl", QA)
    assert "Did you mean 'question'?" in refusal("a.jsonl", text="questoin")
    assert "would see the answer" in refusal("a.jsonl", prompt="{question} {answer}", target="answer")
    assert "needs a target column" in refusal(write("b.jsonl", PAGES), "encoder")
    assert "b.jsonl has no column 'question'" in refusal("a.jsonl", validation="b.jsonl")
