"""What the plan says of a job that learns from pairs of a better and a worse answer."""

from collections.abc import Iterator

from ...data.facts import DataFacts
from ...spec import Spec, changed_keys
from ...tasks import TASKS
from ..problems import Problem


def pair_problems(spec: Spec, data: DataFacts) -> Iterator[Problem]:
    if not TASKS[data.task].takes_pairs:
        if "dpo_beta" in changed_keys(spec):
            message = f"dpo_beta has no effect, since the task is {data.task} and not preference."
            yield Problem("warning", message, {"dpo_beta": Spec().dpo_beta})
        return
    for name, split in data.tests.items():
        if "rejected" not in split.dialect["convert"] and not spec.generate:
            message = f"The test set {name!r} has no rejected answers to rank, and no answers are generated for it."
            fix = "Add the column" + ", or turn generate on" * (data.layout != "documents")
            yield Problem("error", f"{message} {fix}.")
    if spec.precision == "fp8":
        message = "The reference is scored in bf16, so the rounding of fp8 would show up in the rewards. Use bf16."
        yield Problem("warning", message, {"precision": "bf16"})
    message = "Before its first step, the run scores its pairs once with the untrained model, which is the reference."
    if spec.time_limit and not spec.max_steps:
        yield Problem("warning", f"{message} time_limit does not shorten that, but max_steps or max_rows does.")
    else:
        yield Problem("note", f"{message} That takes about half as long as an epoch.")
