"""Which classes a job takes over from a checkpoint that is already a classifier."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from ...models.facts import TrainedHead
from ...script.job import Job
from ..problems import Problem

SHOWN = 8
RENAMING = 'If they are the same classes, name them in model_overrides, as in id2label = {"0": "no", "1": "yes"}.'


def settle_classes(job: Job, head: TrainedHead | None, problems: list[Problem]) -> Job:
    """The job with its classes in the checkpoint's order, and the new ones last."""
    if not (head and job.task.new_head):
        return job
    counts = job.data.label_counts
    if head.pooling != (job.spec.pooling if job.task.pools else None):
        problems.append(
            Problem("note", "The checkpoint's head reads the text in another way, so a new one is trained.")
        )
        return replace(job, kept_classes={})
    is_regressor = len(head.classes) == 1 and not head.multi_label
    if not counts or is_regressor:
        if not counts and is_regressor:  # It goes on as a regression model.
            return job
        problems.append(Problem("note", "The checkpoint's head is for another task, so a new one is trained."))
        return replace(job, kept_classes={})
    kept = _by_name(counts, head.classes)
    if not kept and (kept := _by_number(counts, head.classes)):
        pairs = listed(f"{label} is {head.classes[row]!r}" for label, row in kept.items())
        message = f"The labels are numbers, so they are taken for the checkpoint's classes in their order: {pairs}."
        problems.append(Problem("note" if _is_unnamed(head.classes) else "warning", message))
    problems += _changes(kept, counts, head.classes)
    if kept and job.task.pools and head.multi_label != (job.task.labels_per == "class"):
        then, now = ("any number of labels", "one class")[:: 1 if head.multi_label else -1]
        message = f"The checkpoint's head gave each text {then}, and now learns to give {now}."
        problems.append(Problem("warning", f"{message} Its weights are a start, but its probabilities will change."))
    order = sorted(counts, key=lambda label: kept.get(label, len(head.classes)))
    job = replace(job, data=replace(job.data, label_counts={label: counts[label] for label in order}))
    return job if len(kept) == len(counts) == len(head.classes) else replace(job, kept_classes=kept)


def _by_name(labels: Collection[str], classes: list[str]) -> dict[str, int]:
    """Each label's row in the head. Letter case and the marks between words count only to tell two names apart."""
    kept = {label: classes.index(label) for label in labels if label in classes}
    for label in labels:
        rows = [row for row, name in enumerate(classes) if _folded(name) == _folded(label)]
        if label not in kept and len(rows) == 1 and rows[0] not in kept.values():
            kept[label] = rows[0]
    return kept


def _folded(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip().casefold())


def _by_number(labels: Collection[str], classes: list[str]) -> dict[str, int]:
    """Labels that count all the classes from 0 or from 1. Of classes with no names, some may be absent or added."""
    for first in (0, 1):
        rows = {str(row + first): row for row in range(len(classes))}
        if rows.keys() == set(labels):
            return rows
    if _is_unnamed(classes) and "0" in labels and all(map(str.isdecimal, labels)):
        return {str(row): row for row in range(len(classes)) if str(row) in labels}
    return {}


def _is_unnamed(classes: list[str]) -> bool:
    return all(name == f"LABEL_{row}" for row, name in enumerate(classes))


def _changes(kept: dict[str, int], labels: Collection[str], classes: list[str]) -> list[Problem]:
    if not kept:
        message = f"No label names one of the checkpoint's classes ({listed(map(repr, classes))}), so all start fresh."
        return [Problem("warning", f"{message} {RENAMING}")]
    groups = {
        "These classes of the checkpoint are kept": sorted(kept, key=kept.__getitem__),
        "These are new, and start fresh": [label for label in labels if label not in kept],
        "These have no rows, and are dropped": [name for row, name in enumerate(classes) if row not in kept.values()],
    }
    sentences = [f"{title}: {listed(map(repr, names))}." for title, names in groups.items() if names]
    return [Problem("warning" if len(kept) < len(classes) else "note", " ".join(sentences))]


def listed(items: Iterable[str]) -> str:
    names = list(items)
    return ", ".join(names[:SHOWN]) + f" and {len(names) - SHOWN:,} more" * (len(names) > SHOWN)
