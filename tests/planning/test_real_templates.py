"""On the chat templates that TRL ships, what follows the generation prompt is trained, or the user is warned."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.chat import assistant, byte_tokenizer, user
from support.tiny import write_rows

from workbench import Spec
from workbench.data.describe import describe
from workbench.errors import UserError
from workbench.models.facts import Architecture, ModelFacts
from workbench.planning.probe.chat_format import settle_chat_format
from workbench.planning.rows.encoder import RowEncoder
from workbench.script.job import Job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="TRL is not installed")]

CALL = {"type": "function", "id": "call00001", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "Tells the weather.", "parameters": CITY}}
]
REPLY = {"role": "tool", "content": "Sleet", "tool_call_id": "call00001"}
CHATS = {
    "Plain": {"messages": [user("Two and two?"), assistant("Four.")]},
    "Multi-turn": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("Hi."),
            assistant("Hello."),
            user("Well?"),
            assistant("Fine."),
        ]
    },
    "Reasoning": {"messages": [user("Half of six?"), assistant("Three.", reasoning_content="Twice that is six.")]},
    "Tools": {
        "messages": [user("Weather?"), assistant("", tool_calls=[CALL]), REPLY, assistant("Wet.")],
        "tools": TOOLS,
    },
}
# Each template's tags are special tokens of its model's tokenizer.
TAG = r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,20}\]"
OUTCOMES = ["exact", "split", "warned", "refused"]


def texts_of(message):
    calls = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", [])]
    return [message["content"], message.get("reasoning_content", ""), *calls]


def assert_exact(tokenizer, chat, examples, stops):
    """The expectation comes from `apply_chat_template` alone."""
    thought = {"reasoning", "thinking"}
    messages = [
        m | dict.fromkeys(thought if "reasoning_content" in m else (), m.get("reasoning_content"))
        for m in chat["messages"]
    ]
    stretches = [
        (ids[:start], ids[start : next((end for end in range(start, len(ids)) if labels[end] == -100), len(ids))])
        for ids, labels in examples
        for start in range(1, len(ids))
        if labels[start] != -100 and labels[start - 1] == -100
    ]
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (before, trained) in zip(turns, stretches, strict=True):
        options = {"tools": chat.get("tools"), "return_dict": False}
        assert before == tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(messages[: turn + 1], **options)
        assert before + trained == whole[: len(before + trained)]
        assert tokenizer.decode(trained[-1:]) in stops and not any(tokenizer.decode([t]) in stops for t in trained[:-1])
        assert all(text in tokenizer.decode(trained) for text in texts_of(messages[turn]))
    everything = tokenizer.decode(examples[-1][0])
    assert all(message["content"] in everything for message in messages)
    assert all(tool["function"]["description"] in everything for tool in chat.get("tools", []))


def test_trls_templates_are_trained_exactly_or_the_user_is_told(tmp_path, request):
    templates = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    spec = Spec(tokenizer="bytes", train=write_rows(tmp_path / "rows.jsonl", CHATS.values()), max_length=10**5)
    job = Job(spec.replace(text="messages", max_target_length=2), describe(spec, "decoder", True))
    model, counts = ModelFacts.__new__(ModelFacts), Counter()
    vars(model).update(vocabulary=10**6, architecture=Architecture)
    for path in templates:
        template, problems = path.read_text(encoding="utf-8"), []
        tags = dict.fromkeys(["<s>", "</s>", "<pad>", *re.findall(TAG, template)])
        tokenizer = byte_tokenizer(template, tags, eos="</s>")
        try:
            chat_format = settle_chat_format(job, tokenizer, problems)
        except UserError:
            counts.update((name, "refused") for name in CHATS)
            continue
        encoder = RowEncoder(Job(job.spec, job.data, chat=chat_format), model)
        encoder.tokenizer, tokenizer.template_date = tokenizer, chat_format.date
        for index, (name, chat) in enumerate(CHATS.items()):
            try:
                row = next(encoder.rows(job.data.train, index))
            except UserError:
                counts[name, "refused"] += 1
                continue
            if problems or dict(row.faults).keys() - {"split"}:
                counts[name, "warned"] += 1
                continue
            try:
                assert_exact(tokenizer, chat, row.examples, chat_format.stop_tokens or ["</s>"])
            except AssertionError as error:
                raise AssertionError(f"{path.name}, {name}") from error
            counts[name, "split" if row.faults else "exact"] += 1
    table = [f"| {name} | {' | '.join(str(counts[name, outcome]) for outcome in OUTCOMES)} |" for name in CHATS]
    page = (request.config.rootpath / "docs" / "chat.md").read_text(encoding="utf-8")
    assert f"the {len(templates)} chat templates" in page and "\n".join(table) in page, "\n".join(table)
