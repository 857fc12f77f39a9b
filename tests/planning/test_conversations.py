"""What of a conversation is trained on, and what the plan says of the rest."""

import json
import time
from dataclasses import replace

import pytest
from support.chat import TEMPLATES, assistant, byte_tokenizer, plan_rows, said, save_chat_model, user
from support.families import save_family
from support.jobs import SHARED_DATA, needs_real_data
from support.tiny import write_rows

from workbench import Spec, plan

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "bell", "description": "Rings."}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "bell", "arguments": '{"times": 2}'}}
CALLED = 'CALL {"name": "bell", "arguments": {"times": 2}}<over>'
WITH_TOOLS = {
    "messages": [
        user("Ring."),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "content": "rang"},
        assistant("Done."),
    ],
    "tools": TOOLS,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tokenizers = {name: byte_tokenizer(template) for name, template in TEMPLATES.items()}
    tokenizers |= {"base": byte_tokenizer(TEMPLATES["plain"], eos="</s>"), "bare": byte_tokenizer(None)}
    return {name: save_chat_model(folder / name, tokenizer) for name, tokenizer in tokenizers.items()}


@pytest.fixture
def planned(models, tmp_path):
    return lambda model, rows, **keys: plan_rows(tmp_path, models[model], rows, **keys)


def trained(result):
    return [example["trained"] for example in result.examples()]


def test_only_what_follows_each_generation_prompt_is_trained(planned):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    result = planned(
        "tools",
        [
            WITH_TOOLS,
            [
                {"role": "developer", "content": "Count."},
                user(parts),
                assistant("4", weight=0),
                user("No."),
                assistant("3"),
            ],
            [user("assistant:"), assistant("assistant:"), user("é"), assistant(" é ")],
        ],
    )
    assert trained(result) == [[CALLED, "Done.<over>"], ["3<over>"], ["assistant:<over>", " é <over>"]]
    texts = [example["text"] for example in result.examples()]
    assert texts[0].startswith(f"<s>{json.dumps(TOOLS)}<who>user:Ring.") and "<who>tool:rang<over>" in texts[0]
    assert texts[1].startswith("<s><who>system:Count.<over><who>user:One\ntwo<over><who>assistant:4<over>")
    assert not said(result)


def test_of_a_prompt_and_its_completion_only_the_completion_is_trained(planned):
    result = planned("plain", [{"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}])
    text = "<s><who>user:a<over><who>assistant:b<over><who>user:c<over><who>assistant:d<over>"
    assert result.examples() == [{"text": text, "trained": ["d<over>"]}]


def test_reasoning_is_trained_after_the_prompt_that_each_answer_really_gets(planned):
    first, second = assistant("4", reasoning_content="2+2"), assistant("<think>4+4</think>8")
    result = planned("thinking", [[user("a"), first, user("b"), second]])
    assert trained(result) == [["<think>2+2</think>4<over>"], ["<think>4+4</think>8<over>"]]
    assert result.examples()[1]["text"].startswith("<s><who>user:a<over><who>assistant:4<over><who>user:b")
    assert "becomes several examples" in said(result) and result.to_dict()["train_rows"] == 2


def test_whatever_the_template_drops_is_named_with_its_line(planned):
    rows = [
        WITH_TOOLS,
        [user("a"), assistant("<think>hm</think>b")],
        [user([{"type": "image_url", "image_url": {"url": "cat.png"}}, {"type": "text", "text": "a"}]), assistant("b")],
        [user("a", name="Ada"), assistant("c")],
        [assistant("Welcome."), user("a"), assistant("b"), user("Bye.")],
        [user("a<over>"), assistant("")],
        [user([{"type": "text", "text": "a", "cited": 1}]), assistant("b", weight=0), assistant("c")],
    ]
    result = planned("forgetful", rows)
    warnings = said(result).splitlines()
    for lines, words in {
        "line 1, line 2.": ["drops the list of tools and the reasoning", "tool calls"],
        "line 3.": ["image_url"],
        "line 4, line 7.": ["the field 'name'", "the field 'content.cited'"],
        "line 7.": ["does not continue"],
        "line 5.": ["opening message", "what follows the last answer"],
        "line 6.": ["no text"],
        "jsonl, line 6.": ["holds <over>"],
        "and 2 more.": ["generation prompt differs"],
    }.items():
        assert any(all(word in warning for word in [lines, *words]) for warning in warnings), (lines, warnings)
    assert trained(result)[0] == ["Done.<over>"]  # The dropped call is not learned as an empty answer.


def test_a_second_call_that_the_template_drops_is_named(planned, tmp_path):
    (tmp_path / "first.jinja").write_text(TEMPLATES["tools"].replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    rows = [[user("Ring."), assistant(None, tool_calls=[CALL, CALL])]]
    assert "drops tool calls" in said(planned("tools", rows, chat_template="first.jinja"))


def test_an_encoder_decoder_reads_each_prompt_and_writes_its_answer_with_a_stop_token(tmp_path):
    model = save_family(tmp_path / "model", "t5gemma", byte_tokenizer(TEMPLATES["plain"]))
    result = plan_rows(tmp_path, model, [[user("a"), assistant("b"), user("c"), assistant("d")]])
    prompt = "<s><who>user:a<over><who>assistant:"
    texts = [prompt, f"{prompt}b<over><who>user:c<over><who>assistant:"]
    assert [example["text"] for example in result.examples()] == texts
    assert trained(result) == [["b<over>"], ["d<over>"]] and not said(result)
    plain = plan_rows(tmp_path, model, [{"prompt": "a", "completion": "b"}], chat_template=False)
    assert plain.examples() == [{"text": "<s>a", "trained": ["b<over>"]}]


def test_a_system_prompt_is_trained_as_it_is_served(planned):
    (example,) = planned("late_system", [[SYSTEM, user("a"), assistant("b")]]).examples()
    assert example == {"text": "<s><who>user:Be brief. a<over><who>assistant:b<over>", "trained": ["b<over>"]}


def test_a_row_that_the_template_refuses_is_named_in_any_split(planned, tmp_path):
    good = [user("a"), assistant("b")]
    scored = write_rows(tmp_path / "scored.jsonl", [{"messages": good}, {"messages": [SYSTEM, *good]}])
    error = said(planned("strict", [good], validation=scored), "error")
    assert "scored.jsonl, line 2" in error and "no system role" in error


def test_a_stop_token_is_trained_where_the_template_has_none(planned):
    result = planned("endless", [[user("a"), assistant("b")]])
    assert trained(result) == [["b<over>"]] and "No special token ends an answer" in said(result)


def test_a_template_s_date_is_the_script_s_and_not_the_clock_s(planned):
    result = planned("dated", [[user("a"), assistant("b")]])
    assert f'template_date: str = "{time.strftime("%Y-%m-%d")}"' in result.script
    job = replace(result.rows.job, chat=replace(result.job.chat, date="2001-02-03"))
    assert replace(result, rows=replace(result.rows, job=job)).examples()[0]["text"].startswith("03 Feb 2001<s>")


def test_a_cut_row_keeps_its_bos_token_and_is_counted(planned):
    rows = [[user("x" * 90), assistant("b")], [user("a"), assistant("y" * 90)], [user("a"), assistant("b")]]
    result = planned("plain", rows, max_length=40)
    assert all(example["text"].startswith("<s>") for example in result.examples())
    assert trained(result) == [["b<over>"], ["y" * 20], ["b<over>"]]
    assert {kind: odd.rows for kind, odd in result.tokens.odd.items()} == {
        "cut": [0, 1],
        "start_cut": [0],
        "no_stop": [1],
    }
    (fix,) = (problem.fix for problem in result.problems if problem.fix)
    assert not said(planned("plain", rows, **fix))


ALPACA = [{"instruction": "Add", "input": "1 2", "output": "3", "system_prompt": "Count.", "history": [["a", "b"]]}]
TURNS = "<s><who>system:Count.<over><who>user:a<over><who>assistant:b<over><who>user:{}<over><who>assistant:3<over>"


@pytest.mark.parametrize(
    ("model", "keys", "text"),
    [
        ("plain", {}, TURNS.format("Add\n1 2")),
        ("plain", {"chat_template": True, "prompt": "{instruction}: {input}"}, TURNS.format("Add: 1 2")),
        ("bare", {"chat_template": "own.jinja"}, TURNS.format("Add\n1 2")),
        (
            "bare",
            {"chat_template": True},
            "system:\nCount.\nuser:\na\nassistant:\nb<over>\nuser:\nAdd\n1 2\nassistant:\n3<over>\n",
        ),
        ("plain", {"prompt": "{instruction} {input} = "}, "<s>Add 1 2 = 3<over>"),
        ("plain", {"chat_template": False}, "<s>Add\n1 2\n3<over>"),
        ("bare", {}, "<s>Add\n1 2\n3<over>"),
    ],
)
def test_columns_go_through_the_template_unless_a_setting_says_otherwise(planned, tmp_path, model, keys, text):
    (tmp_path / "own.jinja").write_text(TEMPLATES["plain"], encoding="utf-8-sig")
    result = planned(model, ALPACA, **keys)
    assert [example["text"] for example in result.examples()] == [text]
    assert ("system_prompt" in said(result)) == ("Count." not in text)


def test_a_template_that_cannot_serve_is_refused(planned, tmp_path):
    (tmp_path / "broken.jinja").write_text("{% for m in messages %}")
    assert "Cannot read the chat template" in said(planned("plain", ALPACA, chat_template="lost.jinja"), "error")
    assert "The chat template fails" in said(planned("plain", ALPACA, chat_template="broken.jinja"), "error")
    assert "needs a model that writes" in said(planned("plain", [{"text": "a b"}], chat_template=True), "error")


def test_formatted_text_gets_no_second_template_or_special_token(planned):
    prompt = "<s><who>user:a<over><who>assistant:"
    documents = planned("base", [{"text": prompt + "b<over>"}, {"text": prompt[3:] + "b<over>\n"}])
    assert [example["text"] for example in documents.examples()] == [prompt + "b<over>"] * 2
    columns = planned("base", [{"prompt": prompt, "completion": "b<over>"}, {"prompt": prompt, "completion": "c"}])
    assert columns.examples() == [{"text": f"{prompt}{x}<over>", "trained": [f"{x}<over>"]} for x in "bc"]
    assert "already in the model's chat format" in said(columns, "note")


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    model = save_family(tmp_path / "model", "gemma3", byte_tokenizer(None))
    (tmp_path / "model" / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["plain"]}))
    result = plan_rows(tmp_path, model, [{"prompt": "a", "completion": "b"}])
    assert result.examples() == [{"text": "<s><who>user:a<over><who>assistant:b<over>", "trained": ["b<over>"]}]


def test_the_spec_of_an_earlier_release_s_run_keeps_its_plain_columns(models, tmp_path, request):
    stored = request.config.rootpath / "tests/releases/7cc1126/runs/generator"
    for name in ("spec.toml", "train.py", "run.json"):
        (tmp_path / name).write_bytes((stored / name).read_bytes())
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    changes = {"model": models["plain"], "tokenizer": None, "train": rows, "text": [], "target": None, "prompt": ""}
    spec = Spec.load(tmp_path / "spec.toml").replace(**changes, test=None, validation=None)
    assert plan(spec).examples()[0]["text"] == "<s>a\nb<over>"


@needs_real_data
@pytest.mark.parametrize(("name", "rows"), [("tool_calls", 300), ("alpaca", 999)])
def test_every_real_row_is_accounted_for(models, name, rows):
    result = plan(Spec(model=models["tools"], train=SHARED_DATA / name))
    assert not result.errors and result.tokens.rows == rows
    assert len(result.examples()) == result.to_dict()["train_rows"] == rows - int(rows * 0.05)
    assert result.tokens.odd.keys() <= {"cut", "start_cut", "no_stop", "duplicate", "leaked"}
