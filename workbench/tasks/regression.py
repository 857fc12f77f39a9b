"""One number for each text or pair of texts."""

from .task import Task, Usage, logits_example


def _example(usage: Usage) -> list[str]:
    return [*logits_example(usage), "print(logits.item())"]


TASK = Task(
    title="Regression",
    product="a regression model",
    layouts=("numbers",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    metrics={"rmse": False, "pearson": True, "spearman": True},
    labels_per="row",
    sample_labels=lambda rows, *_: [0.0] * rows,
    new_head=True,
    problem_type="regression",
    auto_class="AutoModelForSequenceClassification",
    peft_task="SEQ_CLS",
    example=_example,
)
