"""Optional: a chat template for a tokenizer that has none."""

from ..kinds import Tokenizer

PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


def ensure_chat_template(tokenizer: Tokenizer) -> None:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
