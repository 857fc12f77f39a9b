"""Tiny models and model-written rows."""

import json
import random

import torch
import transformers as tf

WORDS = "the a cat dog river stone runs sleeps near under green old quickly never seven lamp".split()  # noqa: SIM905
TOKENS = {"vocab_size": 389, "eos_token_id": 1}  # Odd, so that no shard comes out even.
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0, **TOKENS}
BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, **TOKENS}
MODELS = {
    "gpt2": (tf.AutoModelForCausalLM, {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, **TOKENS}),
    "llama": (tf.AutoModelForCausalLM, {"num_key_value_heads": 2, **BLOCKS}),
    "t5": (tf.AutoModelForSeq2SeqLM, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, **T5}),
    "mt5": (tf.AutoModelForSeq2SeqLM, T5),
    "bert": (tf.AutoModelForMaskedLM, BLOCKS),  # It has no pooler, so a classifier must make and save one.
}


def save_model(folder, name):
    auto, settings = MODELS[name]
    torch.manual_seed(0)
    model = auto.from_config(tf.AutoConfig.for_model(name, **settings))
    if name in ("t5", "mt5"):  # A head of its own, as Flan-T5 and mT5 have.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.2)
    model.save_pretrained(folder)
    tf.ByT5Tokenizer().save_pretrained(folder)
    return str(folder)


def make_rows(count, seed=0):
    """Texts and answers of very uneven length. The label and the score follow from the text."""
    pick, rows = random.Random(seed), []
    for index in range(count):
        label = ("no", "yes", "maybe")[index % 3]
        text = " ".join([label, *pick.choices(WORDS, k=pick.choice([1, 2, 8])), str(index)])
        answer = " ".join(pick.choices(WORDS, k=pick.choice([1, 1, 7])))
        rows.append({"text": text, "answer": answer, "label": label, "score": len(text) / 20})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
