"""Count each finished step, and pass incidents and progress on to whoever listens."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from time import perf_counter
from traceback import format_exception_only

from torch import Tensor

from gradguard.engine.history import History
from gradguard.engine.look import Look
from gradguard.engine.loop import Loop
from gradguard.engine.replay_costs import ReplayCost, ReplayCosts
from gradguard.engine.shares import Shares
from gradguard.incident import LOSS, SPIKE, Fidelity, Incident, Site, TrainingHalted, worst_of
from gradguard.progress import OUTCOMES, Counts, Cursor, Progress, Sample, State
from gradguard.repair.findings import Findings
from gradguard.state.window import Window

_SECONDS_BETWEEN_REPORTS = 5.0
_LONGEST_ERROR = 300
# A gradient norm costs more than the scan, so most steps go without.
_EARLY_STEPS, _STRIDE = frozenset([*range(4), *range(5, 100, 5)]), 20


class Audience:
    """This one hears nothing. `report.audience.Reporter` prints and stores."""

    @property
    def cursor(self) -> Cursor | None:
        """How far its records go."""
        return None

    def with_fix(self, incident: Incident) -> Incident:
        return incident

    def incident(self, incident: Incident, chart_step: int) -> None: ...

    def reproducer(
        self,
        incident: Incident,
        loop: Loop,
        window: Window,
        parameters: list[Tensor],
        repaired: list[Tensor | None] | None,
        recent_norms: list[float],
    ) -> str | None:
        """Saves one, and returns its path."""
        return None

    def frequent_replays(self, incident: Incident, cost: ReplayCost) -> None:
        """`incident` is the first repair of the fault that they are for."""

    def progress(self, progress: Progress) -> None: ...

    def conclude(self, counts: Counts) -> None: ...

    def halt_message(self, incident: Incident) -> str:
        return incident.reason


@dataclass(slots=True)
class Outcome:
    """How a step went, over all calls of its closure. The same on every rank, but for `shares`."""

    incident: Incident | None = None
    sites: tuple[Site, ...] = ()
    """The swaps that mended it."""
    fidelity: Fidelity = "exact"
    shares: dict[Site, float] = field(default_factory=dict)
    sample: Sample | None = None
    saw_huge_values: bool = False
    is_withheld: bool = False
    """By the scaler."""
    replays: int = 0
    replay_seconds: float = 0.0
    """Those that led to a repair."""

    @property
    def is_undone(self) -> bool:
        return self.incident is not None and self.incident.action in ("skipped", "rolled_back", "halted")

    def add(self, look: Look) -> None:
        self.sites, self.shares = tuple(dict.fromkeys((*self.sites, *look.sites))), self.shares | look.shares
        self.fidelity = worst_of([self.fidelity, look.fidelity])
        self.saw_huge_values |= look.saw_huge_values

    def start_over(self, findings: list[Findings]) -> None:
        """A replay has taken the first pass's place."""
        look = Look()
        look.add(findings)
        self.sites, self.fidelity, self.shares = look.sites, look.fidelity, look.shares


class Feed:
    def __init__(self, history: History, audience: Audience) -> None:
        self._history, self._audience = history, audience
        self._samples: list[Sample] = []
        self._shares = Shares()
        self._replay_costs = ReplayCosts()
        self._poisoned_by: set[str] = set()
        self._steps_seen, self._unreported = 0, False
        self._report_at = 0.0  # at once, so that a run that is killed early is known
        self.step = 0
        """The last one entered. A loop that resumes sets it, in case the run ends before the next."""
        self.chart_step: int | None = None
        """The running batch's step on the user's curves. A loop sets it if that can differ from the step's number."""
        self.step_began, self.wants_sample = perf_counter(), True

    def enter_clean(self, number: int) -> None:
        self._history.counts.totals["clean"] += 1
        if self._tick(number) > self._report_at:
            self.flush()

    def enter(self, number: int, outcome: Outcome, loop: Loop, counted_as: str | None = None) -> None:
        incident, now = outcome.incident, self._tick(number)
        action: str = incident.action if incident else "repaired" if outcome.sites else "clean"
        action = counted_as or ("withheld" if outcome.is_withheld and action in ("clean", "repaired") else action)
        self._count(self._charted(number), outcome, loop, "skipped" if action == "halted" else action)
        if outcome.sample is not None:
            self._samples.append(replace(outcome.sample, step=self._charted(outcome.sample.step)))
            self._shares.settle()
        if incident and (action != "observed" or incident.dropped_samples or self._is_news(incident)):
            self.record(incident)
        elif now > self._report_at:
            self.flush()
        if action == "repaired" and outcome.replays:
            self._count_replays(outcome)

    def _count_replays(self, outcome: Outcome) -> None:
        history = self._history
        places = [outcome.incident.place] if outcome.incident else [history.place_of[site] for site in outcome.sites]
        for place in dict.fromkeys(places):
            if cost := self._replay_costs.add(place, self._steps_seen, outcome.replays, outcome.replay_seconds):
                repairs = (each for each in history.incidents() if each.action == "repaired" and place in each.places)
                if first := next(repairs, None):
                    self._audience.frequent_replays(first, cost)

    def _is_news(self, observed: Incident) -> bool:
        """A cause is reported once, and then only counted. But each start says where it took in bad values."""
        if set(observed.symptoms) <= {LOSS, SPIKE}:
            return not self._history.seen[observed.place, "observed"]
        is_first = observed.place not in self._poisoned_by
        self._poisoned_by.add(observed.place)
        return is_first

    def _tick(self, number: int) -> float:
        now = perf_counter()
        self._history.counts.total_seconds += now - self.step_began
        self.step, self._steps_seen, self._unreported, self.step_began = number, self._steps_seen + 1, True, now
        self.wants_sample = self._steps_seen in _EARLY_STEPS or self._steps_seen % _STRIDE == 0
        return now

    def _count(self, step: int, outcome: Outcome, loop: Loop, action: str) -> None:
        history, incident = self._history, outcome.incident
        for site in outcome.sites if action in ("repaired", "observed") else ():
            history.swaps[site].mended_steps += 1
        places = dict.fromkeys(history.place_of[site] for site in outcome.sites if action == "repaired")
        if incident:
            places |= dict.fromkeys(incident.places)
            roots = (each for each in reversed(incident.culprits) if each.place in places)
            self._shares.add(step, {each.place: each.share for each in roots})
        elif places:
            # Only at the root: a few bad elements there can spoil all of a later op's.
            for site in (each for each in outcome.sites if str(each) in places):
                self._shares.add(step, {str(site): outcome.shares.get(site, 0.0)})
            self._shares.add_inputs(step, places.keys() - map(str, outcome.sites), loop.batches)
        history.counts.count(action, places)
        if action == "repaired":
            history.counts.repaired[outcome.fidelity] += 1

    def record(self, incident: Incident) -> Incident:
        if is_detailed := self._history.wants_details(incident):
            incident = self._audience.with_fix(incident)
        self._audience.incident(self._history.add(incident), self._charted(incident.step))
        self._unreported = True
        if is_detailed or not incident.dropped_samples or perf_counter() > self._report_at:  # those can be every step
            self.flush()
        return incident

    def _charted(self, number: int) -> int:
        return number if self.chart_step is None else self.chart_step

    def flush(self) -> None:
        self._report_at = perf_counter() + _SECONDS_BETWEEN_REPORTS
        if self._unreported:
            self._report("running")

    def end(self, error: BaseException | None = None) -> None:
        """The run is over, by `error` if there is one."""
        if error is None:
            self._report("finished")
        elif isinstance(error, TrainingHalted):
            self._report("halted")
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            self._report("interrupted")
        else:
            self._report("crashed", _headline(error))

    def _report(self, state: State, error: str = "") -> None:
        counts = self._history.counts
        progress = Progress(
            self._charted(self.step),
            {name: counts.totals[name] for name in OUTCOMES},
            dict(counts.repaired),
            {place: dict(own) for place, own in counts.by_place.items()},
            counts.guard_seconds,
            counts.total_seconds,
            tuple(self._samples),
            self._shares.take(),
            state,
            error,
        )
        self._samples, self._unreported = [], False
        self._audience.progress(progress)
        self._history.cursor = self._audience.cursor


def _headline(error: BaseException) -> str:
    """A loader's worker puts its whole traceback in the message."""
    return format_exception_only(error)[0].strip().partition("\n")[0][:_LONGEST_ERROR]
