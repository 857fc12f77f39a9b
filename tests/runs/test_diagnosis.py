"""Each cause is recognized from the real error that the library raises."""

import http.server
import json
import os
import resource
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils import cpp_extension, file_baton

from workbench import Run, launch
from workbench.presets import STARTER
from workbench.runs.analysis.diagnosis import Fix, diagnose
from workbench.runs.fixing import apply_fix
from workbench.runs.store import events, log
from workbench.runs.store.record import Record

GPU_ERROR = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of 79.18 GiB "
    "of which 18.56 GiB is free."
)


def diagnosed(error, spec=STARTER, **config):
    lines = [f"    {key} = {value!r}" for key, value in config.items()]
    Path("train.py").write_text("\n".join(["class Config:", "    pass", *lines]))
    spec.save("spec.toml")
    return diagnose(Path.cwd(), error)


def cause_of(fail):
    """The diagnosed cause, which must be the same whether the error comes from an `end` event or from the log."""
    with pytest.raises(Exception) as raised:
        fail()
    Path("log").write_text("".join(traceback.format_exception(raised.value)))
    errors = [f"{raised.typename}: {raised.value}", log.first_exception(Path("log"))]
    causes = {diagnosed(error).cause for error in errors}
    assert len(causes) == 1 and "" not in causes, errors
    return causes.pop()


def test_gpu_out_of_memory_is_fixed_by_a_smaller_micro_batch_and_then_by_activation_checkpointing():
    assert diagnosed(GPU_ERROR, micro_batch_size=12).fix.changes == {"micro_batch_size": 6}
    assert diagnosed(GPU_ERROR, micro_batch_size=9).fix.changes == {"micro_batch_size": 3}
    assert diagnosed(GPU_ERROR, micro_batch_size=1).fix.changes == {"activation_checkpointing": True}
    Record(changes={"micro_batch_size": 4}).write(Path.cwd())
    assert diagnosed(GPU_ERROR, micro_batch_size=8).fix.changes == {"micro_batch_size": 2}


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_host_memory(allocate):
    assert cause_of(allocate) == "The machine ran out of memory."


def test_shared_memory_that_cannot_grow():
    def share():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            torch.zeros(2**20).share_memory_()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            for leftover in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):
                leftover.unlink()

    assert "shared memory" in cause_of(share)


def test_shared_memory_that_is_gone_when_touched():
    Path("bus.py").write_text(
        "import mmap, os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nfile = os.memfd_create('x')\n"
        "os.truncate(file, 4096)\nmemory = mmap.mmap(file, 4096)\nos.truncate(file, 0)\nmemory[0] = 1\n"
    )
    assert "ran out of shared memory" in repr(launch("bus.py").wait(180))


@pytest.mark.parametrize(
    "write", [lambda: Path("/dev/full").write_text("x"), lambda: torch.save(torch.zeros(2**16), "/dev/full")]
)
def test_a_full_disk(write):
    assert cause_of(write) == "The disk is full."


def test_a_collective_that_one_rank_never_joins(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), (0, 1)))
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.1)
    assert "gave up waiting" in cause_of(lambda: ranks[0].allreduce([torch.ones(1)], options).wait())


@pytest.mark.parametrize("compiler", ["/bin/false", "c++"])
def test_an_op_that_cannot_build(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    Path("op.cpp").write_text("#include <no_such_libaio.h>\n")
    name = f"op_{len(compiler)}"
    assert "could not build" in cause_of(lambda: cpp_extension.load(name, ["op.cpp"], build_directory="."))


@pytest.mark.slow
def test_deepspeeds_own_op_without_a_compiler():
    code = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
    tools = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"CXX": "/bin/false", "TORCH_EXTENSIONS_DIR": str(Path.cwd()), "PATH": tools}
    with Path("log").open("w") as output:
        subprocess.run([sys.executable, "-c", code], env=environment, stderr=output, check=False)
    found = diagnosed(log.first_exception(Path("log")), offload="nvme")
    assert ("could not build" in found.cause, found.fix.changes) == (True, {"offload": "all"})


def test_a_stale_build_lock_is_distinguished_from_other_hangs_and_removed(monkeypatch, toy, until):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(Path("builds").absolute()))
    lock, folder, error = Path("builds/cpu_adam/lock"), Path("runs/hung"), "HangError: No progress for 9 seconds."
    lock.parent.mkdir(parents=True)
    lock.touch()
    (folder / "stacks").mkdir(parents=True)
    (folder / "train.py").write_text(toy("short").read_text())
    Record(launched=time.time() + 0.1).write(folder)
    time.sleep(0.1)
    events.append(folder / "events.jsonl", "end", status="failed", error=error)
    assert "stacks/" in diagnose(folder, error).advice
    (builder := threading.Thread(target=file_baton.FileBaton(str(lock)).wait, daemon=True)).start()
    until(lambda: sys._current_frames()[builder.ident].f_code.co_name == "wait")
    (folder / "stacks/rank-1.txt").write_text("".join(traceback.format_stack(sys._current_frames()[builder.ident])))

    assert diagnose(folder, error).fix == Fix("Remove the lock and resume", "unlock")
    assert Run(apply_fix(folder.resolve())).status == "running"
    assert not lock.exists()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("name", "cause"), [("org/gated", "is gated"), ("org/x", "not be found"), ("/x/y", "not be")])
def test_a_gated_or_missing_model(monkeypatch, name, cause):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        try:
            assert cause in cause_of(lambda: transformers.AutoConfig.from_pretrained(name, token=False, cache_dir="."))
        finally:
            server.shutdown()


def test_the_fix_for_a_non_finite_loss_addresses_its_likeliest_cause():
    error = "FloatingPointError: The loss or its gradient is not finite."
    assert diagnosed(error, precision="fp16", learning_rate=3e-4).fix.changes == {"precision": "bf16"}
    assert diagnosed(error, precision="bf16", learning_rate=3e-4).fix.changes == {"learning_rate": 3e-5}
    assert diagnosed(error, precision="bf16", learning_rate=1e6).fix.title == "Relaunch with learning rate 5e-5"


@pytest.mark.slow
def test_a_real_run_whose_loss_overflows_is_relaunched_by_its_fix():
    run = launch(STARTER.replace(learning_rate=1e30, warmup=0, max_steps=5, max_rows=300)).wait(600)
    assert "no longer a finite number" in repr(run)
    relaunched = apply_fix(run.folder)
    assert json.loads((relaunched / "run.json").read_text())["settings"]["learning_rate"] == 5e-5


def test_an_unknown_error_is_shown_unchanged():
    assert str(diagnosed("KeyError: 'label'")) == "KeyError: 'label'"
