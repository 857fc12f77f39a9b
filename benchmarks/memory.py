"""The planner's predictions beside the peaks measured on an H100.

python benchmarks/memory.py                        the table, from memory_h100.json; needs no GPU
python benchmarks/memory.py --measure [WORD ...]   first train the set-ups that are named, or else not yet measured
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from memory_setups import CALIBRATION, HELD_OUT, Row, name_of, save_llama, spec_of, write_data

from workbench import export, plan

MEASURED = Path(__file__).with_name("memory_h100.json")
GIB = 2**30
Peaks = dict[str, int]  # Bytes: allocated by torch; held on the GPU, with slack and context; resident on the host.


def measure(row: Row, folder: Path) -> Peaks | None:
    spec = spec_of(row, folder)
    script = export(spec, Path(tempfile.mkdtemp(dir=folder), "train.py"))
    count = len(spec.devices) if isinstance(spec.devices, list) else 1
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={count}", str(Path(__file__).with_name("memory_probe.py")), str(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    ranks = [json.loads(file.read_text()) for file in script.parent.glob("peaks-*.json")]
    error = "".join(file.read_text() for file in script.parent.glob("error.txt")) or done.stderr[-6000:]
    shutil.rmtree(script.parent)
    if done.returncode:
        print(f"{name_of(row)} failed:\n{error}", file=sys.stderr)
        return None
    return {
        "allocated": max(rank["allocated"] for rank in ranks),
        "held": max(rank["reserved"] + rank["context"] + rank["driver"] for rank in ranks),
        "host": sum(rank["host"] for rank in ranks),
    }


def predict(row: Row, folder: Path) -> Peaks:
    planned = plan(spec_of(row, folder).replace(gpu="H100")).to_dict()
    memory = planned["memory"]
    return {"allocated": memory["peak"], "held": memory["needed"], "host": planned["host_memory"]["peak"]}


def print_table(title: str, rows: list[Row], measured: dict[str, Peaks], folder: Path) -> None:
    print(f"\n{title}\n")
    shape = "Micro-batch size × tokens × accumulation steps"
    print(f"| Model | Strategy | {shape} | Also | Peak, GiB | Error | On the GPU, GiB | Host, GiB |")
    print("|---" * 8 + "|")
    errors = []
    for row in (row for row in rows if name_of(row) in measured):
        seen, predicted = measured[name_of(row)], predict(row, folder)
        pairs = {key: f"{predicted[key] / GIB:.2f} / {seen[key] / GIB:.2f}" if key in seen else "" for key in predicted}
        errors.append(predicted["allocated"] / seen["allocated"] - 1)
        print(f"| {name_of(row)} | {pairs['allocated']} | {errors[-1]:+.1%} | {pairs['held']} | {pairs['host']} |")
    sizes = list(map(abs, errors))
    print(
        f"\n{len(sizes)} of {len(rows)} measured. Median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", nargs="*", metavar="WORD", help="parts of the set-ups' names")
    parser.add_argument("--jobs", type=int, default=1, help="set-ups to train at once; each takes up to 15 GiB")
    parser.add_argument("--only", choices=["calibration", "held-out", "none"], help="which table to print")
    options = parser.parse_args()
    measured = json.loads(MEASURED.read_text())
    wanted = [
        row
        for row in (CALIBRATION + HELD_OUT) * (options.measure is not None)
        if any(word in name_of(row) for word in options.measure) or not (options.measure or name_of(row) in measured)
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = Path(scratch)
        write_data(folder)
        save_llama(folder, with_weights=any("Llama" in row[0] for row in wanted))
        for row, peaks in zip(wanted, pool.map(lambda row: measure(row, folder), wanted), strict=True):
            measured |= {name_of(row): peaks} if peaks else {}
            lines = [
                f"  {json.dumps({name: seen}, ensure_ascii=False)[1:-1]}" for name, seen in sorted(measured.items())
            ]
            MEASURED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for title, rows in (("Calibration", CALIBRATION), ("Held-out", HELD_OUT)):
            if options.only in (None, title.lower()):
                print_table(f"{title} set-ups, as predicted / measured:", rows, measured, folder)


if __name__ == "__main__":
    main()
