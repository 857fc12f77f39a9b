"""The exported script beside other trainers: the same device, model, rows, dropout and batch.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--peers [PEER ...]] [--small]

FOLDER holds tinyshakespeare/input.txt, alpaca/alpaca_en_demo.json, preference/dpo_en_demo.json and pawsx/dev-en.tsv.
Every run of the script starts with an empty compile cache. Runs load and compile side by side as far as memory allows,
and all others are paused while one is timed. Memory is given as planned/measured, in GiB.

The peers liger and trl need liger-kernel. TRL_PYTHON and UNSLOTH_PYTHON may name the Python in which each is installed.
"""

import argparse
from dataclasses import replace
from functools import partial

from harness import Case, Cases, chosen_names, name_or_path, new_parser, run_cases
from random_models import saved_model
from speed_peers import TUNERS, run_trainer, run_tuner
from speed_report import report_speed
from speed_workloads import ON_DISK, PAIR_TOKENIZER, Workload, shrunk, tuning_workloads, workloads
from trials import Probe, run_trial

from workbench.spec import with_settings


def run_script(options: argparse.Namespace, name: str, work: Workload, case: Case) -> None:
    spec, checkpoint, saves = work.spec, name in options.checkpoint, name in options.save
    if work.on_disk:
        spec = spec.replace(model=saved_model(case, work.on_disk, ON_DISK[work.on_disk], options.small))
    if spec.tuning == "full" and (checkpoint or saves):
        case.take_disk()
    probe = Probe(
        work.steps, work.warm_up, profile=options.profile is not None, checkpoint=checkpoint, saves=saves,
        draws_on_device=not work.on_disk, launch=options.launch if work.on_disk and spec.tuning != "full" else "",
    )  # fmt: skip
    report_speed(case, run_trial(case, spec, probe), options.profile or 0)


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Cases]:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("workloads", nargs="*")
    add("--peers", nargs="*", help="only these: trl, trl-dpo, unsloth, or variants of Trainer")
    add("--only-peers", action="store_true", help="leave the script out")
    add("--rehearse", action="store_true", help="only see that trl and unsloth run, on a model of two layers")
    add("--peer-rows", nargs="+", type=int, help="these micro-batches, in place of each Trainer's own")
    add("--pair-tokenizer", type=name_or_path, default=PAIR_TOKENIZER)
    add("--deepspeed-config", type=name_or_path, help="for the deepspeed peer, which is left out without it")
    add("--profile", type=int, nargs="?", const=10, metavar="KERNELS", help="profile a step, and list so many kernels")
    add("--checkpoint", nargs="+", default=[], metavar="WORKLOAD", help="time a checkpoint of these")
    add("--save", nargs="+", default=[], metavar="WORKLOAD", help="let these save their model")
    add("--launch", choices=["shared", "alone"], default="shared", help="whether others go on while a launch is timed")
    options = parser.parse_args(arguments)
    if not options.data:
        parser.error("Give --data.")
    known = tuning_workloads(options.data, options.tokenizer) | workloads(options.data, options.pair_tokenizer)
    ours: Cases = {}
    peers: Cases = {}
    for name in chosen_names(parser, options.workloads, known):
        work = known[name]
        if options.small:
            work = replace(work, spec=shrunk(work.spec), steps=5, warm_up=2)
        work = replace(work, spec=with_settings(work.spec.replace(devices=1), options.set))
        if not options.only_peers:
            ours[" ".join([name, *options.set])] = partial(run_script, options, name, work)
        for peer in work.peers:
            if (options.peers is None or peer in options.peers) and (peer != "deepspeed" or options.deepspeed_config):
                peers[f"{name} {peer}"] = partial(run_tuner if peer in TUNERS else run_trainer, options, work, peer)
    return options, ours | peers


if __name__ == "__main__":
    run_cases(*parse())
