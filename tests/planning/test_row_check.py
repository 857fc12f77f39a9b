"""The check of every row before a launch, and the rows as `workbench examples` shows them."""

import json
import re

import pytest
from datasets import Dataset
from support.chat import TEMPLATES, assistant, byte_tokenizer, plan_rows, said, save_chat_model, user
from support.tiny import write_rows
from typer.testing import CliRunner

from workbench import Spec, plan
from workbench.cli import app
from workbench.errors import UserError
from workbench.planning.planner import plan_on
from workbench.planning.rows import client


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), byte_tokenizer(TEMPLATES["plain"]))


def test_odd_rows_are_found_at_the_end_of_a_file_and_in_other_splits(model, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "FIRST_SECONDS", 0)
    rows = [{"text": f"row {number}"} for number in range(3000)] + [{"text": "x" * 99}, {"text": "row 7"}]
    scored = write_rows(tmp_path / "scored.jsonl", [{"text": "new"}, {"text": "row 2999"}, {"text": "y" * 99}])
    spec = Spec(
        model=model, train=write_rows(tmp_path / "rows.jsonl", rows), validation=scored, test=scored, max_length=32
    )
    early = plan_on(None, spec, keep_checking=lambda _: False)
    assert early.script and early.tokens.rows_read < early.tokens.rows_to_read == 3008
    assert early.fit.setup.shape.length == 32  # Until every row has been seen, any may be of the full length.
    told = said(plan(spec), "warning", "note")
    for finding in (
        "In 1 of 3,002 training rows, the text is too long.*rows.jsonl, line 3001",
        "In 1 of 3,002 training rows, the row is a duplicate.*rows.jsonl, line 3002",
        "In 1 of 3 validation rows, the row is also in the training data.*scored.jsonl, line 2",
        "In 1 of 3 test rows, the row is also in the training data.*scored.jsonl, line 2",
        "In 1 of 3 validation rows, the text is too long.*scored.jsonl, line 3",
    ):
        assert re.search(finding, told)


def test_a_test_set_without_answers_is_compared_by_its_inputs(model, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": "c"}, {"prompt": "a"}])
    result = plan_rows(tmp_path, model, [{"prompt": "a", "completion": "b"}], test=test)
    assert re.search("In 1 of 2 test rows, the row is also in the training data.*test.jsonl, line 2", said(result))


def test_the_held_out_rows_are_those_that_the_script_holds_out(model, tmp_path):
    rows = [{"text": f"row {number % 30}"} for number in range(40)]
    parts = Dataset.from_list(rows).add_column("at", range(40)).train_test_split(test_size=10, seed=3)
    result = plan_rows(tmp_path, model, rows, validation_share=0.25, seed=3)
    kept = [f"<s>{rows[at]['text']}<over>" for at in sorted(parts["train"]["at"])]
    assert [example["text"] for example in result.examples()] == kept
    leaked = sum(text in set(parts["train"]["text"]) for text in parts["test"]["text"])
    assert f"In {leaked} of 10 held-out rows" in said(result)


def test_rows_that_train_nothing_are_left_out_and_counted(model, tmp_path):
    idle = [[user("a")], [user("a"), assistant("b", weight=0)]]
    result = plan_rows(tmp_path, model, [*idle, [user("a"), assistant("c")]])
    assert re.search("In 2 of 3 training rows, there is nothing to train on.*line 1, line 2", said(result))
    assert len(result.examples()) == result.to_dict()["train_rows"] == 1
    assert "no answer to train on in any training row" in said(plan_rows(tmp_path, model, idle), "error")


def test_a_token_with_no_embedding_is_refused_with_its_line(tmp_path):
    tokenizer = byte_tokenizer(TEMPLATES["plain"])
    tokenizer.add_tokens(["<picture>"], special_tokens=True)
    model = save_chat_model(tmp_path / "model", tokenizer, vocab_size=len(tokenizer) - 1)
    error = said(plan_rows(tmp_path, model, [{"text": "a b"}, {"text": "a <picture>"}]), "error")
    assert "line 2" in error and "<picture>" in error


def test_the_examples_of_the_other_tasks_and_of_running_text(tiny, tmp_path):
    rows = [{"text": "a b", "label": "yes", "answer": "c"}, {"text": "d", "label": "no", "answer": "e f"}]
    labelled = plan_rows(tmp_path, tiny["bert"], rows, text="text", target="label")
    assert labelled.examples(1) == [{"text": "a b</s>", "trained": ["yes"]}]
    answered = plan_rows(tmp_path, tiny["t5"], rows, text="text", target="answer")
    assert answered.examples()[1] == {"text": "d</s>", "trained": ["e f</s>"]}
    (tmp_path / "story.txt").write_text(story := "".join(f"line {number}\n" for number in range(100)))
    blocks = plan(
        Spec(model=tiny["gpt2"], train=tmp_path / "story.txt", max_length=16, validation_share=0.1)
    ).examples()
    assert "".join(block["text"] for block in blocks) == story[: story.index("line 90")]


def test_the_commands_print_the_choices_and_the_examples(model, tmp_path):
    rows = [{"instruction": f"Say {number}", "output": f"[bold]{number}\x1b[2J"} for number in range(7)]
    Spec(model=model, train=write_rows(tmp_path / "rows.jsonl", rows)).save("job.toml")

    def output(*arguments):
        return CliRunner().invoke(app, [*arguments, "job.toml"], catch_exceptions=False).stdout

    assert all(
        part in output("plan") for part in ("causal_lm", "instruction (input), output (target)", "own chat template")
    )
    assert list(map(json.loads, output("examples", "--json").splitlines())) == plan("job.toml").examples()
    shown = output("examples", "--rows", "2")
    assert "line 2" in shown and "line 3" not in shown and "<who>assistant:⟦[bold]1\\x1b[2J<over>⟧" in shown
    with pytest.raises(UserError, match="no such file"):
        plan(Spec(model=model, train="lost.jsonl")).examples()
