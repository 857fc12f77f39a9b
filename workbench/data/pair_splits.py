"""Matches and checks the two answers of each pair, in one split of a preference file."""

from ..errors import UserError
from .columns import column_keys, find_column, no_such_column
from .matching import match_chat_input, match_columns
from .pairs import REJECTED
from .scan import Scan
from .source import Keys, Role, Source


def match_pairs(
    source: Source, role: Role, train: Source, inputs: dict[str, Keys], target: dict[str, Keys], rejected: str
) -> tuple[dict[str, Keys], list[str]]:
    """Like `match_columns`, with the worse answer as well. A test set that lacks either answer is read without both."""
    better = next(iter(target or inputs))
    if role == "test" and not target and not train.is_unnamed and not find_column(source, better):
        return {better: match_chat_input(source, better)}, [_predictions_only(source, better)]
    columns, warnings = match_columns(source, train, inputs, target | {rejected: column_keys(train, rejected)}, False)
    if rejected in columns and better in columns:
        return {REJECTED if name == rejected else name: keys for name, keys in columns.items()}, warnings
    missing = rejected if better in columns else better
    if role != "test":
        raise no_such_column(source, missing, "Validation data needs both answers. Without them it can be a test set.")
    if missing == rejected and not target:  # With a target, the check of the split says so.
        warnings.append(_predictions_only(source, missing))
    elif missing == rejected:
        warnings.append(f"{source.name} has no {rejected!r} values, so its {better!r} values are not used either.")
    return {name: keys for name, keys in columns.items() if name in inputs}, warnings


def _predictions_only(source: Source, column: str) -> str:
    return f"{source.name} has no {column!r} values to score against, so it gets predictions only."


def check_pairs(
    source: Source, role: Role, scanned: Scan, rejected: str, is_chat: bool, is_whole: bool
) -> tuple[bool, list[str]]:
    """Whether the split keeps its pairs, with any warnings. With `is_whole`, both answers include the prompt."""
    empty, equal, unshared = scanned.pairs.empty, scanned.pairs.equal, scanned.pairs.unshared
    if empty.count == scanned.rows and role == "test":
        return False, [_predictions_only(source, rejected)]
    if empty.count == scanned.rows:
        raise UserError(f"{source.name}: {rejected!r} is empty in every row. Set rejected to another column.")
    if missing := scanned.pairs.missing:
        if role != "test":
            raise UserError(f"{missing}: {rejected!r} has no messages. Fill it in, or remove such rows.")
        return False, [f"{missing}: {rejected!r} has no messages, so this test set gets predictions only."]
    if equal.count + empty.count == scanned.rows and role == "train":
        raise UserError(f"{source.name}: the two answers are the same in every row. Set rejected to another column.")
    warnings = []
    if empty:
        warnings.append(f"{empty}: {rejected!r} is empty. Such pairs are kept, with an empty answer as the worse one.")
    if scanned.pairs.empty_message:
        warnings.append(f"{scanned.pairs.empty_message}: the better answer is empty. Such pairs are kept.")
    if equal:
        warnings.append(f"{equal}: the two answers are the same. Such pairs are kept, but teach nothing.")
    if is_whole and unshared.count * 2 > scanned.rows:
        fix = "Give both the same turns before the answer" if is_chat else "Set text to the column with the prompt"
        raise UserError(f"{unshared}: the two answers do not start with the same prompt. {fix}, or add it to both.")
    if is_whole and unshared:
        warnings.append(
            f"{unshared}: the two answers do not start with the same prompt, so they are no comparison. "
            "Fix or remove such rows."
        )
    return True, warnings
