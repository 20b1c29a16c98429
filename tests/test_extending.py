"""A new check, rule, cause or output takes one class and one line in a list, as docs/architecture.md says."""

import re
from pathlib import Path

import pytest
import torch
from dashboard.written import read_runs
from harness import Guarded, Weights

from gradguard import GradGuard, GuardedOptimizer, GuardWarning
from gradguard.checks import CHECKS
from gradguard.checks.check import Check, Problem
from gradguard.core.history import History
from gradguard.core.output import Output
from gradguard.loops.start import OUTPUTS
from gradguard.outputs import checkpoint as stored
from gradguard.outputs import incident_log
from gradguard.records.causes import CAUSES, advice_for
from gradguard.records.causes.cause import Cause, root_of
from gradguard.records.reasons import Reason
from gradguard.repair.plan import Plan, Use
from gradguard.repair.result import RepairResult
from gradguard.repair.rule import Hooks, Rule
from gradguard.rules import RULES
from gradguard.state.batches import named_tensors


@pytest.fixture
def add(request):
    def add(items, position, item):
        items.insert(position, item)
        request.addfinalizer(lambda: items.remove(item))

    return add


class NegativeLoss(Check):
    needs_totals = True

    def review(self, step, measured):
        if measured.loss < 0:
            reason = Reason("negative_loss", f"the loss is {measured.loss:g}")
            return Problem(("a negative loss",), RepairResult(reason, advice="check the loss's sign"))
        return None


def test_a_new_check(add, capsys):
    add(CHECKS, -1, NegativeLoss)
    model = Weights([2.0])
    guarded = Guarded(model)
    signs = [1] * 7 + [-1, 1]  # at a step that would otherwise be routine
    outcomes = [guarded.step(lambda sign=sign: sign * model.w.sum()) for sign in signs]
    assert [outcome.gradient is None for outcome in outcomes] == [sign < 0 for sign in signs]
    (incident,) = incident_log.read("gradguard_logs")
    assert (incident.action, incident.place, incident.reason_codes) == (
        "skipped",
        "a negative loss",
        ("negative_loss",),
    )
    printed = capsys.readouterr().err
    assert "skipped step 7: a negative loss\n" in printed
    assert "check the loss's sign" in printed


class LoudBatch(Check):
    """Only the rank that has the batch can see it."""

    def notice(self, step, measured):
        tensors = [tensor for batch in step.loop.batches() for _, tensor in named_tensors(batch)]
        return ("a loud batch",) if any(tensor.max() > 100 for tensor in tensors) else ()

    def review(self, step, measured):
        if "a loud batch" in measured.symptoms:
            return Problem(("a loud batch",), RepairResult(Reason("loud", "it holds a value above 100")))
        return None


def test_a_check_sees_every_step_unless_it_declines_and_poisons_no_run(add):
    add(CHECKS, -1, LoudBatch)
    model = Weights([2.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model, {"actions": ["observe"]})
    for x in torch.tensor([1.0] * 7 + [200.0]):
        optimizer.step(lambda x=x: (model.w * x).sum().backward())
    (incident,) = optimizer.incidents
    assert (incident.step, incident.action) == (7, "observed")
    assert "this step's batch" in advice_for(incident)
    (run,) = read_runs(Path.cwd())
    assert run.poisoning is None


class OutsideTheDomain(Cause):
    name = "domain"
    label = "Outside the domain"
    meaning = "An op was given a value that it is not defined for."

    def is_shown_by(self, incident):
        return root_of(incident).op == "acosh"

    def lead(self, incident):
        return "a value outside the domain"

    def advice(self, incident):
        return "keep the argument above 1"


def test_a_new_cause(add, capsys):
    add(CAUSES, 0, OutsideTheDomain())
    model = Weights([0.5])
    Guarded(model).step(lambda: model.w.acosh().sum())
    assert [incident.cause for incident in incident_log.read("gradguard_logs")] == ["domain"]
    printed = capsys.readouterr().err
    assert "a value outside the domain gave non-finite loss" in printed
    assert "keep the argument above 1" in printed


def test_a_cause_that_raises_lets_no_bad_step_through(add):
    class Careless(OutsideTheDomain):
        def is_shown_by(self, incident):
            return incident.culprits[99].op == "acosh"

    add(CAUSES, 0, Careless())
    model = Weights([0.5])
    with pytest.warns(GuardWarning, match="could not examine a step as usual: IndexError"):
        outcome = Guarded(model).step(lambda: model.w.acosh().sum())
    assert (outcome.gradient, outcome.incident.reason_codes) == (None, ("unchecked",))


def test_a_new_output_hears_all_and_cannot_keep_it_from_the_others(add):
    heard = []

    class Pager(Output):
        def __init__(self, folder, history):
            pass

        def incident(self, incident, chart_step):
            heard.append((incident.action, chart_step))
            raise ConnectionError("the pager is off")

        def progress(self, progress):
            heard.append(progress.totals["skipped"])

    class Table(Output):
        def __init__(self, folder, history):
            (folder / "not yet made" / "table.csv").write_text("step")

    add(OUTPUTS, 0, Pager)
    add(OUTPUTS, 0, Table)
    model = Weights([1.0])
    with pytest.warns(GuardWarning) as warned:
        Guarded(model).step(lambda: model.w.sum() * torch.nan)
    assert [re.search(r"\((\w+)\)", str(warning.message))[1] for warning in warned] == ["Table", "Pager"]
    assert heard == [("skipped", 0), 1]
    assert len(incident_log.read("gradguard_logs")) == 1


ONE_SIDED = Use("one_sided")


class OneSided(Rule):
    """A toy: it takes the slope of a root at zero to be 1."""

    name, fidelity, uses = "one_sided", "approximate", (ONE_SIDED,)

    def propose(self, search):
        return Plan.of(ONE_SIDED, (site for site in search.singular if site.op == "sqrt"))

    def apply(self, run):
        class Slopes(Hooks):
            def before_backward(self, backward):
                nodes = backward.nodes_at(ONE_SIDED)
                return lambda node, index, gradient, _: gradient.nan_to_num(1, 1, 1) if node in nodes else None

        return Slopes(run)

    def explain(self):
        return "the toy says so"

    def advise(self, culprits):
        return "put the toy away"


def test_a_new_rule(add, capsys):
    add(RULES, -1, OneSided())
    model = Weights([0.0, 4.0])
    guarded = Guarded(model, {"repair": {"accept": ["approximate"]}})
    first, second = (guarded.step(lambda: model.w.sqrt().sum()) for _ in range(2))
    assert [(each.gradient.tolist(), each.forwards > 1) for each in (first, second)] == [
        ([1, 0.25], True),
        ([1, 0.25], False),
    ]
    assert (first.incident.culprits[0].rule, first.incident.reason) == ("one_sided", "the toy says so")
    assert "put the toy away" in capsys.readouterr().err

    history = History()
    history.install(Plan.of(ONE_SIDED, [guarded.optimizer.swaps[0].site]), [], first.incident)
    resumed = GradGuard()
    resumed.load_state_dict(stored.to_state(history))
    assert resumed.state_dict()["sites"][0]["uses"] == ["one_sided"]
