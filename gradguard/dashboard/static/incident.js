// One incident: where, what, why, and how to fix it.

import { elementMap, pathDiagram } from "./diagrams.js";
import { button, copyButton, el } from "./dom.js";
import { badge, count, location, moduleName, percent, sentence, shortPath, shortPlace } from "./format.js";
import { diff, excerpt } from "./source.js";

const MOST_CULPRITS = 12;
const RULES = {
  discarded: "Discarded: your code selects the bad elements away",
  planted: "Planted: the infinities are constants that you put there",
  immaterial: "Immaterial: the undefined slope cannot change the gradients",
  registered: "Registered: a known replacement gives the same finite outputs",
  dropped: "Dropped: the gradient through the bad elements was left out",
};

const part = (title, ...children) => el("section.part", {}, el("h3", {}, title), children);

/** `detailed` is another incident at the same site, to link to when this one was stored without its details. */
export function incidentDetail(incident, { redone, detailed, open }) {
  const { culprits, cwd } = incident;
  const root = culprits.find((each) => each.phase !== "input");
  const leading = culprits.filter((each, index) => index === 0 || each === root);
  const others = culprits.filter((each) => !leading.includes(each));
  const link = detailed && button("detailed", `Open step ${count(detailed.step)}`, () => open(detailed));
  return [
    el("p", {}, symptoms(incident), " ", el("span.muted", {}, effort(incident))),
    redone && el("p.notice", {}, "The run later resumed from before this step, so its counts leave this incident out."),
    link &&
      el("p.notice", {}, "A repeat is stored without its source, map, path and diff. This site has one in full. ", link),
    leading.map((each) => el("section.part.culprit", {}, el("h3", {}, title(each, cwd)), evidence(each, cwd))),
    others.length > 0 && otherCulprits(others, cwd),
    incident.reason && part(whyTitle(incident), el("p", {}, sentence(incident.reason))),
    fix(incident),
    incident.path?.length > 0 && part("Path of the bad value", pathDiagram(incident.path, cwd)),
    leading.some((each) => each.stack.length) && part("Your stack, innermost first", stack(root ?? culprits[0], cwd)),
    incident.command &&
      part("Replay this step", copyable("command", el("pre.block", {}, incident.command), incident.command)),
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

function symptoms({ symptoms }) {
  const events = { spike: "A spike.", exception: "An exception." };
  const values = symptoms.filter((each) => !Object.hasOwn(events, each));
  const others = symptoms.filter((each) => Object.hasOwn(events, each)).map((each) => events[each]);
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
    Microbatch: culprit.microbatch > 0 && String(culprit.microbatch),
    Operands: code(culprit.operands.join(", ")),
    Rule: RULES[culprit.rule] ?? culprit.rule,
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
