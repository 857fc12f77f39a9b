"""The monitor's breakdown of where a step's time goes."""

from typing import Any

from ..runs.analysis.pace import Pace
from ..runs.analysis.summary import figure
from .messages import in_parts

TITLES = {"optimizer": "optimizer and offload"}


def pace_view(pace: Pace | None) -> dict[str, Any] | None:
    if pace is None:
        return None
    total = sum(pace.seconds.values())
    parts = [
        {"part": part, "name": TITLES.get(part, part), "size": f"{spent / total:.0%}", "share": round(spent / total, 3)}
        for part, spent in pace.seconds.items()
        if spent
    ]
    shares = {"padding": pace.padding, "GPU utilization": pace.utilization, "MFU": pace.mfu}
    facts = [f"{name} {share:.0%}" for name, share in shares.items() if share is not None]
    step = f"{figure(total, 3)} s" if total >= 1 else f"{figure(1000 * total, 3)} ms"
    return {"summary": " · ".join([f"{step} per step", *facts]), "parts": parts, "advice": in_parts(pace.advice)}
