"""Which fidelities the policy accepts from the call that is running now."""

from __future__ import annotations

from functools import cached_property

from torch import nn

from gradguard.diagnosis.sites import Context
from gradguard.policy import Policy
from gradguard.records.incident import Culprit, Fidelity, Site

Accepted = frozenset[Fidelity]


class Permissions:
    """Asked on each call, since two modules with different overrides can run the same line."""

    def __init__(self, policy: Policy, model: nn.Module) -> None:
        self._policy, self._model = policy, model
        self._everywhere = None if policy.modules or policy.repair.exclude else _accepted(policy)
        self._known: dict[tuple[Site, str | None], Accepted] = {}

    @cached_property
    def _module_paths(self) -> dict[int, str]:
        return {id(module): path for path, module in self._model.named_modules()}

    @cached_property
    def anywhere(self) -> Accepted:
        if self._everywhere is not None:
            return self._everywhere
        return _accepted(self._policy).union(
            *(_accepted(self._policy.for_module(p)) for p in self._module_paths.values())
        )

    def here(self, site: Site) -> Accepted:
        if self._everywhere is not None:
            return self._everywhere
        module = Context(None, self._module_paths).module
        if (site, module) not in self._known:
            self._known[site, module] = self.of(
                Culprit("forward", op=site.op, file=site.file, line=site.line, module=module)
            )
        return self._known[site, module]

    def of(self, culprit: Culprit) -> Accepted:
        policy = self._policy.for_module(culprit.module)
        return frozenset() if policy.repair.excludes(culprit) else _accepted(policy)


def _accepted(policy: Policy) -> Accepted:
    return frozenset(policy.repair.accept if policy.actions[:1] == ("repair",) else ())
