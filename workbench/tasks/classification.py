"""One class for each text or pair of texts."""

from .task import Task, Usage, inverse_frequencies, logits_example


def _example(usage: Usage) -> list[str]:
    return [*logits_example(usage), "print(model.config.id2label[logits.argmax().item()])"]


TASK = Task(
    title="Classification",
    product="a classifier",
    layouts=("labels",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    default_for="encoder",
    metrics={"accuracy": True, "f1": True, "roc_auc": True},
    labels_per="row",
    sample_labels=lambda rows, *_: [0] * rows,
    new_head=True,
    problem_type="single_label_classification",
    balanced_weights=inverse_frequencies,
    auto_class="AutoModelForSequenceClassification",
    peft_task="SEQ_CLS",
    example=_example,
)
