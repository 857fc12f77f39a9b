# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "datasets>=4,<6",
#     "fsspec",
#     "lightning>=2.6,<3",
#     "numpy",
#     "nvidia-ml-py",
#     "peft>=0.21.2,<1",
#     "psutil",
#     "pyarrow",
#     "safetensors",
#     "torch>=2.11,<2.14",
#     "torchmetrics",
#     "transformers>=5.17,<6",
#     "xxhash",
# ]
# ///

# ruff: noqa: E402, RUF100
# mypy: disable-error-code="import-untyped"
"""Train a classifier with DDP in fp32.

    python train.py --out DIR
    torchrun --nproc-per-node 1 train.py --out DIR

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
from torch.nn.functional import cross_entropy, nll_loss
from torchmetrics.functional.classification import binary_auroc, multiclass_f1_score
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    ByT5Tokenizer,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Config:
    """Every field is also a command-line flag, and its comment is that flag's help."""

    model: str = "@FOLDER@/bases/bert"  # The model's name on the hub, or its folder.
    # The commit of each model on the hub, so that a resumed run gets the same files.
    revisions: dict[str, str] = field(default_factory=dict)
    # Changes to the model's config, such as n_layer = 4.
    model_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False  # Run Python code that comes with the model.
    dropout: float = 0.0  # Replaces every dropout probability of the model.
    lora_rank: int = 2  # The rank of LoRA's matrices.
    lora_alpha: int = 16  # LoRA's update is scaled by alpha / rank.

    # The training data: a file, folder, URL or hub dataset, or two line-aligned text files.
    train: str | list[str] = "@FOLDER@/data/reviews.csv"
    validation_share: float = 0.25  # The share of the rows that is held out for validation.
    # How each split is read: its file format, and which columns are taken as what.
    dialects: dict[str, Any] = field(
        default_factory=lambda: {
            "train": {
                "reader": "csv",
                "separator": ",",
                "quoting": True,
                "convert": {"review": "text", "label": "label"},
            },
        }
    )
    text: list[str] = field(default_factory=lambda: ["review"])  # The input column, or two for a pair.
    target: str = "label"  # The column with the label, number or answer.
    labels: list[str] = field(default_factory=lambda: ["bad", "good"])  # The names of the head's outputs.
    prompt: str = ""  # A prefix for the text, or a template with {column} in it.
    max_length: int = 32  # The most tokens in a row; longer rows are truncated.
    max_rows: int | None = None  # Use only this many of the first training rows.

    batch_size: int = 4  # The global batch size: the rows in one optimizer step, over all devices.
    learning_rate: float = 0.03  # The peak learning rate.
    schedule: str = "linear"  # How the learning rate decays after the warm-up.
    warmup: float = 0.05  # The warm-up: a share of all steps if below 1, or else a number of steps.
    weight_decay: float = 0.01  # The weight decay of matrices.
    adam_beta1: float = 0.9  # The decay of Adam's first moment.
    adam_beta2: float = 0.999  # The decay of Adam's second moment.
    adam_epsilon: float = 1e-08  # Added to the denominator of Adam's update.
    clip: float = 1.0  # Clip the gradient to this global norm, or not at all if 0.
    seed: int = 0  # The seed for new weights, the order of the rows, and dropout.
    epochs: int = 1  # The number of epochs to train for.
    max_steps: int | None = 30  # Train for exactly this many steps, in place of epochs.
    first_step: int = 0  # In a fork on other rows, the steps that were done before their order and epochs began.
    time_limit: float | None = None  # End training after this many seconds.
    eval_every: int | None = 15  # Steps between validations, or each epoch if unset.
    eval_at_start: bool = True  # Also score the model before the first step, to compare the result with.

    precision: str = "fp32"  # The number format that the model computes in.
    devices: int | list[int] = 1  # The number of devices per node, or a list of GPU indices.
    nodes: int = 1  # The number of machines that train together.
    micro_batch_size: int = 4  # The rows in one forward and backward pass on one device.
    fixed_length: bool = False  # Pad every micro-batch to max_length, so that one shape is compiled.
    length_multiple: int = 1  # Pad each micro-batch to a multiple of this many tokens.

    out: str = "output"  # The folder for the events, checkpoints, model and predictions.
    resume: bool = False  # Resume from the newest checkpoint, if there is one.
    checkpoint_every: int | None = None  # Steps between checkpoints, or every half hour if unset.
    keep_checkpoints: int = 2  # How many of the newest checkpoints are kept.
    # Keep a checkpoint of the last step if the disk has room, for a fork to continue from.
    final_checkpoint: bool = False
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
    # It makes a token of each byte of UTF-8, and needs no files.
    return ByT5Tokenizer()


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


def set_dropout(config: Any, dropout: float) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig) and name in ("text_config", "encoder", "decoder"):
            set_dropout(value, dropout)
        elif re.search("dropout|pdrop", name) and not isinstance(value, bool | str | list):
            setattr(config, name, dropout)


def build_model(cfg: Config) -> Model:
    """The model on the CPU. Under run.load_model, stored weights stay in their files. The seed decides the new ones."""
    torch.manual_seed(cfg.seed)
    revision = cfg.revisions.get(cfg.model)
    settings = PreTrainedConfig.get_config_dict(cfg.model, revision=revision)[0]
    # The overrides go in before the config is made, so that the values derived from them follow.
    settings = settings | cfg.model_overrides
    config = AutoConfig.for_model(**settings)
    configure_head(cfg, config)
    set_dropout(config, cfg.dropout)
    options: dict[str, Any] = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    options["revision"] = revision
    loaded: Any = AutoModelForSequenceClassification.from_pretrained(cfg.model, config=config, **options)
    model, report = loaded
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lost := sorted(name for name in new if re.search(r"\.\d+\.|embed|shared|wte|wpe", name)):
        fix = "Undo the changes to its config, or export the script with random weights."
        raise ValueError(f"{cfg.model} has no weights that fit {lost[0]}. {fix}")
    model.new_weights = new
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
    return run.model(**inputs).logits.float()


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


def class_log_probabilities(run: Runtime, batch: Batch) -> Tensor:
    return row_logits(run, batch).log_softmax(1)


def probability_columns(names: list[str], probabilities: Tensor) -> Columns:
    """They stay arrays, since with many classes lists would take eight times the memory."""
    return {f"probability_{name}": column for name, column in zip(names, probabilities.T.numpy(), strict=True)}


def evaluate(run: Runtime, rows: Dataset) -> tuple[Metrics, Columns]:
    """The metrics and the predictions. F1 and ROC-AUC are macro averages over the classes."""
    classes, examples = run.cfg.labels, run.tokenize(rows, encode)
    scores, labels = run.each_row(class_log_probabilities, examples), torch.tensor(examples[:]["labels"])
    losses = nll_loss(scores, labels, reduction="none")
    loss = losses.mean()
    probabilities = scores.exp_()  # In place, since with many classes it is large.
    likeliest, predicted = probabilities.max(1)
    table: Columns = {"prediction": [classes[index] for index in predicted.tolist()], "probability": likeliest.tolist()}
    table |= probability_columns(classes, probabilities)
    if run.cfg.target not in rows.column_names:
        return {"rows": len(rows)}, table
    areas = [binary_auroc(probabilities[:, label].nan_to_num(), labels == label) for label in labels.unique()]
    metrics = {
        "rows": len(rows),
        "loss": loss.item(),
        "accuracy": (predicted == labels).double().mean().item(),
        "f1": multiclass_f1_score(predicted, labels, len(classes), average="macro").item(),
        "roc_auc": torch.stack(areas).mean().item() if len(areas) > 1 else torch.nan,
    }
    return metrics, table | {"loss": losses.tolist()}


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
import errno
import faulthandler
import filecmp
import hashlib
import inspect
import io
import ipaddress
import itertools
import json
import operator
import os
import platform
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import unicodedata
import uuid
import zlib
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, fields, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from threading import Event
from tokenize import COMMENT, NAME, generate_tokens
from types import CodeType, FunctionType, SimpleNamespace
from typing import IO, BinaryIO, Self
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch.distributed as dist
import xxhash
from datasets import config as datasets_config
from fsspec import open as open_url
from fsspec import url_to_fs
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from safetensors import SafetensorError, safe_open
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


CHANGED_DATA = "Restore the data as it was when this script was made, or plan the job again."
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


def kept_records(location: str | list[str], dialect: Dialect) -> Records:
    """The file's own record for each row."""
    label = dialect.get("drop_unlabelled")
    for place, record in READERS[dialect["reader"]](location, dialect):
        if "drop_rejected" in dialect and is_rejected(follow_keys(record, dialect["drop_rejected"])):
            continue
        if not label or convert_record(place, record, dialect)[label] != "-1":
            yield place, record


def convert_records(location: str | list[str], dialect: Dialect) -> Records:
    return ((place, convert_record(place, record, dialect)) for place, record in kept_records(location, dialect))


def as_written(record: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """A table's reader gives the names of its columns in lower case."""
    names = {name.lower(): name for name in dialect.get("capitalized", ())}
    return {names.get(key, key): value for key, value in record.items()}


def records_at(location: str | list[str], dialect: Dialect, numbers: list[int]) -> list[dict[str, Any]]:
    """The records of the rows with these numbers, from 0, in that order. The file is read up to the last of them."""
    wanted, records = set(numbers), enumerate(islice(kept_records(location, dialect), max(numbers) + 1))
    found = {number: record for number, (_, record) in records if number in wanted}
    return [found[number] for number in numbers]


def cache_root() -> Path:
    """The rows and their tokens lie apart from what other programs keep in the cache of `datasets`."""
    return Path(datasets_config.HF_DATASETS_CACHE, "training-workbench")


def read_rows(location: str | list[str], dialect: dict[str, Any], limit: int | None = None) -> Dataset:
    """The first `limit` rows, or all. They are cached on disk until a file or the dialect changes."""

    def generate(stamps: str) -> Iterator[dict[str, Any]]:  # The stamps are here for the cache's key alone.
        rows = (row for _, row in islice(convert_records(location, dialect), limit))
        if (first := next(rows, None)) is None:
            raise ValueError("it has no rows")
        yield first
        yield from rows

    parts = [location] if isinstance(location, str) else location
    folder = cache_root() / re.sub(r"[^\w.-]+", "-", parts[0].rstrip("/").rpartition("/")[2])[-64:].lstrip(".")
    try:
        stamps = repr([list_files(part, dialect) for part in parts])
        return Dataset.from_generator(generate, cache_dir=str(folder), gen_kwargs={"stamps": stamps})
    except Exception as error:
        cause = error.__cause__ or error  # datasets wraps it in one that names neither the file nor the fault.
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(
                f"The cache in {folder} is full: {cause}. Free some room, or set HF_DATASETS_CACHE."
            ) from error
        fault = "it is not there" if isinstance(cause, FileNotFoundError) else cause
        raise ValueError(f"Cannot read {' with '.join(parts)}: {fault}. {CHANGED_DATA}") from error


# --- The training and validation rows, and their tokens -------------------------------------------


Encoder: TypeAlias = Callable[[Columns, Config, Tokenizer], Columns]
TRACE_COLUMNS = ("source_row", "checksum")


@dataclass(frozen=True)
class Sources:
    """Where some examples came from."""

    rows: Dataset
    encoder: Encoder
    traced: Dataset  # The examples, with TRACE_COLUMNS.

    def column(self, name: str) -> np.ndarray:
        return self.traced.data.column(name).to_numpy()


def held_out_rows(count: int, share: float) -> int:
    return int(count * share)


def split_numbers(count: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows that are trained on, and of those that are held out, each in its order."""
    held_out = held_out_rows(count, share)
    order = np.random.default_rng(seed).permutation(count) if held_out else np.arange(count)
    return order[held_out:], order[:held_out]


def labels_in(cell: str) -> list[str]:
    return [cell]


def require_known_labels(cfg: Config, rows: Dataset, location: str | list[str], dialect: dict[str, Any]) -> None:
    cells = rows.unique(cfg.target) if cfg.target in rows.column_names else []
    if unknown := {label for cell in cells for label in labels_in(cell)}.difference(cfg.labels):
        label, placed = min(unknown), convert_records(location, dialect)
        place = next(place for place, row in placed if label in labels_in(row[cfg.target]))
        raise ValueError(f"{place}: the label {label!r} is not among the script's labels. {CHANGED_DATA}")


def read_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    rows = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    require_known_labels(cfg, rows, cfg.train, cfg.dialects["train"])
    trained, held_out = split_numbers(len(rows), cfg.validation_share, cfg.seed)
    return (rows.select(trained), rows.select(held_out)) if len(held_out) else (rows, None)


def rows_at_once(rows: Dataset) -> int:
    """About half a million characters. Running text ends each such piece with a short row, so they must be long."""
    sample = rows[:1000]
    return min(max(2**19 * min(len(rows), 1000) // len(ascii(sample)), 1), 2**15)


def checksum(values: Iterable[Any]) -> int:
    return zlib.crc32(json.dumps(list(values)).encode())


def encode_traced(rows: Columns, indices: list[int], cfg: Config, tokenizer: Tokenizer, encoder: Encoder) -> Columns:
    """The examples, each with the index of its row and that row's checksum.

    A block of running text has the index of its piece's first line, and the checksum of its own tokens. The index is -1
    where an edited `encode` has dropped or added examples.
    """
    checksums = list(map(checksum, zip(*rows.values(), strict=True)))
    encoded = dict(encoder(rows, cfg, tokenizer))
    count = len(encoded["input_ids"])
    if len(places := encoded.get("source_row", range(len(indices)))) != count:
        return encoded | {"source_row": [-1] * count, "checksum": [0] * count}
    return encoded | {"source_row": [indices[at] for at in places], "checksum": [checksums[at] for at in places]}


def names_used(things: Iterable[Any], seen: set[int]) -> set[str]:
    """The names and texts in some functions, and in the script's own functions and classes that those lead to."""
    names: set[str] = set()
    for thing in things:
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, str):
            names.add(thing)
        elif isinstance(thing, CodeType):
            names |= {*thing.co_names} | names_used(thing.co_consts, seen)
        elif isinstance(thing, partial):
            names |= names_used([thing.func, *thing.args, *thing.keywords.values()], seen)
        elif isinstance(thing, FunctionType):
            own = names_used([thing.__code__], seen)
            used = [thing.__globals__[name] for name in own if name in thing.__globals__]
            used = [one for one in used if getattr(one, "__module__", None) in (thing.__module__, "functools")]
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            names |= own | names_used([*used, *cells, *(thing.__defaults__ or ())], seen)
        elif isinstance(thing, type) and thing is not Config:
            names |= names_used(vars(thing).values(), seen)
    return names


def encode_all(cfg: Config, tokenizer: Tokenizer, rows: Dataset, encoder: Encoder) -> Dataset:
    """The code and its arguments are the key to the cached tokens, so it gets only the settings that it names."""
    names = names_used([encode_traced, encoder], set())
    settings = SimpleNamespace(
        **{name: getattr(cfg, name) for name in sorted(names) if hasattr(cfg, name) and name[:1] != "_"}
    )
    if hasattr(tokenizer, "backend_tokenizer"):  # It remembers its last call's truncation, which would enter the key.
        tokenizer.backend_tokenizer.no_truncation()
    arguments: dict[str, Any] = {"cfg": settings, "tokenizer": tokenizer, "encoder": encoder}
    options = {"batched": True, "batch_size": rows_at_once(rows), "remove_columns": rows.column_names}
    return rows.map(encode_traced, with_indices=True, fn_kwargs=arguments, **options)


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
        # Every rank reads the frozen weights, so DDP need not send them out. If the private name goes, it does.
        frozen = [name for name, weight in self.module.named_parameters() if not weight.requires_grad]
        vars(self.module)["_ddp_params_and_buffers_to_ignore"] = frozen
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


ONE_FOR_EACH_ROW = "Return one value for each row, unreduced."


class Evaluator:
    """Runs the model on rows, without training it."""

    model: Model
    tokenizer: Tokenizer

    def __init__(self, cfg: Config, fabric: Fabric) -> None:
        self.cfg, self.fabric = cfg, fabric
        self._engine: Engine
        self._tokenized: dict[tuple[Dataset, Encoder], Dataset] = {}
        self._sources: dict[Dataset, Sources] = {}  # By the examples.

    def tokenize(self, rows: Dataset, encoder: Encoder) -> Dataset:
        """The rows as examples. One process on each node fills the cache on disk, and the others then read it."""
        if (rows, encoder) not in self._tokenized:  # A look-up in that cache would hash the whole tokenizer.
            with self.fabric.rank_zero_first(local=True):
                traced = encode_all(self.cfg, self.tokenizer, rows, encoder)
            examples = traced.remove_columns([name for name in traced.column_names if name in TRACE_COLUMNS])
            self._tokenized[rows, encoder], self._sources[examples] = examples, Sources(rows, encoder, traced)
        return self._tokenized[rows, encoder]

    def sum_by_row(self, examples: Dataset, values: Tensor | list[float]) -> Tensor:
        """From a value for each example to one for each row, which may have made several examples, or none."""
        numbers = torch.as_tensor(values, dtype=torch.float64)
        sources = self._sources.get(examples)
        if not sources or (rows := torch.tensor(sources.column("source_row"))).min() < 0:
            return numbers
        return numbers.new_zeros(len(sources.rows)).index_add_(0, rows, numbers)

    def per_target(self, examples: Dataset, sums: Tensor) -> tuple[float, list[float]]:
        """From each example's sum to the mean of all targets, and of each row's. That is NaN for a row with none."""
        sums, targets = self.sum_by_row(examples, sums), self.sum_by_row(examples, list(examples["targets"]))
        return (sums.sum() / targets.sum()).item(), (sums / targets).tolist()

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        self._engine.module.eval()
        # Each generated token counts as progress.
        hook = self.model.register_forward_hook(lambda *_: heartbeat.set())
        try:
            with hook, torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._engine.module.train()

    def each_row(self, function: Callable[[Self, Batch], Tensor], examples: Dataset) -> Tensor:
        """The function's result for every example, exactly once and in order, on every rank."""
        engine, table, indices = self._engine, examples.with_format("arrow"), list(range(len(examples)))
        size = engine.micro_batch_size
        with self._scoring():
            for number in range(math.ceil(len(indices) / (size * self.fabric.world_size))):
                batch = to_device(padded_batch(engine, table, indices, number, size), self.fabric.device)
                own = engine.module(partial(function, self), batch)
                if own.shape[:1] != batch["real"].shape:
                    raise ValueError(f"The result has the shape {tuple(own.shape)}. {ONE_FOR_EACH_ROW}")
                part = engine.gather(own).flatten(0, 1).cpu()
                if not number:  # Joining the parts at the end would hold all the results twice.
                    results = part.new_empty(len(indices) + len(part), *part.shape[1:])
                results[number * len(part) : (number + 1) * len(part)] = part
        return results[: len(indices)]


# --- Folders that are either complete or absent, whenever the process or the machine dies ---------


# No one else would choose these endings, so whatever has one may be removed.
DRAFT = ".workbench-partial"
REPLACED = ".workbench-replaced"


def fresh_draft(target: Path) -> Path:
    """Where a folder is put together. This also mends what a kill in `publish` has left."""
    draft, replaced = (target.with_name(target.name + ending) for ending in (DRAFT, REPLACED))
    if replaced.exists() and not target.exists():
        replaced.rename(target)
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    return draft


def publish(draft: Path, target: Path, replace: bool = False) -> None:
    """The draft gets its name once it is really on the disk. Without `replace`, files in its way are an error."""
    for path in filter(Path.is_file, draft.rglob("*")):
        if not path.is_symlink() and os.access(path, os.W_OK):
            with path.open("rb+") as file:
                os.fsync(file)
    replaced = target.with_name(target.name + REPLACED)
    if replace and target.exists():
        target.rename(replaced)
    draft.rename(target)
    shutil.rmtree(replaced, ignore_errors=True)
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        parent = os.open(draft.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


@contextlib.contextmanager
def whole_file(target: Path) -> Iterator[Path]:
    """Gives a draft to write, which then takes the file's place."""
    target.parent.mkdir(exist_ok=True)
    draft = target.with_name(target.name + DRAFT)
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def file_sizes(folder: Path) -> dict[str, int]:
    """By their paths within the folder. A link to a folder counts as a file, and is not followed."""
    sizes = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*files, *folders)):
            with contextlib.suppress(OSError):  # Another thread may be pruning.
                if path.is_symlink() or path.is_file():
                    about = path.stat() if path.exists() else path.lstat()
                    sizes[path.relative_to(folder).as_posix()] = about.st_size
    return sizes


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes just these, and the folders below `folder` that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def numbered(name: str) -> Iterator[str]:
    """Names to try in turn, until one is free."""
    return (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))


def link_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """A copy that takes no room, where the file system has hard links."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target / name, follow_symlinks=False)
        except OSError:
            shutil.copy2(source / name, target / name, follow_symlinks=False)


# --- Which folders are checkpoints, and whether they are whole ------------------------------------


State: TypeAlias = dict[str, Any]
TENSOR_FILES = r"(part-\d+|best/\d+)\.safetensors"
NEWER_FORMAT = "a newer script wrote it"


def file_checksum(path: Path) -> str:
    """Of a safetensors file's tensors and then its header, which is the order in which they are written."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        length = file.read(8)
        header = file.read(min(int.from_bytes(length, "little"), 2**26))
        while piece := file.read(2**22):
            digest.update(piece)
    digest.update(length + header)
    return digest.hexdigest()


def sealed(state: State) -> State:
    """The state with a checksum of all its other keys."""
    others = json.loads(json.dumps({key: value for key, value in state.items() if key != "checksum"}))
    return others | {"checksum": xxhash.xxh3_64_hexdigest(json.dumps(others, sort_keys=True).encode())}


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: State  # Empty if it cannot be read.
    fault: str  # What is wrong, as far as state.json and the files' sizes show.


def state_fault(state: State, sizes: dict[str, int]) -> str:
    # If the checksum fits with this format, then it is the format's own digit that is damaged.
    is_sealed = state.get("checksum") == sealed(state | {"format": 1})["checksum"]
    if isinstance(state.get("format"), int) and state["format"] > 1 and not is_sealed:
        return NEWER_FORMAT
    is_readable = state.get("format") == 1 and {"step", "seconds", "history", "reason", "data"} <= state.keys()
    is_readable = is_readable and all(isinstance(state.get(key), dict) for key in ("files", "weights", "settings"))
    if not is_readable or (state.keys() & {"checksum", "checksums"} and not is_sealed):
        return "state.json is damaged" if "state.json" in sizes else "state.json is missing"
    for name, size in state["files"].items():
        if sizes.get(name) != size:
            return f"{name} has {sizes[name]:,} bytes instead of {size:,}" if name in sizes else f"{name} is missing"
    return ""


def by_step_folder(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    """From the sizes of all the files in checkpoints/ to those in each step-N and step-N.partial."""
    folders: dict[str, dict[str, int]] = {}
    for path, size in sizes.items():
        if found := re.fullmatch(r"(step-(?:0|[1-9]\d*)(?:\.partial)?)/(.+)", path):
            folders.setdefault(found[1], {})[found[2]] = size
    return folders


def examine_checkpoints(sizes: dict[str, int], read: Callable[[str], bytes]) -> Iterator[Checkpoint]:
    """Newest first. Another program's folder is none, nor is a copy that someone has given another step's name."""
    folders = {int(name[5:]): files for name, files in by_step_folder(sizes).items() if name[5:].isdecimal()}
    for step, files in sorted(folders.items(), reverse=True):
        state: State = {}
        with suppress(OSError, ValueError, TypeError, RecursionError):
            state = {**json.loads(read(f"step-{step}/state.json"))} if "state.json" in files else {}
        fault = state_fault(state, files)
        is_ours = any(re.fullmatch(TENSOR_FILES, name) for name in files) or {"weights", "files"} <= state.keys()
        if is_ours and (fault.startswith("state.json") or fault == NEWER_FORMAT):
            yield Checkpoint(step, {}, fault)
        elif is_ours and state["step"] == step:
            yield Checkpoint(step, state, fault)


def checkpoints_in(run: Path) -> Iterator[Checkpoint]:
    folder = run / "checkpoints"
    steps = (step for step in folder.glob("step-*") if step.name[5:].isdecimal())  # One may be a link to another disk.
    sizes = {f"{step.name}/{name}": size for step in steps for name, size in file_sizes(step).items()}
    return examine_checkpoints(sizes, lambda name: (folder / name).read_bytes())


def files_to_prune(
    sizes: dict[str, int], read: Callable[[str], bytes], keep: int, temporary: bool = False
) -> list[str]:
    """Our own files of all but the newest whole checkpoints, and whatever a killed save or removal has left.

    A damaged checkpoint stays, as evidence. A temporary one counts for none, and goes only with `temporary`.
    """
    whole = [one for one in examine_checkpoints(sizes, read) if not one.fault]
    unwanted = [one for one in whole if not one.state.get("temporary")][keep:]
    unwanted += [one for one in whole if temporary and one.state.get("temporary")]
    # Without its state.json, the rest is no checkpoint.
    paths = [f"step-{one.step}/{name}" for one in unwanted for name in ("state.json", *one.state["files"])]
    for folder, files in by_step_folder(sizes).items():
        if folder.endswith(".partial") or "state.json" not in files:
            own = (name for name in files if re.fullmatch(rf"state\.json|{TENSOR_FILES}", name.removesuffix(DRAFT)))
            paths += [f"{folder}/{name}" for name in own]
    return paths


# --- What a fork has from its parent --------------------------------------------------------------


PARENT_EVENTS = "parent.jsonl"
ORIGIN = "origin"  # A fork that goes on from a saved model has it here, as origin/model or origin/adapter.


def within_origin(setting: object) -> str:
    """The end of a path that leads to such a model, which stays the same wherever the fork's folder is moved."""
    found = re.search(rf"/({ORIGIN}/(?:model|adapter))$", setting) if isinstance(setting, str) else None
    return found[1] if found else ""


# --- What tells one run from another --------------------------------------------------------------


Identity: TypeAlias = dict[str, Any]  # The run's `id`, and once its script has run, the `settings` that it had.
IDENTITY = "run-id.json"
START_EVENT = b'"event": "start"'


def new_identity() -> Identity:
    return {"format": 1, "id": uuid.uuid4().hex}


def parse_identity(text: bytes) -> Identity:
    """It is empty for anything else, and a run of an earlier release has none."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if re.fullmatch(r"[0-9a-f]{32}", (identity := json.loads(text))["id"]):
            return identity
    return {}


def identity_in(folder: Path) -> Identity:
    return parse_identity((folder / IDENTITY).read_bytes()) if (folder / IDENTITY).exists() else {}


def write_identity(folder: Path, identity: Identity) -> None:
    if identity != identity_in(folder):
        with whole_file(folder / IDENTITY) as draft, draft.open("w") as file:
            json.dump(identity, file, indent=2)
            file.flush()
            os.fsync(file)


def has_finished(events: bytes) -> bool:
    marks = re.findall(rb'"event": "(?:start|end)".*\n', events)
    return bool(marks) and b'"status": "finished"' in marks[-1]


def is_event_log(text: bytes) -> bool:
    return re.search(rb'(?m)^\{"event": "(phase|note|start|end)", "time": ', text) is not None


def rescue_folder(identity: Identity) -> Path:
    """Where the last checkpoint goes if the run's own disk cannot take it."""
    return Path(tempfile.gettempdir(), f"workbench-rescue-{identity['id']}")


# --- Telling whether a folder still has the same weights, in about a second however large they are


HASHED_BYTES = 2**29  # Weights up to this size are hashed whole. Of larger ones, about so much is read.
HASH_WINDOW = 2**16
# In the order in which the loaders look for them.
WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip


def stored_tensors(path: Path) -> list[tuple[str, Path, int, int]]:
    """Each tensor's description, file, offset and size. A file that is not in safetensors' format counts as one."""
    with path.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        if (length := int.from_bytes(file.read(8), "little")) < 10**8:
            header, tensors = json.loads(file.read(length)), []
            header.pop("__metadata__", None)
            for name, about in header.items():
                start, end = about["data_offsets"]
                tensors.append((f"{name} {about['dtype']} {about['shape']}", path, 8 + length + start, end - start))
            return tensors
    return [(path.name, path, 0, path.stat().st_size)]


def hash_weight_files(paths: list[Path]) -> str:
    """It does not depend on which file holds a tensor. Each large tensor is read in evenly spaced windows."""
    tensors, digest = sorted(tensor for path in paths for tensor in stored_tensors(path)), xxhash.xxh3_64()
    is_small = sum(size for *_, size in tensors) <= HASHED_BYTES
    windows = max(HASHED_BYTES // HASH_WINDOW // max(len(tensors), 1), 2)
    for description, path, start, size in tensors:
        digest.update(description.encode())
        if is_small or size <= windows * HASH_WINDOW:
            offsets = list(range(0, size, HASH_WINDOW))
        else:
            offsets = [(size - HASH_WINDOW) * number // (windows - 1) for number in range(windows)]
        with path.open("rb") as file:
            for offset in offsets:
                file.seek(start + offset)
                digest.update(file.read(min(HASH_WINDOW, size - offset)))
    return digest.hexdigest()


def weights_hash(folder: str | Path) -> str:
    """That of the weights which are loaded from there. It is empty for a model on the hub, which has a revision."""
    for path in (Path(folder, name) for name in WEIGHT_FILES):
        with contextlib.suppress(OSError, ValueError, KeyError):  # Loading the model reports these.
            if path.is_file():
                is_index = path.suffix == ".json"
                names = set(json.loads(path.read_bytes())["weight_map"].values()) if is_index else {path.name}
                return hash_weight_files([Path(folder, name) for name in names])
    return ""


# --- The weights that training starts from --------------------------------------------------------


def base_hashes(cfg: Config) -> dict[str, str]:
    hashes = {"model": weights_hash(cfg.model)}
    if hashes["model"] and (config := Path(cfg.model, "config.json")).exists():
        hashes["config"] = xxhash.xxh3_64_hexdigest(config.read_bytes())
    return {key: value for key, value in hashes.items() if value}


def other_base(cfg: Config, then: dict[str, str], now: dict[str, str]) -> str:
    """The refusal, if a folder has other weights now. What was not recorded cannot be compared."""
    folders = {"model": cfg.model}
    for key, folder in folders.items():
        if key in then and key in now and then[key] != now[key]:
            return (
                f"{folder} has other weights than those that training started from, and what was trained fits only "
                "those. Put them back there, or train anew on these."
            )
    return ""


# --- Which checkpoints a run has, and what must stay the same for it to resume --------------------


History: TypeAlias = dict[int, Metrics]  # The validations, by step.
JOB = {"task": "classification", "layout": "labels", "pooling": "auto", "multimodal": ""}
# These settings leave the result as it is. The data may move, since the rows themselves are compared.
MAY_CHANGE = [
    "out", "resume", "train", "dialects", "devices", "nodes", "micro_batch_size", "checkpoint_every",
    "keep_checkpoints", "hang_timeout", "length_multiple", "fixed_length", "eval_at_start", "final_checkpoint",
]  # fmt: skip
LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter")


@dataclass
class Progress:
    """The loop's own state. A step's rows, learning rate and dropout follow from its number."""

    data: str  # A hash of a sample of the rows.
    step: int = 0
    seconds: float = 0.0
    history: History = field(default_factory=dict)
    reason: str | None = None  # Why training ends early.
    forked_at: int = 0  # The steps that a fork has from its parent.
    all_data: str = ""  # A hash of all the rows.
    base_weights: dict[str, str] = field(default_factory=dict)  # Hashes of the folders that frozen weights are from.


def checkpoint_folder(cfg: Config, step: int) -> Path:
    return Path(cfg.out, "checkpoints", f"step-{step}")


def stored_checkpoints(cfg: Config) -> Iterator[Checkpoint]:
    for found in checkpoints_in(Path(cfg.out)):
        if found.fault == NEWER_FORMAT:
            raise SystemExit(f"A newer script wrote {checkpoint_folder(cfg, found.step)}. Resume with that one.")
        yield found


def whole_checkpoints(cfg: Config) -> list[State]:
    """Newest first. The contents of the one that a run resumes from were checked when its folder was opened."""
    return [found.state for found in checkpoints_in(Path(cfg.out)) if not found.fault]


def newest_step(run: Path) -> int:
    return next((found.step for found in checkpoints_in(run) if not found.fault), 0)


def fixed_settings(cfg: Config) -> dict[str, Any]:
    """Those that are off or empty are left out, so that a script with more settings can still resume."""
    settings = {name: value for name, value in (JOB | asdict(cfg)).items() if name not in MAY_CHANGE}
    settings = {name: within_origin(value) or value for name, value in settings.items()}
    settings["first_step"] = cfg.first_step or None  # Earlier releases lack it.
    as_stored = json.loads(json.dumps(settings, default=str))  # A field of the user's own may be a tuple or a path.
    return {name: value for name, value in as_stored.items() if value or type(value) in (int, float)}


def job_settings(cfg: Config) -> dict[str, Any]:
    """What tells jobs apart where there is no checkpoint to compare with, or no rows are read."""
    data = {name: value for name, value in asdict(cfg).items() if value and name in ("train", "validation")}
    tuning = {"adapter": "lora", "trains_biases": False, "trains_norms": False}
    return fixed_settings(cfg) | data | {name: value for name, value in tuning.items() if value}


def told_changes(then: dict[str, Any], now: dict[str, Any], free: set[str]) -> str:
    changed = [name for name in then | now if name not in free and then.get(name) != now.get(name)]
    return "; ".join(f"{name} was {then.get(name)!r} and is now {now.get(name)!r}" for name in changed)


def require_same_job(cfg: Config, identity: Identity, where: str, with_data: bool) -> None:
    free = set() if with_data else {"train", "validation"}
    if "settings" in identity and (told := told_changes(identity["settings"], job_settings(cfg), free)):
        raise SystemExit(f"{where} holds the run of another job: {told}. Give this job a place of its own.")


def has_same_base(cfg: Config, state: State) -> bool:
    """Whether `model` names another folder, with the same weights and config."""
    is_elsewhere = state["settings"].get("model") != (within_origin(cfg.model) or cfg.model)
    return is_elsewhere and "model" in state.get("base_weights", {}) and base_hashes(cfg) == state["base_weights"]


def require_same_settings(cfg: Config, state: State) -> None:
    if state.get("inherited"):  # A fork's first checkpoint is its parent's, and the settings are meant to differ.
        return
    then, now = state["settings"], fixed_settings(cfg)
    free = {*MAY_CHANGE, "optimizer_class", "revisions", "experts"}  # The optimizer is compared once it is built.
    if has_same_base(cfg, state):
        free |= {"model", "tokenizer"}  # The folder has only moved. The tokens are compared later.
    if told := told_changes(then, now, free):
        raise SystemExit(f"Cannot resume with other settings: {told}. Change that back, or use `workbench fork`.")
    require_same_revisions(then.get("revisions"), cfg.revisions)


def require_same_revisions(then: dict[str, str] | None, now: dict[str, str]) -> None:
    if then and then != now:
        fix = f"Pass --revisions '{json.dumps(then)}' to go on with those, or start a new run."
        raise SystemExit(f"The checkpoint was trained from other revisions on the hub than this script names. {fix}")
    if now and not then:
        print(f"The checkpoint records no revisions of {', '.join(now)}, so those of this script are used.", flush=True)


# --- The names that a run writes under ------------------------------------------------------------


ROW_FILES = ("training-rows.parquet", *(f"validation/{name}.parquet" for name in ("rows", "before", "after")))


def result_files(cfg: Config) -> list[str]:
    """What a run leaves beside its model."""
    return [*ROW_FILES]


def numbered_files(run: Path, pattern: str) -> list[str]:
    """The files of a pattern such as stacks/rank-*.txt, in which the star is a number."""
    names = (path.relative_to(run).as_posix() for path in run.glob(pattern))
    return sorted(name for name in names if re.fullmatch(re.escape(pattern).replace(r"\*", r"\d+"), name))


def failure_files(run: Path) -> list[str]:
    """What an earlier attempt's failure has left. On a full disk, its error.txt is empty."""
    events, error = run / "events.jsonl", run / "error.txt"
    if not events.exists() or not events.stat().st_size:
        return []
    try:
        is_own = re.search(rb"Traceback \(most recent call last\)|^HangError|^\Z", error.read_bytes())
    except OSError:  # There is none, or another rank has just removed it.
        is_own = None
    return [*numbered_files(run, "stacks/rank-*.txt"), *[error.name] * bool(is_own)]


# --- Keeping hold of the run's folder, which someone may rename or move while the run goes on -----


def hold_folder(cfg: Config) -> Config:
    """The settings, with `out` as a path that leads to the folder wherever it goes. Only Linux has such a path."""
    with suppress(OSError):
        Path(cfg.out).mkdir(parents=True, exist_ok=True)  # Another node's disk may lack it.
        held = f"/proc/{os.getpid()}/fd/{os.open(cfg.out, os.O_RDONLY)}"  # It stays open for the clean-up at exit.
        if Path(held).samefile(cfg.out):
            return replace(cfg, out=held)
    return cfg


def with_real_folder(value: Any, folder: Path) -> Any:
    """For a message, which may name a file in the held folder."""
    is_held = isinstance(value, str) and folder.match("/proc/*/fd/*")
    return value.replace(str(folder), str(folder.resolve())) if is_held else value


# --- The run's record: events.jsonl for programs, and the same in words for people ----------------


class EventLog:
    """Appends to events.jsonl, which the workbench's monitor follows, and prints the same for people."""

    def __init__(self, cfg: Config, fabric: Fabric, step: int) -> None:
        self.fabric, self.step = fabric, step
        self.path = Path(cfg.out, "events.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.has_started, self.unwritten, self.writing = False, b"", threading.RLock()
        remove_files(self.path.parent, failure_files(self.path.parent))
        fabric.barrier()

    def emit(self, event: str, /, **values: Any) -> None:
        if self.fabric.is_global_zero:
            self.write(event, **values)

    def phase(self, message: str) -> None:
        self.emit("phase", message=message)

    def note(self, message: str) -> None:
        self.emit("note", message=message)

    def write(self, event: str, /, **values: Any) -> None:
        values = {key: with_real_folder(value, self.path.parent) for key, value in values.items()}
        rounded = {key: f"{value:.4g}" for key, value in values.items() if isinstance(value, float)}
        shown = [f"{key}={value}" for key, value in (values | rounded).items() if isinstance(value, str | int)]
        shown = [pair for pair in shown if "_seconds=" not in pair] if event == "step" else [event, *shown]
        with contextlib.suppress(OSError):  # The output may go to a file on a full disk.
            print(values["message"] if event in ("phase", "note") else " ".join(shown), flush=True)
        # JSON has no NaN.
        values |= {key: None for key, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        self.has_started |= event == "start"
        try:
            self.append(json.dumps({"event": event, "time": time.time(), **values}).encode() + b"\n")
        except OSError as error:
            if event == "end" or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise

    def append(self, line: bytes) -> None:
        """What a full disk does not take waits here for the next event, so that it does not end the training."""
        with self.writing:
            self.unwritten += line
            with self.path.open("ab", buffering=0) as file:
                while self.unwritten:
                    self.unwritten = self.unwritten[file.write(self.unwritten) :]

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


# --- What a run keeps about its rows: which ones it trains on, and how the model does on each validation row


# With these settings, a step's rows can be found again.
ROW_SETTINGS = (
    "train", "validation", "validation_share", "max_rows", "dialects", "seed", "batch_size", "first_step", "tokenizer",
    "revisions", "max_length", "max_target_length", "template_date",
)  # fmt: skip
REREAD_ROWS = 2_000_000  # No larger file is read a second time, only for the columns that the job does not use.


def write_parquet(path: Path, columns: dict[str, Any], group: int, **about: Any) -> None:
    """A reader takes `group` rows at a time."""
    metadata = {"workbench": json.dumps({"format": 1, **JOB, **about})}
    with whole_file(path) as draft:
        pq.write_table(pa.table(columns, metadata=metadata), draft, group, compression="zstd")


class RowRecords:
    """Only rank 0 has one. Training does not depend on these files, so a fault in writing one is only reported."""

    def __init__(self, cfg: Config, events: EventLog) -> None:
        self.cfg, self.events, self.folder = cfg, events, Path(cfg.out, "validation")

    @contextmanager
    def attempt(self, path: Path) -> Iterator[Path]:
        try:
            yield path
        except Exception as error:  # noqa: BLE001, RUF100 - an edited `evaluate` may give anything
            self.events.note(f"{path.name} was not written: {type(error).__name__}: {error}. Training goes on.")

    def numbers_in_file(self, rows: Dataset, validation: Dataset | None) -> tuple[np.ndarray, np.ndarray]:
        return split_numbers(len(rows) + len(validation or []), self.cfg.validation_share, self.cfg.seed)

    def keep_training_rows(self, sources: Sources, validation: Dataset | None) -> None:
        with self.attempt(Path(self.cfg.out, "training-rows.parquet")) as path:
            indices = sources.column("source_row")
            numbers = np.where(indices < 0, -1, self.numbers_in_file(sources.rows, validation)[0][indices])
            settings = {name: value for name, value in asdict(self.cfg).items() if name in ROW_SETTINGS}
            about = {"working_folder": str(Path.cwd()), "rows": len(sources.rows), "piece": rows_at_once(sources.rows)}
            columns = {"row": numbers, "checksum": sources.column("checksum").astype(np.uint32)}
            write_parquet(path, columns, 2**17, settings=settings, **about)

    def keep_validation_rows(self, rows: Dataset, validation: Dataset) -> None:
        with self.attempt(self.folder / "rows.parquet") as path:
            cfg, numbers = self.cfg, self.numbers_in_file(rows, validation)[1]
            location, dialect = cfg.train, cfg.dialects["train"]
            if "take" in dialect or numbers.max() > REREAD_ROWS:  # A streamed dataset would be downloaded again.
                records = list(validation)
            else:
                records = [as_written(own, dialect) for own in records_at(location, dialect, numbers.tolist())]
            columns = {"row": numbers + 1, "record": [json.dumps(record, default=str) for record in records]}
            if (target := asdict(cfg).get("target")) in validation.column_names:
                columns["target"] = validation[:][target]
            write_parquet(path, columns, 1000)

    def keep_results(self, name: str, metrics: Metrics, table: Columns, weights: np.ndarray, **steps: Any) -> None:
        """`weights` is what each row counts for in the loss."""
        with self.attempt(self.folder / f"{name}.parquet") as path:
            columns: dict[str, Any] = {key: own for key, own in table.items() if not key.startswith("probability_")}
            if len(columns.get("loss", [])) == len(weights):
                columns["weight"] = weights
            labels = asdict(self.cfg).get("labels", [])
            write_parquet(path, columns, 2**17, metrics=metrics, labels=labels, entities=False, **steps)


# --- One validation, and what is kept of it -------------------------------------------------------


class Validator(Evaluator):
    """The part of the runtime that scores the validation rows. The rest decides when, and sets these."""

    _splits: tuple[Dataset, Dataset | None]  # As they were read.
    _validation: Dataset | None
    _score: Callable[[Dataset], tuple[Metrics, Columns]]
    _progress: Progress

    def __init__(self, cfg: Config, fabric: Fabric, events: EventLog) -> None:
        super().__init__(cfg, fabric)
        self._events, self._records = events, RowRecords(cfg, events)
        self._results: tuple[Metrics, Columns] | None = None  # Of the latest validation, unless the weights changed.

    def _validate(self) -> Metrics:
        assert self._validation
        self._results = None  # With many classes, two of them might not fit.
        metrics, table = self._score(self._validation)
        self._results = plain_numbers(metrics), table
        return self._results[0]

    def _keep_rows(self, examples: Dataset) -> None:
        """A job that is edited to filter its rows or examples loses their places in the file."""
        (rows, as_read), validation, sources = self._splits, self._validation, self._sources.get(examples)
        encoder = next((encoder for _, encoder in self._tokenized), None)
        self._held_out = validation and encoder and self.tokenize(validation, encoder)
        if self.fabric.is_global_zero and sources and sources.rows is rows:
            self._records.keep_training_rows(sources, as_read)
        if self.fabric.is_global_zero and self._held_out and validation and validation is as_read:
            self._records.keep_validation_rows(rows, validation)

    def _keep_results(self, name: str, **steps: list[int]) -> None:
        if self.fabric.is_global_zero and self._results and self._held_out:
            weights = self.sum_by_row(self._held_out, list(self._held_out["targets"])).numpy()
            metrics, table = self._results
            self._records.keep_results(name, metrics, table, weights, step=self._progress.step, **steps)

    def _report_validation(self, name: str) -> Metrics:
        metrics = self._validate()
        self._keep_results(name)
        self._events.emit("eval", step=self._progress.step, split="validation", **metrics)
        return metrics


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
            files = (Path("traces", f"{name}.json.gz") for name in numbered(f"step-{self.first}"))
            file = next(file for file in files if not (self.events.path.parent / file).exists())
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


def load_weights(cfg: Config, fabric: Fabric, build: Callable[[Config], Model]) -> Model:
    """Pretrained weights stay in their files until the strategy places them."""

    def load() -> tuple[Model, bool]:
        return build_mapped(lambda: build(cfg))

    with fabric.rank_zero_first(local=True):  # Each node downloads it once.
        model, _ = load()
    return model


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


def place_weights(cfg: Config, module: nn.Module, device: torch.device, trained_dtype: torch.dtype) -> None:
    for _ in placed_weights(cfg, module, device, trained_dtype):
        pass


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


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum().sqrt()


def clip_in_kernel(optimizer: Any, norm: Tensor, clip: float, scale: float = 1) -> None:
    """Fused AdamW divides the gradients and skips an overflow by itself, so the host need not wait for the norm."""
    excess = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
    optimizer.grad_scale, optimizer.found_inf = excess * scale, (~norm.isfinite()).float()


def clip_and_step(
    optimizer: torch.optim.Optimizer, gradients: list[Tensor], norm: float, clip: float, scale: float = 1
) -> None:
    """For any optimizer. The gradients are `scale` times too large, and `norm` is their true norm."""
    if math.isfinite(norm):
        factor = (clip / (norm + 1e-6) if 0 < clip < norm else 1) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        optimizer.step()


# --- DDP with no fp32 master weights: in fp32 itself, or in bf16 with adamw_8bit ------------------


class Strategy(TrainingEngine):
    """DDP: every device holds the whole model, and they average their gradients."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model, make: OptimizerBuilder, groups: list[Group]) -> None:
        super().__init__(cfg, fabric, model)
        place_weights(cfg, model, fabric.device, torch.float32)
        self.synced = fabric.world_size > 1
        self.module = fabric.setup_module(self.module) if self.synced else self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.optimizer = checked_optimizer(self, make, groups, self.weights, sharded=False)

    def forward(self, work: Work, batch: Batch, last: bool) -> Tensor:
        """DDP decides in the forward pass whether the backward pass will average the gradients."""
        with self.fabric.no_backward_sync(self.module) if self.synced and not last else nullcontext():
            return self.module(work, batch)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self, clip: float) -> float:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = total_norm(gradients)
        if is_fused_adamw(self.optimizer):
            clip_in_kernel(self.optimizer, norm, clip)
            self.optimizer.step()
        else:
            clip_and_step(self.optimizer, gradients, norm.item(), clip)
        self.optimizer.zero_grad()
        return norm.item()

    def read(self, name: str, key: str | None = None) -> Tensor:
        return self.optimizer.state[self.weights[name]][key] if key else self.weights[name].detach()

    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        self.read(name, key).copy_(value)


# --- Whether a run resumes on the rows that it was trained on -------------------------------------


def fingerprint(*splits: Dataset | None) -> str:
    """A hash of each split's length and a thousand or so of its rows. It is all that earlier releases know."""
    samples = [(len(rows), rows[:: len(rows) // 1000 + 1]) for rows in splits if rows]
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()


def hash_values(streams: dict[str, xxhash.xxh3_64], name: str, values: pa.Array) -> None:
    """Each level of nesting has a stream of its own, so that it does not matter where a chunk ends."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        for start in range(0, len(values), 2**18):  # Nor does the width of the numbers. A null becomes NaN.
            streams[name].update(values.slice(start, 2**18).to_numpy(zero_copy_only=False).astype(np.float64))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        hash_values(streams, name, pc.list_value_length(values))
        hash_values(streams, f"{name}/items", values.flatten())
    elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
        hash_values(streams, name, pc.binary_length(values))
        if len(texts := values.drop_null().cast(pa.large_string())):
            _, ends, data = texts.buffers()
            start, end = np.frombuffer(ends, np.int64)[[texts.offset, texts.offset + len(texts)]].tolist()
            if end > start:
                streams[f"{name}/bytes"].update(memoryview(data)[start:end])
    else:
        for value in values.to_pylist():
            streams[name].update(json.dumps(value, sort_keys=True, default=str).encode() + b"\n")


def hash_all_rows(*splits: Dataset | None) -> str:
    streams: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for number, rows in enumerate(splits):
        for table in rows.with_format("arrow").iter(2**13) if rows else ():
            for name in table.column_names:
                for chunk in table[name].chunks:
                    hash_values(streams, f"{number}/{name}", chunk)
    digests = {name: stream.hexdigest() for name, stream in streams.items()}
    return xxhash.xxh3_64_hexdigest(json.dumps(digests, sort_keys=True).encode())


# --- Resuming from a checkpoint -------------------------------------------------------------------


def all_ranks_see(engine: TrainingEngine, state: State) -> bool:
    """Whether this very checkpoint is on every rank's disk."""
    here = any(all(own[key] == state[key] for key in ("step", "seconds")) for own in whole_checkpoints(engine.cfg))
    return bool(engine.gather(torch.tensor([int(here)], device=engine.fabric.device)).all())


def tensor_reader(
    engine: TrainingEngine, folder: Path, name: str, entry: State, shared_disk: bool
) -> Callable[..., Tensor]:
    """Each rank maps the file, and so reads only what it keeps. With no shared disk, rank 0 sends out each tensor."""

    def fetch(key: str, shape: list[int], dtype: str = "float32") -> Tensor:
        stored_as = entry.get("key", f"{name}/{key}")  # A fork may have a saved model's files, with their own names.
        if shared_disk:
            return safe_open(folder / entry["file"], "pt").get_tensor(stored_as)
        value = torch.empty(shape, dtype=getattr(torch, dtype), device=engine.fabric.device)
        if engine.fabric.is_global_zero:
            value.copy_(safe_open(folder / entry["file"], "pt").get_tensor(stored_as))
        dist.broadcast(value, 0)
        return value

    return fetch


def restore_weight(engine: TrainingEngine, name: str, entry: State, fetch: Callable[..., Tensor]) -> None:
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


def inherited_weights(engine: TrainingEngine, state: State) -> State:
    """The entries of a fork's first checkpoint that this script takes. One that goes on from origin/ has none."""
    weights, names = state["weights"], [name for name, weight in engine.weights.items() if weight.requires_grad]
    if not weights:
        return {}
    weights = {name: entry for name, entry in weights.items() if name in names or "key" not in entry}
    if odd := sorted(weights.keys() ^ set(names)):
        fix = "Launch a new run with the parent's model/ as its model."
        raise ValueError(f"Only one of this fork and its parent trains {odd[0]}, so it cannot go on from there. {fix}")
    return weights


def restore_checkpoint(engine: TrainingEngine, events: EventLog, data: str, all_data: str) -> Progress:
    """The newest one, if there is any. `data` is a hash of a sample of the rows, and `all_data` one of all."""
    cfg, fabric = engine.cfg, engine.fabric
    states = fabric.broadcast(whole_checkpoints(cfg)[:1] if fabric.is_global_zero else [])
    if not states:
        return Progress(data, all_data=all_data)
    state, folder = states[0], checkpoint_folder(cfg, states[0]["step"])
    weights = state["weights"]
    then, now = state["settings"].get("optimizer_class", "AdamW"), type(engine.optimizer).__name__
    same_rows = state["data"] == data and (state.get("all_data") or all_data) == all_data
    if state.get("inherited"):
        weights = inherited_weights(engine, state)
        if state["data"] and not same_rows:
            events.note("The rows or their tokens are not the parent's. The data, or how it is read, has changed.")
        if then != now and any(entry.get("state") or entry["updates"] for entry in weights.values()):
            events.note(f"The optimizer's state is not kept, since it is that of {then}, and this script uses {now}.")
            weights = {name: entry | {"updates": 0, "state": {}} for name, entry in weights.items()}
    elif not same_rows:
        raise ValueError(f"The rows are not those that {folder} was trained on. Restore the data, or start a new run.")
    elif weights.keys() != {name for name, weight in engine.weights.items() if weight.requires_grad}:
        raise ValueError(f"This script trains other weights than {folder} holds. Resume with the run's own script.")
    elif then != now:
        raise ValueError(f"{folder} holds the state of {then}, and this script uses {now}. Change that back to resume.")
    events.phase(f"Resuming from step {state['step']}")
    shared_disk = all_ranks_see(engine, state)
    for name in engine.trained() if weights else ():
        fetch = tensor_reader(engine, folder, name, weights[name], shared_disk)
        restore_weight(engine, name, weights[name], fetch)
    for key, value in (state.get("loss_scale") or {}).items():
        setattr(engine.loss_scale, key, value)
    history = {int(step): metrics for step, metrics in state["history"].items()}
    forked_at = state.get("forked_at", 0)
    return Progress(data, state["step"], state["seconds"], history, state["reason"], forked_at, all_data)


# --- The rows and the dropout of each step --------------------------------------------------------


def shuffled_steps(cfg: Config, count: int, done: int) -> Iterator[list[int]]:
    """The rows of each step after `done`, counted from first_step. An epoch's last step takes what is left."""
    first_epoch, skipped = divmod(done, math.ceil(count / cfg.batch_size))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(count)
        for start in range(0, count, cfg.batch_size)[skipped if epoch == first_epoch else 0 :]:
            yield order[start : start + cfg.batch_size].tolist()


class Loader:
    """Holds this rank's micro-batches for the next step, which are read while the GPU still works on the one before."""

    def __init__(self, engine: Engine, examples: Dataset, done: int) -> None:
        self.engine, self.examples = engine, examples.with_format("arrow")
        self.order = shuffled_steps(engine.cfg, len(examples), done - engine.cfg.first_step)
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


# --- Writing a safetensors file a tensor at a time ------------------------------------------------


SAFETENSORS_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


def write_tensors(path: Path, names: Collection[str], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """safetensors' own writer needs all the tensors at once, and may keep other threads from running meanwhile.

    Returns the file's checksum, which another thread computes while this one writes.
    """
    digest = xxhash.xxh3_64()
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    room = 64 * (len(json.dumps(list(names))) // 64 + 3 * len(names) + 2)  # The header goes in last, padded to this.
    with path.open("wb") as file, ThreadPoolExecutor(1, "checksum") as hasher:
        start = file.seek(8 + room)
        for name, tensor in tensors:
            offset = file.tell() - start
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            hashing = hasher.submit(digest.update, data)
            file.write(data)
            hashing.result()
            del data
            header[name] = {"dtype": SAFETENSORS_DTYPES[tensor.dtype], "shape": list(tensor.shape)}
            header[name]["data_offsets"] = [offset, offset + tensor.nbytes]
        text = json.dumps(header).encode()
        assert len(text) <= room
        file.seek(0)
        file.write(head := room.to_bytes(8, "little") + text.ljust(room))
        digest.update(head)
        file.flush()
        os.fsync(file)  # Until then, the system could not take back the memory that caches it.
    return digest.hexdigest()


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

    def __init__(self, cfg: Config, events: EventLog, state: State, run: Path) -> None:
        self.cfg, self.events, self.state, self.run, self.failed = cfg, events, state, run, False
        self.folder = run / "checkpoints" / f"step-{state['step']}.partial"
        self.held = deque[tuple[str, dict[str, Tensor]]]()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failed = True
            self.held.clear()
            with suppress(OSError):
                prune_checkpoints(self.run, self.cfg.keep_checkpoints)
                self.folder.rmdir()
            earlier = newest_step(Path(self.cfg.out))
            others = f"The newest is still that of step {earlier}." if earlier else "The run has no other."
            self.events.note(f"No checkpoint at step {self.state['step']}: {error}. {others}")

    def write_oldest(self) -> None:
        name, part = self.held.popleft()
        # With the widest types first, every tensor is aligned.
        tensors = sorted(part.items(), key=lambda item: -item[1].itemsize)
        self.state["checksums"][name] = write_tensors(self.folder / name, part, tensors)
        part.clear()

    def take(self, parts: Iterator[tuple[str, dict[str, Tensor]]], room: int) -> None:
        """Holds up to `room` bytes in memory, and writes the rest at once."""
        with self.attempt():
            prune_checkpoints(self.run, self.cfg.keep_checkpoints)
            self.folder.mkdir(parents=True, exist_ok=True)
            for named_part in parts:
                self.held.append(named_part)
                while sum(value.nbytes for _, part in self.held for value in part.values()) > room:
                    self.write_oldest()

    def complete(self, began: float, waited: float | None = None) -> None:
        """`waited` is how long training stood still, if it has gone on since."""
        with self.attempt():
            while self.held:
                self.write_oldest()
            self.state["files"] = {name: (self.folder / name).stat().st_size for name in self.state["checksums"]}
            (self.folder / "state.json").write_text(json.dumps(sealed(self.state), indent=1))
            publish(self.folder, self.folder.with_suffix(""))
            prune_checkpoints(self.run, self.cfg.keep_checkpoints)
            seconds = time.monotonic() - began
            self.events.emit("checkpoint", step=self.state["step"], seconds=seconds, waited_seconds=waited or seconds)


def wait_for_checkpoint(block: bool = True) -> None:
    """An error that ended the writing thread is raised here."""
    if checkpoint_writes and (block or checkpoint_writes[0].done()):
        checkpoint_writes.pop().result()


def save_checkpoint(
    engine: TrainingEngine, events: EventLog, progress: Progress, overlap: bool, temporary: bool = False
) -> None:
    events.phase("Saving a checkpoint")
    write_checkpoint(engine, events, progress, Path(engine.cfg.out), overlap, temporary)


def write_checkpoint(
    engine: TrainingEngine, events: EventLog, progress: Progress, run: Path, overlap: bool, temporary: bool
) -> None:
    """It holds whole tensors, so any strategy on any devices can resume from it, and only rank 0 needs the disk.

    With `overlap`, as much of it as the host has room for is written while training goes on.
    """
    began = time.monotonic()
    wait_for_checkpoint()
    cfg, scale = engine.cfg, engine.loss_scale if engine.cfg.precision == "fp16" else None
    state: State = {"format": 1, **asdict(progress), "settings": fixed_settings(cfg), "weights": {}}
    state |= {"checksums": {}, "temporary": temporary}
    if (kind := type(engine.optimizer).__name__) != "AdamW":
        state["settings"]["optimizer_class"] = kind  # As a setting, it makes a script that knows only AdamW refuse.
    state["loss_scale"] = {key: getattr(scale, key) for key in LOSS_SCALE_KEYS if hasattr(scale, key)}
    parts, draft = checkpoint_parts(engine, state["weights"]), CheckpointDraft(cfg, events, state, run)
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


def prune_checkpoints(run: Path, keep: int, temporary: bool = False) -> None:
    folder = run / "checkpoints"
    remove_files(folder, files_to_prune(file_sizes(folder), lambda name: (folder / name).read_bytes(), keep, temporary))


# --- The checkpoint of the last step, with which a fault at the end costs no training, and from which a fork goes on


DISK_RESERVE = 2**26  # For the tokenizer, the logs and whatever else is small.
FULL_DISK_WORDS = "No space left|[Qq]uota exceeded"


def lack_of_room(cfg: Config, sizes: dict[str, int], before_model: bool) -> str:
    needed = (12) * sizes["trainable_parameters"] + DISK_RESERVE
    if before_model:  # The results must not lose their room to it.
        needed += 4 * sizes["trainable_parameters"]
    if (free := shutil.disk_usage(cfg.out).free) >= needed:
        return ""
    return f"the disk has {free // 2**20:,} MiB free and would need {math.ceil(needed / 2**20):,}"


def keep_last_step(
    engine: TrainingEngine, events: EventLog, progress: Progress, sizes: dict[str, int], before_model: bool
) -> None:
    """It comes before the model if the disk has room for both, and otherwise after it."""
    cfg = engine.cfg
    wanted, has_second_chance = cfg.final_checkpoint, before_model
    if engine.fabric.is_global_zero and wanted:
        wanted = newest_step(Path(cfg.out)) != progress.step
        if wanted and (lack := lack_of_room(cfg, sizes, before_model)):
            wanted = False
            if cfg.final_checkpoint and not has_second_chance:
                fork = "A fork can go on from model/, without the optimizer state."
                events.note(f"The last step has no checkpoint, since {lack}. {fork}")
    if engine.fabric.broadcast(wanted):
        save_checkpoint(engine, events, progress, overlap=False, temporary=not cfg.final_checkpoint)


def disk_error_in(fabric: Fabric, write: Callable[[], object]) -> str:
    """Only rank 0 writes, and all ranks learn how that went. safetensors and tokenizers have errors of their own."""
    message = ""
    try:
        write()
    except Exception as error:
        of_disk = getattr(error, "errno", None) in (errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES)
        if not fabric.is_global_zero or not (of_disk or re.search(rf"{FULL_DISK_WORDS}|\(os error \d", str(error))):
            raise
        message = str(error)
    return fabric.broadcast(message)


class ResultWriter:
    """Writes the model and the test results. If the disk fails, the trained weights may exist only in memory."""

    def __init__(self, engine: TrainingEngine, events: EventLog, progress: Progress, stopping: bool) -> None:
        self.engine, self.events, self.progress, self.out = engine, events, progress, Path(engine.cfg.out)
        self.rescued: Path | None = None
        self.may_rescue, self.temporary = True, not stopping and not engine.cfg.final_checkpoint

    def has_last_step(self, run: Path) -> bool:
        fabric = self.engine.fabric
        return fabric.broadcast(fabric.is_global_zero and newest_step(run) == self.progress.step)

    def outlook(self) -> str:
        """What a resume would have to repeat."""
        step, saved = self.progress.step, newest_step(self.out)
        if saved == step:
            return f"The checkpoint of step {step} is complete, so a resume trains none of these steps again."
        if self.rescued and self.rescued != self.out:
            return f"The checkpoint of step {step} is in {self.rescued}. Resume on this machine while it is there."
        if saved:
            return f"The newest checkpoint is that of step {saved}, so a resume trains on from there."
        return "The run has no checkpoint, so a resume trains from step 0 again."

    def other_disk(self) -> Path | None:
        """The rescue folder, unless it shares the run's disk."""
        with suppress(OSError, KeyError):
            folder = rescue_folder(identity_in(self.out))
            if self.engine.fabric.is_global_zero and folder.parent.stat().st_dev != self.out.stat().st_dev:
                folder.mkdir(mode=0o700, exist_ok=True)
                return folder
        return None

    def rescue(self) -> Path | None:
        """Returns the folder whose checkpoints/ has the last step, if any can take it."""
        for on_own_disk in (True, False):
            if run := self.out if on_own_disk else self.engine.fabric.broadcast(self.other_disk()):
                if self.may_rescue and not self.has_last_step(run):
                    write_checkpoint(self.engine, self.events, self.progress, run, False, self.temporary)
                if self.has_last_step(run):
                    return run
        return None

    def try_again(self, write: Callable[[], object], error: str) -> str:
        """The seconds are counted and not timed, so that all ranks agree on them."""
        engine, limit = self.engine, math.ceil(self.engine.cfg.hang_timeout)
        self.events.note(f"The disk is full. Free some space: the run waits for up to {limit:,} s, and tries again.")
        for second in range(1, limit + 1):
            time.sleep(1)
            heartbeat.set()
            request = engine.gather(torch.tensor([take_request()], device=engine.fabric.device)).max().item()
            is_last = second == limit or request == STOP
            if second in (1, 3, 10) or second % 30 == 0 or is_last:
                error = disk_error_in(engine.fabric, write)
            if not error or is_last:
                break
        return error

    def write(self, what: str, write: Callable[[], object]) -> None:
        fabric = self.engine.fabric
        if not (error := disk_error_in(fabric, write)):
            return
        self.rescued = self.rescue()
        # A cluster may clear the temporary folder when the job ends.
        is_safe = self.rescued == self.out or (self.rescued and "SLURM_JOB_ID" not in os.environ)
        if fabric.broadcast(not is_safe and re.search(FULL_DISK_WORDS, error) is not None):
            error = self.try_again(write, error)
        if error:
            raise OSError(f"{what} could not be saved: {error}. {fabric.broadcast(self.outlook())}")

    def clean_up(self) -> None:
        """Once the run has finished, what was kept only against a fault at its end can go."""
        if self.engine.fabric.is_global_zero:
            with suppress(OSError, KeyError):
                prune_checkpoints(self.out, self.engine.cfg.keep_checkpoints, temporary=True)
                shutil.rmtree(rescue_folder(identity_in(self.out)), ignore_errors=True)
                (self.out / "checkpoints").rmdir()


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


# --- Which files in model/ the run wrote, so that replacing that folder costs no others -----------


# What the releases wrote that did not list their files.
UNLISTED_MODEL_FILES = (
    r"(base/)?(adapter_|generation_|tokenizer_)?config\.json|(adapter_model|model(-\d+-of-\d+)?)\.safetensors"
    r"|(inputs|tokenizer|added_tokens|special_tokens_map|vocab|model\.safetensors\.index)\.json|README\.md"
    r"|chat_template\.jinja|(vocab|merges)\.txt|(spiece|tokenizer|sentencepiece\.bpe)\.model"
)
LOADED_FILES = r"[^/]*\.(safetensors|bin|index\.json)|(adapter_)?config\.json"  # A loader might take these for ours.


def model_file_hashes(folder: Path, names: list[str]) -> dict[str, str]:
    """The files of weights share one hash, which reads only a part of a large model."""
    weights = hash_weight_files([folder / name for name in names if name.endswith(".safetensors")])
    return {
        name: weights if name.endswith(".safetensors") else xxhash.xxh3_64_hexdigest((folder / name).read_bytes())
        for name in sorted(names)
    }


def saved_facts(inputs: bytes) -> dict[str, Any]:
    """What an inputs.json says of its folder: the hashes of the other `files`, and any `final_step`."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return json.loads(inputs)["saved"]
    return {}


def foreign_model_files(folder: Path) -> list[str]:
    """Those that the run did not write, or that have been changed since."""
    names, inputs = sorted(file_sizes(folder)), folder / "inputs.json"
    if not inputs.is_file():
        return names
    files = [name for name in names if (folder / name).is_file()]
    if listed := saved_facts(inputs.read_bytes()).get("files"):
        now = model_file_hashes(folder, [name for name in files if name in listed])
        own = {name for name in now if now[name] == listed[name]} | {inputs.name}
    else:
        saved_at = inputs.stat().st_mtime + 2  # It was written last, and some clocks are coarse.
        own = {name for name in files if re.fullmatch(UNLISTED_MODEL_FILES, name)}
        own = {name for name in own if name.endswith(".safetensors") or (folder / name).stat().st_mtime < saved_at}
    return [name for name in names if name not in own]


def publish_model(draft: Path, folder: Path) -> None:
    """Other people's files move into the new folder. One that cannot keep its name there gets the ending .kept."""
    for name in foreign_model_files(folder):
        if (draft / name).is_file() and (folder / name).is_file() and filecmp.cmp(draft / name, folder / name, False):
            continue
        kept = name
        if os.path.lexists(draft / name) or re.fullmatch(LOADED_FILES, name):
            tried = numbered(f"{name}.kept")
            kept = next(one for one in tried if not os.path.lexists(folder / one) and not os.path.lexists(draft / one))
            (folder / name).rename(folder / kept)
        link_files(folder, draft, [kept])
    publish(draft, folder, replace=True)


# --- The folder model/, which loads without this script -------------------------------------------


MODEL_CARD = """\
# Trained model

The task was classification, and the tuning method lora.
inputs.json has the columns and the prompt that it was trained with. To use it, run this in its folder:

```python
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

adapter = PeftConfig.from_pretrained(".")
name = adapter.base_model_name_or_path
options = {"revision": adapter.revision, "ignore_mismatched_sizes": True}
config = AutoConfig.from_pretrained("./base")
base = AutoModelForSequenceClassification.from_pretrained(name, config=config, **options)
model = PeftModel.from_pretrained(base, ".")  # .merge_and_unload() makes one whole model of it
tokenizer = AutoTokenizer.from_pretrained(".")
inputs = tokenizer("Your text", return_tensors="pt")
logits = model(**inputs).logits[0]
print(model.config.id2label[logits.argmax().item()])
```
"""


# The settings that `workbench predict` and `evaluate` need in order to feed and score the model as in training.
INPUT_SETTINGS = (
    "text", "target", "labels", "prompt", "max_length", "max_target_length", "pooling", "quantize", "precision",
    "stop_tokens", "label_weights", "dpo_beta", "template_date",
)  # fmt: skip


def save_adapter(engine: TrainingEngine, folder: Path) -> None:
    """Every trained weight, under peft's names. peft loads a head, biases and norms along with the adapter."""
    weights = dict(engine.whole_weights(trained_only=True))
    if weights:
        config = copy.copy(engine.model.peft_config["default"])
        config.base_model_name_or_path, config.task_type = engine.cfg.model, "SEQ_CLS"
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


def write_model(
    engine: TrainingEngine,
    tokenizer: Tokenizer,
    build_base: Callable[[Config], Model] | None,
    folder: Path,
    facts: dict[str, Any],
) -> None:
    cfg = engine.cfg
    save_adapter(engine, folder)
    if engine.fabric.is_global_zero:
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(MODEL_CARD, encoding="utf-8")
        inputs = {"format": 2, **JOB, **{key: value for key, value in asdict(cfg).items() if key in INPUT_SETTINGS}}
        inputs["chat_template"] = False  # The template itself is saved with the tokenizer.
        inputs["revisions"], inputs["trust_remote_code"] = cfg.revisions, cfg.trust_remote_code
        inputs["experts"], inputs["generate"] = (False, False)
        inputs["base"] = cfg.model  # The model that training started from.
        inputs["dialect"] = cfg.dialects["train"]
        inputs["columns"] = list(cfg.dialects["train"]["convert"])
        inputs["base_weights"] = facts["base_weights"]
        inputs["saved"] = {"final_step": facts["final_step"], "files": model_file_hashes(folder, [*file_sizes(folder)])}
        (folder / "inputs.json").write_text(json.dumps(inputs, indent=2))
        for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask, and lets only the owner read.
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(folder / "inputs.json", weights)


def save_model(
    engine: TrainingEngine, tokenizer: Tokenizer, build_base: Callable[[Config], Model] | None, facts: dict[str, Any]
) -> None:
    """It is written aside and then renamed, so that a model/ which exists is complete."""
    folder, writes = Path(engine.cfg.out, "model"), engine.fabric.is_global_zero
    draft = fresh_draft(folder) if writes else folder
    try:
        write_model(engine, tokenizer, build_base, draft, facts)
        if writes:
            publish_model(draft, folder)
    finally:
        if writes:
            fresh_draft(folder)  # A draft that failed must give its room back.


def is_final_model(cfg: Config, step: int) -> bool:
    """Whether an earlier attempt, which then failed at something else, has left the model as it would be saved now."""
    with contextlib.suppress(OSError):
        folder = Path(cfg.out, "model")
        saved = saved_facts((folder / "inputs.json").read_bytes())
        return saved.get("final_step") == step and model_file_hashes(folder, [*saved["files"]]) == saved["files"]
    return False


def note_on_other_files(cfg: Config) -> str:
    folder, own = Path(cfg.out, "model"), {"inputs.json"}
    with contextlib.suppress(OSError):
        own.update(saved_facts((folder / "inputs.json").read_bytes()).get("files", ()))
    others = sorted(name for name in file_sizes(folder) if name not in own and not name.startswith("."))
    if not others:
        return ""
    names = ", ".join(others[:5]) + f" and {len(others) - 5:,} more" * (len(others) > 5)
    return f"model/ has new weights. These files, which were added or changed there earlier, are kept: {names}."


# --- The peak speed of GPUs -----------------------------------------------------------------------


# Dense 16-bit TFLOPS with fp32 accumulation. The first name that matches counts.
PEAK_TFLOPS = {
    "B200": 2250, "H[128]00.*NVL": 835, "H[18]00.*PCIe": 756, "G?H[128]00": 989, "A[18]00": 312, "A10": 125,
    "L40S": 362, "L4": 121, "V100S": 130, "V100.*PCIe": 112, "V100": 125, "T4": 65, "RTX.4090(?! [A-Z])": 165,
    "RTX.3090(?! [A-Z])": 71,
}  # fmt: skip


def peak_tflops(device_name: str) -> int | None:
    found = (peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name, re.IGNORECASE))
    peak, sevenths = next(found, None), re.search(r"MIG (?:\d+c\.)?(\d)g\.", device_name)
    return peak * int(sevenths[1]) // 7 if peak and sevenths else peak


# --- The one object that the job talks to ---------------------------------------------------------


CHECKPOINT_SECONDS = 1800  # The time between checkpoints, where checkpoint_every is unset.


class Runtime(Validator):
    """Every rank has one, and all ranks must call its methods in the same order. Only `log` is exempt."""

    def __init__(self, cfg: Config, fabric: Fabric, events: EventLog, flags: set[str]) -> None:
        super().__init__(cfg, fabric, events)
        self._flags, self._profiler = flags, Profiler(events)
        self._engine: Strategy
        self._step: Step | None = None
        self._stopping = self._has_trained = False
        self._base_hashes: dict[str, str] = {}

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
            rows, validation = self._splits = read_splits(self.cfg)
        wanted = self._flags & {"eval_every", "validation_share"}
        if not validation and (idle := [name for name, value in asdict(self.cfg).items() if value and name in wanted]):
            raise ValueError(f"There are no validation rows, so {idle[-1]} has no effect. Raise validation_share.")
        self._events.phase("Tokenizing")
        return rows, validation

    def load_model(self, build: Callable[[Config], Model]) -> Model:
        self._events.phase("Downloading and loading the model")
        self._check_base()
        self.model = load_weights(self.cfg, self.fabric, build)
        return self.model

    def _check_base(self) -> None:
        """Against the newest checkpoint, and at a later call against what was loaded."""
        refusal = ""
        if self.fabric.is_global_zero:
            saved = states[0].get("base_weights", {}) if (states := whole_checkpoints(self.cfg)) else {}
            then, self._base_hashes = self._base_hashes or saved, base_hashes(self.cfg)
            refusal = other_base(self.cfg, then, self._base_hashes)
        if refusal := self.fabric.broadcast(refusal):
            raise ValueError(refusal)

    def distribute(self, make_optimizer: OptimizerBuilder, groups: list[Group]) -> None:
        """Place the model on the devices. The optimizer gets the groups' fp32 master weights, or their shards."""
        cfg, model = self.cfg, self.model
        self._flop_counter = FlopCounter(model)
        self._sizes = {"parameters": model.num_parameters(), "trainable_parameters": model.num_parameters(True)}
        self._events.phase("Placing the model on the devices")
        self._engine = Strategy(cfg, self.fabric, model, make_optimizer, named_groups(model, groups))

    def steps(
        self, examples: Dataset, validation: Dataset | None, scorer: Callable[[Self, Dataset], tuple[Metrics, Columns]]
    ) -> Iterator[Step]:
        """The steps that are left. In fp16, one that overflows comes again at half the loss scale, with its rows."""
        cfg = self.cfg
        self._validation, self._score = validation, partial(scorer, self)
        self._steps_per_epoch = math.ceil(len(examples) / cfg.batch_size)
        self._total_steps = cfg.max_steps or cfg.first_step + cfg.epochs * self._steps_per_epoch
        hashes = fingerprint(examples, validation), hash_all_rows(examples, validation)
        progress = self._progress = restore_checkpoint(self._engine, self._events, *hashes)
        is_partly_frozen = self._sizes["trainable_parameters"] < self._sizes["parameters"]
        progress.base_weights = self._base_hashes if is_partly_frozen else {}
        if self._total_steps <= progress.forked_at:
            raise ValueError(f"There is nothing left to train after step {progress.step}. Raise max_steps or epochs.")
        self._start(len(examples))
        self._warn_of_long_warmup()
        self._keep_rows(examples)
        if cfg.eval_at_start and validation and progress.step == progress.forked_at:
            self._validate_before_training()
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
            raise ValueError(f"The loss has the shape {tuple(losses.shape)}. {ONE_FOR_EACH_ROW}")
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
        self._progress.seconds = time.monotonic() - self._began
        wait_for_checkpoint()
        if not self._stopping:
            keep_last_step(self._engine, self._events, self._progress, self._sizes, before_model=True)
        kept: dict[str, list[int]] = {}
        writer = ResultWriter(self._engine, self._events, self._progress, self._stopping)
        self._save_model(writer, build_base)
        if self._validation and not self._stopping:
            if not self._results:
                self._events.phase("Validating")
                self._validate()
                self._keep_results("after", **kept)
            assert self._results
            if note := lack_of_skill(self.cfg, "validation", self._validation, self._results[1]):
                self._events.note(note)
        if not self._stopping:
            keep_last_step(self._engine, self._events, self._progress, self._sizes, before_model=False)
        ending = {"status": "stopped"} if self._stopping else {"status": "finished", "reason": self._progress.reason}
        self._events.emit("end", step=self._progress.step, **ending)
        if not self._stopping:
            writer.clean_up()

    def _save_model(self, writer: ResultWriter, build_base: Callable[[Config], Model] | None) -> None:
        cfg, is_first = self.cfg, self.fabric.is_global_zero
        self._events.phase("Saving the model")
        if not self.fabric.broadcast(is_first and not self._has_trained and is_final_model(cfg, self._progress.step)):
            facts = {"base_weights": self._base_hashes, "final_step": None if self._stopping else self._progress.step}
            writer.write("The model", partial(save_model, self._engine, self.tokenizer, build_base, facts))
        if is_first and (note := note_on_other_files(cfg)):
            self._events.note(note)

    def _warn_of_long_warmup(self) -> None:
        settings = asdict(self.cfg)  # An edited script may have neither key.
        warmup, steps = settings.get("warmup", 0), self._total_steps - settings.get("schedule_start", 0)
        if warmup > steps:
            self._events.note(
                f"The warm-up of {warmup:,.0f} steps is longer than the run's {steps:,}, so the learning rate reaches "
                f"only {steps / warmup:.0%} of learning_rate. Lower warmup, which below 1 is a share of all steps."
            )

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
            compiled=False,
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
        self._has_trained = True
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

    def _validate_before_training(self) -> None:
        """It stays out of the history, from which the best validations are chosen, and off the time limit's clock."""
        self._events.phase("Validating before training")
        began = time.monotonic()
        self._report_validation("before")
        self._results = None
        self._began += time.monotonic() - began

    def _validate_if_due(self) -> None:
        cfg, progress, step = self.cfg, self._progress, self._progress.step
        since = step % cfg.eval_every if cfg.eval_every else (step - cfg.first_step) % self._steps_per_epoch
        due = not since or step == self._total_steps or progress.reason
        if self._validation and due and step > progress.forked_at and step not in progress.history:
            self._profiler.finish()
            self._events.phase("Validating")
            progress.history[step] = self._report_validation("after")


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


# --- The command line -----------------------------------------------------------------------------


# The values that this script has the code for. Any other would silently do nothing.
CHOICES = {"precision": ["fp32"], "schedule": ["linear", "cosine", "constant"]}
BOUNDS: dict[str, dict[str, float]] = {
    "dropout": {"ge": 0, "lt": 1},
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
    "first_step": {"ge": 0},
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


# --- Connecting the ranks, and testing their links before anything depends on them ----------------


LEAST_LINK_SECONDS = 60
LINK_FIXES = (
    "Between one machine's GPUs, set NCCL_P2P_DISABLE=1, and if that is not enough NCCL_SHM_DISABLE=1. Between nodes, "
    "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins them, open the firewall between them, "
    "and try NCCL_IB_DISABLE=1. NCCL_DEBUG=INFO shows what NCCL chose."
)


class LinkError(RuntimeError):
    """The ranks are all there, but cannot exchange data."""


def collective_timeout(cfg: Config) -> timedelta:
    """The others wait while rank 0 downloads and tokenizes. Once training starts, the watchdog comes first."""
    return timedelta(hours=2, seconds=cfg.hang_timeout)


def address_towards(host: str) -> str:
    """This node's own address on its route to the host, or "" if that is on loopback. No packet is sent."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return "" if ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback else own
    return ""


def choose_gloo_interface(addresses: list[str], rank: int) -> None:
    """gloo listens where the host's name points. On Debian and Ubuntu that is 127.0.1.1, which no other node reaches.

    Each address is that of a rank towards node 0, which may know itself only by that same name.
    """
    with suppress(OSError):  # gloo takes loopback for a name that does not resolve, too.
        if address_towards(socket.gethostname()):
            return
    if reachable := next(filter(None, addresses), ""):
        own = addresses[rank] or address_towards(reachable)
        for name, assigned in psutil.net_if_addrs().items():
            if own in (one.address.partition("%")[0] for one in assigned):
                os.environ["GLOO_SOCKET_IFNAME"] = name


@contextmanager
def watching_links(seconds: float) -> Iterator[None]:
    """A stuck collective cannot be interrupted, so another thread reports it and ends the process."""

    def give_up() -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        error = f"LinkError: All ranks have started, but could not exchange data in {seconds:g} seconds. {LINK_FIXES}"
        slow = "If the links are only slow to start, raise hang_timeout."
        os.write(2, f"Traceback (most recent call last):\n{stack}{error} {slow}\n\n".encode())
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    faulthandler.dump_traceback_later(seconds + 30, exit=True, file=2)  # This needs no interpreter's lock.
    try:
        yield
    except RuntimeError as error:
        raise LinkError(f"The ranks could not exchange data. {LINK_FIXES}\n{error}") from error
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


class LinkTestingStrategy(DDPStrategy):
    """The clock starts once every rank has arrived, so one that is slow to start is not taken for a broken link."""

    def __init__(self, cfg: Config, **options: Any) -> None:
        super().__init__(timeout=collective_timeout(cfg), **options)
        self.cfg = cfg

    def setup_environment(self) -> None:
        rank, world = self.node_rank * self.num_processes + self.local_rank, self.num_nodes * self.num_processes
        if world == 1:
            super().setup_environment()
            return
        devices = dict.fromkeys([torch.device("cpu"), self.root_device])
        # NCCL sends small and large messages in different ways. Making these also starts CUDA, which can be slow.
        messages = [torch.full([size], rank + 1.0, device=device) for device in devices for size in (1, 2**18)]
        if dist.is_initialized():  # An earlier script has run in these processes.
            dist.all_reduce(torch.zeros(1))
        else:
            self.meet(rank, world)
        with watching_links(max(self.cfg.hang_timeout / 15, LEAST_LINK_SECONDS)):
            super().setup_environment()
            for message in messages:
                dist.all_reduce(message)
                if not message.eq(world * (world + 1) / 2).all():
                    raise RuntimeError(f"A sum over the ranks came out wrong on {message.device}.")

    def meet(self, rank: int, world: int) -> None:
        """Wait for all ranks at the launcher's store, which needs no link between them."""
        # Without torchrun, rank 0 serves the store for as long as this lives.
        self.store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=collective_timeout(self.cfg)))
        keys = [f"arrived-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{other}" for other in range(world)]
        self.store.set(keys[rank], address_towards(os.environ["MASTER_ADDR"]))
        addresses = [address.decode() for address in self.store.multi_get(keys)]
        if self.num_nodes > 1 and not os.environ.get("GLOO_SOCKET_IFNAME"):
            choose_gloo_interface(addresses, rank)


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
    strategy = LinkTestingStrategy(
        cfg,
        parallel_devices=[torch.device("cuda", index) if gpus else torch.device("cpu") for index in indices],
        process_group_backend="cpu:gloo,cuda:nccl" if gpus else "gloo",
        **ddp_options,
    )
    # It is named outright, or Fabric would take a notebook inside a Slurm allocation for a job that Slurm has launched.
    cluster = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    fabric = Fabric(accelerator="cuda" if gpus else "cpu", strategy=strategy, num_nodes=nodes, plugins=cluster)
    fabric.launch()
    return fabric


# --- Finding the newest checkpoint that is undamaged, before a run resumes ------------------------


def is_intact(folder: Path, state: State, name: str) -> bool:
    """Without a checksum, as from an earlier release, only the file's header can be checked."""
    with suppress(OSError, SafetensorError, UnicodeError):
        if name in state.get("checksums", {}):
            return file_checksum(folder / name) == state["checksums"][name]
        if not name.endswith(".safetensors"):
            return True
        stored = set(safe_open(folder / name, "pt").keys())
        entries = {weight: entry for weight, entry in state["weights"].items() if entry["file"] == name}
        described = {entry.get("key", f"{weight}/weight") for weight, entry in entries.items()}
        for weight, entry in entries.items():
            moments = entry.get("state", {key: {} for key in ("exp_avg", "exp_avg_sq") if entry["updates"]})
            described |= {f"{weight}/{key}" for key, about in moments.items() if isinstance(about, dict)}
        return described <= stored
    return False


def damaged_files(folder: Path, state: State) -> list[str]:
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda name: is_intact(folder, state, name), state["files"])
        return [name for name, intact in zip(state["files"], verdicts, strict=True) if not intact]


class Recovery:
    """Rank 0's search. Nothing is moved until it has a checkpoint, so that a refusal stays one."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.faults = cfg, list[str]()
        self.state: State = {}
        self.damaged: list[int] = []  # The steps in the run's folder that were passed over.
        self.last_resort: State = {}  # Only its best/ is damaged, which training does not need.
        self.renamed: list[str] = []
        for found in stored_checkpoints(cfg):
            folder = checkpoint_folder(cfg, found.step)
            files = [] if found.fault else damaged_files(folder, found.state)
            if not found.fault and not files:
                self.state = found.state
                break
            if files and all(name.startswith("best/") for name in files):
                self.last_resort = self.last_resort or found.state
            self.damaged.append(found.step)
            self.faults.append(f"In {folder}, {found.fault or f'{files[0]} is damaged'}.")

    @property
    def step(self) -> int:
        return self.state.get("step", 0)

    def set_aside(self) -> None:
        """Under another name they are never pruned, nor in the way when training reaches their steps again."""
        for folder in (checkpoint_folder(self.cfg, step) for step in self.damaged):
            name = next(name for name in numbered(f"{folder.name}.damaged") if not folder.with_name(name).exists())
            self.renamed.append(folder.rename(folder.with_name(name)).name)
        self.damaged.clear()

    def bring(self, state: State, source: str, copy_files: Callable[[Path], object]) -> bool:
        """Takes a checkpoint from elsewhere, if it arrives undamaged."""
        folder = checkpoint_folder(self.cfg, state["step"])
        draft, own = folder.with_suffix(".partial"), ["state.json", *state["files"]]
        leftovers = [f"{draft.name}/{name}" for name in own]
        remove_files(folder.parent, leftovers)
        draft.mkdir(parents=True, exist_ok=True)
        try:
            copy_files(draft)
            if files := damaged_files(draft, state):
                self.faults.append(f"In {source}, {files[0]} is damaged.")
                return False
            (draft / "state.json").write_text(json.dumps(state, indent=1))
            self.set_aside()
            publish(draft, folder)
        finally:
            remove_files(folder.parent, leftovers)
        self.state = state
        return True

    def take_rescued(self, identity: Identity) -> None:
        """The checkpoint that a full disk sent to the temporary folder. Anyone may write there, so it must be ours."""
        rescue = rescue_folder(identity)
        if not rescue.exists() or rescue.lstat().st_uid != os.getuid():
            return
        found = next((one for one in checkpoints_in(rescue) if not one.fault), None)
        if found and found.step > self.step:
            source = rescue / "checkpoints" / f"step-{found.step}"
            if self.bring(found.state, str(source), lambda draft: link_files(source, draft, found.state["files"])):
                shutil.rmtree(rescue)

    def conclude(self, is_fork: bool) -> list[str]:
        """Returns what the user is to be told."""
        if not self.state and self.last_resort:
            self.state = self.last_resort
            self.damaged = [step for step in self.damaged if step > self.step]
        faults = " ".join(self.faults)
        if faults and not self.state:
            anew = "fork its parent again, from another step" if is_fork else "launch the job anew, as another run"
            raise SystemExit(f"No checkpoint of this run is undamaged. {faults} Restore one from a backup, or {anew}.")
        self.set_aside()
        for name in by_step_folder(file_sizes(Path(self.cfg.out, "checkpoints"))):
            if name[5:].isdecimal() and int(name[5:]) > self.step:
                folder = Path(self.cfg.out, "checkpoints", name)
                raise SystemExit(f"{folder} is not this run's checkpoint, and is in the way of one. Move it away.")
        kept = f" What is damaged is kept in checkpoints/, as {', '.join(self.renamed)}." * bool(self.renamed)
        return [f"{faults} The run goes on from step {self.step}.{kept}"] * bool(faults)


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


def files_in_the_way(cfg: Config, log: bytes, has_started: bool) -> Iterator[str]:
    """Other files may share the run's folder, and even its subfolders."""
    out, identity = Path(cfg.out), identity_in(Path(cfg.out))
    if log and not identity and not is_event_log(log):
        yield "events.jsonl"
    if not identity and (out / IDENTITY).exists():
        yield IDENTITY
    names = {"error.txt", *numbered_files(out, "stacks/rank-*.txt")} - set(failure_files(out))
    if not has_started:
        names |= {"model", *result_files(cfg)}
    if (out / "model").is_symlink() or not (out / "model" / "inputs.json").exists():
        names.add("model")
    yield from (name for name in sorted(names) if os.path.lexists(out / name))
    folders = {"checkpoints", *(name.partition("/")[0] for name in result_files(cfg) if "/" in name)}
    yield from (name for name in sorted(folders - {"validation"}) if (out / name).is_file())


def leave_if_finished(cfg: Config, log: bytes, where: str) -> None:
    if has_finished(log):
        require_same_job(cfg, identity_in(Path(cfg.out)), where, with_data=True)
        for state in whole_checkpoints(cfg)[:1]:
            require_same_settings(cfg, state)
        print(f"The run in {where} has already finished, and its model is in {Path(cfg.out, 'model')}.")
        print("Nothing was trained now. To go on from it, use `workbench fork`.")
        raise SystemExit(0)


def check_run(cfg: Config, events: BinaryIO) -> int:
    """Returns the number of steps done so far."""
    lock_run(cfg, events)
    out, path = Path(cfg.out), Path(events.name)
    log, identity, has_checkpoints = path.read_bytes(), identity_in(out), any(stored_checkpoints(cfg))
    for name in files_in_the_way(cfg, log, START_EVENT in log or bool(identity and has_checkpoints)):
        raise SystemExit(f"This run would replace {out / name}. Move that away, or choose another folder with --out.")
    if (START_EVENT in log or has_checkpoints) and not cfg.resume:
        raise SystemExit(f"{cfg.out} already holds a run. Go on with --resume, or choose another folder with --out.")
    leave_if_finished(cfg, log, cfg.out)
    if log[-1:] not in b"\n":
        events.write(b"\n")  # A kill has cut the last line short.
    recovery = Recovery(cfg)
    if identity:
        recovery.take_rescued(identity)
    is_fork = bool(cfg.first_step) or path.with_name(PARENT_EVENTS).exists()
    notes = recovery.conclude(is_fork)
    if recovery.state:
        require_same_settings(cfg, recovery.state)
    elif is_fork:
        raise SystemExit(f"This run is a fork, and {cfg.out} has no checkpoint to go on from. Fork its parent again.")
    elif b'"event": "step"' in path.read_bytes():
        notes.append("The run has no checkpoint, so it trains from step 0 again.")
    write_identity(out, (identity or new_identity()) | {"settings": job_settings(cfg)})
    for note in notes:
        print(note, flush=True)
        events.write(json.dumps({"event": "note", "time": time.time(), "message": note}).encode() + b"\n")
    return recovery.step


def with_own_origin(cfg: Config) -> Config:
    """A fork that resumes from its copy has the model that it started from in its new folder."""
    ends = {name: within_origin(value) for name, value in asdict(cfg).items()}
    moved: dict[str, Any] = {name: str(Path(cfg.out, end).resolve()) for name, end in ends.items() if end}
    return replace(cfg, **{name: path for name, path in moved.items() if Path(path).is_dir()})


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
        step = open_run(cfg, fabric, held)
        cfg = hold_folder(cfg)
        events = EventLog(cfg, fabric, step)
        watchdog = Watchdog(cfg, fabric, events)
        try:
            job(Runtime(with_own_origin(cfg), fabric, events, flags))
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
