"""A run as one HTML file that needs no server and no network: the monitor itself, with its data embedded."""

import html
import json
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..runs.store.folder import SPEC
from . import assets
from .feed import Feed
from .messages import as_plain_text
from .scores_view import scores_view
from .still_report import still_report

REPORT = "report.html"


def save_report(folder: Path) -> Path:
    feed, spec = Feed(folder).update(), folder / SPEC
    shown: dict[str, Any] = feed.view() | dict.fromkeys(["within_reach", "resume", "folder", "model", "trace"], "")
    settings = spec.read_text(encoding="utf-8", errors="replace") if spec.is_file() else ""
    plotly = assets.library("plotly").read_text(encoding="utf-8")
    outcome = scores_view(folder, feed.state.active)
    traits: dict[str, Any] = {"monitor": shown, "plots": feed.plots() | {"run": ""}, "samples": feed.samples()}
    traits["step_rows"] = {}
    shown["notes"] = [[as_plain_text(note)] for note in shown["notes"]]  # A link would hold a path of this machine.
    if diagnosis := shown["diagnosis"]:
        diagnosis |= {"advice": as_plain_text(diagnosis["advice"]), "fix": ""}
    traits["outcome"] = {"folder": "", **outcome} if "changes" in outcome else {}
    escaped = json.dumps(traits | {"spec": settings}).replace("<", "\\u003c")  # A log may hold "</script>".
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{html.escape(folder.name)}</title>
<style>{assets.styles(*assets.MONITOR_STYLES)} .wb-root {{ margin: 24px auto; }}</style>
<body>
{still_report(shown, traits["plots"], traits["outcome"], settings)}
<script id="run" type="application/json">{escaped}</script>
<script>{plotly}</script>
<script type="module">{assets.module("report.js")}</script>
</body>
</html>
"""
    try:
        (folder / REPORT).write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(
            f"Cannot write {folder / REPORT}: {error.strerror}. Free some space, or copy the run."
        ) from None
    return folder / REPORT
