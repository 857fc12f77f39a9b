"""The planner's predictions beside the peaks measured on an H100.

python benchmarks/memory.py                           the tables, from memory_h100.json; needs no GPU
python benchmarks/memory.py --measure [WORD ...]      train the set-ups that are named, or else not yet measured
python benchmarks/memory.py --targets [NAME ...] --data FOLDER      train large models as for small machines

A WORD is a table (calibration, held-out or packed), or part of a set-up's name. Memory is given as planned/measured, in
GiB, and the measured host memory leaves mapped files out. FOLDER is that of speed.py.
"""

import argparse
import json
import statistics
import tempfile
import threading
from functools import partial
from pathlib import Path

from harness import Case, Cases, chosen_names, new_parser, run_cases
from memory_setups import LLAMA, TABLES, Row, name_of, save_llama, spec_of, write_data
from memory_targets import measure_target, targets
from random_models import saved_model
from speed_report import memory_line
from trials import Probe, run_trial

from workbench import plan
from workbench.hardware import GIB
from workbench.spec import with_settings

MEASURED = Path(__file__).with_name("memory_h100.json")
Peaks = dict[str, int]  # Bytes: allocated by torch; held on the GPU, with slack and context; resident on the host.
KEPT = ("allocated", "held", "host", "host_unmapped")
writing = threading.Lock()


def remember(peaks: dict[str, Peaks]) -> None:
    with writing:
        measured = json.loads(MEASURED.read_text()) | {name: {key: peaks[name][key] for key in KEPT} for name in peaks}
        lines = [f"  {json.dumps({name: seen}, ensure_ascii=False)[1:-1]}" for name, seen in sorted(measured.items())]
        MEASURED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def measure(options: argparse.Namespace, row: Row, case: Case) -> None:
    write_data(case.folder)
    if row[0] == "Llama 3.2 1B":
        (case.folder / "llama").symlink_to(saved_model(case, "llama-1b", LLAMA, options.small))
    earlier = json.loads(MEASURED.read_text()).get(case.name, {}).get("held")
    spec, threads = with_settings(spec_of(row, case.folder), options.set), {"OMP_NUM_THREADS": "2"}
    threads["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
    trial = run_trial(case, spec, Probe(spec.max_steps or 3, saves=True), earlier and earlier + GIB, **threads)
    if case.machine.gpu and not (options.small or options.set):
        remember({case.name: trial.memory})
    line = memory_line(trial) + "".join(f"; {note[:80]}" for note in trial.notes)
    case.report(line, planned=trial.planned, measured=trial.memory, seconds=trial.counted[-1]["after"])


def predict(row: Row, folder: Path) -> Peaks:
    fit = plan(spec_of(row, folder).replace(gpu="H100")).fit
    assert fit
    return {"allocated": fit.device.peak, "held": fit.device.needed, "host": fit.host.peak}


def print_table(title: str, rows: list[Row], measured: dict[str, Peaks], folder: Path) -> None:
    print(f"\n{title}\n")
    shape = "Micro-batch size × tokens × accumulation steps"
    print(f"| Model | Strategy | {shape} | Also | Peak, GiB | Error | On the GPU, GiB | Host, GiB |")
    print("|---" * 8 + "|")
    errors = []
    for row in (row for row in rows if name_of(row) in measured):
        seen = measured[name_of(row)]
        predicted = predict(row, folder)
        pairs = {key: f"{predicted[key] / GIB:.2f} / {seen[key] / GIB:.2f}" if key in seen else "" for key in predicted}
        errors.append(predicted["allocated"] / seen["allocated"] - 1)
        print(f"| {name_of(row)} | {pairs['allocated']} | {errors[-1]:+.1%} | {pairs['held']} | {pairs['host']} |")
    sizes = list(map(abs, errors))
    summary = f" Median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}." if sizes else ""
    print(f"\n{len(sizes)} of {len(rows)} measured.{summary}")


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Cases]:
    parser = new_parser(__doc__)
    parser.add_argument("--measure", nargs="*", metavar="WORD")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help="leave these set-ups out")
    parser.add_argument("--targets", nargs="*", metavar="NAME")
    parser.add_argument(
        "--take", type=Path, help="first copy the set-ups' peaks from the --out file of a run elsewhere"
    )
    parser.add_argument("--only", choices=[*TABLES, "none"], help="which table to print")
    options, measured = parser.parse_args(arguments), json.loads(MEASURED.read_text())
    cases: Cases = {}
    if options.targets is not None:
        known = targets(options.data or parser.error("The targets need --data."), options.tokenizer)
        for name in chosen_names(parser, options.targets, known):
            cases[" ".join([name, *options.set])] = partial(measure_target, options, known[name])
    if options.measure is not None:
        rows = [(table, row) for table in reversed(TABLES) for row in TABLES[table]]
        for table, row in sorted(rows, key=lambda pair: not pair[1][-1].get("compile")):  # The slowest first.
            name = name_of(row)
            named, skipped = (
                any(word == table or word in name for word in words) for words in (options.measure, options.skip)
            )
            if (named or not (options.measure or name in measured)) and not skipped:
                cases[name] = partial(measure, options, row)
    return options, cases


def main() -> None:
    options, cases = parse()
    if options.measure is not None or options.targets is not None:
        run_cases(options, cases)
    if options.take:
        names = {name_of(row) for rows in TABLES.values() for row in rows}
        results = map(json.loads, options.take.read_text().splitlines())
        remember({one["name"]: one["measured"] for one in results if one["name"] in names and "measured" in one})
    with tempfile.TemporaryDirectory() as scratch:
        folder, measured = Path(scratch), json.loads(MEASURED.read_text())
        write_data(folder)
        save_llama(folder, with_weights=False)
        for table, rows in TABLES.items():
            if options.only in (None, table):
                print_table(f"{table.capitalize()} set-ups, as predicted / measured:", rows, measured, folder)


if __name__ == "__main__":
    main()
