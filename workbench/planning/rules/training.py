"""What a job's training settings settle to, and which of them its model and data rule out."""

from collections.abc import Iterator

from ...data.facts import DataFacts
from ...models.facts import T5_FAMILY, ModelFacts
from ...recipe.runtime.sizes import NF4_BLOCK
from ...script.job import ADAPTERS, GENERATED_METRICS, Job
from ...spec import Spec
from ...strategies import STRATEGIES
from ...tasks import TASKS
from ..problems import Problem
from .pairs import pair_problems

NARROWEST_FOR_FP8 = 1536


def settle_training(spec: Spec, data: DataFacts) -> Spec:
    task = TASKS[data.task]
    wants_text = task.labels_per == "target token" or bool(data.tests) or spec.metric in GENERATED_METRICS
    return spec.replace(
        learning_rate=task.learning_rates[spec.tuning != "full"]
        if spec.learning_rate == "auto"
        else spec.learning_rate,
        generate=_has_answers(data) and wants_text if spec.generate == "auto" else spec.generate,
        # Dropout would set the model apart from its reference, which is scored without.
        dropout=0.0 if spec.dropout is None and task.takes_pairs else spec.dropout,
        # An adapter alone would be useless, since its random base exists nowhere else.
        merge=spec.merge or (spec.init == "random" and spec.tuning.startswith(ADAPTERS)),
    )


def _has_answers(data: DataFacts) -> bool:
    return TASKS[data.task].writes_text and data.layout in ("answers", "chat")


def warmup_problems(spec: Spec, train_examples: int | None) -> Iterator[Problem]:
    steps = spec.max_steps or spec.epochs * -(-(train_examples or 0) // spec.batch_size)
    if 0 < steps < spec.warmup:
        message = (
            f"The warm-up of {spec.warmup:,.0f} steps is longer than the run's {steps:,}, so the learning rate reaches "
            f"only {steps / spec.warmup:.0%} of learning_rate. Lower warmup, which below 1 is a share of all steps."
        )
        yield Problem("warning", message, {"warmup": Spec.model_fields["warmup"].default})


def nf4_problems(spec: Spec, model: ModelFacts, has_gpus: bool) -> Iterator[Problem]:
    if spec.quantize == "nf4" and not has_gpus and model.width % NF4_BLOCK:
        message = (
            f"On a CPU with AVX-512, bitsandbytes misreads nf4 weights unless their width is a multiple of "
            f"{NF4_BLOCK}, and this model's is {model.width}. Train on a GPU, or set quantize to none."
        )
        yield Problem("warning", message, {"quantize": "none"})


def job_problems(spec: Spec, model: ModelFacts, data: DataFacts) -> Iterator[Problem]:
    if spec.generate and not _has_answers(data):
        yield Problem("error", "This data has no answers to generate. Turn generate off.", {"generate": "auto"})
    yield from pair_problems(spec, data)
    metrics = Job(spec, data).metrics
    if spec.metric not in metrics:
        yield Problem(
            "error", f"This job has no {spec.metric}. Set metric to one of {', '.join(metrics)}.", {"metric": "loss"}
        )
    held_out = (data.train.rows or 10**9) * spec.validation_share >= (10 if data.layout == "stream" else 1)
    if not (data.validation or held_out):
        if spec.keep_best or spec.patience:
            yield Problem(
                "error", "keep_best and early stopping need validation rows. Set validation, or raise validation_share."
            )
        elif spec.validation_share:
            yield Problem("note", "There are too few rows to hold any out, so there will be no validation.")
    if model.architecture.model_type == "laguna" and spec.tuning.startswith("lora") and not spec.lora_targets:
        message = "peft cannot load LoRA on this model's shared experts again. Set lora_targets to its attention."
        yield Problem("error", message, {"lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"]})
    if model.experts and spec.quantize == "int8":
        message = "The experts are not quantized, because int8 takes only linear layers. Set quantize to nf4."
        yield Problem("warning", message, {"quantize": "nf4"})
    if spec.precision == "fp16" and model.architecture.model_type in T5_FAMILY:
        yield Problem("warning", "T5 models often overflow in fp16. Use bf16 or fp32.", {"precision": "auto"})
    if spec.precision == "fp8" and model.width % 16:
        message = f"fp8 needs a width that is a multiple of 16, and this model's is {model.width}. Use bf16."
        yield Problem("error", message, {"precision": "bf16"})
    elif spec.precision == "fp8" and model.width < NARROWEST_FOR_FP8:
        message = f"At a width of {model.width}, casting to fp8 is likely to cost more than it saves."
        yield Problem("warning", f"{message} Use bf16.", {"precision": "bf16"})
    if spec.compile and STRATEGIES[spec.strategy].gathers_inside_blocks:
        yield Problem("note", "Under ZeRO-3 the blocks are not compiled, since DeepSpeed gathers weights inside them.")
