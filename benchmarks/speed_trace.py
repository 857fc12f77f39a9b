"""What a GPU spent a traced step on."""

import gzip
import json
import re
from collections import defaultdict
from pathlib import Path

TRACED_STEPS = 2
# By a kernel's name. The first that matches counts.
KINDS = {
    "attention": r"sdpa|fmha|flash|cudnn",
    "products": r"nvjet|gemm|cublas|cutlass",
    "update": r"multi_tensor_apply|_gt_.*_where|unrolled_elementwise",
    "copies": r"Memcpy",
    "elementwise": "",
}


def time_by_kind(trace: Path) -> dict[str, float]:
    """Seconds a step. There are none where a step compiled, since the compiler's trials would be among them."""
    spans = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    if any(span.get("name") == "inductor_compile" for span in spans):
        return {}
    spent: dict[str, float] = defaultdict(float)
    for span in spans:
        if span.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, span["name"]))
            spent[f"gpu_{kind}"] += span["dur"] / 1e6 / TRACED_STEPS
    return spent
