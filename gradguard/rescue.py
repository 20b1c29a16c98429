"""The replays of a bad step: one to diagnose it, up to two to repair it, and at most one to confirm."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from gradguard import reasons
from gradguard.detector import GRADIENTS, LOSS, Detector
from gradguard.diagnosis.culprits import merged
from gradguard.distributed import RankFailed, Ranks
from gradguard.incident import FIDELITIES, Culprit, Fidelity, Hop, Rule, Site
from gradguard.repair.registry import Registry
from gradguard.repair.scene import Scene
from gradguard.repair.swaps import NOTHING, Plan
from gradguard.replays import Replay, Replayer
from gradguard.state.edited_weights import Checksums
from gradguard.state.gradients import finite_elements_agree
from gradguard.state.window import Bookmark
from gradguard.step import Step

_ATTEMPTS = 2  # the exact rules alone, then the others as well: the better label wins


@dataclass
class Diagnosis:
    """The same on every rank."""

    culprits: tuple[Culprit, ...] = ()
    reason: str = ""
    repair: Plan | None = None
    """If set, the gradients now hold the repaired step, which needed these swaps."""
    rules: dict[Site, set[Rule]] = field(default_factory=dict)
    shares: dict[Site, float] = field(default_factory=dict)
    path: tuple[Hop, ...] = ()
    rank: int = 0
    replays: int = 0
    scaler_overflow: bool = False
    is_compiled: bool = False
    error: str | None = None


class Rescue:
    """Unless it ends in a repair, the step is left as its first pass left it."""

    def __init__(self, step: Step, scene: Scene, installed: Plan, detector: Detector, ranks: Ranks) -> None:
        self._step, self._scene, self._installed, self._ranks = step, scene, installed, ranks
        self._replayer = Replayer(step, scene, detector, ranks)
        self._found = Diagnosis()
        self._expected = step.window.losses
        self._checksums: Checksums | None = None
        self._lacked_a_loss = False
        self._replaced: list[Culprit] = []
        self.bookmark: Bookmark | None = None
        self.wants_gradients = False
        self.own_gradients: list[Tensor | None] | None = None
        """If wanted: this rank's repaired gradients, before DDP's average and without a loss scale."""

    def run(self, symptoms: tuple[str, ...], swaps_were_idle: bool) -> Diagnosis:
        """`swaps_were_idle` says that the first pass could not use the installed swaps in full."""
        try:
            try:
                self._rescue(symptoms, swaps_were_idle)
                self._ranks.gather(None)
            except RankFailed:
                raise
            except Exception as error:
                raise self._ranks.fail(error) from error
        except RankFailed as failure:
            found = self._ranks.gather(self._found)[0]  # some may have got further than others
            self._found = replace(found, reason=f"the replay failed {failure}", repair=None, error=str(failure))
        if self._found.repair is None and self.bookmark is not None:
            self.bookmark.restore()
        return replace(self._found, replays=self._replayer.count)

    def explain_exception(self, error: Exception) -> Diagnosis | None:
        """None unless a NaN caused it."""
        if self._obstacle():
            return None
        bookmark = Bookmark(self._step.window.state, self._step.parameters, self._step.scaler)
        try:
            findings = self._replayer.up_to_exception(self._installed)
        finally:
            bookmark.restore()
        if not findings:
            return None
        message = str(error).partition("\n")[0][:200]
        reason = f"the forward pass raised on a non-finite value: {type(error).__name__}: {message}"
        return Diagnosis(
            merged([findings[-1].unmended]), reason, path=findings[-1].path, rank=self._ranks.rank, replays=1
        )

    def _obstacle(self) -> str | None:
        error = self._step.window.error
        return f"the step could not be recorded: {error!r}" if error else self._step.loop.obstacle()

    def _rescue(self, symptoms: tuple[str, ...], swaps_were_idle: bool) -> None:
        step, found = self._step, self._found
        # With finite gradients and buffers the run must stay bit-identical, so there is nothing to repair.
        accept = self._scene.permissions.anywhere if symptoms != (LOSS,) else frozenset()
        scaled = step.loss_scale > 1
        if obstacle := next(filter(None, self._ranks.gather(self._obstacle())), None):
            found.reason, found.scaler_overflow = obstacle, scaled and symptoms == (GRADIENTS,)
            return
        self.bookmark = Bookmark(step.window.state, step.parameters, step.scaler)
        self._checksums, self._lacked_a_loss = Checksums(step.model), LOSS in symptoms
        if accept and swaps_were_idle and LOSS not in symptoms:
            replay = self._replayer.run(self._installed, self._expected, traced=False)
            if replay.is_faithful and replay.used and not replay.symptoms and not self.bookmark.numbers_moved():
                return self._adopt(replay)
        with step.unscaled():
            replay = self._traced(self._installed)
            if scaled and symptoms == (GRADIENTS,) and not replay.symptoms and not (swaps_were_idle and replay.used):
                found.scaler_overflow = True
                return
            if not replay.symptoms and not replay.used:
                return self._settle_vanished_fault(replay, bool(accept) and LOSS not in symptoms)
            # Compiled code rounds and draws its dropout differently, so there eager replays must agree with each other.
            found.is_compiled = any(each.is_compiled for each in replay.findings)
            if found.is_compiled:
                self._expected, replay.is_faithful = replay.losses, True
            if accept and replay.is_faithful:
                replay = self._attempt_repair(replay, accept)
        if not replay.is_faithful:
            found.reason = reasons.EDITS_WEIGHTS if self._edits_weights() else reasons.UNFAITHFUL
        elif replay.symptoms:
            found.reason = reasons.why_no_rule_applies(replay, found.culprits, self._scene.permissions)
        elif not replay.used or not accept:
            found.reason = reasons.NO_RETURN
        elif (fidelity := fidelity_of(replay.used, self._scene.registry)) not in accept:
            found.reason = f"the repair would be {fidelity}, which the policy does not accept"
        elif (
            (counts := self.bookmark.numbers_moved())
            or scaled
            or self._scene.has_peers
            or LOSS in symptoms
            or (found.is_compiled and swaps_were_idle)
        ):
            self._confirm(replay, scaled, counts)
        else:
            self._adopt(replay)

    def _attempt_repair(self, replay: Replay, accept: frozenset[Fidelity]) -> Replay:
        plan = self._installed
        for _ in range(_ATTEMPTS):
            targets = self._scene.registry.around([each for found in replay.findings for each in found.unmended])
            wider = plan | replay.worth_trying | Plan(registered=frozenset(target.site for target in targets))
            if "convention" not in accept:
                wider = replace(wider, immaterial=plan.immaterial)
            if "approximate" not in accept:
                wider = replace(wider, dropped=plan.dropped)
            may_change_the_loss = (wider.mask_products, wider.registered) != (
                plan.mask_products,
                plan.registered,
            ) or any(each.forward_took_a_bad_gradient for each in replay.findings)
            if not replay.symptoms or wider == plan or (LOSS in replay.symptoms and not may_change_the_loss):
                break
            before, plan, replay = self._found.culprits, wider, self._traced(wider)
            self._note_stand_ins(before, replay)
        return replay

    def _note_stand_ins(self, culprits: tuple[Culprit, ...], replay: Replay) -> None:
        """A replaced target's ops no longer run, so its culprits are those of the replay before."""
        targets = [target for site in replay.used.registered if (target := self._scene.registry.target(site.op))]
        for target in targets:
            inside = [each for each in culprits if target.holds(each)]
            self._replaced += [replace(each, rule="registered", replacement=target.replacement_name) for each in inside]

    def _settle_vanished_fault(self, replay: Replay, may_repair: bool) -> None:
        """Two NaN losses are no evidence of a faithful replay, hence `may_repair`."""
        self._found.reason = reasons.NO_RETURN
        if not may_repair:
            return
        if replay.is_faithful and self._scene.has_peers:
            replay = self._replayer.run(self._installed, self._expected, traced=False)
        if replay.is_faithful and not replay.symptoms and self._gradients_repeat(self._first_gradients()):
            self._found.repair = NOTHING
            self._found.reason += " that gave the same loss, so that replay's gradient is used"
        else:
            self._found.reason += ", but that replay was not faithful, so its gradient is not used"

    def _gradients_repeat(self, earlier: list[Tensor | None]) -> bool:
        """A loss does not show everything that a gradient depends on, such as the factor of a gradient reversal."""
        return all(self._ranks.gather(finite_elements_agree(earlier, [each.grad for each in self._step.parameters])))

    def _first_gradients(self) -> list[Tensor | None]:
        assert self.bookmark is not None
        return [gradient for _, gradient in self.bookmark.gradients]

    def _confirm(self, repaired: Replay, scaled: bool, counts: bool) -> None:
        """Run at the real loss scale and with DDP's average. This also checks a loss that the first pass lacked."""
        compares = counts and not scaled and not self._scene.has_peers
        if self.wants_gradients or compares:
            self.own_gradients = [
                p.grad if p.grad is None else p.grad.to("cpu", copy=True) for p in self._step.parameters
            ]
        again = self._replayer.run(self._installed | repaired.used, repaired.losses, traced=False)
        if not again.is_faithful:
            self._found.reason = reasons.UNFAITHFUL
        elif again.symptoms and not (scaled and again.symptoms == (GRADIENTS,)):
            self._found.reason = "the repair did not hold on a second replay"
        elif compares and not self._gradients_repeat(self.own_gradients or []):
            self._found.reason = reasons.OTHER_GRADIENT
        else:
            self._adopt(repaired)

    def _adopt(self, replay: Replay) -> None:
        found = self._found
        # What was finite must stay as it was, unless the forward pass is another one now, or was compiled.
        is_comparable = not (
            self._lacked_a_loss or self._scene.is_compiled or found.is_compiled or replay.used.registered
        )
        if is_comparable and not self._gradients_repeat(self._first_gradients()):
            found.reason = reasons.OTHER_GRADIENT
            return
        if self._edits_weights():
            return
        self._step.window.losses = replay.losses
        found.culprits = merged([self._replaced, *(each.mended for each in replay.findings)])
        found.reason, found.repair = reasons.why_it_is_right(found.culprits), replay.used
        found.rules = {site: {"registered"} for site in replay.used.registered}
        for findings in replay.findings:
            found.shares |= findings.shares
            for site, rules in findings.rules.items():
                found.rules.setdefault(site, set()).update(rules)

    def _edits_weights(self) -> bool:
        edits = any(
            self._ranks.gather(self._checksums is not None and self._step.window.state.learn_edits(self._checksums))
        )
        if edits:
            self._found.reason = reasons.EDITS_WEIGHTS
        return edits

    def _traced(self, plan: Plan) -> Replay:
        replay, found = self._replayer.run(plan, self._expected, traced=True), self._found
        if culprits := merged(each.unmended for each in replay.findings):
            found.culprits = culprits
            found.rank = next(rank for rank, own in enumerate(replay.by_rank) if any(each.unmended for each in own))
        found.path = found.path or next((each.path for each in replay.findings if each.path), ())
        return replay


def fidelity_of(used: Plan, registry: Registry) -> Fidelity:
    """The worst among the rules that a pass used."""
    found: list[Fidelity] = [target.fidelity for site in used.registered if (target := registry.target(site.op))]
    found.append("approximate" if used.dropped else "convention" if used.immaterial else "exact")
    return max(found, key=FIDELITIES.index)
