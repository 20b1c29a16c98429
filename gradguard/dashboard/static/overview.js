// The table of runs, the chosen run's verdict, and what to do when there is no run.

import { button, el, row, rowButton, table } from "./dom.js";
import { count, counted, duration, location, percent, prose, runName, shortPlace, sum, words } from "./format.js";
import { verdict } from "./verdict.js";

const FIDELITIES = ["exact", "convention", "partial", "approximate"];
const OUTCOMES = ["clean", ...FIDELITIES, "observed", "withheld", "skipped", "rolled_back"];
const STATES = { silent: "gone silent" };

const stepsOf = (run, outcome) => (FIDELITIES.includes(outcome) ? run.repaired : run.totals)[outcome] ?? 0;
const stateOf = (run) => STATES[run.state] ?? run.state;

/** How many runs have each verdict, since the table shows only a few at a time. */
export function census(runs) {
  const verdicts = runs.map(verdict);
  const distinct = new Map(verdicts.map((each) => [each.label, each.tone]));
  const entry = ([label, tone]) =>
    el(
      "span.badge",
      { "data-tone": tone },
      `${count(verdicts.filter((each) => each.label === label).length)} ${label}`,
    );
  return runs.length > 1 && [el("h2", {}, `${count(runs.length)} runs, worst first`), [...distinct].map(entry)];
}

/** An outcome that no run has gets no column. */
export function runsTable(runs, currentId, open) {
  const outcomes = OUTCOMES.filter((name) => runs.some((run) => stepsOf(run, name)));
  const headings = ["Run", "Verdict", "Fix first", ">Steps", "Outcomes"];
  const element = table(
    [...headings, ...outcomes.map((name) => `>${words(name)}`), ">Guard's cost"],
    runs.map((run) => row(run.id === currentId, () => open(run.id), runCells(run, outcomes))),
  );
  outcomes.forEach((name, index) => {
    const heading = element.tHead.rows[0].cells[headings.length + index];
    heading.prepend(el("span.swatch", { "data-tone": name }));
    if (FIDELITIES.includes(name)) heading.prepend(el("span.over", {}, "repaired"));
  });
  return element;
}

function runCells(run, outcomes) {
  const all = sum(Object.values(run.totals));
  const tally = (name) => {
    const steps = stepsOf(run, name);
    if (!steps) return el("td.number.muted.none", {}, "–");
    return el("td.number", { "data-outcome": words(name) }, count(steps), el("div.muted", {}, percent(steps / all)));
  };
  const segment = (name) =>
    stepsOf(run, name) > 0 &&
    el("span", { "data-tone": name, style: `flex-grow: ${(100 * stepsOf(run, name)) / all}` });
  const { tone, label } = verdict(run);
  const state = stateOf(run) !== label && el("div.muted", {}, stateOf(run));
  const cost = `${duration(run.guard_seconds)} of ${duration(run.total_seconds)} in training steps`;
  return [
    el("th.name", { scope: "row" }, rowButton(`run-${run.id}`, runName(run))),
    el("td", {}, el("span.badge", { "data-tone": tone }, label), state),
    el("td.blame", {}, blame(run)),
    el("td.number.all", {}, count(all)),
    el("td.outcomes", {}, el("div.bar", {}, outcomes.map(segment))),
    outcomes.map(tally),
    el("td.number.cost", { title: cost }, run.total_seconds ? percent(run.guard_seconds / run.total_seconds) : "–"),
  ];
}

function blame({ fix_first: first, state, error, cwd }) {
  return [
    state === "crashed" && el("div.error", { title: error }, error),
    first && [el("div", {}, first.cause_text?.label), el("code", {}, shortPlace(first.place, cwd))],
    first?.fails_at && [" fails at ", el("code", {}, location(first.fails_at, cwd))],
  ];
}

export function banner(run, openFirst) {
  const { tone, title, meaning, before } = verdict(run);
  const written = new Date(run.updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const resumes = run.resumes > 0 && `resumed ${counted(run.resumes, "time")}`;
  const facts = [runName(run), resumes, stateOf(run) ?? "its log does not say if it ended", `last written ${written}`];
  const first = run.fix_first;
  const cause = first?.cause_text;
  return el(
    "div.verdict",
    { "data-tone": tone },
    el(
      "div.story",
      {},
      el("h1", {}, title),
      el("p", {}, prose(meaning)),
      before && el("p", {}, `Until then: ${before}.`),
      run.lacks_beginning &&
        el(
          "p",
          {},
          `This run was resumed at step ${count(run.first_step)}, from a start that could not be found here. `,
          "The counts include that start's steps; the charts and the incidents do not.",
        ),
      el("p.muted", {}, facts.filter(Boolean).join(" · ")),
    ),
    first &&
      el(
        "div.first",
        {},
        el("span.muted", {}, "Fix first"),
        button("fix-first", [cause && `${cause.label}: `, el("code", {}, shortPlace(first.place, run.cwd))], openFirst),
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
