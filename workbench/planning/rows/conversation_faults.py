"""Runs in the helper. It finds what of a conversation the chat template leaves out, or writes inconsistently."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

Fault = tuple[str, str]  # A key of KINDS, and the detail.
Exchanges = dict[int, tuple[str, str, str]]
# These fields are the message itself, or only link a tool's reply to its call.
STRUCTURE = {"role", "content", "reasoning_content", "tool_calls", "weight", "other_parts", "tool_call_id"}
ROLE_TEXTS = {
    "system": "the system prompt",
    "developer": "the developer's message",
    "user": "a message of the user",
    "assistant": "an answer",
    "tool": "a tool's reply",
}
REASONING = "the reasoning (the model's thought)"


def dropped_text(chat: dict[str, Any], exchanges: Exchanges, template: str) -> Iterator[Fault]:
    """A trained turn must be in its own answer, and any other in the prompt of the next answer that is trained."""
    messages, following = chat["messages"], None
    for turn, message in reversed(list(enumerate(messages))):
        yield from (("unused_part", kind) for kind in message.get("other_parts", "").split())
        is_wanted = message["role"] == "assistant" and message.get("weight", 1)
        if turn in exchanges:
            following, answer, _ = exchanges[turn]
            yield from _missing_from(answer, message, template, is_trained=True)
        elif is_wanted and not turn:
            yield "unused_turn", "the assistant's opening message"
        elif is_wanted:
            yield from [("dropped", "tool calls")] * ("tool_calls" in message)
        elif following is not None:
            yield from _missing_from(following, message, template, is_trained=False)
        elif exchanges and message["role"] != "assistant":
            yield "unused_turn", "what follows the last answer"
    names = [tool["function"].get(key) or "" for tool in chat["tools"] or [] for key in ("name", "description")]
    if following and not all(_holds(following, name) for name in names):
        yield "dropped", "the list of tools"


def _missing_from(text: str, message: dict[str, Any], template: str, is_trained: bool) -> Iterator[Fault]:
    thought, closed, said = message["content"].rpartition("</think>")
    if not _holds(text, said) or (closed and message["role"] != "assistant" and not _holds(text, thought)):
        yield "dropped", ROLE_TEXTS[message["role"]]
    # An earlier answer's reasoning is not in the prompt when the model is served either.
    thoughts = [thought.replace("<think>", ""), message.get("reasoning_content", "")]
    if is_trained and not all(_holds(text, thought) for thought in thoughts):
        yield "dropped", REASONING
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = Counter(function["name"] for function in functions)
    has_all = all(text.count(name) >= count for name, count in calls.items())  # Some templates write only the first.
    if not has_all or not all(_holds(text, value) for function in functions for value in _texts_in(function)):
        yield "dropped", "tool calls"
    if is_trained and not (message["content"].strip() or functions):
        yield "empty", ""
    for name in sorted(message.keys() - STRUCTURE - ({"name"} if message["role"] == "tool" else set())):
        is_read, value = re.search(rf"[.'\"]{re.escape(name)}\b", template), message[name]
        if value not in ("", [], {}) and not (is_read and all(_holds(text, part) for part in _texts_in(value))):
            yield "unused_field", f"the field {name!r}"


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _holds(text: str, part: str) -> bool:
    """A template may trim a text, change its line ends or write it as JSON."""
    if part.strip() in text:
        return True
    letters = re.sub(r"\W", "", text)
    return any(re.sub(r"\W", "", form) in letters for form in (part, json.dumps(part, ensure_ascii=False)))


def inconsistent_prompts(code: Any, tokenizer: Any, chat: dict[str, Any], exchanges: Exchanges) -> Iterator[Fault]:
    for turn, (trained_on, _, _) in exchanges.items():
        prompt = code.render(tokenizer, chat["messages"][:turn], chat["tools"], generating=True)
        if prompt != trained_on:
            yield (
                "other_prompt",
                "Training takes the finished form, so turn thinking on or off as in the data.",
            )
        elif not code.render(tokenizer, chat["messages"][: turn + 1], chat["tools"]).startswith(prompt):
            yield "other_prompt", "Training takes the form that the model generates from."


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the special tokens, but not the tags for thoughts and tool calls, which many files write themselves."""
    special = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special and str(token).strip()]
    return re.compile("|".join(re.escape(token) for token in special if not re.search("(?i)think|tool", token)))


def special_tokens_in(chat: dict[str, Any], tokens: re.Pattern[str]) -> Iterator[Fault]:
    return (("formatted", found[0]) for turn in chat["messages"] if (found := tokens.search(turn["content"])))


def continued_answers(chat: dict[str, Any], exchanges: Exchanges) -> Iterator[Fault]:
    """TRL takes a prompt that ends in the assistant's words for the start of the completion."""
    before = [chat["messages"][turn - 1] for turn in exchanges]
    return (("continued", "") for turn in before if turn["role"] == "assistant" and turn.get("weight") == 0)
