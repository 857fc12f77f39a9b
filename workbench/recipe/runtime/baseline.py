"""Whether a classifier does better than giving every row the same answer."""

import json
from collections import Counter
from typing import Any

from datasets import Dataset

from ..choices import chosen
from ..common import Columns
from ..job.config import Config

if chosen.class_weights or chosen.entities:
    NO_SKILL_ADVICE = "Train for longer, or try another learning_rate."
else:
    NO_SKILL_ADVICE = 'Train for longer, try another learning_rate, or set class_weights = "balanced".'


def overlap(answers: list[frozenset[str]], truth: list[frozenset[str]]) -> float:
    """Micro F1. Where each answer is one class, that is the accuracy."""
    right = sum(len(answer & true) for answer, true in zip(answers, truth, strict=True))
    return 2 * right / max(sum(map(len, answers + truth)), 1)


def as_answers(cells: list[Any]) -> list[frozenset[str]]:
    if chosen.layout == "labels":
        return [frozenset([cell]) for cell in cells]
    else:
        lists = [json.loads(cell) if isinstance(cell, str) else cell for cell in cells]
        if chosen.layout == "label_sets":
            return list(map(frozenset, lists))
        else:
            return [frozenset([tag]) for tags in lists for tag in tags]


def answer_in_words(answer: frozenset[str]) -> str:
    return " and ".join(map(repr, sorted(answer))) or "no label"


def lack_of_skill(cfg: Config, split: str, rows: Dataset, predictions: Columns) -> str | None:
    """A note on the final model's predictions for a split, if they are no better than a constant."""
    answers = as_answers(predictions.get("prediction", []))  # An edited `evaluate` may give none.
    truth = as_answers(rows[:][cfg.target]) if cfg.target in rows.column_names else []
    unit = "words" if chosen.layout == "tags" else "rows"
    if len(answers) > 1 and len(set(answers)) == 1:
        said = f"The model predicts {answer_in_words(answers[0])} for all {len(answers):,} {unit} of the {split} set"
        if answers == truth:
            return f"{said}. That is right for all of them, so these scores say nothing of the other classes."
        return f"{said}. {NO_SKILL_ADVICE}"
    if len(answers) != len(truth) or answers == truth:
        return None
    counts = Counter(truth)
    (commonest, _), *_ = counts.most_common()
    if chosen.class_weights and chosen.layout != "label_sets":
        # Class weights give up some accuracy on purpose, so each class counts equally here too.
        recalls = sum(1 / counts[true] for answer, true in zip(answers, truth, strict=True) if answer == true)
        name, own, constant = "balanced accuracy", recalls / len(counts), 1 / len(counts)
    else:
        name = "micro F1" if chosen.layout == "label_sets" else "accuracy"
        own, constant = overlap(answers, truth), overlap([commonest] * len(truth), truth)
    if own > constant + 1e-9:
        return None
    said = f"On the {split} set the model does no better than the majority answer, {answer_in_words(commonest)}"
    return f"{said}: its {name} is {own:.3f}, against {constant:.3f}. {NO_SKILL_ADVICE}"
