"""The bars of predicted memory use, and the table that compares the strategies."""

from typing import Any

from ...hardware import GIB, gib
from ...planning.plan import Plan
from ...planning.search.auto import settings_of
from ...planning.search.fit import Fit
from ...planning.text import COLUMNS, PARTS, micro_batch_shape, option_cells, rough_throughput

TITLES = {"optimizer": "optimizer state"}


def fit_view(fit: Fit | None) -> dict[str, Any]:
    if fit is None:
        return {}
    device, host = fit.device, fit.host
    parts = {part: getattr(device, part) for part in PARTS}
    # The parts are not all in memory at once, so they are scaled to add up to the peak.
    drawn = {part: size * device.peak / sum(parts.values()) for part, size in parts.items()}
    bars = []
    if fit.capacity:
        overhead = {"allocator and CUDA overhead": device.needed - device.peak}
        bars.append(_bar("GPU", parts | overhead, drawn | overhead, fit.capacity))
        in_host = {"libraries": host.processes, "offloaded": host.offloaded, "loading and saving": host.copies}
        bars.append(_bar("RAM", in_host, in_host, fit.host_capacity))
    else:
        ranks = host.offloaded / device.peak
        rest = {"allocator overhead": host.gaps, "libraries": host.processes, "loading and saving": host.copies}
        labelled, lengths = ({part: size * ranks for part, size in sizes.items()} | rest for sizes in (parts, drawn))
        bars.append(_bar("RAM", labelled, lengths, fit.host_capacity))
    disk = f"{gib(fit.disk.model)} model, up to {gib(fit.disk.checkpoints)} of checkpoints"
    facts = [
        ("Largest micro-batch", micro_batch_shape(fit)),
        ("Disk", disk + f", {gib(fit.disk.nvme)} on NVMe" * bool(fit.disk.nvme)),
    ]
    if speed := rough_throughput(fit):
        facts.append(("Throughput", f"about {speed} tokens/s (estimate)"))
    return {"fits": fit.fits, "bars": bars, "facts": facts}


def _bar(title: str, sizes: dict[str, Any], lengths: dict[str, Any], capacity: int | None) -> dict[str, Any]:
    total = sum(lengths.values())
    full = max(total, capacity or 0)
    return {
        "title": title,
        "summary": f"{total / GIB:,.1f} of {gib(capacity)}" if capacity else f"{gib(total)} per node",
        "over": bool(capacity and total > capacity),
        "limit": capacity and capacity / full,
        "parts": [
            {"part": name, "name": TITLES.get(name, name), "size": gib(size), "share": lengths[name] / full}
            for name, size in sizes.items()
            if size
        ],
    }


def options_view(plan: Plan) -> dict[str, Any] | None:
    chosen = plan.spec.strategy, plan.spec.offload
    rows = [
        {
            "cells": option_cells(option),
            "fits": option.fit.fits,
            "chosen": (option.fit.setup.strategy, option.fit.setup.offload) == chosen,
            "changes": {key: value for key, value in settings_of(option.fit).items() if key in ("strategy", "offload")},
        }
        for option in plan.options
    ]
    return {"columns": COLUMNS, "rows": rows} if rows else None
