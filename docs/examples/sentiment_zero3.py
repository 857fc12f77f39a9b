# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "datasets>=4,<6",
#     "deepspeed>=0.20.3,<0.21",
#     "fsspec",
#     "lightning>=2.6,<3",
#     "numpy",
#     "nvidia-ml-py",
#     "peft>=0.21.2,<1",
#     "protobuf",
#     "psutil",
#     "pyarrow",
#     "safetensors",
#     "sentencepiece",
#     "torch>=2.11,<2.14",
#     "torchmetrics",
#     "transformers>=5.17,<6",
# ]
# ///

# ruff: noqa: E402, RUF100
# mypy: disable-error-code="import-untyped"
"""Train a classifier with ZeRO-3 in bf16.

    python train.py --out DIR
    torchrun --nproc-per-node 2 train.py --out DIR

SIGTERM, SIGUSR1 or Ctrl-C ends training after the current step, with a checkpoint and the model.
SIGUSR2 saves a checkpoint, and training continues. --resume continues from the newest checkpoint.
`touch DIR/profile-requested` traces the next steps.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from datasets import Dataset
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score
from transformers import (
    AutoConfig,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Config:
    """Every field is also a command-line flag, and its comment is that flag's help."""

    model: str = "google/flan-t5-small"  # The model's name on the hub, or its folder.
    # The commit of each model on the hub, so that a resumed run gets the same files.
    revisions: dict[str, str] = field(
        default_factory=lambda: {"google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"}
    )
    # Changes to the model's config, such as n_layer = 4.
    model_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False  # Run Python code that comes with the model.
    tokenizer: str = "google/flan-t5-small"  # The tokenizer's name on the hub, or its folder.
    pooling: str = "mean"  # Which tokens the head reads.
    lora_rank: int = 8  # The rank of LoRA's matrices.
    lora_alpha: int = 16  # LoRA's update is scaled by alpha / rank.

    # The training data: a file, folder, URL or hub dataset, or two line-aligned text files.
    train: str | list[str] = "workbench/samples/reviews.tsv"
    validation_share: float = 0.05  # The share of the rows that is held out for validation.
    # How each split is read: its file format, and which columns are taken as what.
    dialects: dict[str, Any] = field(
        default_factory=lambda: {
            "train": {
                "reader": "csv",
                "separator": "\t",
                "quoting": True,
                "convert": {"sentence": "text", "label": "label"},
            },
        }
    )
    text: list[str] = field(default_factory=lambda: ["sentence"])  # The input column, or two for a pair.
    target: str = "label"  # The column with the label, number or answer.
    labels: list[str] = field(default_factory=lambda: ["negative", "positive"])  # The names of the head's outputs.
    prompt: str = ""  # A prefix for the text, or a template with {column} in it.
    max_length: int = 128  # The most tokens in a row; longer rows are truncated.
    max_rows: int | None = None  # Use only this many of the first training rows.

    batch_size: int = 16  # The global batch size: the rows in one optimizer step, over all devices.
    learning_rate: float = 0.0003  # The peak learning rate.
    schedule: str = "linear"  # How the learning rate decays after the warm-up.
    warmup: float = 0.05  # The warm-up: a share of all steps if below 1, or else a number of steps.
    weight_decay: float = 0.01  # The weight decay of matrices.
    adam_beta1: float = 0.9  # The decay of Adam's first moment.
    adam_beta2: float = 0.999  # The decay of Adam's second moment.
    adam_epsilon: float = 1e-08  # Added to the denominator of Adam's update.
    clip: float = 1.0  # Clip the gradient to this global norm, or not at all if 0.
    seed: int = 0  # The seed for new weights, the order of the rows, and dropout.
    epochs: int = 1  # The number of epochs to train for.
    max_steps: int | None = None  # Train for exactly this many steps, in place of epochs.
    time_limit: float | None = None  # End training after this many seconds.
    eval_every: int | None = None  # Steps between validations, or each epoch if unset.
    metric: str = "loss"  # The validation metric for keep_best and early stopping.
    keep_best: int = 1  # Make the model from this many of the best validations.
    average: str = "best"  # How the best validations' weights become the model.

    strategy: str = "zero3"  # What is sharded across the devices.
    precision: str = "bf16"  # The number format that the model computes in.
    offload: str = "all"  # Keep the optimizer state, or the weights too, in host memory or on a disk.
    devices: int | list[int] = 2  # The number of devices per node, or a list of GPU indices.
    nodes: int = 1  # The number of machines that train together.
    micro_batch_size: int = 8  # The rows in one forward and backward pass on one device.
    fixed_length: bool = False  # Pad every micro-batch to max_length, so that one shape is compiled.
    length_multiple: int = 8  # Pad each micro-batch to a multiple of this many tokens.

    out: str = "output"  # The folder for the events, checkpoints, model and predictions.
    resume: bool = False  # Resume from the newest checkpoint, if there is one.
    checkpoint_every: int | None = None  # Steps between checkpoints, or every half hour if unset.
    keep_checkpoints: int = 2  # How many of the newest checkpoints are kept.
    hang_timeout: float = 1800.0  # Fail the run after this many seconds with no progress.


Model: TypeAlias = Any  # Any transformers model. They share conventions, but no typed interface.
Tokenizer: TypeAlias = Any
Columns: TypeAlias = dict[str, list[Any]]
Batch: TypeAlias = dict[str, Tensor]
Metrics: TypeAlias = dict[str, float]
Group: TypeAlias = dict[str, Any]  # A parameter group, as torch's optimizers take it.
# Matches the names of a multimodal model's towers for images and audio, and of what projects their output.
TOWER = "vision|visual|image|video|audio|projector|connector|aligner|merger|resampler|vqmodel|view_separator"
BLOCK = rf"(?:(?!\d|\w*(?:{TOWER}))\w+\.)+\d+"  # The name of a block of the text side, such as model.layers.7.
HEAD = r"\b(classifier|pre_classifier|classification_head|score)\."  # Matches the weights of a classification head.
# These are neither adapted nor quantized. A fused kernel reads their weights directly, or they are no plain product.
SPECIAL_LINEAR = r".*\.((mixer|mamba)\.(out|x|dt)_proj|router(\.classifier)?|indexer\..*|o_a_proj)$"


# --- From rows to tokens --------------------------------------------------------------------------


def build_tokenizer(cfg: Config) -> Tokenizer:
    options = {"revision": cfg.revisions.get(cfg.tokenizer), "trust_remote_code": cfg.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(cfg.tokenizer, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def input_texts(cfg: Config, rows: Columns) -> list[list[str]]:
    """What the model reads of each row: one list of texts, or two for a pair."""
    prefix = cfg.prompt + " " if cfg.prompt[-1:].strip() else cfg.prompt
    return [[prefix + text for text in rows[cfg.text[0]]], *(rows[name] for name in cfg.text[1:])]


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    """Tokenize a batch of rows. `targets` is the number of labels in each, which the loss is averaged over."""
    tokens = tokenizer(*input_texts(cfg, rows), truncation=True, max_length=cfg.max_length, return_attention_mask=False)
    count = len(tokens["input_ids"])
    # A test set may have no labels.
    labels = [cfg.labels.index(label) for label in rows[cfg.target]] if cfg.target in rows else [0] * count
    return {**tokens, "labels": labels, "targets": [1] * count}


# --- The model ------------------------------------------------------------------------------------


def configure_head(cfg: Config, config: Any) -> None:
    config.id2label = dict(enumerate(cfg.labels))
    config.label2id = {label: index for index, label in enumerate(cfg.labels)}
    config.get_text_config().use_cache = False  # A decoder would otherwise keep its keys and values.
    config.problem_type = "single_label_classification"
    config.pooling = cfg.pooling  # In the config, it is saved with the model.


def build_model(cfg: Config) -> Model:
    """The model on the CPU. Under run.load_model, stored weights stay in their files. The seed decides the new ones."""
    torch.manual_seed(cfg.seed)
    revision = cfg.revisions.get(cfg.model)
    settings = PreTrainedConfig.get_config_dict(cfg.model, revision=revision)[0]
    # The overrides go in before the config is made, so that the values derived from them follow.
    settings = settings | cfg.model_overrides
    config = AutoConfig.for_model(**settings)
    configure_head(cfg, config)
    options: dict[str, Any] = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    options["revision"] = revision
    loaded: Any = AutoModelForTokenClassification.from_pretrained(cfg.model, config=config, **options)
    model, report = loaded
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lost := sorted(name for name in new if re.search(r"\.\d+\.|embed|shared|wte|wpe", name)):
        fix = "Undo the changes to its config, or export the script with random weights."
        raise ValueError(f"{cfg.model} has no weights that fit {lost[0]}. {fix}")
    model.new_weights = new
    # T5 draws this head with a standard deviation of 1, so it would start out sure of wrong answers.
    if "classifier.weight" in new:
        nn.init.normal_(model.classifier.weight, std=0.02)
    return model


def add_lora(cfg: Config, model: Model) -> None:
    # Every linear layer of every block is found by its type, so that no architecture's names are missed.
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    targets = [name for name in linear if re.match(BLOCK, name) and not re.match(SPECIAL_LINEAR, name)]
    transposed = any(isinstance(linear[name], Conv1D) for name in targets)
    lora = LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, target_modules=targets, fan_in_fan_out=transposed)
    inject_adapter_in_model(lora, model)


def build_tuned_model(cfg: Config) -> Model:
    """The model with most of its weights frozen. A classification head always trains."""
    model = build_model(cfg)
    trained = [weight for name, weight in model.named_parameters() if re.search(HEAD, name)]
    # So does any other weight that the checkpoint lacked.
    trained += [weight for name, weight in model.named_parameters() if name in model.new_weights]
    model.requires_grad_(False)
    add_lora(cfg, model)
    for weight in trained:
        weight.requires_grad_(True)
    return model


# --- The loss -------------------------------------------------------------------------------------


def row_logits(run: Runtime, batch: Batch) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
    # A linear head commutes with pooling, so a token classifier serves, which plain transformers can load.
    # For T5 it holds the encoder alone.
    logits, mask = run.model(**inputs).logits.float(), batch["attention_mask"]
    if run.model.config.pooling == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif run.model.config.pooling == "last":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def row_losses(run: Runtime, batch: Batch) -> Tensor:
    """One loss for each row of the micro-batch."""
    logits = row_logits(run, batch)
    return cross_entropy(logits, batch["labels"], reduction="none")


# --- The optimizer and the schedule ---------------------------------------------------------------


def parameter_groups(cfg: Config, model: Model) -> list[Group]:
    """Biases and norms get no weight decay. A group's `lr_scale`, if it has one, multiplies its learning rate."""
    groups: dict[Any, list[Tensor]] = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            groups[cfg.weight_decay if weight.squeeze().ndim > 1 else 0.0].append(weight)
    return [{"params": weights, "weight_decay": decay} for decay, weights in groups.items()]


def build_optimizer(cfg: Config, groups: list[Group]) -> torch.optim.Optimizer:
    """Another optimizer may take this one's place. The schedule below overwrites its `lr` before every update."""
    betas = (cfg.adam_beta1, cfg.adam_beta2)
    return torch.optim.AdamW(groups, lr=cfg.learning_rate, betas=betas, eps=cfg.adam_epsilon, fused=True)


def learning_rate(cfg: Config, step: int, total_steps: int) -> float:
    """Steps count from 1, and neither the first nor the last has a learning rate of zero."""
    warmup = math.ceil(cfg.warmup * total_steps if cfg.warmup < 1 else cfg.warmup)
    if step <= warmup:
        return cfg.learning_rate * step / warmup
    done = (step - 1 - warmup) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return cfg.learning_rate * factors[cfg.schedule]


# --- The metrics ----------------------------------------------------------------------------------


def evaluate(run: Runtime, rows: Dataset) -> tuple[Metrics, Columns]:
    """The metrics and the predictions. F1 and ROC-AUC are macro averages over the classes."""
    classes, examples = run.cfg.labels, run.tokenize(rows, encode)
    logits, labels = run.each_row(row_logits, examples), torch.tensor(examples[:]["labels"])
    probabilities, predicted = logits.softmax(1), logits.argmax(1)
    metrics: Metrics = {"rows": len(rows)}
    if run.cfg.target in rows.column_names:
        areas = multiclass_auroc(probabilities.nan_to_num(), labels, len(classes), average="none")[labels.unique()]
        metrics["loss"] = cross_entropy(logits, labels).item()
        metrics |= {
            "accuracy": (predicted == labels).double().mean().item(),
            "f1": multiclass_f1_score(predicted, labels, len(classes), average="macro").item(),
            "roc_auc": areas.mean().item() if len(areas) > 1 else torch.nan,
        }
    names = [classes[index] for index in predicted.tolist()]
    return metrics, {"prediction": names, "probability": probabilities.amax(1).tolist()}


# --- The training loop ----------------------------------------------------------------------------


def train(run: Runtime) -> None:
    """Every process runs this, on its own share of each global batch."""
    cfg = run.cfg
    run.load_tokenizer(build_tokenizer)
    rows, validation = run.read_data()
    examples = run.tokenize(rows, encode)

    model = run.load_model(build_tuned_model)
    run.distribute(build_optimizer, parameter_groups(cfg, model))

    # The runtime resumes before the first step, and logs, validates and saves checkpoints between steps.
    for step in run.steps(examples, validation, evaluate):
        for batch in step.micro_batches:  # Gradient accumulation.
            losses = run.forward(row_losses, batch)
            # With these weights, the sum over all micro-batches is the mean over the global batch's targets.
            run.backward((losses * batch["weight"]).sum())
        run.update(learning_rate(cfg, step.number, step.total), clip=cfg.clip)

    run.finish()  # Save the model, and score any test sets.


# === Runtime ======================================================================================
# The rest runs the job above: processes, the strategy, batching, checkpoints and logging. The job uses it only through
# the class Runtime, and it calls only the functions that the job hands to it. It rarely needs editing.

import argparse
import contextlib
import copy
import csv
import ctypes
import faulthandler
import hashlib
import inspect
import io
import itertools
import json
import operator
import os
import platform
import shutil
import signal
import sys
import threading
import time
import traceback
import unicodedata
import uuid
import warnings
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from threading import Event
from tokenize import COMMENT, NAME, generate_tokens
from types import SimpleNamespace
from typing import IO, BinaryIO, Self
from unittest.mock import patch

import deepspeed
import numpy as np
import psutil
import pyarrow as pa
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from fsspec import open as open_url
from fsspec import url_to_fs
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import CONFIG_MAPPING, core_model_loading

# --- From a location to its files -----------------------------------------------------------------


Dialect = dict[str, Any]
Records = Iterator[tuple[str, dict[str, Any]]]  # Each with its place, for messages.


def list_files(location: str, dialect: Dialect) -> dict[str, Any]:
    """The URLs of a file, a folder or a glob, in order, each with its size and time of change."""
    fs, path = url_to_fs(location)
    if fs.isfile(path):
        return {location: fs.info(path) | {"url": None}}  # A redirect's address may differ on every call.
    found = fs.find(path, detail=True) if fs.isdir(path) else fs.glob(path, detail=True)
    return {
        fs.unstrip_protocol(name): info
        for name, info in sorted(found.items())
        if info["type"] != "directory"
        and name.count("/.") == path.count("/.")  # Hidden folders hold copies, as .ipynb_checkpoints does.
        and fnmatchcase(name.removeprefix(path), dialect.get("files", "*"))
    }


def open_files(location: str, dialect: Dialect, mode: str = "rt") -> Iterator[tuple[str, IO[Any]]]:
    encoding = dialect.get("encoding", "utf-8-sig")
    for url in list_files(location, dialect) or [location]:
        with open_url(url, mode, compression="infer", encoding=encoding, **dialect.get("storage", {})) as file:
            yield url.removeprefix("file://"), file


# --- CSV, TSV and their kin -----------------------------------------------------------------------


def name_cells(name: str, rows: Iterable[tuple[int, list[str]]], dialect: Dialect) -> Records:
    """Name each row's cells by the header, in lower case, or by position where the dialect gives a width."""
    names = [f"column_{index + 1}" for index in range(dialect.get("width", 0))]
    for line, cells in rows:
        cells = [cell if "\n" in cell else cell.strip() for cell in cells]
        if not any(cells):
            if dialect.get("keep_blank") and names and (len(cells) > 1 or len(names) == 1):
                yield f"{name}, line {line}", dict.fromkeys(names, "")
        elif not names:
            while not cells[-1]:
                cells.pop()
            names = [cell.lower() or f"column_{index + 1}" for index, cell in enumerate(cells)]
        elif len(cells) < len(names) or any(cells[len(names) :]):
            raise ValueError(f"{name}, line {line}: the table has {len(names)} columns, this row {len(cells)}")
        else:
            yield f"{name}, line {line}", dict(zip(names, cells, strict=False))


def split_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it starts."""
    csv.field_size_limit(10_000_000)
    skip = dialect.get("skip", 0)
    rows = csv.reader(
        islice(lines, skip, None),
        delimiter=dialect["separator"],
        quoting=csv.QUOTE_MINIMAL if dialect["quoting"] else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = skip + 1
    for cells in rows:
        yield line, cells
        line = skip + rows.line_num + 1


def read_csv(location: str, dialect: Dialect) -> Records:
    for name, file in open_files(location, dialect):
        yield from name_cells(name, split_rows(file, dialect), dialect)


# --- From a value as the file has it to the text that the job takes -------------------------------


def follow_keys(value: Any, keys: Iterable[Any]) -> Any:
    try:
        for key in keys:
            value = value[key] if isinstance(value, dict | list) else None
    except (LookupError, TypeError):
        return None
    return value


def as_text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes):
        raise ValueError("there is no value" if value is None else f"{value!r:.60} is not a text")
    return unicodedata.normalize("NFC", str(value))


def as_optional(value: Any) -> str:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else as_text(value)


def as_label(value: Any) -> str:
    """One name for one class: 1.0 is 1."""
    name = as_text(value).strip()
    is_whole = re.fullmatch(r"-?\d+(\.0+|(\.\d+)?[eE]\+\d+)", name) and float(name).is_integer()
    return str(int(float(name))) if is_whole else name


def is_rejected(verdict: Any) -> bool:
    """Whether the verdict on an answer is false. An answer without a verdict is kept."""
    text = as_optional(verdict).strip().lower().removesuffix(".0")
    if text not in ("", "true", "1", "false", "0"):
        raise ValueError(f"the verdict {verdict!r:.60} is neither true nor false")
    return text in ("false", "0")


# --- Any data as an Arrow table on disk that holds the job's columns, as text ---------------------


READERS: dict[str, Callable[[Any, Dialect], Records]] = {
    "csv": read_csv,
}
CONVERTERS: dict[str, Callable[..., Any]] = {
    "text": as_text,
    "label": as_label,
}


def convert_record(place: str, record: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    keys, options, row = dialect.get("keys", {}), dialect.get("options", {}), {}
    for column, kind in dialect["convert"].items():
        try:
            row[column] = CONVERTERS[kind](follow_keys(record, keys.get(column, [column])), **options.get(column, {}))
        except ValueError as error:
            raise ValueError(f"{place}, column {column!r}: {error}") from None
    return row


def convert_records(location: str | list[str], dialect: Dialect) -> Records:
    for place, record in READERS[dialect["reader"]](location, dialect):
        if "drop_rejected" in dialect and is_rejected(follow_keys(record, dialect["drop_rejected"])):
            continue
        row = convert_record(place, record, dialect)
        if "drop_unlabelled" not in dialect or row[dialect["drop_unlabelled"]] != "-1":
            yield place, row


def read_rows(location: str | list[str], dialect: dict[str, Any], limit: int | None = None) -> Dataset:
    """The first `limit` rows, or all. They are cached on disk until a file or the dialect changes."""

    def generate(stamps: str) -> Iterator[dict[str, Any]]:  # The stamps are here for the cache's key alone.
        yield from (row for _, row in islice(convert_records(location, dialect), limit))

    files = [list_files(part, dialect) for part in ([location] if isinstance(location, str) else location)]
    return Dataset.from_generator(generate, gen_kwargs={"stamps": repr(files)})


# --- The training and validation rows, and their tokens -------------------------------------------


Encoder: TypeAlias = Callable[[Columns, Config, Tokenizer], Columns]


def held_out_rows(count: int, share: float) -> int:
    return int(count * share)


def read_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    rows = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    if not (held_out := held_out_rows(len(rows), cfg.validation_share)):
        return rows, None
    parts = rows.train_test_split(test_size=held_out, seed=cfg.seed)
    return parts["train"], parts["test"]


def rows_at_once(rows: Dataset) -> int:
    """About half a million characters. Running text ends each such piece with a short row, so they must be long."""
    sample = rows[:1000]
    return min(max(2**19 * min(len(rows), 1000) // len(ascii(sample)), 1), 2**15)


def encode_all(cfg: Config, tokenizer: Tokenizer, rows: Dataset, encoder: Encoder) -> Dataset:
    """The settings are part of the key to the cached tokens, so those that differ between attempts are blanked."""
    arguments: dict[str, Any] = {"cfg": replace(cfg, out="", resume=False), "tokenizer": tokenizer}
    options = {"batched": True, "batch_size": rows_at_once(rows), "remove_columns": rows.column_names}
    return rows.map(encoder, fn_kwargs=arguments, **options)


# --- Signals that ask for a checkpoint or a stop, and the heartbeat that the watchdog waits for ---


SAVE = 1
STOP = 2
requests: list[int] = []
heartbeat = Event()  # Whatever makes progress sets it, and the watchdog clears it.


def listen(request: int, *names: str) -> None:
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: requests.append(request))


def take_request() -> int:
    """The strongest request since the last call, or 0."""
    return max((requests.pop() for _ in range(len(requests))), default=0)


# --- Changes to the model's layers that affect speed and memory, but not the result ---------------


# Matches the classes of layers that carry a state along the text, and so compare no pairs of tokens.
RECURRENT = "Mamba|BambaMixer|H1Mixer|Delta|(?<!Kimi)LinearAttention|Lightning|Rwkv|Rglru|LSTM"


def find_blocks(model: Model) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if re.fullmatch(BLOCK, name)}


def attends(block: nn.Module) -> bool:
    """Whether it compares each pair of tokens, unlike a state-space, convolutional or linear attention block."""
    kinds = {type(module).__name__ for module in block.modules()}
    return any("Attention" in kind and not re.search(RECURRENT, kind) for kind in kinds)


def cast_position_tables(model: Model, dtype: torch.dtype) -> None:
    """Fixed tables, such as M2M100's, are added to the activations. Rotary angles and the logits' bias stay in fp32."""
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and buffer.ndim > 1 and not re.search("rotary|logits_bias", name):
            buffer.data = buffer.data.to(dtype)


def look_up_bias(table: Model, buckets: Tensor) -> Tensor:
    """A lookup as a matrix product. A lookup's own gradient adds a million numbers into a few places, one at a time."""
    one_hot = buckets.flatten() == torch.arange(table.num_embeddings, device=buckets.device)[:, None]
    return (table.weight.T @ one_hot.to(table.weight.dtype)).unflatten(1, buckets.shape).movedim(0, -1)


def lay_out_position_bias(model: Model) -> None:
    """T5's has the heads innermost, which fused attention refuses. Attention would then hold all its scores in fp32."""
    for name, module in model.named_modules():
        if name.endswith(".relative_attention_bias"):
            module.forward = partial(look_up_bias, module)
        elif hasattr(module, "has_relative_attention_bias"):
            module.gradient_checkpointing = False  # Here it only makes cross-attention's zero bias want a gradient.


# --- Types and constants that the job and the runtime both use ------------------------------------


# The dtype of the weights in each precision. In fp8 they are cast further for each matrix product.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
IGNORE = -100  # The label of a token that is not trained on.


# --- Sizes that the script works out --------------------------------------------------------------


def largest_micro_batch(rows_per_device: int, at_most: int) -> int:
    """The largest micro-batch size that divides a device's share of the global batch."""
    sizes = range(1, min(rows_per_device, at_most) + 1)
    return max((rows for rows in sizes if rows_per_device % rows == 0), default=1)


PART_BYTES = 2**28  # And so are a checkpoint's.
COPIED_AT_ONCE = 2**24  # Weights go from their files to a GPU in pieces of this many numbers.


def zero_bucket_size(parameters: int) -> int:
    """How many gradients ZeRO reduces together, and how many weights ZeRO-3 updates together."""
    return min(parameters, 200_000_000)


# Under ZeRO-1 and 2 with offload, each parameter group gets pinned buffers, which torch rounds up to a power of two.
# A rank's share of a group is kept just short of this many numbers, which wastes the least.
PINNED_GROUP_SIZE = 2**29


# --- What every strategy has in common ------------------------------------------------------------


Work: TypeAlias = Callable[[Batch], Tensor]


class Root(nn.Module):
    """Runs any function of the model inside one `forward`, which is where a strategy syncs and gathers weights."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, batch: Batch) -> Tensor:
        return work(batch)


class Engine:
    """The model on its devices."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        self.cfg, self.fabric, self.model = cfg, fabric, model
        self.module: Any = Root(model).train()  # from_pretrained leaves dropout off.
        cast_position_tables(model, DTYPES[cfg.precision])
        share = cfg.batch_size // fabric.world_size
        self.micro_batch_size = largest_micro_batch(share, cfg.micro_batch_size)
        self.accumulation_steps = share // self.micro_batch_size

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked by rank."""
        if self.fabric.world_size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor.contiguous()) for _ in range(self.fabric.world_size)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)


class TrainingEngine(Engine, ABC):
    """The model and its optimizer on their devices."""

    weights: dict[str, Any]
    optimizer: torch.optim.Optimizer
    loss_scale: Any = None

    def forward(self, work: Work, batch: Batch, last: bool) -> Tensor:
        """`last` says whether this is the step's last micro-batch."""
        return self.module(work, batch)

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the loss's gradient to the step's."""

    @abstractmethod
    def step(self, clip: float) -> float:
        """Make the update, unless the gradient is not finite. Returns its norm before clipping."""

    def trained(self) -> Iterator[str]:
        """The trained weights' names. The methods below may be used on each one while it is the current one."""
        return (name for name, weight in self.weights.items() if weight.requires_grad)

    def master(self, name: str) -> Tensor:
        """The tensor through which the optimizer updates this weight."""
        return self.weights[name]

    @abstractmethod
    def read(self, name: str, key: str | None = None) -> Tensor:
        """A whole weight, in fp32 unless it trains in bf16; or, by its key, a whole tensor of its optimizer state."""

    @abstractmethod
    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        """Set what `read` gives. `value` may be on any device."""

    def whole_weights(self, *, trained_only: bool) -> Iterator[tuple[str, Tensor]]:
        """Gathered one at a time, the trained ones first. Every rank must run through it, and only rank 0 gets any."""
        frozen = [name for name, weight in self.weights.items() if not (weight.requires_grad or trained_only)]
        for name in chain(self.trained(), frozen):
            value = self.read(name)
            heartbeat.set()
            if self.fabric.is_global_zero:
                yield name, value.to("cpu", copy=True)


# --- Which rows each rank takes in each micro-batch, and how they become tensors ------------------


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])


def padding_id(model: Model) -> int:
    """A decoder's classification head finds a row's end by this id. Some configs have none, and some have -1."""
    return max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)


def padded_batch(engine: Engine, examples: Dataset, indices: list[int], number: int, size: int) -> Batch:
    """This rank's rows in one micro-batch of `indices`.

    Every rank must run every micro-batch, so a short one is filled up with copies, for which `real` is false.
    """
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * size
    mine = indices[start : start + size]
    return pad_rows(engine, examples[mine + indices[-1:] * (size - len(mine))], len(mine))


def pad_rows(engine: Engine, table: pa.Table, real: int) -> Batch:
    cfg, batch = engine.cfg, {"real": torch.arange(len(table)) < real}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_list(column.type) or pa.types.is_floating(column.type.value_type):  # It holds no tokens.
            batch[name] = torch.tensor(column.to_pylist())
            continue
        lengths = lengths_of(column)
        longest = int(lengths.max())
        room = max(cfg.max_length - longest, 0) if engine.module.training else 0
        extra = room if cfg.fixed_length else min(-longest % cfg.length_multiple, room)
        filled = np.arange(longest + extra) < lengths[:, None]
        filler = {"input_ids": padding_id(engine.model), "labels": IGNORE}.get(name, 0)
        values = np.full(filled.shape, filler, np.int64)
        values[filled] = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        batch[name] = torch.from_numpy(values)
        if name == "input_ids":
            batch["attention_mask"] = torch.from_numpy(filled.astype(np.int64))
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    """A copy from pinned memory joins the GPU's queue, where any other would wait for that queue to empty."""
    heartbeat.set()
    if device.type == "cpu":
        return batch
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}


# --- The part of the runtime that scoring and predicting need -------------------------------------


class Evaluator:
    """Runs the model on rows, without training it."""

    model: Model
    tokenizer: Tokenizer

    def __init__(self, cfg: Config, fabric: Fabric) -> None:
        self.cfg, self.fabric = cfg, fabric
        self._engine: Engine
        self._tokenized: dict[tuple[Dataset, Encoder], Dataset] = {}

    def tokenize(self, rows: Dataset, encoder: Encoder) -> Dataset:
        """The rows as examples. One process on each node fills the cache on disk, and the others then read it."""
        if (rows, encoder) not in self._tokenized:  # A look-up in that cache would hash the whole tokenizer.
            with self.fabric.rank_zero_first(local=True):
                self._tokenized[rows, encoder] = encode_all(self.cfg, self.tokenizer, rows, encoder)
        return self._tokenized[rows, encoder]

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def each_row(self, function: Callable[[Self, Batch], Tensor], examples: Dataset) -> Tensor:
        """The function's result for every example, exactly once and in order, on every rank."""
        engine, table, indices, results = self._engine, examples.with_format("arrow"), list(range(len(examples))), []
        size = engine.micro_batch_size
        engine.module.eval()
        with self.model.register_forward_hook(lambda *_: heartbeat.set()):  # Each generated token counts as progress.
            for number in range(math.ceil(len(indices) / (size * self.fabric.world_size))):
                batch = to_device(padded_batch(engine, table, indices, number, size), self.fabric.device)
                results.append(engine.gather(engine.module(partial(function, self), batch)).flatten(0, 1).cpu())
        engine.module.train()
        return torch.cat(results)[: len(indices)]


# --- The run's record: events.jsonl for programs, and the same in words for people ----------------


class EventLog:
    """Appends to events.jsonl, which the workbench's monitor follows, and prints the same for people."""

    def __init__(self, cfg: Config, fabric: Fabric, step: int) -> None:
        self.fabric, self.step = fabric, step
        self.path = Path(cfg.out, "events.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_name("error.txt").unlink(missing_ok=True)
        shutil.rmtree(self.path.with_name("stacks"), ignore_errors=True)
        fabric.barrier()

    def emit(self, event: str, /, **values: Any) -> None:
        if self.fabric.is_global_zero:
            self.write(event, **values)

    def phase(self, message: str) -> None:
        self.emit("phase", message=message)

    def note(self, message: str) -> None:
        self.emit("note", message=message)

    def write(self, event: str, /, **values: Any) -> None:
        rounded = {key: f"{value:.4g}" for key, value in values.items() if isinstance(value, float)}
        shown = [f"{key}={value}" for key, value in (values | rounded).items() if isinstance(value, str | int)]
        shown = [pair for pair in shown if "_seconds=" not in pair] if event == "step" else [event, *shown]
        print(values["message"] if event in ("phase", "note") else " ".join(shown), flush=True)
        # JSON has no NaN.
        values |= {key: None for key, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **values}) + "\n")

    def fail(self, error: str, trace: str, stacks: list[str]) -> None:
        """Of the ranks that share a disk, the first to come writes. A full disk must not hide the error."""
        with contextlib.suppress(OSError), self.path.with_name("error.txt").open("x") as file:
            file.write(trace)
            file.flush()
            for rank, stack in enumerate(stacks):
                self.path.with_name("stacks").mkdir(exist_ok=True)
                (self.path.with_name("stacks") / f"rank-{rank}.txt").write_text(stack)
            self.write("end", step=self.step, status="failed", error=error)


def plain_numbers(metrics: dict[str, Any]) -> Metrics:
    """A metric of the user's own may be a tensor or one of numpy's numbers, which JSON does not take."""
    return {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}


# --- A trace of some steps, on request ------------------------------------------------------------


TRACED_STEPS = 2


class Profiler:
    """When a file named profile-requested appears in the run's folder, rank 0 traces its next steps for Perfetto."""

    def __init__(self, events: EventLog) -> None:
        self.events, self.request = events, events.path.with_name("profile-requested")
        self.trace: torch.profiler.profile | None = None
        self.first = 0

    def before(self, step: int) -> None:
        if step >= self.first + TRACED_STEPS:
            self.finish()
        if not self.trace and self.events.fabric.is_global_zero and self.request.exists():
            self.request.unlink(missing_ok=True)
            self.trace, self.first = torch.profiler.profile(), step
            self.trace.start()

    def finish(self) -> None:
        if self.trace:
            self.events.phase("Writing the trace")
            file = Path("traces", f"step-{self.first}.json.gz")
            self.events.path.with_name("traces").mkdir(exist_ok=True)
            self.trace.stop()
            self.trace.export_chrome_trace(str(self.events.path.parent / file))
            self.trace = None
            self.events.emit("trace", step=self.first, file=str(file))


# --- Building a model whose weights are views of its checkpoint's mapped files, and so take no memory of their own


def view_as_stored(sources: set[type], stored: Any, device: Any = None, dtype: Any = None) -> Tensor:
    """A matrix that is stored in 16 bits stays so. To cast it would be to copy it."""
    sources.add(type(stored))
    tensor = stored[...]
    stays = dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16) and tensor.ndim > 1
    return tensor.to(device=device, dtype=None if stays else dtype)


def stack_later(
    converter: Any, name: str, convert: Any = core_model_loading.WeightConverter.convert, **options: Any
) -> Any:
    """Checkpoints hold each expert apart, and to stack them is to copy them.

    So until it is placed, a stacked weight is a single NaN with the right shape, whose `stack` gives the real values.
    """
    if "experts" not in name:
        return convert(converter, name, **options)
    sources = converter.materialize_tensors()

    def converted(move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        converter.collected_tensors = {key: [move(tensor) for tensor in tensors] for key, tensors in sources.items()}
        return convert(converter, name, **options)

    shapes = converted(lambda tensor: tensor.to("meta"))
    if not all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in shapes.values()):
        return converted(lambda tensor: tensor)
    # By then an adapter may have renamed the weights, and errors must be raised rather than noted for the report.
    options |= {"model": SimpleNamespace(get_parameter=shapes.get), "loading_info": None}
    weights = {key: nn.Parameter(torch.tensor(torch.nan).expand(weight.shape)) for key, weight in shapes.items()}
    for key, weight in weights.items():
        vars(weight)["stack"] = lambda move, key=key: converted(move)[key]
    return weights


def build_mapped(build: Callable[[], Model]) -> tuple[Model, bool]:
    """The model, and whether it came from safetensors files. The oldest .bin files cannot be mapped.

    The model is still asked for in fp32, so its buffers and new weights are those of a plain load. transformers' own
    loaders for shards would tie Flan-T5's separate head to the embedding, and leave rotary buffers unset.
    """
    sources: set[type] = set()
    with ExitStack() as patches:
        view = partial(view_as_stored, sources)  # If the private name goes, only memory is lost.
        patches.enter_context(patch.object(core_model_loading, "_materialize_copy", view, create=True))
        patches.enter_context(patch.object(core_model_loading.WeightConverter, "convert", stack_later))
        for kind in ("tuners_utils.BaseTunerLayer", "lora.ParamWrapper"):
            patches.enter_context(patch(f"peft.tuners.{kind}._move_adapter_to_device_of_base_layer"))
        model = build()
    for buffer in model.buffers():
        if buffer.dtype in (torch.bfloat16, torch.float16):
            buffer.data = buffer.data.float()
    return model, Tensor not in sources


# --- Which ranks read the model's weights ---------------------------------------------------------


def share_shapes(fabric: Fabric, model: Model | None) -> Model:
    """The other ranks get a copy of rank 0's model with empty weights. The strategy sends them out, one at a time.

    One that they built on the meta device would differ: its rotary buffers would be unset, and Flan-T5's separate
    head would be tied to the embedding.
    """
    if model is not None:
        model.only_rank_zero_has_weights = True
        shapes = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
        fabric.broadcast(copy.deepcopy(model, shapes))
        return model
    empty: Model = fabric.broadcast(None)
    for weight in empty.parameters():
        # Memory that is never written to takes no room.
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
    return empty


def load_weights(cfg: Config, fabric: Fabric, build: Callable[[Config], Model]) -> Model:
    """Pretrained weights stay in their files until the strategy places them."""

    def load() -> tuple[Model, bool]:
        return build_mapped(lambda: build(cfg))

    # DeepSpeed sends out rank 0's weights in any case.
    return share_shapes(fabric, load()[0] if fabric.is_global_zero else None)


# --- Model FLOPs, counted from the layers' shapes -------------------------------------------------


# The names under which configs say how many experts each token goes to.
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def size_in(config: Any, *names: str) -> int:
    """The first of these sizes that the config has, or else 0. Of a size that differs by layer, the largest."""
    size = next(filter(None, map(config.to_dict().get, (config.attribute_map.get(name, name) for name in names))), 0)
    return max(size) if isinstance(size, list | tuple) else size


class FlopCounter:
    """Counts matrix products on real tokens: no padding, no activation checkpointing, and half of causal attention."""

    def __init__(self, model: Model) -> None:
        config = model.config.get_text_config()
        blocks = {name: block for name, block in find_blocks(model).items() if attends(block)}
        self.decoders = sum("decoder" in name for name in blocks) if model.config.is_encoder_decoder else 0
        inside = [module for block in blocks.values() for module in block.modules()]
        causal = not self.decoders and any(getattr(module, "is_causal", False) for module in inside)
        self.stack = (len(blocks) - self.decoders) / (2 if causal else 1)
        self.per_pair = 12 * (
            size_in(config, "num_attention_heads") * size_in(config, "head_dim") or config.hidden_size
        )
        experts = size_in(config, *EXPERTS_PER_TOKEN) or 1
        self.per = {"input": 0.0, "output": 0.0, "row": 0.0}
        for name, module in model.named_modules():
            if re.search(TOWER, name):  # Text never passes through these.
                continue
            side = "row" if re.search(HEAD + "|pooler", name + ".") else "input"
            # Cross-attention makes its keys and values from the encoder's tokens.
            if self.decoders and re.search("decoder|lm_head", name):
                side = "input" if re.search(r"(EncDecAttention|encoder_attn|cross_attn)\.[kv]", name) else "output"
            for weight in module.parameters(recurse=False):
                if weight.ndim == 2 and isinstance(module, nn.Linear | Conv1D):
                    size = module.in_features * module.out_features if isinstance(module, nn.Linear) else weight.numel()
                elif weight.ndim == 3 and "experts" in name:
                    size = weight[0].numel() * experts
                else:
                    continue
                self.per[side] += size * (6 if weight.requires_grad else 4)  # A frozen weight needs no gradient.

    def __call__(self, batch: Batch) -> tuple[float, float, float]:
        """A micro-batch's tokens, its tokens with padding, and its FLOPs."""
        inputs = outputs = (batch["attention_mask"].sum(1) * batch["real"]).double()
        tokens, padded = inputs.sum(), batch["input_ids"].numel()
        if self.decoders and batch["labels"].ndim == 2 and not batch["labels"].is_floating_point():
            outputs = ((batch["labels"] != IGNORE).sum(1) * batch["real"]).double()
            tokens, padded = tokens + outputs.sum(), padded + batch["labels"].numel()
        pairs = self.stack * inputs**2 + self.decoders * outputs * (outputs / 2 + inputs)
        products = self.per["input"] * inputs + self.per["output"] * outputs + self.per["row"] * batch["real"]
        return tokens.item(), padded, (products + self.per_pair * pairs).sum().item()


# --- The config that DeepSpeed is given -----------------------------------------------------------


def deepspeed_config(cfg: Config, model: Model, micro_batch_size: int, accumulation_steps: int) -> dict[str, Any]:
    bucket = zero_bucket_size(model.num_parameters())
    zero: dict[str, Any] = {"stage": int(cfg.strategy[-1]), "reduce_bucket_size": bucket, "sub_group_size": bucket}
    width = getattr(model.config, "hidden_size", None) or model.config.get_text_config().hidden_size
    zero["stage3_param_persistence_threshold"] = 10 * width  # Biases and norms stay gathered.
    host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if cfg.offload != "none":
        zero["offload_optimizer"] = host
    if cfg.offload == "all":
        zero["offload_param"] = host
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": cfg.clip,  # Left out, it would be 1.
        "bf16": {"enabled": cfg.precision in ("bf16", "fp8")},
        "fp16": {"enabled": cfg.precision == "fp16", "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's optimizers run on a CPU too, and need no compiler.
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU twice in every micro-batch.
    }
    return config


# --- Building the job's optimizer, whichever it is, and stepping it -------------------------------


OptimizerBuilder: TypeAlias = Callable[[Config, list[Group]], torch.optim.Optimizer]
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def named_groups(model: Model, groups: list[Group]) -> list[Group]:
    """The groups with `names` in place of `params`, since a strategy replaces the weights themselves."""
    if any("lr" in group for group in groups):
        raise ValueError("The schedule would overwrite a parameter group's `lr`. Give the group an `lr_scale` instead.")
    names = {weight: name for name, weight in model.named_parameters()}
    return [group | {"params": [], "names": [names[weight] for weight in group["params"]]} for group in groups]


def is_fused_adamw(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is the default optimizer, for which there are faster paths."""
    plain = (group["fused"] and not group["amsgrad"] and not group["maximize"] for group in optimizer.param_groups)
    return type(optimizer) is torch.optim.AdamW and all(plain)


def trial_updates(engine: Engine, make: OptimizerBuilder, groups: list[Group], in_pieces: bool) -> Tensor:
    """How far three steps move a small matrix in each group: taken whole, or flattened and cut as a shard is."""
    draws = torch.randn(4, len(groups), 8, 6, generator=torch.Generator().manual_seed(0)).to(engine.fabric.device)
    start, *gradients = [[list(m.flatten().split(20)) if in_pieces else [m] for m in draw] for draw in draws]
    weights = [[piece.clone().requires_grad_() for piece in pieces] for pieces in start]
    optimizer = make(engine.cfg, [g | {"params": own, "lr": 0.1} for g, own in zip(groups, weights, strict=True)])
    pieces = [piece for own in weights for piece in own]
    for gradient in gradients:
        for piece, values in zip(pieces, [values for own in gradient for values in own], strict=True):
            piece.grad = values.clone()
        optimizer.step()
    return torch.cat([piece.detach().flatten() for piece in pieces]) - draws[0].flatten()


def require_plain_step(engine: Engine, make: OptimizerBuilder, groups: list[Group], name: str) -> None:
    try:
        trial_updates(engine, make, groups, in_pieces=False)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot take a plain step on dense gradients ({error}). Choose another.") from None


def require_elementwise(engine: Engine, make: OptimizerBuilder, groups: list[Group], name: str) -> None:
    """An optimizer that looks at a weight's rows, columns or norm would compute something else on a shard of it."""
    whole = trial_updates(engine, make, groups, in_pieces=False)
    try:
        same = torch.allclose(trial_updates(engine, make, groups, in_pieces=True), whole, rtol=1e-3, atol=1e-6)
    except (ValueError, RuntimeError):  # It takes only matrices.
        same = False
    if not same:
        fix = "Export the script with the strategy ddp, or choose an elementwise optimizer, such as SGD or Adam."
        raise ValueError(f"{name} needs each weight whole, and this strategy gives it only shards. {fix}")


def checked_optimizer(
    engine: Engine, make: OptimizerBuilder, groups: list[Group], weights: dict[str, Tensor], sharded: bool
) -> torch.optim.Optimizer:
    """The job's optimizer on these tensors. One that cannot train them is refused here, before the first step."""
    cfg = engine.cfg
    optimizer = make(cfg, [group | {"params": [weights[name] for name in group["names"]]} for group in groups])
    name, held = type(optimizer).__name__, {name for group in optimizer.param_groups for name in group.get("names", [])}
    if missing := [key for key, weight in engine.model.named_parameters() if weight.requires_grad and key not in held]:
        raise ValueError(f"{name} has no group with {missing[0]}. Give it all the groups, or freeze that weight.")
    if (own := optimizer.defaults.get("lr")) != cfg.learning_rate and engine.fabric.is_global_zero:
        print(f"The schedule follows learning_rate = {cfg.learning_rate}. {name}'s own lr of {own} is not used.")
    if not is_fused_adamw(optimizer):
        require_plain_step(engine, make, groups, name)
        if sharded:
            require_elementwise(engine, make, groups, name)
    return optimizer


# --- Bringing the weights from their files to the device, one at a time, in the dtype in which they are kept there


def copy_to(stored: Tensor, device: torch.device, dtype: torch.dtype, rows: Any = ...) -> Tensor:
    """Only `rows` are read, and the rest is left empty."""
    if (stored.device, stored.dtype) == (device, dtype):
        return stored.contiguous()
    placed = torch.empty(stored.shape, device=device, dtype=dtype)
    parts, places = stored[rows].reshape(-1).split(COPIED_AT_ONCE), placed[rows].view(-1).split(COPIED_AT_ONCE)
    for part, place in zip(parts, places, strict=True):
        # All cores take part in filling a pinned buffer, and so in reading the file. The GPU does the casting.
        place.copy_(part.pin_memory().to(device) if len(part) and part.is_cpu and place.is_cuda else part)
    return placed


def read_weight(weight: Tensor, device: torch.device, dtype: torch.dtype, rows: Any = ...) -> Tensor:
    if (stack := vars(weight).get("stack")) and not any(weight.stride()):
        return stack(partial(copy_to, device=device, dtype=dtype)).contiguous()
    return copy_to(weight.data, device, dtype, rows)


def placed_weights(
    cfg: Config, module: nn.Module, device: torch.device, trained_dtype: torch.dtype, shard: int = 0, shards: int = 1
) -> Iterator[nn.Parameter]:
    """Each weight, once it is on the device. Only one shard of its rows is read, or none for a shard past the last."""
    seen: set[Tensor] = set()
    for layer in module.modules():
        for weight in layer.parameters(recurse=False):
            if weight in seen or isinstance(weight, DTensor):
                continue
            seen.add(weight)
            if weight.is_floating_point() and not hasattr(weight, "quant_state"):
                size = weight.ndim and math.ceil(len(weight) / shards)
                rows = slice(shard * size, (shard + 1) * size) if size else ...
                dtype = trained_dtype if weight.requires_grad else DTYPES[cfg.precision]
                weight.data = read_weight(weight, device, dtype, rows)
            else:
                weight.data = weight.data.to(device)
            yield weight


# --- DeepSpeed's ZeRO, stages 1 to 3 --------------------------------------------------------------


def cut_groups(groups: list[Group], weights: dict[str, Tensor], most: int) -> Iterator[Group]:
    for group in groups:
        names, size = list[str](), 0
        for name in group["names"]:
            if names and size + weights[name].numel() > most:
                yield group | {"names": names}
                names, size = [], 0
            names.append(name)
            size += weights[name].numel()
        yield group | {"names": names}


class Strategy(TrainingEngine):
    """ZeRO shards the optimizer state (stage 1), the gradients too (2), or the weights as well (3).

    This owns DeepSpeed's engine, because Fabric's DeepSpeedStrategy never calls its step(), and so accumulates wrongly.
    """

    def __init__(self, cfg: Config, fabric: Fabric, model: Model, make: OptimizerBuilder, groups: list[Group]) -> None:
        super().__init__(cfg, fabric, model)
        config = deepspeed_config(cfg, model, self.micro_batch_size, self.accumulation_steps)
        self.weights, dtype = dict(model.named_parameters()), DTYPES[cfg.precision]
        if cfg.offload != "none" and cfg.strategy != "zero3":
            most = (PINNED_GROUP_SIZE - PINNED_GROUP_SIZE // 2**13) * fabric.world_size  # With room for alignment.
            groups = list(cut_groups(groups, self.weights, most))
        optimizer = checked_optimizer(self, make, groups, self.weights, sharded=True)
        config["zero_allow_untested_optimizer"] = True  # It has just been tested.
        # DeepSpeed takes LOCAL_RANK for the GPU's index, so Fabric must stop reading the rank from there.
        local_rank, device = fabric.local_rank, fabric.device
        vars(fabric.strategy)["cluster_environment"].local_rank = lambda: local_rank
        os.environ |= {"RANK": str(fabric.global_rank), "LOCAL_RANK": str(device.index or 0)}
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is optional, and takes minutes to compile.
        # DeepSpeed's calls are not ours to change, and the warnings would fill the log at every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        # DeepSpeed sends rank 0's values to the others, so these read none.
        placing = placed_weights(cfg, model, device, dtype, shard=fabric.global_rank)
        if cfg.strategy == "zero3":
            # It shards each weight before it asks for the next, so the device never holds the whole model.
            with patch.object(self.module, "parameters", lambda recurse=True: placing):
                deepspeed.zero.Init(module=self.module, config_dict_or_path=config, dtype=dtype)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(device)
        else:
            list(placing)
        self.module = deepspeed.initialize(model=self.module, optimizer=optimizer, config=config)[0]
        self.zero = self.module.optimizer
        self.optimizer = self.zero.optimizer  # DeepSpeed builds an Adagrad again.
        self.loss_scale = getattr(self.zero, "loss_scaler", None)

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed divides by the accumulation steps. Asked not to, it still does so under ZeRO-1 in bf16.
        self.module.backward(loss * self.accumulation_steps)
        if not last:
            self.module.step()  # This only counts the micro-batch.

    def step(self, clip: float) -> float:
        self.zero.clip_grad = clip
        self.module.step()
        norm = self.module.get_global_grad_norm()
        return float(norm) if self.module.was_step_applied() and norm >= 0 else math.inf

    def place(self, name: str) -> tuple[int, int, int]:
        """Under ZeRO-3: the flat tensor that holds this rank's shard of a weight, and the shard's start and size."""
        return self.zero.grad_position[self.zero.get_param_id(self.weights[name])]

    def master(self, name: str) -> Tensor:
        if self.cfg.strategy == "zero3":
            return self.zero.fp32_partitioned_groups_flat[self.place(name)[0]]
        return next(group["params"][0] for group in self.optimizer.param_groups if name in group["names"])

    def link_state(self, name: str) -> None:
        """ZeRO-1 and 2 link their views of the optimizer state once, when only the first group of weights has any."""
        if mapping := getattr(self.weights[name], "_hp_mapping", None):
            mapping.set_optim_state_fragment(self.master(name), self.optimizer.state[self.master(name)])

    def read(self, name: str, key: str | None = None) -> Tensor:
        weight = self.weights[name]
        if weight.requires_grad:
            self.link_state(name)
            return safe_get_full_optimizer_state(weight, key)
        with deepspeed.zero.GatheredParameters(weight):
            return weight.data.to(torch.float32, copy=True)

    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        weight = self.weights[name]
        if self.cfg.strategy == "zero3":  # DeepSpeed's own setter fails on a weight that does not divide evenly.
            flat, (_, start, size) = self.master(name), self.place(name)
            shard = value.flatten()[self.fabric.global_rank * size :][:size]
            (self.optimizer.state[flat][key] if key else flat.data)[start : start + len(shard)].copy_(shard)
        else:
            self.link_state(name)
            safe_set_full_optimizer_state(weight, value, key)
        if not key:
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(value)


# --- Which checkpoints a run has, and what must stay the same for it to resume --------------------


State: TypeAlias = dict[str, Any]
History: TypeAlias = dict[int, Metrics]  # The validations, by step.
JOB = {"task": "classification", "layout": "labels", "pooling": "mean", "multimodal": ""}
# These settings leave the result as it is. The data may move, since the rows themselves are compared.
MAY_CHANGE = [
    "out", "resume", "train", "dialects", "strategy", "offload", "devices", "nodes", "micro_batch_size",
    "checkpoint_every", "keep_checkpoints", "hang_timeout", "length_multiple", "fixed_length",
]  # fmt: skip
LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter")


@dataclass
class Progress:
    """The loop's own state. A step's rows, learning rate and dropout follow from its number."""

    data: str  # The rows' fingerprint.
    step: int = 0
    seconds: float = 0.0
    history: History = field(default_factory=dict)
    reason: str | None = None  # Why training ends early.


def checkpoint_folder(cfg: Config, step: int) -> Path:
    return Path(cfg.out, "checkpoints", f"step-{step}")


def whole_checkpoints(cfg: Config) -> list[State]:
    """Newest first. One that has since lost a file, or a part of one, is passed over."""
    states = []
    for folder in Path(cfg.out, "checkpoints").glob("step-*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            state = json.loads((folder / "state.json").read_bytes())
            if state["format"] > 1:
                raise SystemExit(f"A newer script wrote {folder}. Resume with that one.")
            intact = all((folder / name).stat().st_size == size for name, size in state["files"].items())
            if intact and folder == checkpoint_folder(cfg, state["step"]):
                states.append(state)
    return sorted(states, key=lambda state: -state["step"])


def fixed_settings(cfg: Config) -> dict[str, Any]:
    """Those that are off or empty are left out, so that a script with more settings can still resume."""
    settings = {name: value for name, value in (JOB | asdict(cfg)).items() if name not in MAY_CHANGE}
    as_stored = json.loads(json.dumps(settings, default=str))  # A field of the user's own may be a tuple or a path.
    return {name: value for name, value in as_stored.items() if value or type(value) in (int, float)}


def require_same_settings(cfg: Config, state: State) -> None:
    then, now = state["settings"], fixed_settings(cfg)
    free = {*MAY_CHANGE, "optimizer_class", "revisions", "experts"}  # The optimizer is compared once it is built.
    if changed := [name for name in then | now if name not in free and then.get(name) != now.get(name)]:
        told = "; ".join(f"{name} was {then.get(name)!r} and is now {now.get(name)!r}" for name in changed)
        raise SystemExit(f"Cannot resume with other settings: {told}. Change that back, or start a new run.")
    require_same_revisions(then.get("revisions"), cfg.revisions)


def require_same_revisions(then: dict[str, str] | None, now: dict[str, str]) -> None:
    if then and then != now:
        fix = f"Pass --revisions '{json.dumps(then)}' to go on with those, or start a new run."
        raise SystemExit(f"The checkpoint was trained from other revisions on the hub than this script names. {fix}")
    if now and not then:
        print(f"The checkpoint records no revisions of {', '.join(now)}, so those of this script are used.", flush=True)


def fingerprint(*splits: Dataset | None) -> str:
    """A hash of each split's length and a thousand or so of its rows, evenly spaced."""
    samples = [(len(rows), rows[:: len(rows) // 1000 + 1]) for rows in splits if rows]
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()


# --- Writing a safetensors file a tensor at a time ------------------------------------------------


SAFETENSORS_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


def write_tensors(path: Path, names: Collection[str], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """safetensors' own writer needs all the tensors at once, and may keep other threads from running meanwhile."""
    header: dict[str, Any] = {}
    room = 64 * (len(json.dumps(list(names))) // 64 + 3 * len(names) + 1)  # The header goes in last, padded to this.
    with path.open("wb") as file:
        start = file.seek(8 + room)
        for name, tensor in tensors:
            offset = file.tell() - start
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            header[name] = {"dtype": SAFETENSORS_DTYPES[tensor.dtype], "shape": list(tensor.shape)}
            header[name]["data_offsets"] = [offset, offset + tensor.nbytes]
        text = json.dumps(header).encode()
        assert len(text) <= room
        file.seek(0)
        file.write(room.to_bytes(8, "little") + text.ljust(room))
        file.flush()
        os.fsync(file)  # Until then, the system could not take back the memory that caches it.


# --- Folders that are either complete or absent, whenever the process or the machine dies ---------


def discard(folder: Path) -> None:
    """The folder is renamed first, so that a half-deleted one never has its name."""
    old = folder.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old), ignore_errors=True)


def publish(draft: Path) -> None:
    """NAME.partial takes the place of NAME, once it is really on the disk."""
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file)
    discard(draft.with_suffix(""))
    draft.rename(draft.with_suffix(""))
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        parent = os.open(draft.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def link_tree(source: Path, target: Path) -> None:
    """A copy that takes no room, where the file system has hard links."""

    def link(file: str, name: str) -> None:
        with contextlib.suppress(OSError):
            return os.link(file, name)
        shutil.copyfile(file, name)

    shutil.copytree(source, target, copy_function=link)


# --- The best validations: early stopping, and the model that is made from them in place of the last step


def merit(cfg: Config, metrics: Metrics) -> float:
    """The chosen metric, signed so that more is better."""
    value = -metrics[cfg.metric] if cfg.metric in ("loss",) else metrics[cfg.metric]
    return -math.inf if math.isnan(value) else value


def best_first(cfg: Config, history: History) -> list[int]:
    return sorted(history, key=lambda step: -merit(cfg, history[step]))


def keep_if_best(engine: TrainingEngine, history: History) -> None:
    cfg = engine.cfg
    folder, best, step = Path(cfg.out, "best"), best_first(cfg, history)[: cfg.keep_best], max(history)
    if step not in best:
        return
    weights = engine.whole_weights(trained_only=True)
    if engine.fabric.is_global_zero:
        folder.mkdir(exist_ok=True)
        write_tensors(folder / f"{step}.safetensors", engine.weights, weights)
        for dropped in history.keys() - best:
            (folder / f"{dropped}.safetensors").unlink(missing_ok=True)
    for _ in weights:  # The other ranks only serve their shards.
        pass


def load_mean(engine: TrainingEngine, steps: list[int]) -> None:
    """Rank 0 alone has the files, and averages one weight at a time."""
    files = [Path(engine.cfg.out, "best", f"{step}.safetensors") for step in steps]
    for name in engine.trained():
        value = engine.read(name).to(engine.fabric.device, copy=True)
        if engine.fabric.is_global_zero:
            total = torch.zeros(value.shape)
            for file in files:
                total += safe_open(file, "pt").get_tensor(name)
            value.copy_(total.div_(len(files)))
        dist.broadcast(value, 0)
        engine.write(name, value)
        heartbeat.set()


def restore_best(engine: TrainingEngine, events: EventLog, validate: Callable[[], Metrics], history: History) -> None:
    if not history:
        return
    events.phase("Making the model from the best validations")
    cfg = engine.cfg
    best = best_first(cfg, history)[: cfg.keep_best]
    kept, metrics = best[:1], history[best[0]]
    trials = {"best": [], "uniform_soup": [best[1:]], "greedy_soup": [[step] for step in best[1:]]}[cfg.average]
    for added in trials:
        load_mean(engine, kept + added)
        tried = validate()
        if cfg.average == "uniform_soup" or merit(cfg, tried) >= merit(cfg, metrics):
            kept, metrics = kept + added, tried
    load_mean(engine, kept)
    events.emit("kept", steps=kept, **metrics)


def discard_best(engine: TrainingEngine) -> None:
    if engine.fabric.is_global_zero:
        discard(Path(engine.cfg.out, "best"))


def attach_best(cfg: Config, checkpoint: Path) -> None:
    """A checkpoint has hard links of its own, since later validations may drop these weights."""
    if Path(cfg.out, "best").exists():
        link_tree(Path(cfg.out, "best"), checkpoint / "best")


def recover_best(engine: TrainingEngine, checkpoint: Path) -> None:
    if engine.fabric.is_global_zero and (checkpoint / "best").exists():
        link_tree(checkpoint / "best", Path(engine.cfg.out, "best"))


# --- Resuming from a checkpoint -------------------------------------------------------------------


def all_ranks_see(engine: TrainingEngine, state: State) -> bool:
    """Whether this very checkpoint is on every rank's disk."""
    here = any(all(own[key] == state[key] for key in ("step", "seconds")) for own in whole_checkpoints(engine.cfg))
    return bool(engine.gather(torch.tensor([int(here)], device=engine.fabric.device)).all())


def restore_weight(engine: TrainingEngine, folder: Path, name: str, entry: State, shared_disk: bool) -> None:
    """Each rank maps the file, and so reads only what it keeps. With no shared disk, rank 0 sends out each tensor."""

    def fetch(key: str, shape: list[int], dtype: str = "float32") -> Tensor:
        if shared_disk:
            return safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{key}")
        value = torch.empty(shape, dtype=getattr(torch, dtype), device=engine.fabric.device)
        if engine.fabric.is_global_zero:
            value.copy_(safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{key}"))
        dist.broadcast(value, 0)
        return value

    engine.write(name, fetch("weight", entry["shape"], entry.get("dtype", "float32")))
    master, options = engine.master(name), engine.optimizer.defaults
    state = engine.optimizer.state[master]  # An optimizer makes it only at its first step, so it is made here.
    # A checkpoint that does not describe its state has AdamW's.
    described = entry.get("state", {key: {"shape": entry["shape"]} for key in ADAM_MOMENTS if entry["updates"]})
    for key, about in described.items():
        if not isinstance(about, dict):
            state[key] = about
        elif about["shape"] and about["shape"] == entry["shape"]:  # It is sharded as the weight is.
            value = fetch(key, **about)
            if key not in state:
                state[key] = torch.zeros_like(master, dtype=value.dtype)
            engine.write(name, value, key)
        else:
            state[key] = fetch(key, **about).to(master.device, copy=True)
    if "step" not in described and (entry["updates"] or ADAM_MOMENTS[0] in described):
        on_device = options.get("fused") or options.get("capturable")
        state["step"] = torch.tensor(float(entry["updates"]), device=master.device if on_device else "cpu")


def restore_checkpoint(engine: TrainingEngine, events: EventLog, data: str) -> Progress:
    """The newest one, if there is any. `data` is the rows' fingerprint."""
    cfg, fabric = engine.cfg, engine.fabric
    discard_best(engine)
    states = fabric.broadcast(whole_checkpoints(cfg)[:1] if fabric.is_global_zero else [])
    if not states:
        return Progress(data)
    state, folder = states[0], checkpoint_folder(cfg, states[0]["step"])
    if state["data"] != data:
        raise ValueError(f"The rows are not those that {folder} was trained on. Restore the data, or start a new run.")
    if state["weights"].keys() != {name for name, weight in engine.weights.items() if weight.requires_grad}:
        raise ValueError(f"This script trains other weights than {folder} holds. Resume with the run's own script.")
    if (then := state["settings"].get("optimizer_class", "AdamW")) != (now := type(engine.optimizer).__name__):
        raise ValueError(f"{folder} holds the state of {then}, and this script uses {now}. Change that back to resume.")
    events.phase(f"Resuming from step {state['step']}")
    shared_disk = all_ranks_see(engine, state)
    for name in engine.trained():
        restore_weight(engine, folder, name, state["weights"][name], shared_disk)
    for key, value in (state.get("loss_scale") or {}).items():
        setattr(engine.loss_scale, key, value)
    recover_best(engine, folder)
    history = {int(step): metrics for step, metrics in state["history"].items()}
    return Progress(data, state["step"], state["seconds"], history, state["reason"])


# --- The rows and the dropout of each step --------------------------------------------------------


def shuffled_steps(cfg: Config, count: int, done: int) -> Iterator[list[int]]:
    """The rows of each step after `done`. An epoch's last step takes the rows that are left."""
    first_epoch, skipped = divmod(done, math.ceil(count / cfg.batch_size))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(count)
        for start in range(0, count, cfg.batch_size)[skipped if epoch == first_epoch else 0 :]:
            yield order[start : start + cfg.batch_size].tolist()


class Loader:
    """Holds this rank's micro-batches for the next step, which are read while the GPU still works on the one before."""

    def __init__(self, engine: Engine, examples: Dataset, done: int) -> None:
        self.engine, self.examples = engine, examples.with_format("arrow")
        self.order = shuffled_steps(engine.cfg, len(examples), done)
        self.read_ahead()

    def read_ahead(self) -> None:
        engine, indices = self.engine, next(self.order)
        table = self.examples[indices]
        # The longest rows go first, so that each micro-batch holds similar lengths, and little padding.
        indices = [indices[place] for place in np.argsort(-lengths_of(table["input_ids"]), kind="stable")]
        size, count = engine.micro_batch_size, engine.accumulation_steps
        self.upcoming = [padded_batch(engine, self.examples, indices, number, size) for number in range(count)]
        # Every target of the step counts the same, in whichever micro-batch and rank. The ranks are then averaged.
        weight = engine.fabric.world_size / (float(table["targets"].to_numpy().sum()) or 1)
        for batch in self.upcoming:
            batch["weight"] = batch["real"] * weight


def seed_dropout(cfg: Config, step: int, rank: int) -> None:
    seed = int(np.random.SeedSequence([cfg.seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would record a traceback for each absent backend.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


# --- Where a step's time goes ---------------------------------------------------------------------


PARTS = ("data", "forward", "backward", "communication", "optimizer")


class StepClock:
    """On a GPU its marks are events in the stream of work, so timing makes nothing wait."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[tuple[str, Any]] = []
        self.mark("")

    def mark(self, part: str) -> None:
        """The time since the last mark went to `part`."""
        if self.on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        self.marks.append((part, moment if self.on_gpu else time.monotonic()))

    def follow(self, loss: Tensor) -> None:
        """Autograd calls back in order, so the backward pass is marked before a strategy waits for the gradients."""
        self.mark("forward")
        engine: Any = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.mark("backward")))

    def seconds(self) -> dict[str, float]:
        if self.on_gpu:
            self.marks[-1][1].synchronize()
        spent = dict.fromkeys(PARTS, 0.0)
        for (_, before), (part, after) in pairwise(self.marks):
            spent[part] += before.elapsed_time(after) / 1000 if self.on_gpu else after - before
        return {f"{part}_seconds": round(seconds, 6) for part, seconds in spent.items()}


class Utilization:
    """The share of the time in which the GPU ran any kernel. The driver tells only of the last moment."""

    def __init__(self, device: torch.device) -> None:
        self.samples: list[int] = []
        self.share: float | None = None
        if device.type == "cuda":
            threading.Thread(target=self.poll, args=[device], daemon=True).start()

    def poll(self, device: torch.device) -> None:
        with contextlib.suppress(Exception):  # Some drivers and containers do not tell, and the run must go on.
            while True:
                percent = torch.cuda.utilization(device)
                self.samples.append(percent)
                time.sleep(0.5)

    def since_last_asked(self) -> float | None:
        if self.samples:
            samples, self.samples = self.samples, []
            self.share = sum(samples) / len(samples) / 100
        return self.share


# --- One optimizer step, and what is measured of it -----------------------------------------------


class Step:
    """The loop reads `number`, which counts from 1, `total` and `micro_batches`. The rest is the runtime's."""

    def __init__(self, number: int, total: int, batches: list[Batch], device: torch.device) -> None:
        self.number, self.total, self.batches, self.device = number, total, batches, device
        self.started, self.clock = time.monotonic(), StepClock(device)
        self.lr = 0.0
        self.counts: list[float] = []  # This rank's tokens, its tokens with padding, and its FLOPs.
        self.restart()

    def restart(self) -> None:
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)
        self.forward_calls = self.backward_calls = 0
        self.grad_norm: float | None = None  # The update sets it.
        self.logged: dict[str, list[Tensor]] = defaultdict(list)

    @property
    def micro_batches(self) -> Iterator[Batch]:
        """This rank's share of the global batch, on its device."""
        for batch in self.batches:
            placed = to_device(batch, self.device)
            self.clock.mark("data")
            yield placed

    @property
    def updated(self) -> bool:
        """False if the gradient was not finite, in which case no weight has changed."""
        if self.grad_norm is None:
            raise RuntimeError("The training loop must call run.update once in every step.")
        return math.isfinite(self.grad_norm)

    def settle(self, engine: Engine, request: int, age: float) -> tuple[dict[str, Any], int, float]:
        """The step's figures over all ranks, their strongest request, and the longest that any has been training."""
        mine = [self.loss_sum.item(), *self.counts, peak_memory(self.device), request, age, len(self.logged)]
        by_rank = engine.gather(torch.tensor(mine, dtype=torch.float64, device=self.device))
        losses, tokens, padded, flops, memory, asked, ages, logged = by_rank.T.cpu()
        if engine.fabric.world_size > 1:
            self.clock.mark("communication")  # This was the wait for the slowest rank.
        seconds = time.monotonic() - self.started
        figures = {
            "step": self.number, "loss": losses.mean().item(), "grad_norm": self.grad_norm, "learning_rate": self.lr,
            "tokens_per_second": tokens.sum().item() / seconds, "tflops": flops.mean().item() / seconds / 1e12,
            "mfu": None, "memory": memory.long().tolist(), "seconds": seconds,
            "padding": 1 - (tokens.sum() / padded.sum()).item(), "utilization": None, **self.clock.seconds(),
        }  # fmt: skip
        own = self.mean_logged() if logged.any() else {}
        if taken := own.keys() & {"event", "time", *figures}:
            raise ValueError(f"Every step already logs {min(taken)!r}. Give your metric another name in run.log.")
        return figures | own, int(asked.max()), ages.max().item()

    def mean_logged(self) -> Metrics:
        """The mean of all the numbers that were logged under each name, on whichever ranks."""
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            by_rank, {name: torch.cat([t.cpu() for t in parts]) for name, parts in self.logged.items()}
        )
        names = dict.fromkeys(name for logged in by_rank for name in logged)
        return {name: torch.cat([logged[name] for logged in by_rank if name in logged]).mean().item() for name in names}


def peak_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


# --- How much of a checkpoint may wait in the host's memory while training goes on ----------------


HOST_RESERVE = 2**30


def cgroup_room(membership: Path, root: Path) -> list[int]:
    """What is left under the limit of this process's group and of each group above it, in both versions of cgroups."""
    rooms = []
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        base, limits, usage, prefix = root, ["memory.max", "memory.high"], "memory.current", ""
        if "memory" in controllers.split(","):
            base, limits, usage, prefix = root / "memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"
        elif controllers:
            continue
        for group in (base / one.relative_to("/") for one in (Path(path), *Path(path).parents)):
            for limit in (group / name for name in limits):
                if limit.exists() and (text := limit.read_text().strip()).isdigit():
                    stat = (group / "memory.stat").read_text() if (group / "memory.stat").exists() else ""
                    cached = sum(map(int, re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", stat)))
                    rooms.append(int(text) - int((group / usage).read_text()) + cached)
    return rooms


def spare_memory(steps_use_host: bool) -> int:
    """Half of what is available, since others may want some too. Where that cannot be found out, it is nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        room = min([psutil.virtual_memory().available, *cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])
        if steps_use_host:  # Each of the node's ranks may grow back to its peak.
            sizes = dict(re.findall(r"(Vm\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
            room -= ranks * 1024 * (int(sizes["VmHWM"]) - int(sizes["VmRSS"]))
        return max(room - HOST_RESERVE, 0) // 2
    return 0


# --- Writing a checkpoint -------------------------------------------------------------------------


checkpoint_writes: list[Future[None]] = []  # The one that is under way, if any.


def weight_with_state(engine: TrainingEngine, name: str, entry: State) -> Iterator[tuple[str, Tensor]]:
    """A whole weight, and then each tensor of its optimizer state. Describes them in `entry`."""
    weight = engine.read(name)
    entry |= {"shape": list(weight.shape), "updates": 0, "state": {}}
    yield "weight", weight
    del weight
    state: dict[str, Any] = engine.optimizer.state[engine.master(name)]
    for key, value in sorted(state.items()):
        if not isinstance(value, Tensor):
            entry["state"][key] = value
        elif key == "step":
            entry["updates"] = int(value)
        else:
            value = engine.read(name, key) if value.ndim else value
            entry["state"][key] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            yield key, value


def checkpoint_parts(engine: TrainingEngine, index: State) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The trained weights and their state, gathered one at a time into files' worths on rank 0. Fills `index`."""
    number, size, part = 0, 0, dict[str, Tensor]()
    for name in engine.trained():
        if size >= PART_BYTES:
            yield f"part-{number}.safetensors", part
            number, size, part = number + 1, 0, {}
        index[name] = {"file": f"part-{number}.safetensors"}
        for key, value in weight_with_state(engine, name, index[name]):
            if engine.fabric.is_global_zero:
                part[f"{name}/{key}"] = value.to("cpu", copy=True).contiguous()
            size += value.nbytes
            heartbeat.set()
    yield f"part-{number}.safetensors", part


class CheckpointDraft:
    """Rank 0's checkpoint on its way to the disk. If the disk fails, the run says so and goes on without it."""

    def __init__(self, cfg: Config, events: EventLog, state: State) -> None:
        self.cfg, self.events, self.state, self.failed = cfg, events, state, False
        self.folder = checkpoint_folder(cfg, state["step"]).with_suffix(".partial")
        self.held = deque[tuple[str, dict[str, Tensor]]]()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failed = True
            self.held.clear()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.events.note(f"No checkpoint at step {self.state['step']}: {error}. Any earlier ones are kept.")

    def write_oldest(self) -> None:
        name, part = self.held.popleft()
        # With the widest types first, every tensor is aligned.
        write_tensors(self.folder / name, part, sorted(part.items(), key=lambda item: -item[1].itemsize))
        part.clear()

    def take(self, parts: Iterator[tuple[str, dict[str, Tensor]]], room: int) -> None:
        """Holds up to `room` bytes in memory, and writes the rest at once."""
        with self.attempt():
            prune_checkpoints(self.cfg)
            self.folder.mkdir(parents=True)
            attach_best(self.cfg, self.folder)
            for named_part in parts:
                self.held.append(named_part)
                while sum(value.nbytes for _, part in self.held for value in part.values()) > room:
                    self.write_oldest()

    def complete(self, began: float, waited: float | None = None) -> None:
        """`waited` is how long training stood still, if it has gone on since."""
        with self.attempt():
            while self.held:
                self.write_oldest()
            files = filter(Path.is_file, self.folder.rglob("*"))
            self.state["files"] = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}
            (self.folder / "state.json").write_text(json.dumps(self.state, indent=1))
            publish(self.folder)
            prune_checkpoints(self.cfg)
            seconds = time.monotonic() - began
            self.events.emit("checkpoint", step=self.state["step"], seconds=seconds, waited_seconds=waited or seconds)


def wait_for_checkpoint(block: bool = True) -> None:
    """An error that ended the writing thread is raised here."""
    if checkpoint_writes and (block or checkpoint_writes[0].done()):
        checkpoint_writes.pop().result()


def save_checkpoint(engine: TrainingEngine, events: EventLog, progress: Progress, overlap: bool) -> None:
    """It holds whole tensors, so any strategy on any devices can resume from it, and only rank 0 needs the disk.

    With `overlap`, as much of it as the host has room for is written while training goes on.
    """
    events.phase("Saving a checkpoint")
    began = time.monotonic()
    wait_for_checkpoint()
    cfg, scale = engine.cfg, engine.loss_scale if engine.cfg.precision == "fp16" else None
    state: State = {"format": 1, **asdict(progress), "settings": fixed_settings(cfg), "weights": {}}
    if (kind := type(engine.optimizer).__name__) != "AdamW":
        state["settings"]["optimizer_class"] = kind  # As a setting, it makes a script that knows only AdamW refuse.
    state["loss_scale"] = {key: getattr(scale, key) for key in LOSS_SCALE_KEYS if hasattr(scale, key)}
    parts, draft = checkpoint_parts(engine, state["weights"]), CheckpointDraft(cfg, events, state)
    if engine.fabric.is_global_zero:
        steps_use_host = engine.fabric.device.type == "cpu" or asdict(cfg).get("offload", "none") != "none"
        draft.take(parts, spare_memory(steps_use_host) if overlap else 0)
    for _ in parts:  # The other ranks only serve their shards, and rank 0 must see that through even if it failed.
        pass
    if draft.held:
        writer = ThreadPoolExecutor(1, "checkpoint")
        checkpoint_writes.append(writer.submit(draft.complete, began, time.monotonic() - began))
        writer.shutdown(wait=False)
    elif engine.fabric.is_global_zero and not draft.failed:
        draft.complete(began)


def prune_checkpoints(cfg: Config) -> None:
    """All but the newest whole ones go, and with them whatever a killed save has left."""
    kept = [checkpoint_folder(cfg, state["step"]) for state in whole_checkpoints(cfg)[: cfg.keep_checkpoints]]
    for folder in set(checkpoint_folder(cfg, 0).parent.glob("step-*")) - set(kept):
        discard(folder)


# --- The folder model/, which loads without this script -------------------------------------------


MODEL_CARD = """\
# Trained model

The task was classification, and the tuning method lora.
inputs.json has the columns and the prompt that it was trained with. To use it, run this in its folder:

```python
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

adapter = PeftConfig.from_pretrained(".")
name = adapter.base_model_name_or_path
options = {"revision": adapter.revision, "ignore_mismatched_sizes": True}
config = AutoConfig.from_pretrained("./base")
base = AutoModelForTokenClassification.from_pretrained(name, config=config, **options)
model = PeftModel.from_pretrained(base, ".")  # .merge_and_unload() makes one whole model of it
tokenizer = AutoTokenizer.from_pretrained(".")
inputs = tokenizer("Your text", return_tensors="pt")
logits = model(**inputs).logits[0]
logits = {"cls": logits[0], "mean": logits.mean(0), "last": logits[-1]}[model.config.pooling]
print(model.config.id2label[logits.argmax().item()])
```
"""


# The settings that `workbench predict` needs in order to feed the model as it was trained.
INPUT_SETTINGS = (
    "text", "target", "labels", "prompt", "max_length", "max_target_length", "pooling", "quantize", "precision",
    "stop_tokens",
)  # fmt: skip


def save_adapter(engine: TrainingEngine, folder: Path) -> None:
    """Every trained weight, under peft's names. peft loads a head, biases and norms along with the adapter."""
    weights = dict(engine.whole_weights(trained_only=True))
    if weights:
        config = copy.copy(engine.model.peft_config["default"])
        config.base_model_name_or_path, config.task_type = engine.cfg.model, "TOKEN_CLS"
        config.revision = engine.cfg.revisions.get(engine.cfg.model)
        config.modules_to_save = sorted({head[1] for name in weights if (head := re.search(HEAD, name))}) or None
        if any(".experts." in name for name in engine.weights):
            # peft shortens the names to such as down_proj, which on loading it would take for the experts' too.
            adapted = {name.partition(".lora_")[0] for name in weights if ".lora_" in name}
            config.target_modules = {name for name in adapted if not name.endswith((".experts", ".base_layer"))}
        # DoRA's magnitudes keep the `.weight` that peft drops. peft reads both forms, and transformers only this one.
        weights = {name.replace(".default", ""): value for name, value in weights.items()}
        config.inference_mode = True
        config.save_pretrained(folder)
        renamed = {f"base_model.model.{name}": value for name, value in weights.items()}
        save_file(renamed, folder / "adapter_model.safetensors", {"format": "pt"})
        # The base's config lies apart, since transformers takes a folder with a config.json for a whole model.
        engine.model.config.save_pretrained(folder / "base")
        if engine.model.can_generate():
            for place in (folder, folder / "base"):  # People look for it in the first, and the card in the second.
                engine.model.generation_config.to_json_file(place / "generation_config.json")


def save_model(engine: TrainingEngine, tokenizer: Tokenizer, build_base: Callable[[Config], Model] | None) -> None:
    """It is written aside and then renamed, so that a model/ which exists is complete."""
    cfg = engine.cfg
    folder = Path(cfg.out, "model.partial")
    if engine.fabric.is_global_zero:
        discard(folder)
    save_adapter(engine, folder)
    if engine.fabric.is_global_zero:
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(MODEL_CARD, encoding="utf-8")
        inputs = {"format": 2, **JOB, **{key: value for key, value in asdict(cfg).items() if key in INPUT_SETTINGS}}
        inputs["chat_template"] = False  # The template itself is saved with the tokenizer.
        inputs["revisions"], inputs["trust_remote_code"] = cfg.revisions, cfg.trust_remote_code
        inputs["experts"] = False
        inputs["columns"] = list(cfg.dialects["train"]["convert"])
        (folder / "inputs.json").write_text(json.dumps(inputs, indent=2))
        publish(folder)
    engine.fabric.barrier()


# --- Whether a classifier does better than giving every row the same answer -----------------------


NO_SKILL_ADVICE = 'Train for longer, try another learning_rate, or set class_weights = "balanced".'


def overlap(answers: list[frozenset[str]], truth: list[frozenset[str]]) -> float:
    """Micro F1. Where each answer is one class, that is the accuracy."""
    right = sum(len(answer & true) for answer, true in zip(answers, truth, strict=True))
    return 2 * right / max(sum(map(len, answers + truth)), 1)


def as_answers(cells: list[Any]) -> list[frozenset[str]]:
    return [frozenset([cell]) for cell in cells]


def answer_in_words(answer: frozenset[str]) -> str:
    return " and ".join(map(repr, sorted(answer))) or "no label"


def lack_of_skill(cfg: Config, split: str, rows: Dataset, predictions: Columns) -> str | None:
    """A note on the final model's predictions for a split, if they are no better than a constant."""
    answers = as_answers(predictions.get("prediction", []))  # An edited `evaluate` may give none.
    truth = as_answers(rows[:][cfg.target]) if cfg.target in rows.column_names else []
    unit = "rows"
    if len(answers) > 1 and len(set(answers)) == 1:
        said = f"The model predicts {answer_in_words(answers[0])} for all {len(answers):,} {unit} of the {split} set"
        if answers == truth:
            return f"{said}. That is right for all of them, so these scores say nothing of the other classes."
        return f"{said}. {NO_SKILL_ADVICE}"
    if len(answers) != len(truth) or answers == truth:
        return None
    counts = Counter(truth)
    (commonest, _), *_ = counts.most_common()
    name = "accuracy"
    own, constant = overlap(answers, truth), overlap([commonest] * len(truth), truth)
    if own > constant + 1e-9:
        return None
    said = f"On the {split} set the model does no better than the majority answer, {answer_in_words(commonest)}"
    return f"{said}: its {name} is {own:.3f}, against {constant:.3f}. {NO_SKILL_ADVICE}"


# --- The peak speed of GPUs -----------------------------------------------------------------------


# Dense 16-bit TFLOPS with fp32 accumulation. The first name that matches counts.
PEAK_TFLOPS = {
    "B200": 2250, "H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989, "A100": 312, "A10": 125, "L40S": 362,
    "L4": 121, "V100": 125, "T4": 65, "RTX.4090(?! [A-Z])": 165, "RTX.3090(?! [A-Z])": 71,
}  # fmt: skip


def peak_tflops(device_name: str) -> int | None:
    found = (peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name, re.IGNORECASE))
    return next(found, None)


# --- The one object that the job talks to ---------------------------------------------------------


CHECKPOINT_SECONDS = 1800  # The time between checkpoints, where checkpoint_every is unset.


class Runtime(Evaluator):
    """Every rank has one, and all ranks must call its methods in the same order. Only `log` is exempt."""

    def __init__(self, cfg: Config, fabric: Fabric, events: EventLog, flags: set[str]) -> None:
        super().__init__(cfg, fabric)
        self._events, self._flags, self._profiler = events, flags, Profiler(events)
        self._engine: Strategy
        self._step: Step | None = None
        self._stopping = False
        self._predictions: Columns | None = None  # For the validation rows, with the weights as they are now.

    def load_tokenizer(self, build: Callable[[Config], Tokenizer]) -> None:
        self._events.phase("Downloading and loading the tokenizer")
        with self.fabric.rank_zero_first(local=True):  # Each node downloads it once.
            self.tokenizer = build(self.cfg)
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder) + 1:  # transformers does not complain.
            raise ValueError("The tokenizer has no vocabulary. Pass --tokenizer with a folder that holds its files.")

    def read_data(self) -> tuple[Dataset, Dataset | None]:
        """The training rows and the validation rows, if there are any."""
        self._events.phase("Downloading and reading the data")
        with self.fabric.rank_zero_first(local=True):
            rows, validation = read_splits(self.cfg)
        wanted = self._flags & {"eval_every", "validation_share"}
        wanted |= {"keep_best", "patience"}
        if not validation and (idle := [name for name, value in asdict(self.cfg).items() if value and name in wanted]):
            raise ValueError(f"There are no validation rows, so {idle[-1]} has no effect. Raise validation_share.")
        self._events.phase("Tokenizing")
        return rows, validation

    def load_model(self, build: Callable[[Config], Model]) -> Model:
        self._events.phase("Downloading and loading the model")
        self.model = load_weights(self.cfg, self.fabric, build)
        return self.model

    def distribute(self, make_optimizer: OptimizerBuilder, groups: list[Group]) -> None:
        """Place the model on the devices. The optimizer gets the groups' fp32 master weights, or their shards."""
        cfg, model = self.cfg, self.model
        self._flop_counter = FlopCounter(model)
        self._sizes = {"parameters": model.num_parameters(), "trainable_parameters": model.num_parameters(True)}
        lay_out_position_bias(model)
        self._events.phase("Placing the model on the devices")
        self._engine = Strategy(cfg, self.fabric, model, make_optimizer, named_groups(model, groups))

    def steps(
        self, examples: Dataset, validation: Dataset | None, scorer: Callable[[Self, Dataset], tuple[Metrics, Columns]]
    ) -> Iterator[Step]:
        """The steps that are left. In fp16, one that overflows comes again at half the loss scale, with its rows."""
        cfg = self.cfg
        self._validation, self._score = validation, partial(scorer, self)
        self._steps_per_epoch = math.ceil(len(examples) / cfg.batch_size)
        self._total_steps = cfg.max_steps or cfg.epochs * self._steps_per_epoch
        progress = self._progress = restore_checkpoint(self._engine, self._events, fingerprint(examples, validation))
        self._start(len(examples))
        self._validate_if_due()  # A stop does not wait for a validation, so a resumed run makes it up.
        self._events.phase("Taking the first step")
        self._loader = Loader(self._engine, examples, progress.step)
        while progress.step < self._total_steps and not progress.reason and not self._stopping:
            seed_dropout(cfg, progress.step + 1, self.fabric.global_rank)
            self._profiler.before(progress.step + 1)
            step = self._step = Step(progress.step + 1, self._total_steps, self._loader.upcoming, self.fabric.device)
            yield step
            for _ in range(15 if cfg.precision == "fp16" else 0):
                if not step.updated:
                    step.restart()
                    yield step
            self._end_step(step)

    def forward(self, function: Callable[[Self, Batch], Tensor], batch: Batch) -> Tensor:
        """Call `function(run, batch)` where the strategy gathers the weights and prepares to sync the gradients."""
        step = self._current_step()
        step.forward_calls += 1
        losses = self._engine.forward(partial(function, self), batch, last=step.forward_calls == len(step.batches))
        if losses.shape != batch["weight"].shape:
            raise ValueError(f"The loss has the shape {tuple(losses.shape)}. Return one value for each row, unreduced.")
        return losses

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a micro-batch's share of the step's loss."""
        step = self._current_step()
        step.backward_calls += 1
        if step.backward_calls != step.forward_calls:  # The gradients would not be synced.
            raise RuntimeError("Each run.backward must follow one run.forward, inside which the model is called.")
        step.clock.follow(loss)
        self._engine.backward(loss, last=step.backward_calls == len(step.batches))
        step.loss_sum += loss.detach()
        # After a backward pass the gradients are sent to the other ranks, or else only summed or offloaded.
        step.clock.mark("communication" if self.fabric.world_size > 1 else "optimizer")

    def update(self, lr: float, clip: float) -> None:
        """Clip the gradient's global norm, unless `clip` is 0, take the optimizer's step, and zero the gradients."""
        step = self._current_step()
        if step.backward_calls != len(step.batches) or step.grad_norm is not None:
            raise RuntimeError("run.update must come once in a step, after run.backward on each of its micro-batches.")
        # The host does this while the GPU still works on the backward pass.
        step.counts = [sum(column) for column in zip(*map(self._flop_counter, step.batches), strict=True)]
        if self._loader.upcoming is step.batches:
            self._loader.read_ahead()
        step.clock.mark("data")
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        step.lr, step.grad_norm = lr, self._engine.step(clip)
        step.clock.mark("optimizer")

    def log(self, /, **metrics: Tensor | float) -> None:
        """Add metrics to this step's event. Each is the mean of all the numbers logged under its name, on all ranks."""
        if self.model.training:  # A loss function that logs also runs in evaluation.
            for name, value in metrics.items():
                self._current_step().logged[name].append(torch.as_tensor(value).detach().double().flatten())

    def finish(self, build_base: Callable[[Config], Model] | None = None) -> None:
        if self._step:  # The loop was left by `break`.
            self._progress.reason = "the training loop was left early"
            self._end_step(self._step)
        self._profiler.finish()
        wait_for_checkpoint()
        restore_best(self._engine, self._events, self._validate, self._progress.history)
        self._predictions = None
        self._events.phase("Saving the model")
        save_model(self._engine, self.tokenizer, build_base)
        discard_best(self._engine)
        if self._validation and not self._stopping:
            if self._predictions is None:
                self._events.phase("Validating")
                self._predictions = self._score(self._validation)[1]
            if note := lack_of_skill(self.cfg, "validation", self._validation, self._predictions):
                self._events.note(note)
        ending = {"status": "stopped"} if self._stopping else {"status": "finished", "reason": self._progress.reason}
        self._events.emit("end", step=self._progress.step, **ending)

    def _current_step(self) -> Step:
        if not self._step:
            raise RuntimeError("Call this inside the loop over run.steps. A validation returns its metrics instead.")
        return self._step

    def _start(self, train_rows: int) -> None:
        cfg, device, settings = self.cfg, self.fabric.device, asdict(self.cfg)
        listen(STOP, "SIGTERM", "SIGINT")  # Until here there was nothing to save, and these ended the process at once.
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        self._peak_tflops = peak_tflops(gpu.name) if gpu and cfg.precision != "fp32" else None
        self._events.emit(
            "start", format=1, step=self._progress.step, world_size=self.fabric.world_size,
            total_steps=self._total_steps, train_rows=train_rows, passes=self._engine.accumulation_steps, **self._sizes,
            device=gpu.name if gpu else "CPU", capacity=gpu and gpu.total_memory,
            seconds_allowed=cfg.time_limit and cfg.time_limit - self._progress.seconds, precision=cfg.precision,
            offload=settings.get("offload", "none"), activation_checkpointing=settings.get("recomputed_share", 0.0),
            compiled=True,
        )  # fmt: skip
        self._utilization = Utilization(device)
        self._began, self._last_saved = time.monotonic() - self._progress.seconds, time.monotonic()
        heartbeat.set()

    def _end_step(self, step: Step) -> None:
        cfg, progress, self._step = self.cfg, self._progress, None
        if not step.updated:
            fix = "The model overflows in fp16: use bf16 or fp32" if cfg.precision == "fp16" else "Lower learning_rate"
            raise FloatingPointError(f"The loss or its gradient is not finite. {fix}.")
        every, waited = cfg.checkpoint_every, step.started - self._last_saved
        due = step.number % every == 0 if every else waited >= CHECKPOINT_SECONDS
        # The ranks decide together whether to save and go on, or some would wait for ever on those that had left.
        figures, request, age = step.settle(self._engine, max(take_request(), SAVE * due), step.started - self._began)
        figures["mfu"] = self._peak_tflops and figures["tflops"] / self._peak_tflops
        figures["utilization"] = self._utilization.since_last_asked()
        progress.step = self._events.step = step.number
        self._events.emit("step", **figures)
        if cfg.time_limit and age >= cfg.time_limit:
            progress.reason = "the time limit was reached"
        self._stopping = request == STOP
        if not self._stopping:
            self._validate_if_due()
        wait_for_checkpoint(block=False)
        if request:
            self._profiler.finish()
            progress.seconds = time.monotonic() - self._began
            save_checkpoint(self._engine, self._events, progress, overlap=not self._stopping)
            self._last_saved = time.monotonic()

    def _validate(self) -> Metrics:
        assert self._validation
        metrics, self._predictions = self._score(self._validation)
        return plain_numbers(metrics)

    def _validate_if_due(self) -> None:
        cfg, progress, step = self.cfg, self._progress, self._progress.step
        due = step % (cfg.eval_every or self._steps_per_epoch) == 0 or step == self._total_steps or progress.reason
        if self._validation and due and step and step not in progress.history:
            self._profiler.finish()
            self._events.phase("Validating")
            progress.history[step] = self._validate()
            self._events.emit("eval", step=step, split="validation", **progress.history[step])
            keep_if_best(self._engine, progress.history)


# --- What a file's name says of its format --------------------------------------------------------


FORMATS = {
    ".csv": "csv", ".tsv": "csv", ".tab": "csv", ".psv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json",
    ".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx", ".xls": "xlsx", ".txt": "text",
    ".text": "text", ".md": "text", ".conll": "conll", ".conllu": "conll", ".iob": "conll", ".iob2": "conll",
    ".bio": "conll",
}  # fmt: skip


def data_suffix(name: str) -> str:
    """The file's extension, including that of its compression, as in .jsonl.gz."""
    name = name.partition("?")[0] if name.startswith("http") else name
    found = re.search(r"\.\w+(\.(gz|bz2|xz|lzma|zip|zst|lz4))?$", name, re.IGNORECASE)
    return found[0] if found else ""


def format_of(name: str) -> str | None:
    return FORMATS.get("." + data_suffix(name).lower()[1:].partition(".")[0])


# --- The keys of a model's config -----------------------------------------------------------------


def known_config_keys(settings: dict[str, Any]) -> set[str]:
    return keys_of(AutoConfig.for_model(**copy.deepcopy(settings)))


def keys_of(config: Any) -> set[str]:
    unlisted = {"tie_word_embeddings", "attn_implementation", "rope_theta", "decoder_start_token_id"}
    return {*config.to_dict(), *config.attribute_map, *inspect.signature(type(config)).parameters, *unlisted}


# --- Flags that would have no effect, or not the one that they seem to have -----------------------


def conflicting_data_flags(cfg: Config, given: set[str]) -> Iterator[str]:
    settings, defaults, columns = asdict(cfg), asdict(Config()), cfg.dialects["train"]["convert"]
    for split in given & {"train", "validation"}:
        new, old = format_of(str(settings[split])), format_of(str(defaults[split]))
        reader = cfg.dialects[split]["reader"]
        if new not in (None, "text", old) and not reader.startswith(str(new)):
            yield f"--{split} names a {new} file, which this script has no reader for. Export it again."
    for column in [*settings.get("text", []), *filter(None, [settings.get("target")])]:
        if column not in columns:
            yield f"The column {column!r} is not read, only {', '.join(columns)}. Export the script again for it."
    is_template = any("{" + column + "}" in settings.get("prompt", "") for column in columns)
    if is_template:
        yield "In this script --prompt must be a prefix, with no {column} in it. Export it again for a template."
    if "max_rows" in given and (cfg.max_rows or float("inf")) > cfg.dialects["train"].get("take", float("inf")):
        yield f"This script streams only {cfg.dialects['train']['take']} rows. Export it again for more."


def conflicting_flags(cfg: Config, given: set[str]) -> Iterator[str]:
    yield from conflicting_data_flags(cfg, given)
    if cfg.out == "":
        yield "--out cannot be empty."
    if "epochs" in given and cfg.max_steps:
        yield f"--epochs has no effect while max_steps is {cfg.max_steps}. Add --max-steps null."
    if "model_overrides" in given:
        is_architecture = cfg.model in CONFIG_MAPPING
        settings = {"model_type": cfg.model} if is_architecture else PreTrainedConfig.get_config_dict(cfg.model)[0]
        known = known_config_keys(settings) if settings.get("model_type") in CONFIG_MAPPING else settings.keys()
        for key in cfg.model_overrides.keys() - known - Config().model_overrides.keys():
            yield f"The model's config has no key {key!r}, so --model-overrides would not change the model."
    if cfg.average != "best" and cfg.keep_best < 2:
        yield f"{cfg.average} averages several validations, so it needs --keep-best 2 or more."
    if cfg.offload in ("all", "nvme") and cfg.strategy != "zero3":
        yield f"Only zero3 can offload the weights, which offload {cfg.offload} asks for."


# --- The command line -----------------------------------------------------------------------------


# The values that this script has the code for. Any other would silently do nothing.
CHOICES = {
    "strategy": ["zero1", "zero2", "zero3"],
    "precision": ["fp32", "bf16", "fp16"],
    "offload": ["none", "optimizer", "all"],
    "pooling": ["cls", "mean", "last"],
    "metric": ["loss", "accuracy", "f1", "roc_auc"],
    "schedule": ["linear", "cosine", "constant"],
    "average": ["best", "uniform_soup", "greedy_soup"],
}
BOUNDS: dict[str, dict[str, float]] = {
    "validation_share": {"ge": 0, "lt": 1},
    "max_length": {"ge": 2},
    "max_rows": {"gt": 0},
    "lora_rank": {"gt": 0},
    "lora_alpha": {"gt": 0},
    "devices": {"gt": 0},
    "micro_batch_size": {"gt": 0},
    "nodes": {"gt": 0},
    "batch_size": {"gt": 0},
    "learning_rate": {"gt": 0},
    "warmup": {"ge": 0},
    "weight_decay": {"ge": 0},
    "adam_beta1": {"ge": 0, "lt": 1},
    "adam_beta2": {"ge": 0, "lt": 1},
    "adam_epsilon": {"gt": 0},
    "clip": {"ge": 0},
    "seed": {"ge": 0, "lt": 2147483648},
    "epochs": {"gt": 0},
    "max_steps": {"gt": 0},
    "time_limit": {"gt": 0},
    "checkpoint_every": {"gt": 0},
    "keep_checkpoints": {"gt": 0},
    "hang_timeout": {"gt": 0},
    "eval_every": {"gt": 0},
    "keep_best": {"gt": 0},
    "length_multiple": {"gt": 0},
}


def flag_help() -> dict[str, str]:
    """Each field's comment, which stands after it or on the line above it."""
    described, above, current = {}, "", ""
    for token in generate_tokens(io.StringIO(inspect.getsource(Config)).readline):
        if token.type == NAME and token.start[1] == 4:
            current, described[token.string], above = token.string, above, ""
        elif token.type == COMMENT and token.start[1] == 4:
            above += token.string.lstrip("#")
        elif token.type == COMMENT:
            described[current] = token.string.lstrip("#")
    return described


def invalid_values(values: dict[str, Any], given: set[str]) -> Iterator[str]:
    json_types = {"str", "int", "float", "bool", "list", "dict", "None"}
    for setting in fields(Config):
        name, value, flag = setting.name, values[setting.name], "--" + setting.name.replace("_", "-")
        types = {part.partition("[")[0] for part in str(setting.type).split(" | ")}
        found = {"None"} if value is None else {"int", "float"} if type(value) is int else {type(value).__name__}
        if name in given and types <= json_types and not found & types:
            yield f"{flag} takes {setting.type}, written as JSON, not {value!r}."
        if name in CHOICES and value not in CHOICES[name]:
            yield f"This script has the code for {name} {' or '.join(CHOICES[name])} only. Export it again for others."
        for test, bound in BOUNDS.get(name, {}).items() if isinstance(value, int | float) else ():
            if not getattr(operator, test)(value, bound):
                words = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}[test]
                yield f"{flag} must be {words} {bound}, not {value}."


def parse_flags() -> tuple[Config, set[str]]:
    """The settings, and the names of those that were given as flags."""
    defaults, described = asdict(Config()), dict[str, str]()
    with contextlib.suppress(OSError, TypeError):  # The source may be out of reach.
        described = flag_help() if {"-h", "--help"} & set(sys.argv) else {}
    # With abbreviations, --lr would silently stand for --lr-decay.
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--FLAG VALUE ...]",
        description=__doc__,
        epilog="Numbers, lists, tables, true, false and null are written as JSON.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for setting in fields(Config):
        name, default = setting.name, defaults[setting.name]
        is_text = isinstance(default, str) or str(setting.type) == "str | None"
        options: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(default, bool) else {}
        choices = f" One of: {', '.join(CHOICES[name])}." if name in CHOICES else ""
        options["help"] = f"{described.get(name, '')}{choices} Default: {default!r:.80}".replace("%", "%%")
        options["metavar"] = "TEXT" if is_text else "JSON"
        parser.add_argument("--" + name.replace("_", "-"), type=str if is_text else json.loads, **options)
    given = vars(parser.parse_args())
    values = defaults | given
    if "model" in given and "tokenizer" not in given and defaults.get("tokenizer") == defaults["model"]:
        values["tokenizer"] = values["model"]  # The script uses the model's own.
    for message in invalid_values(values, set(given)):
        parser.error(message)
    cfg = Config(**values)
    for message in conflicting_flags(cfg, set(given)):
        parser.error(message)
    return cfg, set(given)


# --- One process for each device, under python or torchrun ----------------------------------------


def keep_freed_memory() -> None:
    """glibc would return each micro-batch's activations to the system, and the next would fault every page in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at the most that it would rise to by itself.
        ctypes.CDLL(None).mallopt(-1, 2**29)  # M_TRIM_THRESHOLD


def let_ranks_share_a_gpu(nodes: int) -> None:
    """NCCL refuses two ranks of one host on one GPU. If each claims a host of its own, they talk over sockets."""
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ.get('RANK') or os.environ.get('LOCAL_RANK', '0')}"
    if nodes == 1:
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def count_processes(cfg: Config, flags: set[str]) -> tuple[int, list[int]]:
    """The number of nodes, and the devices on each. torchrun's counts win over the defaults in Config."""
    indices = list(range(cfg.devices)) if isinstance(cfg.devices, int) else cfg.devices
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", len(indices)))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    if nodes != cfg.nodes and not TorchElasticEnvironment.detect():
        raise SystemExit(f"This job is for {cfg.nodes} nodes. Start torchrun on each (see --help), or pass --nodes 1.")
    for name, asked, started in (("devices", len(indices), per_node), ("nodes", cfg.nodes, nodes)):
        if name in flags and asked != started:
            raise SystemExit(f"--{name} asks for {asked}, but torchrun has started {started}. Make the two agree.")
    if nodes < cfg.nodes:
        print(f"This job is for {cfg.nodes} nodes, but torchrun has {nodes}. The result will be the same.", flush=True)
    share, rest = divmod(cfg.batch_size, nodes * per_node)
    if rest:
        raise SystemExit(f"--batch-size must be a multiple of the {nodes * per_node} devices, not {cfg.batch_size}.")
    if "micro_batch_size" in flags and share % cfg.micro_batch_size:
        fitting = largest_micro_batch(share, cfg.micro_batch_size)
        raise SystemExit(f"--micro-batch-size must divide each device's {share} rows of the batch, as {fitting} does.")
    return nodes, indices if len(indices) == per_node else list(range(per_node))


def start_processes(cfg: Config, flags: set[str]) -> Fabric:
    """Under torchrun they exist already."""
    (nodes, indices), gpus = count_processes(cfg, flags), torch.cuda.device_count()
    # Segments that can grow waste little to fragmentation, as packed rows of ever new sizes would cause.
    if gpus and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings(setting)  # An import may have had the variable read already.
    if not gpus:
        keep_freed_memory()
    elif max(indices) >= gpus:
        raise SystemExit(f"GPUs {indices} are wanted, but there are only {gpus}. Lower --devices or --nproc-per-node.")
    elif len(set(indices)) < len(indices):
        let_ranks_share_a_gpu(nodes)
    # torch 2.13 has renamed this option.
    sync_buffers = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"
    # Some architectures hold weights that a task never uses.
    ddp_options: dict[str, Any] = {"find_unused_parameters": True, sync_buffers: False}
    strategy = DDPStrategy(
        parallel_devices=[torch.device("cuda", index) if gpus else torch.device("cpu") for index in indices],
        process_group_backend="cpu:gloo,cuda:nccl" if gpus else "gloo",
        # The others wait while rank 0 downloads and tokenizes. Once training starts, the watchdog comes first.
        timeout=timedelta(hours=2, seconds=cfg.hang_timeout),
        **ddp_options,
    )
    # It is named outright, or Fabric would take a notebook inside a Slurm allocation for a job that Slurm has launched.
    cluster = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    fabric = Fabric(accelerator="cuda" if gpus else "cpu", strategy=strategy, num_nodes=nodes, plugins=cluster)
    fabric.launch()
    return fabric


# --- Whether a run may start or resume in its folder ----------------------------------------------


def lock_run(cfg: Config, events: BinaryIO) -> None:
    """The system releases the lock however the process ends. Some file systems have no locks.

    It is on the events themselves, where every release looks for it. filelock would truncate that file.
    """
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit(f"A run is still going in {cfg.out}. Stop it first, or choose another folder.") from None


def check_run(cfg: Config, events: BinaryIO) -> int:
    """Returns the number of steps done so far."""
    lock_run(cfg, events)
    path = Path(events.name)
    started = b'"event": "start"' in path.read_bytes() or whole_checkpoints(cfg)
    if not started and (others := [*path.parent.glob("model"), *path.parent.glob("checkpoints/step-*[0-9]")]):
        raise SystemExit(f"This run would replace {others[0]}. Move that away, or choose another folder with --out.")
    if started and not cfg.resume:
        raise SystemExit(f"{cfg.out} already holds a run. Go on with --resume, or choose another folder with --out.")
    if path.read_bytes()[-1:] not in b"\n":
        events.write(b"\n")  # A kill has cut the last line short.
    marks = re.findall(rb'"event": "(?:start|end)".*', path.read_bytes())
    if cfg.resume and marks and b'"status": "finished"' in marks[-1]:
        print(f"The run in {cfg.out} has already finished.")
        raise SystemExit(0)
    states = whole_checkpoints(cfg)
    if states:
        require_same_settings(cfg, states[0])
    return states[0]["step"] if states else 0


def open_run(cfg: Config, fabric: Fabric, held: contextlib.ExitStack) -> int:
    """Rank 0 decides for all, since the other nodes may not see its disk. Returns the steps done so far."""
    outcome: int | SystemExit = 0
    if fabric.is_global_zero:
        try:
            Path(cfg.out).mkdir(parents=True, exist_ok=True)
            path = Path(cfg.out, "events.jsonl")
            outcome = check_run(cfg, held.enter_context(path.open("ab", buffering=0)))
        except SystemExit as refusal:
            outcome = refusal
        except OSError as error:
            outcome = SystemExit(f"Cannot use {cfg.out}: {error}. Fix that, or choose another folder with --out.")
    if isinstance(outcome := fabric.broadcast(outcome), SystemExit):
        raise outcome
    return outcome


# --- Ends a run that hangs, or in which another rank has failed -----------------------------------


class Watchdog(threading.Thread):
    """Each rank has one. They talk through the launcher's store, which works while ranks are stuck in a collective."""

    def __init__(self, cfg: Config, fabric: Fabric, events: EventLog) -> None:
        super().__init__(daemon=True)
        self.cfg, self.fabric, self.events, self.done = cfg, fabric, events, threading.Event()
        assert dist.group.WORLD
        shared: Any = dist.group.WORLD.get_group_store()
        connection = shared.clone()  # The main thread's may be blocked in a wait.
        self.store: dist.Store = dist.PrefixStore(fabric.broadcast(uuid.uuid4().hex), connection)
        self.store.set_timeout(timedelta(seconds=10))
        self.start()

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.store, method)(*arguments)
        except RuntimeError:  # The launcher is gone, so each rank is on its own.
            self.store = dist.HashStore()
            return getattr(self.store, method)(*arguments)

    def run(self) -> None:
        counters = getattr(psutil.Process(), "io_counters", tuple)
        beats, moved, idle = 0, 0, 0.0
        while not self.done.wait(0.5):
            # Progress on any rank counts, and so does the disk's while rank 0 alone writes the model.
            before, moved = (beats, moved), sum(counters())
            busy = heartbeat.is_set() or (beats > 0 and moved - before[1] > 2**20)
            if busy:
                heartbeat.clear()
            beats = self.ask("add", "beats", int(busy))
            idle = idle + 0.5 if 0 < beats == before[0] else 0
            if beats:  # This thread cannot run while a stuck call holds the interpreter's lock. faulthandler's can.
                faulthandler.dump_traceback_later(self.cfg.hang_timeout + 30, exit=True, file=2)
            if idle >= self.cfg.hang_timeout or self.ask("check", ["failure"]):
                self.abort()
        faulthandler.cancel_dump_traceback_later()

    def abort(self) -> None:
        fix = "The ranks' stacks are in stacks/. If one micro-batch can take that long, raise hang_timeout."
        hang = f"HangError: No progress for {self.cfg.hang_timeout:g} seconds after step {self.events.step}. {fix}"
        self.fail(hang, hang + "\n")
        if not self.done.wait(2):  # This rank may be about to meet the same error, and leave in good order.
            for child in psutil.Process().children():  # Without torchrun, these are the other ranks.
                child.kill()
            os._exit(1)

    def fail(self, error: str, trace: str) -> None:
        """Only the first rank to fail is heard, on every node: the others then fail merely for its absence."""
        error, trace = json.loads(self.ask("compare_set", "failure", "", json.dumps([error, trace])))
        self.events.fail(error, trace, self.gather_stacks() if error.startswith("HangError") else [])

    def gather_stacks(self) -> list[str]:
        frames, keys = sys._current_frames(), [f"stack-{rank}" for rank in range(self.fabric.world_size)]
        threads = [thread for thread in threading.enumerate() if thread is not self and thread.ident in frames]
        stacks = [f"{one.name}:\n" + "".join(traceback.format_stack(frames[one.ident or 0])) for one in threads]
        self.ask("compare_set", keys[self.fabric.global_rank], "", "\n".join(stacks))
        deadline = time.monotonic() + 5
        while not self.ask("check", keys) and time.monotonic() < deadline:
            time.sleep(0.1)
        silent = "This rank did not answer: it is stopped, or stuck in a call that holds the interpreter's lock.\n"
        return [self.ask("compare_set", key, "", silent).decode() for key in keys]

    def close(self) -> None:
        self.done.set()
        self.join()


# --- Starting and ending a run --------------------------------------------------------------------


def main(job: Callable[[Runtime], None]) -> None:
    listen(STOP, "SIGUSR1")  # Slurm sends this as a warning.
    listen(SAVE, "SIGUSR2")
    cfg, flags = parse_flags()
    fabric = start_processes(cfg, flags)
    with ExitStack() as held:
        events = EventLog(cfg, fabric, open_run(cfg, fabric, held))
        watchdog = Watchdog(cfg, fabric, events)
        try:
            job(Runtime(cfg, fabric, events, flags))
        except Exception as error:
            watchdog.fail(f"{type(error).__name__}: {error}", traceback.format_exc())
            raise
        finally:
            watchdog.close()
            wait(checkpoint_writes)  # A run that fails still completes the checkpoint that it was writing.
            if sys.exception():  # Leaving a broken process group can hang, so torchrun's signal must end this.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


if __name__ == "__main__":
    main(train)
