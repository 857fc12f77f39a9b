"""Flags that would have no effect, or not the one that they seem to have."""

from collections.abc import Iterator
from dataclasses import asdict

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..choices import chosen
from ..job.config import Config
from .config_keys import known_config_keys
from .readers.formats import format_of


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
    if chosen.test_sets:
        for name in cfg.test.keys() - cfg.dialects["test"].keys():
            yield f"This script has no test set {name!r}, only {', '.join(cfg.dialects['test'])}. Export it again."
    if chosen.class_weights and (cfg.label_weights.keys() != set(cfg.labels) or min(cfg.label_weights.values()) < 0):
        yield "--label-weights must give each of --labels a weight of 0 or more."
    is_template = any("{" + column + "}" in settings.get("prompt", "") for column in columns)
    if chosen.prompt_template:
        if not is_template:
            yield "In this script --prompt must be a template, with a {column} in it. Export it again for a prefix."
    else:
        if is_template:
            yield "In this script --prompt must be a prefix, with no {column} in it. Export it again for a template."
    if "max_rows" in given and (cfg.max_rows or float("inf")) > cfg.dialects["train"].get("take", float("inf")):
        yield f"This script streams only {cfg.dialects['train']['take']} rows. Export it again for more."


def conflicting_flags(cfg: Config, given: set[str]) -> Iterator[str]:
    yield from conflicting_data_flags(cfg, given)
    if cfg.out == "":
        yield "--out cannot be empty."
    if chosen.sync and cfg.sync_path == "":
        yield "--sync-path cannot be empty."
    if "epochs" in given and cfg.max_steps:
        yield f"--epochs has no effect while max_steps is {cfg.max_steps}. Add --max-steps null."
    if "model_overrides" in given:
        is_architecture = cfg.model in CONFIG_MAPPING
        settings = {"model_type": cfg.model} if is_architecture else PreTrainedConfig.get_config_dict(cfg.model)[0]
        known = known_config_keys(settings) if settings.get("model_type") in CONFIG_MAPPING else settings.keys()
        for key in cfg.model_overrides.keys() - known - Config().model_overrides.keys():
            yield f"The model's config has no key {key!r}, so --model-overrides would not change the model."
    if chosen.keep_best and cfg.average != "best" and cfg.keep_best < 2:
        yield f"{cfg.average} averages several validations, so it needs --keep-best 2 or more."
    if chosen.strategy == "zero":
        if cfg.offload in ("all", "nvme") and cfg.strategy != "zero3":
            yield f"Only zero3 can offload the weights, which offload {cfg.offload} asks for."
        if chosen.quantized and cfg.quantize == "int8" and cfg.strategy == "zero3":
            yield "zero3 cannot shard int8 weights. Use --quantize nf4."
