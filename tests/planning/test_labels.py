"""What the plan makes of tags and sets of labels, and how entities and useless predictions are recognized."""

import json
import random
from types import SimpleNamespace

import pytest
import transformers as tf
from datasets import Dataset
from seqeval.metrics.sequence_labeling import get_entities
from support.labelled import byte_pairs, save_checkpoint, tagged_rows, topic_rows, word_pieces
from support.tiny import write_rows

from workbench import Spec, plan
from workbench.data.facts import DataFacts, Split
from workbench.models.facts import TrainedHead
from workbench.planning.rules.classes import settle_classes
from workbench.planning.rules.labels import label_problems
from workbench.recipe.choices import Choices
from workbench.recipe.job.entities import find_entities
from workbench.recipe.runtime.words import encode_words, read_words
from workbench.script.job import Job
from workbench.script.settings import with_config
from workbench.tasks import TASKS


def job_of(task, counts, rows=100, **settings):
    data = DataFacts(task, TASKS[task].layouts[0], ["text"], "label", Split("", {}, rows), None, {}, [], [], counts, [])
    return Job(Spec(**settings), data)


@pytest.mark.parametrize("prefixes", ["BI", "IE", "BIES"])
def test_entities_are_those_of_seqeval_also_in_ill_formed_tags(prefixes):
    pick, tags = random.Random(0), ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("a", "b-c"))]
    for row in (pick.choices(tags, k=8) for _ in range(300)):
        assert find_entities(row) == get_entities(row)


@pytest.mark.parametrize("tags", ["B-a I-a L-a O U-b", "B-a M-a E-a O S-b", "a a a O b", "b_a i_a i_a o b_b"])
def test_other_schemes_mark_the_same_entities(tags):
    assert find_entities(tags.split()) == [("a", 0, 2), ("b", 4, 4)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(O'Brien's) Jean-Paul, AT&T.", "( O'Brien 's ) Jean-Paul , AT&T ."),
        ("@ann_b:\n#Oslo😀 https://a.b/c?d", "@ann_b : #Oslo 😀 https://a.b/c?d"),
        ("दिल्ली में। 北京 «Köln» 서울", "दिल्ली में । 北 京 « Köln » 서울"),
    ],
)
def test_raw_text_is_split_into_words(text, words):
    assert [text[start:end] for start, end in read_words(json.dumps(text))[1]] == words.split()


@pytest.mark.parametrize("make", [word_pieces, byte_pairs, tf.ByT5Tokenizer])
def test_words_have_the_tokens_of_running_text_and_pieces_lose_none(make):
    tokenizer, words = make(), ["Bo", "Lindqvist", "runs", "near", "Oslo", "."]

    def pieces(max_length):
        cfg = SimpleNamespace(text=["words"], target="tags", max_length=max_length)
        return encode_words(dict.fromkeys(["words", "tags"], (json.dumps(words),)), cfg, tokenizer, lambda own, *_: own)

    assert pieces(99)["input_ids"] == [tokenizer(" ".join(words)).input_ids]
    short = pieces(4)
    assert max(map(len, short["input_ids"])) <= 4
    assert [tag for tags in short["tags"] for tag in tags] == words
    for ids, starts, own in zip(short["input_ids"], short["word_starts"], short["tags"], strict=True):
        assert [tokenizer.decode(ids[start]).strip()[0] for start in starts] == [word[0] for word in own]


@pytest.mark.parametrize(
    ("task", "counts", "settings", "said", "fix"),
    [
        ("classification", {"a": 90, "b": 10}, {}, "'a' has 90 of the 100", {"class_weights": "balanced"}),
        ("classification", {"a": 60, "b": 40}, {}, None, None),
        ("classification", {"a": 90, "b": 10, "c": 0}, {"class_weights": "balanced"}, "'b' 5, 'c' 1, 'a' 0.556", {}),
        ("multi_label", {"a": 50, "b": 4}, {}, "'b' only 4", {"class_weights": "balanced"}),
        ("multi_label", {"a": 100, "b": 4}, {"class_weights": "balanced"}, "'b' 24, 'a' 1", {}),
        ("regression", {}, {"class_weights": "balanced"}, "no effect", {"class_weights": "none"}),
        ("causal_lm", {}, {"pooling": "mean"}, "no effect", {"pooling": "auto"}),
        ("token_classification", {"O": 99, "B-a": 1}, {}, "scored whole", {}),
        ("token_classification", {"O": 99, "B-a": 1}, {"pooling": "cls"}, "no effect", {"pooling": "auto"}),
        ("token_classification", {"0": 99, "B-a": 1}, {}, "no prefix", {}),
        ("token_classification", {"N": 9, "O": 5, "S": 1}, {}, "mark no entities", {}),
    ],
)
def test_the_plan_says_what_it_makes_of_the_labels(task, counts, settings, said, fix):
    job = job_of(task, counts, **settings)
    problems = list(label_problems(job.spec, job, "encoder"))
    assert [problem.fix for problem in problems if not said or said in problem.message] == [fix] * bool(said)


@pytest.mark.parametrize(
    ("task", "head", "kept", "said"),
    [
        ("token_classification", TrainedHead(["b", "a"], None), None, "are kept"),
        ("token_classification", TrainedHead(["b", "a"], "auto"), {}, "a new one is trained"),
        ("token_classification", TrainedHead(["b", "a"], "mean"), {}, "a new one is trained"),
        ("multi_label", TrainedHead(["b", "a"], "auto"), None, "now learns to give any number of labels"),
        ("classification", TrainedHead(["b", "a"], "auto", True), None, "now learns to give one class"),
        ("multi_label", TrainedHead(["a"], "auto", True), {"a": 0}, "start fresh: 'b'"),
        ("regression", TrainedHead(["a"], "auto", True), {}, "for another task"),
    ],
)
def test_a_head_of_another_kind_is_replaced_or_named(task, head, kept, said):
    problems = []
    job = settle_classes(job_of(task, {} if task == "regression" else {"a": 1, "b": 1}), head, problems)
    assert job.kept_classes == kept
    assert said in " ".join(problem.message for problem in problems)


@pytest.mark.parametrize(
    ("choices", "truth", "predicted", "said"),
    [
        ({}, list("aaab"), list("aaba"), "accuracy is 0.500, against 0.750"),
        ({}, list("aaab"), list("aabb"), "accuracy is 0.750, against 0.750"),
        ({"class_weights": True}, list("aaab"), list("aabb"), None),
        ({}, list("aabb"), list("aaab"), None),
        ({}, list("aa"), list("aa"), "say nothing of the other classes"),
        ({}, None, list("bb"), "predicts 'b' for all 2 rows"),
        ({"layout": "label_sets"}, ['["a"]', '["b"]'], [[], []], "predicts no label for all 2 rows"),
        ({"layout": "label_sets"}, ['["a"]', '["a"]', '["b"]'], [["a"], ["b"], []], "micro F1 is 0.400, against 0.667"),
        ({"layout": "tags", "entities": True}, ['["O", "B-a"]'], [["O", "O"]], "predicts 'O' for all 2 words"),
        ({"layout": "tags", "entities": True}, ['["O", "O", "B-a"]'], [["O", "B-a", "B-a"]], "answer, 'O'"),
        ({"layout": "tags", "class_weights": True}, ['["O", "O", "B-a"]'], [["O", "B-a", "B-a"]], None),
    ],
)
def test_predictions_that_a_constant_would_match_get_a_note(choices, truth, predicted, said):
    code, choices = {}, Choices(**{"layout": "labels"} | choices)
    values = {"target": "label", "out": "", "resume": False}
    exec(with_config(choices, values, ["runtime.baseline.lack_of_skill"]).text(), code)  # noqa: S102
    rows = Dataset.from_dict({"label": truth} if truth else {"text": predicted})
    note = code["lack_of_skill"](code["Config"](), "test", rows, {"prediction": predicted})
    assert said in note if said else note is None


def test_long_rows_are_shown_in_pieces_and_the_longest_job_stays_short(tmp_path):
    rows, auto = tagged_rows(12), tf.AutoModelForTokenClassification
    file = write_rows(tmp_path / "tags.jsonl", rows)
    spec = Spec(
        model=save_checkpoint(tmp_path / "model", "bert", word_pieces(), auto, ["O", "B-PER", "B-ORG"]),
        train=file, test=file, validation=file,
        max_length=8, tuning="lora_norm", quantize="nf4", merge=True, dropout=0.1, lr_decay=0.9, trust_remote_code=True,
        class_weights="balanced", keep_best=2, patience=2, logger="csv", sync_path=tmp_path / "copy", compile=False,
        strategy="zero2", precision="bf16", activation_checkpointing=True,
    )  # fmt: skip
    planned = plan(spec)
    assert [tag for shown in planned.examples() for tag in shown["trained"]] == [t for row in rows for t in row["tags"]]
    assert planned.tokens.train_examples == len(planned.examples()) > len(rows)
    assert next(problem.fix for problem in planned.problems if "several pieces" in problem.message)["max_length"] == 64
    assert planned.script.partition("# === Runtime")[0].count("\n") <= 450
    assert not planned.estimator.profile.failure


def test_label_sets_are_shown_and_their_memory_is_traced(tiny, tmp_path):
    rows = topic_rows(8, 4)
    spec = Spec(model=tiny["llama"], train=write_rows(tmp_path / "topics.jsonl", rows), validation_share=0)
    planned = plan(spec.replace(class_weights="balanced", compile=False))
    shown = [[", ".join(row["labels"]) or "(no label)"] for row in rows]
    assert [example["trained"] for example in planned.examples()] == shown
    assert (planned.estimator.profile.failure or None, planned.memory["activations"] > 0) == (None, True)
