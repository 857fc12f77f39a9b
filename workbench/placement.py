"""The hardware that a spec is planned for, and which of its devices the job takes."""

from dataclasses import replace

from .errors import RefusalError, UserError
from .gpus import gpu_named
from .hardware import GIB, Gpu, Hardware, detect
from .spec import Spec


def hardware_for(spec: Spec, local: Hardware | None = None) -> Hardware:
    local = local or detect()
    memory = round(spec.host_memory * GIB) if spec.host_memory else None
    if not (spec.gpu or spec.slurm):
        return replace(local, memory=memory or local.memory)
    try:
        # A cluster's login node tells at most which GPU the others have.
        kinds = (gpu_named(spec.gpu),) if spec.gpu else local.gpus[:1]
    except UserError as error:
        raise RefusalError(str(error), gpu=None) from None
    count = max(spec.devices) + 1 if isinstance(spec.devices, list) else 1 if spec.devices == "auto" else spec.devices
    return Hardware(kinds * count, local.cores, memory, here=False)


def why_not_here(spec: Spec) -> str:
    """Why a job with no errors can still only be exported, if that is so."""
    if spec.slurm:
        return ""
    if spec.gpu:
        return f"This plan is for {spec.gpu}, not for this machine. Export the script, launch with Slurm, or unset gpu."
    if spec.nodes > 1:
        return f"One machine cannot launch {spec.nodes} nodes. Launch with Slurm, or export the script for torchrun."
    return ""


def world_size(spec: Spec, hardware: Hardware) -> int:
    return spec.nodes * devices_per_node(spec, hardware)


def devices_per_node(spec: Spec, hardware: Hardware) -> int:
    if spec.devices == "auto":
        counts = range(1, len(hardware.gpus) + 1)
        return max((count for count in counts if spec.batch_size % (count * spec.nodes) == 0), default=1)
    return spec.devices if isinstance(spec.devices, int) else len(spec.devices)


def gpus_used(spec: Spec, hardware: Hardware) -> list[Gpu]:
    indices = spec.devices if isinstance(spec.devices, list) else range(devices_per_node(spec, hardware))
    return [hardware.gpus[index] for index in indices if index < len(hardware.gpus)]
