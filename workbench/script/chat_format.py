"""How a job lays out a conversation, and where its answers end."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ChatFormat:
    source: Literal["", "model", "file", "plain"] = ""  # Whose template it is. Empty if the rows go through none.
    text: str = ""  # A file's template, which the script holds so that it needs no file beside it.
    stop_tokens: list[str] = field(default_factory=list)  # Empty where the tokenizer's end token is the only one.
