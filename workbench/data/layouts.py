"""Decides what the chosen columns hold, and which task learns from them."""

from ..errors import UserError
from ..spec import Spec, TaskName
from ..tasks import TASKS, natural_task
from ..tasks.task import WITH_TARGET, Kind, Layout
from . import names
from .chat_proposal import starts_conversations
from .columns import holds_chat
from .context import verdict_column
from .label_sets import LabelSets, find_joined_labels, find_label_columns
from .scan import Reading, scan
from .source import Keys, Source
from .targets import target_layout


def takes_template(spec: Spec, kind: Kind, has_template: bool) -> bool:
    """Whether prompt and answer columns would go through a chat template."""
    is_wanted = (has_template and not spec.prompt) if spec.chat_template == "auto" else bool(spec.chat_template)
    return is_wanted and "chat" in natural_task(spec.task, kind).layouts


def find_layout(
    train: Source, inputs: dict[str, Keys], targets: dict[str, Keys], spec: Spec, kind: Kind, is_answer: bool
) -> tuple[Layout | LabelSets, list[str]]:
    """Returns any warnings too, and for multi-label data where its labels are, since the columns may then change.

    With `is_answer`, a generative model writes the target even if its values repeat.
    """
    if any(holds_chat(train, keys) for keys in (inputs | targets).values()):
        _check_chat_columns(train, inputs, targets)
        return "chat", []
    target = next(iter(targets), None)
    if spec.target is None and (label_sets := find_label_columns(train, spec, target)):
        return label_sets, []
    if target is None:
        return "stream" if train.is_plain_text else "documents", []
    keys = targets[target]
    has_answer_name = spec.task == "auto" and kind != "encoder" and names.last_part(target) in names.ANSWER_NAMES
    verdict = verdict_column(train, [*inputs.values(), keys], beside_chat=False)
    if verdict and kind == "decoder" and (has_answer_name or not names.is_known(verdict)):
        is_answer = True
    if (is_answer and kind != "encoder") if spec.task == "auto" else "answers" in TASKS[spec.task].layouts:
        return "answers", []
    scanned = scan(train, Reading(tuple(inputs.values()), keys), train.limit)
    labels, places = scanned.targets.labels, scanned.targets.label_places
    label_sets, warnings = (None, []) if has_answer_name else find_joined_labels(target, labels, places, spec)
    if label_sets:
        return label_sets, []
    if spec.task == "auto":
        return target_layout(scanned, train, target, kind), warnings
    return next((layout for layout in TASKS[spec.task].layouts if layout in WITH_TARGET), "answers"), warnings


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


def find_task(train: Source, layout: Layout, spec: Spec, kind: Kind) -> TaskName:
    """Whether the task that the user chose suits the model is for the planner to say."""
    suited = [name for name, task in TASKS.items() if layout in task.layouts and kind in task.model_kinds]
    suited = [name for name in suited if name == spec.task or not TASKS[name].takes_pairs]
    if layout == "chat" and not (suited and spec.task in ("auto", *suited)):
        raise UserError(
            f"{train.name} holds conversations, which need a model with a decoder, such as Llama, and task = auto."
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
