"""The workbench's Runs tab, including sweeps and the export for a cluster."""

from collections.abc import Callable
from pathlib import Path

import traitlets

from ..credentials import refuse_credentials
from ..errors import UserError
from ..planning.planner import plan
from ..runs.analysis.comparison import Comparison
from ..runs.analysis.summary import summarize
from ..runs.fixing import spec_of
from ..runs.launch.cluster import BATCH_FILE, export_files, node_commands
from ..runs.launch.control import FolderKeptError, delete
from ..runs.launch.launcher import launch_request
from ..runs.run import Run
from ..runs.sweeps.grid import expand, parse_grid
from ..runs.sweeps.sweep import Sweep, request_sweep_stop, start_sweep
from ..spec import Spec, changed_keys
from . import form
from .background import Poller, in_thread
from .files import free_path
from .messages import in_parts
from .notices import Notice
from .results.tab import ResultsTab
from .run_table import Overlay, RunList, table_view
from .setup.plan_view import export_caution
from .setup.tab import SetupTab
from .wording import counted, listed


class RunTabs(ResultsTab, SetupTab):
    _runs = traitlets.Dict().tag(sync=True)
    _overlay = traitlets.List(traitlets.Dict()).tag(sync=True)
    _sweep = traitlets.Dict().tag(sync=True)

    def _prepare(self) -> None:
        self._runs_poller = Poller(self._refresh_runs, 2, self._show_error)
        self._run_list, self._picked_curves = RunList(), Overlay()
        self._shown_sweep = ""
        self._picked: list[Path] = []
        self._axes: list[list[str]] = []  # Each line of the new sweep: a key and its values, as typed.
        self._sweep = {"keys": {key: form.as_sweep_key(key) for key in Spec.model_fields}}
        super()._prepare()

    def _subject_of(self, place: str) -> object:
        if place == "sweep":
            return self._axes, self._shown_sweep, self._subject_of("actions")
        return (self._picked, self._shown_sweep) if place == "runs" else super()._subject_of(place)

    # Runs.

    def _on_tab(self, name: str) -> None:
        super()._on_tab(name)
        self._on_grid(self._axes)  # The form may have changed.
        self._runs_poller.wake()

    def _show_tab(self, name: str) -> None:
        self._on_tab(name)
        self.send({"kind": "tab", "name": name})

    def _on_open(self, folder: str) -> None:
        self._watch(Run(folder).folder)
        self._show_tab("monitor")

    def _on_see_results(self, folder: str) -> None:
        self._wanted_run, self._section = Path(folder), "scores"
        self.send({"kind": "results", "folder": folder})
        self._show_tab("results")

    def _refresh_runs(self) -> bool:
        runs = self._run_list.read()
        active = [run.folder for run in runs if run.state.active]
        if self._tab == "runs":
            self._runs = table_view(runs, self._shown_sweep)
            self._overlay = self._picked_curves.view([folder for folder in self._picked if folder.exists()])
        if self._tab == "results":
            self._refresh_results(runs)
        self._board.drop_outdated()
        if active and self._feed is None:  # For example, after a kernel restart.
            self._watch(next((run.folder for run in runs if run.state.status == "running"), active[-1]))
        return (bool(active) or self._views > 0) and self._tab in ("runs", "results") and self._is_seen

    def _on_show_sweep(self, name: str) -> None:
        self._shown_sweep = name
        self._runs_poller.wake()

    def _on_pick(self, folders: list[str]) -> None:
        self._picked = list(map(Path, folders))
        self._runs_poller.wake()

    def _on_to_form(self, folder: str) -> None:
        spec = form.with_short_paths(spec_of(Path(folder)))
        caution = " That run had trust_remote_code on. Turn it on again if you trust the model."
        message = f"The form now holds the settings of {Path(folder).name}.{caution * spec.trust_remote_code}"
        # Planning would run the model's code at once, and the folder may come from someone else.
        self._replace_all(spec.replace(trust_remote_code=False), message)
        self._show_tab("setup")

    def _on_export_runs(self, folders: list[str]) -> None:
        """The file has the table's columns, however few of its runs are picked."""

        def write() -> None:
            path = free_path(Path(f"{self._runs.get('sweep') or 'runs'}.csv").absolute())
            shown = [summarize(Path(row["folder"])) for row in self._runs["rows"]]
            Comparison.of(shown).only(list(map(Path, folders))).write_csv(path)
            message = f"Wrote {counted(len(folders), 'run')} to {path}."
            self._board.show("runs", Notice("success", message, path.exists, [str(path)]))

        in_thread(write, self._board.failure_at("runs"))

    def _on_delete(self, folders: list[str]) -> None:
        def remove() -> None:
            for folder in map(Path, folders):
                try:
                    delete(folder)
                except FolderKeptError as kept:
                    self._board.show("runs", Notice("note", str(kept), folder.exists, [str(folder)]))
                if self._feed and self._feed.folder == folder:
                    self._feed, self._monitor = None, {}

        self._then_list(remove, "runs")

    def _then_list(self, work: Callable[[], object], place: str) -> None:
        in_thread(work, self._board.failure_at(place)).add_done_callback(lambda _: self._runs_poller.wake())

    # Sweeps and the export for a cluster, which both use the job in the form.

    def _sweep_specs(self) -> list[Spec]:
        spec, lines = self._checked_spec(), [line for line in self._axes if any(line)]
        if halves := [key or values for key, values in lines if not (key and values)]:
            raise UserError(f"The line with {halves[0]!r} needs both a key and values. Fill it in, or remove it.")
        return expand(spec, parse_grid(f"{key}={values}" for key, values in lines)) if lines else []

    def _on_grid(self, axes: list[list[str]]) -> None:
        self._axes = axes
        try:
            update = {"size": len(self._sweep_specs()), "mistake": []}
        except UserError as error:
            update = {"size": 0, "mistake": in_parts(str(error), with_labels=bool(self._mistakes))}
        self._sweep = self._sweep | update

    def _on_sweep(self, axes: list[list[str]]) -> None:
        def show(doing: str) -> None:
            self._sweep = self._sweep | {"doing": doing}

        def launch() -> None:
            try:
                name = start_sweep(specs, lambda n: show(f"Planning run {n} of {len(specs)}…")).name
            finally:
                show("")
            self._shown_sweep = name
            self._runs = table_view(self._run_list.read(), name)
            self._show_tab("runs")
            self.send({"kind": "swept", "folders": [row["folder"] for row in self._runs["rows"]]})
            message = f"Launched {name}, with {counted(len(specs), 'run')}. They train in turn, as devices come free."

            def is_going() -> bool:
                return self._shown_sweep == name and any(row["active"] for row in self._runs["rows"])

            self._board.show("sweep", Notice("success", message, is_going))

        self._axes = axes
        if not self._sweep.get("doing") and (specs := self._sweep_specs()):
            show("Planning…")
            self._then_list(launch, "sweep")

    def _on_stop_sweep(self, name: str) -> None:
        self._then_list(lambda: request_sweep_stop(name), "sweep")

    def _on_resume_sweep(self, name: str) -> None:
        self._then_list(lambda: Sweep(name).resume(), "sweep")

    def _on_export_cluster(self, folder: str) -> None:
        def write(spec: Spec) -> None:
            planned = plan(spec)
            script = planned.script or planned.checked_script()
            request, place = launch_request(script, spec), Path(folder.strip() or "cluster-job").expanduser()
            written = [str(place.absolute() / name) for name in export_files(script, request, place)]
            commands = ["# With Slurm:", f"sbatch {BATCH_FILE}", "", "# Without Slurm:", *node_commands(request)]
            caution = export_caution(planned)
            message = "\n".join(filter(None, [f"Wrote {listed(written)}.", caution, "Run this in their folder:"]))
            notice = Notice("warning" if caution else "success", message, None, written, commands="\n".join(commands))
            self._board.show("cluster", notice)

        spec = self._checked_spec()
        refuse_credentials(changed_keys(spec))
        self._board.show("cluster", Notice("note", "Planning…"))
        in_thread(lambda: write(spec), self._board.failure_at("cluster"))
