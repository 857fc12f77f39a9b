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
Checkpointing = bool | Literal["25%", "50%", "75%", "offload"]
TaskName = Literal[
    "classification", "regression", "seq2seq", "causal_lm", "preference", "multi_label", "token_classification"
]
Tuning = Literal["full", "lora", "lora_bias", "lora_norm", "ia3", "ia3_bias", "ia3_norm", "bit_fit", "norm_fit"]
Metric = Literal[
    "loss", "accuracy", "f1", "roc_auc", "rmse", "pearson", "spearman", "perplexity", "bleu", "chrf",
    "micro_f1", "macro_f1", "precision", "recall", "reward_accuracy", "reward_margin",
]  # fmt: skip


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
        "The model's name on the hub, or its folder. It may be the folder of a LoRA or IA3 adapter. With random "
        "weights, it may also be a config file or an architecture such as gpt2 or llama.")
    init: Literal["pretrained", "random"] = _key(
        "pretrained", "Model", "Weights", "Start from the model's weights, or build it from its config alone.")
    model_overrides: dict[str, JsonValue] = _key(
        {}, "Model", "Config changes", "Changes to the model's config, such as n_layer = 4.")
    tokenizer: Name | None = _key(
        None, "Model", "Tokenizer",
        "The tokenizer's name on the hub, or its folder. It may also be bytes, which needs no download. If unset, it"
        " is the model's own.")
    task: Auto | TaskName = _key(
        "auto", "Model", "Task", "What the model learns. Auto proposes a task from the model and the columns.")
    pooling: Literal["auto", "cls", "mean", "last"] = _key(
        "auto", "Model", "Pooling", "Which tokens the head reads. Auto uses the model's own head, and the mean for T5.")
    dropout: float | None = _key(
        None, "Model", "Dropout",
        "Replaces every dropout probability of the model. If unset, the model keeps its own.", ge=0, lt=1)
    trust_remote_code: bool = _key(
        False, "Model", "Run the model's code",
        "Run Python code that comes with the model. Turn it on only for a model that you trust.")

    train: Location = _key(
        "sample:pydoc", "Data", "Training data",
        "The training data: a file, folder, URL or hub dataset, or two line-aligned text files. Write a hub dataset "
        "as name:subset@split.")
    validation: Location | None = _key(
        None, "Data", "Validation data",
        "The data that is scored during training. If unset, a share of the training rows is held out.")
    validation_share: float = _key(
        0.05, "Data", "Held-out share",
        "The share of the rows that is held out for validation. It applies where there is no validation "
        "data, and 0 holds out none.", ge=0, lt=1)
    test: Location | dict[str, Location] | None = _key(
        None, "Data", "Test data",
        'The test sets, which are scored after training. Give one, or several by name, as in {de = "de.tsv", fr = '
        '"fr.tsv"}.')
    text: Columns = _key(
        [], "Data", "Text columns",
        "The input column, or two for a pair. Write a nested column with dots. If unset, they are proposed from the "
        "data.")
    target: str | None = _key(
        None, "Data", "Target column",
        'The column with the label, number or answer. If unset, it is proposed from the data, and "" means none.')
    rejected: Name | None = _key(
        None, "Data", "Rejected column",
        "For preferences, the column with the worse answer. If unset, it is proposed from the data.")
    label_columns: Columns = _key(
        [], "Data", "Label columns",
        "For multi-label data with a column of 0 and 1 for each label, those columns. If unset, they are proposed from "
        "the data.")
    label_names: Columns = _key(
        [], "Data", "Label names",
        "For multi-label data and tags, the names of the numbers 0, 1, 2 and so on, or a file with a name on each line."
        " If unset, they come from the dataset, or from a labels.txt beside it.")
    prompt: str = _key("", "Data", "Prompt", "A prefix for the text, or a template with {column} in it.")
    chat_template: Auto | bool | Name = _key(
        "auto", "Data", "Chat template",
        "The chat template, in Jinja, that lays out each row. Auto uses the model's own, for conversations and for "
        "prompt and answer columns. It may also be true, false or a template's file.")
    max_length: Auto | Annotated[int, Field(ge=2)] = _key(
        "auto", "Data", "Max length",
        "The most tokens in a row; longer rows are truncated. Auto is 512, or the model's limit if that is lower.")
    max_target_length: Auto | Annotated[int, Field(ge=2)] = _key(
        "auto", "Data", "Max target length",
        "The most tokens in a target or a generated answer. Auto is the same as max_length.")
    max_rows: Count | None = _key(None, "Data", "Max rows", "Use only this many of the first training rows.")
    source_language: str | None = _key(
        None, "Data", "Source language", "The input's language code, for M2M100, mBART and NLLB.")
    target_language: str | None = _key(
        None, "Data", "Target language", "The output's language code, for M2M100, mBART and NLLB.")

    file_format: Literal["auto", "csv", "json", "parquet", "xlsx", "conll", "text"] = _key(
        "auto", "Reading files", "Format", "The files' format. csv covers every separator, and json covers JSON Lines.")
    encoding: Name = _key("auto", "Reading files", "Encoding", "The files' text encoding, such as utf-8 or cp1252.")
    separator: Name = _key("auto", "Reading files", "Separator", "The character between columns, or the word tab.")
    header: Auto | bool = _key("auto", "Reading files", "Header", "Whether the first row names the columns.")
    skip_rows: Auto | Annotated[int, Field(ge=0)] = _key(
        "auto", "Reading files", "Lines to skip", "The number of title lines above the table.")
    quoting: Auto | bool = _key(
        "auto", "Reading files", "Quoting", "Whether double quotes enclose fields, or are ordinary text.")
    decimal: Literal["auto", ".", ","] = _key("auto", "Reading files", "Decimal mark", "The decimal mark of numbers.")
    label_separator: Name = _key(
        "auto", "Reading files", "Label separator",
        "What joins a row's labels in multi-label data, such as ; or the word space. With none, a text is one label.")
    sheet: str | None = _key(None, "Reading files", "Sheet", "Which sheet to read, in a workbook that has several.")

    tuning: Tuning = _key(
        "full", "Tuning", "Tuning",
        "Which weights are trained: all of them, an adapter, or the biases or norms. A new head is always trained.")
    quantize: Literal["none", "int8", "nf4"] = _key(
        "none", "Tuning", "Quantize the base",
        "Quantize the frozen weights to 8 or 4 bits. It needs an adapter, and nf4 with LoRA is QLoRA.")
    lora_rank: Count = _key(8, "Tuning", "LoRA rank", "The rank of LoRA's matrices.")
    lora_alpha: Count = _key(16, "Tuning", "LoRA alpha", "LoRA's update is scaled by alpha / rank.")
    lora_targets: Columns = _key(
        [], "Tuning", "LoRA targets",
        "The names of the layers that get LoRA, such as q_proj. If unset, the blocks' linear layers and experts do.")
    lora_dropout: float = _key(
        0.0, "Tuning", "LoRA dropout", "The dropout on the input of LoRA's matrices.", ge=0, lt=1)
    lora_variant: Literal["plain", "rslora", "dora"] = _key(
        "plain", "Tuning", "LoRA variant",
        "The variant of LoRA. rsLoRA scales the update by alpha / √rank, and DoRA also trains each weight's magnitude.")
    merge: bool = _key(False, "Tuning", "Merge adapter", "Merge the adapter into its base, and save one whole model.")

    strategy: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = _key(
        "auto", "Hardware", "Strategy",
        "What is sharded across the devices. It changes speed and memory, and the result only by rounding.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = _key(
        "auto", "Hardware", "Precision",
        "The number format that the model computes in. All but fp32 are mixed precision, with fp32 master weights.")
    offload: Literal["auto", "none", "optimizer", "all", "nvme"] = _key(
        "auto", "Hardware", "Offload", "Keep the optimizer state, or the weights too, in host memory or on a disk.")
    devices: Auto | Count | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = _key(
        "auto", "Hardware", "Devices",
        "The number of devices per node, or a list of GPU indices. With no GPU, they are CPU processes.")
    micro_batch_size: Auto | Count = _key(
        "auto", "Hardware", "Micro-batch size",
        "The rows in one forward and backward pass on one device. A smaller size needs less memory and more gradient"
        " accumulation steps.")
    activation_checkpointing: Auto | Checkpointing = _key(
        "auto", "Hardware", "Activation checkpointing",
        "Save memory by running all or a share of the blocks again in the backward pass. It is also called gradient "
        "checkpointing. For a decoder's long rows, offload also keeps each block's input in host memory and slices "
        "the MLP.")
    packing: Auto | bool = _key(
        "auto", "Hardware", "Sequence packing",
        "Lay a micro-batch's rows end to end, with no padding and no attention between them. Auto does so where the "
        "model allows it.")
    compile: Auto | bool = _key(
        "auto", "Hardware", "Compile",
        "Use torch.compile on the blocks and on the loss. Auto compiles on a GPU.")
    nvme_path: Name | None = _key(
        None, "Hardware", "NVMe folder",
        "The folder that offload to NVMe writes to. If unset, it is inside the run's folder.")
    deepspeed: dict[str, JsonValue] = _key(
        {}, "Hardware", "DeepSpeed settings", "More keys for DeepSpeed's config, nested as in its JSON.")
    must_fit: bool = _key(
        True, "Hardware", "Must fit", "Refuse to launch a job that is predicted to run out of memory or disk.")

    gpu: Name | None = _key(
        None, "Cluster", "Plan for",
        "A GPU that this machine does not have, by its name, such as V100-32GB, or by its size, such as 48GB.")
    host_memory: float | None = _key(
        None, "Cluster", "Host memory", "The GiB of RAM per node, for hardware that is not here.", gt=0)
    nodes: Count = _key(1, "Cluster", "Nodes", "The number of machines that train together.")
    slurm: bool = _key(False, "Cluster", "Launch with Slurm", "Submit the run with sbatch.")
    slurm_options: dict[str, str | int] = _key(
        {}, "Cluster", "Slurm options", 'Options for sbatch, such as partition = "gpu", time = "4:00:00".')

    batch_size: Count = _key(
        16, "Training", "Global batch size", "The global batch size: the rows in one optimizer step, over all devices.")
    optimizer: Literal["adamw", "adamw_8bit"] = _key(
        "adamw", "Training", "Optimizer",
        "AdamW with fp32 master weights, or adamw_8bit, which needs far less memory. It keeps bf16 weights with "
        "stochastic rounding, and 8-bit moments.")
    learning_rate: Auto | Annotated[float, Field(gt=0)] = _key(
        "auto", "Training", "Learning rate",
        "The peak learning rate. Auto is 5e-5 for full tuning, and otherwise 3e-4. For preferences it is 1e-6 and "
        "1e-5.")
    dpo_beta: float = _key(
        0.1, "Training", "DPO beta",
        "The beta of DPO: a higher one keeps the model closer to what it was before training.", gt=0)
    class_weights: Literal["none", "balanced"] = _key(
        "none", "Training", "Class weights",
        "With balanced, every class counts equally in the training loss, however few rows it has.")
    lr_decay: float = _key(
        1.0, "Training", "Layer-wise decay",
        "Each layer's learning rate is this factor times that of the layer above.", gt=0, le=1)
    schedule: Literal["linear", "cosine", "constant"] = _key(
        "linear", "Training", "Schedule", "How the learning rate decays after the warm-up.")
    warmup: float = _key(
        0.05, "Training", "Warm-up", "The warm-up: a share of all steps if below 1, or else a number of steps.", ge=0)
    weight_decay: float = _key(
        0.01, "Training", "Weight decay", "The weight decay of matrices. Biases and norms get none.", ge=0)
    adam_beta1: float = _key(0.9, "Training", "Adam beta 1", "The decay of Adam's first moment.", ge=0, lt=1)
    adam_beta2: float = _key(0.999, "Training", "Adam beta 2", "The decay of Adam's second moment.", ge=0, lt=1)
    adam_epsilon: float = _key(1e-8, "Training", "Adam epsilon", "Added to the denominator of Adam's update.", gt=0)
    clip: float = _key(
        1.0, "Training", "Gradient clipping", "Clip the gradient to this global norm, or not at all if 0.", ge=0)
    seed: int = _key(
        0, "Training", "Seed", "The seed for new weights, the order of the rows, and dropout.", ge=0, lt=2**31)
    epochs: Count = _key(1, "Training", "Epochs", "The number of epochs to train for.")
    max_steps: Count | None = _key(None, "Training", "Steps", "Train for exactly this many steps, in place of epochs.")
    time_limit: float | None = _key(None, "Training", "Time limit", "End training after this many seconds.", gt=0)

    checkpoint_every: Count | None = _key(
        None, "Checkpoints", "Checkpoint every",
        "Steps between checkpoints, or every half hour if unset. A stop also saves one.")
    keep_checkpoints: Count = _key(2, "Checkpoints", "Keep checkpoints", "How many of the newest checkpoints are kept.")
    final_checkpoint: Auto | bool = _key(
        "auto", "Checkpoints", "Final checkpoint",
        "Keep a checkpoint of the last step if the disk has room, for a fork to continue from. Auto does so except in "
        "a sweep.")
    sync_path: Name | None = _key(
        None, "Checkpoints", "Sync to", "A shared folder or fsspec URL that keeps a copy of the run.")
    hang_timeout: float = _key(
        1800, "Checkpoints", "Hang time-out", "Fail the run after this many seconds with no progress.", gt=0)

    eval_every: Count | None = _key(
        None, "Evaluation", "Evaluate every", "Steps between validations, or each epoch if unset.")
    eval_at_start: bool = _key(
        True, "Evaluation", "Evaluate first",
        "Also score the model before the first step, to compare the result with. That validation counts toward neither "
        "keep_best, early stopping nor the time limit.")
    sample_answers: Auto | Annotated[int, Field(ge=0, le=16)] = _key(
        "auto", "Evaluation", "Sample answers",
        "How many validation prompts the model answers at each validation, for the monitor. Auto is 3 where the model "
        "writes text, unless its weights are offloaded.")
    generate: Auto | bool = _key(
        "auto", "Evaluation", "Generate answers",
        "Score generated text with BLEU and chrF. Auto does so where there are answers, for seq2seq or with a test "
        "set.")
    metric: Metric = _key("loss", "Evaluation", "Metric", "The validation metric for keep_best and early stopping.")
    patience: Count | None = _key(
        None, "Evaluation", "Early stopping", "Stop early after this many validations with no improvement.")
    keep_best: int = _key(
        0, "Evaluation", "Keep best",
        "Make the model from this many of the best validations. With 0, the model is that of the last step.", ge=0)
    average: Literal["best", "uniform_soup", "greedy_soup"] = _key(
        "best", "Evaluation", "Average",
        "How the best validations' weights become the model. It takes the best, their mean, or the mean of those "
        "that help.")
    logger: Name | None = _key(
        None, "Evaluation", "Logger", "Also log to tensorboard, csv, or a Lightning logger given by its import path.")
    logger_options: dict[str, JsonValue] = _key({}, "Evaluation", "Logger options", "The arguments for the logger.")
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
            raise UserError(f"{path} is not a TOML file in UTF-8: {error}. Fix it and try again.") from None
        for key in PATH_KEYS & values.keys():
            values[key] = anchor_paths(values[key], Path(path).parent)
        if isinstance(names := values.get("label_names"), str) or (isinstance(names, list) and len(names) == 1):
            values["label_names"] = anchor_paths(names, Path(path).parent)  # A single name is that of a file.
        if "chat_template" not in values and _ran_without_template(Path(path)):
            values["chat_template"] = False
        return cls(**values)


def _ran_without_template(spec: Path) -> bool:
    """A run's spec has every key of its release. One from before `chat_template` keeps the formatting that it had."""
    try:
        script = spec.with_name("train.py").read_bytes() if spec.name == "spec.toml" else b""
    except OSError:
        return False
    return b'JOB = {"task": ' in script and b"chat_template" not in script and spec.with_name("run.json").exists()


PATH_KEYS = {"model", "tokenizer", "train", "validation", "test", "chat_template", "nvme_path"}
COMMA_KEYS = ("text", "devices", "lora_targets", "label_columns", "label_names")  # Lists that may be typed as a, b.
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


def checkpointed_share(checkpointing: Auto | Checkpointing) -> float:
    return {True: 1.0, "offload": 1.0, "25%": 0.25, "50%": 0.5, "75%": 0.75}.get(checkpointing, 0.0)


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
    if isinstance(value, str) and value not in ("", "auto"):
        path = folder / os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises on an unknown user
        if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
            return str(path.absolute())
    return value


def with_anchored_paths(spec: Spec, folder: Path) -> Spec:
    return spec.replace(**{key: anchor_paths(getattr(spec, key), folder) for key in PATH_KEYS})


def with_settings(spec: Spec, settings: Iterable[str]) -> Spec:
    """Apply `key=value` texts, as `--set` takes them. A dotted key reaches into a table; `none` unsets a key."""
    values = spec.model_dump()
    for dotted, value in map(parse_setting, settings):
        key, _, entry = dotted.partition(".")
        table = values.get(key)
        values[key] = {**(table if isinstance(table, dict) else {}), entry: value} if entry else value
    return Spec(**values)


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key, which may be dotted, and the value of a `key=value` text."""
    dotted, equals, text = setting.partition("=")
    key, _, entry = dotted.strip().partition(".")
    if not equals:
        raise UserError(f"{setting!r} has no value. Write it as key=value.")
    return dotted.strip(), _literal(text) if entry else parse_value(key, text)


def parse_value(key: str, text: str) -> Any:
    """The value that typed text means for one key: the first reading of it that the key accepts."""
    literal = _literal(text)
    readings = [literal, text]
    if text.strip().lower() == "none":
        readings.insert(0, None)
    if "," in text and isinstance(literal, str) and key in COMMA_KEYS:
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
