"""Pretrained models on real data, small enough for a CPU, each checked from outside the run.

    python benchmarks/real_jobs.py --data FOLDER [JOB ...]

FOLDER holds sst2/{train,dev}.tsv, wmt16_en_ro/{newsdev2016.en,newsdev2016.ro,val.json} and
chat/dummy_conversation.json.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas
import sacrebleu

from workbench import Run, Spec, launch


def train(spec: Spec) -> tuple[Run, dict[str, Any]]:
    """The run and its last evaluation."""
    run = launch(spec).wait()
    if run.status != "finished":
        raise SystemExit(repr(run))
    events = map(json.loads, (run.folder / "events.jsonl").read_text().splitlines())
    return run, [event for event in events if event["event"] == "eval"][-1]


def written_predictions(run: Run) -> pandas.DataFrame:
    return pandas.read_csv(run.folder / "predictions/test.csv", dtype=str, keep_default_na=False)


def sentiment(data: Path) -> str:
    spec = Spec(
        model="sentence-transformers/all-MiniLM-L6-v2", train=data / "sst2/train.tsv", validation=data / "sst2/dev.tsv",
        max_rows=2400, batch_size=24, learning_rate=1e-4, devices=3,
    )  # fmt: skip
    score = train(spec)[1]
    return f"{score['rows']} rows, accuracy {score['accuracy']:.3f}"


def fresh_process(data: Path) -> str:
    dev = data / "sst2/dev.tsv"
    spec = Spec(
        model="google/flan-t5-small", train=data / "sst2/train.tsv", test=dev, validation_share=0, max_rows=960,
        batch_size=32, learning_rate=2e-3, tuning="lora_norm", strategy="zero3", offload="all", devices=2,
    )  # fmt: skip
    run, score = train(spec)
    own, fresh = written_predictions(run), run.predict(dev)
    gap = (own.probability.astype(float) - fresh.probability).abs().max()
    same = (own.prediction == fresh.prediction).sum()
    return f"accuracy {score['accuracy']:.3f}; {same} of {len(own)} predictions equal, probabilities within {gap:.0e}"


def translation(data: Path) -> str:
    folder = data / "wmt16_en_ro"
    rows = pandas.read_json(folder / "val.json", lines=True).translation
    spec = Spec(
        model="google-t5/t5-small", train=[folder / "newsdev2016.en", folder / "newsdev2016.ro"],
        test=pandas.DataFrame(list(rows)).rename(columns={"en": "source", "ro": "target"}), validation_share=0,
        prompt="translate English to Romanian:", max_length=128, max_steps=10, strategy="fsdp", devices=2,
    )  # fmt: skip
    run, score = train(spec)
    written = written_predictions(run)
    outside = sacrebleu.corpus_bleu(list(written.prediction), [[row["ro"] for row in rows]]).score
    return f"{score['rows']} rows, BLEU {score['bleu']:.4f}; sacrebleu on the written predictions {outside:.4f}"


def chat(data: Path) -> str:
    spec = Spec(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", train=data / "chat/dummy_conversation.json", max_length=256,
        max_target_length=100, batch_size=8, learning_rate=2e-4, max_steps=30,
    )  # fmt: skip
    run, score = train(spec)
    answers = run.predict(["Who are you?", "Have a nice day!", "Are you ChatGPT?"]).prediction
    return f"loss {run.metrics.loss.iloc[0]:.2f} at first, {score['loss']:.2f} held out; answers {list(answers)}"


def main() -> None:
    jobs = {job.__name__: job for job in (sentiment, fresh_process, translation, chat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    for name in options.jobs:
        print(f"{name}: {jobs[name](options.data)}", flush=True)


if __name__ == "__main__":
    main()
