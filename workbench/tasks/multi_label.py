"""Any number of labels for each text or pair of texts."""

from .task import Task, Usage, logits_example


def _example(usage: Usage) -> list[str]:
    by_name = "{model.config.id2label[index]: value for index, value in enumerate(logits.sigmoid().tolist())}"
    return [*logits_example(usage), f"print({by_name})"]


def _positive_weights(counts: dict[str, int], rows: int) -> dict[str, float]:
    """The rows that have a label then count as much as those that lack it."""
    return {label: (rows - count) / count if 0 < count < rows else 1.0 for label, count in counts.items()}


TASK = Task(
    title="Multi-label",
    product="a multi-label classifier",
    layouts=("label_sets",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    metrics={"micro_f1": True, "macro_f1": True},
    labels_per="class",
    sample_labels=lambda rows, *_: [[0.0]] * rows,
    new_head=True,
    problem_type="multi_label_classification",
    balanced_weights=_positive_weights,
    auto_class="AutoModelForSequenceClassification",
    peft_task="SEQ_CLS",
    example=_example,
)
