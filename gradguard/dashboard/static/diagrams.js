// The path of a bad value, and the map of the bad elements.

import { el } from "./dom.js";
import { count, location } from "./format.js";

/** A line of stations from the birth down. The parameters fan out from the last one. */
export function pathDiagram(hops, cwd) {
  const parameters = hops.findIndex((hop) => hop.phase === "parameter");
  const [stations, ends] = parameters < 0 ? [hops, []] : [hops.slice(0, parameters), hops.slice(parameters)];
  const station = (hop, index) =>
    el(
      index === 0 ? "li.birth" : "li",
      { "data-phase": hop.phase },
      el("span.phase", {}, hop.phase !== "elided" && hop.phase !== stations[index - 1]?.phase && hop.phase),
      el("span.stop"),
      el("span.what", {}, el("code", {}, hop.label), " ", el("span.muted", { title: hop.file }, location(hop, cwd))),
    );
  const end = (hop) => el(hop.phase === "parameter" ? "code.parameter" : "span.muted", {}, hop.label);
  return el(
    "ol.path",
    {},
    stations.map(station),
    ends.length > 0 &&
      el(
        "li",
        { "data-phase": "parameter" },
        el("span.phase", {}, "parameters"),
        el("span.stop"),
        el("span.what.ends", {}, ends.map(end)),
      ),
  );
}

const SIDE = 176;

export function elementMap({ element_map: map, shape }) {
  const [height, width] = [map.rows.length, map.rows[0]?.length ?? 0];
  if (!width) return null;
  const isImage = map.sample !== null;
  const caption = isImage
    ? `Sample ${count(map.sample)}, channels merged`
    : shape.length > 1
      ? "Rows are the first dimension"
      : "Elements in order";
  // A picture keeps its proportions, though its cells may not. Anything else is stretched until it can be seen.
  const [tall, wide] = !isImage ? [height, width] : isChannelsLast(shape) ? shape.slice(1, 3) : shape.slice(-2);
  const least = isImage ? 16 : Math.min(64, 16 * Math.min(height, width));
  const side = (cells) => Math.max(least, Math.round((SIDE * cells) / Math.max(tall, wide)));
  const style = `width: ${side(wide)}px; height: ${side(tall)}px`;
  const canvas = el("canvas", {
    width,
    height,
    style,
    role: "img",
    "aria-label": `Map of the bad elements. ${caption}`,
  });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#e5484d"; // reads on both themes, so a change of theme needs no redraw
  map.rows.forEach((cells, y) =>
    [...cells].forEach((ninths, x) => {
      pen.globalAlpha = ninths === "0" ? 0 : 0.3 + (0.7 * ninths) / 9;
      pen.fillRect(x, y, 1, 1);
    }),
  );
  return el("figure.map", {}, canvas, el("figcaption.muted", {}, caption));
}

const isChannelsLast = (shape) => shape.length === 4 && shape[3] <= 4 && shape[1] > 4;
