"""Tagging and multi-label classification as transformers' own guides do them. They read the files themselves."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader

from workbench import Spec

Tagged = list[tuple[list[str], list[str]]]
Labelled = list[tuple[str, list[bool]]]


def read_conll(path: Path) -> Tagged:
    sentences: Tagged = [([], [])]
    for line in path.read_text(encoding="utf-8").split("\n"):
        if line.strip():
            word, tag = line.split("\t")
            sentences[-1][0].append(word)
            sentences[-1][1].append(tag)
        else:
            sentences.append(([], []))
    return [sentence for sentence in sentences if sentence[0]]


def read_emotions(path: Path, count: int) -> Labelled:
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").split("\n") if line]
    return [(text, [str(label) in labels.split(",") for label in range(count)]) for text, labels, _ in rows]


def fit(spec: Spec, model: Any, rows: Any, loss_of: Callable[[Any], torch.Tensor], same_order: bool = False) -> None:
    """With `same_order`, a run of one epoch takes the rows in the script's order."""
    order = np.random.default_rng([spec.seed, 0]).permutation(len(rows)).tolist() if same_order else None
    loader = DataLoader(rows, spec.batch_size, shuffle=not same_order, sampler=order, collate_fn=list)
    optimizer = torch.optim.AdamW(model.parameters(), float(spec.learning_rate), weight_decay=spec.weight_decay)
    steps = spec.epochs * len(loader)
    schedule = tf.get_linear_schedule_with_warmup(optimizer, math.ceil(spec.warmup * steps), steps)
    model.train()
    for _ in range(spec.epochs):
        for batch in loader:
            loss_of(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval().requires_grad_(False)


def tags_by_plain_loop(spec: Spec, rows: Tagged, test: Tagged) -> list[list[str]]:
    """A word that the tokenizer drops gets O."""
    torch.manual_seed(spec.seed)
    names, tokenizer = sorted({tag for _, tags in rows for tag in tags}), tf.AutoTokenizer.from_pretrained(spec.model)
    model = tf.AutoModelForTokenClassification.from_pretrained(spec.model, num_labels=len(names))

    def tokenize(batch: Tagged) -> tuple[Any, list[dict[int, int]]]:
        """The inputs, and the place of each word's first token."""
        inputs = tokenizer([words for words, _ in batch], is_split_into_words=True, padding=True, return_tensors="pt")
        ids = [inputs.word_ids(row) for row in range(len(batch))]
        return inputs, [{word: own.index(word) for word in own if word is not None} for own in ids]

    def loss_of(batch: Tagged) -> torch.Tensor:
        inputs, starts = tokenize(batch)
        labels = torch.full_like(inputs.input_ids, -100)
        for row, (_, tags) in enumerate(batch):
            for word, place in starts[row].items():
                labels[row, place] = names.index(tags[word])
        return model(**inputs, labels=labels).loss

    fit(spec, model, rows, loss_of)
    predicted = []
    for batch in (test[start : start + spec.batch_size] for start in range(0, len(test), spec.batch_size)):
        inputs, starts = tokenize(batch)
        for (words, _), own, best in zip(batch, starts, model(**inputs).logits.argmax(2), strict=True):
            predicted.append([names[best[own[word]]] if word in own else "O" for word in range(len(words))])
    return predicted


def label_sets_by_plain_loop(spec: Spec, rows: Labelled, test: Labelled) -> list[list[bool]]:
    """So short a run swings widely with chance, so this takes the script's order of rows, and no dropout."""
    torch.manual_seed(spec.seed)
    tokenizer = tf.AutoTokenizer.from_pretrained(spec.model)
    settings: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = tf.AutoModelForSequenceClassification.from_pretrained(spec.model, num_labels=len(rows[0][1]), **settings)

    def logits_of(batch: Labelled) -> torch.Tensor:
        return model(
            **tokenizer([text for text, _ in batch], padding=True, truncation=True, return_tensors="pt")
        ).logits

    def loss_of(batch: Labelled) -> torch.Tensor:
        labels = torch.tensor([labels for _, labels in batch]).float()
        return binary_cross_entropy_with_logits(logits_of(batch), labels)

    fit(spec, model, rows, loss_of, same_order=True)
    batches = (test[start : start + spec.batch_size] for start in range(0, len(test), spec.batch_size))
    return [row for batch in batches for row in (logits_of(batch) > 0).tolist()]
