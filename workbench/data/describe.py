"""Locates a job's data, detects its format and validates every row, before anything is launched."""

import re

from ..errors import UserError
from ..spec import Spec, TaskName, suggestion
from ..tasks import TASKS, natural_task
from ..tasks.task import WITH_TARGET, Kind, Layout
from . import names
from .columns import find_column, first_rows, holds_chat, no_such_column, sample_values
from .context import CONTEXT_CONVERTERS, context_columns, verdict_column
from .facts import DataFacts, Split
from .matching import match_chat_input, match_columns, match_inputs
from .opening import open_source
from .proposal import propose_columns, starts_conversations
from .scan import Reading, scan
from .source import Keys, Role, Source
from .splits import SharedSplitState, check_split, reading_of, split_of
from .targets import target_layout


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
    given = spec.text or in_prompt
    _keys(train, [*given, *filter(None, [spec.target])])
    text, target = propose_columns(train, spec, kind, [*given, *(name for name in in_prompt if name not in given)])
    text = list(dict.fromkeys(given or text))
    inputs, targets = _keys(train, [*text, *in_prompt]), _keys(train, [target] if target else [])
    if target and targets[target] in inputs.values():
        raise UserError(
            f"The target {target!r} is also an input, so the model would see the answer. Change text or target."
        )

    takes_template = _takes_template(spec, kind, has_template)
    layout = _layout(train, inputs, targets, spec, kind, takes_template)
    task = _task(train, layout, spec, kind)
    templated = layout == "chat" or (layout == "answers" and takes_template)
    shared = SharedSplitState(spec, layout, target, templated)
    shared.warnings += _prompt_warnings(train, placeholders, in_prompt) + _list_warnings(train, inputs | targets)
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
        warnings=list(dict.fromkeys(shared.warnings)),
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


def _keys(source: Source, columns: list[str]) -> dict[str, Keys]:
    found = {}
    for name in columns:
        if (keys := find_column(source, name)) is None:
            raise no_such_column(source, name, "Set text and target to columns that it has.")
        found[name] = keys
    return found


def _takes_template(spec: Spec, kind: Kind, has_template: bool) -> bool:
    """Whether prompt and answer columns would go through a chat template."""
    is_wanted = (has_template and not spec.prompt) if spec.chat_template == "auto" else bool(spec.chat_template)
    return is_wanted and "chat" in natural_task(spec.task, kind).layouts


def _layout(
    train: Source, inputs: dict[str, Keys], targets: dict[str, Keys], spec: Spec, kind: Kind, takes_template: bool
) -> Layout:
    if any(holds_chat(train, keys) for keys in (inputs | targets).values()):
        _check_chat_columns(train, inputs, targets)
        return "chat"
    for target, keys in targets.items():
        if spec.task != "auto":
            return next((layout for layout in TASKS[spec.task].layouts if layout in WITH_TARGET), "answers")
        if names.last_part(target) in names.ANSWER_NAMES:
            has_verdict = kind == "decoder" and verdict_column(train, [*inputs.values(), keys], beside_chat=False)
            if takes_template or has_verdict:
                return "answers"
        return target_layout(scan(train, Reading(tuple(inputs.values()), keys), train.limit), train, target, kind)
    return "stream" if train.is_plain_text else "documents"


def _check_chat_columns(train: Source, inputs: dict[str, Keys], targets: dict[str, Keys]) -> None:
    if len(inputs) > 1:
        raise UserError(f"{train.name} holds conversations. Set text to one column only, and name no other in prompt.")
    for target, keys in targets.items():
        if not holds_chat(train, keys):
            if names.last_part(target) in (*names.CLASS_NAMES, *names.NUMBER_NAMES, *names.VERDICT_NAMES):
                raise UserError(
                    f"{train.name} holds conversations, so the target must be the assistant's answer, which "
                    f"{target!r} is not. Leave target unset to train on the conversations."
                )
        elif starts_conversations(train, target):
            raise UserError(
                f"{train.name}: {target!r} holds whole conversations, with their prompts. "
                f"Set text to {target!r}, and leave target unset."
            )


def _task(train: Source, layout: Layout, spec: Spec, kind: Kind) -> TaskName:
    """Whether the task that the user chose suits the model is for the planner to say."""
    suited = [name for name, task in TASKS.items() if layout in task.layouts and kind in task.model_kinds]
    if layout == "chat" and not (suited and spec.task in ("auto", *suited)):
        raise UserError(
            f"{train.name} holds conversations, which need a decoder-only model such as Llama, and task = causal_lm."
        )
    task = natural_task(spec.task, kind)
    if task.needs_target and layout not in WITH_TARGET:
        needs = "An encoder-only model" if spec.task == "auto" else task.title
        if train.is_plain_text:
            fix = "is read as plain text. If it is a table, set file_format = csv. If not, choose a generative model"
        else:
            fix = f"has no obvious one. Set target to one of: {', '.join(list(train.columns)[:30])}"
        raise UserError(f"{needs} needs a target column, and {train.name} {fix}.")
    if spec.task != "auto" and layout not in task.layouts:
        raise UserError(f"{spec.task} cannot learn from the {layout} in {train.name}. Change task, target or the data.")
    return suited[0] if spec.task == "auto" else spec.task


def _prompt_warnings(train: Source, placeholders: list[str], in_prompt: list[str]) -> list[str]:
    return [
        f"The prompt's {{{name}}} is not a column, so it is kept as literal text.{suggestion(name, train.columns)}"
        for name in placeholders
        if name not in in_prompt and re.fullmatch(r"[\w. -]+", name)
    ]


def _list_warnings(train: Source, columns: dict[str, Keys]) -> list[str]:
    return [
        f"{name} is a single item of a list. Some rows have more items in that list, and those are not used."
        for name, keys in columns.items()
        if any(
            isinstance(items, list) and len(items) > 1
            for index, key in enumerate(keys)
            if isinstance(key, int)
            for items in sample_values(train, keys[:index])
        )
    ]
