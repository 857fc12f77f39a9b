import type { Run } from "./server";

const count = (amount: number) => amount.toLocaleString("en");

export function steps({ step, total }: Run): string {
  if (!step) return "";
  return total ? `step ${count(step)} of ${count(total)}` : `step ${count(step)}`;
}

export function gibibytes({ used, total }: { used: number; total: number }): string {
  return `${(used / 2 ** 30).toFixed(1)} of ${Number((total / 2 ** 30).toPrecision(3))} GiB`;
}
