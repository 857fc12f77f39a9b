"""Tiny chat models whose tokenizers make a token of each byte, and model-written templates with known faults."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from workbench import Spec, plan

from .tiny import write_rows

SPECIAL = ["<s>", "</s>", "<pad>", "<who>", "<over>", "<think>", "</think>"]
START, WHO = "{{ bos_token }}{% for m in messages %}", "<who>{{ m.role }}:"
ASK = "{% endfor %}{{ '<who>assistant:' if add_generation_prompt else '' }}"
TEMPLATES = {
    "plain": START + WHO + "{{ m.content }}<over>" + ASK,
    "tools": "{{ bos_token }}{{ tools | tojson if tools else '' }}{% for m in messages %}" + WHO + "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}<over>" + ASK,
    # Only the last answer has a thought, as with Qwen3.
    "thinking": START + WHO + "{% set thought, _, said = m.content.rpartition('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content or thought[7:] }}</think>{% endif %}"
    "{{ said }}<over>" + ASK,
    # The generation prompt opens a thought, but no finished answer has one, as with DeepSeek-R1.
    "forgetful": START + WHO + "{{ m.content.split('</think>')[-1] }}<over>" + ASK
    + "{{ '<think>' if add_generation_prompt else '' }}",
    # The system prompt appears only before a question that is the last message, as with Mistral Nemo.
    "late_system": START + "{% if m.role != 'system' %}" + WHO
    + "{{ messages[0].content + ' ' if loop.last and m.role == 'user' and messages[0].role == 'system' else '' }}"
    "{{ m.content }}<over>{% endif %}" + ASK,
    "strict": START + "{{ raise_exception('no system role') if m.role == 'system' else '' }}" + WHO
    + "{{ m.content }}<over>" + ASK,
    "dated": "{{ strftime_now('%d %b %Y') }}" + START + WHO + "{{ m.content }}<over>" + ASK,
    "endless": START + WHO + "{{ m.content }}" + ASK,
}  # fmt: skip


def byte_tokenizer(template, special=SPECIAL, eos="<over>"):
    vocabulary = {token: index for index, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": eos, "pad_token": "<pad>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def save_chat_model(folder, tokenizer, **changes):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    tf.LlamaForCausalLM(tf.LlamaConfig(**shape | tokens | changes, initializer_range=0.2)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def plan_rows(folder, model, rows, **keys):
    """A row that is a list is a conversation."""
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    return plan(Spec(model=model, train=write_rows(folder / "rows.jsonl", rows), **{"validation_share": 0} | keys))


def said(planned, *severities):
    return "\n".join(p.message for p in planned.problems if p.severity in (severities or ("error", "warning")))
