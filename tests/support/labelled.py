"""Model-written rows with tags or several labels, and tiny models whose tokenizers split words."""

import random

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from .tiny import BLOCKS, WORDS

NAMES = {"PER": [["Ann"], ["Bo", "Lindqvist"]], "LOC": [["Oslo"], ["New", "South", "Wales"]]}
TAGS = ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
TOPICS = ["cat", "dog", "river"]


def tagged_rows(count, seed=0):
    pick, rows = random.Random(seed), []
    for _ in range(count):
        words, tags = [], []
        for _ in range(pick.choice([2, 3, 12])):
            kind = pick.choice(["PER", "LOC", "", "", ""])
            part = pick.choice(NAMES[kind]) if kind else [pick.choice([*WORDS, ",", "."])]
            words += part
            tags += [f"B-{kind}", *[f"I-{kind}"] * (len(part) - 1)] if kind else ["O"]
        rows.append({"tokens": words, "tags": tags})
    return rows


def topic_rows(count, seed=0):
    """A text's labels are the topics that it names, which may be none."""
    pick, rows = random.Random(seed), []
    for _ in range(count):
        labels = [topic for topic, share in zip(TOPICS, (0.6, 0.4, 0.2), strict=True) if pick.random() < share]
        rows.append({"text": " ".join([*labels, *pick.choices(WORDS[5:], k=pick.choice([1, 5]))]), "labels": labels})
    return rows


def word_pieces():
    whole = [*WORDS, ",", ".", "Ann", "Bo", "Lind", "##qv", "##ist", "Os", "##lo", "New", "South", "Wal", "##es"]
    vocabulary = {token: at for at, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *whole])}
    return tf.BertTokenizer(vocab=vocabulary, do_lower_case=False)


def byte_pairs():
    """As GPT-2's and Llama 3's, it puts no space before a text."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<pad>", "</s>"]}
    trainer = trainers.BpeTrainer(vocab_size=330, show_progress=False, **settings)
    core.train_from_iterator((" ".join(row["tokens"]) for row in tagged_rows(50)), trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def save_checkpoint(folder, family, tokenizer, auto=tf.AutoModel, labels=(), **settings):
    torch.manual_seed(0)
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    auto.from_config(tf.AutoConfig.for_model(family, **BLOCKS, pad_token_id=0, **named, **settings)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return str(folder)
