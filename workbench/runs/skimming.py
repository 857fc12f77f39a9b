"""Picking the few lines of a long stretch of events that a plot would show, without parsing the others."""

import re

_OTHER_EVENT = re.compile(rb'"event": ?"(?!step")')
# Of a list by rank, the first number stands for all.
_PLOTTED = {key: re.compile(key + rb" ?\[?(-?\d[\d.e+-]*)") for key in (b'"loss":', b'"tflops":', b'"memory":')}


def telling_lines(lines: bytes) -> list[bytes]:
    """In order: every event that is no step, and the steps with each plotted value's lowest and highest."""
    others = [_line_around(lines, match.start()) for match in _OTHER_EVENT.finditer(lines)]
    if any(b'"start"' in lines[start:end] for start, end in others):
        return lines.splitlines()  # A resume takes back some of these steps, and the extremes may be among them.
    edges = [0, *(edge for line in others for edge in line), len(lines)]
    steps = b"".join(lines[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    chosen = {*others, _line_around(lines, len(lines) - 1)}
    for key, pattern in _PLOTTED.items():
        for text in _extremes(pattern.findall(steps)):
            chosen.add(_line_around(lines, _position(lines, key, text)))
    return [lines[start:end] for start, end in sorted(chosen)]


def _extremes(texts: list[bytes]) -> list[bytes]:
    try:
        values = list(map(float, texts))
        return [texts[values.index(min(values))], texts[values.index(max(values))]]
    except ValueError:  # There are none, or one is damaged.
        return []


def _position(lines: bytes, key: bytes, text: bytes) -> int:
    """Where `text` is the whole value of `key`: 0.5 is also found in 0.51, and under other keys."""
    position = lines.find(text)
    while position >= 0:
        match = _PLOTTED[key].match(lines, max(lines.rfind(key, 0, position), 0))
        if match and match[1] == text:
            return match.start()
        position = lines.find(text, position + 1)
    return 0


def _line_around(lines: bytes, position: int) -> tuple[int, int]:
    return lines.rfind(b"\n", 0, position) + 1, lines.find(b"\n", position) + 1
