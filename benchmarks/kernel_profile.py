"""What a GPU spent a profiled step on."""

import re
from collections import Counter
from typing import Any

import torch

# By a kernel's name. The first that matches counts.
KINDS = {
    "attention": r"sdpa|fmha|flash_(fwd|bwd)|cudnn",
    "products": r"nvjet|gemm|cublas|cutlass",
    "dequantizing": r"kDequantize",
    "update": r"multi_tensor_apply|_gt_.*_where",
    "copies": r"Memcpy",
    "elementwise": "",
}


def start_profile() -> torch.profiler.profile:
    """Only the GPU's side is recorded, which hardly slows the host."""
    activity = torch.profiler.ProfilerActivity
    profile = torch.profiler.profile(activities=[activity.CUDA if torch.cuda.is_available() else activity.CPU])
    profile.start()
    return profile


def end_profile(profile: Any) -> dict[str, Any]:
    """Milliseconds. `idle` lies between the first kernel and the last, and `gaps` says after which kernels."""
    profile.stop()
    device = torch.autograd.DeviceType.CUDA if torch.cuda.is_available() else torch.autograd.DeviceType.CPU
    events = [event for event in profile.profiler.kineto_results.events() if event.device_type() == device]
    spans = sorted((event.start_ns(), event.duration_ns(), event.name()) for event in events)
    kinds, kernels, calls, gaps = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
    busy_until, last = spans[0][0] if spans else 0, ""
    for start, duration, full_name in spans:
        name = re.sub(r"void |at::native::|\(anonymous namespace\)::|std::", "", full_name)[:160]
        kernels[name] += duration
        calls[name] += 1
        gaps[last] += max(start - busy_until, 0)
        busy_until, last = max(busy_until, start + duration), name
    for name, duration in kernels.items():
        kinds[kind_of(name)] += duration
    return {
        "idle": round(gaps.total() / 1e6, 1),
        "launches": len(spans),
        "kinds": {kind: round(duration / 1e6, 1) for kind, duration in kinds.most_common()},
        "kernels": [(name, round(duration / 1e6, 1), calls[name]) for name, duration in kernels.most_common(80)],
        "gaps": [(name, round(duration / 1e6, 1)) for name, duration in gaps.most_common(10)],
        "attention": next((name for name, _ in kernels.most_common() if kind_of(name) == "attention"), "none"),
    }


def kind_of(kernel: str) -> str:
    fused = kernel.startswith("triton_") and "_gt_" not in kernel  # These are also named after their neighbours.
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, "" if fused else kernel))
