"""Conversations, in the tokenizer's chat template."""

from itertools import takewhile
from typing import TypeAlias

from ..common import IGNORE, Tokenizer

Chat: TypeAlias = list[dict[str, str]]


def label_answers(tokenizer: Tokenizer, chat: Chat) -> tuple[list[int], list[int]]:
    """A conversation's tokens and labels. Each answer is trained on, with the token that ends it."""
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    labels = [IGNORE] * len(ids)

    def tokens_before(position: int) -> int:
        pairs = zip(tokenizer(text[:position], add_special_tokens=False, verbose=False).input_ids, ids, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    marker = "\ue000answer\ue000"  # In an answer's place, it shows where any template puts that answer.
    for turn, message in enumerate(chat):
        if message["role"] == "assistant":
            marked = [*chat[:turn], message | {"content": marker}, *chat[turn + 1 :]]
            before, _, after = tokenizer.apply_chat_template(marked, tokenize=False).partition(marker)
            start, end = tokens_before(len(before)), tokens_before(len(text) - len(after))
            stops = [at + 1 for at in range(end, len(ids))[:3] if ids[at] in tokenizer.added_tokens_decoder]
            end = stops[0] if stops else end
            labels[start:end] = ids[start:end]
    return ids, labels


def chat_prompt(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    """The tokens to generate from. A conversation that ends in an answer is asked for that answer again."""
    asked = chat[:-1] if chat[-1]["role"] == "assistant" else chat
    text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def last_answers(chats: list[Chat]) -> list[str] | None:
    last = [chat[-1] for chat in chats]
    return [turn["content"] for turn in last] if all(turn["role"] == "assistant" for turn in last) else None
