"""The lines in which speed.py tells of a run of the script."""

import statistics
from itertools import pairwise

from harness import Case, gib
from trials import Figures, Trial, settings_line

PARTS = ("data", "forward", "backward", "optimizer")


def report_speed(case: Case, trial: Trial, top_kernels: int) -> None:
    steps, planned, counted = trial.of_kind("step"), trial.planned, trial.counted
    medians = {key: statistics.median(step[key] or 0 for step in counted) for key in ("padding", "tflops", "wall")}
    parts = "/".join(
        f"{statistics.median(step.get(f'{part}_seconds', 0) for step in counted) * 1e3:.0f}" for part in PARTS
    )
    recompiled = {late["step"]: late["graphs"] - early["graphs"] for early, late in pairwise(steps)}
    recompiled = {step: count for step, count in recompiled.items() if count}
    speed = (
        f"{trial.speed:,.0f} tokens/s (plan {planned['speed'] or 0:,.0f}), {settings_line(planned)}, "
        f"{trial.tokens:,.0f} tokens a step, padding {medians['padding']:.0%}, {medians['tflops']:.0f} TFLOPS, "
        f"step {medians['wall'] * 1e3:.0f} ms ({parts}), slowest {max(step['wall'] for step in counted) * 1e3:.0f}, "
        f"loss {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f}"
    )
    graphs = f"{steps[0]['graphs']} graphs, then {sum(recompiled.values())} more"
    graphs += f" at steps {list(recompiled)}: {steps[-1]['guards'][-1:]}" if recompiled else ""
    lines = [speed, f"{memory_line(trial)}, first step {steps[0]['seconds']:.0f} s, {graphs}"]
    lines += [f"reference alone: {1 / one['seconds_per_token']:,.0f} tokens/s" for one in trial.of_kind("reference")]
    lines += [launch_line(trial)] if trial.probe.launch else []
    lines += [checkpoint_line(trial)] if trial.probe.checkpoint else []
    lines += [save_line(trial)] if trial.probe.saves else []
    lines += [profile_lines(step["profile"], top_kernels) for step in steps if "profile" in step]
    lines += [f"note: {note[:200]}" for note in trial.notes]
    case.report("\n  ".join(lines), speed=trial.speed, planned=planned, measured=trial.memory, events=trial.events)


def memory_line(trial: Trial) -> str:
    """Each pair is planned/measured, in GiB."""
    planned, seen = trial.planned, trial.memory
    peak, needed = planned["memory"]["peak"], planned["memory"]["needed"]
    return (
        f"peak {gib(peak)}/{gib(seen['allocated'])} {peak / seen['allocated'] - 1:+.1%}, "
        f"needed {gib(needed)}/{gib(seen['held'])}{' TOO LOW' * (needed < seen['held'])}, "
        f"host {gib(planned['host'])}/{gib(seen['host_unmapped'])}"
    )


def launch_line(trial: Trial) -> str:
    """From the start of Python to the end of the first step, with empty caches. Planning comes before that."""
    first = trial.of_kind("step")[0]["after"]
    phases = [
        (event["message"].split()[-1], event["after"]) for event in trial.of_kind("phase") if event["after"] < first
    ]
    spans = pairwise([("imports", 0), *phases, ("", first)])
    parts = ", ".join(f"{name.lower()} {end - start:.1f}" for (name, start), (_, end) in spans)
    others = f"{trial.probe.launch}, {trial.busy_cores:.1f} cores busy; planning took {trial.planned['seconds']:.0f} s"
    return f"launch to first step {first:.1f} s ({parts}; {others})"


def checkpoint_line(trial: Trial) -> str:
    """The wait is all that the following steps took beyond their usual time."""
    steps, at = trial.of_kind("step"), trial.probe.steps + trial.probe.profile
    waited = sum(step["wall"] - step["tokens_per_second"] * step["seconds"] / trial.speed for step in steps[at:])
    written = [f"{event['time'] - steps[at - 1]['time']:.1f} s" for event in trial.of_kind("checkpoint")] or ["NEVER"]
    stood = steps[at]["wall"] - steps[at]["seconds"]
    return f"checkpoint: training stood for {stood:.2f} s and lost {waited:.2f} s in all; written after {written[0]}"


def save_line(trial: Trial) -> str:
    return f"saved in {trial.of_kind('end')[0]['time'] - trial.of_kind('step')[-1]['time']:.0f} s"


def profile_lines(profile: Figures, top_kernels: int) -> str:
    kinds = ", ".join(f"{kind} {spent:.0f}" for kind, spent in profile["kinds"].items())
    lines = [f"profile, ms: {kinds}, idle {profile['idle']:.0f}; {profile['launches']} launches"]
    lines += [f"{spent} x{calls} {name[:64]}" for name, spent, calls in profile["kernels"][:top_kernels]]
    return "\n    ".join(lines)
