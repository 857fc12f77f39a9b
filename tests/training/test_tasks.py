"""Each task learns, and its metrics and predictions are what an outside check makes of them."""

import json
import shutil

import numpy as np
import pandas
import pytest
import sacrebleu
import torch
from support.jobs import load_as_the_card_says, read_csv, train_all, two_ranks
from support.tiny import make_rows, write_rows

from workbench import Run, Spec
from workbench.runs.predict import predict_to_file

ANSWERS = [{"q": "a", "a": "yes"}, {"q": "bbbb bb", "a": "no no never"}, {"q": "cc", "a": "=1+1"}]
CHATS = [
    {"messages": [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": row["a"]}]} for row in ANSWERS
]
SHARDED = ["answers", "chat", "seq2seq_fsdp", "seq2seq_zero3"]


@pytest.fixture(scope="module")
def results(tiny, rows_file, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tasks"), rows_file(24)
    shared = Spec(dropout=0, learning_rate=1e-2, batch_size=8, validation_share=0, precision="fp32", compile=False)
    table = shared.replace(model=tiny["bert"], train=rows, test=rows, text="text", max_steps=80, learning_rate=3e-3)
    pairs = write_rows(folder / "answers.jsonl", ANSWERS)
    answers = shared.replace(train=pairs, test=pairs, text="q", target="a", batch_size=4, max_steps=80, max_length=64)
    chats = write_rows(folder / "chats.jsonl", CHATS)
    (folder / "text.txt").write_text("".join(row["text"] + "\n" for row in make_rows(300)))
    alone = {
        "pair": table.replace(text=["text", "answer"], target="label", prompt="which:", logger="tensorboard"),
        "regression": table.replace(target="score", pooling="mean", logger="csv"),
        "decoder_classifier": table.replace(model=tiny["gpt2"], target="label", pooling="last", max_steps=2),
        "prefix_lm": shared.replace(
            model=tiny["mt5"], train=folder / "text.txt", max_length=24, max_target_length=16, validation_share=0.1
        ),
        "merged": answers.replace(model=tiny["llama"], task="causal_lm", tuning="lora", merge=True, max_steps=2),
    }
    for pooling in ("cls", "last"):
        alone[pooling] = table.replace(model=tiny["t5"], target="label", pooling=pooling, tuning="lora", max_steps=2)
    seq2seq = answers.replace(model=tiny["t5"], task="seq2seq", max_target_length=16)
    sharded = {
        "answers": answers.replace(model=tiny["gpt2"], task="causal_lm", strategy="zero2"),
        "chat": answers.replace(model=tiny["llama"], train=chats, test=chats, text=[], target=None, strategy="fsdp"),
        "seq2seq_fsdp": seq2seq.replace(strategy="fsdp"),
    }
    sharded = {name: spec.replace(devices=two_ranks(), micro_batch_size=2) for name, spec in sharded.items()}
    sharded["seq2seq_fsdp"] = sharded["seq2seq_fsdp"].replace(micro_batch_size=1)  # The ranks end at different times.
    results = train_all(folder, sharded, ranks=2, alone=alone)
    # ZeRO-3's steps are slow on a CPU, so it only adds one to a model that knows the answers.
    onward = {"model": results["seq2seq_fsdp"].model, "strategy": "zero3", "max_steps": 1, "learning_rate": 1e-6}
    return results | train_all(folder, {"seq2seq_zero3": sharded["seq2seq_fsdp"].replace(**onward)}, ranks=2)


def scored(result):
    metrics = json.loads((result.finished().folder / "test_metrics.json").read_text())["test"]
    return metrics, read_csv(result.folder / "predictions" / "test.csv")


@torch.no_grad()
def test_a_pair_classifier_learns_and_its_metrics_are_right(results):
    metrics, rows = scored(results["pair"])
    model, tokenizer = load_as_the_card_says(results["pair"].model)
    inputs = [tokenizer("which: " + row["text"], row["answer"], return_tensors="pt") for row in rows]
    chances = torch.cat([model(**row).logits for row in inputs]).softmax(1).numpy()
    truth, guesses = np.array([model.config.label2id[row["label"]] for row in rows]), chances.argmax(1)
    assert [model.config.id2label[guess] for guess in guesses] == [row["prediction"] for row in rows]
    f1 = [2 * ((truth == c) & (guesses == c)).sum() / ((truth == c).sum() + (guesses == c).sum()) for c in range(3)]
    areas = [(chances[truth == c, c][:, None] > chances[truth != c, c]).mean() for c in range(3)]
    expected = {"accuracy": (truth == guesses).mean(), "f1": np.mean(f1), "roc_auc": np.mean(areas)}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-2)
    assert metrics["accuracy"] > 0.6


def test_a_regressor_learns_and_its_metrics_are_right(results):
    metrics, rows = scored(results["regression"])
    frame = pandas.DataFrame(rows)[["score", "prediction"]].astype(float)
    assert metrics["rmse"] == pytest.approx(((frame.score - frame.prediction) ** 2).mean() ** 0.5, abs=1e-5)
    assert metrics["pearson"] == pytest.approx(frame.corr().iloc[0, 1], abs=1e-4)
    assert metrics["spearman"] == pytest.approx(frame.corr("spearman").iloc[0, 1], abs=1e-4)
    assert metrics["pearson"] > 0.8


@pytest.mark.parametrize(("name", "position"), [("cls", 0), ("last", -1), ("decoder_classifier", None)])
def test_pooling_reads_the_right_token_despite_padding(results, name, position):
    model, tokenizer = load_as_the_card_says(results[name].model)
    for row in scored(results[name])[1]:
        logits = model(**tokenizer(row["text"], return_tensors="pt")).logits[0]
        chances = (logits if position is None else logits[position]).softmax(0)
        assert chances.max().item() == pytest.approx(float(row["probability"]), abs=1e-4)
    assert not any("decoder" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize("name", SHARDED)
def test_learns_the_answers_and_stops_by_itself(results, name):
    metrics, rows = scored(results[name])
    assert [row["prediction"] for row in rows] == ["yes", "no no never", "'=1+1"]  # No spreadsheet runs the last.
    answers = [row["a"] for row in ANSWERS]
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, [answers]).score)
    assert metrics["perplexity"] == pytest.approx(np.exp(metrics["loss"]))


def test_prefix_lm_learns_plain_text(results):
    losses = results["prefix_lm"].series("loss")
    assert losses[-1] < 0.6 * losses[0]
    assert results["prefix_lm"].events("eval")[-1]["loss"] < 0.6 * losses[0]


def test_a_merged_adapter_is_a_whole_model(results):
    assert not (results["merged"].model / "adapter_config.json").exists()
    model, tokenizer = load_as_the_card_says(results["merged"].model)
    for row in scored(results["merged"])[1]:
        ids = tokenizer(row["q"] + "\n", add_special_tokens=False, return_tensors="pt").input_ids
        tokens = model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.size(1) :]
        assert tokenizer.decode(tokens[tokens < 384], skip_special_tokens=True).strip() == row["prediction"].lstrip("'")


def test_loggers_get_the_curves(results):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(next(results["pair"].folder.rglob("events.out.*")))).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(results["pair"].series("loss"))
    table = pandas.read_csv(next(results["regression"].folder.rglob("metrics.csv")))
    assert list(table["train/loss"].dropna()) == pytest.approx(results["regression"].series("loss"))


def test_a_fresh_process_predicts_what_the_run_did(results):
    rows = scored(results["last"])[1]
    predicted = Run(results["last"].folder).predict(pandas.DataFrame(make_rows(24)))
    assert list(predicted.prediction) == [row["prediction"] for row in rows]
    assert list(predicted.probability) == pytest.approx([float(row["probability"]) for row in rows], abs=1e-5)


def test_a_chat_model_answers_typed_texts_also_with_the_record_of_format_1(results, tmp_path):
    record = shutil.copytree(results["chat"].folder, tmp_path / "run") / "model" / "inputs.json"
    newer = ("chat_template", "stop_tokens", "revisions", "multimodal", "target")
    inputs = {key: value for key, value in json.loads(record.read_text()).items() if key not in newer}
    record.write_text(json.dumps(inputs | {"format": 1}))
    assert list(Run(tmp_path / "run").predict(["cc", "a"]).prediction) == ["=1+1", "yes"]


def test_a_file_gives_one_prediction_a_row(results, tmp_path):
    (tmp_path / "in.csv").write_text("id;Q\n1;cc\n2;\n3;a\n")
    predict_to_file(results["seq2seq_zero3"].folder, tmp_path / "in.csv", tmp_path / "out.csv")
    predictions = [row["prediction"] for row in read_csv(tmp_path / "out.csv")]
    assert (len(predictions), predictions[0], predictions[2]) == (3, "'=1+1", "yes")
