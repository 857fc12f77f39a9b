"""A message as the screens show it.

The planner's messages also serve a terminal, so they name the spec's keys and put commands in backticks. Here a key
becomes the form's label, a command becomes code, and a file that exists becomes a link. message.js draws the parts.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..spec import Spec
from ..strategies import STRATEGIES
from .labels import LABELS, choice_label, choices, title
from .wording import short_path

Part = str | dict[str, str]

_KEY = rf"(?:{'|'.join(sorted(Spec.model_fields, key=len, reverse=True))})(?![\w-]|\.\w)"
_PLAIN_KEY = "|".join(key for key in Spec.model_fields if "_" not in key)
# These spellings mean nothing else, so they are replaced wherever they stand.
_VALUES = [*STRATEGIES, "lora", "ia3", "adamw", "rslora", *(name for name in LABELS if "_" in name)]
_VALUES += ["uniform_soup", "greedy_soup"]
# A key that is an ordinary word, such as text, counts only after one of these words or as a sentence's subject.
_VERB = r"(?i:set|unset|turn|raise|lower|change|use|leave|both|so)"
_SETTING = (
    rf"\b(?:(?P<verb>{_VERB}) (?P<keys>{_KEY}(?:(?:, | or | and ){_KEY})*)"
    rf"|(?P<key>(?=[a-z0-9]+_){_KEY}|(?:{_PLAIN_KEY})(?= = )|(?<= and )rejected(?= to )"
    rf"|(?:^|(?<=\. ))(?:{_PLAIN_KEY})(?= (?:is|cannot|has|holds) )))"
    r"""(?:(?P<link> to | = )(?P<values>"?[\w%]+"?(?: or [\w%]+)?)?)?"""
)
_PIECES = [
    r"`(?P<code>[^`\n]+)`",
    # The user's own text stays as it is, though it may look like a key.
    r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*")(?!\w)""",
    r"(?<=Its columns are: ).*?\.(?=\s|$)",
    r"(?<![\w~.@+:-])(?P<path>[\w~.@+:-]*(?:/[\w~.@+:-]*)+(?<![.:])|[\w@+-]+(?:\.\w+)+)",
    _SETTING,
    rf"\b(?P<value>{'|'.join(_VALUES)})(?![\w-])",
]
_PIECE = re.compile("|".join(_PIECES), re.MULTILINE)


def in_parts(message: str, files: Iterable[str] = (), with_labels: bool = True) -> list[Part]:
    """`files` are paths that the message may name. One with a space in it cannot be found in any other way.

    Without labels the keys stay as they are, for the screens where they are typed.
    """
    spaced = sorted((name for name in files if " " in name and _exists(name)), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, spaced))})", message) if spaced else [message]
    parts: list[Part] = []
    for index, piece in enumerate(pieces):
        for part in [file_part(piece)] if index % 2 else _parts(piece, with_labels):
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
    return parts


def as_plain_text(parts: list[Part]) -> str:
    return "".join(part if isinstance(part, str) else part["text"] for part in parts)


def file_part(name: str | Path) -> dict[str, str]:
    """Jupyter tells a page its root folder with a ~ for the home folder, so the path is given in both ways."""
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 - these keep symlinks
    from_home = f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else ""
    return {"text": short_path(path), "path": str(path), "from_home": from_home}


def _exists(name: str) -> bool:
    return bool(name.strip("./")) and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - never raise


def _parts(text: str, with_labels: bool) -> Iterator[Part]:
    done = 0
    for match in _PIECE.finditer(text):
        yield text[done : match.start()]
        done = match.end()
        if match["code"]:
            yield {"text": match["code"], "code": "yes"}
        elif match["path"] and _exists(match["path"]):
            yield file_part(match["path"])
        elif with_labels and match["value"]:
            yield choice_label(match["value"])
        elif with_labels and (match["keys"] or match["key"]):
            yield from _setting(match)
        else:
            yield match[0]
    yield text[done:]


def _setting(match: re.Match[str]) -> Iterator[Part]:
    verb, pieces = match["verb"] or "", re.split("(, | or | and )", match["keys"] or match["key"])
    yield verb and {"unset": "reset", "Unset": "Reset"}.get(verb, verb) + " "
    yield from (piece if index % 2 else {"text": title(piece), "key": piece} for index, piece in enumerate(pieces))
    if link := match["link"]:
        yield " to " if link == " to " or verb.lower() == "set" else " set to "
        known = {str(value).lower() for value in choices(pieces[-1])}
        yield re.sub(
            r'"?([\w%]+)"?', lambda word: choice_label(word[1]) if word[1] in known else word[0], match["values"] or ""
        )
