"""For a loop with no replays: which faults have been seen to spoil a step, and so may be mended within the pass.

A line may have other callers whose NaNs do no harm: a validation, an estimate of Fisher information, a second head
that cleans its own gradient. A pass cannot see what will follow it. So a fault that comes by a new route is left as
written, to show whether its step fails.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard.diagnosis.graph import Call, leaves_below
from gradguard.diagnosis.quick_sites import Function, Lines
from gradguard.ops import all_finite
from gradguard.records.incident import Site


@dataclass
class Exposure:
    """The routes by which faults are known to spoil a step. Plain data, which the ranks pool."""

    loop: set[Function] = field(default_factory=set)
    """The functions around the optimizer's step. Their own callers are no part of a route."""
    routes: set[Hashable] = field(default_factory=set)
    tests_gradients: bool = False
    """Only then can two faults that come from one line of the loop fare differently."""
    harmless_tests: set[Site] = field(default_factory=set)
    """Those that were made after a fault, and left its gradients bad."""

    def update(self, other: Exposure) -> None:
        self.loop |= other.loop
        self.routes |= other.routes
        self.tests_gradients |= other.tests_gradients
        self.harmless_tests |= other.harmless_tests

    def among(self, faults: Mapping[Node, Call], model: nn.Module) -> set[Node]:
        """Those of these nodes that are known to spoil the step."""
        groups = self.routes_of(faults, model, in_full=self.tests_gradients)
        return {node for nodes, routes in groups if routes <= self.routes for node in nodes}

    def routes_of(
        self, faults: Mapping[Node, Call], model: nn.Module, in_full: bool
    ) -> Iterator[tuple[list[Node], set[Hashable]]]:
        """Group the faults that have the same callers, and give each group's routes.

        Those are the loop's own line, and with `in_full` each way on to a weight. The model's mode counts too, since
        one line may serve both training and validation.
        """
        groups = defaultdict[tuple[Site, Lines, bool], list[Node]](list)
        for node, call in faults.items():
            if call.callers is not None:
                groups[call.site, call.callers.within(self.loop), call.callers.is_training].append(node)
        for (site, lines, is_training), nodes in groups.items():
            routes: set[Hashable] = {(lines[-1:], is_training)}
            if in_full:  # as a set, the lines are alike at all depths of a recursion
                routes |= {(site, frozenset(lines), name) for name in (None, *_weights_below(nodes, model))}
            yield nodes, routes


@dataclass
class _Fault:
    """One group of faulty nodes, and what has become of its gradients."""

    routes: set[Hashable]
    tests: set[Site]
    spoiled: list[Tensor]
    """The weights that it left with a bad gradient. None of them, once one has been cleaned."""


class StepFaults:
    """The faults of one traced step, and what the user's code has done about each."""

    def __init__(self) -> None:
        self._faults: list[_Fault] = []
        self._has_a_test = False

    def add(self, nodes: Iterable[Node], routes: set[Hashable], tests: set[Site]) -> None:
        """Note a fault, with the tests that hooks have made. Call it right after the backward pass."""
        weights = (leaf for leaf in leaves_below(nodes) if isinstance(leaf, nn.Parameter))
        self._faults.append(_Fault(routes, set(tests), [*filter(_has_a_bad_gradient, weights)]))

    def see_test(self, site: Site) -> None:
        self._has_a_test = True
        for fault in self._faults:
            fault.tests.add(site)

    def review(self) -> None:
        """Note which faults have been cleaned. Call it before each later backward pass, which may spoil them again."""
        for fault in self._faults:
            if not all(map(_has_a_bad_gradient, fault.spoiled)):
                fault.spoiled = []

    def exposure(self) -> Exposure:
        """What this step has shown. Call it at the optimizer's step.

        A bad gradient that was zeroed with no test counts too: it has gone elsewhere first, as under SAM.
        """
        self.review()
        found = Exposure(tests_gradients=self._has_a_test)
        for fault in self._faults:
            if fault.spoiled or not fault.tests:
                found.routes |= fault.routes
                found.harmless_tests |= fault.tests
        return found


def _has_a_bad_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and not all_finite(weight.grad)


def _weights_below(nodes: list[Node], model: nn.Module) -> list[str]:
    """The weights that these nodes send gradients to. By name, since a step may replace its weights."""
    leaves = set(map(id, leaves_below(nodes)))
    return [name for name, weight in model.named_parameters() if id(weight) in leaves]
