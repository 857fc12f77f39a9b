"""Locates a job's data, detects its format and validates every row, before anything is launched."""

import re
from dataclasses import dataclass

from ..errors import UserError
from ..spec import Spec, suggestion
from ..tasks import TASKS
from ..tasks.task import Kind, Layout
from . import names
from .columns import column_keys, find_column, first_rows, holds_chat
from .context import CONTEXT_CONVERTERS, context_columns
from .empty_columns import check_empty_columns
from .facts import DataFacts, Split
from .layouts import find_layout, find_task, takes_template
from .matching import match_chat_input, match_columns, match_inputs
from .opening import open_source
from .proposal import propose_columns
from .scan import scan
from .source import Keys, Role, Source
from .splits import SharedSplitState, check_split, reading_of, split_of
from .unsupported import check_label_columns, check_message_rows, check_preference, check_token_tags
from .unused import UnusedReport


@dataclass(frozen=True)
class _Choice:
    """The training data's columns that the job reads, whether the user named them or they were proposed."""

    text: list[str]
    target: str | None
    inputs: dict[str, Keys]  # The text, and the columns in the prompt.
    targets: dict[str, Keys]
    is_chosen: bool  # Whether the target holds the better answers of a preference file.
    rejected: list[str]  # The columns with the worse ones.
    warnings: list[str]


def describe(spec: Spec, kind: Kind, has_template: bool = False) -> DataFacts:
    """Decide the task, the columns and each split's dialect, or raise a `UserError` that says what to fix."""
    placeholders = list(dict.fromkeys(re.findall(r"\{([^{}]+)\}", spec.prompt)))
    train = open_source(spec.train, "train", spec, [*spec.text, *placeholders, *filter(None, [spec.target])])
    in_prompt = [name for name in placeholders if find_column(train, name)]
    if len(spec.text) > 2 and not in_prompt:
        raise UserError(
            "text takes one column, or two for a sentence pair. "
            "To combine more columns, write a prompt that names each of them as {column}."
        )
    choice = _choose_columns(train, spec, kind, in_prompt)
    text, target, inputs, targets = choice.text, choice.target, choice.inputs, choice.targets
    warnings = choice.warnings + _prompt_warnings(train, placeholders, in_prompt, spec.text)

    would_template = takes_template(spec, kind, has_template)
    is_answer = choice.is_chosen or (would_template and names.last_part(target or "") in names.ANSWER_NAMES)
    layout, layout_warnings = find_layout(train, inputs, targets, spec, kind, is_answer)
    task = find_task(train, layout, spec, kind)
    templated = layout == "chat" or (layout == "answers" and would_template)
    unused = UnusedReport(layout, templated, "chat" in TASKS[task].layouts, choice.rejected)
    shared = SharedSplitState(spec, layout, target, templated, unused, warnings=warnings + layout_warnings)
    train_split = check_split(shared, train, "train", inputs | targets)

    def other(location: str | list[str], role: Role) -> Split:
        source = open_source(location, role, spec, [] if train.is_unnamed else list(train.columns))
        columns, warnings = match_columns(source, train, inputs, targets, layout in ("labels", "numbers"))
        shared.warnings += warnings
        return check_split(shared, source, role, columns)

    validation = None
    if spec.validation is not None:
        validation = other(spec.validation, "validation")
    elif train.found.validation:
        validation = other(train.found.validation, "validation")
    tests = spec.test if isinstance(spec.test, dict) else {} if spec.test is None else {"test": spec.test}
    test_splits = {name: other(location, "test") for name, location in tests.items()}
    unused.add_unread_parts()
    return DataFacts(
        task=task,
        layout=layout,
        text=text,
        target=target,
        train=train_split,
        validation=validation,
        tests=test_splits,
        columns=list(train.columns),
        first_rows=first_rows(train),
        label_counts=shared.label_counts(),
        warnings=list(dict.fromkeys(shared.warnings + unused.warnings)),
        notes=unused.notes,
        templated=templated,
        context=shared.context,
    )


def describe_inputs(
    location: str | list[str], layout: Layout, columns: list[str], settings: Spec, with_context: bool = False
) -> Split:
    """Describe a file to predict on. No row is skipped, not even a blank one, so predictions line up with it."""
    source = open_source(location, "inputs", settings, columns)
    if layout == "chat":  # For a chat model, a plain text becomes a user message.
        keys = {columns[0]: match_chat_input(source, columns[0])}
        convert = {columns[0]: "chat" if holds_chat(source, keys[columns[0]]) else "user_turn"}
    else:  # A text to be continued gets no line break at its end.
        keys = match_inputs(source, columns)
        convert = dict.fromkeys(keys, "text")
    inputs = list(keys)
    if with_context:
        for kind, column in context_columns(source, keys, with_reasoning=False).items():
            keys[kind], convert[kind] = source.columns[column], CONTEXT_CONVERTERS[kind]
    scanned = scan(source, reading_of(keys, convert, inputs, None, None), None)
    return split_of(source, keys, convert, scanned, scanned.rows)


def _choose_columns(train: Source, spec: Spec, kind: Kind, in_prompt: list[str]) -> _Choice:
    given = list(dict.fromkeys([*spec.text, *in_prompt]))
    check_token_tags(train, spec)
    check_message_rows(train, spec)
    chosen, rejected = check_preference(train, spec, given)
    if spec.target:
        check_label_columns(train, spec, spec.target)
    _keys(train, [*given, *filter(None, [spec.target])])
    if spec.target is None and chosen:  # The better answers are the text, so no other column answers them.
        spec = spec.replace(target="")
    text, target = propose_columns(train, spec, kind, given, rejected)
    text = list(dict.fromkeys(spec.text or in_prompt or text))
    inputs, targets = _keys(train, [*text, *in_prompt]), _keys(train, [target] if target else [])
    if target and targets[target] in inputs.values():
        raise UserError(
            f"The target {target!r} is also an input, so the model would see the answer. Change text or target."
        )
    is_chosen = chosen is not None and train.columns[chosen] in targets.values()
    warnings = check_empty_columns(train, spec, given, text, target)
    return _Choice(text, target, inputs, targets, is_chosen, rejected, warnings)


def _keys(source: Source, columns: list[str]) -> dict[str, Keys]:
    return {name: column_keys(source, name) for name in columns}


def _prompt_warnings(train: Source, placeholders: list[str], in_prompt: list[str], text: list[str]) -> list[str]:
    named = _keys(train, in_prompt).values()
    return [
        f"The prompt's {{{name}}} is not a column, so it is kept as literal text.{suggestion(name, train.columns)}"
        for name in placeholders
        if name not in in_prompt and re.fullmatch(r"[\w. -]+", name)
    ] + [
        f"The column {name!r} is in text, but the prompt leaves it out, so it is not used. Add {{{name}}} to it."
        for name, keys in _keys(train, text).items()
        if in_prompt and keys not in named
    ]
