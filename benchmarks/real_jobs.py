"""Pretrained models on real data, small enough for a CPU, each checked from outside the run.

    python benchmarks/real_jobs.py --data FOLDER [JOB ...]

FOLDER holds sst2/{train,dev}.tsv, wmt16_en_ro/{newsdev2016.en,newsdev2016.ro,val.json},
chat/dummy_conversation.json, preference/dpo_en_demo.json, wnut17/{wnut17train,emerging.dev}.conll and
goemotions/{dev.tsv,test.tsv,labels.txt}.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas
import sacrebleu
from plain_loops import label_sets_by_plain_loop, read_conll, read_emotions, tags_by_plain_loop
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score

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


def preferences(data: Path) -> str:
    pairs = pandas.read_json(data / "preference/dpo_en_demo.json")[:32]
    spec = Spec(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", train=pairs, test=pairs, validation_share=0, generate=False,
        tuning="lora", max_length=192, batch_size=8, epochs=3, learning_rate=2e-4,
    )  # fmt: skip
    run, score = train(spec)
    ranked = f"{score['reward_accuracy']:.0%} of its {score['rows']} training pairs ranked right"
    return f"loss {run.metrics.loss.iloc[0]:.3f} to {score['loss']:.3f}; {ranked}, margin {score['reward_margin']:.2f}"


def entities(data: Path) -> str:
    files = data / "wnut17/wnut17train.conll", data / "wnut17/emerging.dev.conll"
    spec = Spec(
        model="sentence-transformers/all-MiniLM-L6-v2", train=files[0], test=files[1], validation_share=0, epochs=2,
        batch_size=16, learning_rate=2e-4,
    )  # fmt: skip
    run, score = train(spec)
    rows, test = map(read_conll, files)
    true, written = [tags for _, tags in test], list(map(json.loads, written_predictions(run).prediction))

    def outside(predicted: list[list[str]]) -> str:
        return ", ".join(f"{getattr(seqeval, f'{key}_score')(true, predicted):.4f}" for key in keys)

    keys = "f1", "precision", "recall"
    return (
        f"{score['rows']} rows, entity F1, precision and recall {', '.join(f'{score[key]:.4f}' for key in keys)}; "
        f"seqeval on the written predictions {outside(written)}; "
        f"a plain loop {outside(tags_by_plain_loop(spec, rows, test))}"
    )


def emotions(data: Path) -> str:
    folder = data / "goemotions"
    spec = Spec(
        model="sentence-transformers/all-MiniLM-L6-v2", train=folder / "dev.tsv", test=folder / "test.tsv",
        label_names=folder / "labels.txt", validation_share=0, dropout=0, batch_size=16, learning_rate=2e-4,
    )  # fmt: skip
    run, score = train(spec)
    names = (folder / "labels.txt").read_text().split()
    rows, test = (read_emotions(folder / name, len(names)) for name in ("dev.tsv", "test.tsv"))
    written = [[name in json.loads(cell) for name in names] for cell in written_predictions(run).prediction]

    def outside(predicted: list[list[bool]]) -> str:
        true = [labels for _, labels in test]
        return ", ".join(f"{f1_score(true, predicted, average=kind):.4f}" for kind in ("micro", "macro"))

    return (
        f"{score['rows']} rows, micro and macro F1 {score['micro_f1']:.4f}, {score['macro_f1']:.4f}; "
        f"scikit-learn on the written predictions {outside(written)}; "
        f"a plain loop {outside(label_sets_by_plain_loop(spec, rows, test))}"
    )


def main() -> None:
    jobs = {job.__name__: job for job in (sentiment, fresh_process, translation, chat, preferences, entities, emotions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    for name in options.jobs:
        print(f"{name}: {jobs[name](options.data)}", flush=True)


if __name__ == "__main__":
    main()
