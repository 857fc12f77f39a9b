"""Picking the few lines of a long stretch of events that a plot would show, without parsing the others."""

import re

# Each pattern opens with a letter that is rare in a line and only then looks back, which makes the search far faster.
_OTHER_EVENT = re.compile(rb'vent":(?<="event":) ?"(?!step")')
_LOSS = re.compile(rb'loss":(?<="loss":) ?([-\d][^,}]*)')


def telling_lines(lines: bytes) -> list[bytes]:
    """In order: every event that is no step, the steps with the lowest and the highest loss, and the last line."""
    others = [_line_around(lines, match.start()) for match in _OTHER_EVENT.finditer(lines)]
    if any(b'"start"' in lines[start:end] for start, end in others):
        return lines.splitlines()  # A resume takes back some of these steps, and the extremes may be among them.
    edges = [0, *(edge for line in others for edge in line), len(lines)]
    between = zip(edges[::2], edges[1::2], strict=True)
    losses = [text for start, end in between for text in _LOSS.findall(lines, start, end)]
    spikes = [_line_around(lines, _position(lines, text)) for text in _extremes(losses)]
    return [lines[start:end] for start, end in sorted({*others, *spikes, _line_around(lines, len(lines) - 1)})]


def _extremes(texts: list[bytes]) -> list[bytes]:
    try:
        values = list(map(float, texts))
        return [texts[values.index(min(values))], texts[values.index(max(values))]]
    except ValueError:  # There are none, or one is damaged.
        return []


def _position(lines: bytes, loss: bytes) -> int:
    """Where this is the whole of a loss: 0.5 is also found in 0.51, and under other keys."""
    position = lines.find(loss)
    while position >= 0:
        match = _LOSS.match(lines, max(lines.rfind(b'loss":', 0, position), 0))
        if match and match[1] == loss:
            return match.start()
        position = lines.find(loss, position + 1)
    return 0


def _line_around(lines: bytes, position: int) -> tuple[int, int]:
    return lines.rfind(b"\n", 0, position) + 1, lines.find(b"\n", position) + 1
