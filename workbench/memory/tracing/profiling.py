"""A job's model, built by the script's own code, turned into a Profile."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...errors import gist
from ...models.architecture import vocabulary_of
from ...models.families import is_recurrent
from ...recipe.runtime.layers import attends
from ...recipe.runtime.sizes import MLP_SLICES
from ...recipe.runtime.telemetry.flops import size_in
from ...tasks.task import Task
from ..profile import Bytes, Moment, Profile, Shape
from .kernels import gpu_kernels
from .long_rows import offloading, per_token
from .passes import Stack, follow_pass, use_placeholders
from .timeline import Timeline
from .weights import count_weights

PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)


def profile_model(code: Any, task: Task, kernels: str, precision: str, compiled: bool, packed: bool) -> Profile:
    """`code` is the assembled script, and `kernels` is cpu, gpu, or flash for a GPU that has flash attention."""
    with torch.device("meta"):
        model = code.build(code.Config())
    blocks, dtype, config = code.find_blocks(model), code.DTYPES[precision], model.config.get_text_config()
    heads, attending = size_in(config, "num_attention_heads") or 1, sum(map(attends, blocks.values()))
    cache = 2 * attending * config.hidden_size * (size_in(config, "num_key_value_heads") or heads) // heads
    weights = count_weights(model, blocks)
    flops = _flops(code.FlopCounter(model))
    known = Profile(weights, {}, [], flops, len(blocks), config.hidden_size, cache, dtype.itemsize)
    known = replace(known, can_checkpoint=model.supports_gradient_checkpointing)
    # Attention row by row breaks a compiled block into pieces, which keep up to as much as an uncompiled one.
    by_row = packed and (kernels != "flash" or precision == "fp32" or config._attn_implementation != "sdpa")
    try:
        with nullcontext() if kernels == "cpu" else gpu_kernels(kernels == "flash", packed):
            return _trace(code, model, task, known, dtype, compiled and not by_row, kernels != "cpu", packed)
    except Exception as error:
        reason = f"{type(error).__name__}: {gist(error)}"
        return _by_rule_of_thumb(replace(known, failure=reason), config, task)


def _trace(
    code: Any, model: Any, task: Task, known: Profile, dtype: torch.dtype, compiled: bool, offloads: bool, packed: bool
) -> Profile:
    sizes = {size for weight in model.parameters() for size in weight.shape}
    shape = Shape(*[prime for prime in PRIMES if all(size % prime for size in sizes)][:3])
    code.cast_position_tables(model, dtype)
    stacks = use_placeholders(model, code.find_blocks(model), dtype)
    run = code.Evaluator(code.Config(), None)
    run.model = model
    if hasattr(code, "sliced_losses"):
        code.sliced_losses = partial(_on_every_token, code.sliced_losses)

    def follow(stacks: list[Stack] = stacks, length: int = shape.length) -> list[Moment]:
        batch = _batch(task, replace(shape, length=length), packed, model.config.num_labels)

        def loss(timeline: Timeline) -> Tensor:
            code.through_head = partial(_without_logits, timeline)
            return code.row_losses(run, batch).sum()

        return follow_pass(model, stacks, shape, known.weights.whole.trained, loss)

    for change in ("lay_out_position_bias", "use_float8"):
        if hasattr(code, change):
            getattr(code, change)(model)
    if compiled:
        from .fusion import Compiler  # Inductor takes seconds to import.

        compiler = Compiler()
    with torch.no_grad():
        model.eval()
        evaluation = follow()
    model.train()
    training: dict[Any, list[Moment]] = {}
    forwards = {block: block.forward for stack in stacks for block in stack.blocks}
    for blocks_compiled, checkpointed in product((False, True)[: 1 + compiled], (False, True)):
        for block, forward in forwards.items():
            forward = compiler(forward, block) if blocks_compiled else forward
            block.forward = partial(checkpoint, forward, use_reentrant=False) if checkpointed else forward
        training[blocks_compiled, checkpointed] = follow()
    if task.labels_per == "input token":
        if hasattr(code, "slice_mlps"):
            code.slice_mlps(model)
        for block, forward in forwards.items():
            block.forward = (
                partial(offloading, forward) if offloads else partial(checkpoint, forward, use_reentrant=False)
            )
        lean = [replace(stack, keeps_activations=not offloads) for stack in stacks]
        sliced = hasattr(code, "slice_mlps")
        training[False, "offload"] = per_token(follow(lean, shape.length * MLP_SLICES)) if sliced else follow(lean)
    if is_recurrent(model):
        scanned = partial(_with_scans, length=shape.length, chunk=_chunk_length(model))
        training, evaluation = {key: scanned(moments) for key, moments in training.items()}, scanned(evaluation)
    else:
        _check_growth(training[False, False], shape)
    return replace(known, training=training, evaluation=evaluation)


def _on_every_token(sliced_losses: Any, cfg: Any, model: Any, loss: Any, labels: Tensor, inputs: Any) -> Tensor:
    return sliced_losses(cfg, model, loss, labels.clamp(min=0), inputs)


def _without_logits(
    timeline: Timeline, _: Any, labels: Tensor, __: Any, inputs: Any, wanted: list[bool], *___: Any
) -> Any:
    """Stands in for the script's `through_head`. The estimate adds the logits itself."""
    gradients = [torch.zeros_like(given) if on else None for given, on in zip(inputs, wanted, strict=True)]
    timeline.mark_loss(inputs[1], wanted[1], any(wanted))
    return torch.zeros(len(labels)), gradients


def _batch(task: Task, shape: Shape, packed: bool, classes: int) -> dict[str, Tensor]:
    ids = torch.full((shape.rows, shape.length), 3)
    mask = torch.ones_like(ids)
    mask[0, -1] = packed  # With no padding at all, transformers skips the mask, as packing does.
    labels = torch.tensor(task.sample_labels(shape.rows, shape.length, shape.target_length))
    labels = labels.repeat(1, classes) if task.labels_per == "class" else labels
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _chunk_length(model: Any) -> int:
    """The tokens that a recurrent layer takes at once. The delta rule's number is in no config."""
    has_delta_rule = any("Delta" in type(module).__name__ for module in model.modules())
    return size_in(model.config.get_text_config(), "chunk_size", "mamba_chunk_size") or (64 if has_delta_rule else 1)


def _with_scans(moments: list[Moment], length: int, chunk: int) -> list[Moment]:
    """A recurrent layer makes its tensors chunk by chunk, so their sizes do not show that they grow with the length."""
    chunks, grown = math.ceil(length / chunk), []
    for moment in moments:
        per_chunk = moment.live.get((1, 0, 0), 0) / chunks
        per_token = moment.live.get((1, 1, 0), 0) + per_chunk / chunk
        # One chunk more stands for the padding of the last.
        grown.append(replace(moment, live=moment.live | {(1, 0, 0): per_chunk, (1, 1, 0): per_token}))
    return grown


def _check_growth(moments: list[Moment], shape: Shape) -> None:
    terms = max((moment.live for moment in moments), key=shape.size)
    unexplained = {powers: factor for powers, factor in terms.items() if powers[0] and not any(powers[1:])}
    explained = {powers: factor for powers, factor in terms.items() if any(powers[1:])}
    if shape.size(unexplained) > shape.size(explained):
        raise ValueError("the model pads its rows to a length of its own")


def _by_rule_of_thumb(known: Profile, config: Any, task: Task) -> Profile:
    """A generous estimate: 40 numbers for each token, layer and unit of width, and 14 bytes per logit."""
    block = 40 * config.hidden_size * known.itemsize
    per_token = 0.0 if task.new_head else 14.0 * vocabulary_of(config)
    logits = {(1, 0, 1) if task.labels_per == "target token" else (1, 1, 0): per_token}

    def holding(token_bytes: float) -> list[Moment]:
        live = {(1, 1, 0): token_bytes, (1, 0, 1): token_bytes}
        return [Moment("head", {powers: size + logits.get(powers, 0) for powers, size in live.items()}, 1.0)]

    by_checkpointing = {False: holding(block * known.layers), True: holding(block * (1 + known.layers / 20))}
    training = {(compiled, on): moments for compiled in (False, True) for on, moments in by_checkpointing.items()}
    return replace(known, training=training, evaluation=holding(block))


def _flops(counter: Any) -> Bytes:
    pair, per = counter.per_pair, counter.per
    return {
        (1, 0, 0): per["row"],
        (1, 1, 0): per["input"],
        (1, 0, 1): per["output"],
        (1, 2, 0): pair * counter.stack,
        (1, 0, 2): pair * counter.decoders / 2,
        (1, 1, 1): pair * counter.decoders,
    }
