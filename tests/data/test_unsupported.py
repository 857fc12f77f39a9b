"""Data in a shape that no task reads is refused by name, and files that only resemble it are not."""

import pytest

TEXT = "Ferries leave Oslo daily"


def test_two_answers_and_a_judgement_are_refused(write, facts, refusal):
    write("b.jsonl", [{"prompt": "A b?", "response_a": "C d.", "response_b": "E f.", "winner": side} for side in "ab"])
    assert "preference" in refusal("b.jsonl")
    assert facts("b.jsonl", task="classification", target="winner").label_counts == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    "records",
    [
        [{"text": TEXT, "spans": spans} for spans in ([], [{"start": 14, "end": 18, "label": "LOC"}])],
        [{"text": TEXT, "label": [[14, 18, "LOC"]]}] * 4,
        [[TEXT, {"entities": [[14, 18, "LOC"]]}]] * 4,
    ],
)
def test_entities_as_spans_are_refused(records, write, refusal):
    for task in ("auto", "token_classification", "multi_label"):
        assert "spans of the text" in refusal(write("a.jsonl", records), task=task)


def test_files_that_only_resemble_entity_files_are_read(write, facts):
    answers = {"text": ["Oslo", "Oslo"], "answer_start": [14, 14]}
    assert facts(write("a.jsonl", [{"question": "From where?", "answers": answers}]), target="answers.text.0").target
    blood = [{"text": "A donor is here.", "label": group} for group in ["O", "O", "O", "A", "B-", "AB"] * 6]
    assert facts(write("b.jsonl", blood), "encoder").layout == "labels"
    write("c.jsonl", [{"text": TEXT, "tags": ["O", "O", "B-LOC", "O"], "intent": intent} for intent in ("ask", "book")])
    found = facts("c.jsonl", "encoder")
    assert found.target == "intent" and "'tags.0' is not used" in found.warnings[0]
