"""Behaves as a generated script does towards its supervisor, with no torch and no training. TOY picks a fault."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Config:
    devices: list[int] = field(default_factory=lambda: [0, 0])


out, rank, toy = Path(sys.argv[sys.argv.index("--out") + 1]), int(os.environ["RANK"]), os.environ.get("TOY")
stops = []


def emit(event, **values):
    if rank == 0:
        with (out / "events.jsonl").open("a") as file:
            print(json.dumps({"event": event, "time": time.time(), **values}), file=file)


print(f"rank {rank} of {os.environ['WORLD_SIZE']} in {Path.cwd()}\n", end="")
emit("phase", message="Tokenizing")
if toy == "slow start":
    time.sleep(600)
if toy == "helper":
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (out / f"helper-{rank}").write_text(str(helper.pid))
signal.signal(signal.SIGTERM, lambda *_: None if toy == "deaf" else stops.append(True))
(out / f"ready-{rank}").touch()
while len(list(out.glob("ready-*"))) < 2:
    time.sleep(0.05)

total = 3 if toy == "short" else 6000
emit("start", format=1, world_size=2, total_steps=total, parameters=10, trainable_parameters=10, device="toy")
for step in range(1, total + 1):
    emit("step", step=step, loss=1 / step, tokens_per_second=9.0, tflops=0.5, mfu=None, memory=[2**30, 2**29])
    if toy == "raise" and rank == 1:
        raise ValueError("rank one's own error")
    if stops:
        break
    time.sleep(0.1)
if toy == "raise" or (out / "peer-lost").exists():
    raise RuntimeError("Connection closed by peer")
emit("eval", step=step, split="validation", rows=4, loss=0.25, accuracy=0.75)
emit("end", step=step, status="stopped" if stops else "finished")
