"""From a spec to a plan: every `auto` settled, every problem named, and the script."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..credentials import credential_problems
from ..errors import RefusalError, UserError
from ..hardware import Hardware, gib
from ..outputs import refuse_input, writing
from ..placement import gpus_used, hardware_for, world_size
from ..script.job import Job, is_causal
from ..script.render import render
from ..spec import PATH_KEYS, Spec, SpecLike, as_spec, changed_keys, with_anchored_paths
from ..strategies import STRATEGIES
from .launch_checks import before_launch
from .plan import Plan
from .probe import helper
from .probe.facts import JobFacts
from .probe.lookup import look_up
from .probe.profiles import MODEL_KEYS, adapted, find_profile
from .problems import Problem
from .rows.client import JobRows, Watcher, progress_bar
from .rules.conflicts import conflicts
from .rules.labels import label_problems
from .rules.task import settle_lengths
from .rules.training import job_problems, nf4_problems, settle_training, warmup_problems
from .search.auto import choose, reason, settings_of, settle_arithmetic
from .search.fit import Estimator, Fit
from .search.fixes import does_not_fit, without_offload
from .search.packing import settle_packing, unpacked_problems


def plan(spec: SpecLike) -> Plan:
    """Will it fit, and what should change? A mistake in the spec comes back among the plan's problems."""
    with progress_bar() as show_progress:
        return plan_on(None, spec, show_progress)


def plan_on(local: Hardware | None, source: SpecLike, keep_checking: Watcher = lambda _: True) -> Plan:
    """The plan as it would be if this machine were `local`.

    If `keep_checking` ends the check of the rows early, the plan allows for rows of the full length.
    """
    asked = with_anchored_paths(as_spec(source), Path.cwd())
    if secrets := [Problem("error", message) for message in credential_problems(changed_keys(asked))]:
        return Plan(asked, secrets)
    try:
        hardware = hardware_for(asked, local)
    except RefusalError as refusal:
        return Plan(asked, [Problem("error", str(refusal), refusal.fix)])
    found, clashes = look_up(asked), conflicts(asked, hardware)
    if rows := _rows_of(asked, found):
        tokens = rows.check(keep_checking)
        found = replace(found, tokens=tokens, problems=found.problems + tokens.problems)
    facts = found.model, found.data, found.tokens, rows
    result = Plan(asked, clashes + found.problems, hardware, world_size(asked, hardware), *facts, job=found.job)
    if not (found.model and found.job) or _blocks_script(clashes):
        return result

    estimator = _estimator(asked, hardware, found)
    fit = choose(estimator)
    spec = estimator.spec.replace(**settings_of(fit), packing=bool(fit.setup.packing or fit.setup.tokens_per_row))
    problems = [*conflicts(spec, hardware), *found.problems, *_memory_problems(estimator, fit)]
    problems += unpacked_problems(asked, spec, found.model, found.job.data.layout)
    problems += job_problems(spec, found.model, found.data) if found.data else []
    problems += (
        label_problems(asked, replace(found.job, spec=spec), found.model.architecture.kind) if found.data else []
    )
    problems += nf4_problems(spec, found.model, bool(hardware.gpus))
    problems += warmup_problems(spec, found.tokens.train_examples if found.tokens else None)
    problems += before_launch(spec, fit) if hardware.here else []
    if not fit.fits:
        problems.append(does_not_fit(asked, estimator, fit, partial(_estimate, local, found)))
    else:
        problems += without_offload(asked, fit, partial(_estimate, local, found))
    if not hardware.here:  # What this machine cannot reach, the other may.
        problems = [replace(p, severity="warning") if p.only_here and p in found.problems else p for p in problems]
    job = replace(found.job, spec=spec, packing=fit.setup.packing, tokens_per_row=fit.setup.tokens_per_row)
    why = reason(estimator, fit)
    script = None if _blocks_script(problems) else render(job)
    return replace(
        result, spec=spec, problems=problems, job=job, estimator=estimator, fit=fit, reason=why, script=script
    )


def sketch(asked: Spec, earlier: Plan, earlier_asked: Spec) -> Fit | None:
    """The memory at once, from an earlier plan of the same model, with no look-up. None if that cannot serve."""
    known, model = earlier.estimator, earlier.model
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
    spec = settle_packing(spec, model, earlier.data.layout if earlier.data else "")
    # Rows that were cut to the old limit may be of any length.
    tokens = None if known.tokens and known.longest.length == known.limits.length else known.tokens
    return choose(Estimator(spec, hardware, adapted(known.profile, known.spec, spec), tokens, model, known.results))


def _rows_of(asked: Spec, found: JobFacts) -> JobRows | None:
    if not (found.job and found.model) or any(problem.severity == "error" for problem in found.problems):
        return None
    return JobRows(replace(found.job, spec=found.job.spec.replace(seed=asked.seed)), found.model)


def _estimator(asked: Spec, hardware: Hardware, found: JobFacts) -> Estimator:
    assert found.job and found.model
    settled = found.settled | settle_lengths(asked, found.model.architecture)
    spec = settle_arithmetic(settle_training(asked.replace(**settled), found.job.data), hardware, found.model)
    spec = settle_packing(spec, found.model, found.job.data.layout)
    profile = find_profile(replace(found.job, spec=spec), gpus_used(spec, hardware))
    return Estimator(spec, hardware, profile, found.tokens, found.model, _result_bytes(spec, found.job))


def _result_bytes(spec: Spec, job: Job) -> int:
    """A test set is scored while the last validation's results are still held."""
    data = job.data
    validation = data.validation.rows if data.validation else int((data.train.rows or 0) * spec.validation_share)
    tested = max((split.rows or 0 for split in data.tests.values()), default=0)
    return 4 * len(data.label_counts) * ((validation or 0) + tested) * (job.task.labels_per != "word")


def _estimate(local: Hardware | None, found: JobFacts, changed: Spec) -> Fit | None:
    hardware = hardware_for(changed, local)
    return None if _blocks_script(conflicts(changed, hardware)) else choose(_estimator(changed, hardware, found))


def _memory_problems(estimator: Estimator, fit: Fit) -> Iterator[Problem]:
    if failure := estimator.profile.failure:
        message = f"This model could not be traced ({failure}), so its activations are a generous rule of thumb."
        yield Problem("warning", message)
    if fit.setup.checkpointing and not estimator.profile.can_checkpoint:
        message = "transformers cannot checkpoint this model's activations. Turn activation_checkpointing off."
        yield Problem("error", message, {"activation_checkpointing": "auto"})
    if fit.setup.offloads_activations and not is_causal(estimator.spec):
        message = "Activations are offloaded only for a decoder that writes text. Set activation_checkpointing to true."
        yield Problem("error", message, {"activation_checkpointing": True})
    if fit.host_capacity is None and (fit.setup.offload != "none" or fit.setup.offloads_activations):
        yield Problem(
            "note", f"Offload needs {gib(fit.host.peak)} of RAM per node. Set host_memory to have that checked."
        )


def export(spec: SpecLike, path: str | os.PathLike[str]) -> Path:
    """Write the job's standalone script; or, to a .json file, the config that the script gives to DeepSpeed.

    It may be for another machine, so this one's limits do not bar it. A file that you wrote or edited there is first
    copied to NAME.bak.
    """
    planned, output = plan(spec), Path(path)
    splits = [planned.data.train, planned.data.validation, *planned.data.tests.values()] if planned.data else []
    inputs = [spec, as_spec(spec).model_dump(include={*PATH_KEYS, "label_names"} - {"nvme_path"})]
    refuse_input(output, [*inputs, *(split.location for split in splits if split)])
    text = exported_text(planned, path)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    return Path(path)


def exported_text(planned: Plan, path: str | os.PathLike[str]) -> str:
    return _deepspeed_json(planned) if Path(path).suffix == ".json" else planned.script or planned.checked_script()


def _deepspeed_json(planned: Plan) -> str:
    if not (planned.job and planned.model and planned.fit and planned.script):
        raise UserError("\n".join(problem.message for problem in planned.errors))
    if not STRATEGIES[planned.spec.strategy].uses_deepspeed:
        raise UserError(
            f"The strategy {planned.spec.strategy} does not use DeepSpeed. Set it to zero1, zero2 or zero3."
        )
    sizes = (
        planned.model.parameters,
        planned.model.width,
        planned.estimator and planned.estimator.profile.weights.largest.parameters,
    )
    config = helper.call(
        "workbench.deepspeed_config.exporting:resolve",
        planned.job,
        *sizes,
        planned.fit.setup.accumulation_steps,
        bool(planned.fit.capacity),
    )
    return json.dumps({"train_batch_size": planned.spec.batch_size, **config}, indent=2) + "\n"


def _blocks_script(problems: list[Problem]) -> bool:
    return any(problem.severity == "error" and not problem.only_here for problem in problems)
