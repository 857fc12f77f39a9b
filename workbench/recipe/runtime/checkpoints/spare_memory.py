"""How much of a checkpoint may wait in the host's memory while training goes on."""

import contextlib
import os
import re
from pathlib import Path

import psutil

HOST_RESERVE = 2**30


def cgroup_room(membership: Path, root: Path) -> list[int]:
    """What is left under the limit of this process's group and of each group above it, in both versions of cgroups."""
    rooms = []
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        base, limits, usage, prefix = root, ["memory.max", "memory.high"], "memory.current", ""
        if "memory" in controllers.split(","):
            base, limits, usage, prefix = root / "memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"
        elif controllers:
            continue
        for group in (base / one.relative_to("/") for one in (Path(path), *Path(path).parents)):
            for limit in (group / name for name in limits):
                if limit.exists() and (text := limit.read_text().strip()).isdigit():
                    stat = (group / "memory.stat").read_text() if (group / "memory.stat").exists() else ""
                    cached = sum(map(int, re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", stat)))
                    rooms.append(int(text) - int((group / usage).read_text()) + cached)
    return rooms


def spare_memory(steps_use_host: bool) -> int:
    """Half of what is available, since others may want some too. Where that cannot be found out, it is nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        room = min([psutil.virtual_memory().available, *cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])
        if steps_use_host:  # Each of the node's ranks may grow back to its peak.
            sizes = dict(re.findall(r"(Vm\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
            room -= ranks * 1024 * (int(sizes["VmHWM"]) - int(sizes["VmRSS"]))
        return max(room - HOST_RESERVE, 0) // 2
    return 0
