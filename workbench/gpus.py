"""GPUs that a job can be planned for without having them."""

import re
from dataclasses import dataclass

from .errors import UserError
from .hardware import Gpu
from .recipe.runtime.gpu_peaks import peak_tflops
from .spec import suggestion

MIB = 2**20


@dataclass(frozen=True)
class GpuModel:
    memory: int  # MiB, as nvidia-smi reports it.
    capability: tuple[int, int]
    fp32_tflops: float
    bandwidth: float  # GB/s of its own memory.
    link: float  # GB/s at which it exchanges with the other GPUs of its machine.
    pcie: float  # GB/s to and from the host.


# Where a GPU comes in two sizes, its name without a size means the first.
GPU_MODELS = {
    "T4": GpuModel(15360, (7, 5), 8.1, 320, 6, 10),
    "V100-16GB": GpuModel(16384, (7, 0), 15.7, 900, 110, 11),
    "V100-32GB": GpuModel(32768, (7, 0), 15.7, 900, 110, 11),
    "RTX-3090": GpuModel(24576, (8, 6), 35.6, 936, 10, 22),
    "RTX-4090": GpuModel(24564, (8, 9), 82.6, 1008, 10, 22),
    "L4": GpuModel(23034, (8, 9), 30.3, 300, 10, 22),
    "L40S": GpuModel(46068, (8, 9), 91.6, 864, 16, 22),
    "A10": GpuModel(23028, (8, 6), 31.2, 600, 10, 22),
    "A100-40GB": GpuModel(40960, (8, 0), 19.5, 1555, 220, 22),
    "A100-80GB": GpuModel(81920, (8, 0), 19.5, 2039, 220, 22),
    "H100": GpuModel(81559, (9, 0), 67, 3350, 360, 45),
    "H200": GpuModel(143771, (9, 0), 67, 4800, 360, 45),
    "B200": GpuModel(183359, (10, 0), 75, 8000, 700, 45),
}
UNKNOWN_TFLOPS = 125


def _plain(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|[^A-Z0-9.]", "", name.upper())


def gpu_named(name: str) -> Gpu:
    """A GPU of the table, such as "rtx 3090"; or any other by its size and, if known, speed: "48GB 360TFLOPS"."""
    wanted = _plain(name)
    for known, model in GPU_MODELS.items():
        if wanted in (_plain(known), _plain(re.sub(r"-\d+GB", "", known))):
            return Gpu(known, model.memory * MIB, model.capability)
    if size := re.search(r"(\d+(?:\.\d+)?) ?Gi?B\b", name, re.IGNORECASE):
        model = model_of(Gpu(name, 0, (8, 0)))
        nominal = float(size[1]) * 1024
        return Gpu(
            name, int((model.memory if 0.9 * nominal < model.memory < nominal else nominal) * MIB), model.capability
        )
    fix = f"Give one of {', '.join(GPU_MODELS)}, or any GPU by its memory, as in 48GB or '48GB 360TFLOPS'."
    raise UserError(f"No GPU is known as {name!r}.{suggestion(name.upper(), GPU_MODELS)} {fix}")


def model_of(gpu: Gpu) -> GpuModel:
    """What is known of a GPU, going by its name. An unknown one counts as a middling GPU on PCIe."""
    if known := _known_name(gpu):
        return GPU_MODELS[known]
    return GpuModel(gpu.memory // MIB, gpu.capability, tflops_of(gpu) / 5, 5 * tflops_of(gpu), 10, 22)


def tflops_of(gpu: Gpu) -> float:
    """Its 16-bit peak: the one that the script reports against, or that of its nearest relative, or the one stated."""
    stated = re.search(r"(\d+(?:\.\d+)?) ?TFLOPS", gpu.name, re.IGNORECASE)
    return peak_tflops(gpu.name) or peak_tflops(_known_name(gpu)) or (stated and float(stated[1])) or UNKNOWN_TFLOPS


def _known_name(gpu: Gpu) -> str:
    patterns = {name: rf"\b{re.sub(r'-[0-9]+GB|RTX-', '', name)}\b" for name in GPU_MODELS}
    return next((name for name, pattern in patterns.items() if re.search(pattern, gpu.name, re.IGNORECASE)), "")
