"""Really trains exported scripts, and reads what they leave."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from workbench import export

SHARED_DATA = Path(os.environ.get("WORKBENCH_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
needs_real_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real data sets are not here")


@dataclass
class Result:
    folder: Path

    def events(self, kind):
        events = [json.loads(line) for line in (self.folder / "events.jsonl").read_text().splitlines()]
        return [event for event in events if event["event"] == kind]

    def series(self, key):
        return [step[key] for step in self.finished().events("step")]

    def finished(self):
        error = self.folder / "error.txt"
        assert not error.exists(), error.read_text()
        assert [end["status"] for end in self.events("end")] == ["finished"]
        return self

    @property
    def model(self):
        return self.finished().folder / "model"

    @property
    def weights(self):
        return load_file(next(self.model.glob("*.safetensors")))


def environment(**changes):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # For ninja.
    return os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | changes


def train_all(folder, specs, ranks=1, edit=None, **variables):
    """Train each spec, by name, in one launch. A module that ZeRO-3 has touched stays changed, so that goes last."""
    results = {name: Result(folder / str(name).replace("/", "-")) for name in specs}
    scripts = []
    for name in sorted(specs, key=lambda name: specs[name].strategy == "zero3"):
        spec = specs[name] if isinstance(specs[name].devices, list) else specs[name].replace(devices=ranks)
        scripts.append(export(spec, results[name].folder / "train.py"))
        if edit:
            scripts[-1].write_text(edit(scripts[-1].read_text()))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", Path(__file__).with_name("drive.py"), *scripts]
    with (folder / f"output-{ranks}.log").open("w+") as log:
        done = subprocess.run(command, stdout=log, stderr=log, env=environment(**variables), timeout=900, check=False)
        log.seek(0)
        assert done.returncode == 0, log.read()[-6000:]
    return results
