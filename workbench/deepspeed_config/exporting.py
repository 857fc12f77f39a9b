"""The config that a job's script gives to DeepSpeed."""

import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from ..script.execute import load_code
from ..script.job import Job


def resolve(
    job: Job, parameters: int, width: int, largest: int, accumulation_steps: int, on_gpu: bool
) -> dict[str, Any]:
    """Runs in the helper, since it calls the script's own function."""
    code = load_code(job, "runtime.strategies.zero_config.deepspeed_config")
    model = SimpleNamespace(
        num_parameters=lambda: parameters,
        parameters=lambda: [SimpleNamespace(numel=lambda: largest)],
        config=SimpleNamespace(hidden_size=width),
    )
    # Offload to NVMe makes its folder as it is configured, and this need not be the machine that will train.
    with tempfile.TemporaryDirectory() as scratch, patch("torch.cuda.is_available", lambda: on_gpu):
        elsewhere = {"nvme_path": scratch} if job.spec.offload == "nvme" else {}
        cfg = replace(code.Config(), precision=job.spec.precision, **elsewhere)
        config = code.deepspeed_config(cfg, model, job.spec.micro_batch_size, accumulation_steps)
    for offload in ("offload_optimizer", "offload_param") if elsewhere else ():
        config["zero_optimization"][offload]["nvme_path"] = job.spec.nvme_path or "swap"
    return config
