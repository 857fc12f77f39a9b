"""A checkpoint that is already a classifier keeps its classes by name."""

import pytest
import torch
import transformers as tf
from support.jobs import load_as_the_card_says, read_csv, train_all
from support.tiny import BLOCKS, make_rows, write_rows

from workbench import Run, Spec
from workbench.data.facts import DataFacts, Split
from workbench.models.facts import TrainedHead
from workbench.planning.rules.classes import settle_classes
from workbench.script.job import Job

CLASSES = ["yes", "no", "maybe"]
UNNAMED = ["LABEL_0", "LABEL_1", "LABEL_2"]
TEXTS = [row["text"][:20] for row in make_rows(8)]
# The checkpoint, the data's labels, and the settings.
CASES = {
    "same": ("bert", ["maybe", "no", "yes"], {}),
    "fewer": ("roberta", ["maybe", "YES"], {}),
    "more": ("distilbert", ["a", "maybe", "no", "yes"], {"tuning": "lora", "merge": True}),
    "swapped": ("llama", ["a", "maybe", "no"], {"tuning": "lora"}),
    "others": ("bert", ["a", "b", "c"], {}),
}


def settled(labels, classes, pooling="auto"):
    data = DataFacts(
        "classification", "labels", ["text"], "label", Split("", {}, 1), None, {}, [], [], dict.fromkeys(labels, 1), []
    )
    problems = []
    job = settle_classes(Job(Spec(), data), TrainedHead(classes, pooling), problems)
    return list(job.data.label_counts), job.kept_classes, " ".join(problem.message for problem in problems)


@pytest.mark.parametrize(
    ("labels", "classes", "order", "kept", "said"),
    [
        (["maybe", "no", "yes"], CLASSES, CLASSES, None, "kept: 'yes', 'no', 'maybe'."),
        (["maybe", "yes"], CLASSES, ["yes", "maybe"], {"yes": 0, "maybe": 2}, "dropped: 'no'."),
        (["a", "no"], CLASSES, ["no", "a"], {"no": 1}, "start fresh: 'a'."),
        (["No", "no", "Not sure"], ["NOT_SURE", "no"], ["Not sure", "no", "No"], {"Not sure": 0, "no": 1}, "'No'"),
        (["C", "C++"], ["C++", "C#"], ["C++", "C"], {"C++": 0}, "dropped: 'C#'."),
        (["a", "b", "c"], CLASSES, ["a", "b", "c"], {}, "so all start fresh"),
        (["a", "b", "c"], UNNAMED, ["a", "b", "c"], {}, "name them in model_overrides"),
        (["0", "1", "2"], CLASSES, ["0", "1", "2"], None, "0 is 'yes', 1 is 'no', 2 is 'maybe'"),
        (["1", "2"], ["1 star", "2 stars"], ["1", "2"], None, "1 is '1 star'"),
        (["0", "1"], ["1", "0"], ["1", "0"], None, "kept: '1', '0'."),
        (["0", "2"], UNNAMED, ["0", "2"], {"0": 0, "2": 2}, "dropped: 'LABEL_1'."),
        (["0", "1"], CLASSES, ["0", "1"], {}, "so all start fresh"),
        (["no", "yes"], ["LABEL_0"], ["no", "yes"], {}, "for another task"),
    ],
)
def test_classes_are_matched_and_the_plan_says_how(labels, classes, order, kept, said):
    found = settled(labels, classes)
    assert found[:2] == (order, kept)
    assert said in found[2]


def test_a_head_that_labels_each_token_is_not_kept():
    assert settled(["no", "yes"], ["yes", "no"], pooling=None)[1] == {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By case: the checkpoint, and a run whose learning rate is too low to change it."""
    folder, models, specs = tmp_path_factory.mktemp("classes"), {}, {}
    for name, (family, labels, settings) in CASES.items():
        torch.manual_seed(0)
        shape = BLOCKS | {"pad_token_id": 0, "initializer_range": 0.3, "id2label": dict(enumerate(CLASSES))}
        models[name] = tf.AutoModelForSequenceClassification.from_config(tf.AutoConfig.for_model(family, **shape))
        models[name].eval().save_pretrained(folder / f"{name}-model")
        rows = [{"text": text, "label": labels[index % len(labels)]} for index, text in enumerate(TEXTS)]
        data = write_rows(folder / f"{name}.jsonl", rows)
        specs[name] = Spec(
            model=folder / f"{name}-model", tokenizer="bytes", train=data, test=data, validation_share=0, max_steps=1,
            batch_size=4, max_length=32, learning_rate=1e-9, precision="fp32", compile=False, **settings,
        )  # fmt: skip
    return {name: (models[name], result) for name, result in train_all(folder, specs).items()}


@torch.no_grad()
def logits_by_name(model):
    logits = model(**tf.ByT5Tokenizer()(TEXTS, padding=True, return_tensors="pt")).logits
    return {name.lower(): logits[:, row] for row, name in model.config.id2label.items()}


@pytest.mark.parametrize("name", CASES)
def test_kept_classes_score_as_before_and_new_ones_start_fresh(trained, name):
    checkpoint, result = trained[name]
    before, after = logits_by_name(checkpoint), logits_by_name(load_as_the_card_says(result.model)[0])
    assert after.keys() == {label.lower() for label in CASES[name][1]}
    for label, logits in after.items():
        alike = [old for old in before if torch.allclose(logits, before[old], atol=1e-4)]
        assert alike == [label] * (label in CLASSES)
    predicted = [row["prediction"].lower() for row in read_csv(result.folder / "predictions" / "test.csv")]
    assert predicted == [max(after, key=lambda label: after[label][row]) for row in range(len(TEXTS))]


@pytest.mark.slow
def test_an_adapter_predicts_with_its_changed_classes(trained):
    _, result = trained["swapped"]
    scored, predicted = read_csv(result.folder / "predictions" / "test.csv"), Run(result.folder).predict(TEXTS)
    assert list(predicted.prediction) == [row["prediction"] for row in scored]
    assert list(predicted.probability) == pytest.approx([float(row["probability"]) for row in scored], abs=1e-4)
