"""Any number of labels for each text or pair of texts."""

from .task import Task, Usage, logits_example


def _example(usage: Usage) -> list[str]:
    return [*logits_example(usage), "print(dict(zip(model.config.id2label.values(), logits.sigmoid().tolist())))"]


TASK = Task(
    title="Multi-label",
    product="a multi-label classifier",
    layouts=("label_sets",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    metrics={"micro_f1": True, "macro_f1": True},
    labels_per="row",
    sample_labels=lambda rows, *_: [[0.0]] * rows,
    new_head=True,
    auto_class="AutoModelForSequenceClassification",
    peft_task="SEQ_CLS",
    example=_example,
)
