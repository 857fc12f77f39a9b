"""A job's data, found, sniffed and checked row by row before anything is launched."""

import re

from ..errors import UserError
from ..spec import Spec, Task, suggestion
from .columns import find_column, first_rows, is_chat, no_such_column, sample_values
from .facts import DataFacts, Layout, Split
from .matching import match_columns, match_inputs
from .opening import open_source
from .proposal import Kind, propose_columns
from .scan import scan
from .source import Keys, Role, Source
from .splits import Job, check_split, split_of
from .targets import target_layout


def describe(spec: Spec, kind: Kind) -> DataFacts:
    """Settle the task, the columns and each split's dialect, or raise a `UserError` that says what to mend."""
    words = list(dict.fromkeys(re.findall(r"\{([^{}]+)\}", spec.prompt)))
    train = open_source(spec.train, "train", spec, [*spec.text, *words, *filter(None, [spec.target])])
    in_prompt = [word for word in words if find_column(train, word)]
    if len(spec.text) > 2 and not in_prompt:
        raise UserError("text takes one column, or two for a pair. To join more, write a prompt with {column} in it.")
    given = spec.text or in_prompt
    _keys(train, [*given, *filter(None, [spec.target])])
    text, target = propose_columns(train, spec, kind, [*given, *(name for name in in_prompt if name not in given)])
    text = list(dict.fromkeys(given or text))
    inputs, targets = _keys(train, [*text, *in_prompt]), _keys(train, [target] if target else [])
    if target and targets[target] in inputs.values():
        raise UserError(f"The target {target!r} is also an input, which gives the answer away. Set text or target.")

    layout = _layout(train, inputs, targets, spec, kind)
    task = _task(train, layout, spec, kind)
    job = Job(spec, layout, target)
    job.warnings += _prompt_warnings(train, words, in_prompt) + _list_warnings(train, inputs | targets)
    if layout == "chat" and find_column(train, "system"):
        job.warnings.append("The column system is not used. To train on it, make it each conversation's first turn.")
    train_split = check_split(job, train, "train", inputs | targets)

    def other(location: str | list[str], role: Role) -> Split:
        source = open_source(location, role, spec, [] if train.is_unnamed else list(train.columns))
        columns, warnings = match_columns(source, train, inputs, targets, layout in ("labels", "numbers"))
        job.warnings += warnings
        return check_split(job, source, role, columns)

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
        label_counts=job.label_counts(),
        warnings=list(dict.fromkeys(job.warnings)),
    )


def describe_inputs(location: str | list[str], layout: Layout, columns: list[str], settings: Spec) -> Split:
    """A file to predict on. Each of its rows gives one row, blank ones too."""
    source = open_source(location, "inputs", settings, columns)
    keys = match_inputs(source, columns)
    is_typed = layout == "chat" and not any(map(is_chat, sample_values(source, keys[columns[0]])))
    scanned = scan(source, tuple(keys.values()), None, layout == "chat" and not is_typed, None)
    # A text to continue takes no line end, and one that is put to a chat model is the user's turn.
    converter = "user_turn" if is_typed else "chat" if layout == "chat" else "text"
    return split_of(source, keys, dict.fromkeys(keys, converter), scanned, scanned.rows)


def _keys(source: Source, names: list[str]) -> dict[str, Keys]:
    found = {}
    for name in names:
        if (keys := find_column(source, name)) is None:
            raise no_such_column(source, name, "Set text and target to columns that it has.")
        found[name] = keys
    return found


def _layout(train: Source, inputs: dict[str, Keys], targets: dict[str, Keys], spec: Spec, kind: Kind) -> Layout:
    if any(is_chat(value) for keys in inputs.values() for value in sample_values(train, keys)):
        if len(inputs) > 1 or targets:
            raise UserError(f"{train.name} holds conversations. Set text to that column alone, and unset target.")
        return "chat"
    for target, keys in targets.items():
        scanned = scan(train, tuple(inputs.values()), keys, False, train.limit)
        return target_layout(scanned, train, target, spec, kind)
    return "stream" if train.is_plain_text else "documents"


def _task(train: Source, layout: Layout, spec: Spec, kind: Kind) -> Task:
    if layout in ("labels", "numbers"):
        return "classification" if layout == "labels" else "regression"
    task: Task = spec.task if spec.task != "auto" else "seq2seq" if kind == "encoder_decoder" else "causal_lm"
    if layout == "chat" and (task != "causal_lm" or kind != "decoder"):
        raise UserError(f"{train.name} holds conversations, which take a decoder such as Llama and task = causal_lm.")
    if task in ("classification", "regression") or (spec.task == "auto" and kind == "encoder"):
        needs = "An encoder" if spec.task == "auto" else task.capitalize()
        if train.is_plain_text:
            cure = "is read as plain text. For a table, set file_format = csv; else choose a model that writes text"
        else:
            cure = f"has none that stands out. Set target to one of: {', '.join(list(train.columns)[:30])}"
        raise UserError(f"{needs} needs a target column, and {train.name} {cure}.")
    return task


def _prompt_warnings(train: Source, words: list[str], in_prompt: list[str]) -> list[str]:
    return [
        f"The prompt's {{{word}}} names no column, so it stays as it is written.{suggestion(word, train.columns)}"
        for word in words
        if word not in in_prompt and re.fullmatch(r"[\w. -]+", word)
    ]


def _list_warnings(train: Source, columns: dict[str, Keys]) -> list[str]:
    return [
        f"{name} is one item of a list, and some rows have more items, which are not used."
        for name, keys in columns.items()
        if any(
            isinstance(items, list) and len(items) > 1
            for index, key in enumerate(keys)
            if isinstance(key, int)
            for items in sample_values(train, keys[:index])
        )
    ]
