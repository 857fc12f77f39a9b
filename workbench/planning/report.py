"""A plan as text, for a terminal or a notebook's cell."""

from typing import TYPE_CHECKING

from .auto import layout_name
from .comparison import MOST_ROWS, Option
from .fit import GIB, Fit, gib

if TYPE_CHECKING:
    from .outcome import Plan

COLUMNS = ["Strategy", "Fits", "Rows a pass", "GPU, GiB", "RAM, GiB", "Tokens/s, est.", "Most rows", "Longest input"]
PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")


def report(plan: "Plan") -> str:
    lines = []
    if (fit := plan.fit) and plan.model:
        nodes = f"{plan.spec.nodes} nodes, each " * (plan.spec.nodes > 1)
        lines += [
            f"{'It fits' if fit.fits else 'It does not fit'} on {nodes}{plan.hardware}. {plan.reason}".strip(),
            "",
        ]
        model = f"{plan.model.parameters:,} parameters, {plan.model.trainable_parameters:,} trained"
        lines += _aligned([["Model", model], *_needs(fit)])
        lines += ["", *_aligned([COLUMNS, *map(option_cells, plan.options)])]
    lines += [f"\n{problem.severity.capitalize()}: {problem.in_full}" for problem in plan.problems]
    return "\n".join(lines).strip()


def _needs(fit: Fit) -> list[list[str]]:
    disk = fit.disk
    parts = ", ".join(f"{part} {getattr(fit.device, part) / GIB:.1f}" for part in PARTS)
    rows = [
        ["Pass", pass_shape(fit)],
        ["Peak", f"{gib(fit.device.peak)} a device ({parts})"],
        ["GPU", f"{gib(fit.device.needed)} of {gib(fit.capacity)}, with slack and context" if fit.capacity else ""],
        ["RAM", gib(fit.host.peak) + (f" of {gib(fit.host_capacity)}" if fit.host_capacity else " a node")],
        ["Disk", f"{gib(disk.model)} for the model, up to {gib(disk.checkpoints)} for checkpoints"],
        ["NVMe", f"{gib(disk.nvme)} a node" * bool(disk.nvme)],
    ]
    return [row for row in rows if row[1]]


def pass_shape(fit: Fit) -> str:
    shape = fit.setup.shape
    return f"{shape.rows} × {shape.length:,}{f' + {shape.target_length:,}' * bool(shape.target_length)} tokens"


def option_cells(option: Option) -> list[str]:
    fit, setup = option.fit, option.fit.setup
    return [
        layout_name(setup.strategy, setup.offload),
        "yes" if fit.fits else "no",
        f"{setup.shape.rows}, {setup.checkpointed}".removesuffix(", "),
        f"{fit.device.needed / GIB:,.1f}" if fit.capacity else "–",
        f"{fit.host.peak / GIB:,.1f}",
        f"~{float(f'{fit.tokens_per_second:.2g}'):,.0f}" if fit.tokens_per_second and fit.fits else "–",
        f"{option.largest_micro_batch:,}{'+' * (option.largest_micro_batch == MOST_ROWS)}",
        f"{option.longest_input:,}",
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
