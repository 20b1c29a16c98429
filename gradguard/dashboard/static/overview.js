// The table of runs, the chosen run's verdict, and what to do when there is no run.

import { button, el, row, rowButton, table } from "./dom.js";
import { count, counted, duration, percent, runName, shortPlace, sum, words } from "./format.js";
import { verdict } from "./verdict.js";

const FIDELITIES = ["exact", "convention", "approximate"];
const COLUMNS = ["clean", ...FIDELITIES, "observed", "skipped", "rolled_back"];

export function runsTable(runs, currentId, open) {
  const swatch = (name) => el("span.swatch", { "data-tone": name });
  const element = table(
    ["Run", "Verdict", ">Steps", "Outcomes", ...COLUMNS.map((name) => `>${words(name)}`), ">Guard's cost"],
    runs.map((run) => row(run.id === currentId, () => open(run.id), runCells(run))),
  );
  COLUMNS.forEach((name, index) => {
    const heading = element.tHead.rows[0].cells[4 + index];
    if (FIDELITIES.includes(name)) heading.prepend(el("span.over", {}, "repaired"), swatch(name));
    else heading.prepend(swatch(name));
  });
  return element;
}

function runCells(run) {
  const all = sum(Object.values(run.totals));
  const steps = (name) => (FIDELITIES.includes(name) ? run.repaired : run.totals)[name] ?? 0;
  const share = (name) => (steps(name) ? percent(steps(name) / all) : el("span.muted", {}, "–"));
  const segment = (name) => el("span", { "data-tone": name, style: `flex-grow: ${(100 * steps(name)) / all}` });
  const { tone, label } = verdict(run);
  const cost = `${duration(run.guard_seconds)} of ${duration(run.total_seconds)} in training steps`;
  return [
    el("th.name", { scope: "row" }, rowButton(`run-${run.id}`, runName(run))),
    el("td", {}, el("span.badge", { "data-tone": tone }, label)),
    el("td.number", {}, count(all)),
    el("td.outcomes", {}, el("div.bar", {}, COLUMNS.filter(steps).map(segment))),
    COLUMNS.map((name) => el("td.number", { title: counted(steps(name), "step") }, share(name))),
    el("td.number", { title: cost }, run.total_seconds ? percent(run.guard_seconds / run.total_seconds) : "–"),
  ];
}

export function banner(run, worstSite, openSite) {
  const { tone, title, meaning } = verdict(run);
  const written = new Date(run.updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const facts = [runName(run), run.resumes > 0 && `resumed ${counted(run.resumes, "time")}`, `last written ${written}`];
  return el(
    "div.verdict",
    { "data-tone": tone },
    el("div", {}, el("h1", {}, title), el("p", {}, meaning), el("p.muted", {}, facts.filter(Boolean).join(" · "))),
    worstSite &&
      el(
        "div.first",
        {},
        el("span.muted", {}, "Fix first"),
        button("fix-first", el("code", {}, shortPlace(worstSite.place, run.cwd)), openSite),
      ),
  );
}

export function emptyState() {
  return el(
    "div.empty",
    {},
    el("h1", {}, "No guarded run here yet"),
    el("p", {}, "Add GradGuard to your training. Its first steps appear here within seconds."),
    el("h3", {}, "With Lightning"),
    el("pre.block", {}, "from gradguard import GradGuard\n\ntrainer = Trainer(callbacks=[GradGuard()])"),
    el("h3", {}, "In a plain loop"),
    el(
      "pre.block",
      {},
      "from gradguard import GuardedOptimizer\n\n",
      'optimizer = GuardedOptimizer(optimizer, model, log_dir="runs/first")\noptimizer.step(closure)',
    ),
    el(
      "p",
      {},
      ["Already training? Check that ", el("code", {}, "--logdir"), " is at or above the run's "],
      [el("code", {}, "gradguard_logs"), " folder. To see an example, run ", el("code", {}, "gradguard demo"), "."],
    ),
  );
}
