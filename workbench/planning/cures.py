"""What to say of a job that does not fit, and the changes that would make it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..cards import CARDS
from ..script.job import ADAPTERS
from ..spec import Spec
from .auto import CHOSEN_KEYS, described, layout_name, settings_of
from .comparison import longest_input
from .fit import Fit, Scales, gib
from .result import Problem

Changes = dict[str, Any]
SHORTEST_USEFUL = 64
MOST_GPUS = 1024
GPUS_A_NODE = 8


def shortage(fit: Fit, where: str) -> str:
    parts = []
    if not fit.fits_device:
        parts.append(f"{gib(fit.device.needed)} on each GPU, and {where} has {gib(fit.capacity or 0)}")
    if not fit.fits_host:
        parts.append(f"{gib(fit.host.peak)} of RAM, and a node has {gib(fit.host_capacity or 0)}")
    return f"{layout_name(fit.setup.strategy, fit.setup.offload)} needs {'; and '.join(parts)}."


def does_not_fit(asked: Spec, scales: Scales, fit: Fit, weigh: Callable[[Spec], Fit | None]) -> Problem:
    """`asked` is the spec with its `auto`s, and `weigh` plans another. Only changes that were seen to fit are named."""
    message = "This does not fit: " + shortage(fit, scales.gpus[0].name if scales.gpus else "")
    if not asked.must_fit:
        return Problem("warning", message, {"must_fit": True}, only_here=True)
    freed = {key: "auto" for key in CHOSEN_KEYS if getattr(asked, key) != "auto"}
    options: dict[str, Changes] = {}
    if freed and (best := weigh(asked.replace(**freed))) and best.fits:
        changes = {key: value for key, value in settings_of(best).items() if key in freed}
        changes = {key: value for key, value in changes.items() if value != getattr(asked, key)}
        options[f"Use {described(best)}"] = changes
    else:
        for candidates in _candidates(asked, scales, fit):
            for name, changes in candidates:
                if (tried := weigh(asked.replace(**freed | changes))) and tried.fits:
                    unchecked = tried.host_capacity is None and tried.setup.offload != "none"
                    options[name + f", with {gib(tried.host.peak)} of RAM" * unchecked] = freed | changes
                    break
    message += " With must_fit = false it launches all the same."
    message += " It would fit with any one of these:" if options else " Or choose a smaller model."
    return Problem("error", message, {"must_fit": False}, True, options)


def _candidates(asked: Spec, scales: Scales, fit: Fit) -> Iterator[list[tuple[str, Changes]]]:
    """Lists of like changes, the mildest first."""
    if asked.tuning.startswith(ADAPTERS):
        yield [("Hold the frozen base in nf4", {"quantize": "nf4"})]
    else:
        lora = {"tuning": "lora"}
        yield [("Train a LoRA adapter", lora), ("Train a LoRA adapter on an nf4 base", lora | {"quantize": "nf4"})]
    length = longest_input(scales, replace(fit.setup, shape=replace(fit.setup.shape, rows=1)), scales.limits.length)
    if length >= SHORTEST_USEFUL:
        length -= length % SHORTEST_USEFUL
        targets = max(length * scales.limits.target_length // scales.limits.length, 2)
        lengths = {"max_length": length} | ({"max_target_length": targets} if scales.limits.target_length else {})
        yield [(f"Cut rows to {length:,} tokens", lengths)]
    if scales.gpus:
        yield [("Offload to NVMe", {"offload": "nvme"})]
        yield list(_more_gpus(asked, scales))
    larger = sorted(CARDS, key=lambda name: CARDS[name].memory)
    room = scales.gpus[0].memory // 2**20 if scales.gpus else 0
    yield [
        (f"Plan for {name}", {"gpu": name, "host_memory": None}) for name in larger if CARDS[name].memory > 1.1 * room
    ]


def _more_gpus(asked: Spec, scales: Scales) -> Iterator[tuple[str, Changes]]:
    card = scales.gpus[0]
    name = asked.gpu or f"{card.name} {card.memory / 2**30:.1f}GB"
    for count in (2**power for power in range(1, MOST_GPUS.bit_length())):
        if count > scales.world and asked.batch_size % count == 0:
            machines = {"devices": min(count, GPUS_A_NODE), "nodes": max(count // GPUS_A_NODE, 1), "host_memory": None}
            if scales.hardware.here and count <= len(scales.hardware.gpus):
                yield f"Use {count} GPUs", {"devices": count}
            else:
                yield f"Plan for {count} × {card.name}", {"gpu": name, **machines}
