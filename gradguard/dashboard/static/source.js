// A culprit's source with its expression highlighted, and a suggested diff.

import { el } from "./dom.js";

/** Python counts columns in UTF-8 bytes. */
function offsetOf(text, column) {
  return new TextDecoder().decode(new TextEncoder().encode(text).slice(0, column)).length;
}

function highlighted(text, line, culprit) {
  const lastLine = Math.max(culprit.end_line, culprit.line);
  if (line < culprit.line || line > lastLine) return null;
  const hasSpan = culprit.end_column > 0;
  const start = hasSpan && line === culprit.line ? offsetOf(text, culprit.column) : Math.max(0, text.search(/\S/));
  return [start, hasSpan && line === lastLine ? offsetOf(text, culprit.end_column) : text.length];
}

export function excerpt(culprit) {
  if (!culprit.excerpt) {
    const text = culprit.expression ?? culprit.stack[0]?.source;
    return text && el("pre.block", {}, el("mark", {}, text));
  }
  const { first_line: firstLine, lines } = culprit.excerpt;
  const indent = Math.min(...lines.map((text) => text.search(/\S/)).filter((each) => each >= 0));
  const rows = lines.map((text, index) => {
    const span = highlighted(text, firstLine + index, culprit);
    const code = span
      ? [text.slice(indent, span[0]), el("mark", {}, text.slice(...span)), text.slice(span[1])]
      : text.slice(indent);
    return el(span ? "div.line.blamed" : "div.line", { "data-line": firstLine + index }, el("span", {}, code));
  });
  return el("pre.block.excerpt", {}, rows);
}

export function diff(text, shorten) {
  const lines = text.replace(/\n$/, "").split("\n");
  const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
  const rows = lines.map((line, index) => {
    if (index < firstHunk)
      return el(
        "div.line.muted",
        {},
        line.replace(/^(--- |\+\+\+ )(.*)/, (_, sign, path) => sign + shorten(path)),
      );
    const kind = { "+": ".added", "-": ".removed", "@": ".muted" }[line[0]] ?? "";
    return el(`div.line${kind}`, {}, line || " ");
  });
  return el("pre.block.diff", {}, rows);
}
