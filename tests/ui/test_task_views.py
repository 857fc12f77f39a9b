"""What the screens show of preferences, label sets and tags."""

import json
from pathlib import Path

import pytest
from support.jobs import read_csv, train_all
from support.tiny import write_rows

from workbench import Run, Spec, plan
from workbench.results import scoring
from workbench.results.served import Served
from workbench.runs import predict
from workbench.runs.analysis.summary import describe_step
from workbench.ui.feed import Feed
from workbench.ui.results import prediction
from workbench.ui.setup.applicable import APPLIES
from workbench.ui.setup.plan_view import plan_view


def view_of(**settings):
    spec = Spec(**settings)
    view = plan_view(spec, plan(spec))
    assert view["ready"], view["problems"]
    roles = dict(zip(view["data"]["columns"], view["data"]["roles"], strict=True))
    return view, roles, APPLIES.keys() - view["unused"]["keys"]


def test_pairs_show_their_two_answers_and_only_their_own_settings(tiny):
    view, roles, keys = view_of(model=tiny["llama"], train="sample:replies")
    assert roles == {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
    assert keys == {"rejected", "dpo_beta", "sample_answers"}
    assert view["settled"]["rejected"]["text"] == "rejected"
    assert {"perplexity", "f1"} <= set(view["unused"]["metrics"])
    assert not {"loss", "reward_accuracy", "reward_margin"} & set(view["unused"]["metrics"])


def test_columns_of_0_and_1_are_shown_as_labels(tiny):
    Path("rows.csv").write_text("text,red,blue\n" + "".join(f"row {n},{n % 2},{int(n % 3 > 0)}\n" for n in range(30)))
    view, roles, keys = view_of(model=tiny["bert"], train="rows.csv", validation_share=0)
    assert roles == {"text": "text", "red": "label", "blue": "label"}
    assert keys == {"class_weights", "pooling", "label_columns", "label_separator", "label_names"}
    assert (view["settled"]["label_columns"]["text"], "target" in view["settled"]) == ("red, blue", False)
    assert dict(view["data"]["labels"]) == {"red": 15, "blue": 20}


def test_tags_are_counted_by_the_word(tiny):
    view, roles, keys = view_of(model=tiny["bert"], train="sample:entities", max_length=32)
    assert (list(roles.values()), keys) == (["words", "tags"], {"class_weights", "label_names"})
    assert view["data"]["labels_title"] == "Words with each tag"
    assert view["data"]["lengths"]["summary"].endswith("A row of more than 32 is split into pieces.")


@pytest.mark.parametrize(
    ("metrics", "titles"),
    [
        ({"reward_accuracy": 0.75, "reward_margin": 0.5}, ["Share of pairs ranked right", "Reward margin"]),
        ({"micro_f1": 0.75, "macro_f1": 0.5}, ["Micro F1", "Macro F1"]),
        ({"f1": 0.75, "precision": 0.5, "recall": 1.0, "accuracy": 0.9}, ["F1", "Precision", "Recall"]),
    ],
)
def test_the_tasks_metrics_have_charts_and_columns(metrics, titles):
    events = [
        {"event": "start", "step": 0, "precision": "fp32"},
        {"event": "step", "step": 1, "loss": 1.0},
        {"event": "eval", "step": 1, "split": "validation", "rows": 4, "loss": 1.0, **metrics},
    ]
    Path("events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    charts = Feed(Path.cwd()).update().plots()["custom"]
    assert [chart["title"] for chart in charts] == titles
    assert charts[0]["validation"] == {"x": [1], "y": [0.75]}
    assert Run(".").metrics[f"validation {charts[1]['name']}"].tolist() == [0.5]


def test_the_terminal_gives_a_steps_rewards():
    step = {"loss": 0.5, "reward_accuracy": 0.75, "reward_margin": 0.25}
    assert describe_step(step) == "loss 0.5000, 75% of pairs ranked right, margin 0.250"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    words = [{"tokens": ["@a", "met", "Zoë"], "tags": ["O", "O", "B-PER"]}, {"tokens": ["Zoë"], "tags": ["B-PER"]}]
    sets = [{"text": "aaaa", "labels": ["<b>a", "z"]}, {"text": "bb", "labels": ["b"]}]
    spec = Spec(
        model=tiny["bert"], validation_share=0, batch_size=4, max_steps=40, learning_rate=1e-2, dropout=0,
        precision="fp32", compile=False,
    )  # fmt: skip
    files = {
        name: write_rows(folder / f"{name}.jsonl", rows * 2) for name, rows in {"tags": words, "sets": sets}.items()
    }
    return train_all(folder, {name: spec.replace(train=file) for name, file in files.items()})


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each model the start of a process of its own."""
    monkeypatch.setattr(predict, "call", lambda subject, _, *arguments: scoring.predict(Served(subject), *arguments))


@pytest.mark.slow
def test_a_files_spans_are_marked_in_its_texts(trained, in_this_process):
    write_rows(Path("raw.jsonl"), [{"tokens": "@a met Zoë"}, {"tokens": "Zoë"}])
    table = prediction.for_file(trained["tags"].finished().folder, "raw.jsonl")
    assert read_csv(Path("raw-predictions.csv"))[0]["tokens"] == "'@a met Zoë"
    shown = [[(part["text"], part.get("label")) for part in row[0]["parts"] if part["text"]] for row in table["rows"]]
    assert shown == [[("@a met ", None), ("Zoë", "PER")], [("Zoë", "PER")]]


@pytest.mark.slow
def test_a_typed_text_gets_its_labels_and_every_probability(trained, in_this_process):
    table = prediction.for_text(trained["sets"].finished().folder, {"text": "aaaa"})
    ((text, labels, chances),) = table["rows"]
    assert (text, labels, len(chances["bars"])) == ("aaaa", "<b>a, z", 3)
    assert chances["bars"][1][1] > 0.5 > chances["bars"][2][1] and chances["bars"][2][0] == "b"
