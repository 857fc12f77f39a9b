"""From tags to entities. It imports no library, since the planner reads the tags in the same way."""

import re

PREFIXED = r"([BIESLUM]|[bieslum](?=[-_]))(?:[-_](.+))?"


def split_tag(tag: str) -> tuple[str, str]:
    """Its prefix in BIOES, and the entity's type. BILOU and BMES have other letters, and IO has none."""
    if found := re.fullmatch(PREFIXED, tag):
        return found[1].upper().translate(str.maketrans("LUM", "ESI")), found[2] or "entity"
    return ("O", "") if tag in ("O", "o") else ("I", tag)


def find_entities(tags: list[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and last word. As in conlleval and seqeval, one may also begin with I-."""
    entities: list[tuple[str, int, int]] = []
    unfinished = None  # The type of the entity that the next word may continue.
    for index, (prefix, kind) in enumerate(map(split_tag, tags)):
        if prefix != "O":
            first = entities.pop()[1] if prefix in "IE" and kind == unfinished else index
            entities.append((kind, first, index))
        unfinished = kind if prefix in "BI" else None
    return entities


def marks_entities(counts: dict[str, int]) -> bool:
    """Whether tags with these counts mark entities, and not each word's own class, such as its part of speech."""
    is_bare = "B" in counts and counts.keys() <= set("BIOESLUM")
    is_mostly_outside = max(counts, key=counts.__getitem__, default="") in ("O", "o")
    return is_bare or is_mostly_outside or any(re.match(r"(?i)[BI][-_].", tag) for tag in counts)
