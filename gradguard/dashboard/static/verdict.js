// Whether a run can be trusted, from the worst thing that happened in it.

import { count, counted, percent, sum } from "./format.js";

export function verdict(run) {
  const { totals, repaired } = run;
  const all = sum(Object.values(totals));
  const steps = (some) => `${counted(some, "step")} (${percent(some / all)})`;
  const say = (tone, label, title, meaning) => ({ tone, label, title, meaning });

  if (run.poisoned_at !== null) {
    const title = `Step ${count(run.poisoned_at)} was taken with non-finite values`;
    return say("halted", "poisoned", title, "The policy only observed it. Do not trust the model from that step on.");
  }
  if (run.halted_at !== null) {
    const title = `Training halted at step ${count(run.halted_at)}`;
    return say("halted", "halted", title, "The run could not progress, so the guard stopped it.");
  }
  if (totals.rolled_back) {
    const title = `Training was rolled back ${counted(totals.rolled_back, "time")}`;
    return say("rolled_back", "rolled back", title, "Each time it went on from a snapshot, and lost the steps since.");
  }
  if (repaired.approximate) {
    const meaning = "A part of the gradient that matters was dropped on them.";
    return say("approximate", "approximate", `${steps(repaired.approximate)} had approximate gradients`, meaning);
  }
  if (totals.skipped) {
    const meaning = "No bad gradient reached the weights, but the model never learned from those batches.";
    return say("skipped", "skipped steps", `${steps(totals.skipped)} skipped`, meaning);
  }
  if (totals.observed) {
    const meaning = "Their gradients were finite, so they were taken as they were.";
    return say("observed", "observed", `${steps(totals.observed)} had a bad loss or a spike`, meaning);
  }
  if (totals.repaired) {
    const meaning = repaired.convention
      ? "No step was lost. Where a slope was undefined, the guard showed that it could not matter."
      : "No step was lost. The gradients are those that a fix by hand would give.";
    const tone = repaired.convention ? "convention" : "exact";
    return say(tone, "all repaired", `${steps(totals.repaired)} repaired`, meaning);
  }
  return say("clean", "clean", `${counted(all, "step")}, all clean`, "The guard changed nothing in this run.");
}
