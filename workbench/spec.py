"""Every choice that a user can make, with its type, default and help text, stated once."""

import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from .errors import UserError
from .frames import store_frame

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Checkpointing = bool | Literal["25%", "50%", "75%"]
Task = Literal["classification", "regression", "seq2seq", "causal_lm"]
Tuning = Literal["full", "lora", "lora_bias", "lora_norm", "ia3", "ia3_bias", "ia3_norm", "bit_fit", "norm_fit"]
Metric = Literal["loss", "accuracy", "f1", "roc_auc", "rmse", "pearson", "spearman", "perplexity", "bleu", "chrf"]


def _as_plain(value: Any) -> Any:
    """Paths and DataFrames become text at the door, so that every spec can be written as TOML."""
    if isinstance(value, dict):
        return {name: _as_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return store_frame(value) if hasattr(value, "to_parquet") else value


Name = Annotated[str, Field(min_length=1)]
Location = Name | Annotated[list[Name], Field(min_length=2, max_length=2)]
Columns = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _key(default: Any, group: str, title: str, description: str, **limits: Any) -> Any:
    return Field(default, title=title, description=description, json_schema_extra={"group": group}, **limits)


# fmt: off
class Spec(BaseModel):
    """One training job. The same keys serve in Python, in TOML, in `--set` and as the script's flags."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    model: Name = _key(
        "distilbert/distilgpt2", "Model", "Model",
        "A hub name or a folder. With random weights, also a config file or an architecture such as gpt2 or llama.")
    init: Literal["pretrained", "random"] = _key(
        "pretrained", "Model", "Weights", "Start from the model's weights, or build it from its config alone.")
    model_overrides: dict[str, JsonValue] = _key(
        {}, "Model", "Config changes", "Changes to the model's config, such as n_layer = 4.")
    tokenizer: Name | None = _key(
        None, "Model", "Tokenizer", "A hub name, a folder, or bytes, which needs no download. Unset: the model's own.")
    task: Auto | Task = _key(
        "auto", "Model", "Task", "What the model learns. Auto proposes it from the model and the columns.")
    pooling: Literal["auto", "cls", "mean", "last"] = _key(
        "auto", "Model", "Pooling", "Which tokens a classifier reads. Auto: the model's own head; the mean for T5.")
    dropout: float | None = _key(
        None, "Model", "Dropout", "Replaces every dropout rate of the model. Unset: its own.", ge=0, lt=1)
    trust_remote_code: bool = _key(
        False, "Model", "Run the model's code", "Run Python code that comes with the model. Only for one you trust.")

    train: Location = _key(
        "sample:pydoc", "Data", "Training data",
        "A file, folder, URL or hub data set (name:subset@split), or two line-aligned text files.")
    validation: Location | None = _key(
        None, "Data", "Validation data", "Scored while training. Unset: a share of the training rows is held out.")
    validation_share: float = _key(
        0.05, "Data", "Held-out share", "The share held out when there is no validation data; 0 for none.", ge=0, lt=1)
    test: Location | dict[str, Location] | None = _key(
        None, "Data", "Test data", 'Scored after training: one set, or named sets as {de = "de.tsv", fr = "fr.tsv"}.')
    text: Columns = _key(
        [], "Data", "Text columns", "One column, or two for a pair; dotted for nested ones. Unset: proposed.")
    target: str | None = _key(
        None, "Data", "Target column", 'The label, number or answer. Unset: proposed; "" for none.')
    prompt: str = _key("", "Data", "Prompt", "A prefix for the text, or a template with {column} in it.")
    max_length: Auto | Annotated[int, Field(ge=2)] = _key(
        "auto", "Data", "Max length", "Tokens a row; longer rows are cut. Auto: 512, or the model's limit if lower.")
    max_target_length: Auto | Annotated[int, Field(ge=2)] = _key(
        "auto", "Data", "Max target length", "Tokens of a seq2seq target or a generated answer. Auto: max_length.")
    max_rows: Count | None = _key(None, "Data", "Max rows", "Keep only the first training rows.")
    source_language: str | None = _key(
        None, "Data", "Source language", "The input's language code, for M2M100, mBART and NLLB.")
    target_language: str | None = _key(
        None, "Data", "Target language", "The output's language code, for M2M100, mBART and NLLB.")

    file_format: Literal["auto", "csv", "json", "parquet", "xlsx", "text"] = _key(
        "auto", "Reading files", "Format", "csv covers every separator, json covers JSON Lines.")
    encoding: Name = _key("auto", "Reading files", "Encoding", "The files' text encoding, such as utf-8 or cp1252.")
    separator: Name = _key("auto", "Reading files", "Separator", "The character between columns, or the word tab.")
    header: Auto | bool = _key("auto", "Reading files", "Header", "Whether the first row names the columns.")
    skip_rows: Auto | Annotated[int, Field(ge=0)] = _key(
        "auto", "Reading files", "Lines to skip", "Title lines above the table.")
    quoting: Auto | bool = _key(
        "auto", "Reading files", "Quoting", "Whether double quotes enclose fields, or are ordinary text.")
    decimal: Literal["auto", ".", ","] = _key("auto", "Reading files", "Decimal mark", "The decimal mark of numbers.")
    sheet: str | None = _key(None, "Reading files", "Sheet", "The sheet of a workbook that has several.")

    tuning: Tuning = _key(
        "full", "Tuning", "Tuning", "Which weights train: all, an adapter, biases or norms. A new head always trains.")
    quantize: Literal["none", "int8", "nf4"] = _key(
        "none", "Tuning", "Frozen base", "Hold the frozen weights under an adapter in 8 or 4 bits.")
    lora_rank: Count = _key(8, "Tuning", "LoRA rank", "The width of LoRA's matrices.")
    lora_alpha: Count = _key(16, "Tuning", "LoRA alpha", "LoRA's update is scaled by alpha / rank.")
    merge: bool = _key(False, "Tuning", "Merge adapter", "Save one whole model in place of an adapter.")

    strategy: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = _key(
        "auto", "Hardware", "Strategy", "What the devices share out. It changes speed and memory, never the result.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = _key(
        "auto", "Hardware", "Precision", "The arithmetic's format. Trained weights always keep an fp32 master.")
    offload: Literal["auto", "none", "optimizer", "all", "nvme"] = _key(
        "auto", "Hardware", "Offload", "Keep the optimizer, or the parameters too, in host memory or on a fast disk.")
    devices: Auto | Count | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = _key(
        "auto", "Hardware", "Devices", "A count a node, or a list of GPU indices. With no GPU, CPU processes.")
    micro_batch_size: Auto | Count = _key(
        "auto", "Hardware", "Micro-batch", "Rows a device takes in one pass. Fewer need less memory.")
    activation_checkpointing: Auto | Checkpointing = _key(
        "auto", "Hardware", "Activation checkpointing",
        "Save memory by recomputing all or a share of the blocks in the backward pass.")
    compile: Auto | bool = _key(
        "auto", "Hardware", "Compile", "Compile the blocks, and the head with the loss. Auto: on a GPU.")
    nvme_path: Name | None = _key(
        None, "Hardware", "NVMe folder", "Where offload to NVMe writes. Unset: inside the run's folder.")
    deepspeed: dict[str, JsonValue] = _key(
        {}, "Hardware", "DeepSpeed settings", "More keys for DeepSpeed's config, nested as in its JSON.")
    must_fit: bool = _key(
        True, "Hardware", "Must fit", "Refuse to launch a job that is predicted to run out of memory or disk.")

    gpu: Name | None = _key(
        None, "Cluster", "Plan for", "A GPU that is not here, such as V100-32GB, or any by its size: 48GB.")
    host_memory: float | None = _key(
        None, "Cluster", "Host memory", "GiB of RAM a node, for hardware that is not here.", gt=0)
    nodes: Count = _key(1, "Cluster", "Nodes", "Machines that train together, each with the same devices.")
    slurm: bool = _key(False, "Cluster", "Launch with Slurm", "Submit the run with sbatch.")
    slurm_options: dict[str, str | int] = _key(
        {}, "Cluster", "Slurm options", 'Options for sbatch, such as partition = "gpu", time = "4:00:00".')

    batch_size: Count = _key(16, "Training", "Batch size", "Rows an optimizer step, over all devices.")
    learning_rate: Auto | Annotated[float, Field(gt=0)] = _key(
        "auto", "Training", "Learning rate", "AdamW's peak rate. Auto: 5e-5 for full tuning, else 3e-4.")
    lr_decay: float = _key(
        1.0, "Training", "Layer-wise decay", "Each layer below the head learns this much slower.", gt=0, le=1)
    schedule: Literal["linear", "cosine", "constant"] = _key(
        "linear", "Training", "Schedule", "How the rate falls after the warm-up.")
    warmup: float = _key(0.05, "Training", "Warm-up", "Below 1, a share of all steps; else a number of steps.", ge=0)
    weight_decay: float = _key(0.01, "Training", "Weight decay", "Applied to matrices, not to biases or norms.", ge=0)
    adam_beta1: float = _key(0.9, "Training", "Adam beta 1", "The decay of the gradient's mean.", ge=0, lt=1)
    adam_beta2: float = _key(0.999, "Training", "Adam beta 2", "The decay of the gradient's square.", ge=0, lt=1)
    adam_epsilon: float = _key(1e-8, "Training", "Adam epsilon", "Keeps the update's divisor above zero.", gt=0)
    clip: float = _key(1.0, "Training", "Gradient clipping", "The largest gradient norm; 0 for no clipping.", ge=0)
    seed: int = _key(0, "Training", "Seed", "Settles new weights, the rows' order and dropout.", ge=0, lt=2**31)
    epochs: Count = _key(1, "Training", "Epochs", "Passes over the training rows.")
    max_steps: Count | None = _key(None, "Training", "Steps", "Train for exactly this many steps, in place of epochs.")
    time_limit: float | None = _key(None, "Training", "Time limit", "End training after this many seconds.", gt=0)

    checkpoint_every: Count | None = _key(
        None, "Checkpoints", "Checkpoint every", "Steps between checkpoints. Unset: every half hour, and on a stop.")
    keep_checkpoints: Count = _key(2, "Checkpoints", "Keep checkpoints", "How many of the newest checkpoints stay.")
    sync_path: Name | None = _key(
        None, "Checkpoints", "Sync to", "A shared folder or fsspec URL that keeps a copy of the run.")
    hang_timeout: float = _key(
        1800, "Checkpoints", "Hang time-out", "Fail the run after this many seconds with no progress.", gt=0)

    eval_every: Count | None = _key(
        None, "Evaluation", "Evaluate every", "Steps between validations. Unset: after each epoch.")
    generate: Auto | bool = _key(
        "auto", "Evaluation", "Generate answers", "Score generated text with BLEU and chrF. Auto: for seq2seq pairs.")
    metric: Metric = _key("loss", "Evaluation", "Metric", "The validation score behind keep_best and patience.")
    patience: Count | None = _key(
        None, "Evaluation", "Patience", "End early after this many validations with no better score.")
    keep_best: int = _key(
        0, "Evaluation", "Keep best", "Make the model from this many best validations; 0 takes the last step.", ge=0)
    average: Literal["best", "uniform_soup", "greedy_soup"] = _key(
        "best", "Evaluation", "Average", "Of those kept: the best, their mean, or the mean of those that help.")
    logger: Name | None = _key(
        None, "Evaluation", "Logger", "Also log to tensorboard, csv, or a Lightning logger given by its import path.")
    logger_options: dict[str, JsonValue] = _key({}, "Evaluation", "Logger options", "Arguments for that logger.")
    # fmt: on

    def __init__(self, **values: Any) -> None:
        values = _as_plain(values)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(_explain(error, values)) from None

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{key}={value!r}' for key, value in changed_keys(self).items())})"

    __str__ = __repr__

    def replace(self, **changes: Any) -> Self:
        """A copy with some keys changed."""
        return type(self)(**{**self.model_dump(), **changes})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every key that has a value as TOML, so that the file outlasts a change of defaults."""
        try:
            Path(path).write_text(as_toml(self.model_dump(exclude_none=True)), encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file. A relative path in it is looked for beside the file first, then in the working folder."""
        try:
            values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise UserError(f"Cannot read the spec {path}: {error.strerror}. Give the path of a TOML file.") from None
        except ValueError as error:
            raise UserError(f"{path} is not a TOML file in UTF-8: {error}. Mend it and try again.") from None
        for key in PATH_KEYS & values.keys():
            values[key] = anchor_paths(values[key], Path(path).parent)
        return cls(**values)


PATH_KEYS = {"model", "tokenizer", "train", "validation", "test", "nvme_path"}
SpecLike = Spec | dict[str, Any] | str | os.PathLike[str]


def as_spec(source: SpecLike) -> Spec:
    if isinstance(source, Spec):
        return source
    return Spec(**source) if isinstance(source, dict) else Spec.load(source)


def as_toml(values: dict[str, Any]) -> str:
    try:
        return tomli_w.dumps(values)
    except TypeError:
        raise UserError("TOML has no null: take None out of the spec's tables.") from None


def recomputed_share(checkpointing: Auto | Checkpointing) -> float:
    return {True: 1.0, "25%": 0.25, "50%": 0.5, "75%": 0.75}.get(checkpointing, 0.0)


def group_of(key: str) -> str:
    extra = Spec.model_fields[key].json_schema_extra
    assert isinstance(extra, dict)
    return str(extra["group"])


def changed_keys(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(exclude_defaults=True)


def anchor_paths(value: Any, folder: Path) -> Any:
    """Make absolute whatever names something in `folder`. Hub names and URLs name nothing there, and stay."""
    if isinstance(value, list):
        return [anchor_paths(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: anchor_paths(item, folder) for name, item in value.items()}
    if isinstance(value, str) and value:
        path = folder / os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises on an unknown user
        if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
            return str(path.absolute())
    return value


def with_settings(spec: Spec, settings: Iterable[str]) -> Spec:
    """Apply `key=value` texts, as `--set` takes them. A dotted key reaches into a table; `none` unsets a key."""
    values = spec.model_dump()
    for setting in settings:
        dotted, equals, text = setting.partition("=")
        key, _, entry = dotted.strip().partition(".")
        if not equals:
            raise UserError(f"{setting!r} has no value. Write it as key=value.")
        if entry:
            table = values.get(key)
            values[key] = {**(table if isinstance(table, dict) else {}), entry: _literal(text)}
        else:
            values[key] = parse_value(key, text)
    return Spec(**values)


def parse_value(key: str, text: str) -> Any:
    """The value that typed text means for one key: the first reading of it that the key accepts."""
    literal = _literal(text)
    readings = [literal, text]
    if text.strip().lower() == "none":
        readings.insert(0, None)
    if "," in text and isinstance(literal, str) and key in ("text", "devices"):
        readings.insert(0, [item.strip() for item in text.split(",")])
    for reading in readings:
        try:
            return getattr(Spec(**{key: reading}), key)
        except UserError:
            continue
    return literal


def _literal(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return {"True": True, "False": False}.get(text, text)


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    reasons: dict[str, list[str]] = {}
    for fault in error.errors():
        reason = fault["msg"].removeprefix("Input should be ").removeprefix("Value error, ").split(", unable")[0]
        reasons.setdefault(str(fault["loc"][0]), []).append(reason)
    lines = []
    for key, expected in reasons.items():
        if field := Spec.model_fields.get(key):
            options = " or ".join(dict.fromkeys(expected))
            lines.append(f"{key} cannot be {values[key]!r:.80}. Expected: {options}. {field.description}")
        else:
            lines.append(f"Unknown key {key!r}.{suggestion(key, Spec.model_fields) or ' docs/spec.md lists the keys.'}")
    return "\n".join(lines)
