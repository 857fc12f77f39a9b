"""The `auto` of the hardware keys: the fastest set-up that fits."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from ..hardware import Hardware
from ..models.facts import ModelFacts
from ..script.render import STRATEGIES
from ..spec import Checkpointing, Spec
from .conflicts import OFFLOADS, devices_per_node, gpus_used
from .fit import Fit, Scales, gib
from .task_rules import T5_FAMILY

CHOSEN_KEYS = ("strategy", "precision", "offload", "activation_checkpointing", "micro_batch_size")
# Past these many tokens a pass, a device gets no faster.
GPU_PASS_TOKENS = 16_384
CPU_PASS_TOKENS = 1024
# The speeds are rough, so a more involved strategy must win by this much.
HANDICAPS = {"ddp": 1.0, "fsdp": 1.05, "zero1": 1.08, "zero2": 1.08, "zero3": 1.15}
OFFLOAD_NAMES = {"none": "", "optimizer": " with optimizer offload", "all": " with full offload", "nvme": " with NVMe"}


def settle_arithmetic(spec: Spec, hardware: Hardware, model: ModelFacts) -> Spec:
    """What must be known before the model's memory can be traced."""
    gpus = gpus_used(spec, hardware)
    precision = "bf16" if gpus else "fp32"
    if not all(gpu.has_bf16 for gpu in gpus):
        precision = "fp32" if model.architecture.model_type in T5_FAMILY else "fp16"
    # bitsandbytes' layers break a compiled graph into pieces.
    compiled = bool(gpus) and spec.quantize == "none"
    values = {"devices": devices_per_node(spec, hardware), "precision": precision, "compile": compiled}
    return spec.replace(**{key: value for key, value in values.items() if getattr(spec, key) == "auto"})


def settings_of(fit: Fit) -> dict[str, Any]:
    setup = fit.setup
    values = (setup.strategy, setup.precision, setup.offload, setup.checkpointing, setup.shape.rows)
    return dict(zip(CHOSEN_KEYS, values, strict=True))


def layout_name(strategy: str, offload: str) -> str:
    return STRATEGIES[strategy] + OFFLOAD_NAMES[offload]


def described(fit: Fit) -> str:
    setup = fit.setup
    rows = f"{setup.shape.rows} row{'s' * (setup.shape.rows > 1)} a pass" + f" ({setup.checkpointed})" * bool(
        setup.recomputed
    )
    return f"{layout_name(setup.strategy, setup.offload)} in {setup.precision} at {rows}"


def layouts(scales: Scales) -> Iterator[tuple[str, str]]:
    """Every strategy and offload that can train this job here."""
    for strategy, offloads in OFFLOADS.items():
        missing = strategy.startswith("zero") and scales.hardware.here and not find_spec("deepspeed")
        cannot_shard = scales.spec.quantize == "int8" and strategy in ("fsdp", "zero3")
        if not (missing or cannot_shard or (scales.spec.precision, strategy) == ("fp8", "zero3")):
            yield from ((strategy, offload) for offload in offloads)


def choose(scales: Scales) -> Fit:
    """Among what the spec leaves open. If nothing fits, the one that comes nearest."""
    spec = scales.spec
    open_layouts = [
        (strategy, offload)
        for strategy, offload in (layouts(scales) if spec.strategy == "auto" else _offloads_of(spec.strategy))
        if spec.offload == offload or (spec.offload == "auto" and _may_offload(scales, offload))
    ]
    if spec.strategy == "auto" and spec.deepspeed:
        open_layouts = [layout for layout in open_layouts if layout[0].startswith("zero")]
    return _best([best_for(scales, *layout) for layout in open_layouts or _offloads_of("zero3", spec.offload)])


def _offloads_of(strategy: str, wanted: str = "auto") -> list[tuple[str, str]]:
    return [(strategy, offload) for offload in OFFLOADS[strategy] if wanted in ("auto", offload)]


def _may_offload(scales: Scales, offload: str) -> bool:
    """A disk is slow and wears, so it is used only when asked for."""
    return offload == "none" or (offload != "nvme" and bool(scales.gpus))


def _most_useful_rows(scales: Scales) -> int:
    """On a CPU the size of one matrix product counts, and that holds either the sources or the targets."""
    lengths = (scales.usual.length, scales.usual.target_length)
    return max(GPU_PASS_TOKENS // sum(lengths) if scales.gpus else CPU_PASS_TOKENS // max(lengths), 1)


def best_for(scales: Scales, strategy: str, offload: str) -> Fit:
    spec, fits = scales.spec, []
    sizes = [rows for rows in range(min(scales.share, _most_useful_rows(scales)), 0, -1) if scales.share % rows == 0]
    for checkpointing in checkpointing_choices(scales):
        for rows in sizes if spec.micro_batch_size == "auto" else [spec.micro_batch_size]:
            fits.append(scales.weigh(scales.setup(strategy, offload, checkpointing, rows)))
            if fits[-1].fits:
                sizes = sizes[: sizes.index(rows)] if rows in sizes else sizes  # More recomputing must buy more rows.
                break
        if fits[-1].fits and spec.micro_batch_size != "auto":
            break
    return _best(fits)


def checkpointing_choices(scales: Scales) -> list[Checkpointing]:
    """From the least to the most. On a CPU no speed is estimated, so there it is all or none."""
    if (wanted := scales.spec.activation_checkpointing) != "auto":
        return [wanted]
    if not scales.profile.can_checkpoint:
        return [False]
    return [False, "25%", "50%", "75%", True] if scales.gpus else [False, True]


def _best(fits: list[Fit]) -> Fit:
    """On a CPU, where no speed is estimated, the first that fits."""
    if fitting := [fit for fit in fits if fit.fits]:
        return min(fitting, key=lambda fit: (fit.seconds or 0) * HANDICAPS[fit.setup.strategy])
    return min(fits, key=_overflow)


def _overflow(fit: Fit) -> float:
    """By what share of their capacities the device and the host fall short, together."""
    needs = ((fit.device.needed, fit.capacity), (fit.host.peak, fit.host_capacity))
    return sum(max(needed / capacity - 1, 0) for needed, capacity in needs if capacity)


def reason(scales: Scales, fit: Fit) -> str:
    """Why `choose` took this one, in a sentence."""
    spec, setup = scales.spec, fit.setup
    if not fit.fits or "auto" not in (getattr(spec, key) for key in CHOSEN_KEYS):
        return ""
    chosen = described(fit)
    pinned = any(getattr(spec, key) != "auto" for key in CHOSEN_KEYS if key != "precision")
    if not fit.capacity:
        return f"{chosen} is the simplest set-up that fits this machine's memory{' and keeps your choices' * pinned}."
    sentence = f"{chosen} is estimated fastest of the set-ups that fit{' and keep your choices' * pinned}"
    if spec.strategy == "auto" and setup.strategy != "ddp":
        plain = best_for(scales, "ddp", "none")
        if not plain.fits_device:
            return f"{sentence}: DDP would need at least {gib(plain.device.needed)} a GPU."
    return f"{sentence}."
