"""The words of a row, and their tokens."""

import json
import re

from ..common import Tokenizer

# Punctuation, symbols, emoji, and Chinese and Japanese characters are each a word. \w would lack India's vowel signs.
LETTERS = r"[^\s!-/:-@\[-^`{-\xbf\u060c\u061f\u0964\u2010-\u9fff\uff00-\uff65\U0001f000-\U0001faff]+"
WORD = rf"https?://\S+|(?<=\w)['\u2019]s\b|[@#]?{LETTERS}(?:(?:[-.&]|['\u2019](?!s\b)){LETTERS})*|\S"


def read_words(cell: str) -> tuple[str, list[tuple[int, int]]]:
    """A row's text, and where each word starts and ends in it. The cell is JSON of raw text, or of a list of words."""
    given = json.loads(cell)
    if isinstance(given, str):
        return given, [word.span() for word in re.finditer(WORD, given)]
    bounds, start = [], 0
    for word in given:
        bounds.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(given), bounds


def word_tokens(cells: list[str], tokenizer: Tokenizer) -> list[list[list[int]]]:
    """The tokens of each word of each row, as in running text. This needs no offsets, which some tokenizers lack."""
    rows = [[text[start:end] for start, end in bounds] for text, bounds in map(read_words, cells)]
    # Byte-level BPE joins the space before a word to it, so all but a row's first are tokenized after another word.
    texts = [[f"a {word}" if index else word for index, word in enumerate(words)] for words in rows]
    distinct = list(dict.fromkeys(["a", *(text for row in texts for text in row)]))
    ids = dict(zip(distinct, tokenizer(distinct, add_special_tokens=False, verbose=False).input_ids, strict=True))
    # A word that the tokenizer drops, such as an invisible character, still needs a token to carry its tag.
    unknown = [tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id]
    return [[ids[text][len(ids["a"]) * bool(index) :] or unknown for index, text in enumerate(row)] for row in texts]


def special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that go before a text, and those that go after it."""
    ids, own = tokenizer("a").input_ids, tokenizer("a", add_special_tokens=False).input_ids
    start = ids.index(own[0])
    return ids[:start], ids[start + len(own) :]
