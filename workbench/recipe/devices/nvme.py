"""Optional: ZeRO-3's offload to a disk."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from deepspeed.ops.op_builder import AsyncIOBuilder
from filelock import FileLock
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


def offload_to_nvme(cfg: Config, model: Model, zero: dict[str, Any]) -> None:
    Path(cfg.nvme_path or cfg.out).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="swap-", dir=cfg.nvme_path or cfg.out)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    disk = zero["offload_optimizer"] | {"device": "nvme", "nvme_path": folder}
    largest = max(weight.numel() for weight in model.parameters())
    # A buffer must hold any one weight, with room to align it, and there must be one for each weight in flight.
    buffers = {"buffer_size": largest + 2**20, "buffer_count": 16, "max_in_cpu": 0}
    zero |= {"offload_optimizer": disk, "offload_param": disk | buffers, "stage3_prefetch_bucket_size": 0}
