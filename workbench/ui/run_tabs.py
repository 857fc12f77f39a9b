"""The workbench's tabs for what has been launched: Runs and Predict."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import traitlets

from ..runs import Run, list_runs
from ..runs.summary import summarize
from . import prediction
from .background import Poller, in_thread
from .monitor import Monitor


class RunTabs(Monitor):
    _runs = traitlets.List(traitlets.Dict()).tag(sync=True)
    _prediction = traitlets.Dict().tag(sync=True)
    _tab = traitlets.Unicode("setup").tag(sync=True)

    def __init__(self) -> None:
        self._runs_poller = Poller(self._refresh_runs, 2, self._complain)
        super().__init__()

    # Runs.

    def _on_tab(self, name: str) -> None:
        self._tab = name
        self._runs_poller.wake()

    def _on_open(self, folder: str) -> None:
        self._watch(Run(folder).folder)
        self._on_tab("monitor")
        self.send({"kind": "tab", "name": "monitor"})

    def _refresh_runs(self) -> bool:
        summaries = [summarize(run.folder) for run in list_runs()]
        self._runs = [asdict(summary) for summary in summaries]
        active = [summary for summary in summaries if summary.status in ("running", "stopping")]
        trained = [summary.folder for summary in summaries if summary.has_model]
        if trained and self._tab == "predict" and self._prediction.get("folder") not in trained:
            self._on_pick_model(trained[0])
        if active and self._feed is None:  # As after a kernel's restart.
            self._watch(Path(active[0].folder))
        return bool(active) and self._tab in ("runs", "predict") and self._is_seen

    # Prediction.

    def _on_pick_model(self, folder: str) -> None:
        self._prediction = {"folder": folder}
        self._predict(folder, lambda: {"inputs": prediction.columns_of(Path(folder))})

    def _on_predict_text(self, folder: str, row: dict[str, str]) -> None:
        self._predict(folder, lambda: {"table": prediction.for_text(Path(folder), row)})

    def _on_predict_file(self, folder: str, file: str) -> None:
        self._predict(folder, lambda: {"table": prediction.for_file(Path(folder), file)})

    def _predict(self, folder: str, work: Callable[[], dict[str, Any]]) -> None:
        def show(outcome: dict[str, Any]) -> None:
            if self._prediction.get("folder") == folder:
                self._prediction = {**self._prediction, "busy": False, **outcome}

        show({"busy": True, "table": None, "error": ""})
        in_thread(lambda: show(work()), lambda message: show({"error": message}))
