"""Recognizes messages and conversations among the values of a file."""

import re
from typing import Any

from ..recipe.runtime.readers.messages import CALL_FIELDS, CONTENT_FIELDS, ROLES, as_turns

SPEAKERS = {speaker: role for role, speakers in ROLES.items() for speaker in speakers}
_SPEAKER = "|".join(SPEAKERS)
_LOOKS_LIKE_MESSAGES = re.compile(rf"""\s*\[\s*\{{[^{{}}]*["'](role|from)["']\s*:\s*["']({_SPEAKER})["']""")
_MAY_BE_MESSAGES = re.compile(r"""\s*[\[{].*?["'](role|from)\\?["']\s*:""", re.DOTALL)


def role_of(message: dict[str, Any]) -> str | None:
    return SPEAKERS.get(str(message.get("role") or message.get("from")).strip().lower())


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys():
        return True
    return not value.keys().isdisjoint((*CONTENT_FIELDS, *CALL_FIELDS)) and role_of(value) is not None


def messages_in(value: Any) -> list[dict[str, Any]]:
    """The messages of a list of them or of a single one. A cell of a table may hold either as JSON."""
    if isinstance(value, str) and not _MAY_BE_MESSAGES.match(value):
        return []
    try:
        messages = list(filter(is_message, as_turns(value)))
    except (ValueError, RecursionError):
        return []
    # An object such as a person's role and a text is not a message, unless its role is one that chat models know.
    return messages if isinstance(value, list) or any(map(role_of, messages)) else []


def is_chat(value: Any) -> bool:
    """Broken JSON that starts like a conversation counts as one, so that it is refused and not trained on as text."""
    return bool((isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value)) or messages_in(value))


def starts_conversation(value: Any) -> bool:
    """Whether these are messages that open a conversation, where those of a completion go on with one."""
    messages = messages_in(value)
    return bool(messages) and role_of(messages[0]) != "assistant"
