// Loss and gradient norm with the incidents marked, and each site's share of bad elements.

import { button, el, fill, themeColour } from "./dom.js";
import { ACTIONS, count, number, percent, tone, words } from "./format.js";
import uPlot from "./uplot.js";

const HEIGHT = 150;
const MARK = 5; // half a mark's width
const STRIP = 16; // the height of the row of marks
const REACH = 8; // how near a click must be
const CURVES = { loss: "Loss", gradient_norm: "Gradient norm" };

const padded = ([first, last]) => [
  first - Math.max(0.5, (last - first) / 100),
  last + Math.max(0.5, (last - first) / 100),
];

export class Curves {
  element = el("section.card.curves", { "aria-label": "Loss and gradient norm" });
  #charts;
  #reset = el("span");
  #zoom = null;
  #run = null;

  /** `fetchRange` gives the curves between two steps in more detail. `step` moves to a neighbouring incident. */
  constructor({ open, step, fetchRange }) {
    this.fetchRange = fetchRange;
    this.#charts = Object.entries(CURVES).map(
      ([name, title]) => new Curve(name, title, { open, step, zoomTo: (range) => this.#zoomTo(range) }),
    );
    this.element.append(...this.#charts.map((each) => each.element), this.#reset);
  }

  show(run, marks, current) {
    if (run.id !== this.#run?.id) this.#zoom = null;
    const isNew = run !== this.#run;
    this.#run = run;
    for (const chart of this.#charts) chart.mark(marks, current);
    if (isNew) this.#zoomTo(this.#zoom);
  }

  redraw() {
    for (const chart of this.#charts) chart.draw();
  }

  async #zoomTo(zoom) {
    const run = this.#run;
    this.#zoom = zoom;
    const hint = el("span.muted", {}, "Click a mark to open its incident. Drag to zoom.");
    fill(this.#reset, el("div.hint", {}, hint, zoom && button("unzoom", "Show all steps", () => this.#zoomTo(null))));
    this.element.ariaBusy = "true"; // the charts keep their old range until the finer curves have come
    const curves = zoom ? await this.fetchRange(run, zoom) : run.curves;
    if (run !== this.#run || zoom !== this.#zoom) return;
    const whole = padded([run.first_step, run.furthest_step]);
    for (const chart of this.#charts) chart.plot(curves[chart.name], zoom ?? whole);
    this.element.ariaBusy = "false";
  }
}

class Curve {
  #plot = null;
  #data = null;
  #range = null;
  #marks = [];
  #current = null;
  #readout = el("span.muted.readout");
  #holder;

  constructor(name, title, handlers) {
    Object.assign(this, { name, title, handlers });
    this.#holder = el("div.chart", {
      tabindex: 0,
      role: "application",
      "aria-label": `${title} over steps. The left and right arrow keys open the previous and next incident.`,
      onkeydown: (event) => {
        const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
        if (!direction || event.altKey || event.metaKey) return;
        event.preventDefault();
        handlers.step(direction);
      },
    });
    this.element = el(
      "div",
      { "data-curve": name },
      el("header", {}, el("h2", {}, title), this.#readout),
      this.#holder,
    );
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.#holder);
  }

  mark(marks, current) {
    // The gravest are drawn last, so that a crowd of repairs cannot hide a halt.
    const gravity = (mark) => (mark.redone || mark.aftermath ? -1 : ACTIONS.indexOf(mark.action));
    this.#marks = [...marks].sort((a, b) => gravity(a) - gravity(b));
    this.#current = current;
    this.#plot?.redraw(false);
  }

  plot(data, range) {
    [this.#data, this.#range] = [data, range];
    this.draw();
  }

  draw() {
    if (!this.#data) return;
    const [steps, values] = this.#data;
    const shown = values.filter((each, index) => each !== null && this.#isInRange(steps[index]));
    const [lowest, highest] = [Math.min(...shown), Math.max(...shown)];
    const isLog = lowest > 0 && highest / lowest > 100;
    const font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const axis = { stroke: themeColour("muted"), font, ticks: { show: false }, gap: 4 };
    const grid = { stroke: themeColour("grid"), width: 1 };
    const labels = (format) => (_, ticks) => ticks.map((each) => (each === null ? "" : format(each)));
    const wholeSteps = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((each) => each * 10 ** power)).flat();
    this.#plot?.destroy();
    this.#plot = new uPlot(
      {
        ...this.#size(),
        padding: [STRIP + 4, 12, 0, 0],
        legend: { show: false },
        cursor: { y: false, drag: { setScale: false, dist: 4 } },
        scales: { x: { time: false, range: this.#range }, y: isLog ? logScale(lowest, highest) : {} },
        axes: [
          { ...axis, size: 22, grid: { show: false }, space: 70, incrs: wholeSteps, values: labels(count) },
          { ...axis, size: 52, grid, space: 24, values: labels(number), ...(isLog && logTicks) },
        ],
        // With gaps, a run that skips often would have no two neighbouring points left to join.
        series: [
          {},
          { stroke: themeColour("line"), width: 1.5, spanGaps: true, points: { show: shown.length < 40, size: 4 } },
        ],
        hooks: {
          draw: [(plot) => this.#drawMarks(plot)],
          setCursor: [(plot) => this.#describe(plot)],
          setSelect: [(plot) => this.#zoom(plot)],
        },
      },
      this.#data,
      this.#holder,
    );
    this.#listen(this.#plot);
  }

  #size() {
    return { width: Math.max(200, this.#holder.clientWidth), height: HEIGHT };
  }

  #isInRange(step) {
    return step >= this.#range[0] && step <= this.#range[1];
  }

  // On the root, because the marks stand above the plotting area.
  #listen(plot) {
    const markAt = (event) => this.#markNear(plot, event.clientX - plot.over.getBoundingClientRect().left);
    let pressedAt = 0;
    plot.root.addEventListener("mousedown", (event) => (pressedAt = event.clientX), true);
    plot.root.addEventListener("mousemove", (event) => plot.root.classList.toggle("on-mark", Boolean(markAt(event))));
    plot.root.addEventListener("dblclick", () => this.handlers.zoomTo(null));
    plot.root.addEventListener("click", (event) => {
      const mark = markAt(event);
      if (mark && Math.abs(event.clientX - pressedAt) < 4) this.handlers.open(mark);
    });
  }

  #markNear(plot, left) {
    let [nearest, gap] = [null, REACH];
    for (const mark of this.#marks) {
      const distance = Math.abs(plot.valToPos(mark.step, "x") - left);
      if (distance <= gap && this.#isInRange(mark.step)) [nearest, gap] = [mark, distance];
    }
    return nearest;
  }

  #describe(plot) {
    const { idx, left } = plot.cursor;
    const mark = left >= 0 && this.#markNear(plot, left);
    const value = plot.data[1][idx];
    const undone = mark?.redone ? ", undone by a resume" : "";
    if (mark) this.#readout.textContent = `step ${count(mark.step)}: ${words(mark.action)}${undone}`;
    else if (value === undefined) this.#readout.textContent = whyBlank(plot.data[1]);
    else
      this.#readout.textContent = `step ${count(plot.data[0][idx])}: ${value === null ? "non-finite" : number(value)}`;
  }

  #zoom(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    const [first, last] = [left, left + width].map((each) => plot.posToVal(each, "x"));
    this.handlers.zoomTo([Math.floor(first) - 0.5, Math.ceil(last) + 0.5]);
  }

  #drawMarks(plot) {
    const { ctx, bbox } = plot;
    const scale = uPlot.pxRatio;
    const xOf = (mark) => Math.round(plot.valToPos(mark.step, "x", true));
    const triangle = (mark, size) => {
      const [x, tip] = [xOf(mark), bbox.top - 3 * scale];
      ctx.beginPath();
      ctx.moveTo(x, tip);
      ctx.lineTo(x - size * scale, tip - 1.7 * size * scale);
      ctx.lineTo(x + size * scale, tip - 1.7 * size * scale);
      ctx.closePath();
      [ctx.strokeStyle, ctx.lineWidth] = [ctx.fillStyle, scale];
      if (mark.redone) ctx.stroke();
      else ctx.fill();
    };
    const visible = this.#marks.filter((each) => this.#isInRange(each.step));
    const colours = { undone: themeColour("muted") };
    const colourOf = (mark) => (colours[mark.redone ? "undone" : tone(mark)] ??= themeColour(tone(mark)));
    ctx.save();
    // Thousands of marks share a few hundred pixels, where only the last drawn would show.
    const topmost = new Map();
    for (const mark of visible) {
      const column = Math.round(xOf(mark) / 2);
      topmost.delete(column);
      topmost.set(column, mark);
    }
    for (const mark of topmost.values()) {
      ctx.fillStyle = colourOf(mark);
      ctx.globalAlpha = 1;
      triangle(mark, MARK);
      ctx.globalAlpha = 0.22;
      const hasLine = !mark.redone && visible.length <= 60; // more would bury the curve
      if (hasLine) ctx.fillRect(xOf(mark), bbox.top, scale, bbox.height);
    }
    const current = visible.find((each) => each.position === this.#current);
    if (current) {
      ctx.globalAlpha = 1;
      ctx.fillStyle = colourOf(current);
      [ctx.shadowColor, ctx.shadowBlur] = [themeColour("card"), 3 * scale];
      triangle(current, MARK + 3);
      ctx.fillRect(xOf(current) - scale / 2, bbox.top, 1.5 * scale, bbox.height);
    }
    ctx.restore();
  }
}

function whyBlank(values) {
  if (!values.length) return "not recorded";
  return values.every((each) => each === null) ? "never finite" : "";
}

const logScale = (lowest, highest) => ({ distr: 3, range: [lowest / 1.5, highest * 1.5] });

const logTicks = {
  filter: (_, ticks) => ticks,
  splits: (_plot, _axis, lowest, highest) => {
    const [first, last] = [Math.ceil(Math.log10(lowest)), Math.floor(Math.log10(highest))];
    const stride = Math.ceil((last - first + 1) / 4);
    return Array.from({ length: Math.floor((last - first) / stride) + 1 }, (_, each) => 10 ** (first + each * stride));
  },
};

export function shareChart(holder, site, steps) {
  const highest = Math.max(...site.shares[1]);
  const colour = themeColour(ACTIONS.findLast((action) => site.steps[action]) ?? "line");
  holder.setAttribute("role", "img");
  holder.setAttribute("aria-label", `Up to ${percent(highest)} of the elements were bad`);
  const describe = ({ cursor, data }) => {
    if (cursor.idx !== null) holder.title = `step ${count(data[0][cursor.idx])}: ${percent(data[1][cursor.idx])}`;
  };
  return new uPlot(
    {
      width: 200,
      height: 32,
      padding: [2, 2, 0, 2],
      legend: { show: false },
      cursor: { x: false, y: false, points: { show: false }, drag: { x: false } },
      scales: { x: { time: false, range: padded(steps) }, y: { range: [0, highest] } },
      axes: [{ show: false }, { show: false }],
      series: [{}, { fill: colour, width: 0, points: { show: false }, paths: uPlot.paths.bars({ size: [1, 3, 1.5] }) }],
      hooks: { setCursor: [describe] },
    },
    site.shares,
    holder,
  );
}
