"""A trace of some steps, on request."""

from pathlib import Path

import torch

from .log import Log

TRACED_STEPS = 2


class Profiler:
    """When a file named profile-requested appears in the run's folder, rank 0 traces its next steps for Perfetto."""

    def __init__(self, log: Log) -> None:
        self.log, self.request = log, log.path.with_name("profile-requested")
        self.trace: torch.profiler.profile | None = None
        self.first = 0

    def before(self, step: int) -> None:
        if step >= self.first + TRACED_STEPS:
            self.finish()
        if not self.trace and self.log.fabric.is_global_zero and self.request.exists():
            self.request.unlink(missing_ok=True)
            self.trace, self.first = torch.profiler.profile(), step
            self.trace.start()

    def finish(self) -> None:
        if self.trace:
            self.log("phase", message="Writing the trace")
            file = Path("traces", f"step-{self.first}.json.gz")
            self.log.path.with_name("traces").mkdir(exist_ok=True)
            self.trace.stop()
            self.trace.export_chrome_trace(str(self.log.path.parent / file))
            self.trace = None
            self.log("trace", step=self.first, file=str(file))
