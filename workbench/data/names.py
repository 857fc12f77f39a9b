"""Common column names. In each list, an earlier name is stronger evidence than a later one."""

import re

CLASS_NAMES = ["label", "labels", "class", "gold_label", "category", "sentiment", "intent", "topic", "polarity"]
NUMBER_NAMES = ["score", "rating", "stars", "similarity", "price", "value"]
REPLY_NAMES = ["output", "response", "completion", "answer", "assistant", "assistant_response", "assistant_message"]
ANSWER_NAMES = [*REPLY_NAMES, "summary", "highlights", "translation", "tgt", "solution", "answers"]
CHAT_NAMES = ["messages", "conversations", "conversation", "prompt"]
LABEL_LIST_NAMES = ["labels", "tags", "categories", "classes", "topics", "genres", "emotions", "intents", "label_ids"]
WORD_NAMES = ["tokens", "words", "token", "word", "sentence", "text"]
TAG_NAME = re.compile(r"(.*[_ ])?(ner|tags?|[ux]?pos|slots?|labels?)([_ ].*)?")
ANSWER_WORD = r"(responses?|answers?|outputs?|completions?|reply|summary|messages|conversations?|text)"
VERDICT_NAMES = ["kto_tag", "label"]
# These are compared without their spaces, hyphens and underscores.
CONTEXT_NAMES = {
    "system": [
        *["system", "systemprompt", "systemmessage", "systeminstruction", "systeminstructions", "systemmsg"],
        *["systemtext", "systemcontent", "sysprompt", "sysmsg", "sys", "developerprompt", "developermessage"],
    ],
    "history": ["history", "chathistory", "conversationhistory", "dialoguehistory", "dialoghistory", "messagehistory"],
    "tools": ["tools", "functions", "availabletools", "tooldefinitions"],
    "reasoning": [
        *["reasoning", "reasoningcontent", "thinking", "thought", "thoughts", "think", "cot", "complexcot"],
        *["chainofthought", "reasoningtrace"],
    ],
}
TARGET_NAMES = [*CLASS_NAMES[:4], "target", "target_text", "y", *ANSWER_NAMES, *CLASS_NAMES[4:], *NUMBER_NAMES]
DOCUMENT_NAMES = ["text", "content", "body", "document", "article"]
TEXT_NAMES = [
    *DOCUMENT_NAMES,
    *["sentence", "review", "prompt", "instruction", "question", "input", "input_text", "source_text", "src"],
    *["comment", "message", "tweet", "dialogue", "description"],
]
MAIN_TEXT_NAMES = ["text", "content", "sentence", "review", "instruction", "question", *CHAT_NAMES]
PAIRS = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("instruction", "input"),
    ("instruction", "context"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
]
_METADATA = re.compile(
    r"(.*[_ ])?(id|idx|index|uid|uuid|guid|url|date|time|timestamp|split|lang|language|source|license)|unnamed.*|__.*"
)
_CONTEXT_KINDS = {alias: kind for kind, aliases in CONTEXT_NAMES.items() for alias in aliases}
_KNOWN = {*TARGET_NAMES, *TEXT_NAMES, *(name for pair in PAIRS for name in pair), "id", "idx", "source", *CHAT_NAMES}


def normalized(name: str) -> str:
    """The form in which names are compared, which ignores letter case and extra spaces."""
    return " ".join(name.lower().split())


def squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def context_kind(column: str) -> str | None:
    return _CONTEXT_KINDS.get(squeezed(column))


def last_part(column: str) -> str:
    return normalized(column.rpartition(".")[2])


def is_known(name: str) -> bool:
    return normalized(name) in _KNOWN


def names_words_and_tags(cells: list[str]) -> bool:
    """Whether a row is a header such as word, tag."""
    own = list(map(normalized, cells))
    return not set(own).isdisjoint(WORD_NAMES) and any(map(TAG_NAME.fullmatch, own))


def is_metadata(column: str) -> bool:
    return bool(_METADATA.fullmatch(last_part(column))) or normalized(column).startswith(("meta.", "metadata."))


def first_named(names: list[str], columns: list[str]) -> str | None:
    return next((column for name in names for column in columns if last_part(column) == name), None)
