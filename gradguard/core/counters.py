"""Count each finished step, and pass incidents and progress on to the outputs."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter
from traceback import format_exception_only

from gradguard.core.history import History
from gradguard.core.loop import Loop
from gradguard.core.output import Reporter
from gradguard.core.replay_costs import ReplayCosts
from gradguard.core.shares import Shares
from gradguard.core.step_result import StepResult
from gradguard.records.errors import TrainingHalted
from gradguard.records.incident import Incident, poisons_a_run
from gradguard.records.progress import OUTCOMES, ChartPoint, Progress, State

_SECONDS_BETWEEN_REPORTS = 5.0
_LONGEST_ERROR = 300
# A gradient norm costs more than the scan, so most steps get no point on the charts.
_EARLY_STEPS = frozenset([*range(4), *range(5, 100, 5)])
_STRIDE = 20


class Counters:
    """Where a method takes a `chart_step`, that is the step's place on the user's curves, or None for its number."""

    def __init__(self, history: History, reporter: Reporter, first_step: int = 0) -> None:
        self.history = history
        self.reporter = reporter
        self.step_began = perf_counter()
        self.wants_chart_point = True

        self._chart_step = first_step
        """Of the last step that was counted."""
        self._steps_seen = 0
        self._points: list[ChartPoint] = []
        self._shares = Shares()
        self._replay_costs = ReplayCosts(history)
        self._poisoned_by: set[str] = set()
        self._has_news = False
        self._report_at = 0.0  # at once, so that a run that is killed early is known

    def count_routine(self, number: int, chart_step: int | None) -> None:
        self.history.counts.totals["clean"] += 1
        if self._tick(number, chart_step) > self._report_at:
            self.flush()

    def count(self, number: int, result: StepResult, loop: Loop, was_rolled_back: bool) -> None:
        """Count a step that was not routine, and record its incident."""
        now = self._tick(number, loop.chart_step)
        outcome = "rolled_back" if was_rolled_back else _outcome_of(result)
        self._count_places(result, loop, outcome)
        if result.point is not None:
            self._points.append(replace(result.point, step=self._chart_step))
            self._shares.settle()

        incident = result.incident
        if incident and (outcome != "observed" or self._is_news(incident)):
            self.record(incident, loop.chart_step)
        elif now > self._report_at:
            self.flush()
        if outcome == "repaired" and result.replays and self._replay_costs.add(result, self._steps_seen):
            self._report("running")

    def record(self, incident: Incident, chart_step: int | None) -> Incident:
        """Store and report an incident. Returns it with its suggested fix."""
        is_detailed = self.history.wants_details(incident)
        if is_detailed:
            incident = self.reporter.with_fix(incident)
        self.reporter.incident(self.history.add(incident), incident.step if chart_step is None else chart_step)
        self._has_news = True
        may_be_every_step = incident.action == "repaired" and not is_detailed
        if not may_be_every_step or perf_counter() > self._report_at:
            self.flush()
        return incident

    def flush(self) -> None:
        """Report the progress, if there has been any."""
        self._report_at = perf_counter() + _SECONDS_BETWEEN_REPORTS
        if self._has_news:
            self._report("running")

    def end(self, error: BaseException | None = None) -> None:
        """Report that the run is over, by `error` if there is one."""
        if error is None:
            self._report("finished")
        elif isinstance(error, TrainingHalted):
            self._report("halted")
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            self._report("interrupted")
        else:
            self._report("crashed", _first_line_of(error))

    def close(self) -> None:
        self.reporter.close(self.history.counts)

    def _tick(self, number: int, chart_step: int | None) -> float:
        now = perf_counter()
        self.history.counts.total_seconds += now - self.step_began
        self.step_began = now
        self._chart_step = number if chart_step is None else chart_step
        self._has_news = True
        self._steps_seen += 1
        self.wants_chart_point = self._steps_seen in _EARLY_STEPS or self._steps_seen % _STRIDE == 0
        return now

    def _count_places(self, result: StepResult, loop: Loop, outcome: str) -> None:
        """Count the step under each place that failed in it, and note how much of that place was bad."""
        history = self.history
        mends = result.mends
        if outcome in ("repaired", "observed"):
            for site in mends.sites:
                history.swaps[site].mended_steps += 1
        places = dict.fromkeys(history.place_of[site] for site in mends.sites if outcome == "repaired")

        if result.incident:
            places |= dict.fromkeys(result.incident.places)
            roots = (culprit for culprit in reversed(result.incident.culprits) if culprit.place in places)
            self._shares.add(self._chart_step, {culprit.place: culprit.share for culprit in roots})
        elif places:
            # Only at the root: a few bad elements there can spoil all of a later op's.
            for site in mends.sites:
                if str(site) in places:
                    self._shares.add(self._chart_step, {str(site): mends.shares.get(site, 0.0)})
            self._shares.add_inputs(self._chart_step, places.keys() - map(str, mends.sites), loop.batches)

        history.counts.count(outcome, places)
        if outcome == "repaired":
            history.counts.repaired[mends.fidelity] += 1

    def _is_news(self, observed: Incident) -> bool:
        """Whether to report an observed step. Each cause is reported once, but bad values once after each start."""
        if not any(map(poisons_a_run, observed.symptoms)):
            return not self.history.seen[observed.place, "observed"]
        is_first = observed.place not in self._poisoned_by
        self._poisoned_by.add(observed.place)
        return is_first

    def _report(self, state: State, error: str = "") -> None:
        counts = self.history.counts
        progress = Progress(
            step=self._chart_step,
            totals={outcome: counts.totals[outcome] for outcome in OUTCOMES},
            repaired=dict(counts.repaired),
            by_place={place: dict(own) for place, own in counts.by_place.items()},
            guard_seconds=counts.guard_seconds,
            total_seconds=counts.total_seconds,
            points=tuple(self._points),
            shares=self._shares.take(),
            state=state,
            error=error,
            replay_costs=self._replay_costs.take(),
        )
        self._points = []
        self._has_news = False
        self.reporter.progress(progress)


def _outcome_of(result: StepResult) -> str:
    """Which of `OUTCOMES` a step counts as."""
    if result.incident and result.incident.action != "repaired":
        return "skipped" if result.incident.action == "halted" else result.incident.action
    if result.is_withheld:
        return "withheld"
    return "repaired" if result.incident or result.mends.sites else "clean"


def _first_line_of(error: BaseException) -> str:
    """Only that, since a loader's worker puts its whole traceback in the message."""
    return format_exception_only(error)[0].strip().partition("\n")[0][:_LONGEST_ERROR]
