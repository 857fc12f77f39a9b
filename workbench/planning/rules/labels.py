"""What the plan says of a classifier's labels: their balance, and how tags are read."""

import re
from collections.abc import Iterator

from ...recipe.job.entities import PREFIXED, split_tag
from ...script.job import Job
from ...spec import Spec
from ...tasks import TASKS
from ...tasks.task import Kind
from ..problems import Problem
from .classes import listed

DOMINANT_SHARE = 0.75
DOMINANT_RATIO = 10  # Of the commonest class to the rarest.
HEAVY_WEIGHT = 100


def label_problems(asked: Spec, job: Job, kind: Kind) -> Iterator[Problem]:
    task, name = job.task, job.data.task
    if asked.pooling != "auto" and not task.pools:
        message = f"pooling has no effect for the task {name}, which has no head that reads a whole text. Leave it out."
        yield Problem("warning", message, {"pooling": "auto"})
    if asked.class_weights != "none" and not task.balanced_weights:
        takers = ", ".join(name for name, other in TASKS.items() if other.balanced_weights)
        message = f"class_weights has no effect for the task {name}, only for {takers}. Leave it out."
        yield Problem("warning", message, {"class_weights": "none"})
    if task.labels_per == "word":
        yield from _tags(job, kind)
    if job.label_weights:
        yield from _weights(job)
    elif task.balanced_weights and not job.entities:  # Outside of entities is always the commonest tag.
        yield from _imbalance(job)


def _imbalance(job: Job) -> Iterator[Problem]:
    counts = {label: count for label, count in job.data.label_counts.items() if count}
    if len(counts) < 2:
        return
    rarest, *_, commonest = sorted(counts, key=counts.__getitem__)
    are_independent = job.task.labels_per == "class"
    total = (are_independent and job.data.train.rows) or sum(counts.values())
    share, is_far_ahead = counts[commonest] / total, counts[commonest] >= DOMINANT_RATIO * counts[rarest]
    if is_far_ahead if are_independent else share >= DOMINANT_SHARE or (share >= 0.5 and is_far_ahead):
        unit = "words" if job.task.labels_per == "word" else "rows"
        message = (
            f"{commonest!r} has {counts[commonest]:,} of the {total:,} training {unit} ({share:.0%}) and {rarest!r} "
            f"only {counts[rarest]:,}, so the model may never predict the rare classes. To have each class count "
            "equally, set class_weights to balanced."
        )
        yield Problem("note", message, {"class_weights": "balanced"})


def _weights(job: Job) -> Iterator[Problem]:
    weights = sorted(job.label_weights.items(), key=lambda item: -item[1])
    whose = "each label's own rows" if job.task.labels_per == "class" else "the classes"
    shown = listed(f"{label!r} {weight:.3g}" for label, weight in weights)
    yield Problem("note", f"In the loss, {whose} have these weights: {shown}.")
    if job.entities:
        message = "With class weights, a tagger finds more entities, also wrong ones, so its F1 may fall."
        yield Problem("warning", f"{message} Keep them only if recall matters most.", {"class_weights": "none"})
    elif weights[0][1] > HEAVY_WEIGHT:
        message = f"{weights[0][0]!r} is so rare that its weight is {weights[0][1]:,.0f}, and training may be unsteady."
        yield Problem("warning", f"{message} Add rows of the rarest classes, or merge them with others.")


def _tags(job: Job, kind: Kind) -> Iterator[Problem]:
    tags = list(job.data.label_counts)
    if kind == "decoder":
        message = "A decoder tags each word by its first token, and sees nothing after that. An encoder does better."
        yield Problem("note", message)
    if not job.entities:
        scored = "each word is scored on its own, and f1, precision and recall are macro averages over the tags"
        yield Problem("note", f"The tags mark no entities, as B-PER and I-PER would, so {scored}.")
        return
    inside = [tag for tag in tags if split_tag(tag)[0] != "O"]
    kinds = listed(dict.fromkeys(repr(split_tag(tag)[1]) for tag in inside))
    yield Problem("note", f"The tags mark entities, which are scored whole. Their types are {kinds}.")
    if bare := [tag for tag in inside if not re.fullmatch(PREFIXED, tag)]:
        message = f"These tags have no prefix such as B-, so each run of one is an entity: {listed(map(repr, bare))}."
        is_mixed = len(bare) < len(inside)
        yield Problem("warning" if is_mixed else "note", message + " Write O for a word outside of any." * is_mixed)
