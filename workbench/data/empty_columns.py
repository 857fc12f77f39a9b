"""Keeps another column from quietly taking the place of a text or a target that is empty in every row."""

from ..errors import UserError
from ..spec import Spec
from . import names
from .columns import filled_values
from .source import Source
from .statistics import column_stats


def check_empty_columns(source: Source, spec: Spec, given: list[str], text: list[str], target: str | None) -> list[str]:
    """Returns warnings, or raises an error where the proposed column cannot be what was meant."""
    empty, warnings = _empty_columns(source), []
    stats, name = column_stats(source, text[0]) if not given else None, names.last_part(text[0])
    if stats and not stats.is_chat and name not in names.TEXT_NAMES:
        has_sentences = any(" " in str(value) for value in filled_values(source, text[0]))
        is_text = stats.is_free_text and (has_sentences or not stats.is_categorical) and not names.is_metadata(name)
        if (column := names.first_named(names.TEXT_NAMES, empty)) and (name in names.TARGET_NAMES or not is_text):
            raise _empty_error(source, column, "text")
        if column := names.first_named(names.MAIN_TEXT_NAMES, empty):
            if not is_text or column in names.CHAT_NAMES:
                raise _empty_error(source, column, "text")
            warnings.append(f"{source.name}: {column!r} is empty in every row, so {text[0]!r} is read as the text.")
    is_whole_chat = name in names.CHAT_NAMES and name != "prompt"
    if spec.target is None and not is_whole_chat and not (target and names.last_part(target) in names.TARGET_NAMES):
        answer = names.first_named([*names.REPLY_NAMES, "target", "target_text", "tgt"], empty)
        if answer and name not in names.DOCUMENT_NAMES:
            raise _empty_error(source, answer, "target")
        if column := answer or names.first_named([*names.CLASS_NAMES[:4], *names.ANSWER_NAMES], empty):
            instead = f"{target!r} is read as the target" if target else "the job has no target"
            warnings.append(f"{source.name}: {column!r} is empty in every row, so {instead}.")
    return warnings


def _empty_columns(source: Source) -> list[str]:
    return [name for name, keys in source.columns.items() if keys not in source.survey.filled]


def _empty_error(source: Source, column: str, setting: str) -> UserError:
    rows = "every row that was read" if source.limit or source.is_sampled else "every row"
    none = ', or to "" for none' if setting == "target" else ""
    return UserError(
        f"{source.name}: {column!r} is empty in {rows}. Fill it in, or set {setting} to another column{none}."
    )


def no_text_column(source: Source) -> UserError:
    if empty := names.first_named(names.MAIN_TEXT_NAMES, _empty_columns(source)):
        return _empty_error(source, empty, "text")
    offered = ", ".join(list(source.columns)[:30])
    return UserError(f"{source.name} has no column that looks like text. Set text to one of: {offered}.")
