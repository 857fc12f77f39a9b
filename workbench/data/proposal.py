"""Proposes the text and target columns from their names and from a sample of rows."""

from collections.abc import Collection
from contextlib import suppress

from ..errors import UserError
from ..spec import Spec
from ..tasks import TASKS, natural_task
from ..tasks.task import Kind
from . import names
from .chat_proposal import propose_chat
from .columns import column_keys, find_column, holds_chat, sample_values
from .context import context_columns, verdict_column
from .empty_columns import no_text_column
from .source import Source
from .statistics import ColumnStats, column_stats


def propose_columns(
    source: Source, spec: Spec, kind: Kind, given: list[str], withheld: Collection[str] = ()
) -> tuple[list[str], str | None]:
    """`given` lists the input columns that the user named, in `text` or in the prompt. `withheld` is never proposed."""
    if source.is_plain_text:
        return given or ["text"], spec.target or None
    taken = {find_column(source, name) for name in [*given, spec.target, *withheld] if name}
    unused = {name: column_stats(source, name) for name, keys in source.columns.items() if keys not in taken}
    if source.dialect["reader"] == "aligned":
        return given or ["source"], spec.target or ("target" if spec.target is None and "target" in unused else None)
    context = context_columns(source, {name: keys for name in given if (keys := find_column(source, name))}).values()
    others = {name: column for name, column in unused.items() if name not in context}
    if len(others) < len(unused):
        with suppress(UserError):  # A context column is the text or the target only where no other column can be.
            text, target = _propose(source, others, spec, kind, given)
            is_whole = holds_chat(source, column_keys(source, text[0])) or names.first_named(names.DOCUMENT_NAMES, text)
            if target or spec.target == "" or (is_whole and not natural_task(spec.task, kind).needs_target):
                return text, target
    return _propose(source, unused, spec, kind, given)


def _propose(
    source: Source, unused: dict[str, ColumnStats], spec: Spec, kind: Kind, given: list[str]
) -> tuple[list[str], str | None]:
    task = natural_task(spec.task, kind)
    chats = [name for name, column in unused.items() if column.is_chat]
    unused = {name: column for name, column in unused.items() if column.distinct and not column.is_chat}
    if chat := propose_chat(source, chats, list(unused), spec, given):
        return chat[0] or _text(source, unused, pair=False), chat[1]
    if not given and spec.target is None and (pair := _language_pair(list(unused), spec)):
        return [pair[0]], pair[1]
    target = spec.target or None
    if spec.target is None and task.takes_target:
        has_reply = names.first_named([*names.REPLY_NAMES, "solution"], list(unused)) and len(unused) + len(given) > 2
        is_generative = task.writes_text if spec.task != "auto" else kind == "decoder"
        verdict = verdict_column(source, (), beside_chat=False)
        if verdict and is_generative and (has_reply or not names.is_known(verdict)):
            unused = {name: column for name, column in unused.items() if name != verdict}
        target = _target(source, unused, spec, given, task.needs_target)
    rest = {name: column for name, column in unused.items() if name != target}
    if target and not given:
        rest = {name: column for name, column in rest.items() if not _is_whole_example(source, name, target, rest)}
    if target and names.last_part(target) in names.ANSWER_NAMES:  # A worked solution would give its answer away.
        rest = {name: column for name, column in rest.items() if names.last_part(name) != "solution"} or rest
    return given or _text(source, rest, pair=target is not None), target


def _is_whole_example(source: Source, column: str, target: str, others: Collection[str]) -> bool:
    """Whether a column repeats the prompt and the answer, as `text` does in Alpaca. As an input, it would leak."""
    prompt = names.first_named(["instruction", "prompt", "question"], [name for name in others if name != column])
    if prompt is None:
        return False
    rows = zip(*(sample_values(source, column_keys(source, name)) for name in (column, prompt, target)), strict=True)
    repeats = sum(str(asked) in str(text) and str(answer) in str(text) for text, asked, answer in rows)
    return repeats > len(source.sample) / 2


def _language_pair(columns: list[str], spec: Spec) -> tuple[str, str] | None:
    """The columns that the language codes refer to. For example, en_XX and eng_Latn both match `translation.en`."""
    codes = [(code or "").lower() for code in (spec.source_language, spec.target_language)]
    first, second = (names.first_named([code, code.split("_")[0], code[:2]], columns) for code in codes)
    return (first, second) if first and second and first != second else None


def _target(
    source: Source, unused: dict[str, ColumnStats], spec: Spec, given: list[str], needs_value: bool
) -> str | None:
    usable = [name for name, column in unused.items() if not names.is_metadata(name) and not column.is_counter]
    texts = [name for name in usable if unused[name].is_free_text and not unused[name].is_categorical]
    task = None if spec.task == "auto" else TASKS[spec.task]
    generates, wants_numbers = bool(task and task.writes_text), bool(task and "numbers" in task.layouts)
    preferred = names.NUMBER_NAMES if wants_numbers else names.CLASS_NAMES if needs_value else []
    if generates:
        # Given labelled reviews, a language model trains on the reviews and not the labels, unless a prompt is set.
        preferred = ["target", "target_text", *names.ANSWER_NAMES]
    asks_label = not generates or bool(task and task.answers_with_labels) or bool(spec.prompt)
    named = names.first_named(preferred + (names.TARGET_NAMES if asks_label else []), list(unused))
    if named and (given or len(unused) > 1):
        return named
    if not given and len(unused) < 2:
        return None
    longest = None if given else max(unused, key=lambda name: unused[name].length)
    values = [name for name in usable if name != longest and not names.is_known(name)]
    classes = [name for name in values if unused[name].is_categorical or name in source.classes]
    varied = [name for name in classes if unused[name].distinct > 1]
    numbers = [name for name in values if unused[name].is_numeric]
    is_document = names.first_named(names.DOCUMENT_NAMES, given or texts) is not None
    if wants_numbers and numbers:
        return numbers[-1]
    if asks_label and (varied or (classes and len(unused) + len(given) == 2)):
        return (varied or classes)[-1]
    if needs_value or (asks_label and not is_document and len(texts) + len(given) < 2):
        short = [name for name in values if unused[name].length <= 30]
        return next(reversed(numbers or classes or short), None)
    inputs = given or _text(source, unused, pair=False)
    answers = [name for name in texts if name not in inputs]
    if is_document or not answers:
        return None
    return answers[-1] if given or names.is_known(names.last_part(inputs[0])) else texts[-1]


def _text(source: Source, unused: dict[str, ColumnStats], pair: bool) -> list[str]:
    columns = list(unused)
    for first, second in names.PAIRS if pair else []:
        found = [names.first_named([name], columns) for name in (first, second)]
        if all(found):
            return [name for name in found if name]
    if named := names.first_named(names.TEXT_NAMES, columns):
        return [named]
    texts = [name for name in columns if unused[name].is_free_text]
    texts = [name for name in texts if not names.is_metadata(name)] or texts
    texts = [name for name in texts if not unused[name].is_categorical] or texts
    texts = texts or [name for name in columns if not unused[name].is_numeric]
    if not texts:
        raise no_text_column(source)
    longest = max(texts, key=lambda name: unused[name].length)
    alike = [name for name in texts if unused[name].length >= unused[longest].length / 3]
    return alike if pair and len(alike) == 2 else [longest]
