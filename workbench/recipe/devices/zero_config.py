"""The config that DeepSpeed is given."""

from typing import Any

import torch

from ..config import Config
from ..kinds import Model
from .nvme import offload_to_nvme, release_after_use
from .zero_settings import add_settings


def deepspeed_config(cfg: Config, model: Model, rows: int, passes: int) -> dict[str, Any]:
    bucket = min(model.num_parameters(), 200_000_000)
    zero: dict[str, Any] = {"stage": int(cfg.strategy[-1]), "reduce_bucket_size": bucket, "sub_group_size": bucket}
    zero["stage3_param_persistence_threshold"] = 10 * model.config.hidden_size  # Biases and norms stay gathered.
    host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if cfg.offload != "none":
        zero["offload_optimizer"] = host
    if cfg.offload == "all":
        zero["offload_param"] = host
    offload_to_nvme(cfg, model, zero)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": cfg.clip,  # Left out, it would be 1.
        "bf16": {"enabled": cfg.precision in ("bf16", "fp8")},
        "fp16": {"enabled": cfg.precision == "fp16", "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU too, and needs no compiler.
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU twice in every pass.
    }
    add_settings(config, cfg.deepspeed)
    release_after_use(config["zero_optimization"])
    return config
