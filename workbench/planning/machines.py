"""The hardware that a spec is planned for."""

from dataclasses import replace

from ..cards import gpu_named
from ..errors import UserError
from ..hardware import Hardware, detect
from ..spec import Spec
from .result import RefusalError

GIB = 2**30


def hardware_for(spec: Spec, local: Hardware | None = None) -> Hardware:
    local = local or detect()
    memory = round(spec.host_memory * GIB) if spec.host_memory else None
    if not (spec.gpu or spec.slurm):
        return replace(local, memory=memory or local.memory)
    try:
        # A cluster's login node tells at most which card the others have.
        kinds = (gpu_named(spec.gpu),) if spec.gpu else local.gpus[:1]
    except UserError as error:
        raise RefusalError(str(error), gpu=None) from None
    count = max(spec.devices) + 1 if isinstance(spec.devices, list) else 1 if spec.devices == "auto" else spec.devices
    return Hardware(kinds * count, local.cores, memory, here=False)


def why_not_here(spec: Spec) -> str:
    """Why a sound job can only be exported."""
    if spec.slurm:
        return ""
    if spec.gpu:
        return f"This plan is for {spec.gpu}, not for this machine. Export the script, launch with Slurm, or unset gpu."
    if spec.nodes > 1:
        return f"One machine cannot launch {spec.nodes} nodes. Launch with Slurm, or export the script for torchrun."
    return ""
