"""The part of the workbench that holds the Results tab."""

from pathlib import Path
from typing import Any

import traitlets

from ...errors import UserError
from ...runs.analysis.summary import Summary
from ..background import Poller
from ..monitor import Monitor
from .chat import ChatSection
from .failures import FailuresSection
from .fork import ForkSection
from .prediction import PredictSection
from .scores import ScoresSection
from .section import Section
from .ship import ShipSection

SECTIONS = (ScoresSection, FailuresSection, PredictSection, ChatSection, ForkSection, ShipSection)


class ResultsTab(Monitor):
    _runs_poller: Poller  # A subclass makes it.

    _results = traitlets.Dict().tag(sync=True)  # The runs to pick from, and the one that is picked.
    _section = traitlets.Unicode("scores").tag(sync=True)
    # Each section's state, which names the run that it belongs to.
    _scores = traitlets.Dict().tag(sync=True)
    _failures = traitlets.Dict().tag(sync=True)
    _predict = traitlets.Dict().tag(sync=True)
    _chat = traitlets.Dict().tag(sync=True)
    _fork = traitlets.Dict().tag(sync=True)
    _ship = traitlets.Dict().tag(sync=True)

    def _prepare(self) -> None:
        self._wanted_run: Path | None = None
        self._sections: dict[str, Section] = {}
        # A chat or a report is still there when its run is picked again. A deleted run's name may be used again.
        self._visited: dict[tuple[Path, float], dict[str, Section]] = {}
        super()._prepare()

    def _on_open(self, folder: str) -> None:
        raise NotImplementedError

    def _on_pick_run(self, folder: str) -> None:
        self._wanted_run = Path(folder)
        self._runs_poller.wake()

    def _on_section(self, name: str) -> None:
        self._section = name
        self._runs_poller.wake()

    def _on_request(self, folder: str, section: str, request: str, **details: Any) -> None:
        asked = self._sections.get(section)
        if asked is None or asked.folder != Path(folder):
            raise UserError(f"{Path(folder).name} is no longer the picked run, so nothing was done. Pick it again.")
        getattr(asked, f"on_{request}")(**details)

    def _draw_section(self, section: Section) -> None:
        if self._sections.get(section.name) is section:
            setattr(self, f"_{section.name}", section.state)

    def _refresh_results(self, runs: list[Summary]) -> None:
        with self._lock:
            wanted = [run for run in runs if run.folder == self._wanted_run]
            picked = next(iter([*wanted, *(run for run in runs if run.has_model), *runs]), None)
            self._wanted_run = picked.folder if picked else None
            known = {(run.folder, run.created) for run in runs}
            self._visited = {key: sections for key, sections in self._visited.items() if key in known}
            if picked:
                self._open_sections(picked)
                self._sections[self._section].refresh(picked)
            self._results = {
                "runs": [{"name": run.folder.name, "folder": str(run.folder)} for run in runs],
                "folder": str(picked.folder) if picked else "",
                "status": picked and picked.state.status,
                "steps": picked and picked.steps,
            }

    def _open_sections(self, run: Summary) -> None:
        if (key := (run.folder, run.created)) not in self._visited:
            self._visited[key] = {kind.name: kind(run.folder, self) for kind in SECTIONS}
        if self._visited[key] is not self._sections:
            for section in self._sections.values():
                section.leave()
            self._sections = self._visited[key]
            for section in self._sections.values():
                self._draw_section(section)
