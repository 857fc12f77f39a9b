"""Record what a release writes, so that test_releases.py can hold every later release to it.

To add a release NAME:

1. Write tests/releases/NAME/program.py. Start from a copy of the last one, and add what is new in the public API.
2. With that release importable as `workbench`, on a machine without a GPU, run

       python tests/releases/make_release.py NAME

3. Commit the folder, and never change it again.

The release itself must pass the program, or nothing is recorded. All the data here is model-written.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import transformers
from placeholders import replace_in

import workbench
from workbench import Spec, launch

TIMEOUT = 900
STOP_AFTER_STEP = 6
VERDICTS = {"good": ["great", "lovely", "superb", "fine"], "bad": ["awful", "dull", "weak", "poor"]}
ANIMALS = {"cat": "chat", "dog": "chien", "hen": "poule", "cow": "vache"}
BYTE_TOKENS = {"vocab_size": 384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
COMMON = {
    "tokenizer": "bytes",
    "max_length": 32,
    "batch_size": 4,
    "devices": 1,
    # With these three, a machine with a GPU gets the same losses as the CPU that recorded them.
    "precision": "fp32",
    "dropout": 0.0,
    "compile": False,
    "final_checkpoint": False,  # The stopped run has a checkpoint.
}


def write_data():
    Path("data").mkdir()
    reviews = [
        f"a {word} {thing},{label}\n" for thing in ("film", "book") for label in VERDICTS for word in VERDICTS[label]
    ]
    Path("data/reviews.csv").write_text("review,label\n" + "".join(reviews))
    pairs = [json.dumps({"question": word, "answer": answer}) + "\n" for word, answer in ANIMALS.items()]
    Path("data/animals.jsonl").write_text("".join(pairs))


def write_base_models():
    """The weights are stored, so that nothing depends on how a later transformers initializes a model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    bert = transformers.BertConfig(intermediate_size=16, initializer_range=0.3, **sizes, **BYTE_TOKENS)
    transformers.BertModel(bert).save_pretrained("bases/bert")
    gpt2 = transformers.GPT2Config(n_embd=12, n_layer=1, n_head=2, n_positions=32, **BYTE_TOKENS)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained("bases/gpt2")


def run_to_the_end(spec, out):
    run = launch(spec, out=out).wait(TIMEOUT)
    assert run.status == "finished", repr(run)
    return run


def run_part_way(spec, out):
    """Steps take milliseconds, so the training process is paused while the request to stop reaches it."""
    run = launch(spec, out=out)
    events, script = run.folder / "events.jsonl", str(run.folder / "train.py")

    def wait_for(event, count):
        deadline = time.monotonic() + TIMEOUT
        while not events.exists() or events.read_text().count(f'"event": "{event}"') < count:
            assert time.monotonic() < deadline, repr(run)
            time.sleep(0.002)

    wait_for("phase", 1)
    launched = [process for process in psutil.process_iter(["cmdline"]) if script in (process.info["cmdline"] or [])]
    (rank,) = (process for process in launched if "LOCAL_RANK" in process.environ())
    wait_for("step", STOP_AFTER_STEP)
    rank.suspend()
    threading.Timer(5, rank.resume).start()
    run.stop()
    assert run.status == "stopped" and len(run.metrics) < spec.max_steps, repr(run)
    return run


def summary(run, inputs=None):
    facts = {"status": run.status, "losses": run.metrics["loss"].tolist()}
    return facts | ({"inputs": inputs, "predictions": run.predict(inputs).to_dict("list")} if inputs else {})


def make_runs():
    """Returns the content of expected.json."""
    reviews = Spec(train="data/reviews.csv", text="review", validation_share=0.25, **COMMON)
    job = reviews.replace(model="bases/gpt2", target="", learning_rate=0.01, max_steps=20, eval_every=4, keep_best=1)
    job.save("job.toml")
    classifier = reviews.replace(model="bases/bert", tuning="lora", lora_rank=2, learning_rate=0.03, max_steps=30)
    generator = Spec(model="bases/gpt2", train="data/animals.jsonl", validation_share=0, learning_rate=0.03, **COMMON)
    generator = generator.replace(max_steps=80, max_target_length=8, schedule="constant")
    return {
        "job_losses": run_to_the_end("job.toml", "unbroken").metrics["loss"].tolist(),
        "runs": {
            "stopped": summary(run_part_way(Spec.load("job.toml"), "runs/stopped")),
            "classifier": summary(
                run_to_the_end(classifier.replace(eval_every=15), "runs/classifier"),
                ["a great film", "a dull book", "a fine play", "a poor song"],
            ),
            "generator": summary(run_to_the_end(generator, "runs/generator"), list(ANIMALS)),
        },
    }


def store(workplace, release):
    """Copy the files, with placeholders in place of whatever names this machine."""
    placeholders = {
        str(workplace): "@FOLDER@",
        sys.prefix: "@ENVIRONMENT@",
        f'"{socket.gethostname()}"': '"@HOST@"',
    }
    private = [str(Path(workbench.__file__).parents[1]), sys.base_prefix, rf"\b{re.escape(socket.gethostname())}\b"]
    for name in ("job.toml", "expected.json", "data", "bases", "runs"):
        for source in filter(Path.is_file, [workplace / name, *(workplace / name).rglob("*")]):
            replace_in(source, placeholders)
            content = source.read_bytes()
            text = content.decode(errors="replace")
            assert not re.search("|".join([*private, re.escape(str(workplace))]), text), f"{source} names this machine."
            target = release / source.relative_to(workplace)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the name of the release, and of its folder")
    release = Path(__file__).resolve().with_name(parser.parse_args().name)
    if [path.name for path in release.glob("*")] != ["program.py"]:
        parser.error(f"{release} must hold program.py and nothing else.")
    with tempfile.TemporaryDirectory() as name:
        workplace = Path(name).resolve()
        os.chdir(workplace)
        os.environ.update(HF_DATASETS_CACHE=f"{workplace}/cache", WORKBENCH_QUEUE=f"{workplace}/queue")
        write_data()
        write_base_models()
        environment = os.environ | {"WORKBENCH_RUNS": f"{workplace}/program-runs"}
        subprocess.run([sys.executable, release / "program.py"], env=environment, check=True)
        Path("expected.json").write_text(json.dumps(make_runs(), indent=1) + "\n")
        store(workplace, release)


if __name__ == "__main__":
    main()
