// The page's state: the chosen run, filters and incident. The other modules draw what it hands them.

import { Curves } from "./charts.js";
import { el, fill } from "./dom.js";
import { FilterBar, NO_FILTER, matchingIncidents, matchingSites } from "./filters.js";
import { ACTIONS, runName } from "./format.js";
import { incidentDetail, incidentHeader } from "./incident.js";
import { INCIDENTS_PER_PAGE, incidentList, siteList } from "./lists.js";
import { banner, emptyState, runsTable } from "./overview.js";

export class App {
  #source;
  #overview = null;
  #runId = null;
  #run = null;
  #filter = NO_FILTER;
  #position = null;
  #pages = { sites: 0, incidents: 0 };
  #shareCharts = [];

  #failure = el("div", { role: "alert" });
  #problems = el("div", { role: "status" });
  #empty = emptyState();
  #runs = el("section.card.runs", { "aria-label": "Runs" });
  #banner = el("section", { "aria-label": "Verdict" });
  #sites = el("section.card.sites", { "aria-label": "Sites" });
  #incidents = el("section.card.incidents", { "aria-label": "Incidents" });
  #detailHeader = el("header");
  #detailBody = el("div");
  #detail = el("section.card.detail", { "aria-label": "Incident" }, this.#detailHeader, this.#detailBody);
  #filters = new FilterBar(
    (id) => this.#attempt(() => this.#openRun(id)),
    (change) => this.#setFilter(change),
  );
  #curves = new Curves({
    open: (incident) => this.#reveal(incident),
    step: (direction) => this.#neighbour(direction)?.(),
    fetchRange: (run, range) => this.#source.curves(run.id, ...range).catch(() => run.curves),
  });
  #content;

  /** `source` has `overview`, `run`, `curves` and `incident`, as the plugin's routes do. */
  constructor(parent, source) {
    this.#source = source;
    const lists = el("div.column", {}, this.#filters.element, this.#curves.element, this.#sites, this.#incidents);
    this.#content = el("div.column", {}, this.#runs, this.#banner, el("div.columns", {}, lists, this.#detail));
    this.#content.hidden = this.#empty.hidden = true;
    parent.append(el("main", {}, this.#failure, this.#problems, this.#empty, this.#content));
  }

  setDark(isDark) {
    document.documentElement.classList.toggle("dark", isDark);
    this.#curves.redraw();
    if (this.#run) this.#drawLists();
  }

  refresh() {
    return this.#attempt(async () => {
      const overview = await this.#source.overview();
      if (JSON.stringify(overview) === JSON.stringify(this.#overview)) return;
      this.#overview = overview;
      const { runs, problems } = overview;
      const problem = (each) => el("p.problem", {}, el("strong", {}, runName(each)), `: ${each.message}`);
      fill(this.#problems, problems.map(problem));
      this.#empty.hidden = runs.length + problems.length > 0;
      if (!runs.length) {
        this.#content.hidden = true;
        this.#run = this.#runId = null;
        return;
      }
      const newest = runs.reduce((a, b) => (b.updated > a.updated ? b : a));
      const chosen = runs.find((each) => each.id === this.#runId) ?? newest;
      const isDrawn = ["id", "updated", "revision"].every((key) => chosen[key] === this.#run?.[key]);
      if (isDrawn) this.#drawRuns();
      else await this.#openRun(chosen.id);
    });
  }

  async #attempt(work) {
    try {
      await work();
      fill(this.#failure);
    } catch (error) {
      // So that the next refresh draws everything again.
      if (this.#overview) this.#overview = { ...this.#overview, isStale: true };
      const retry = this.#source.isLive ? " What is shown may be out of date; trying again." : "";
      fill(this.#failure, el("p.problem", {}, `Could not load the data (${error.message}).${retry}`));
    }
  }

  async #openRun(id) {
    this.#runId = id;
    const run = await this.#source.run(id);
    if (id !== this.#runId) return;
    if (run.id !== this.#run?.id || run.started !== this.#run.started) {
      [this.#filter, this.#position, this.#pages] = [NO_FILTER, null, { sites: 0, incidents: 0 }];
    }
    run.incidents.forEach((each, position) => (each.position = position));
    this.#run = run;
    this.#content.hidden = false;
    const worst = this.#worstSite();
    const openWorst = () => {
      this.#setFilter(NO_FILTER);
      this.#openSite(worst);
    };
    fill(this.#banner, banner(run, worst, openWorst));
    this.#drawRuns();
    const first = this.#position === null && worst && this.#bestIncident(run.incidents, worst.index);
    if (first) await this.#open(first);
    else this.#drawLists();
  }

  /** Lost steps matter more than repaired ones, however many of those there are. */
  #worstSite() {
    const run = this.#run;
    const sites = matchingSites(run, NO_FILTER);
    const isFatal = (each) =>
      run.poisoned_at === null
        ? each.action === "halted" && each.step === run.halted_at
        : each.step === run.poisoned_at;
    const fatal = run.incidents.findLast(isFatal);
    if (fatal) return sites.find((site) => site.index === fatal.site);
    const gravest = ACTIONS.findLast((action) => sites.some((site) => site.steps[action]));
    return gravest && matchingSites(run, { ...NO_FILTER, action: gravest })[0];
  }

  /** The one that explains a site best: stored in full, and with the gravest action. */
  #bestIncident(incidents, site) {
    const worth = (each) => (each.detailed ? ACTIONS.length : 0) + ACTIONS.indexOf(each.action);
    const atSite = incidents.filter((each) => each.site === site);
    return atSite.reduce((best, each) => (worth(each) > worth(best) ? each : best), atSite[0]);
  }

  #setFilter(change) {
    this.#filter = { ...this.#filter, ...change };
    const isChoiceOfSite = Object.keys(change).join() === "place";
    this.#pages = { sites: isChoiceOfSite ? this.#pages.sites : 0, incidents: 0 };
    this.#drawLists();
  }

  #openSite({ place, index }) {
    this.#setFilter({ place });
    const best = this.#bestIncident(matchingIncidents(this.#run, this.#filter), index);
    if (best) this.#reveal(best);
  }

  #neighbour(direction) {
    const incidents = matchingIncidents(this.#run, this.#filter);
    const found =
      direction > 0
        ? incidents.find((each) => each.position > (this.#position ?? -1))
        : incidents.findLast((each) => each.position < this.#position);
    return found ? () => this.#attempt(() => this.#open(found)) : null;
  }

  async #reveal(incident) {
    await this.#attempt(() => this.#open(incident));
    this.#detailHeader.scrollIntoView({ block: "nearest" });
  }

  async #open(entry) {
    const run = this.#run;
    this.#position = entry.position;
    const row = matchingIncidents(run, this.#filter).findIndex((each) => each.position === entry.position);
    if (row >= 0) this.#pages.incidents = Math.floor(row / INCIDENTS_PER_PAGE);
    this.#drawLists();
    // The last incident's evidence must not stand under this one's heading if the request fails.
    const incident = await this.#source.incident(run.id, entry.position).catch((error) => {
      fill(this.#detailBody);
      throw error;
    });
    if (run.id !== this.#run.id || entry.position !== this.#position) return;
    const inFull = run.incidents.filter((each) => each.detailed && each.site === entry.site);
    const detailed = !entry.detailed && (inFull.find((each) => each.action === entry.action) ?? inFull[0]);
    const open = (other) => {
      this.#detailHeader.querySelector("button").focus(); // the link is about to go
      this.#reveal(other);
    };
    fill(this.#detailBody, incidentDetail(incident, { redone: entry.redone, detailed, open }));
  }

  #drawRuns() {
    const { runs } = this.#overview;
    fill(
      this.#runs,
      runsTable(runs, this.#run.id, (id) => this.#attempt(() => this.#openRun(id))),
    );
    this.#filters.show(runs, this.#run, this.#filter);
  }

  #drawLists() {
    const [run, filter, current] = [this.#run, this.#filter, this.#position];
    const incidents = matchingIncidents(run, filter);
    const paged = (name) => ({
      page: this.#pages[name],
      turnTo: (page) => {
        this.#pages[name] = page;
        this.#drawLists();
      },
    });
    this.#detail.hidden = current === null;
    this.#sites.hidden = this.#incidents.hidden = !run.sites.length;
    if (current !== null) {
      const moves = { previous: this.#neighbour(-1), next: this.#neighbour(1) };
      fill(this.#detailHeader, incidentHeader(run.incidents[current], moves));
    }
    this.#filters.show(this.#overview.runs, run, filter);
    this.#curves.show(run, incidents, current);
    const toggleSite = (site) =>
      site.place === filter.place ? this.#setFilter({ place: null }) : this.#openSite(site);
    const sites = matchingSites(run, filter);
    const { elements, charts } = siteList({
      run,
      sites,
      currentPlace: filter.place,
      open: toggleSite,
      ...paged("sites"),
    });
    for (const chart of this.#shareCharts) chart.destroy();
    this.#shareCharts = charts;
    fill(this.#sites, elements);
    const open = (incident) => this.#reveal(incident);
    fill(this.#incidents, incidentList({ run, incidents, current, open, ...paged("incidents") }));
  }
}
