"""A plain PyTorch loop on the model's own loss: whole batches, one process, none of the recipe's code."""

import numpy as np
import torch
import transformers as tf


def language_batch(model, tokenizer, rows):
    if not model.config.is_encoder_decoder:
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    answers = tokenizer([row["answer"] for row in rows], padding=True, return_tensors="pt")
    return {**batch, "labels": answers.input_ids.masked_fill(answers.attention_mask == 0, -100)}


def load_language_model(folder):
    config = tf.AutoConfig.from_pretrained(folder)
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    # For some families AutoTokenizer overrules the class that the folder names.
    tokenizer = tf.ByT5Tokenizer if config.vocab_size < 400 else tf.AutoTokenizer
    return auto.from_pretrained(folder), tokenizer.from_pretrained(folder)


def train_plainly(spec, rows, make_optimizer=torch.optim.AdamW, loss_of=None, schedule=lambda step: 1):
    """The losses, the gradient norms and the final model. Dropout is off.

    `schedule` gives the factor on the learning rate for each step, from 1.
    """
    model, tokenizer = load_language_model(spec.model)
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": spec.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer, losses, norms = make_optimizer(groups, lr=spec.learning_rate), [], []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: schedule(done + 1))
    for epoch in range(spec.epochs):
        order = np.random.default_rng([spec.seed, epoch]).permutation(len(rows))
        for start in range(0, len(rows), spec.batch_size):
            batch = language_batch(model, tokenizer, [rows[index] for index in order[start : start + spec.batch_size]])
            output = model(**batch)
            loss = loss_of(output.logits, batch["labels"]) if loss_of else output.loss
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip or float("inf")).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return losses, norms, model
