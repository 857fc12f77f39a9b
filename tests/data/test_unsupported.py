"""Preference, multi-label and entity files are refused by name, and files that only resemble them are not."""

import pandas as pd
import pytest

KINDS = ("encoder", "decoder")
USER = {"role": "user", "content": "Add 1 and 1."}
GOOD, BAD = ({"role": "assistant", "content": content} for content in ("It is 2.", "Go away, I will not add them."))
PREFERENCES = [
    ({"prompt": "Add 1 and 1.", "chosen": "It is 2.", "rejected": "Go away."}, "target", "chosen"),
    ({"question": "Add 1 and 1.", "response_j": "It is 2.", "response_k": "Go away."}, "target", "response_j"),
    ({"input": "Add 1 and 1.", "Good answer": "It is 2.", "Bad answer": "Go away."}, "target", "Good answer"),
    ({"query": "Add 1 and 1.", "response": "It is 2.", "rejected_response": "Go away."}, "target", "response"),
    ({"conversations": [USER], "chosen": GOOD, "rejected": BAD}, "target", "chosen"),
    ({"prompt": "Add 1 and 1.", "chosen": [USER, GOOD], "rejected": [USER, BAD], "score_chosen": 9}, "text", "chosen"),
    ({"chosen": "Add 1 and 1. It is 2.", "rejected": "Add 1 and 1. Go away."}, "text", "chosen"),
    (
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        "target",
        "preferred_output",
    ),
]


@pytest.mark.parametrize(("record", "setting", "column"), PREFERENCES)
def test_a_preference_file_is_refused_with_a_setting_that_works(record, setting, column, write, facts, rows, refusal):
    write("a.jsonl", [record] * 6)
    for kind in KINDS:
        message = refusal("a.jsonl", kind)
        assert "preference dataset" in message and message.endswith(f'set {setting} = "{column}".')
    found = facts("a.jsonl", **{setting: column})
    row = str(rows(found.train)[0])
    assert found.task == "causal_lm" and row.count("Add 1 and 1.") == row.count("It is 2.") == 1 and "away" not in row
    assert any("not used" in warning and "rejected answers" in warning for warning in found.warnings)


def test_other_choices_of_columns_in_a_preference_file(write, facts, refusal):
    write("a.jsonl", [PREFERENCES[5][0]])
    assert "preference" in refusal("a.jsonl", text="prompt", target="rejected")
    assert "preference" in refusal("a.jsonl", text="prompt")
    assert "holds whole conversations" in refusal("a.jsonl", text="prompt", target="chosen")
    assert (facts("a.jsonl", target="chosen").text, facts("a.jsonl", target="chosen").target) == (["chosen"], None)
    write("b.jsonl", [{"prompt": "A b?", "response_a": "C d.", "response_b": "E f.", "winner": side} for side in "ab"])
    assert "preference" in refusal("b.jsonl")
    assert facts("b.jsonl", task="classification", target="winner").label_counts == {"a": 1, "b": 1}


def labelled(values, name="label"):
    return [{"text": f"Ticket {index} is here.", name: value} for index, value in enumerate(values * 6)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("labels", ["bug;billing", "bug", "refund;bug"]),
        ("label", ["bug, billing", "bug", "billing", "refund"]),
        ("Thema", ["bug|billing", "billing", "refund"]),
        ("tags", ["bug billing", "bug", "billing"]),
        ("label", ["3,4", "4", "0,3,5", "27"]),
        ("label", ["3,4", "4", "2,17", "8,20", "27", "3"]),
        ("label", ["['bug', 'billing']", "['bug']"]),
        ("labels", [["bug"], ["bug", "billing"], []]),
        ("label", [[0, 1, 1], [1, 0, 0]]),
        ("genres", [["drama"], ["drama", "war"]]),
        ("label", ["bug", ["bug", "billing"]]),
    ],
)
def test_several_labels_in_a_row_are_refused(name, values, write, refusal):
    write("a.jsonl", labelled(values, name))
    for kind in KINDS:
        assert "multi-label" in refusal("a.jsonl", kind) and "multi-label" in refusal("a.jsonl", kind, target=name)


def test_a_late_row_with_several_labels_is_found(write, refusal):
    for one, other, both in (("bug", "billing", "bug;billing"), (["bug"], ["billing"], ["bug", "billing"])):
        message = refusal(write("a.jsonl", [*labelled([one, other] * 200), {"text": "A b.", "label": both}]))
        assert "line 2401" in message and "multi-label" in message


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


def test_a_column_for_each_label_is_refused_unless_one_is_the_target(write, facts, refusal):
    write("a.csv", "text,billing,bug,refund\n" + "".join(f"Ticket {n},{n % 2},{n // 2 % 2},0\n" for n in range(8)))
    for kind in KINDS:
        assert "multi-label" in refusal("a.csv", kind)
    found = facts("a.csv", "encoder", target="bug")
    assert found.layout == "labels" and "'billing' and 'refund' are not used" in found.warnings[0]
    write("b.csv", "text,label,verified\n" + "".join(f"Ticket {n},{n % 2},{n // 2 % 2}\n" for n in range(8)))
    assert facts("b.csv", "encoder").target == "label"


WORDS, TAGS = ["Ferries", "leave", "Oslo", "daily"], ["O", "O", "B-LOC", "O"]
TEXT = " ".join(WORDS)


def conll(template):
    return ("".join(template.format(*pair) + "\n" for pair in zip(WORDS, TAGS, strict=True)) + "\n") * 4


ENTITIES = {
    "lists.jsonl": [{"id": 1, "tokens": WORDS, "ner_tags": TAGS}] * 4,
    "integers.jsonl": [{"tokens": WORDS, "labels": [0, 0, 5, 0]}] * 4,
    "joined.jsonl": [{"text": TEXT, "labels": " ".join(TAGS)}] * 4,
    "spans.jsonl": [{"text": TEXT, "spans": spans} for spans in ([], [{"start": 14, "end": 18, "label": "LOC"}])],
    "triples.jsonl": [{"text": TEXT, "label": [[14, 18, "LOC"]]}] * 4,
    "spacy.jsonl": [[TEXT, {"entities": [[14, 18, "LOC"]]}]] * 4,
    "lists.csv": pd.DataFrame([{"tokens": WORDS, "tags": [0, 0, 5, 0]}] * 4).to_csv(),
    "words.csv": "sentence_id,word,tag\n" + conll("1,{},{}"),
    "tabs.tsv": conll("{}\t{}"),
    "spaces.txt": "-DOCSTART- -X- O\n\n" + conll("{} NN {}"),
    "plain_tags.txt": conll("{} {}").replace("B-", ""),
    "folder/a.conll": conll("{} NN"),
}


@pytest.mark.parametrize("name", ENTITIES)
def test_a_tag_for_each_word_is_refused(name, write, refusal):
    write(name, ENTITIES[name])
    for kind in KINDS:
        message = refusal(name.partition("/")[0], kind)
        assert "token classification" in message and "named entities" in message


def test_files_that_only_resemble_entity_files_are_read(write, facts):
    answers = {"text": ["Oslo", "Oslo"], "answer_start": [14, 14]}
    assert facts(write("a.jsonl", [{"question": "From where?", "answers": answers}]), target="answers.text.0").target
    assert facts(write("b.jsonl", labelled(["O", "O", "O", "A", "B-", "AB"])), "encoder").layout == "labels"
    write("c.jsonl", [{"text": TEXT, "tags": TAGS, "intent": intent} for intent in ("ask", "book")])
    found = facts("c.jsonl", "encoder")
    assert found.target == "intent" and "'tags.0' is not used" in found.warnings[0]
