# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "datasets>=4,<6",
#     "fsspec",
#     "lightning>=2.6,<3",
#     "numpy",
#     "nvidia-ml-py",
#     "psutil",
#     "pyarrow",
#     "safetensors",
#     "torch>=2.11,<3",
#     "transformers>=5.17,<6",
# ]
# ///

# mypy: disable-error-code="import-untyped"
"""Train a causal language model with DDP in fp32.

    python train.py --out DIR
    torchrun --nproc-per-node 1 train.py --out DIR

SIGTERM, SIGUSR1 or Ctrl-C ends training after the current step, with a checkpoint and the model.
SIGUSR2 saves a checkpoint and goes on. With --resume, a run goes on from its newest checkpoint.
`touch DIR/profile-requested` traces the next steps.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import ctypes
import faulthandler
import hashlib
import itertools
import json
import math
import os
import platform
import re
import shutil
import signal
import sys
import threading
import time
import traceback
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from threading import Event
from typing import IO, Any, BinaryIO

import numpy as np
import psutil
import pyarrow as pa
import torch
import torch.distributed as dist
from datasets import Dataset
from fsspec import open as open_url
from fsspec import url_to_fs
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ByT5Tokenizer,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Config:
    out: str = "output"  # The folder for events, the model and predictions.
    resume: bool = False  # Go on from the newest checkpoint, if there is one.
    model: str = "@FOLDER@/bases/gpt2"  # A hub name or a folder.
    # Changes to the model's config, such as n_layer = 4.
    model_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False  # Run Python code that comes with the model.
    dropout: float = 0.0  # Replaces every dropout rate of the model.
    # A file, folder, URL or hub data set (name:subset@split), or two line-aligned text files.
    train: str | list[str] = "@FOLDER@/data/reviews.csv"
    validation_share: float = 0.25  # The share held out when there is no validation data; 0 for none.
    # How each file is read.
    dialects: dict[str, Any] = field(
        default_factory=lambda: {
            "train": {"reader": "csv", "separator": ",", "quoting": True, "convert": {"review": "text"}},
        }
    )
    # One column, or two for a pair; dotted for nested ones.
    text: list[str] = field(default_factory=lambda: ["review"])
    prompt: str = ""  # A prefix for the text, or a template with {column} in it.
    max_length: int = 32  # Tokens a row; longer rows are cut.
    max_rows: int | None = None  # Keep only the first training rows.
    precision: str = "fp32"  # The arithmetic's format.
    devices: int | list[int] = 1  # A count a node, or a list of GPU indices.
    nodes: int = 1  # Machines that train together, each with the same devices.
    micro_batch_size: int = 4  # Rows a device takes in one pass.
    fixed_length: bool = False  # Give every pass one shape, so that it is compiled only for that.
    length_multiple: int = 1  # Pad a pass to a multiple of this many tokens, as fused attention prefers.
    batch_size: int = 4  # Rows an optimizer step, over all devices.
    learning_rate: float = 0.01  # AdamW's peak rate.
    schedule: str = "linear"  # How the rate falls after the warm-up.
    warmup: float = 0.05  # Below 1, a share of all steps; else a number of steps.
    weight_decay: float = 0.01  # Applied to matrices, not to biases or norms.
    adam_beta1: float = 0.9  # The decay of the gradient's mean.
    adam_beta2: float = 0.999  # The decay of the gradient's square.
    adam_epsilon: float = 1e-08  # Keeps the update's divisor above zero.
    clip: float = 1.0  # The largest gradient norm; 0 for no clipping.
    seed: int = 0  # Settles new weights, the rows' order and dropout.
    epochs: int = 1  # Passes over the training rows.
    max_steps: int | None = 20  # Train for exactly this many steps, in place of epochs.
    time_limit: float | None = None  # End training after this many seconds.
    checkpoint_every: int | None = None  # Steps between checkpoints.
    keep_checkpoints: int = 2  # How many of the newest checkpoints stay.
    hang_timeout: float = 1800.0  # Fail the run after this many seconds with no progress.
    eval_every: int | None = 4  # Steps between validations.
    metric: str = "loss"  # The validation score behind keep_best and patience.
    keep_best: int = 1  # Make the model from this many best validations; 0 takes the last step.
    average: str = "best"  # Of those kept: the best, their mean, or the mean of those that help.


CHOICES = {"precision": ["fp32"]}


def parse_flags() -> Config:
    """Every setting is also a flag. Numbers, lists and tables are given as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in asdict(Config()).items():
        kind = str if isinstance(default, str) or name.endswith("path") else json.loads
        bare: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(default, bool) else {}
        parser.add_argument("--" + name.replace("_", "-"), type=kind, default=default, **bare)
    values = vars(parser.parse_args())
    for name, choices in CHOICES.items():
        if values[name] not in choices:
            parser.error(f"This script has the code for {name} {' or '.join(choices)} only. Export it anew for others.")
    return Config(**values)


Model = Any  # Any transformers model: they share conventions, not a typed interface.
Tokenizer = Any
Columns = dict[str, list[Any]]
Batch = dict[str, Tensor]
Work = Callable[[Model, Batch], Tensor]


# Of the weights that the model runs on. In fp8 they are narrowed further for each product.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


IGNORE = -100  # The label of a token that is not trained on.
HEAD = r"\b(classifier|pre_classifier|classification_head|score)\."


# --- Reading the data -----------------------------------------------------------------------------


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


def as_text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes):
        raise ValueError("there is no value" if value is None else f"{value!r:.60} is not a text")
    return unicodedata.normalize("NFC", str(value))


READERS: dict[str, Callable[[Any, Dialect], Records]] = {
    "csv": read_csv,
}


CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "text": as_text,
}


def follow_keys(value: Any, keys: list[Any]) -> Any:
    try:
        for key in keys:
            value = value[key] if isinstance(value, dict | list) else None
    except (LookupError, TypeError):
        return None
    return value


def convert_records(location: str | list[str], dialect: Dialect) -> Iterator[dict[str, Any]]:
    keys, unlabelled = dialect.get("keys", {}), dialect.get("drop_unlabelled")
    for place, record in READERS[dialect["reader"]](location, dialect):
        row = {}
        for column, kind in dialect["convert"].items():
            try:
                row[column] = CONVERTERS[kind](follow_keys(record, keys.get(column, [column])))
            except ValueError as error:
                raise ValueError(f"{place}, column {column!r}: {error}") from None
        if row.get(unlabelled) != "-1":
            yield row


def read_rows(location: str | list[str], dialect: dict[str, Any], limit: int | None = None) -> Dataset:
    """The first `limit` rows, or all. They are cached on disk until a file or the dialect changes."""

    def generate(stamps: str) -> Iterator[dict[str, Any]]:  # The stamps are here for the cache's key alone.
        yield from islice(convert_records(location, dialect), limit)

    files = [list_files(part, dialect) for part in ([location] if isinstance(location, str) else location)]
    return Dataset.from_generator(generate, gen_kwargs={"stamps": repr(files)})


# --- From rows to tokens --------------------------------------------------------------------------


def opening(tokenizer: Tokenizer) -> list[int]:
    """The start token, for a tokenizer that puts one before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def fill_prompt(cfg: Config, rows: Columns) -> list[list[str]]:
    """The text columns, with the prompt before the first."""
    prefix = cfg.prompt + " " if cfg.prompt[-1:].strip() else cfg.prompt
    return [[prefix + text for text in rows[cfg.text[0]]], *(rows[name] for name in cfg.text[1:])]


def passages(rows: Columns, cfg: Config, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """A row is a passage, whatever its length."""
    return tokenizer(*fill_prompt(cfg, rows), add_special_tokens=False, verbose=False).input_ids


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    start, end = opening(tokenizer), [tokenizer.eos_token_id]
    inputs = [(start + ids + end)[: cfg.max_length] for ids in passages(rows, cfg, tokenizer, cfg.max_length)]
    labels = [[IGNORE, *ids[1:]] for ids in inputs]  # Nothing precedes the first token, so it cannot be predicted.
    return {"input_ids": inputs, "labels": labels, "targets": [len(ids) - 1 for ids in inputs]}


def open_tokenizer(cfg: Config) -> Tokenizer:
    """One token a byte of UTF-8, which needs no files."""
    return ByT5Tokenizer()


def build_tokenizer(cfg: Config) -> Tokenizer:
    return open_tokenizer(cfg)


def rows_at_once(rows: Dataset) -> int:
    """About half a million characters. Running text ends each such piece with a short row, so they must be long."""
    sample = rows[:1000]
    return min(max(2**19 * min(len(rows), 1000) // len(ascii(sample)), 1), 2**15)


def encode_all(cfg: Config, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    arguments, size = {"cfg": replace(cfg, out=""), "tokenizer": tokenizer}, rows_at_once(rows)
    return rows.map(encode, batched=True, batch_size=size, fn_kwargs=arguments, remove_columns=rows.column_names)


def tokenize(cfg: Config, fabric: Fabric, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    """One process a node fills the cache, and the others then read it."""
    with fabric.rank_zero_first(local=True):
        return encode_all(cfg, tokenizer, rows)


def load_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    """The training rows, and a seeded share of them held out for validation."""
    rows = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    if held := int(len(rows) * cfg.validation_share):
        parts = rows.train_test_split(test_size=held, seed=cfg.seed)
        return parts["train"], parts["test"]
    return rows, None


# --- The model, and which of its weights train ----------------------------------------------------


def set_dropout(cfg: Config, config: Any) -> None:
    for name, value in config.to_dict().items():
        if re.search("dropout|pdrop", name) and not isinstance(value, bool | str | list):
            setattr(config, name, cfg.dropout)


def build_config(cfg: Config, settings: dict[str, Any]) -> Any:
    """Changes go in before the config is made, so that the values derived from them follow."""
    config = AutoConfig.for_model(**settings | cfg.model_overrides)
    set_dropout(cfg, config)
    return config


def load_weights(cfg: Config, **options: Any) -> Model:
    config = build_config(cfg, PreTrainedConfig.get_config_dict(cfg.model)[0])
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True, **options}
    model, report = AutoModel.from_pretrained(cfg.model, config=config, **options)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lost := sorted(name for name in new if re.search(r"\.\d+\.|embed|shared|wte|wpe", name)):
        raise ValueError(f"{cfg.model} has no weights that fit {lost[0]}. Drop the config changes, or use init=random.")
    return model


def build_model(cfg: Config, **options: Any) -> Model:
    torch.manual_seed(cfg.seed)
    return load_weights(cfg, **options)


def find_blocks(model: Model) -> dict[str, nn.Module]:
    """The repeated layers: the members of the outermost numbered lists."""
    return {name: module for name, module in model.named_modules() if re.fullmatch(r"((?!\d)\w+\.)+\d+", name)}


def narrow_tables(model: Model, dtype: torch.dtype) -> None:
    """They join the activations, and must be of their type. Rotary angles and the logits' bias stay in fp32."""
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and buffer.ndim > 1 and not re.search("rotary|logits_bias", name):
            buffer.data = buffer.data.to(dtype)


# --- The loss -------------------------------------------------------------------------------------


def token_losses(model: Model, labels: Tensor, **inputs: Tensor) -> Tensor:
    logits = model(**inputs, use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels)


AutoModel: Any = AutoModelForCausalLM


def row_losses(model: Model, batch: Batch) -> Tensor:
    """Padding comes last, where no real token looks, so there is no mask and the fastest attention kernel runs."""
    following = pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
    return token_losses(model, following, input_ids=batch["input_ids"]).sum(1)


# --- Sharing the work among the devices -----------------------------------------------------------


def keep_freed_memory() -> None:
    """glibc would return each pass's activations to the system, and the next pass would fault every page in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at the most that it would rise to by itself.
        ctypes.CDLL(None).mallopt(-1, 2**29)  # M_TRIM_THRESHOLD


def start_processes(cfg: Config) -> Fabric:
    """One process a device. Under torchrun they exist already, and its counts win over cfg.devices."""
    # Segments that can grow waste little to fragmentation. The setting is read at the first allocation.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    indices = list(range(cfg.devices)) if isinstance(cfg.devices, int) else cfg.devices
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", len(indices)))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    if nodes != cfg.nodes and not TorchElasticEnvironment.detect():
        raise SystemExit(f"This job is for {cfg.nodes} nodes. Start torchrun on each (see --help), or pass --nodes 1.")
    if nodes < cfg.nodes:
        print(f"This job is for {cfg.nodes} nodes, but torchrun has {nodes}. The result will be the same.", flush=True)
    indices = indices if len(indices) == per_node else list(range(per_node))
    gpus = torch.cuda.device_count()
    if not gpus:
        keep_freed_memory()
    if gpus and max(indices) >= gpus:
        raise SystemExit(f"GPUs {indices} are wanted, but there are only {gpus}. Lower --devices or --nproc-per-node.")
    if cfg.batch_size % (nodes * per_node):
        raise SystemExit(f"--batch-size must be a multiple of the {nodes * per_node} devices, not {cfg.batch_size}.")
    # NCCL refuses two processes on one card. Plain "gloo" will not do there: DeepSpeed then passes tensors through the
    # CPU, and in ZeRO-3 copies each rank's own gradient back over the summed one.
    backend = f"cpu:gloo,cuda:{'nccl' if len(set(indices)) == per_node else 'gloo'}" if gpus else "gloo"
    strategy = DDPStrategy(
        parallel_devices=[torch.device("cuda", index) if gpus else torch.device("cpu") for index in indices],
        process_group_backend=backend,
        # The others wait while rank 0 downloads and tokenizes. Once training starts, the watchdog comes first.
        timeout=timedelta(hours=2, seconds=cfg.hang_timeout),
        find_unused_parameters=True,  # Some architectures hold weights that a task never uses.
        broadcast_buffers=False,
    )
    # Named outright, or Fabric would take a notebook inside a Slurm allocation for a job that Slurm has launched.
    cluster = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    fabric = Fabric(accelerator="cuda" if gpus else "cpu", strategy=strategy, num_nodes=nodes, plugins=cluster)
    fabric.launch()
    return fabric


heartbeat = Event()  # Set by whatever makes progress, and cleared by the watchdog.


def load_model(cfg: Config, fabric: Fabric) -> Model:
    with fabric.rank_zero_first(local=True):  # One download a node.
        return build_model(cfg)


class Root(nn.Module):
    """Runs any function of the model inside one `forward`, which is where a strategy syncs and gathers weights."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, batch: Batch) -> Tensor:
        return work(self.model, batch)


class Engine:
    """The model on its devices."""

    weights: dict[str, Any]

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        self.cfg, self.fabric, self.model = cfg, fabric, model
        self.module: Any = Root(model).train()  # from_pretrained leaves dropout off.
        narrow_tables(model, DTYPES[cfg.precision])
        share = cfg.batch_size // fabric.world_size
        self.rows = max(rows for rows in range(1, cfg.micro_batch_size + 1) if share % rows == 0)
        self.passes = share // self.rows

    def trained(self) -> Iterator[str]:
        return (name for name, weight in self.weights.items() if weight.requires_grad)

    def master(self, name: str) -> Tensor:
        """The tensor through which the optimizer updates this weight."""
        return self.weights[name]

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked by rank."""
        if self.fabric.world_size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor.contiguous()) for _ in range(self.fabric.world_size)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)


MOMENTS = ("exp_avg", "exp_avg_sq")


def group_weights(cfg: Config, model: Model) -> list[dict[str, Any]]:
    """The trained weights' names, grouped by their settings. Biases and norms do not decay."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    scales = dict.fromkeys(trained, 1.0)
    groups = defaultdict(list)
    for name, weight in trained.items():
        groups[scales[name], cfg.weight_decay if weight.squeeze().ndim > 1 else 0.0].append(name)
    return [{"names": names, "scale": scale, "weight_decay": decay} for (scale, decay), names in groups.items()]


def build_optimizer(cfg: Config, groups: list[dict[str, Any]], weights: dict[str, Tensor]) -> torch.optim.AdamW:
    groups = [group | {"params": [weights[name] for name in group["names"]]} for group in groups]
    return torch.optim.AdamW(groups, betas=(cfg.adam_beta1, cfg.adam_beta2), eps=cfg.adam_epsilon, fused=True)


def set_updates(optimizer: torch.optim.AdamW, master: Tensor, updates: int) -> None:
    """AdamW makes a weight's state only at its first update, so a resumed run must make it here."""
    if updates:
        state = optimizer.state[master]
        state |= {moment: torch.zeros_like(master) for moment in MOMENTS if moment not in state}
        state["step"] = torch.tensor(float(updates), device=master.device)


def learning_rate(cfg: Config, step: int, total_steps: int) -> float:
    """Steps count from 1, and neither the first nor the last has a rate of zero."""
    warmup = math.ceil(cfg.warmup * total_steps if cfg.warmup < 1 else cfg.warmup)
    if step <= warmup:
        return cfg.learning_rate * step / warmup
    done = (step - 1 - warmup) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return cfg.learning_rate * factors[cfg.schedule]


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum().sqrt()


def set_clipping(cfg: Config, optimizer: Any, norm: Tensor, scale: float = 1) -> Tensor:
    """The gradients and `norm` are `scale` times too large. Returns the true norm; an overflow makes no update.

    Fused AdamW divides and skips by itself, so the host need not wait to learn the norm.
    """
    norm = norm / scale
    excess = ((norm + 1e-6) / cfg.clip).clamp(min=1) if cfg.clip else torch.ones_like(norm)
    optimizer.grad_scale, optimizer.found_inf = excess * scale, (~norm.isfinite()).float()
    return norm


class Trainer(Engine):
    """DDP: every device holds the whole model, and they average their gradients."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        self.synced = fabric.world_size > 1
        self.module = fabric.setup_module(self.module) if self.synced else self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.optimizer = build_optimizer(cfg, group_weights(cfg, model), self.weights)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        with self.fabric.no_backward_sync(self.module, enabled=not last) if self.synced else torch.enable_grad():
            loss = self.module(loss_of, batch)
            loss.backward()
        return loss.detach()

    def step(self) -> float:
        norm = total_norm([weight.grad for weight in self.weights.values() if weight.grad is not None])
        set_clipping(self.cfg, self.optimizer, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def read(self, name: str, moment: str | None = None) -> Tensor:
        return self.optimizer.state[self.weights[name]][moment] if moment else self.weights[name].detach()


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    trainer.read(name, moment).copy_(value)


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])


def take_pass(cfg: Config, engine: Engine, examples: Dataset, indices: list[int], number: int) -> Batch:
    """This rank's rows in one pass over `indices`. Every rank must run every pass, so copies fill up a short one."""
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * engine.rows
    mine = indices[start : start + engine.rows]
    table = examples[mine + indices[-1:] * (engine.rows - len(mine))]
    batch = {"real": torch.arange(engine.rows) < len(mine)}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_list(column.type):
            batch[name] = torch.tensor(column.to_pylist())
            continue
        lengths = lengths_of(column)
        longest = int(lengths.max())
        room = max(cfg.max_length - longest, 0) if engine.module.training else 0
        extra = room if cfg.fixed_length else min(-longest % cfg.length_multiple, room)
        filled = np.arange(longest + extra) < lengths[:, None]
        filler = {"input_ids": engine.model.config.pad_token_id or 0, "labels": IGNORE}.get(name, 0)
        values = np.full(filled.shape, filler, np.int64)
        values[filled] = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        batch[name] = torch.from_numpy(values)
        if name == "input_ids":
            batch["attention_mask"] = torch.from_numpy(filled.astype(np.int64))
    return batch


def begin_pass(batch: Batch, device: torch.device) -> Batch:
    """A copy from pinned memory joins the GPU's queue, where any other would wait for it to empty."""
    heartbeat.set()
    if device.type == "cpu":
        return batch
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def each_row(cfg: Config, engine: Engine, examples: Dataset, work: Work) -> Tensor:
    """`work`'s result for every example, exactly once and in order, on every rank."""
    engine.module.eval()
    examples, indices, results = examples.with_format("arrow"), list(range(len(examples))), []
    for number in range(math.ceil(len(indices) / (engine.rows * engine.fabric.world_size))):
        batch = begin_pass(take_pass(cfg, engine, examples, indices, number), engine.fabric.device)
        results.append(engine.gather(engine.module(work, batch)).flatten(0, 1).cpu())
    engine.module.train()
    return torch.cat(results)[: len(indices)]


def cut_passes(engine: Engine, examples: Dataset, indices: list[int], table: pa.Table) -> list[Batch]:
    """The longest rows go first, so that each pass holds like lengths, and little padding."""
    indices = [indices[place] for place in np.argsort(-lengths_of(table["input_ids"]), kind="stable")]
    return [take_pass(engine.cfg, engine, examples, indices, number) for number in range(engine.passes)]


def shuffled_steps(cfg: Config, count: int, done: int) -> Iterator[list[int]]:
    """The rows of each step after `done`, settled by seed and batch size alone. An epoch's last takes what is left."""
    first_epoch, skipped = divmod(done, math.ceil(count / cfg.batch_size))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(count)
        for start in range(0, count, cfg.batch_size)[skipped if epoch == first_epoch else 0 :]:
            yield order[start : start + cfg.batch_size].tolist()


class Steps:
    """Holds this rank's passes of the next step, which are read while the GPU still works on the one before."""

    def __init__(self, engine: Engine, examples: Dataset, done: int) -> None:
        self.engine, self.examples = engine, examples.with_format("arrow")
        self.order = shuffled_steps(engine.cfg, len(examples), done)
        self.read_ahead()

    def read_ahead(self) -> None:
        indices = next(self.order)
        table = self.examples[indices]
        self.upcoming = cut_passes(self.engine, self.examples, indices, table)
        # Every target of the step weighs the same, whichever pass and rank it falls in. The ranks are then averaged.
        weight = self.engine.fabric.world_size / max(int(table["targets"].to_numpy().sum()), 1)
        for batch in self.upcoming:
            batch["weight"] = batch["real"] * weight


def seed_dropout(cfg: Config, step: int, rank: int) -> None:
    """Each step and rank draws its own, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence([cfg.seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would record a traceback for each absent backend.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


# --- Evaluation -----------------------------------------------------------------------------------


History = dict[int, dict[str, float]]


def merit(cfg: Config, metrics: dict[str, float]) -> float:
    """The chosen metric, signed so that more is better."""
    value = -metrics[cfg.metric] if cfg.metric in ("loss", "rmse", "perplexity") else metrics[cfg.metric]
    return -math.inf if math.isnan(value) else value


def best_first(cfg: Config, history: History) -> list[int]:
    return sorted(history, key=lambda step: -merit(cfg, history[step]))


@cache
def examples_of(engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    """Finding them in the disk's cache would hash the whole tokenizer at every validation."""
    return tokenize(engine.cfg, engine.fabric, tokenizer, rows)


def likelihood(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    """The loss a token over all the examples, and each example's own."""
    examples = examples_of(engine, tokenizer, rows)
    losses, targets = each_row(cfg, engine, examples, row_losses).double(), list(examples["targets"])
    loss = losses.sum() / sum(targets)
    metrics = {"rows": len(examples), "loss": loss.item(), "perplexity": loss.exp().item()}
    return metrics, {"tokens": targets, "loss": (losses / losses.new_tensor(targets)).tolist()}


assess = likelihood


def keep_if_best(cfg: Config, trainer: Trainer, history: History) -> None:
    folder, best, step = Path(cfg.out, "best"), best_first(cfg, history)[: cfg.keep_best], max(history)
    if step in best and (weights := collect_weights(trainer, trained_only=True)):
        folder.mkdir(exist_ok=True)
        save_file(weights, folder / f"{step}.safetensors")
        for dropped in history.keys() - best:
            (folder / f"{dropped}.safetensors").unlink(missing_ok=True)


def load_mean(cfg: Config, trainer: Trainer, steps: list[int]) -> None:
    """Rank 0 alone has the files, and averages one weight at a time."""
    files = [Path(cfg.out, "best", f"{step}.safetensors") for step in steps]
    for name in trainer.trained():
        value = trainer.read(name).to(trainer.fabric.device, copy=True)
        if trainer.fabric.is_global_zero:
            value.copy_(torch.stack([safe_open(file, "pt").get_tensor(name) for file in files]).mean(0))
        dist.broadcast(value, 0)
        write_weight(trainer, name, value)
        heartbeat.set()


def restore_best(
    cfg: Config, trainer: Trainer, tokenizer: Tokenizer, log: Log, rows: Dataset, history: History
) -> None:
    if not history:
        return
    log("phase", message="Making the model from the best validations")
    best = best_first(cfg, history)[: cfg.keep_best]
    chosen, metrics = best[:1], history[best[0]]
    trials = {"best": [], "uniform_soup": [best[1:]], "greedy_soup": [[step] for step in best[1:]]}[cfg.average]
    for added in trials:
        load_mean(cfg, trainer, chosen + added)
        tried = assess(cfg, trainer, tokenizer, rows)[0]
        if cfg.average == "uniform_soup" or merit(cfg, tried) >= merit(cfg, metrics):
            chosen, metrics = chosen + added, tried
    load_mean(cfg, trainer, chosen)
    log("kept", steps=chosen, **metrics)


def discard_kept(cfg: Config, trainer: Trainer) -> None:
    if trainer.fabric.is_global_zero:
        discard(Path(cfg.out, "best"))


def attach_kept(cfg: Config, checkpoint: Path) -> None:
    """A checkpoint has links of its own, since later validations may drop these weights."""
    if Path(cfg.out, "best").exists():
        link_tree(Path(cfg.out, "best"), checkpoint / "best")


def recover_kept(cfg: Config, trainer: Trainer, checkpoint: Path) -> None:
    if trainer.fabric.is_global_zero and (checkpoint / "best").exists():
        link_tree(checkpoint / "best", Path(cfg.out, "best"))


# --- What the run leaves behind -------------------------------------------------------------------


class Log:
    """Appends to events.jsonl, which the workbench's monitor follows, and prints the same for people."""

    def __init__(self, cfg: Config, fabric: Fabric, step: int) -> None:
        self.fabric, self.step = fabric, step
        self.path = Path(cfg.out, "events.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_name("error.txt").unlink(missing_ok=True)
        shutil.rmtree(self.path.with_name("stacks"), ignore_errors=True)
        fabric.barrier()

    def __call__(self, event: str, **values: Any) -> None:
        if self.fabric.is_global_zero:
            self.write(event, **values)

    def write(self, event: str, **values: Any) -> None:
        rounded = {key: f"{value:.4g}" for key, value in values.items() if isinstance(value, float)}
        shown = [f"{key}={value}" for key, value in (values | rounded).items() if isinstance(value, str | int)]
        shown = [pair for pair in shown if "_seconds=" not in pair] if event == "step" else [event, *shown]
        print(values.get("message") or " ".join(shown), flush=True)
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


class Watchdog(threading.Thread):
    """One a rank. They talk through the launcher's store, which works while the ranks are stuck in a collective."""

    def __init__(self, cfg: Config, fabric: Fabric, log: Log) -> None:
        super().__init__(daemon=True)
        self.cfg, self.fabric, self.log, self.done = cfg, fabric, log, threading.Event()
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
        cure = "The ranks' stacks are in stacks/. If one pass can take so long, raise hang_timeout."
        hang = f"HangError: No progress for {self.cfg.hang_timeout:g} seconds after step {self.log.step}. {cure}"
        self.fail(hang, hang + "\n")
        if not self.done.wait(2):  # This rank may be about to meet the same error, and leave in good order.
            for child in psutil.Process().children():  # Without torchrun, the other ranks.
                child.kill()
            os._exit(1)

    def fail(self, error: str, trace: str) -> None:
        """Only the first rank to fail is heard, on every node: the others then fail merely for its absence."""
        error, trace = json.loads(self.ask("compare_set", "failure", "", json.dumps([error, trace])))
        self.log.fail(error, trace, self.gather_stacks() if error.startswith("HangError") else [])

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


JOB = {"task": "causal_lm", "layout": "documents", "pooling": "auto"}


MODEL_CARD = """\
# Trained model

Task: causal_lm. Tuning: full. inputs.json has the columns and the prompt that it was trained with.
To use it, in this folder:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
inputs = tokenizer("Your text", return_tensors="pt", add_special_tokens=False)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))
```
"""


# Dense 16-bit TFLOPS with fp32 sums. The first name that matches counts.
PEAKS = {
    "B200": 2250, "H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989, "A100": 312, "A10": 125, "L40S": 362,
    "L4": 121, "V100": 125, "T4": 65, "RTX 4090$": 165, "RTX 3090$": 71,
}  # fmt: skip


def peak_tflops(device_name: str) -> int | None:
    return next((peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", device_name)), None)


class FlopCounter:
    """Matrix products on real tokens: no padding, no recomputation, and half of causal attention."""

    def __init__(self, model: Model) -> None:
        config, blocks = model.config, find_blocks(model)
        self.decoders = sum("decoder" in name for name in blocks) if config.is_encoder_decoder else 0
        causal = not self.decoders and any(getattr(module, "is_causal", False) for module in model.modules())
        self.stack = (len(blocks) - self.decoders) / (2 if causal else 1)
        heads = config.num_attention_heads
        self.per_pair = 12 * heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        self.per = {"input": 0.0, "output": 0.0, "row": 0.0}
        for name, module in model.named_modules():
            side = "row" if re.search(HEAD + "|pooler", name + ".") else "input"
            # Cross-attention makes its keys and values from the encoder's tokens.
            if self.decoders and re.search("decoder|lm_head", name):
                side = "input" if re.search(r"(EncDecAttention|encoder_attn)\.[kv]", name) else "output"
            for weight in module.parameters(recurse=False):
                if weight.ndim == 2 and isinstance(module, nn.Linear | Conv1D):
                    size = module.in_features * module.out_features if isinstance(module, nn.Linear) else weight.numel()
                elif weight.ndim == 3 and "experts" in name:
                    size = weight[0].numel() * config.num_experts_per_tok
                else:
                    continue
                self.per[side] += size * (6 if weight.requires_grad else 4)  # A frozen weight needs no gradient.

    def __call__(self, batch: Batch) -> tuple[float, float, float]:
        """The batch's tokens, its tokens with padding, and its FLOPs."""
        inputs = outputs = (batch["attention_mask"].sum(1) * batch["real"]).double()
        tokens, padded = inputs.sum(), batch["input_ids"].numel()
        if self.decoders and batch["labels"].ndim == 2:
            outputs = ((batch["labels"] != IGNORE).sum(1) * batch["real"]).double()
            tokens, padded = tokens + outputs.sum(), padded + batch["labels"].numel()
        pairs = self.stack * inputs**2 + self.decoders * outputs * (outputs / 2 + inputs)
        products = self.per["input"] * inputs + self.per["output"] * outputs + self.per["row"] * batch["real"]
        return tokens.item(), padded, (products + self.per_pair * pairs).sum().item()


def discard(folder: Path) -> None:
    """Renamed first, so that no half of it keeps the name."""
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


def collect_weights(trainer: Trainer, *, trained_only: bool) -> dict[str, Tensor]:
    """Whole fp32 weights, gathered one at a time. Every rank takes part, and only rank 0 keeps them."""
    frozen = [name for name, weight in trainer.weights.items() if not (weight.requires_grad or trained_only)]
    weights = {}
    for name in chain(trainer.trained(), frozen):
        value = trainer.read(name)
        if trainer.fabric.is_global_zero:
            weights[name] = value.to("cpu", copy=True)
        heartbeat.set()
    return weights


def save_weights(cfg: Config, trainer: Trainer, folder: Path) -> None:
    model = trainer.model
    if weights := collect_weights(trainer, trained_only=False):
        # A tied weight goes in as one tensor under each of its names, which is how transformers knows it for one.
        first_names = {id(weight): name for name, weight in model.named_parameters()}
        weights |= {name: weights[first_names[id(w)]] for name, w in model.named_parameters(remove_duplicate=False)}
        model.save_pretrained(folder, state_dict=model.state_dict() | weights)
        model.config.dtype = torch.float32
        model.config.save_pretrained(folder)


def save_model(cfg: Config, trainer: Trainer, tokenizer: Tokenizer) -> None:
    """Written aside and then renamed, so that a model/ which exists is whole."""
    folder = Path(cfg.out, "model.partial")
    if trainer.fabric.is_global_zero:
        discard(folder)
    save_weights(cfg, trainer, folder)
    if trainer.fabric.is_global_zero:
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(MODEL_CARD, encoding="utf-8")
        # What `workbench predict` needs in order to feed the model as it was trained.
        kept = ("text", "target", "labels", "prompt", "max_length", "max_target_length", "quantize", "precision")
        inputs = {"format": 1, **JOB, **{key: value for key, value in asdict(cfg).items() if key in kept}}
        inputs["trust_remote_code"] = cfg.trust_remote_code
        inputs["columns"] = list(cfg.dialects["train"]["convert"])
        (folder / "inputs.json").write_text(json.dumps(inputs, indent=2))
        publish(folder)
    trainer.fabric.barrier()


TRACED_STEPS = 2


class Profiler:
    """When a file named profile-requested appears in the run's folder, rank 0 traces its next steps for Perfetto."""

    def __init__(self, log: Log) -> None:
        self.log, self.request = log, log.path.with_name("profile-requested")
        self.trace: torch.profiler.profile | None = None
        self.first = 0

    def before(self, step: int) -> None:
        if step >= self.first + TRACED_STEPS:
            self.finish()
        if not self.trace and self.log.fabric.is_global_zero and self.request.exists():
            self.request.unlink(missing_ok=True)
            self.trace, self.first = torch.profiler.profile(), step
            self.trace.start()

    def finish(self) -> None:
        if self.trace:
            self.log("phase", message="Writing the trace")
            file = Path("traces", f"step-{self.first}.json.gz")
            self.log.path.with_name("traces").mkdir(exist_ok=True)
            self.trace.stop()
            self.trace.export_chrome_trace(str(self.log.path.parent / file))
            self.trace = None
            self.log("trace", step=self.first, file=str(file))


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

    def follow(self, loss: Tensor) -> Tensor:
        """Autograd calls back in order, so the backward pass is marked before a strategy waits for the gradients."""
        self.mark("forward")
        engine: Any = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.mark("backward")))
        return loss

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


# --- Checkpoints and resuming ---------------------------------------------------------------------


SAVE = 1
STOP = 2
requests: list[int] = []


def listen(request: int, *names: str) -> None:
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: requests.append(request))


def take_request() -> int:
    """The strongest since the last call, or 0."""
    return max((requests.pop() for _ in range(len(requests))), default=0)


State = dict[str, Any]  # A checkpoint's state.json.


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


# These leave the result as it is. The data may move, since the rows themselves are compared.
MAY_CHANGE = [
    "out", "resume", "train", "dialects", "devices", "nodes", "micro_batch_size", "checkpoint_every",
    "keep_checkpoints", "hang_timeout", "length_multiple", "fixed_length",
]  # fmt: skip


def fixed_settings(cfg: Config) -> dict[str, Any]:
    """Less those that are off or empty, so that a script with more settings can still go on."""
    settings = {name: value for name, value in (JOB | asdict(cfg)).items() if name not in MAY_CHANGE}
    return {name: value for name, value in settings.items() if value or type(value) in (int, float)}


def require_same_settings(cfg: Config, state: State) -> None:
    then, now = state["settings"], fixed_settings(cfg)
    if changed := [name for name in then | now if name not in MAY_CHANGE and then.get(name) != now.get(name)]:
        told = "; ".join(f"{name} was {then.get(name)!r} and is now {now.get(name)!r}" for name in changed)
        raise SystemExit(f"Cannot resume with other settings: {told}. Change that back, or start a new run.")


def fingerprint(*splits: Dataset | None) -> str:
    """Of each split's length and a thousand or so of its rows, evenly spaced."""
    samples = [(len(rows), rows[:: len(rows) // 1000 + 1]) for rows in splits if rows]
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()


def lock_run(cfg: Config, events: BinaryIO) -> None:
    """The system lets go when the process ends, however it ends. Some file systems have no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit(f"A run is still going in {cfg.out}. Stop it first, or choose another folder.") from None


def check_run(cfg: Config, events: BinaryIO) -> int:
    """The steps done so far."""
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
            outcome = SystemExit(f"Cannot use {cfg.out}: {error}. Mend that, or choose another folder with --out.")
    if isinstance(outcome := fabric.broadcast(outcome), SystemExit):
        raise outcome
    return outcome


@dataclass
class Progress:
    """The loop's own state. The rows, the rate and the dropout of a step follow from its number."""

    data: str  # The rows' fingerprint.
    step: int = 0
    seconds: float = 0.0
    history: dict[int, dict[str, float]] = field(default_factory=dict)  # The validations, by step.
    reason: str | None = None  # Why training ends early.


def restore_checkpoint(cfg: Config, trainer: Trainer, log: Log, data: str) -> Progress:
    """The newest one, if there is any. Rank 0 reads it and sends it out, a tensor at a time."""
    fabric = trainer.fabric
    discard_kept(cfg, trainer)
    states = fabric.broadcast(whole_checkpoints(cfg)[:1] if fabric.is_global_zero else [])
    if not states:
        return Progress(data)
    state, folder = states[0], checkpoint_folder(cfg, states[0]["step"])
    if state["data"] != data:
        raise ValueError(f"The rows are not those that {folder} was trained on. Restore the data, or start a new run.")
    if state["weights"].keys() != {name for name, weight in trainer.weights.items() if weight.requires_grad}:
        raise ValueError(f"This script trains other weights than {folder} holds. Resume with the run's own script.")
    log("phase", message=f"Resuming from step {state['step']}")
    for name in trainer.trained():
        entry = state["weights"][name]
        set_updates(trainer.optimizer, trainer.master(name), entry["updates"])
        for moment in [None, *MOMENTS] if entry["updates"] else [None]:
            value = torch.empty(entry["shape"], device=fabric.device)
            if fabric.is_global_zero:
                value.copy_(safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{moment or 'weight'}"))
            dist.broadcast(value, 0)
            write_weight(trainer, name, value, moment)
    recover_kept(cfg, trainer, folder)
    history = {int(step): metrics for step, metrics in state["history"].items()}
    return Progress(data, state["step"], state["seconds"], history, state["reason"])


PART_BYTES = 2**28


def checkpoint_parts(trainer: Trainer, index: State) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The trained weights and their moments, gathered one at a time into files' worths on rank 0. Fills `index`."""
    number, size, part = 0, 0, dict[str, Tensor]()
    for name in trainer.trained():
        if size >= PART_BYTES:
            yield f"part-{number}.safetensors", part
            number, size, part = number + 1, 0, {}
        updates = int(trainer.optimizer.state[trainer.master(name)].get("step", 0))
        for moment in [None, *MOMENTS] if updates else [None]:
            value = trainer.read(name, moment)
            if trainer.fabric.is_global_zero:
                part[f"{name}/{moment or 'weight'}"] = value.to("cpu", copy=True).contiguous()
            size += value.nbytes
            heartbeat.set()
        index[name] = {"file": f"part-{number}.safetensors", "shape": list(value.shape), "updates": updates}
    yield f"part-{number}.safetensors", part


def save_checkpoint(cfg: Config, trainer: Trainer, log: Log, progress: Progress) -> None:
    """Whole tensors, so that any strategy on any devices can go on from it, and only rank 0 needs the disk."""
    log("phase", message="Saving a checkpoint")
    state: State = {"format": 1, **asdict(progress), "settings": fixed_settings(cfg), "weights": {}}
    parts = checkpoint_parts(trainer, state["weights"])
    if trainer.fabric.is_global_zero:
        draft = checkpoint_folder(cfg, progress.step).with_suffix(".partial")
        try:
            prune_checkpoints(cfg)
            draft.mkdir(parents=True)
            for name, part in parts:
                (draft / name).write_bytes(save(part))
                part.clear()
            attach_kept(cfg, draft)
            files = filter(Path.is_file, draft.rglob("*"))
            state["files"] = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
            (draft / "state.json").write_text(json.dumps(state, indent=1))
            publish(draft)
            prune_checkpoints(cfg)
            log("checkpoint", step=progress.step)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            log("note", message=f"No checkpoint at step {progress.step}: {error}. Any earlier ones are kept.")
    for _ in parts:  # The other ranks only serve their shares, and rank 0 must see that through even if it failed.
        pass


def prune_checkpoints(cfg: Config) -> None:
    """All but the newest whole ones go, and with them whatever a killed save has left."""
    kept = [checkpoint_folder(cfg, state["step"]) for state in whole_checkpoints(cfg)[: cfg.keep_checkpoints]]
    for folder in set(checkpoint_folder(cfg, 0).parent.glob("step-*")) - set(kept):
        discard(folder)


# --- The training loop ----------------------------------------------------------------------------


CHECKPOINT_SECONDS = 1800  # Where checkpoint_every is unset.


def weighted_loss(clock: StepClock, model: Model, batch: Batch) -> Tensor:
    return clock.follow((row_losses(model, batch) * batch["weight"]).sum())


def take_step(trainer: Trainer, steps: Steps, count: FlopCounter, clock: StepClock) -> tuple[list[float], float]:
    """One update. Returns this rank's loss, tokens, tokens with padding and FLOPs, and the gradient's norm."""
    passes, device = steps.upcoming, trainer.fabric.device
    # After a backward pass the gradients are sent to the other ranks, or else only summed or offloaded.
    gradients_go_to = "communication" if trainer.fabric.world_size > 1 else "optimizer"
    # An overflow in fp16 makes no update and halves the loss scale. The step is then repeated, so no row is lost.
    for _ in range(16 if trainer.cfg.precision == "fp16" else 1):
        loss = torch.zeros((), dtype=torch.float64, device=device)
        for batch in passes:
            placed = begin_pass(batch, device)
            clock.mark("data")
            loss += trainer.accumulate(partial(weighted_loss, clock), placed, last=batch is passes[-1])
            clock.mark(gradients_go_to)
        # The GPU still has the backward pass to work on.
        counts = [sum(column) for column in zip(*map(count, passes), strict=True)]
        if steps.upcoming is passes:
            steps.read_ahead()
        clock.mark("data")
        norm = trainer.step()
        clock.mark("optimizer")
        if math.isfinite(norm):
            return [loss.item(), *counts], norm
    cure = "The model overflows in fp16: use bf16 or fp32" if trainer.cfg.precision == "fp16" else "Lower the rate"
    raise FloatingPointError(f"The loss or its gradient is not finite. {cure}.")


def peak_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def train(cfg: Config, fabric: Fabric, log: Log) -> None:
    log("phase", message="Downloading and reading the data and the tokenizer")
    with fabric.rank_zero_first(local=True):
        tokenizer, (rows, validation) = build_tokenizer(cfg), load_splits(cfg)
    log("phase", message="Tokenizing")
    examples = tokenize(cfg, fabric, tokenizer, rows)
    per_epoch = math.ceil(len(examples) / cfg.batch_size)
    total_steps = cfg.max_steps or cfg.epochs * per_epoch

    log("phase", message="Downloading and loading the model")
    model = load_model(cfg, fabric)
    sizes = {"parameters": model.num_parameters(), "trainable_parameters": model.num_parameters(only_trainable=True)}
    count = FlopCounter(model)
    log("phase", message="Placing the model on the devices")
    trainer = Trainer(cfg, fabric, model)
    progress = restore_checkpoint(cfg, trainer, log, fingerprint(examples, validation))

    listen(STOP, "SIGTERM", "SIGINT")  # Until here there was nothing to save, and these ended the process at once.
    gpu = torch.cuda.get_device_properties(fabric.device) if fabric.device.type == "cuda" else None
    device, capacity = (gpu.name, gpu.total_memory) if gpu else ("CPU", None)
    peak = peak_tflops(device) if cfg.precision != "fp32" else None
    log(
        "start", format=1, step=progress.step, world_size=fabric.world_size, total_steps=total_steps,
        train_rows=len(examples), passes=trainer.passes, **sizes, device=device, capacity=capacity,
        seconds_allowed=cfg.time_limit and cfg.time_limit - progress.seconds,
    )  # fmt: skip
    profiler, utilization = Profiler(log), Utilization(fabric.device)

    def validate_if_due() -> None:
        step, history = progress.step, progress.history
        due = step % (cfg.eval_every or per_epoch) == 0 or step == total_steps or progress.reason
        if validation and due and step and step not in history:
            profiler.finish()
            log("phase", message="Validating")
            history[step] = assess(cfg, trainer, tokenizer, validation)[0]
            log("eval", step=step, split="validation", **history[step])
            keep_if_best(cfg, trainer, history)

    heartbeat.set()
    began, saved, request = time.monotonic() - progress.seconds, time.monotonic(), 0
    validate_if_due()  # A stop does not wait for one.
    log("phase", message="Taking the first step")
    steps = Steps(trainer, examples, progress.step)
    while progress.step < total_steps and not progress.reason and request != STOP:
        step = progress.step + 1
        seed_dropout(cfg, step, fabric.global_rank)
        profiler.before(step)
        started, clock, rate = time.monotonic(), StepClock(fabric.device), learning_rate(cfg, step, total_steps)
        for group in trainer.optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        totals, norm = take_step(trainer, steps, count, clock)
        due = step % cfg.checkpoint_every == 0 if cfg.checkpoint_every else started - saved >= CHECKPOINT_SECONDS
        # The ranks decide together whether to save and go on, or some would wait for ever on those that had left.
        state = [peak_memory(fabric.device), max(take_request(), SAVE * due), started - began]
        by_rank = trainer.gather(torch.tensor(totals + state, dtype=torch.float64, device=fabric.device))
        loss, tokens, padded, flops, memory, asked, ages = by_rank.T.cpu()
        if fabric.world_size > 1:
            clock.mark("communication")  # The wait for the slowest rank.
        seconds, request = time.monotonic() - started, int(asked.max())
        progress.step = log.step = step
        tflops = flops.mean().item() / seconds / 1e12
        log(
            "step", step=step, loss=loss.mean().item(), grad_norm=norm, learning_rate=rate,
            tokens_per_second=tokens.sum().item() / seconds, tflops=tflops, mfu=peak and tflops / peak,
            memory=memory.long().tolist(), seconds=seconds, padding=1 - (tokens.sum() / padded.sum()).item(),
            utilization=utilization.since_last_asked(), **clock.seconds(),
        )  # fmt: skip
        if cfg.time_limit and ages.max() >= cfg.time_limit:
            progress.reason = "the time limit was reached"
        if request != STOP:
            validate_if_due()
        if request:
            profiler.finish()
            progress.seconds = time.monotonic() - began
            save_checkpoint(cfg, trainer, log, progress)
            saved = time.monotonic()

    profiler.finish()
    restore_best(cfg, trainer, tokenizer, log, validation, progress.history)
    log("phase", message="Saving the model")
    save_model(cfg, trainer, tokenizer)
    discard_kept(cfg, trainer)
    if request == STOP:
        log("end", step=log.step, status="stopped")
        return
    log("end", step=log.step, status="finished", reason=progress.reason)


def main() -> None:
    listen(STOP, "SIGUSR1")  # Slurm's warning.
    listen(SAVE, "SIGUSR2")
    cfg = parse_flags()
    fabric = start_processes(cfg)
    with ExitStack() as held:
        log = Log(cfg, fabric, open_run(cfg, fabric, held))
        watchdog = Watchdog(cfg, fabric, log)
        try:
            train(replace(cfg, resume=False), fabric, log)  # The settings are the key to the cached tokens.
        except Exception as error:
            watchdog.fail(f"{type(error).__name__}: {error}", traceback.format_exc())
            raise
        finally:
            watchdog.close()
            if sys.exception():  # Leaving a broken process group can hang, so torchrun's signal must end this.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


if __name__ == "__main__":
    main()
