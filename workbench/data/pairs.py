"""Finds the better and the worse answers of a preference file, and the prompt that they answer."""

import re
from dataclasses import dataclass, field
from os.path import commonprefix

from ..errors import UserError
from ..spec import Spec
from ..tasks import TASKS
from ..tasks.task import Kind
from . import names
from .chat_proposal import starts_conversations
from .columns import column_keys, column_name, filled_values, holds_chat, sample_values
from .context import context_columns
from .conversations import messages_in
from .names import ANSWER_WORD
from .source import Source
from .statistics import column_stats
from .unsupported import check_comparison

REJECTED = "rejected"  # The name under which the script's rows hold the worse answer.
# The names of the better and the worse answer, without separators. A name may also have a word for an answer.
_PREFERRED = re.compile(
    rf"{ANSWER_WORD}?(chosen|preferred|accepted|winner|winning){ANSWER_WORD}?"
    rf"|(good|better|best|positive|win){ANSWER_WORD}|{ANSWER_WORD}(good|better|positive|win|[jw])"
)
_REJECTED = re.compile(
    rf"{ANSWER_WORD}?(reject(ed)?|(non|not|dis|un|less)preferred|loser|losing){ANSWER_WORD}?"
    rf"|(bad|worse|worst|negative|lose){ANSWER_WORD}|{ANSWER_WORD}(bad|worse|negative|lose|[kl])"
)
_CANDIDATE = re.compile(rf"({ANSWER_WORD}|humanref)[ab012]")
_ABOUT_AN_ANSWER = re.compile(r"chosen|rejected|preferred|accepted|winner|loser", re.IGNORECASE)


@dataclass(frozen=True)
class Pairs:
    """What a job does with a preference file."""

    spec: Spec  # With the better answers as its target, or as its text where they include the prompt.
    chosen: str
    worse: list[str]  # Every column that holds worse answers.
    rejected: str | None = None  # The one that is read. None where only the better answers are trained on.
    repeated: list[str] = field(default_factory=list)  # The columns that only repeat a part of the better answers.
    about: list[str] = field(default_factory=list)  # Those that describe one answer, such as chosen_model.
    warnings: list[str] = field(default_factory=list)


def find_pairs(source: Source, spec: Spec, kind: Kind, given: list[str]) -> Pairs | None:
    """`given` lists the input columns that the user named."""
    is_asked = TASKS[spec.task].takes_pairs if spec.task != "auto" else spec.rejected is not None
    chosen, worse = _answer_columns(source, spec, is_asked)
    if not (chosen and worse):
        if is_asked:
            raise UserError(
                f"{source.name} has no obvious pair of a better and a worse answer. Set target to the better and "
                f"rejected to the worse, among: {', '.join(list(source.columns)[:30])}."
            )
        return None
    choices = {names.normalized(name) for name in [*given, spec.target or ""]}
    is_target_worse = names.normalized(spec.target or "") in map(names.normalized, worse)
    if not is_asked and not is_target_worse:
        is_other_job = given and spec.target is not None and choices.isdisjoint(map(names.normalized, worse))
        if names.normalized(chosen) in choices or is_other_job:
            return Pairs(spec.replace(target=spec.target or ""), chosen, worse)  # No other column answers them.
    finding = (
        f"{source.name} is a preference dataset, with a better answer in {chosen!r} and a worse one in {worse[0]!r}"
    )
    if not choices.isdisjoint(map(names.normalized, worse)):
        raise UserError(f"{finding}, so {worse[0]!r} cannot be the text or the target. Leave those unset.")
    if spec.target and not is_asked:
        raise UserError(f"{finding}. To learn {spec.target!r} from it, set text as well. Otherwise leave target unset.")
    trains_pairs = is_asked or spec.task == "auto"
    if trains_pairs and kind != "decoder":
        other = " To train this one on the better answers alone, set task = seq2seq." * (kind == "encoder_decoder")
        raise UserError(f"{finding}. Training on preferences needs a decoder-only model, such as Llama.{other}")
    if spec.task != "auto" and not TASKS[spec.task].writes_text:
        raise UserError(f"{finding}. Set task = preference, or set text and target to other columns.")
    if trains_pairs:
        _check_shapes(source, chosen, worse[0])
        spec = spec.replace(task=next(name for name, task in TASKS.items() if task.takes_pairs))
    rejected = worse[0] if trains_pairs else None
    if not _includes_prompt(source, spec, given, chosen, worse):
        about = [name for name in source.columns if name != chosen and _ABOUT_AN_ANSWER.search(name)]
        warnings = [
            f"{source.name}: the answers start with the prompt in {name!r}, so the model sees it twice. "
            "To avoid that, leave text and target unset."
            for name in given
            if all(_starts_with(source, answer, name) for answer in (chosen, worse[0]))
        ]
        return Pairs(spec.replace(target=chosen), chosen, worse, rejected, about=about, warnings=warnings)
    repeated = [name for name in source.columns if name not in (chosen, *worse) and _is_inside(source, name, chosen)]
    inputs = {column_name(source, column_keys(source, name)) for name in given}
    if others := sorted(inputs - {chosen, *([] if spec.prompt else repeated)}):
        raise UserError(
            f"{finding}. They are read with the prompt that they start with, so {others[0]!r} cannot be an input too. "
            "Leave text, target and prompt unset."
        )
    if rejected and "{" in spec.prompt:
        raise UserError(f"{finding}. They include their prompts, so a template cannot be filled in. Unset prompt.")
    return Pairs(spec.replace(text=[chosen], target=""), chosen, worse, rejected, repeated)


def _answer_columns(source: Source, spec: Spec, is_asked: bool) -> tuple[str | None, list[str]]:
    texts = {
        column: [names.squeezed(key) for key in keys if isinstance(key, str)]
        for column, keys in source.columns.items()
        if (is_asked and names.normalized(column) in ("chosen", REJECTED)) or not _is_number_or_flag(source, column)
    }

    def named(pattern: re.Pattern[str]) -> list[str]:
        # A nested column counts where it holds the answer, as chosen.text does and chosen.model does not.
        return [
            column
            for column, (*outer, own) in texts.items()
            if pattern.fullmatch(own) or (outer and pattern.fullmatch(outer[-1]) and re.fullmatch(ANSWER_WORD, own))
        ]

    rejected, chosen = named(_REJECTED), next(iter(named(_PREFERRED)), None)
    if is_asked and spec.rejected:
        own = column_name(source, column_keys(source, spec.rejected))
        rejected, chosen = [own, *(name for name in rejected if name != own)], None if chosen == own else chosen
    if is_asked and (better := spec.target or (spec.text[0] if spec.text and spec.target == "" else None)):
        chosen = column_name(source, column_keys(source, better))
        rejected = [name for name in rejected if name != chosen or not spec.rejected or name == rejected[0]]
    if rejected and not chosen and (is_asked or "rejected" in rejected[0].lower()):
        others = [name for name in texts if name not in rejected]
        chosen = names.first_named([*names.REPLY_NAMES, "messages", "conversations"], others)
    if not (chosen and rejected):
        check_comparison(source, spec, named(_CANDIDATE))
    return chosen, rejected


def _is_number_or_flag(source: Source, column: str) -> bool:
    values = filled_values(source, column)[:50]
    return all(isinstance(value, int | float) or str(value).lower() in ("0", "1", "true", "false") for value in values)


def _check_shapes(source: Source, chosen: str, rejected: str) -> None:
    shapes = [_shape(source, column) for column in (chosen, rejected)]
    if shapes[0] != shapes[1] and filled_values(source, rejected):
        raise UserError(
            f"{source.name}: {chosen!r} holds {shapes[0]}, but {rejected!r} holds {shapes[1]}. Give both answers of a "
            "pair the same form, or set task = causal_lm to train on the better ones alone."
        )


def _shape(source: Source, column: str) -> str:
    if not holds_chat(source, column_keys(source, column)):
        return "texts"
    return "whole conversations" if starts_conversations(source, column) else "answers as messages"


def _includes_prompt(source: Source, spec: Spec, given: list[str], chosen: str, worse: list[str]) -> bool:
    keys = column_keys(source, chosen)
    if holds_chat(source, keys):
        return starts_conversations(source, chosen)
    if spec.target == "" or (given and not spec.target):
        return spec.target == "" or keys in [column_keys(source, name) for name in given]
    if given:
        return False
    taken = [chosen, *worse, *context_columns(source, {chosen: keys}).values()]
    others = [name for name in source.columns if name not in taken and not _ABOUT_AN_ANSWER.search(name)]
    others = [name for name in others if filled_values(source, name)]
    if prompt := names.first_named([*names.CHAT_NAMES, *names.TEXT_NAMES, "query"], others):
        return all(_starts_with(source, answer, prompt) for answer in (chosen, worse[0]))
    answers = zip(sample_values(source, keys), sample_values(source, column_keys(source, worse[0])), strict=True)
    share_starts = sum(len(commonprefix(list(map(str, pair)))) >= 20 for pair in answers) > 0.9 * len(source.sample)  # noqa: RUF071
    stats = [column_stats(source, name) for name in others if not names.is_metadata(name)]
    shortest = 0 if spec.target and not share_starts else 12  # A shorter text is more likely a category.
    has_prompt = any(column.is_chat or (column.is_free_text and column.length > shortest) for column in stats)
    return not (has_prompt or any(map(names.context_kind, taken))) or (share_starts and not spec.target)


def _starts_with(source: Source, column: str, prompt: str) -> bool:
    """Whether a column's texts have the prompt at their start, or just after a mark such as "Human:"."""
    rows = zip(*(sample_values(source, column_keys(source, name)) for name in (column, prompt)), strict=True)
    starts = (asked and 0 <= str(text).find(str(asked).strip()) <= 30 for text, asked in rows)
    return sum(map(bool, starts)) > 0.9 * len(source.sample)


def _is_inside(source: Source, column: str, chosen: str) -> bool:
    def contents(value: object) -> str:
        messages = messages_in(value)
        return "".join(str(turn.get("content") or turn.get("value")) for turn in messages) if messages else str(value)

    rows = zip(*(sample_values(source, column_keys(source, name)) for name in (column, chosen)), strict=True)
    is_prompt = names.last_part(column) in (*names.CHAT_NAMES, *names.TEXT_NAMES, "query")
    return is_prompt and sum(contents(part).strip() in contents(whole) for part, whole in rows) > 0.9 * len(
        source.sample
    )
