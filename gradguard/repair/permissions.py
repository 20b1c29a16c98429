"""Which fidelities the policy accepts from the call that is running now."""

from __future__ import annotations

from functools import cached_property

from torch import nn

from gradguard.diagnosis.sites import CallStack
from gradguard.policy import Policy
from gradguard.records.incident import Culprit, Fidelity, Site

Accepted = frozenset[Fidelity]


class Permissions:
    """Applies the policy's overrides and exclusions.

    It is asked on each call, since two modules with different overrides can run the same line.
    """

    def __init__(self, policy: Policy, model: nn.Module) -> None:
        self._policy = policy
        self._model = model
        self._everywhere = None if policy.modules or policy.repair.exclude else _accepted(policy)
        """The one answer for all calls, if the policy makes no exceptions."""
        self._known: dict[tuple[Site, str | None], Accepted] = {}

    @cached_property
    def _module_paths(self) -> dict[int, str]:
        return {id(module): path for path, module in self._model.named_modules()}

    @cached_property
    def anywhere(self) -> Accepted:
        """What is accepted in at least one module, or outside all of them."""
        if self._everywhere is not None:
            return self._everywhere
        by_module = [_accepted(self._policy.for_module(path)) for path in self._module_paths.values()]
        return _accepted(self._policy).union(*by_module)

    def here(self, site: Site) -> Accepted:
        """What is accepted at this site, in the module that is running now."""
        if self._everywhere is not None:
            return self._everywhere
        module = CallStack(None, self._module_paths).module
        if (site, module) not in self._known:
            as_a_culprit = Culprit("forward", op=site.op, file=site.file, line=site.line, module=module)
            self._known[site, module] = self.of(as_a_culprit)
        return self._known[site, module]

    def of(self, culprit: Culprit) -> Accepted:
        """What is accepted of a repair of this culprit."""
        policy = self._policy.for_module(culprit.module)
        return frozenset() if policy.repair.excludes(culprit) else _accepted(policy)


def _accepted(policy: Policy) -> Accepted:
    """What a policy accepts: nothing, unless its first action is to repair."""
    return frozenset(policy.repair.accept if policy.actions[:1] == ("repair",) else ())
