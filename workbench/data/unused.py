"""Names whatever a file holds that the job does not read: as a warning, or as a note if it is an id or metadata."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ..recipe.runtime.readers.lists import listed_items
from ..tasks.task import Layout
from . import names
from .columns import filled_values, sample_values
from .source import Keys, Role, Source
from .statistics import column_stats

NAMES_SHOWN = 20
_MEDIA_NAME = re.compile(r"(.*[_ ])?(image|img|picture|photo|audio|video)s?([_ ](url|path|file)s?)?")
_MEDIA_FILE = re.compile(r"(?i)data:(image|audio|video)/.*|\S+\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg)")
_CONTEXT_SHAPES = {
    "system": "a text",
    "history": "a list of messages, or of pairs of a question and its answer",
    "tools": "a list of functions, each with a name",
}
_PART_FIXES = {
    "sheet": " To read another one, set sheet.",
    "field": " To use such a field, put it in each row, or save its rows in a file of their own.",
}


@dataclass
class UnusedReport:
    """Collects over all the splits. A column is named for the first split that leaves it unused."""

    layout: Layout
    templated: bool
    can_be_templated: bool
    rejected: Collection[str]  # The columns with the rejected answers of a preference file.
    repeated: Collection[str] = ()  # Those that only repeat a part of what is read.
    takes_pairs: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    named: set[tuple[str, bool]] = field(default_factory=set)  # Each column's name, and whether it got only a note.
    sources: list[Source] = field(default_factory=list)

    def add(self, source: Source, role: Role, used: Collection[Keys]) -> None:
        self.sources.append(source)
        groups: dict[str | None, list[str]] = {}
        lists = {keys[:-1] for keys in used if isinstance(keys[-1], int)}  # Their other items are named further down.
        for column, keys in source.columns.items():
            is_repeated = names.normalized(column) in source.repeated  # Its record holds only the last of that name.
            has_values = keys in source.survey.filled or is_repeated or source.is_sampled
            if has_values and keys not in used and keys[:-1] not in lists:
                reason = self._reason(source, role, column, keys[0] in {other[0] for other in used})
                if (naming := (names.normalized(column), reason is None)) not in self.named:
                    self.named.add(naming)
                    groups.setdefault(reason, []).append(column)
        for reason, columns in groups.items():
            self._report(source, columns, reason)
        self._report_lists(source, used)

    def _report(self, source: Source, columns: list[str], reason: str | None) -> None:
        if reason is None:
            self.notes.append(f"{source.name}: {listed('column', columns)} not used.")
            return
        # Where the first rows do not show a column, the place tells the reader where to look for it.
        places = {source.survey.filled.get(source.columns[column], "") for column in columns}
        late = [place for place in source.survey.places if place in places and source.survey.places[0] not in places]
        first = f" The first value is in {late[0].removeprefix(f'{source.name}, ')}." if late else ""
        fix = reason.replace("{}", f"{{{columns[0]}}}")
        self.warnings.append(f"{source.name}: {listed('column', columns)} not used.{first} {fix}")

    def _reason(self, source: Source, role: Role, column: str, is_beside_used: bool) -> str | None:
        """What to say of a column that may be meant for training, or None if it is an id or metadata."""
        values, kind = filled_values(source, column), names.context_kind(column)
        if names.normalized(column) in source.repeated:
            return "Several columns have the same name. To use one of them, rename it."
        if not values or column in self.repeated:
            return None
        if column in self.rejected and self.takes_pairs:
            return "A row is one pair. To train on more of its rejected answers, give each a row of its own."
        if column in self.rejected:
            return "To learn from the rejected answers too, set task = preference."
        if self.layout == "tags":
            is_words = names.is_metadata(column) or names.last_part(column) in names.WORD_NAMES
            is_tags = not is_words and any(listed_items(value) for value in values)
            return "To learn the tags in such a column instead, set it as the target." if is_tags else None
        if any(_MEDIA_NAME.fullmatch(str(key).lower()) for key in source.columns[column]) or any(
            isinstance(value, bytes) or (isinstance(value, str) and _MEDIA_FILE.fullmatch(value)) for value in values
        ):
            return "Only text is trained on, and no images, audio or video. Remove any rows that depend on them."
        if not kind and self._is_metadata(source, column, is_beside_used):
            return None
        if kind and self.can_be_templated and not self.templated:
            needs = "set chat_template = true" if self.layout == "answers" else "set a target and chat_template = true"
            return f"To train on such context as part of a conversation, {needs}."
        if kind in _CONTEXT_SHAPES and self.templated:
            return f"It would be read if it were the only such column, and held {_CONTEXT_SHAPES[kind]}."
        if self.layout == "chat":
            return "To train on such a column, put its content in the messages."
        if role != "train" and names.normalized(column) not in map(names.normalized, self.sources[0].columns):
            return "To use such a column, add it to the training data too."
        if self.layout == "stream" or names.last_part(column) in names.TARGET_NAMES:
            return "To use such a column, set it as the target, or name it in prompt as {}."
        return "To use such a column, name it in text, or write a prompt that names each input column, as in {}."

    def _is_metadata(self, source: Source, column: str, is_beside_used: bool) -> bool:
        """`is_beside_used` says that the job reads another part of the same object."""
        stats, values = column_stats(source, column), filled_values(source, column)
        if stats.is_chat or any(isinstance(value, list | dict) for value in values):
            return False
        words = [len(str(value).split()) for value in values]
        if names.is_metadata(column) or stats.is_counter:
            return not stats.is_free_text or max(words) <= 8
        is_part = is_beside_used or 0 in source.columns[column]
        if is_part or names.is_known(names.last_part(column)) or "weight" in column.lower():
            return False
        is_repeated_word = stats.is_categorical and max(words) == 1 and len(values) >= 2 * stats.distinct
        if stats.is_numeric or is_repeated_word or all(isinstance(value, bool) for value in values):
            return self.layout not in ("labels", "numbers", "label_sets")  # There it may be a feature or a target.
        are_identifiers = sum("_" in str(value) for value in values) > len(values) / 2
        return max(words) <= 2 and (are_identifiers or not stats.is_free_text)

    def _report_lists(self, source: Source, used: Collection[Keys]) -> None:
        for keys in used:
            for index, key in enumerate(keys):
                if isinstance(key, int) and (place := source.survey.longer_lists.get(keys[:index])):
                    read = sorted({str(other[index]) for other in used if other[:index] == keys[:index]})
                    if len(read) == 1 or _longest(source, keys[:index]) > len(read):
                        self.warnings.append(
                            f"{place}: the list {'.'.join(map(str, keys[:index]))!r} has more items than the job "
                            f"reads (only number {' and '.join(read)}, counted from 0), and those are not used. "
                            "To train on them, give each a row of its own."
                        )

    def add_unread_parts(self) -> None:
        """Name the sheets of a workbook, and the fields of a JSON document, that no split reads."""
        for source in self.sources:
            part = "sheet" if "sheet" in source.dialect else "field"
            read = {other.dialect.get(part) for other in self.sources if other.name == source.name}
            for holds_data, messages in ((True, self.warnings), (False, self.notes)):
                unread = [name for name, data in source.unread.items() if data == holds_data and name not in read]
                if unread and source is next(other for other in self.sources if other.name == source.name):
                    fix = _PART_FIXES[part] if holds_data else ""
                    messages.append(
                        f"{source.name}: only the {part} {source.dialect[part]!r} is read, "
                        f"so {listed(part, unread)} not used.{fix}"
                    )


def _longest(source: Source, keys: Keys) -> int:
    return max(len(items) for items in sample_values(source, keys) if isinstance(items, list))


def listed(noun: str, items: Iterable[str]) -> str:
    """For example: the columns 'a' and 'b' are."""
    shown = list(map(repr, items))
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN:] = [f"{len(shown) - NAMES_SHOWN:,} more"]
    return (
        f"the {noun} {shown[0]} is" if len(shown) == 1 else f"the {noun}s {', '.join(shown[:-1])} and {shown[-1]} are"
    )
