"""Decides which of the training data's columns the job reads, what they hold, and which task learns from them."""

from dataclasses import dataclass, field, replace

from ..errors import UserError
from ..spec import Spec, TaskName
from ..tasks import TASKS
from ..tasks.task import Kind, Layout
from . import names
from .columns import column_keys, holds_chat, with_whole_lists
from .empty_columns import check_empty_columns
from .label_sets import LabelSets, asks_for_label_sets, find_label_columns, find_label_sets
from .layouts import find_layout, find_task, takes_template
from .pairs import REJECTED, Pairs, find_pairs
from .proposal import propose_columns
from .source import Keys, Source
from .tags import find_tags
from .unsupported import check_message_rows


@dataclass(frozen=True)
class Choice:
    """The training data's columns that the job reads, whether the user named them or they were proposed."""

    source: Source  # A list that is read whole is one of its columns.
    task: TaskName
    layout: Layout
    text: list[str]
    target: str | None
    inputs: dict[str, Keys]  # The text, and the columns in the prompt.
    targets: dict[str, Keys]  # The target, or the columns of 0 and 1 that it is made of.
    templated: bool = False
    pairs: Pairs | None = None
    label_sets: LabelSets | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def choose_columns(train: Source, spec: Spec, kind: Kind, has_template: bool, in_prompt: list[str]) -> Choice:
    choice = _choose(train, spec, kind, has_template, in_prompt)
    is_read = {
        "rejected": TASKS[choice.task].takes_pairs,
        "label_columns": choice.layout == "label_sets",
        "label_separator": choice.layout == "label_sets",
        "label_names": choice.layout in ("label_sets", "tags"),
    }
    unread = [key for key, read in is_read.items() if not read and getattr(spec, key) != getattr(Spec(), key)]
    warnings = [f"{key} has no effect on {choice.task}. Unset it, or change task." for key in unread]
    return replace(choice, warnings=choice.warnings + warnings)


def keys_of(source: Source, columns: list[str]) -> dict[str, Keys]:
    return {name: column_keys(source, name) for name in columns}


def _choose(train: Source, spec: Spec, kind: Kind, has_template: bool, in_prompt: list[str]) -> Choice:
    given = list(dict.fromkeys([*spec.text, *in_prompt]))
    if tagged := find_tags(train, spec):
        return _tags(with_whole_lists(train), spec, kind, *tagged)
    check_message_rows(train, spec)
    pairs = find_pairs(train, spec, kind, given)
    if asks_for_label_sets(spec) and not (pairs and pairs.rejected):
        return _label_sets(train, spec, kind, in_prompt, find_label_sets(train, spec, kind, given))
    if pairs:
        spec, given = pairs.spec, list(dict.fromkeys([*pairs.spec.text, *in_prompt]))
    elif spec.target and (label_sets := find_label_columns(train, spec, spec.target)):
        return _label_sets(train, spec, kind, in_prompt, label_sets)
    keys_of(train, [*given, *filter(None, [spec.target])])
    text, target = propose_columns(train, spec, kind, given, [*pairs.worse, *pairs.about] if pairs else ())
    text = list(dict.fromkeys(spec.text or in_prompt or text))
    inputs, targets = _inputs_and_targets(train, [*text, *in_prompt], [target] if target else [])
    warnings = check_empty_columns(train, spec, given, text, target) + (pairs.warnings if pairs else [])

    would_template = takes_template(spec, kind, has_template)
    is_chosen = pairs is not None and column_keys(train, pairs.chosen) in targets.values()
    is_answer = is_chosen or (would_template and names.last_part(target or "") in names.ANSWER_NAMES)
    layout, layout_warnings = find_layout(train, inputs, targets, spec, kind, is_answer)
    if isinstance(layout, LabelSets):
        return _label_sets(train, spec, kind, in_prompt, layout)
    task = find_task(train, layout, spec, kind)
    templated = layout == "chat" or (layout == "answers" and would_template)
    notes = [_pair_note(train, pairs, inputs | targets, target)] if pairs and pairs.rejected else []
    return Choice(
        train, task, layout, text, target, inputs, targets, templated, pairs, None, warnings + layout_warnings, notes
    )


def _inputs_and_targets(train: Source, text: list[str], target: list[str]) -> tuple[dict[str, Keys], dict[str, Keys]]:
    inputs, targets = keys_of(train, text), keys_of(train, target)
    if both := [name for name, keys in targets.items() if keys in inputs.values()]:
        raise UserError(
            f"The target {both[0]!r} is also an input, so the model would see the answer. Change text or target."
        )
    return inputs, targets


def _pair_note(train: Source, pairs: Pairs, columns: dict[str, Keys], target: str | None) -> str:
    if REJECTED in columns:
        raise UserError(f"{train.name}: only the worse answers may be in a column named {REJECTED!r}. Rename it.")
    prompt = "" if target else " The prompt is what both start with."
    return (
        f"{train.name}: {pairs.chosen!r} is read as the better answer and {pairs.rejected!r} as the worse.{prompt} "
        "To train on the better answers alone, set task = causal_lm."
    )


def _tags(train: Source, spec: Spec, kind: Kind, words: str, tags: str) -> Choice:
    note = f"{train.name}: {words!r} is read as the words, and {tags!r} as a tag for each."
    if columns := train.dialect["reader"] == "conll" and train.dialect["columns"]:
        note = (
            f"{train.name} is read in the CoNLL format, with the words in column {columns.index(words) + 1} and their "
            f"tags in column {columns.index(tags) + 1}."
        )
    if (ids := train.dialect.get("sentence")) is not None:
        changes = f" A sentence ends where {' or '.join(map(repr, ids))} changes."
        note += changes if ids else " A blank row ends a sentence."
    inputs, targets = _inputs_and_targets(train, [words], [tags])
    return Choice(train, find_task(train, "tags", spec, kind), "tags", [words], tags, inputs, targets, notes=[note])


def _label_sets(train: Source, spec: Spec, kind: Kind, in_prompt: list[str], label_sets: LabelSets) -> Choice:
    columns = label_sets.columns or [label_sets.target]
    train, given = with_whole_lists(train, label_sets.target), list(dict.fromkeys([*spec.text, *in_prompt]))
    task = find_task(train, "label_sets", spec, kind)
    keys_of(train, [*given, *columns])
    spec = spec.replace(task=task, target=columns[0])
    text = list(dict.fromkeys(spec.text or in_prompt or propose_columns(train, spec, kind, [], columns)[0]))
    inputs, targets = _inputs_and_targets(train, [*text, *in_prompt], columns)
    if chats := [name for name, keys in inputs.items() if holds_chat(train, keys)]:
        raise UserError(f"{train.name}: {chats[0]!r} holds conversations, but {task} reads texts. Set text to a text.")
    warnings = check_empty_columns(train, spec, given, text, columns[0])
    return Choice(
        train, task, "label_sets", text, label_sets.target, inputs, targets, False, None, label_sets, warnings
    )
