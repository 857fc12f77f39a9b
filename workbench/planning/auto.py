"""The `auto` of the hardware keys, from a rough count of bytes that errs toward fitting."""

from importlib.util import find_spec
from typing import Any

from ..hardware import Hardware
from ..models.facts import ModelFacts
from ..spec import Spec
from .conflicts import OFFLOADS, gpus_used, world_size
from .result import TokenFacts
from .task_rules import T5_FAMILY

# Past these many tokens a pass, a device gets no faster.
GPU_PASS_TOKENS = 16_384
CPU_PASS_TOKENS = 2048
USABLE_MEMORY = 0.85
STATE_SHARE = 0.8  # Of the usable memory; the rest is kept for activations.


def settle_hardware(spec: Spec, hardware: Hardware, model: ModelFacts, tokens: TokenFacts) -> Spec:
    gpus, world = gpus_used(spec, hardware), world_size(spec, hardware)
    precision = "bf16" if gpus else "fp32"
    if not all(gpu.has_bf16 for gpu in gpus):
        precision = "fp32" if model.architecture.model_type in T5_FAMILY else "fp16"
    # bitsandbytes' layers break a compiled graph into pieces.
    spec = _settle(
        spec, devices=world // spec.nodes, precision=precision, compile=bool(gpus) and spec.quantize == "none"
    )

    sharing = max(map(spec.devices.count, spec.devices)) if isinstance(spec.devices, list) else 1
    memory = USABLE_MEMORY * (min(gpu.memory for gpu in gpus) / sharing if gpus else hardware.memory / world)
    layouts = _layouts(spec, world)
    fitting = [layout for layout in layouts if not gpus or _state_bytes(layout, model, world) < STATE_SHARE * memory]
    spec = fitting[0] if fitting else layouts[-1]

    room = memory - _state_bytes(spec, model, world)
    spec = _settle(spec, activation_checkpointing=_row_bytes(spec, model) > room > 0)
    longest = min(max(tokens.lengths), _row_tokens(spec))
    most = min(room / _row_bytes(spec, model), (GPU_PASS_TOKENS if gpus else CPU_PASS_TOKENS) / longest)
    share = spec.batch_size // world
    return _settle(spec, micro_batch_size=max(n for n in range(1, max(1, min(int(most), share)) + 1) if share % n == 0))


def _settle(spec: Spec, **values: Any) -> Spec:
    return spec.replace(**{key: value for key, value in values.items() if getattr(spec, key) == "auto"})


def _layouts(spec: Spec, world: int) -> list[Spec]:
    """The strategies and offloads that the user's choices leave open, fastest first."""
    if spec.strategy != "auto":
        pairs = [(spec.strategy, offload) for offload in OFFLOADS[spec.strategy] if spec.offload in ("auto", offload)]
    else:
        pairs = [("ddp", "none"), ("fsdp", "none"), ("zero2", "optimizer"), ("zero3", "all"), ("fsdp", "all")]
        pairs = [
            (strategy, offload)
            for strategy, offload in pairs
            if spec.offload in ("auto", offload)
            and (world > 1 or (strategy, offload) != ("fsdp", "none"))
            and (spec.quantize != "int8" or strategy in ("ddp", "zero2"))
            and (not strategy.startswith("zero") or find_spec("deepspeed"))
        ] or [("zero3", spec.offload)]
    # A disk is slow and wears, so it is used only when asked for.
    return [spec.replace(strategy=s, offload=o) for s, o in pairs if o != "nvme" or spec.offload == "nvme"]


def _state_bytes(spec: Spec, model: ModelFacts, world: int) -> float:
    """Weights, gradients and optimizer state on one device."""
    size = 4 if spec.precision == "fp32" else 2
    trained, frozen = model.trainable_parameters, model.parameters - model.trainable_parameters
    weights = size * trained + {"int8": 1.2, "nf4": 0.8}.get(spec.quantize, size) * frozen
    gradients, optimizer = 6 * trained, 12 * trained
    if spec.offload in ("all", "nvme"):
        return 4 * weights / model.layers
    if spec.offload == "optimizer":
        return weights + gradients / 3 if spec.strategy != "zero3" else (weights + gradients / 3) / world
    sharded = {"ddp": 0, "zero1": optimizer, "zero2": optimizer + gradients}.get(spec.strategy)
    total = weights + gradients + optimizer
    return total / world if sharded is None else total - sharded * (1 - 1 / world)


def _row_tokens(spec: Spec) -> int:
    return int(spec.max_length) + (int(spec.max_target_length) if spec.task == "seq2seq" else 0)


def _row_bytes(spec: Spec, model: ModelFacts) -> float:
    """Activations of one full-length row: about 40 bytes a token, layer and unit of width when compiled."""
    compiled = spec.compile is True and spec.strategy != "zero3"
    layer = (40 if compiled else 80) * model.width * (2 if spec.precision == "fp32" else 1)
    length = max(int(spec.max_length), _row_tokens(spec) - int(spec.max_length))
    blocks = model.layers * 4 * model.width + layer if spec.activation_checkpointing is True else model.layers * layer
    logits = model.vocabulary * (6 if spec.compile is True and model.plain_head else 14)
    return length * (blocks + (logits if spec.task in ("seq2seq", "causal_lm") else 0))
