"""What to say of a job that does not fit, and the changes that would make it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...gpus import GPU_MODELS
from ...hardware import gib
from ...script.job import ADAPTERS
from ...spec import Spec
from ..problems import Problem
from .auto import CHOSEN_KEYS, described, layout_name, settings_of
from .comparison import longest_input
from .fit import Estimator, Fit

Changes = dict[str, Any]
SHORTEST_USEFUL = 64
MOST_GPUS = 1024
GPUS_PER_NODE = 8


def shortage(fit: Fit, where: str) -> str:
    parts = []
    if not fit.fits_device:
        parts.append(f"{gib(fit.device.needed)} on each GPU, and {where} has {gib(fit.capacity or 0)}")
    if not fit.fits_host:
        parts.append(f"{gib(fit.host.peak)} of RAM, and a node has {gib(fit.host_capacity or 0)}")
    return f"{layout_name(fit.setup.strategy, fit.setup.offload)} needs {'; and '.join(parts)}."


def does_not_fit(asked: Spec, estimator: Estimator, fit: Fit, estimate: Callable[[Spec], Fit | None]) -> Problem:
    """`asked` is the spec with its `auto`s, and `estimate` plans another. Only changes that fit are named."""
    message = "This does not fit: " + shortage(fit, estimator.gpus[0].name if estimator.gpus else "")
    if not asked.must_fit:
        return Problem("warning", message, {"must_fit": True}, only_here=True)
    freed = {key: "auto" for key in CHOSEN_KEYS if getattr(asked, key) != "auto"}
    options: dict[str, Changes] = {}
    if freed and (best := estimate(asked.replace(**freed))) and best.fits:
        changes = {key: value for key, value in settings_of(best).items() if key in freed}
        changes = {key: value for key, value in changes.items() if value != getattr(asked, key)}
        options[f"Use {described(best)}"] = changes
    else:
        for candidates in _candidates(asked, estimator, fit):
            for name, changes in candidates:
                if (tried := estimate(asked.replace(**freed | changes))) and tried.fits:
                    unchecked = tried.host_capacity is None and tried.setup.offload != "none"
                    options[name + f", with {gib(tried.host.peak)} of RAM" * unchecked] = freed | changes
                    break
    message += " With must_fit = false it launches all the same."
    message += " It would fit with any one of these:" if options else " Or choose a smaller model."
    return Problem("error", message, {"must_fit": False}, True, options)


def _candidates(asked: Spec, estimator: Estimator, fit: Fit) -> Iterator[list[tuple[str, Changes]]]:
    """Lists of similar changes, the mildest first."""
    if asked.tuning.startswith(ADAPTERS):
        yield [("Quantize the frozen base to nf4 (QLoRA)", {"quantize": "nf4"})]
    else:
        lora = {"tuning": "lora"}
        yield [
            ("Train a LoRA adapter", lora),
            ("Train a LoRA adapter on an nf4 base (QLoRA)", lora | {"quantize": "nf4"}),
        ]
    length = longest_input(
        estimator, replace(fit.setup, shape=replace(fit.setup.shape, rows=1)), estimator.limits.length
    )
    if length >= SHORTEST_USEFUL:
        length -= length % SHORTEST_USEFUL
        targets = max(length * estimator.limits.target_length // estimator.limits.length, 2)
        lengths = {"max_length": length} | ({"max_target_length": targets} if estimator.limits.target_length else {})
        yield [(f"Cut rows to {length:,} tokens", lengths)]
    if estimator.gpus:
        yield [("Offload to NVMe", {"offload": "nvme"})]
        yield list(_more_gpus(asked, estimator))
    larger = sorted(GPU_MODELS, key=lambda name: GPU_MODELS[name].memory)
    room = estimator.gpus[0].memory // 2**20 if estimator.gpus else 0
    yield [
        (f"Plan for {name}", {"gpu": name, "host_memory": None})
        for name in larger
        if GPU_MODELS[name].memory > 1.1 * room
    ]


def _more_gpus(asked: Spec, estimator: Estimator) -> Iterator[tuple[str, Changes]]:
    gpu = estimator.gpus[0]
    name = asked.gpu or f"{gpu.name} {gpu.memory / 2**30:.1f}GB"
    for count in (2**power for power in range(1, MOST_GPUS.bit_length())):
        if count > estimator.world and asked.batch_size % count == 0:
            machines = {
                "devices": min(count, GPUS_PER_NODE),
                "nodes": max(count // GPUS_PER_NODE, 1),
                "host_memory": None,
            }
            if estimator.hardware.here and count <= len(estimator.hardware.gpus):
                yield f"Use {count} GPUs", {"devices": count}
            else:
                yield f"Plan for {count} × {gpu.name}", {"gpu": name, **machines}
