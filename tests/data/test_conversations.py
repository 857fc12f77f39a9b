"""Conversations in each layout, the context beside them, and the verdicts on their answers."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
MESSAGES = [USER, ANSWER]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"on": True}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOL = {"type": "function", "function": {"name": "lamp"}}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"id": "x", "conversations": SHAREGPT},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, ANSWER]},
        {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}]},
        {"chat": json.dumps(MESSAGES)},
        {"prompt": "Hi", "messages": MESSAGES},
        {"conversations": {"from": ["human", "gpt"], "value": ["Hi", "Hello"]}},
        {"messages": [USER, ANSWER | {"weight": "1"}]},
        MESSAGES,
    ],
)
def test_every_conversation_format_gives_the_same_messages(record, count, write, facts, values):
    found = facts(write("a.jsonl", [record] * count))
    assert (found.task, found.layout, found.target, found.templated) == ("causal_lm", "chat", None, True)
    assert values(found.train) == [(MESSAGES,)] * count


@pytest.mark.parametrize("notation", [json.dumps, repr])
def test_a_cell_of_a_table_holds_a_conversation(notation, facts, rows):
    pd.DataFrame({"Messages": [notation([USER, CALLING])] * 2, "Tools": [notation([TOOL]), None]}).to_csv("a.csv")
    assert rows(facts("a.csv").train) == [{"Messages": [USER, CALLING], "tools": tools} for tools in ([TOOL], [])]


def test_a_document_holds_a_list_of_conversations(write, facts, values):
    assert values(facts(write("a.json", json.dumps({"name": "x", "chats": [MESSAGES] * 2}))).train) == [(MESSAGES,)] * 2


def test_broken_json_in_a_cell_is_refused_and_other_json_is_text(write, facts, refusal):
    assert "is not JSON" in refusal(write("a.jsonl", [{"text": json.dumps(MESSAGES)[:-5]}]))
    assert "column 'tools'" in refusal(write("a.jsonl", [{"messages": MESSAGES, "tools": json.dumps([TOOL])[:-5]}]))
    for answer in ([{"from": "Oslo"}], {"role": "cook", "content": "Soup"}, [{"start": 1, "end": 2, "label": "LOC"}]):
        assert facts(write("a.jsonl", [{"instruction": "Extract.", "output": json.dumps(answer)}])).layout == "answers"


def test_a_column_that_repeats_the_prompt_and_the_answer_is_not_the_input(write, facts):
    record = {"instruction": "Add 1 and 1.", "input": "", "output": "It is 2.", "text": "Q: Add 1 and 1. A: It is 2."}
    found = facts(write("a.jsonl", [record]))
    assert found.text == ["instruction"] and "'text' is not used" in found.warnings[0]


def test_tool_calls_are_the_same_in_each_layout(write, facts, rows):
    function = CALL["function"]
    turns = [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "assistant", "content": None, "function_call": function | {"arguments": '{"on": true}'}},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    for turn in turns:
        for tools in ({"tools": [TOOL]}, {"functions": [TOOL["function"]]}, {"tools": json.dumps([TOOL["function"]])}):
            found = facts(write("a.jsonl", [{"messages": [turn]} | tools]))
            assert rows(found.train) == [{"messages": [CALLING], "tools": [TOOL]}]
            assert (found.context, found.warnings) == ({"tools": next(iter(tools))}, [])


@pytest.mark.parametrize("prompt", ["Hi", USER, [USER], SHAREGPT[:1]])
@pytest.mark.parametrize("completion", [ANSWER, [ANSWER], SHAREGPT[1]])
def test_a_prompt_and_its_completion_are_proposed(prompt, completion, write, facts, values):
    found = facts(write("a.jsonl", [{"id": 1, "completion": completion, "prompt": prompt}]))
    assert (found.layout, found.text, found.target) == ("chat", ["prompt"], "completion")
    assert values(found.train) == [([USER], [ANSWER])]


def test_messages_take_a_plain_answer_and_a_test_set_needs_none(write, facts, values):
    found = facts(write("a.jsonl", [{"prompt": [USER], "output": "Hello"}]), test=write("b.csv", "prompt\nHi\n"))
    assert (values(found.train), values(found.tests["test"])) == ([([USER], [ANSWER])], [([USER],)])


def test_an_invalid_conversation_is_refused_but_an_unanswered_one_is_read(write, facts, refusal):
    for turns, cause in (([{"role": "narrator", "content": "4"}], "'narrator'"), ("Hi", "not JSON")):
        message = refusal(write("a.jsonl", [{"messages": MESSAGES}, {"messages": turns}]))
        assert "line 2" in message and cause in message
    assert facts(write("a.jsonl", [{"messages": MESSAGES}, {"messages": [USER]}])).train.rows == 2
    assert "decoder" in refusal("a.jsonl", "encoder")


@pytest.mark.parametrize(
    ("keys", "templated"),
    [
        ({}, False),
        ({"has_template": True}, True),
        ({"has_template": True, "prompt": "Q: "}, False),
        ({"has_template": True, "chat_template": False}, False),
        ({"has_template": True, "task": "classification"}, False),
        ({"has_template": True, "kind": "encoder_decoder"}, True),
        ({"chat_template": True, "prompt": "Q: "}, True),
        ({"chat_template": "own.jinja"}, True),
    ],
)
def test_answers_that_repeat_are_answers_where_they_go_through_a_template(keys, templated, write, facts):
    records = [{"question": f"Is {number} odd?", "answer": ["No", "Yes"][number % 2]} for number in range(8)]
    found = facts(write("a.jsonl", records), **keys)
    assert (found.layout, found.templated) == ("answers" if templated else "labels", templated)


def test_each_split_reads_the_context_that_it_has(write, facts, rows):
    row = {"instruction": "Add 1 and 1.", "output": "2"}
    write("a.jsonl", [row | {"System Prompt": "Digits.", "history": [["Hi", "Hello"]], "cot": "1 + 1"}, row])
    found = facts("a.jsonl", has_template=True, validation=write("b.jsonl", [row | {"system": "Words."}]))
    assert found.context == {"system": "System Prompt", "history": "history", "reasoning": "cot"}
    assert rows(found.train) == [
        row | {"system": "Digits.", "history": MESSAGES, "reasoning": "1 + 1"},
        row | {"system": "", "history": [], "reasoning": ""},
    ]
    assert (rows(found.validation), found.warnings) == ([row | {"system": "Words."}], [])


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("names", [("question", "response"), ("user", "assistant"), ("Frage", "Antwort")])
def test_context_is_not_proposed_as_the_text_or_the_target(names, has_template, write, facts):
    system = "You are a patient teacher of arithmetic, number {}."
    records = [{names[0]: f"Half of {2 * n}?", names[1]: f"It is {n}.", "system": system.format(n)} for n in range(6)]
    found = facts(write("a.jsonl", records), has_template=has_template)
    assert (found.layout, *found.text, found.target) == ("answers", *names)


def test_a_column_that_the_job_uses_or_that_has_another_shape_is_not_context(write, facts):
    write("a.jsonl", [{"system": "A b.", "system_prompt": "C d.", "history": "A cough.", "output": "E f."}])
    assert facts("a.jsonl", chat_template=True, prompt="On {system}").context == {}
    assert facts("a.jsonl", chat_template=True, text="history").context == {"system": "system"}


@pytest.mark.parametrize(
    ("record", "name", "no", "yes"),
    [
        ({"messages": MESSAGES}, "label", False, True),
        ({"messages": MESSAGES}, "label", 0, 1),
        ({"prompt": [USER], "completion": [ANSWER]}, "label", "FALSE", "TRUE"),
        ({"prompt": "Hi", "completion": "Hello"}, "label", False, True),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, "kto_tag", "false", "true"),
        ({"Frage": "Wie geht es?", "Antwort": "Es geht gut."}, "kto_tag", 0, 1),
    ],
)
def test_answers_with_a_false_verdict_are_left_out(record, name, no, yes, write, facts, rows, refusal):
    write("a.jsonl", [record | {name: verdict} for verdict in (no, yes, no, yes, yes, yes, yes, yes)])
    found = facts("a.jsonl", validation="a.jsonl", max_rows=2)
    assert (found.task, len(rows(found.validation)), found.train.rows) == ("causal_lm", 6, 2)
    assert "line 1, line 3" in found.warnings[-1] and "2 of 8 rows are left out" in found.warnings[-1]
    assert "false in every row" in refusal(write("b.jsonl", [record | {name: no}]))


def test_a_true_or_false_label_is_a_class_for_a_classifier(write, facts):
    write("a.jsonl", [{"prompt": "Hi there", "completion": "Hello", "label": label} for label in (True, False)])
    for keys in ({"kind": "encoder"}, {"task": "classification"}, {"target": "label"}):
        assert facts("a.jsonl", **keys).label_counts == {"False": 1, "True": 1}


def test_arrow_gives_the_same_messages_as_json(write, facts, rows):
    def record(name, argument, value):
        call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
        schema = {"type": "object", "properties": {argument: {"type": "string"}}}
        return {
            "messages": [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "4"}, ANSWER],
            "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
        }

    records = [record("lamp", "room", "hall"), record("weather", "city", "Oslo")]
    expected = rows(facts(write("a.jsonl", records)).train)
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    datasets.Dataset(pa.Table.from_pylist(records)).save_to_disk("saved")
    assert rows(facts("a.parquet").train) == rows(facts("saved").train) == expected
    if hasattr(datasets, "Json"):  # Newer versions keep objects that differ in their fields as JSON text.
        features = datasets.Features(dict.fromkeys(records[0], datasets.List(datasets.Json())))
        datasets.Dataset.from_list(records, features=features).to_parquet("b.parquet")
        assert rows(facts("b.parquet").train) == expected


def test_a_message_in_each_row_is_refused_unless_the_role_is_the_target(write, facts, refusal):
    name = write("a.jsonl", MESSAGES * 3)
    assert "one message in each row" in refusal(name)
    assert facts(name, target="role").task == "classification"


def test_a_worked_solution_is_no_input(write, facts):
    rows = [
        {"problem": f"Add one to {n}.", "solution": f"That makes {n + 1}.", "answer": str(n + 1)} for n in range(30)
    ]
    found = facts(write("a.jsonl", rows))
    assert (found.text, found.target) == (["problem"], "answer") and "'solution'" in found.warnings[0]
