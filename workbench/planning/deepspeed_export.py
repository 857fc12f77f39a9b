"""The config that a job's script gives to DeepSpeed, as JSON."""

import json
from types import SimpleNamespace
from typing import Any

from ..errors import UserError
from ..script.job import Job
from . import helper
from .outcome import Plan


def deepspeed_json(plan: Plan) -> str:
    if not (plan.job and plan.model and plan.fit and plan.script):
        raise UserError("\n".join(problem.message for problem in plan.errors))
    if not plan.spec.strategy.startswith("zero"):
        raise UserError(f"The strategy {plan.spec.strategy} does not use DeepSpeed. Set it to zero1, zero2 or zero3.")
    sizes = plan.model.parameters, plan.model.width, plan.scales and plan.scales.profile.weights.largest.parameters
    config = helper.call(f"{__name__}:resolve", plan.job, *sizes, plan.fit.setup.passes, bool(plan.fit.capacity))
    return json.dumps({"train_batch_size": plan.spec.batch_size, **config}, indent=2) + "\n"


def resolve(job: Job, parameters: int, width: int, largest: int, passes: int, on_gpu: bool) -> dict[str, Any]:
    """Runs in the helper, since it calls the script's own function."""
    import tempfile
    from dataclasses import replace
    from unittest.mock import patch

    from .inspection import load_code

    code = load_code(job, "devices.zero_config.deepspeed_config")
    model = SimpleNamespace(
        num_parameters=lambda: parameters,
        parameters=lambda: [SimpleNamespace(numel=lambda: largest)],
        config=SimpleNamespace(hidden_size=width),
    )
    # Offload to NVMe makes its folder as it is configured, and this need not be the machine that will train.
    with tempfile.TemporaryDirectory() as scratch, patch("torch.cuda.is_available", lambda: on_gpu):
        elsewhere = {"nvme_path": scratch} if job.spec.offload == "nvme" else {}
        cfg = replace(code.Config(), precision=job.spec.precision, **elsewhere)
        config = code.deepspeed_config(cfg, model, job.spec.micro_batch_size, passes)
    for offload in ("offload_optimizer", "offload_param") if elsewhere else ():
        config["zero_optimization"][offload]["nvme_path"] = job.spec.nvme_path or "swap"
    return config
