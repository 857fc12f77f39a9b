"""A job with nothing left to guess, and the parts of the recipe that it takes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..data.facts import DataFacts, Layout, Split
from ..packing import Packing, can_replay
from ..spec import Spec, recomputed_share
from .assemble import Parts

ADAPTERS = ("lora", "ia3")
LOGGERS = {"tensorboard": "lightning.fabric.loggers:TensorBoardLogger", "csv": "lightning.fabric.loggers:CSVLogger"}


@dataclass(frozen=True)
class Job:
    spec: Spec  # pooling is `auto` where the model's own head serves.
    data: DataFacts
    config_changes: dict[str, Any] = field(default_factory=dict)  # What the model's quirks need beyond the user's.
    plain_head: bool = False
    position_bias: bool = False
    packing: Packing | None = None

    @property
    def adapter(self) -> str | None:
        method = self.spec.tuning.partition("_")[0]
        return method if method in ADAPTERS else None

    @property
    def saves_adapter(self) -> bool:
        return bool(self.adapter) and not self.spec.merge

    def values(self) -> dict[str, Any]:
        """The defaults of the script's Config."""
        spec, data = self.spec, self.data
        dialects: dict[str, Any] = {"train": data.train.dialect}
        if data.validation:
            dialects["validation"] = data.validation.dialect
        if data.tests:
            dialects["test"] = {name: split.dialect for name, split in data.tests.items()}
        one_length = data.task == "causal_lm" or spec.max_length == spec.max_target_length
        return spec.model_dump() | {
            "out": "output",
            "resume": False,
            "model_overrides": self.config_changes | spec.model_overrides,
            "tokenizer": spec.tokenizer or spec.model,
            "train": data.train.location,
            "validation": data.validation and data.validation.location,
            "test": {name: split.location for name, split in data.tests.items()},
            "dialects": dialects,
            "target": data.target or "",
            "labels": list(data.label_counts) or [data.target or ""],
            "fixed_length": (data.layout == "stream" and one_length) or bool(self.packing),
            **(asdict(self.packing) if self.packing else {}),
            "recomputed_share": recomputed_share(spec.activation_checkpointing),
            "length_multiple": length_multiple(spec),
            "logger": LOGGERS.get(spec.logger or "", spec.logger),
        }

    def parts(self) -> Parts:
        spec, data = self.spec, self.data
        whole_base = spec.strategy == "ddp" or spec.quantize != "none"
        parts = input_parts(
            data.task, data.layout, [data.train, *filter(None, [data.validation]), *data.tests.values()], spec.prompt
        )
        parts.chosen |= {
            "encoding.holdout": "given" if data.validation else "tail" if data.layout == "stream" else "shuffled",
            "encoding.tokenizer": "utf8" if spec.tokenizer == "bytes" else "named",
            "model.weights": "scratch" if spec.init == "random" else "pretrained",
            "model.adapter": self.adapter or "",
            "objective.head": "own" if spec.pooling == "auto" else "pooled",
            "objective.loss": "fused" if spec.compile is True and self.plain_head else "plain",
            "devices.passes": "packed" if self.packing else "padded",
            "devices.loading": "everywhere" if whole_base else "once",
            "devices.strategy": {"ddp": "ddp" if spec.precision == "fp32" else "ddp_mixed", "fsdp": "fsdp"}.get(
                spec.strategy, "zero"
            ),
            "output.saving": "adapter" if self.saves_adapter else "merged" if self.adapter else "whole",
        }
        if spec.generate is True:
            parts.chosen["evaluation.scoring"] = "generation"
        compile_blocks = spec.compile is True and spec.strategy != "zero3"
        recomputed = recomputed_share(spec.activation_checkpointing)
        optional = {
            "encoding.chat_template": data.layout == "chat",
            "encoding.languages": spec.target_language,
            "model.adapting": self.adapter,
            "model.biases": spec.tuning.endswith(("_bias", "_norm", "_fit")),
            "model.norms": "norm" in spec.tuning,
            "model.float8": spec.precision == "fp8",
            "model.position_bias": self.position_bias,
            "model.tuning": spec.tuning != "full",
            "model.dropout": spec.dropout is not None,
            "model.label_names": data.task in ("classification", "regression"),
            "model.own_code": spec.trust_remote_code,
            "model.pooling": spec.pooling != "auto",
            "model.fresh_head": spec.pooling != "auto",
            "model.quantizing": spec.quantize != "none",
            "model.recomputing": recomputed,
            "objective.compiled_blocks": compile_blocks,
            "objective.compiling": compile_blocks or parts.chosen["objective.loss"] == "fused",
            "objective.head.unpacking": self.packing,
            "devices.replaying": self.packing and can_replay(spec.strategy, spec.precision, recomputed),
            "devices.strategy.large_update": compile_blocks,
            "devices.layer_rates": spec.lr_decay != 1,
            "devices.nvme": spec.offload == "nvme",
            "devices.zero_settings": spec.deepspeed,
            "devices.zero_sums": spec.strategy == "zero2" and spec.precision != "fp32",
            "devices.strategy.loss_scale": parts.chosen["devices.strategy"] != "ddp",
            "checkpoints.syncing": spec.sync_path,
            "evaluation.keeping": spec.keep_best,
            "evaluation.patience": spec.patience,
            "evaluation.testing": data.tests,
            "output.tracking": spec.logger,
        }
        parts.omitted = {module for module, wanted in optional.items() if not wanted}
        return parts


def length_multiple(spec: Spec) -> int:
    """Fused attention copies a mask of any other length, and the blocks would be compiled anew for that case."""
    return 8 if spec.compile is True else 1


def is_template(prompt: str, split: Split) -> bool:
    return any("{" + column + "}" in prompt for column in split.dialect["convert"])


def input_parts(task: str, layout: Layout, splits: list[Split], prompt: str) -> Parts:
    """What training and prediction have in common: how rows are read and fed to the model."""
    examples = {"answers": "translation"}.get(layout, "prefix_lm") if task == "seq2seq" else layout
    return Parts(
        chosen={
            "encoding.prompt": "template" if is_template(prompt, splits[0]) else "prefix",
            "encoding.passages": "stream" if layout == "stream" else "documents",
            "encoding.examples": examples,
            "objective.task": task,
            "evaluation.scoring": {"classification": "classes", "regression": "numbers"}.get(task, "perplexity"),
        },
        entries={
            "READERS": {split.dialect["reader"] for split in splits},
            "CONVERTERS": {kind for split in splits for kind in split.dialect["convert"].values()},
        },
    )
