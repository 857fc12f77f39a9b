"""How a job lays out a conversation, and where its answers end."""

from dataclasses import dataclass, field
from typing import Literal

# For a tokenizer that has no chat template of its own. It is saved with the model.
PLAIN_CHAT_TEMPLATE = (
    "{{ 'tools:\\n' + tools | tojson + '\\n' if tools else '' }}{% for m in messages %}{{ m.role + ':\\n' }}"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content else '' }}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class ChatFormat:
    # Whose template it is. It is empty if the rows go through none.
    source: Literal["", "model", "processor", "file", "plain"] = ""
    text: str = ""  # A template other than the tokenizer's own. The script holds it, and needs no file beside it.
    stop_tokens: list[str] = field(default_factory=list)  # Empty where the tokenizer's end token is the only one.
    date: str = ""  # For a template that writes today's date, which would make the rows differ when a run resumes.
