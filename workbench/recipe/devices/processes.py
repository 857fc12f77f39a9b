"""One process a device, under python or torchrun."""

import ctypes
import os
import platform
from datetime import timedelta

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy

from ..config import Config


def keep_freed_memory() -> None:
    """glibc would return each pass's activations to the system, and the next pass would fault every page in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at the most that it would rise to by itself.
        ctypes.CDLL(None).mallopt(-1, 2**29)  # M_TRIM_THRESHOLD


def start_processes(cfg: Config) -> Fabric:
    """One process a device. Under torchrun they exist already, and its counts win over cfg.devices."""
    # Segments that can grow waste little to fragmentation. The setting is read at the first allocation.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    indices = list(range(cfg.devices)) if isinstance(cfg.devices, int) else cfg.devices
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", len(indices)))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    if nodes != cfg.nodes and not TorchElasticEnvironment.detect():
        raise SystemExit(f"This job is for {cfg.nodes} nodes. Start torchrun on each (see --help), or pass --nodes 1.")
    if nodes < cfg.nodes:
        print(f"This job is for {cfg.nodes} nodes, but torchrun has {nodes}. The result will be the same.", flush=True)
    indices = indices if len(indices) == per_node else list(range(per_node))
    gpus = torch.cuda.device_count()
    if not gpus:
        keep_freed_memory()
    if gpus and max(indices) >= gpus:
        raise SystemExit(f"GPUs {indices} are wanted, but there are only {gpus}. Lower --devices or --nproc-per-node.")
    if cfg.batch_size % (nodes * per_node):
        raise SystemExit(f"--batch-size must be a multiple of the {nodes * per_node} devices, not {cfg.batch_size}.")
    # NCCL refuses two processes on one card. Plain "gloo" will not do there: DeepSpeed then passes tensors through the
    # CPU, and in ZeRO-3 copies each rank's own gradient back over the summed one.
    backend = f"cpu:gloo,cuda:{'nccl' if len(set(indices)) == per_node else 'gloo'}" if gpus else "gloo"
    strategy = DDPStrategy(
        parallel_devices=[torch.device("cuda", index) if gpus else torch.device("cpu") for index in indices],
        process_group_backend=backend,
        # The others wait while rank 0 downloads and tokenizes. Once training starts, the watchdog comes first.
        timeout=timedelta(hours=2, seconds=cfg.hang_timeout),
        find_unused_parameters=True,  # Some architectures hold weights that a task never uses.
        broadcast_buffers=False,
    )
    # Named outright, or Fabric would take a notebook inside a Slurm allocation for a job that Slurm has launched.
    cluster = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    fabric = Fabric(accelerator="cuda" if gpus else "cpu", strategy=strategy, num_nodes=nodes, plugins=cluster)
    fabric.launch()
    return fabric
