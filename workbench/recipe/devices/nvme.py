"""Optional: ZeRO-3's offload to a disk."""

import atexit
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from deepspeed.ops.op_builder import AsyncIOBuilder
from filelock import FileLock
from lightning.fabric import Fabric
from torch.utils.cpp_extension import get_default_build_root

from ..config import Config
from ..kinds import Model
from ..output.log import Log


def build_disk_op(log: Log) -> None:
    """A killed build leaves a lock file that torch would wait on for ever. The system itself releases ours."""
    log("phase", message="Building DeepSpeed's disk op, which takes some minutes the first time")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "async_io.guard"):
        for stale in [*root.glob("**/async_io/lock"), *root.glob("**/pin_memory/lock")]:
            stale.unlink()
        AsyncIOBuilder().load()


def swap_prefix(cfg: Config) -> str:
    """Other runs may share nvme_path."""
    return f"swap-{zlib.crc32(bytes(Path(cfg.out).resolve())):08x}-"


def clear_swap(cfg: Config, fabric: Fabric) -> None:
    """A killed run has left its files."""
    for folder in Path(cfg.nvme_path or cfg.out).glob(swap_prefix(cfg) + "*"):
        shutil.rmtree(folder, ignore_errors=True)
    fabric.barrier()


def swapped_in(trainer: Any, names: Iterator[str]) -> Iterator[str]:
    """Each name while its group is in memory. DeepSpeed would read the whole group anew for every tensor in it."""
    zero = trainer.module.optimizer
    for group, members in groupby(sorted(names, key=trainer.place), key=lambda name: trainer.place(name)[0]):
        if not zero._swappable_optimizer_subgroup(group):
            yield from members
            continue
        zero._optimizer_states_and_gradient_swap_in(group)
        zero.swap_optimizer = False
        yield from members
        zero.swap_optimizer = True
        zero._optimizer_states_and_gradient_swap_out(group)


def offload_to_nvme(cfg: Config, model: Model, zero: dict[str, Any]) -> None:
    Path(cfg.nvme_path or cfg.out).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=swap_prefix(cfg), dir=cfg.nvme_path or cfg.out)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    disk = zero["offload_optimizer"] | {"device": "nvme", "nvme_path": folder}
    largest = max(weight.numel() for weight in model.parameters())
    # A buffer must hold any one weight, with room to align it, and there must be one for each weight in flight.
    buffers = {"buffer_size": largest + 2**20, "buffer_count": 16, "max_in_cpu": 0}
    zero |= {"offload_optimizer": disk, "offload_param": disk | buffers, "stage3_prefetch_bucket_size": 0}
