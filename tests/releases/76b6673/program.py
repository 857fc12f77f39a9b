"""A user's program, written against the public API and the commands of the release recorded at 76b6673.

Every later release must run it unchanged. Run it in a folder that has data/ and bases/.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

from workbench import Run, Spec, Workbench, export, launch, list_runs, plan, sweep

TIMEOUT = 900


def command(*arguments, exit_code=0):
    done = subprocess.run([sys.executable, "-m", "workbench", *arguments], capture_output=True, text=True)
    assert done.returncode == exit_code, (arguments, done.stdout, done.stderr)
    return done.stdout


def same_losses(first, second):
    pairs = zip(first.metrics["loss"], second.metrics["loss"], strict=True)
    return all(math.isclose(one, other, abs_tol=1e-4) for one, other in pairs)


# Specs
spec = Spec(
    model=str(Path("bases/bert").absolute()),
    tokenizer="bytes",
    train=str(Path("data/reviews.csv").absolute()),
    validation_share=0.25,
    max_length=32,
    dropout=0.0,
    devices=1,
    precision="fp32",
    compile=False,
    batch_size=4,
    learning_rate=0.01,
    max_steps=3,
)
spec.save("saved.toml")
assert Spec.load("saved.toml") == spec
assert (spec.replace(seed=7).seed, spec.seed) == (7, 0)
try:
    Spec(no_such_key=1)
except ValueError as error:
    assert "no_such_key" in str(error)
else:
    raise AssertionError("An unknown key must be an error.")

# Plans
planned = plan(spec)
assert planned.fits and str(planned)
assert (planned.spec.task, planned.spec.text, planned.spec.target) == ("classification", ["review"], "label")
assert {"weights", "gradients", "optimizer", "activations", "buffers", "peak", "needed"} <= planned.memory.keys()
assert not [problem for problem in planned.problems if problem.severity == "error"]

printed = json.loads(command("plan", "saved.toml", "--set", "max_steps=5", "--json"))
assert printed.keys() == planned.to_dict().keys()
assert (printed["fits"], printed["total_steps"], printed["train_rows"], printed["world_size"]) == (True, 5, 12, 1)
assert printed["parameters"] == printed["trainable_parameters"] > 0 and printed["spec"]["max_steps"] == 5
assert {"steps_per_epoch", "reason", "problems", "memory", "capacity", "host_memory", "disk"} <= printed.keys()
assert {"estimated_tokens_per_second", "strategies"} <= printed.keys()
command("plan", "saved.toml", "--set", "no_such_key=1", exit_code=2)

# A run from Python
run = launch(spec)
assert run.wait(timeout=TIMEOUT) is run and run.status == "finished", repr(run)
assert list(run.metrics["step"]) == [1, 2, 3]
assert {"loss", "grad_norm", "learning_rate", "tokens_per_second", "seconds"} <= set(run.metrics.columns)
for name in ("train.py", "spec.toml", "run.json", "events.jsonl", "output.log", "model/config.json"):
    assert (run.folder / name).is_file(), name
events = [json.loads(line) for line in (run.folder / "events.jsonl").read_text().splitlines()]
assert {"start", "step", "eval", "end"} <= {event["event"] for event in events}
assert "accuracy" in next(event for event in events if event["event"] == "eval")
assert list_runs()[0] == Run(run.folder.name) == Run(run.folder) == run
assert run.resume().status == "finished"

# The exported script, run from the command line
export(spec, "exported.py")
command("run", "exported.py", "--out", "from-script")
assert same_losses(Run("from-script"), run)
assert run.folder.name in command("ls")
assert command("logs", run.folder.name).strip()
command("watch", run.folder.name)
command("predict", run.folder.name, "data/reviews.csv", "-o", "predictions.csv")
header, *rows = Path("predictions.csv").read_text(encoding="utf-8-sig").splitlines()
assert header.split(",")[:3] == ["review", "prediction", "probability"] and len(rows) == 16  # It may gain columns.

# After training
last_scores = [event for event in events if event["event"] == "eval"][-1]
assert math.isclose(run.evaluate()["loss"], last_scores["loss"], abs_tol=1e-4)
assert json.loads(command("evaluate", run.folder.name, "data/reviews.csv", "--json"))["rows"] == 16
rows = [json.loads(line) for line in command("rows", run.folder.name, "1", "--json").splitlines()]
assert [row["review"] for row in rows] == list(run.rows(1)["review"]) and len(rows) == 4
forked = run.fork(max_steps=4).wait(timeout=TIMEOUT)
assert forked.status == "finished" and list(forked.metrics["step"])[-1] == 4, repr(forked)
command("fork", run.folder.name, "--set", "max_steps=4", "--out", "forked")
assert same_losses(Run("forked"), forked)

# A model that answers
answering = spec.replace(
    model=str(Path("bases/gpt2").absolute()),
    train=str(Path("data/animals.jsonl").absolute()),
    validation_share=0,
    max_target_length=8,
    tuning="lora",
    lora_targets=["c_attn"],
    lora_dropout=0.0,
    lora_variant="rslora",
    chat_template=False,
    optimizer="adamw",
    packing="auto",
)
answering.save("answering.toml")
examples = plan(answering).examples()
assert "cat" in examples[0]["text"] and "chat" in examples[0]["trained"][0] and "cat" not in examples[0]["trained"][0]
assert [json.loads(line) for line in command("examples", "answering.toml", "--rows", "2", "--json").splitlines()] == examples[:2]
tuned = launch(answering).wait(timeout=TIMEOUT)
assert isinstance(tuned.chat([{"role": "user", "content": "cat"}]), str)
shipment = tuned.ship("merged", "merged")
assert shipment.passed and Path(shipment.location, "config.json").is_file(), shipment
command("ship", tuned.folder.name, "--to", "merged", "-o", "merged-again")
for task in ("preference", "multi_label", "token_classification"):
    assert Spec(task=task, dpo_beta=0.1, class_weights="balanced").task == task

# A sweep, in which DDP with offload cannot work
runs = sweep(spec.replace(strategy="ddp"), {"offload": ["none", "all"]}).wait(timeout=TIMEOUT)
assert (len(runs), runs[0].status, runs[1].status) == (2, "finished", "failed")
assert same_losses(runs[0], run) and runs[0].folder.name == f"{runs.name}.1"
assert {"status", "offload", "validation accuracy"} <= set(runs.table.columns)

# The widget
widget = Workbench(spec)
assert widget.spec == spec
widget.spec = spec.replace(seed=7)
assert widget.spec.seed == 7

print("The program ran to its end.")
