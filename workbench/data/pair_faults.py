"""Collects the pairs of a better and a worse answer that cannot teach a preference."""

import json
import re
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from .places import Places

_ANSWER_MARK = re.compile(r"(?i)\b(assistant|response|answer):|\[/INST\]|<\|assistant\|>|<\|im_start\|>assistant")


@dataclass
class PairFaults:
    empty: Places = field(default_factory=Places)  # The worse answer is missing or empty.
    missing: Places = field(default_factory=Places)  # Those of them that should be messages, and have none.
    empty_message: Places = field(default_factory=Places)  # The better answer is a message with nothing in it.
    equal: Places = field(default_factory=Places)
    unshared: Places = field(default_factory=Places)  # The two do not start with the same prompt.

    def add_texts(self, place: str, better: str, worse: str) -> None:
        if not worse.strip():
            self.empty.add(place)
        elif better.strip() == worse.strip():
            self.equal.add(place)
        elif better.strip() and not _share_prompt(better, worse):
            self.unshared.add(place)

    def add_chats(self, place: str, better: str, worse: str) -> None:
        first, second = (json.loads(text or "[]") for text in (better, worse))
        if first and not _has_content(first[-1]):
            self.empty_message.add(place)
        if not second:
            self.missing.add(place)
        if not (second and _has_content(second[-1])):
            self.empty.add(place)
        elif first == second:
            self.equal.add(place)
        elif _opening(first) != _opening(second):
            self.unshared.add(place)


def _share_prompt(better: str, worse: str) -> bool:
    """Transcripts all start alike, so theirs must agree up to the first answer."""
    shared = commonprefix([better, worse])  # noqa: RUF071
    if all(_ANSWER_MARK.search(text) for text in (better, worse)):
        return bool(_ANSWER_MARK.search(shared))
    return len(shared.strip()) > 3 or " " in shared.lstrip()


def _has_content(message: dict[str, Any]) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _opening(messages: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """What comes before a conversation's first answer."""
    return [(turn["role"], turn["content"]) for turn in takewhile(lambda turn: turn["role"] != "assistant", messages)]
