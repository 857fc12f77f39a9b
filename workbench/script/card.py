"""The model card, with the lines that load the result in plain transformers or peft."""

import re

from .job import Job

CLASSES = {"seq2seq": "AutoModelForSeq2SeqLM", "causal_lm": "AutoModelForCausalLM"}
POOLED = {"cls": "[0, 0]", "mean": "[0].mean(0)", "last": "[0, -1]"}


def model_card(job: Job) -> str:
    """It holds none of the user's text, which enters a script only through Config."""
    task, pooling = job.data.task, job.spec.pooling
    auto = CLASSES.get(task, f"AutoModelFor{'Sequence' if pooling == 'auto' else 'Token'}Classification")
    if job.saves_adapter:
        lines = [
            "from peft import PeftConfig, PeftModel",
            f"from transformers import AutoConfig, {auto}, AutoTokenizer",
            "",
            'name = PeftConfig.from_pretrained(".").base_model_name_or_path',
            'config = AutoConfig.from_pretrained("./base")',
            f"base = {auto}.from_pretrained(name, config=config, ignore_mismatched_sizes=True)",
            'model = PeftModel.from_pretrained(base, ".")  # .merge_and_unload() makes one whole model of it',
        ]
    else:
        lines = [f"from transformers import {auto}, AutoTokenizer", "", f'model = {auto}.from_pretrained(".")']
    lines.append('tokenizer = AutoTokenizer.from_pretrained(".")')
    if job.spec.trust_remote_code:
        lines = [re.sub(r"(Auto\w+\.from_pretrained\(.*)\)", r"\1, trust_remote_code=True)", line) for line in lines]
    if job.data.layout == "chat":
        lines += [
            'chat = [{"role": "user", "content": "Your text"}]',
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        # The byte tokenizer closes every text with the end token, after which a decoder has nothing to add.
        bare = ", add_special_tokens=False" if task == "causal_lm" and job.spec.tokenizer == "bytes" else ""
        lines.append(f'inputs = tokenizer("Your text", return_tensors="pt"{bare})')
    if task in CLASSES:
        forced = ", forced_bos_token_id=tokenizer(text_target='').input_ids[0]" * bool(job.spec.target_language)
        forced = forced if job.saves_adapter else ""  # A whole model's generation config holds it.
        lines.append(f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20{forced})[0]))")
    else:
        lines.append(f"logits = model(**inputs).logits{POOLED.get(pooling, '[0]')}")
        answer = "model.config.id2label[logits.argmax().item()]" if task == "classification" else "logits.item()"
        lines.append(f"print({answer})")
    intro = (
        f"Task: {task}. Tuning: {job.spec.tuning}. inputs.json has the columns and the prompt that it was trained with."
    )
    return "\n".join(["# Trained model", "", intro, "To use it, in this folder:", "", "```python", *lines, "```", ""])
