"""Which keys of a DeepSpeed config may pass through to DeepSpeed, and why the others may not."""

from typing import Any

_BATCH = "set batch_size and micro_batch_size."
_UNUSED = "DeepSpeed only acts on it for models that call its own checkpointing. Set activation_checkpointing."
# By dotted path. A table's entry covers all that is in it.
OWNED = {
    "train_batch_size": _BATCH,
    "train_micro_batch_size_per_gpu": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "gradient_clipping": "set clip.",
    "optimizer": "the optimizer is torch's AdamW. Set learning_rate, weight_decay and the adam_ keys.",
    "scheduler": "set schedule and warmup.",
    "fp16.enabled": "set precision.",
    "fp16.hysteresis": "a step that overflows is repeated at once at half the scale.",
    "fp16.auto_cast": "it would round the labels and weights of a micro-batch.",
    "bf16.enabled": "set precision.",
    "bfloat16": "set precision.",
    "amp": "set precision.",
    "torch_autocast": "set precision.",
    "data_types": "gradients are always summed in fp32.",
    "activation_checkpointing": _UNUSED,
    "zero_force_ds_cpu_optimizer": "the optimizer is torch's AdamW.",
    "zero_optimization.stage": "set strategy.",
    "zero_optimization.cpu_offload": "set offload.",
    "zero_optimization.cpu_offload_param": "set offload.",
    "zero_optimization.cpu_offload_params": "set offload.",
    **{f"zero_optimization.offload_{what}.device": "set offload." for what in ("optimizer", "param")},
    **{f"zero_optimization.offload_{what}.nvme_path": "set nvme_path." for what in ("optimizer", "param")},
}


def why_not_passed(path: str, value: Any) -> str:
    if value == "auto":
        return 'only Hugging Face\'s Trainer fills in "auto". Give a value, or leave it out.'
    if any(owned.startswith(path + ".") for owned in OWNED) and value != {}:
        return "it must be a table."
    return next((why for owned, why in OWNED.items() if (path + ".").startswith(owned + ".")), "")


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *tables, key = path.split(".")
        table = nested
        for name in tables:
            table = table.setdefault(name, {})
        table[key] = value
    return nested
