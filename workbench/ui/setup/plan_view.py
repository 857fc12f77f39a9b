"""A plan as the Set up tab shows it."""

from collections.abc import Iterable
from typing import Any

from ...data.facts import DataFacts
from ...placement import why_not_here
from ...planning.plan import Plan
from ...planning.probe.facts import TokenFacts
from ...planning.problems import Problem
from ...planning.search.fixes import LAUNCHES_ANYWAY
from ...planning.text import template_in_words
from ...runs.analysis.summary import duration
from ...spec import PATH_KEYS, Spec
from .. import form
from ..labels import title
from ..messages import as_plain_text, in_parts
from ..wording import count, counted
from .applicable import unused_by
from .fit_view import options_view

ONLY_FOR_ANSWERS = ("max_target_length", "generate")
PROPOSED_KEYS = ("task", "text", "target", "rejected", "label_columns")
HISTOGRAM_BARS = 24
LABELS_SHOWN = 12
LABELS_TITLES = {"label_sets": "Rows with each label", "tags": "Words with each tag"}


def plan_view(spec: Spec, plan: Plan) -> dict[str, Any]:
    settled = {key: value for key, value in plan.spec if value != getattr(spec, key) and _is_open(spec, key)}
    by_severity = sorted(plan.problems, key=lambda problem: ("error", "warning", "note").index(problem.severity))
    if plan.data:
        proposed = {key: getattr(plan.data, key) for key in PROPOSED_KEYS}
        settled |= {key: value for key, value in proposed.items() if value and _is_open(spec, key)}
        if plan.data.label_columns:  # No column of the file has the target's name.
            settled.pop("target", None)
        if plan.data.layout not in ("answers", "chat"):
            settled = {key: value for key, value in settled.items() if key not in ONLY_FOR_ANSWERS}
    else:  # The planner went on with made-up columns, so that it could still predict the memory.
        settled = {key: value for key, value in settled.items() if key not in form.COLUMN_KEYS}
    files = [value for key, value in plan.spec if key in PATH_KEYS and isinstance(value, str)]
    sound = not plan.errors and plan.script is not None
    return {
        "ready": sound and not why_not_here(spec),
        "elsewhere": in_parts(why_not_here(spec)) if sound else [],
        "reason": in_parts(plan.reason),
        "options": options_view(plan),
        "problems": [problem_view(problem, files=files) for problem in by_severity],
        "facts": _facts(plan),
        "settled": {
            key: {"title": title(key), "text": form.as_text(key, value), "label": form.label(key, value)}
            for key, value in settled.items()
            if value not in ("", [])
        },
        "data": _data(plan),
        # Where the data could not be read, any key may be the one that helps.
        "unused": unused_by(plan.data.task) if plan.data else {"keys": [], "metrics": []},
    }


def _is_open(spec: Spec, key: str) -> bool:
    return getattr(spec, key) in ("auto", None, [])


def problem_view(problem: Problem, button: str = "", files: Iterable[str] = ()) -> dict[str, Any]:
    changes = [
        f"set {title(key)} to {label}" if (label := form.label(key, value)) else f"reset {title(key)}"
        for key, value in problem.fix.items()
    ]
    described = " and ".join(changes) if problem.fix.keys() != {"model_overrides"} else "drop what it does not know"
    name = "Allow it anyway" if problem.fix == {"must_fit": False} else button or described[:1].upper() + described[1:]
    fixes = problem.options | ({name: problem.fix} if problem.fix else {})
    return {
        "severity": problem.severity,
        # The button says this better.
        "parts": in_parts(problem.message.replace(LAUNCHES_ANYWAY, ""), files),
        "fixes": [{"title": as_plain_text(in_parts(name)), "changes": changes} for name, changes in fixes.items()],
    }


def export_caution(plan: Plan) -> str:
    """A script is exported whatever this machine's limits, since it may be meant for another."""
    if plan.fits is False and plan.hardware:
        advice = "To check it against the machine that will run it, set gpu." * plan.hardware.here
        return f"This job does not fit on {plan.hardware}, and is likely to run out of memory there. {advice}".strip()
    return f"It cannot run on this machine as it is. {plan.errors[0].message}" if plan.errors else ""


def preview_view(columns: list[str], rows: list[dict[str, str]], roles: dict[str, str] | None = None) -> dict[str, Any]:
    return {
        "columns": columns,
        "roles": [(roles or {}).get(column, "") for column in columns],
        "rows": [[row.get(column, "") for column in columns] for row in rows],
    }


def _facts(plan: Plan) -> list[tuple[str, str]]:
    facts = []
    if model := plan.model:
        share = model.trainable_parameters / max(model.parameters, 1)
        facts += [
            ("Model", f"{count(model.parameters)} parameters, {counted(model.layers, 'layer')}"),
            ("Trainable", "all" if share == 1 else f"{count(model.trainable_parameters)} ({100 * share:.3g}%)"),
        ]
    if data := plan.data:
        noun = "line" if data.layout == "stream" else "pair" if data.rejected else "row"
        rows = "streamed" if data.train.rows is None else counted(data.train.rows, noun)
        examples = plan.tokens and plan.tokens.train_examples
        if examples and examples != data.train.rows:
            rows += f", {counted(examples, 'training example')}"
        facts.append(("Data", rows))
        facts += [("Template", template_in_words(plan.job))] if plan.job and data.templated else []
    if plan.accumulation_steps and isinstance(micro_batch := plan.spec.micro_batch_size, int) and not plan.errors:
        devices = counted(plan.world_size, "GPU" if plan.fit and plan.fit.capacity else "process")
        accumulation = counted(plan.accumulation_steps, "gradient accumulation step")
        factors = f"{devices}\n× micro-batch size {micro_batch:,}\n× {accumulation}"
        facts.append(("Global batch size", f"{plan.spec.batch_size:,} = {factors}"))
    if steps := plan.total_steps:
        epochs = "" if plan.spec.max_steps else f" in {counted(plan.spec.epochs, 'epoch')}"
        limit = f", or as many as fit in {duration(plan.spec.time_limit)}" if plan.spec.time_limit else ""
        facts.append(("Steps", f"{steps:,}{epochs}{limit}"))
    return facts


def _data(plan: Plan) -> dict[str, Any] | None:
    if not (data := plan.data):
        return None
    labels = list(data.label_counts.items())
    if data.layout != "labels" and len(labels) > LABELS_SHOWN:
        labels.sort(key=lambda item: -item[1])
    return preview_view(data.columns, data.first_rows, _roles(data)) | {
        "labels_title": LABELS_TITLES.get(data.layout, "Labels"),
        "labels": labels[:LABELS_SHOWN],
        "more_labels": max(len(labels) - LABELS_SHOWN, 0),
        "lengths": _lengths(plan.tokens, plan.spec, data.layout == "tags")
        if plan.tokens and plan.tokens.lengths
        else None,
    }


def _roles(data: DataFacts) -> dict[str, str]:
    if data.rejected:  # With no target, the text is the whole of the better conversation.
        roles = dict.fromkeys(data.text, "prompt") | {data.target or data.text[0]: "chosen", data.rejected: "rejected"}
    elif data.layout == "tags":
        roles = {data.text[0]: "words", data.target or "": "tags"}
    elif data.label_columns:
        roles = dict.fromkeys(data.text, "text") | dict.fromkeys(data.label_columns, "label")
    else:
        roles = dict.fromkeys(data.text, "text") | ({data.target: "target"} if data.target else {})
    return roles | {column: role for role, column in data.context.items()}


def _lengths(tokens: TokenFacts, spec: Spec, is_split: bool) -> dict[str, Any]:
    lengths = sorted(tokens.lengths)
    limit = spec.max_length if isinstance(spec.max_length, int) else lengths[-1]
    width = max(-(-lengths[-1] // HISTOGRAM_BARS), 1)
    rows = [0] * (max(lengths[-1] - 1, 0) // width + 1)
    for length in lengths:
        rows[max(length - 1, 0) // width] += 1
    bars = [
        {"rows": n, "tokens": f"{i * width + 1}–{(i + 1) * width}", "cut": i * width >= limit and not is_split}
        for i, n in enumerate(rows)
    ]
    cut = f"{100 * tokens.cut_share:.3g}% will be truncated" if tokens.cut_share else "None will be truncated"
    cut += f" at {limit:,}" * (limit == spec.max_length)
    if is_split and not tokens.cut_share:
        cut = f"A row of more than {limit:,} is split into pieces"
    whole = "" if tokens.is_done else " so far"
    return {
        "bars": bars,
        "longest": len(rows) * width,
        "summary": f"Median {lengths[len(lengths) // 2]:,}, longest {tokens.longest_uncut:,}{whole}. {cut}.",
    }


def checking_view(tokens: TokenFacts | None) -> dict[str, int]:
    return {"read": tokens.rows_read, "of": tokens.rows_to_read} if tokens and not tokens.is_done else {}
