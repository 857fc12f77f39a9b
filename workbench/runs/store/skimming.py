"""Picking the few lines that a plot would show from a long chunk of events, without parsing the other lines."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator

from .event_keys import STEP_KEYS

Span = tuple[int, int]

# These two begin with a letter that is rare in a line and only then look behind, which makes the search far faster.
_OTHER_EVENT = re.compile(rb'vent":(?<="event":) ?"(?!step")')
_LOSS = re.compile(rb'loss":(?<="loss":) ?([-\d][^,}]*)')
_CUSTOM_METRIC = re.compile(
    rb', ?"(?!(?:%b)")([^"\\\n]*(?:\\.[^"\\\n]*)*)": ?(null|-?\d[\d.eE+-]*)' % "|".join(STEP_KEYS).encode()
)


def lines_worth_plotting(lines: bytes) -> list[bytes]:
    """In order: each event that is not a step, the extremes of the loss and of custom metrics, and the last line."""
    others = [_line_around(lines, match.start()) for match in _OTHER_EVENT.finditer(lines)]
    if any(b'"start"' in lines[start:end] for start, end in others):
        return lines.splitlines()  # A resume discards some of these steps, and the extremes may be among them.
    edges = [0, *(edge for line in others for edge in line), len(lines)]
    losses: list[bytes] = []
    custom: list[Span] = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        losses += (found := _LOSS.findall(lines, start, end))
        if _may_have_custom_metrics(lines, start, end, steps=len(found)):
            custom.append((start, end))
    positions = [*(_position(lines, text) for text in _extremes(losses)), *_custom_positions(lines, custom)]
    chosen = {*others, *(_line_around(lines, position) for position in [*positions, len(lines) - 1])}
    return [lines[start:end] for start, end in sorted(chosen)]


def _extremes(texts: list[bytes]) -> list[bytes]:
    try:
        values = list(map(float, texts))
        return [texts[values.index(min(values))], texts[values.index(max(values))]]
    except ValueError:  # There are none, or one is damaged.
        return []


def _position(lines: bytes, loss: bytes) -> int:
    """Where this text is a complete loss value. A plain search for 0.5 also finds 0.51, and other keys' values."""
    position = lines.find(loss)
    while position >= 0:
        match = _LOSS.match(lines, max(lines.rfind(b'loss":', 0, position), 0))
        if match and match[1] == loss:
            return match.start()
        position = lines.find(loss, position + 1)
    return 0


def _custom_positions(lines: bytes, spans: list[Span]) -> Iterator[int]:
    """Each custom metric's first, lowest and highest value, so that one logged on few steps is not missed."""
    first: dict[bytes, int] = {}
    values: dict[bytes, list[tuple[float, int]]] = defaultdict(list)
    for start, end in spans:
        for match in _CUSTOM_METRIC.finditer(lines, start, end):
            first.setdefault(match[1], match.start())
            with contextlib.suppress(ValueError):  # The value is null, or damaged.
                values[match[1]].append((float(match[2]), match.start()))
    yield from first.values()
    for found in filter(None, values.values()):
        yield from (min(found)[1], max(found)[1])


def _may_have_custom_metrics(lines: bytes, start: int, end: int, steps: int) -> bool:
    """Searching every line is slow. If the first step has none, a later step with one shows as an extra colon."""
    first_line = lines[start : lines.find(b"\n", start, end) + 1]
    if _CUSTOM_METRIC.search(first_line):
        return True
    return lines.count(b":", start, end) != steps * first_line.count(b":")


def _line_around(lines: bytes, position: int) -> Span:
    return lines.rfind(b"\n", 0, position) + 1, lines.find(b"\n", position) + 1
