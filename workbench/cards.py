"""GPUs that a job can be planned for without having them."""

import re
from dataclasses import dataclass

from .errors import UserError
from .hardware import Gpu
from .spec import suggestion

MIB = 2**20


@dataclass(frozen=True)
class Card:
    memory: int  # MiB, as nvidia-smi reports it.
    capability: tuple[int, int]
    tflops: float  # Dense 16-bit, with fp32 sums.
    fp32_tflops: float
    bandwidth: float  # GB/s of its own memory.
    link: float  # GB/s at which it exchanges with the other cards of its machine.
    pcie: float  # GB/s to and from the host.


# Of two sizes of one card, a name with no size means the first.
CARDS = {
    "T4": Card(15360, (7, 5), 65, 8.1, 320, 6, 10),
    "V100-16GB": Card(16384, (7, 0), 125, 15.7, 900, 110, 11),
    "V100-32GB": Card(32768, (7, 0), 125, 15.7, 900, 110, 11),
    "RTX-3090": Card(24576, (8, 6), 71, 35.6, 936, 10, 22),
    "RTX-4090": Card(24564, (8, 9), 165, 82.6, 1008, 10, 22),
    "L4": Card(23034, (8, 9), 121, 30.3, 300, 10, 22),
    "L40S": Card(46068, (8, 9), 362, 91.6, 864, 16, 22),
    "A10": Card(23028, (8, 6), 125, 31.2, 600, 10, 22),
    "A100-40GB": Card(40960, (8, 0), 312, 19.5, 1555, 220, 22),
    "A100-80GB": Card(81920, (8, 0), 312, 19.5, 2039, 220, 22),
    "H100": Card(81559, (9, 0), 989, 67, 3350, 360, 45),
    "H200": Card(143771, (9, 0), 989, 67, 4800, 360, 45),
    "B200": Card(183359, (10, 0), 2250, 75, 8000, 700, 45),
}
UNKNOWN_TFLOPS = 125


def _plain(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|[^A-Z0-9.]", "", name.upper())


def gpu_named(name: str) -> Gpu:
    """A card of the table, such as "rtx 3090"; or any other by its size and, if known, speed: "48GB 360TFLOPS"."""
    wanted = _plain(name)
    for known, card in CARDS.items():
        if wanted in (_plain(known), _plain(re.sub(r"-\d+GB", "", known))):
            return Gpu(known, card.memory * MIB, card.capability)
    if size := re.search(r"(\d+(?:\.\d+)?) ?Gi?B\b", name, re.IGNORECASE):
        card = card_of(Gpu(name, 0, (8, 0)))
        nominal = float(size[1]) * 1024
        return Gpu(
            name, int((card.memory if 0.9 * nominal < card.memory < nominal else nominal) * MIB), card.capability
        )
    cure = f"Give one of {', '.join(CARDS)}, or any card by its memory, as in 48GB or '48GB 360TFLOPS'."
    raise UserError(f"No GPU is known as {name!r}.{suggestion(name.upper(), CARDS)} {cure}")


def card_of(gpu: Gpu) -> Card:
    """What is known of a GPU's speed, going by its name. An unknown one counts as a middling card on PCIe."""
    for known, card in CARDS.items():
        model = re.sub(r"-\d+GB|RTX-", "", known)
        if re.search(rf"\b{model}\b", gpu.name, re.IGNORECASE):
            return card
    stated = re.search(r"(\d+(?:\.\d+)?) ?TFLOPS", gpu.name, re.IGNORECASE)
    tflops = (stated and float(stated[1])) or UNKNOWN_TFLOPS
    return Card(gpu.memory // MIB, gpu.capability, tflops, tflops / 5, 5 * tflops, 10, 22)
