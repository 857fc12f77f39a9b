"""Conversations, in the tokenizer's chat template."""

from itertools import takewhile

from ...config import Config
from ...kinds import IGNORE, Columns, Tokenizer
from .causal import fit_answers, fit_prompts

Chat = list[dict[str, str]]


def render_chat(tokenizer: Tokenizer, chat: Chat, *, ask: bool = False) -> str:
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=ask)


def chat_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def label_answers(tokenizer: Tokenizer, chat: Chat) -> tuple[list[int], list[int]]:
    """Train on each answer and the token that ends it. A marker in its place shows where any template puts it."""
    text, marker = render_chat(tokenizer, chat), "\ue000answer\ue000"
    ids = chat_tokens(tokenizer, text)
    labels = [IGNORE] * len(ids)

    def tokens_before(position: int) -> int:
        pairs = zip(chat_tokens(tokenizer, text[:position]), ids, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    for turn, message in enumerate(chat):
        if message["role"] == "assistant":
            marked = [*chat[:turn], message | {"content": marker}, *chat[turn + 1 :]]
            before, _, after = render_chat(tokenizer, marked).partition(marker)
            start, end = tokens_before(len(before)), tokens_before(len(text) - len(after))
            stops = [at + 1 for at in range(end, len(ids))[:3] if ids[at] in tokenizer.added_tokens_decoder]
            end = stops[0] if stops else end
            labels[start:end] = ids[start:end]
    return ids, labels


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    return fit_answers(cfg, [label_answers(tokenizer, chat) for chat in rows[cfg.text[0]]])


def encode_prompts(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    """A conversation that ends in an answer is asked for that answer again."""
    chats = [chat[:-1] if chat[-1]["role"] == "assistant" else chat for chat in rows[cfg.text[0]]]
    return fit_prompts(cfg, [chat_tokens(tokenizer, render_chat(tokenizer, chat, ask=True)) for chat in chats])


def reference_answers(cfg: Config, rows: Columns) -> list[str] | None:
    last = [chat[-1] for chat in rows[cfg.text[0]]]
    return [turn["content"] for turn in last] if all(turn["role"] == "assistant" for turn in last) else None
