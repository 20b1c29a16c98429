// One incident: where, what, why, and how to fix it.

import { elementMap, pathDiagram } from "./diagrams.js";
import { button, copyButton, el } from "./dom.js";
import {
  badge,
  count,
  counted,
  location,
  moduleName,
  percent,
  prose,
  sentence,
  shortPath,
  shortPlace,
} from "./format.js";
import { growthTable } from "./growth.js";
import { diff, excerpt } from "./source.js";

const MOST_SITES = 3;
const MOST_CULPRITS = 12;
const RULES = {
  discarded: "Discarded: your code selects the bad elements away",
  planted: "Planted: the infinities are constants that you put there",
  immaterial: "Immaterial: the undefined slope cannot change the gradients",
  registered: "Registered: a known replacement gives the same finite outputs",
  dropped: "Dropped: the gradient through the bad elements was left out",
  wider: "Wider: the step is finite in a wider floating-point type",
  empty: "Empty: a mean over nothing counts as 0",
  samples: "Samples: the step was taken without the bad samples",
};

const part = (title, ...children) => el("section.part", {}, el("h3", {}, title), children);

const notice = (...children) => el("p.notice", {}, children);

/** `entry` is the incident's row in `run`, and `open` goes to another row. */
export function incidentDetail(incident, { run, entry, open }) {
  const { culprits, cwd } = incident;
  const root = culprits.find((each) => each.phase !== "input");
  const atEachSite = incident.places
    .slice(0, MOST_SITES)
    .map((place) => culprits.find((each) => placeOf(each) === place));
  const leading = culprits.filter((each) => each === root || atEachSite.includes(each));
  const others = culprits.filter((each) => !leading.includes(each));
  const link = (key, other) => button(key, `Open step ${count(other.step)}`, () => open(other));
  const inFull = run.incidents.filter((each) => each.detailed && each.site === entry.site);
  const detailed = !entry.detailed && (inFull.find((each) => each.action === entry.action) ?? inFull[0]);
  const poisoning = run.incidents[run.fix_first?.position];
  const cause = !entry.aftermath && incident.cause_text;
  return [
    cause && el("p.cause", {}, el("strong", {}, `${cause.label}.`), ` ${cause.meaning}`, onset(incident)),
    el("p", {}, symptoms(incident), " ", el("span.muted", {}, effort(incident), numbering(entry))),
    entry.redone && notice("Undone: the run later resumed from before this step, so its counts leave this one out."),
    entry.aftermath &&
      notice("This only follows from the step that poisoned the weights. ", poisoning && link("cause", poisoning)),
    detailed &&
      notice(
        "A repeat is stored without its source, map, path and diff. This site has one in full. ",
        link("detailed", detailed),
      ),
    incident.growth?.steps?.length > 0 && part("How it grew", growthTable(incident.growth, incident.onset)),
    leading.map((each) => el("section.part.culprit", {}, el("h3", {}, title(each, cwd)), evidence(each, cwd))),
    others.length > 0 && otherCulprits(others, cwd),
    incident.dropped_samples?.length > 0 && droppedSamples(incident.dropped_samples),
    incident.reason && part(whyTitle(incident), el("p", {}, sentence(incident.reason))),
    !entry.aftermath && fix(incident),
    incident.path?.length > 0 && part("Path of the bad value", pathDiagram(incident.path, cwd)),
    leading.some((each) => each.stack.length) && part("Your stack, innermost first", stack(root ?? culprits[0], cwd)),
    replay(incident, run, entry, link),
  ];
}

export function incidentHeader(incident, { previous, next }) {
  return [
    el("h2", { "aria-live": "polite" }, `Step ${count(incident.step)}`, badge(incident)),
    el(
      "div.pager",
      {},
      button("previous", "‹", previous, { "aria-label": "Previous incident" }),
      button("next", "›", next, { "aria-label": "Next incident" }),
    ),
  ];
}

/** As `Culprit.place` names it. */
function placeOf({ phase, input, op, file, line }) {
  if (phase === "input") return `input ${input}`.trimEnd();
  return file ? `${op} at ${file}:${line}` : op;
}

const onset = (incident) => Number.isFinite(incident.onset) && ` It began at step ${count(incident.onset)}.`;

function numbering({ step, optimizer_step: own }) {
  return own !== step && ` The console and the incident log count optimizer steps, and call this step ${count(own)}.`;
}

function droppedSamples(samples) {
  const microbatches = [...new Set(samples.map(([microbatch]) => microbatch))];
  const line = (microbatch) => {
    const rows = samples.filter((each) => each[0] === microbatch).map(([, row]) => row);
    const where = microbatches.some(Boolean) ? `microbatch ${microbatch}` : "the batch";
    return el("p", {}, `${rows.length > 1 ? "Rows" : "Row"} ${rows.join(", ")} of ${where}`);
  };
  return part(`${counted(samples.length, "sample")} dropped`, microbatches.map(line));
}

function replay(incident, run, entry, link) {
  if (!incident.replay) return part("No reproducer", el("p.muted", {}, prose(whyNoReproducer(incident, run))));
  const saved = run.incidents[incident.replay.position];
  const isOwn = saved.position === entry.position;
  return part(
    isOwn ? "Replay this step" : "Replay this site's fault",
    !isOwn && el("p", {}, "Only a site's first incident is saved. ", link("saved", saved)),
    copyable("command", el("pre.block", {}, incident.command), incident.command),
    !incident.replay.is_found &&
      el("p.muted", {}, "The file was not found, there or beside the event files. Put in the path of your copy."),
  );
}

function whyNoReproducer({ culprits }, run) {
  if (!culprits.length) return "A step is saved only when an op or an input is to blame.";
  const reasons =
    "the policy's `reproducers.keep` was used up, a new process could not run the step, or the file could not be written";
  const earlier = run.lacks_beginning ? "it may be with the start that this run resumed. If not, " : "";
  return `None was saved for this site: ${earlier}${reasons}.`;
}

function symptoms({ symptoms }) {
  const events = { spike: "A spike.", exception: "An exception." };
  const isOfValues = (name) => /^(loss|gradients|weights|optimizer state|buffer .*)$/s.test(name);
  const values = symptoms.filter(isOfValues);
  const others = symptoms
    .filter((name) => !isOfValues(name))
    .map((name) => (Object.hasOwn(events, name) ? events[name] : `Noticed: ${name}.`));
  return [...(values.length ? [`Non-finite ${values.join(", ")}.`] : []), ...others].join(" ");
}

function effort({ rank, replays }) {
  return `Found on rank ${rank}` + (replays ? `, in ${replays} replay${replays > 1 ? "s" : ""}.` : ".");
}

function whyTitle({ action }) {
  return action === "repaired" ? "Why the repair was allowed" : "Why it was not repaired";
}

function title(culprit, cwd) {
  if (culprit.phase === "input") return ["Input ", el("code", {}, culprit.input || "the batch")];
  return [
    el("code", {}, culprit.op),
    culprit.file && [" at ", el("code", { title: culprit.file }, location(culprit, cwd))],
    el("span.muted", {}, ` ${culprit.phase} pass`),
  ];
}

function evidence(culprit, cwd) {
  const size = culprit.shape.reduce((product, each) => product * each, 1);
  const code = (text) => text && el("code", {}, text);
  const discarder = culprit.discarded_by;
  const facts = {
    Module: culprit.module !== null && code(moduleName(culprit.module)),
    "Bad elements": culprit.count > 0 && `${count(culprit.count)} of ${count(size)} (${percent(culprit.count / size)})`,
    Shape: culprit.shape.length > 0 && culprit.shape.join(" × "),
    Samples: culprit.samples.join(", "),
    "Dataset indices": code(culprit.dataset_indices?.join(", ")),
    Column: culprit.bad_column?.toString(),
    Microbatch: culprit.microbatch > 0 && String(culprit.microbatch),
    Operands: code(culprit.operands.join(", ")),
    Rule: Object.hasOwn(RULES, culprit.rule) ? RULES[culprit.rule] : culprit.rule,
    "Discarded by": discarder && code(shortPlace(`${discarder.op} at ${discarder.file}:${discarder.line}`, cwd)),
    Replacement: code(culprit.replacement),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  const list = el(
    "dl",
    {},
    known.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
  );
  return [excerpt(culprit), el("div.facts", {}, list, culprit.element_map && elementMap(culprit))];
}

function otherCulprits(culprits, cwd) {
  const item = (each) => el("details", {}, el("summary", {}, title(each, cwd)), evidence(each, cwd), stack(each, cwd));
  const rest = culprits.slice(MOST_CULPRITS);
  const more = el("details", {}, el("summary", {}, `${count(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(...rest.map(item)), { once: true });
  return part("Other culprits", culprits.slice(0, MOST_CULPRITS).map(item), rest.length > 0 && more);
}

function stack(culprit, cwd) {
  const frame = (each) =>
    el(
      "li",
      {},
      el("span.muted", { title: each.file }, `${location(each, cwd)} in ${each.function}`),
      el("code", {}, each.source),
    );
  return el("ol.stack", {}, culprit.stack.map(frame));
}

function fix({ fix, advice, cwd }) {
  if (fix?.diff)
    return part(
      "Suggested fix",
      copyable(
        "diff",
        diff(fix.diff, (path) => shortPath(path, cwd)),
        fix.diff,
      ),
    );
  if (fix) return part("Suggested fix", copyable("rewrite", el("pre.block", {}, fix.rewrite), fix.rewrite));
  return advice && part("Suggested fix", el("p", {}, sentence(advice)));
}

const copyable = (what, block, text) =>
  el("div.copyable", { "data-copies": what }, block, copyButton(what, what, text));
