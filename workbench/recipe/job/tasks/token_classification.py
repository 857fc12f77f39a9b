"""A tag for each word."""

import json
from functools import partial
from itertools import islice
from statistics import fmean

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ...choices import chosen
from ...common import IGNORE, Batch, Columns, Metrics, Tokenizer
from ...runtime.run import Runtime
from ..config import Config
from ..entities import find_entities
from ..heads import AutoModel, configure_head, weights_like
from ..scores import precision_recall_f1
from ..words import read_words, special_tokens, word_tokens

__all__ = ["AutoModel", "configure_head", "encode", "evaluate", "predict", "row_losses"]


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    """A word's first token carries its tag. A row that is too long goes on in another example, so no word is lost."""
    before, after = special_tokens(tokenizer)
    if (room := cfg.max_length - len(before) - len(after)) < 2:
        raise ValueError(f"max_length {cfg.max_length} leaves no room for a word. Raise it.")
    spaces = set(tokenizer.convert_tokens_to_ids([" ", "\u0120"])) - {tokenizer.unk_token_id}
    pieces: list[tuple[list[int], list[int]]] = []
    for index, words in enumerate(word_tokens(rows[cfg.text[0]], tokenizer)):
        # A test set may have no tags.
        tags = json.loads(rows[cfg.target][index]) if cfg.target in rows else cfg.labels[:1] * len(words)
        pieces.append(([], []) if words else ([tokenizer.pad_token_id], [IGNORE]))
        for word, tag in zip((word[:room] for word in words), tags, strict=True):
            if len(pieces[-1][0]) + len(word) > room:
                pieces.append(([], []))
            first = int(word[0] in spaces and len(word) > 1)  # In bytes, the space may be a token of its own.
            pieces[-1][0].extend(word)
            pieces[-1][1].extend(cfg.labels.index(tag) if at == first else IGNORE for at in range(len(word)))
    if chosen.class_weights:
        targets = [sum((cfg.label_weights[cfg.labels[tag]] for tag in own if tag != IGNORE), 0.0) for _, own in pieces]
    else:
        targets = [len(own) - own.count(IGNORE) for _, own in pieces]
    labels = [[IGNORE] * len(before) + own + [IGNORE] * len(after) for _, own in pieces]
    return {"input_ids": [before + ids + after for ids, _ in pieces], "labels": labels, "targets": targets}


def logits_and_losses(run: Runtime, batch: Batch) -> tuple[Tensor, Tensor]:
    """Of each token. One that carries no tag has no loss."""
    logits = run.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits.float()
    if chosen.class_weights:
        weights = weights_like(run.cfg, logits)
        losses = cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), weights, reduction="none")
    else:
        losses = cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
    return logits, losses.view_as(batch["labels"])


def row_losses(run: Runtime, batch: Batch) -> Tensor:
    """One loss for each row of the micro-batch, summed over its words."""
    return logits_and_losses(run, batch)[1].sum(1)


def word_results(run: Runtime, batch: Batch, length: int) -> Tensor:
    """For each token: its label, the likeliest tag, that tag's probability and the loss, padded to `length`."""
    logits, losses = logits_and_losses(run, batch)
    probabilities, tags = logits.softmax(2).max(2)
    results = torch.stack([batch["labels"].float(), tags.float(), probabilities, losses], 2)
    return pad(results, (0, 0, 0, length - results.size(1)), value=IGNORE)


def evaluate(run: Runtime, rows: Dataset) -> tuple[Metrics, Columns]:
    if chosen.entities:
        """The metrics and the predictions. An entity is right only if its type and all its words are."""
    else:
        """The metrics and the predictions. Precision, recall and F1 are macro averages over the tags that occur."""
    cfg, examples = run.cfg, run.tokenize(rows, encode)
    results = run.each_row(partial(word_results, length=max(map(len, examples[:]["labels"]))), examples)
    labels, predicted, probabilities, losses = results[results[..., 0] != IGNORE].T
    each_word = zip(predicted.long().tolist(), probabilities.tolist(), strict=True)
    table: Columns = {"prediction": [], "spans": []}
    for text, bounds in map(read_words, rows[:][cfg.text[0]]):
        words = list(islice(each_word, len(bounds)))
        tags, spans = [cfg.labels[tag] for tag, _ in words], []
        for label, first, last in find_entities(tags) if chosen.entities else [(t, n, n) for n, t in enumerate(tags)]:
            start, end, probability = bounds[first][0], bounds[last][1], fmean(p for _, p in words[first : last + 1])
            span = {"label": label, "text": text[start:end], "start": start, "end": end, "probability": probability}
            spans.append(span)
        table["prediction"].append(tags)
        table["spans"].append(spans)
    metrics: Metrics = {"rows": len(rows)}
    if cfg.target in rows.column_names:
        if chosen.entities:
            found, true = (
                {(row, entity) for row, tags in enumerate(tagged) for entity in find_entities(tags)}
                for tagged in (table["prediction"], map(json.loads, rows[:][cfg.target]))
            )
            counts = torch.tensor([len(found & true), len(found), len(true)])
        else:
            tagged = labels[predicted == labels], predicted, labels
            counts = torch.stack([tags.long().bincount(minlength=len(cfg.labels)) for tags in tagged])
            counts = counts[:, counts.sum(0) > 0]
        precision, recall, f1 = precision_recall_f1(*counts)
        metrics["loss"] = (losses.double().sum() / sum(examples[:]["targets"])).item()
        metrics |= {"f1": f1, "precision": precision, "recall": recall}
        metrics["accuracy"] = (predicted == labels).double().mean().item()
    return metrics, table


def predict(run: Runtime, rows: Dataset) -> Columns:
    """With the words that raw text was split into."""
    cells, table = rows[:][run.cfg.text[0]], evaluate(run, rows)[1]
    if all(isinstance(json.loads(cell), list) for cell in cells):
        return table
    return {"words": [[text[start:end] for start, end in bounds] for text, bounds in map(read_words, cells)]} | table
