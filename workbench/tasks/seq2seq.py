"""An encoder-decoder, on texts with their answers, on conversations, or on text alone."""

from .task import CHAT_INPUTS, Task, Usage


def _example(usage: Usage) -> list[str]:
    forced = ", forced_bos_token_id=tokenizer(text_target='').input_ids[0]" * usage.forces_language
    return [
        *(CHAT_INPUTS if usage.chat_template else ['inputs = tokenizer("Your text", return_tensors="pt")']),
        f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20{forced})[0]))",
    ]


TASK = Task(
    title="Seq2seq",
    product="a sequence-to-sequence model",
    layouts=("answers", "documents", "stream", "chat"),
    model_kinds=("encoder_decoder",),
    default_for="encoder_decoder",
    metrics={"perplexity": False},
    labels_per="target token",
    sample_labels=lambda rows, _, target_length: [[3] * target_length] * rows,
    writes_text=True,
    answers_with_labels=True,
    prompt_layout="answers",
    auto_class="AutoModelForSeq2SeqLM",
    peft_task="SEQ_2_SEQ_LM",
    example=_example,
)
