"""The training loop."""

import math
import signal
import sys
import time
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import psutil
import torch
from lightning.fabric import Fabric
from torch import Tensor

from .checkpoints.opening import open_run
from .checkpoints.requests import SAVE, STOP, listen, take_request
from .checkpoints.restoring import restore_checkpoint
from .checkpoints.sameness import fingerprint
from .checkpoints.saving import save_checkpoint
from .checkpoints.syncing import start_syncing, sync_events, sync_files
from .config import Config, parse_flags
from .devices.batches import begin_pass
from .devices.heartbeat import heartbeat
from .devices.loading import load_model
from .devices.nvme import build_disk_op, clear_swap
from .devices.optimizer import learning_rate
from .devices.processes import start_processes
from .devices.replaying import Replay, replay_passes
from .devices.steps import Steps, seed_dropout
from .devices.strategy import Trainer
from .encoding.holdout import load_splits
from .encoding.languages import force_target_language
from .encoding.tokens import build_tokenizer, tokenize
from .evaluation.keeping import discard_kept, keep_if_best, restore_best
from .evaluation.patience import out_of_patience
from .evaluation.scoring import assess
from .evaluation.testing import score_tests
from .kinds import Batch, Model
from .model.float8 import use_float8
from .model.label_names import require_target
from .model.own_code import register_own_code
from .model.position_bias import lay_out_position_bias
from .model.recomputing import checkpoint_activations
from .objective.compiled_blocks import compile_blocks
from .objective.compiling import announce_compiling, report_compiling
from .objective.task import row_losses
from .output.flops import FlopCounter, peak_tflops
from .output.log import Log
from .output.profiling import Profiler
from .output.publishing import save_model
from .output.timing import StepClock, Utilization
from .output.tracking import attach_logger
from .output.watchdog import Watchdog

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
    peak += Replay.held
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def train(cfg: Config, fabric: Fabric, log: Log) -> None:
    log("phase", message="Downloading and reading the data and the tokenizer")
    with fabric.rank_zero_first(local=True):
        tokenizer, (rows, validation) = build_tokenizer(cfg), load_splits(cfg)
    require_target(cfg, rows)
    log("phase", message="Tokenizing")
    examples = tokenize(cfg, fabric, tokenizer, rows)
    per_epoch = math.ceil(len(examples) / cfg.batch_size)
    total_steps = cfg.max_steps or cfg.epochs * per_epoch

    build_disk_op(log)
    clear_swap(cfg, fabric)
    log("phase", message="Downloading and loading the model")
    register_own_code(cfg, cfg.model)
    model = load_model(cfg, fabric)
    sizes = {"parameters": model.num_parameters(), "trainable_parameters": model.num_parameters(only_trainable=True)}
    count = FlopCounter(model)
    force_target_language(model, tokenizer)
    checkpoint_activations(cfg, model)
    lay_out_position_bias(model)
    use_float8(model)
    compile_blocks(cfg, model)
    log("phase", message="Placing the model on the devices")
    trainer = Trainer(cfg, fabric, model)
    replay_passes(trainer)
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
            progress.reason = progress.reason or out_of_patience(cfg, history)

    heartbeat.set()
    began, saved, request = time.monotonic() - progress.seconds, time.monotonic(), 0
    validate_if_due()  # A stop does not wait for one.
    log("phase", message="Taking the first step")
    announce_compiling(log)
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
        report_compiling(log)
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
        sync_files(log)
        log("end", step=log.step, status="stopped")
        return
    score_tests(cfg, trainer, tokenizer, log)
    sync_files(log)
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
            attach_logger(cfg, fabric)
            start_syncing(cfg, fabric, log)
            train(replace(cfg, resume=False), fabric, log)  # The settings are the key to the cached tokens.
        except Exception as error:
            watchdog.fail(f"{type(error).__name__}: {error}", traceback.format_exc())
            raise
        finally:
            watchdog.close()
            sync_events(timeout=15 if sys.exception() else 600)
            if sys.exception():  # Leaving a broken process group can hang, so torchrun's signal must end this.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
