"""Preference files: a better and a worse answer in each row."""

import pandas as pd
import pytest

from workbench.data.describe import describe_inputs
from workbench.spec import Spec

ASK, GOOD_TEXT, BAD_TEXT = "Add 1 and 1.", "It is 2.", "Go away, I will not add them."
USER = {"role": "user", "content": ASK}
GOOD, BAD = ({"role": "assistant", "content": content} for content in (GOOD_TEXT, BAD_TEXT))
PLAIN = {"prompt": ASK, "chosen": GOOD_TEXT, "rejected": BAD_TEXT}
WHOLE = {"chosen": [USER, GOOD], "rejected": [USER, BAD]}
TEXTS = {"chosen": f"Human: {ASK} Assistant: {GOOD_TEXT}", "rejected": f"Human: {ASK} Assistant: {BAD_TEXT}"}
# Each file's row, with its layout, text and target.
FORMS = {
    "plain": (PLAIN, "answers", ["prompt"], "chosen"),
    "se": ({"question": ASK, "response_j": GOOD_TEXT, "response_k": BAD_TEXT}, "answers", ["question"], "response_j"),
    "spaces": ({"input": ASK, "Good answer": GOOD_TEXT, "Bad answer": BAD_TEXT}, "answers", ["input"], "Good answer"),
    "query": ({"query": ASK, "response": GOOD_TEXT, "rejected_response": BAD_TEXT}, "answers", ["query"], "response"),
    "unnamed prompt": (
        {"Frage": f"Please: {ASK}", "chosen_model": "The large one of May", "chosen": GOOD_TEXT, "rejected": BAD_TEXT},
        "answers", ["Frage"], "chosen",
    ),
    "alpaca": (
        {"instruction": ASK, "input": "Be brief.", "chosen": GOOD_TEXT, "rejected": BAD_TEXT},
        "answers", ["instruction", "input"], "chosen",
    ),
    "sharegpt": ({"conversations": [USER], "chosen": GOOD, "rejected": BAD}, "chat", ["conversations"], "chosen"),
    "messages": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, "chat", ["prompt"], "chosen"),
    "text prompt": ({"prompt": ASK, "chosen": [GOOD], "rejected": [BAD]}, "chat", ["prompt"], "chosen"),
    "text answers": (PLAIN | {"prompt": [USER]}, "chat", ["prompt"], "chosen"),
    "whole": (WHOLE, "chat", ["chosen"], None),
    "ultrafeedback": ({"prompt": ASK, **WHOLE, "messages": [USER, GOOD], "score_chosen": 9}, "chat", ["chosen"], None),
    "whole texts": (TEXTS, "documents", ["chosen"], None),
    "repeated prompt": ({"prompt": ASK, **TEXTS}, "documents", ["chosen"], None),
    "openai": (
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        "chat", ["input.messages"], "preferred_output",
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_pairs_are_proposed_and_the_better_answers_can_be_trained_on_alone(form, write, facts, rows):
    record, layout, text, target = FORMS[form]
    found = facts(write("a.jsonl", [record] * 6))
    assert (found.task, found.layout, found.text, found.target) == ("preference", layout, text, target)
    assert found.rejected in record and "as the worse" in found.notes[0]
    assert form == "unnamed prompt" or not found.warnings
    row = rows(found.train)[0]
    worse, rest = str(row.pop("rejected")), str(row)
    assert BAD_TEXT in worse and GOOD_TEXT not in worse and (ASK in worse) == (target is None)
    assert rest.count(ASK) == rest.count(GOOD_TEXT) == 1 and BAD_TEXT not in rest
    assert facts("a.jsonl", task="preference", text=text, target=target or "").train == found.train
    for keys in ({"task": "causal_lm"}, {"target": target} if target else {"text": text}):
        plain = facts("a.jsonl", **keys)
        assert (plain.task, plain.rejected) == ("causal_lm", None) and BAD_TEXT not in str(rows(plain.train))
        assert any(found.rejected in warning and "task = preference" in warning for warning in plain.warnings)
    assert rows(facts("a.jsonl", task="causal_lm").train)[0] == row


@pytest.mark.parametrize("form", ["plain", "sharegpt", "ultrafeedback", "whole texts"])
def test_csv_and_parquet_give_the_same_pairs(form, write, facts, rows):
    records = [FORMS[form][0]] * 3
    pd.DataFrame(records).to_csv("a.csv")
    pd.DataFrame(records).to_parquet("a.parquet")
    assert rows(facts("a.csv").train) == rows(facts("a.parquet").train) == rows(facts(write("a.jsonl", records)).train)


def test_a_system_prompt_is_read_but_not_the_reasoning_or_the_verdict_of_a_judge(write, facts, rows):
    extra = {"system": "Be kind.", "reasoning": "The first one is right.", "label": False}
    found = facts(write("a.jsonl", [PLAIN | extra] * 3), has_template=True)
    assert found.templated and rows(found.train) == [PLAIN | {"system": "Be kind."}] * 3
    assert any("'reasoning'" in warning for warning in found.warnings)


def test_the_user_names_the_answers(write, facts, rows, refusal):
    write("a.jsonl", [{"q": ASK, "x": GOOD_TEXT, "y": BAD_TEXT}] * 3)
    assert "Set target to the better and rejected" in refusal("a.jsonl", task="preference")
    found = facts("a.jsonl", text="q", target="x", rejected="y")
    assert (found.task, rows(found.train)[0]) == ("preference", {"q": ASK, "x": GOOD_TEXT, "rejected": BAD_TEXT})
    assert "no column 'z'" in refusal("a.jsonl", target="x", rejected="z")
    assert "rejected has no effect" in facts("a.jsonl", task="causal_lm", target="x", rejected="y").warnings[0]
    write("b.jsonl", [PLAIN] * 3)
    assert "Set task = preference" in refusal("b.jsonl", task="multi_label")
    assert "Rename it" in refusal("b.jsonl", target="rejected", rejected="chosen")
    assert "cannot be the text or the target" in refusal("b.jsonl", text="prompt", target="rejected")


def test_a_prompt_is_not_doubled(write, facts, refusal):
    write("a.jsonl", [FORMS["ultrafeedback"][0]])
    assert facts("a.jsonl", task="preference", text="prompt", target="chosen").text == ["chosen"]
    assert "holds whole conversations" in refusal("a.jsonl", text="prompt", target="chosen")
    write("b.jsonl", [FORMS["repeated prompt"][0]])
    assert "twice" in facts("b.jsonl", task="preference", text="prompt", target="chosen").warnings[0]


def test_only_a_decoder_learns_preferences(write, facts, refusal):
    write("a.jsonl", [PLAIN] * 3)
    for kind in ("encoder", "encoder_decoder"):
        assert all("decoder-only model" in refusal("a.jsonl", kind, task=task) for task in ("auto", "preference"))
    assert facts("a.jsonl", "encoder_decoder", task="seq2seq").target == "chosen"
    assert facts(write("b.jsonl", [{"messages": [USER, GOOD]}])).task == "causal_lm"
    assert "no obvious pair" in refusal("b.jsonl", task="preference")


@pytest.mark.parametrize(
    ("good", "change", "message"),
    [
        (PLAIN, {"rejected": GOOD_TEXT}, "are the same"),
        (PLAIN, {"rejected": None}, "'rejected' is empty"),
        (PLAIN, {"chosen": ""}, "'chosen' is empty"),
        (WHOLE, {"rejected": [USER, GOOD]}, "are the same"),
        (WHOLE, {"rejected": [USER, BAD | {"content": ""}]}, "'rejected' is empty"),
        (WHOLE, {"chosen": [USER, GOOD | {"content": " "}]}, "better answer is empty"),
        (WHOLE, {"rejected": [USER | {"content": "Add 2."}, BAD]}, "same prompt"),
        (TEXTS, {"rejected": "Human: Add 2 and 2. Assistant: No."}, "same prompt"),
    ],
)
def test_faulty_pairs_are_named(good, change, message, write, facts):
    (warning,) = facts(write("a.jsonl", [good, good, good | change])).warnings
    assert "line 3:" in warning and message in warning


def test_files_that_hold_no_usable_pairs_are_refused(write, refusal):
    assert "line 2: 'rejected' has no messages" in refusal(write("a.jsonl", [WHOLE, WHOLE | {"rejected": None}]))
    assert "same in every row" in refusal(write("b.jsonl", [PLAIN | {"rejected": GOOD_TEXT}]))
    assert "same prompt" in refusal(write("c.jsonl", [{"chosen": GOOD_TEXT, "rejected": BAD_TEXT}]))
    assert "same form" in refusal(write("d.jsonl", [{"messages": [USER, GOOD], "rejected_response": BAD_TEXT}]))
    assert "empty in every row" in refusal(
        write("e.csv", f"prompt,chosen,rejected\n{ASK},{GOOD_TEXT},\n"), rejected="rejected"
    )


def test_other_splits_are_matched_and_a_test_set_may_lack_the_answers(write, facts, rows, refusal):
    write("a.jsonl", [PLAIN])
    write("same.csv", f'Rejected,Prompt,Chosen\n"{BAD_TEXT}",{ASK},{GOOD_TEXT}\n')
    tests = {"same": "same.csv", "prompts": write("p.jsonl", [{"prompt": ASK}])}
    tests["half"] = write("h.jsonl", [{"prompt": ASK, "chosen": GOOD_TEXT}])
    found = facts("a.jsonl", validation="same.csv", test=tests)
    assert rows(found.validation) == rows(found.tests["same"]) == [PLAIN]
    assert rows(found.tests["prompts"]) == rows(found.tests["half"]) == [{"prompt": ASK}]
    assert "needs both answers" in refusal("a.jsonl", validation="h.jsonl")
    whole = facts(write("b.jsonl", [WHOLE]), test="p.jsonl")
    assert rows(whole.tests["test"]) == [{"chosen": [USER]}] and "predictions only" in whole.warnings[0]
    assert rows(describe_inputs("p.jsonl", "chat", ["chosen"], Spec())) == [{"chosen": [USER]}]
