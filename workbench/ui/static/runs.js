import { h, redraw, statusBadge, table } from "./dom.js";

export function runsView(kernel) {
  const root = h("div.runs");
  const row = (run) => [
    h("button.link", { onclick: () => kernel.send("open", { folder: run.folder }) }, run.name),
    statusBadge(run.status),
    run.total_steps ? `${run.step.toLocaleString("en")} of ${run.total_steps.toLocaleString("en")}` : String(run.step),
    run.loss,
    run.started,
  ];
  // Row by row, so that a live run's numbers do not replace the link that is being clicked.
  kernel.watch(["runs"], (runs) => {
    redraw(root, runs.map(({ folder }) => folder), () =>
      runs.length
        ? table(["Run", "Status", "Steps", "Loss", "Started"], runs.map(row))
        : h("p.empty", {}, "No runs yet. Launch one under Set up."),
    );
    root.querySelectorAll("tbody tr").forEach((line, index) => {
      const cells = row(runs[index]);
      for (const column of [1, 2, 3]) redraw(line.cells[column], runs[index], () => cells[column]);
    });
  });
  return root;
}
