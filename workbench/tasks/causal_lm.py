"""A decoder, on running text, on rows of text, on prompts with their answers, or on conversations."""

from .task import CHAT_INPUTS, Task, Usage


def _example(usage: Usage) -> list[str]:
    if usage.chat_template:
        inputs = CHAT_INPUTS
    else:
        # The byte tokenizer closes every text with the end token, after which a decoder has nothing to add.
        bare = ", add_special_tokens=False" * usage.byte_tokenizer
        inputs = [f'inputs = tokenizer("Your text", return_tensors="pt"{bare})']
    return [*inputs, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"]


TASK = Task(
    title="Causal LM",
    product="a causal language model",
    layouts=("documents", "stream", "answers", "chat"),
    model_kinds=("decoder",),
    default_for="decoder",
    metrics={"perplexity": False},
    labels_per="input token",
    sample_labels=lambda rows, length, _: [[3] * length] * rows,
    writes_text=True,
    needs_pad_token=False,  # Naming one would freeze that token's embedding.
    prompt_layout="documents",
    auto_class="AutoModelForCausalLM",
    peft_task="CAUSAL_LM",
    example=_example,
)
