"""From a spec to a plan: every `auto` settled, every problem named, and the script."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..credentials import credential_problems
from ..errors import UserError
from ..hardware import Hardware
from ..script.render import render
from ..spec import PATH_KEYS, Spec, SpecLike, anchor_paths, as_spec, changed_keys
from .auto import choose, reason, settings_of, settle_arithmetic
from .conflicts import conflicts, gpus_used, world_size
from .cures import does_not_fit
from .deepspeed_export import deepspeed_json
from .doctor import before_launch
from .findings import Findings, find
from .fit import Fit, Scales, gib
from .machines import hardware_for
from .outcome import Plan
from .profiles import MODEL_KEYS, adapted, find_profile
from .result import Problem, RefusalError
from .task_rules import settle_lengths
from .training_rules import job_problems, settle_training


def plan(spec: SpecLike) -> Plan:
    """Will it fit, and what should change? A mistake in the spec comes back among the plan's problems."""
    return plan_on(None, spec)


def plan_on(local: Hardware | None, source: SpecLike) -> Plan:
    """As if this machine were `local`."""
    asked = _anchored(as_spec(source))
    if secrets := [Problem("error", message) for message in credential_problems(changed_keys(asked))]:
        return Plan(asked, secrets)
    try:
        hardware = hardware_for(asked, local)
    except RefusalError as refusal:
        return Plan(asked, [Problem("error", str(refusal), refusal.fix)])
    found, clashes = find(asked), conflicts(asked, hardware)
    facts = found.model, found.data, found.tokens
    result = Plan(asked, clashes + found.problems, hardware, world_size(asked, hardware), *facts)
    if not (found.model and found.job) or _blocks_script(clashes):
        return result

    scales = _scales(asked, hardware, found)
    fit = choose(scales)
    spec = scales.spec.replace(**settings_of(fit))
    problems = [*conflicts(spec, hardware), *found.problems, *_memory_problems(scales, fit)]
    problems += job_problems(spec, found.model, found.data) if found.data else []
    problems += before_launch(spec, fit) if hardware.here else []
    if not fit.fits:
        problems.append(does_not_fit(asked, scales, fit, partial(_weigh, local, found)))
    if not hardware.here:  # What this machine cannot reach, the other may.
        problems = [replace(p, severity="warning") if p.only_here and p in found.problems else p for p in problems]
    job, why = replace(found.job, spec=spec, packing=fit.setup.packing), reason(scales, fit)
    script = None if _blocks_script(problems) else render(job)
    return replace(result, spec=spec, problems=problems, job=job, scales=scales, fit=fit, reason=why, script=script)


def sketch(asked: Spec, earlier: Plan, earlier_asked: Spec) -> Fit | None:
    """The memory at once, from an earlier plan of the same model, with no look-up. None if that cannot serve."""
    known, model = earlier.scales, earlier.model
    if not (known and model) or any(getattr(asked, key) != getattr(earlier_asked, key) for key in MODEL_KEYS):
        return None
    try:
        hardware = hardware_for(asked)
        lengths = settle_lengths(asked, model.architecture)
    except RefusalError:
        return None
    if _blocks_script(conflicts(asked, hardware)):
        return None
    kept = {key: getattr(known.spec, key) for key in ("task", "generate") if getattr(asked, key) == "auto"}
    spec = settle_arithmetic(asked.replace(**kept, **lengths), hardware, model)
    # Rows that were cut to the old limit may be of any length.
    tokens = None if known.tokens and known.longest.length == known.limits.length else known.tokens
    return choose(Scales(spec, hardware, adapted(known.profile, known.spec, spec), tokens, known.model_type))


def _anchored(spec: Spec) -> Spec:
    return spec.replace(**{key: anchor_paths(getattr(spec, key), Path.cwd()) for key in PATH_KEYS})


def _scales(asked: Spec, hardware: Hardware, found: Findings) -> Scales:
    assert found.job and found.model
    settled = found.settled | settle_lengths(asked, found.model.architecture)
    spec = settle_arithmetic(settle_training(asked.replace(**settled), found.job.data), hardware, found.model)
    profile = find_profile(replace(found.job, spec=spec), gpus_used(spec, hardware))
    return Scales(spec, hardware, profile, found.tokens, found.model.architecture.model_type)


def _weigh(local: Hardware | None, found: Findings, changed: Spec) -> Fit | None:
    hardware = hardware_for(changed, local)
    return None if _blocks_script(conflicts(changed, hardware)) else choose(_scales(changed, hardware, found))


def _memory_problems(scales: Scales, fit: Fit) -> Iterator[Problem]:
    if failure := scales.profile.failure:
        message = f"This model could not be traced ({failure}), so its activations are a generous rule of thumb."
        yield Problem("warning", message)
    if fit.setup.checkpointing and not scales.profile.can_checkpoint:
        message = "transformers cannot checkpoint this model's activations. Turn activation_checkpointing off."
        yield Problem("error", message, {"activation_checkpointing": "auto"})
    if fit.host_capacity is None and fit.setup.offload != "none":
        yield Problem(
            "note", f"Offload needs {gib(fit.host.peak)} of RAM a node. Set host_memory to have that checked."
        )


def export(spec: SpecLike, path: str | os.PathLike[str]) -> Path:
    """Write the job's standalone script; or, to a .json file, the config that the script gives to DeepSpeed.

    It may be for another machine, so this one's limits do not bar it.
    """
    text = exported_text(plan(spec), path)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    return Path(path)


def exported_text(planned: Plan, path: str | os.PathLike[str]) -> str:
    return deepspeed_json(planned) if Path(path).suffix == ".json" else planned.script or planned.checked_script()


def _blocks_script(problems: list[Problem]) -> bool:
    return any(problem.severity == "error" and not problem.only_here for problem in problems)
