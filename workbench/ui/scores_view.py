"""Whether training helped: a run's scores before and after, and a verdict in plain words."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runs.analysis.summary import figure
from ..runs.store.events import Event, number, scores
from ..runs.store.folder import EVENTS
from ..runs.store.progress import Progress, peek_progress
from ..runs.store.script_config import config_of_run
from ..tasks import TASKS
from .labels import metric_title, metric_words
from .messages import as_plain_text, in_parts
from .wording import counted, listed

if TYPE_CHECKING:
    from ..results.intervals import Change


def scores_view(folder: Path, is_active: bool) -> dict[str, Any]:
    # Imported here, so that the form does not wait for numpy and pyarrow.
    from ..results.failures import AFTER, Validation
    from ..results.intervals import compare

    progress, comparison = peek_progress(folder / EVENTS), compare(folder)
    tests = [(str(event.get("split")), event) for event in progress.tests.values()]
    if comparison is None:
        last = [("validation", event) for event in [progress.kept or (progress.validations or [{}])[-1]] if event]
        return {"why_not": why_no_results(folder, progress, is_active), "others": scores_table([*last, *tests])}
    facts = Validation.read_facts(folder / AFTER)
    tone, verdict = _verdict(comparison.changes)
    # To beat a random head says little, if the script found the model no better than one answer for every row.
    doubts = [note for note in progress.notes if "the validation set" in note]
    if doubts and tone == "success":
        tone, verdict = "warning", "The scores improved by more than noise, but that says little here."
    return {
        "tone": tone,
        "doubts": [as_plain_text(in_parts(doubt)) for doubt in doubts],
        "verdict": verdict,
        "before": f"step {comparison.before_step:,}",
        "after": describe_after(facts),
        "rows": counted(comparison.rows, "validation row"),
        "changes": list(map(_change_view, comparison.changes)),
        "cautions": _cautions(facts, comparison.before_step, progress, is_active),
        "others": scores_table(tests),
    }


def describe_after(facts: dict[str, Any]) -> str:
    steps = [f"{step:,}" for step in facts.get("steps") or [facts["step"]]]
    return f"step {steps[0]}" if len(steps) == 1 else f"the mean of steps {listed(steps)}"


def why_no_results(folder: Path, progress: Progress, is_active: bool) -> str:
    config = config_of_run(folder)
    if not progress.validations and not progress.kept:
        if is_active:
            return "This run has not validated a trained model yet."
        if progress.before or progress.end.get("status") != "finished":
            return "This run ended before it validated a trained model."
        return "This run had no validation rows. To get some next time, set Validation data or Held-out share."
    if config.get("eval_at_start") is False:
        return "This run did not score the model before training, because Evaluate first was off."
    if "eval_at_start" not in config:
        return "This run's script is an older one, or your own, and keeps no results for each validation row."
    return "This run's folder does not hold its results for each validation row, from before and after training."


def scores_table(evaluations: list[tuple[str, Event]]) -> dict[str, Any]:
    metrics = list(dict.fromkeys(name for _, event in evaluations for name in scores(event)))
    rows = [
        [title, f"{number(event.get('rows')) or 0:,}", *(figure(event.get(name)) for name in metrics)]
        for title, event in evaluations
    ]
    return {"columns": ["Data", "Rows", *map(metric_title, metrics)], "rows": rows}


def _verdict(changes: list["Change"]) -> tuple[str, str]:
    def named(verdict: str) -> list[str]:
        return [metric_words(change.metric) for change in changes if change.verdict == verdict]

    better, worse, noise = named("better"), named("worse"), named("within noise")
    rest = f" The change in {listed(noise)} could be noise." if noise else ""
    if better and worse:
        return "warning", f"The result is mixed: {listed(better)} improved, and {listed(worse)} got worse.{rest}"
    if better:
        return "success", f"Training helped: {listed(better)} improved by more than noise.{rest}"
    if worse:
        return "error", f"Training hurt: {listed(worse)} got worse by more than noise.{rest}"
    if noise:
        return "warning", "No clear change: every difference could be noise. More validation rows would tell more."
    if named("too few rows"):
        return "warning", "There are too few validation rows to tell a change from noise."
    return "note", "These scores have no interval, so nothing here tells a change from noise."


def _signed(value: float, like: str) -> str:
    """With as many decimals as the score `like`, unless those would show it as zero."""
    text = f"{abs(value):,.{len(like.partition('.')[2])}f}"
    is_lost = "e" in like or (value and not text.strip("0."))
    return ("−" if value < 0 else "+") + (figure(abs(value), 2) if is_lost else text)


def _change_view(change: "Change") -> dict[str, Any]:
    """`bar` places the interval and the difference on a scale from -1 to 1, with no change in the middle."""
    before, after, low, high = map(number, (change.before, change.after, change.low, change.high))
    view: dict[str, Any] = {"metric": metric_title(change.metric), "verdict": change.verdict}
    view |= {"before": figure(before), "after": figure(after)}
    if before is None or after is None:
        return view | {"change": "–"}
    difference, signed = after - before, partial(_signed, like=figure(max(abs(before), abs(after))))
    if low is None or high is None:
        return view | {"change": signed(difference)}
    reach = max(abs(low), abs(high), abs(difference)) or 1
    bar = [round(value / reach, 3) for value in (low, difference, high)]
    return view | {"change": signed(difference), "interval": f"{signed(low)} to {signed(high)}", "bar": bar}


def _cautions(facts: dict[str, Any], before_step: int, progress: Progress, is_active: bool) -> list[str]:
    cautions = []
    if before_step:
        cautions.append(f"This run is a fork, so “before” is its parent's model at step {before_step:,}.")
    elif (task := TASKS.get(facts["task"])) and task.new_head:
        cautions.append("A new head is random before training, so unless the model came with one, “before” is chance.")
    elif task and task.takes_pairs:
        cautions.append("Before training every pair is a tie, which counts here as a reward accuracy of 0.5.")
    if facts.get("steps"):
        cautions.append("Keep best chose the model by these same rows, so new data may score a little worse.")
    elif is_active:
        cautions.append("The run is still going, and this is its latest validation.")
    elif facts["step"] < progress.step:
        cautions.append(f"The run went on to step {progress.step:,} after this validation, which was its last.")
    return cautions
