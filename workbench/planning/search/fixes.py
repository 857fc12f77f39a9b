"""What to say of a job that does not fit, and the changes that would make it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...gpus import GPU_MODELS
from ...hardware import GIB, gib
from ...script.job import ADAPTERS
from ...spec import Spec
from ..problems import Problem
from .auto import CHOSEN_KEYS, described, layout_name, settings_of
from .comparison import longest_input
from .fit import Estimator, Fit

Changes = dict[str, Any]
Estimate = Callable[[Spec], Fit | None]
SHORTEST_USEFUL = 64
MOST_GPUS = 1024
GPUS_PER_NODE = 8
USUAL_RAM = sorted(size * 2**power for size in (8, 12) for power in range(16))  # In GiB.
LAUNCHES_ANYWAY = " With must_fit = false it launches all the same."
EIGHT_BIT = {"optimizer": "adamw_8bit"}


def shortage(fit: Fit, where: str) -> str:
    parts = []
    if not fit.fits_device:
        parts.append(f"{gib(fit.device.needed)} on each GPU, and {where} has {gib(fit.capacity or 0)}")
    if not fit.fits_host:
        parts.append(f"{gib(fit.host.peak)} of RAM, and a node has {gib(fit.host_capacity or 0)}")
    return f"{layout_name(fit.setup.strategy, fit.setup.offload)} needs {'; and '.join(parts)}."


def does_not_fit(asked: Spec, estimator: Estimator, fit: Fit, estimate: Estimate) -> Problem:
    """`asked` is the spec with its `auto`s, and `estimate` plans another. Only changes that fit are named."""
    message = "This does not fit: " + shortage(fit, estimator.gpus[0].name if estimator.gpus else "")
    if not asked.must_fit:
        return Problem("warning", message, {"must_fit": True}, only_here=True)
    freed, ram = _freed(asked), estimator.hardware.memory
    options: dict[str, Changes] = {}
    if freed and (best := estimate(asked.replace(**freed))) and best.fits:
        changes = {key: value for key, value in settings_of(best).items() if key in freed}
        changes = {key: value for key, value in changes.items() if value != getattr(asked, key)}
        options = _with_ram(asked, f"Use {described(best)}", changes, ram, estimate)
    else:
        for candidates in _candidates(asked, estimator, fit):
            tried = (_with_ram(asked, name, freed | changes, ram, estimate) for name, changes in candidates)
            options |= next(filter(None, tried), {})
    message += LAUNCHES_ANYWAY
    message += " It would fit with any one of these:" if options else " Or choose a smaller model."
    return Problem("error", message, {"must_fit": False}, True, options)


def without_offload(asked: Spec, fit: Fit, estimate: Estimate) -> Iterator[Problem]:
    """For a job that fits. `auto` never takes adamw_8bit, since it changes the result."""
    if fit.setup.offload != "none" and asked.tuning == "full" and asked.optimizer == "adamw":
        changes = _freed(asked) | EIGHT_BIT
        if (tried := estimate(asked.replace(**changes))) and tried.fits and tried.setup.offload == "none":
            message = (
                "Offload is slow, and with the optimizer adamw_8bit this would fit without it. That keeps bf16 weights "
                "and 8-bit moments, so its result differs slightly from AdamW's."
            )
            yield Problem("note", message, changes)


def _freed(asked: Spec) -> Changes:
    return {key: "auto" for key in CHOSEN_KEYS if getattr(asked, key) != "auto"}


def _with_ram(asked: Spec, name: str, changes: Changes, ram: int | None, estimate: Estimate) -> dict[str, Changes]:
    """The option, if it fits with `ram`, which the user has or stated. Else other hardware names and sets its own."""

    def fitting(host_memory: float | None) -> Fit | None:
        tried = estimate(asked.replace(**changes | {"host_memory": host_memory}))
        return tried if tried and tried.fits else None

    size = asked.host_memory
    if ram and "gpu" not in changes:
        return {name: changes} if fitting(size) else {}
    if not (unlimited := fitting(USUAL_RAM[-1])):
        return {}
    if ram and fitting(size := size or math.floor(10 * ram / GIB) / 10):
        # A plan for other hardware would otherwise no longer check the RAM.
        return {name: changes | {"host_memory": size}}
    # The fastest set-up may need more than a slower one, so the RAM that is named is enough, but not always the least.
    size = next(usual for usual in USUAL_RAM if usual * GIB >= unlimited.host.peak)
    return {f"{name}, with {size:,} GiB of RAM": changes | {"host_memory": size}}


def _candidates(asked: Spec, estimator: Estimator, fit: Fit) -> Iterator[list[tuple[str, Changes]]]:
    """Lists of similar changes, the mildest first."""
    if asked.tuning == "full" and asked.optimizer == "adamw":
        yield [("Use adamw_8bit, with bf16 weights and 8-bit moments", EIGHT_BIT)]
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
        if not fit.fits_host:
            same = {"gpu": _gpu_name(asked, estimator), "devices": estimator.world // asked.nodes}
            yield [("Plan for the same GPUs", same)]
        yield list(_more_gpus(asked, estimator))
    larger = sorted(GPU_MODELS, key=lambda name: GPU_MODELS[name].memory)
    room = estimator.gpus[0].memory // 2**20 if estimator.gpus else 0
    yield [(f"Plan for {name}", {"gpu": name}) for name in larger if GPU_MODELS[name].memory > 1.1 * room]


def _gpu_name(asked: Spec, estimator: Estimator) -> str:
    return asked.gpu or f"{estimator.gpus[0].name} {estimator.gpus[0].memory / GIB:.1f}GB"


def _more_gpus(asked: Spec, estimator: Estimator) -> Iterator[tuple[str, Changes]]:
    gpu, name = estimator.gpus[0], _gpu_name(asked, estimator)
    for count in (2**power for power in range(1, MOST_GPUS.bit_length())):
        if count > estimator.world and asked.batch_size % count == 0:
            machines = {"devices": min(count, GPUS_PER_NODE), "nodes": max(count // GPUS_PER_NODE, 1)}
            if estimator.hardware.here and count <= len(estimator.hardware.gpus):
                yield f"Use {count} GPUs", {"devices": count}
            else:
                yield f"Plan for {count} × {gpu.name}", {"gpu": name, **machines}
