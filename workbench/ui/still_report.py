"""The report as it looks where scripts may not run, as in JupyterLab until the page is trusted."""

from html import escape
from typing import Any

from ..runs.analysis.summary import figure
from .curves import Trace
from .messages import as_plain_text

COLOURS = ("#2f8ae0", "#ee8a1d", "#1fa588", "#c263b8")  # The first of those in charts.js.
WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 520, 230, 64, 24, 24, 40
WHAT_TO_PRESS = (
    "This is a still copy, because scripts may not run here. In JupyterLab, press Trust HTML above this page for "
    "charts that zoom, the sample answers and the log."
)


def still_report(run: dict[str, Any], plots: dict[str, Any], outcome: dict[str, Any], settings: str) -> str:
    """The arguments are what the monitor would draw."""
    heading = (
        _tag("strong", "", run["name"]) + _tag("span", "status", run["status"]) + _tag("span", "muted", run["about"])
    )
    charts = [
        _chart("Loss", "Loss", {"training": plots["loss"], "validation": plots["validation"]}),
        _chart("Memory per device", "GiB", {f"rank {rank}": trace for rank, trace in enumerate(plots["memory"])}, 0),
        _chart("Speed per device", "TFLOPS", {"TFLOPS": plots["tflops"]}, 0),
        *(_chart(it["title"], "Value", {key: it[key] for key in ("training", "validation")}) for it in plots["custom"]),
    ]
    explanation = [run["diagnosis"][key] for key in ("cause", "advice")] if run["diagnosis"] else []
    keys = ("metric", "before", "after", "change", "interval", "verdict")
    changes = [[change.get(key) or "–" for key in keys] for change in outcome.get("changes", [])]
    body = _box(
        "panel wb-monitor",
        _callout("note", WHAT_TO_PRESS),
        _box("run-heading", heading),
        _box("spread", _tag("span", "", run["activity"]), _tag("span", "muted", run["clock"])),
        _callout("error", "\n".join([*explanation, run["error"]])),
        *(_callout("warning", as_plain_text(note)) for note in run["notes"]),
        _callout(outcome.get("tone", ""), outcome.get("verdict", "")),
        _table(["Metric", "Before", "After", "Change", "95% interval", "Verdict"], changes),
        _box("tiles", *(_tile(**tile) for tile in run["tiles"])),
        _box("still-plots", *charts),
        _table(**run["evaluations"]),
        settings and f'<details class="wb-fold"><summary>Settings</summary>{_tag("pre", "log", settings)}</details>',
    )
    return f'<div id="without-scripts" class="wb-root">{body}</div>'


def _tag(name: str, kind: str, text: str) -> str:
    return f"<{name}" + f' class="wb-{kind}"' * bool(kind) + f">{escape(text)}</{name}>"


def _box(kind: str, *children: str) -> str:
    return f'<div class="wb-{kind}">{"".join(children)}</div>'


def _tile(title: str, value: str, detail: str) -> str:
    return _box("tile", _tag("div", "caption", title), _tag("div", "value", value), _tag("div", "detail", detail))


def _callout(tone: str, text: str) -> str:
    return text and _box(f"callout wb-{tone}", _tag("p", "", text))


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [[_tag("th", "", title) for title in columns], *([_tag("td", "", cell) for cell in row] for row in rows)]
    return _box("table", "<table>", *(f"<tr>{''.join(line)}</tr>" for line in lines), "</table>") if rows else ""


def _chart(title: str, unit: str, traces: dict[str, Trace], floor: float | None = None) -> str:
    steps, values = ([value for trace in traces.values() for value in trace[axis]] for axis in "xy")
    if not steps:
        return ""
    last, low, high = max(*steps, 1), min(values) if floor is None else floor, max(values)
    high = high if high > low else low + 1

    def across(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / last, 1)

    def down(value: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (high - value) / (high - low), 1)

    marks = [
        f'<text x="{across(last / 2)}" y="{HEIGHT - 6}" text-anchor="middle">Step</text>',
        f'<text transform="translate(14 {down((low + high) / 2)}) rotate(-90)" text-anchor="middle">{unit}</text>',
    ]
    for quarter in range(5):
        value, step = low + (high - low) * quarter / 4, round(last * quarter / 4)
        marks += [
            f'<path d="M{LEFT} {down(value)}H{WIDTH - RIGHT}" stroke="#e0e0e0"/>',
            f'<text x="{LEFT - 6}" y="{down(value) + 4}" text-anchor="end">{figure(value, 3)}</text>',
            f'<text x="{across(step)}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{step:,}</text>',
        ]
    for index, (name, trace) in enumerate(traces.items()):
        colour = COLOURS[index % len(COLOURS)]
        points = [(across(step), down(value)) for step, value in zip(trace["x"], trace["y"], strict=True)]
        line = " ".join(f"{x},{y}" for x, y in points)
        marks.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.6"/>')
        marks += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points if len(points) <= 30]
        if points and 1 < len(traces) <= len(COLOURS):
            marks.append(f'<text x="{LEFT + 80 * index}" y="12" fill="{colour}">{name}</text>')
    drawing = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-size="11" fill="#616161">{"".join(marks)}</svg>'
    return f'<figure class="wb-chart">{_tag("figcaption", "", title)}{drawing}</figure>'
