"""A tag for each word, as in named entity recognition."""

from .task import Task, Usage, inverse_frequencies


def _example(usage: Usage) -> list[str]:
    return [
        "from transformers import pipeline",
        'grouping = "first" if tokenizer.is_fast else "none"  # Only the first token of each word was trained.',
        'tagger = pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy=grouping)',
        'print(tagger("Your text"))',
    ]


TASK = Task(
    title="Token classification",
    product="a token classifier",
    layouts=("tags",),
    model_kinds=("encoder", "decoder", "encoder_decoder"),
    metrics={"f1": True, "precision": True, "recall": True, "accuracy": True},
    labels_per="word",
    sample_labels=lambda rows, length, _: [[0] * length] * rows,
    new_head=True,
    balanced_weights=inverse_frequencies,
    auto_class="AutoModelForTokenClassification",
    peft_task="TOKEN_CLS",
    example=_example,
)
