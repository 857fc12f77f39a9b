"""A tag for each word, as in named entity recognition."""

from .task import Task, Usage


def _example(usage: Usage) -> list[str]:
    return [
        "from transformers import pipeline",
        'print(pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="first")("Your text"))',
    ]


TASK = Task(
    title="Token classification",
    product="a token classifier",
    layouts=("tags",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    metrics={"f1": True, "precision": True, "recall": True, "accuracy": True},
    labels_per="input token",
    sample_labels=lambda rows, length, _: [[0] * length] * rows,
    new_head=True,
    auto_class="AutoModelForTokenClassification",
    peft_task="TOKEN_CLS",
    example=_example,
)
