"""Proposes the text and the target of a file that holds messages."""

from ..spec import Spec
from . import names
from .columns import column_keys, holds_chat, sample_values
from .conversations import messages_in, role_of, starts_conversation
from .source import Source


def propose_chat(
    source: Source, chats: list[str], plain: list[str], spec: Spec, given: list[str]
) -> tuple[list[str], str | None] | None:
    """The columns of a whole conversation, or of a prompt and its completion. None if neither holds messages.

    The text is empty where it is still to be chosen among the `plain` columns.
    """
    target = spec.target or None
    is_chat_target = target is not None and holds_chat(source, column_keys(source, target))
    if target and is_chat_target and not given and starts_conversations(source, target):
        return [target], None
    completions = [name for name in chats if not starts_conversations(source, name)]
    prompts = [name for name in chats if name not in completions]
    prompts.sort(key=lambda name: names.context_kind(name) is not None)
    if target and not is_chat_target:  # Beside a target such as a label, a conversation is the input only if need be.
        prompts = [name for name in prompts if not plain or "assistant" not in _last_roles(source, name)]
    text = given or ([names.first_named(names.CHAT_NAMES, prompts) or prompts[0]] if prompts else [])
    is_chat_text = bool(text) and holds_chat(source, column_keys(source, text[0]))
    is_answered = is_chat_text and _last_roles(source, text[0]).count("assistant") * 2 > len(source.sample)
    is_prompt = is_chat_text and (names.last_part(text[0]) == "prompt" or names.context_kind(text[0]) == "history")
    if spec.target is None and (is_prompt or not is_answered or names.first_named(names.REPLY_NAMES, completions)):
        answers = [*completions, *plain] if is_chat_text else completions
        target = names.first_named([*names.ANSWER_NAMES, "target"], answers) or next(iter(completions), None)
        is_chat_target = target in completions
    if not text and is_chat_target:
        return ([], target) if plain or spec.target else ([completions[0]], None)
    return (text, target) if is_chat_text or is_chat_target else None


def _last_roles(source: Source, column: str) -> list[str | None]:
    chats = map(messages_in, sample_values(source, column_keys(source, column)))
    return [role_of(messages[-1]) for messages in chats if messages]


def starts_conversations(source: Source, column: str) -> bool:
    """Whether a column's messages open a conversation, where those of a completion go on with one."""
    chats = [value for value in sample_values(source, column_keys(source, column)) if messages_in(value)]
    return names.last_part(column) in names.CHAT_NAMES or sum(map(starts_conversation, chats)) * 2 >= len(chats)
