"""Choose the rewrites for one incident: for all of its mended ops, or for none."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from gradguard.patch import empty_means, guards, helpers, identities
from gradguard.patch.calls import Op, op_at, plain_name
from gradguard.patch.edits import Edit
from gradguard.patch.masks import mask_for
from gradguard.patch.scope import Scope, names_bound_by
from gradguard.patch.sentinels import INFINITY_TESTS, NAN_TESTS, require_no_reliance
from gradguard.patch.source import NoFix, Source
from gradguard.patch.stable_forms import stable_form
from gradguard.patch.wrapping import through_helper
from gradguard.records.incident import Culprit, Incident, Site

STOPPING_RULES = ("discarded", "planted", "immaterial")
"""The rules whose repair passes no gradient through the bad elements."""
_INNER_GRADIENT = "autograd.grad"
_FULL_LIST = 200  # `MAX_CULPRITS`, whose module would load torch


@dataclass(frozen=True)
class Rewrite:
    """The edits that fix one expression in one file."""

    source: Source
    node: ast.AST
    """What is shown to the user, once edited."""
    edits: tuple[Edit, ...]
    proven: bool = True
    """If not, it is shown but never patched in."""


class Planner:
    """Chooses one incident's rewrites.

    Args:
        live: The sites at which some step's singular elements mattered, or its mean did.
        inseparable: The sites that some step needed widened together with a call that gets no patch.
    """

    def __init__(
        self,
        incident: Incident,
        open_source: Callable[[str], Source],
        live: Container[Site] = (),
        inseparable: Container[Site] = (),
    ) -> None:
        self._incident = incident
        self._open = open_source
        self._live = live
        self._inseparable = inseparable
        self._ops = [culprit for culprit in incident.culprits if culprit.phase != "input"]
        self._has_inner_gradient = any(culprit.op == _INNER_GRADIENT for culprit in self._ops)
        self._mended_shapes_and_counts = {
            (culprit.shape, culprit.count) for culprit in self._ops if culprit.rule and culprit.op != _INNER_GRADIENT
        }

    def rewrites(self) -> list[Rewrite]:
        """The rewrites for the whole incident. Raises `NoFix` if there are none."""
        if not self._ops or (self._incident.action != "repaired" and self._incident.culprits[0].phase == "input"):
            raise NoFix("no op in the source is to blame")
        if self._incident.cause == "divergence":
            raise NoFix("the run diverged, so the op is only where that showed")
        if not any(culprit.excerpt for culprit in self._ops):
            raise NoFix("the log does not hold the source as it was")
        if self._incident.action != "repaired":
            return self._without_a_repair(self._ops[0])
        mended = [culprit for culprit in self._ops if culprit.rule and not self._follows_from_another(culprit)]
        if not mended:
            raise NoFix("no op in the source is to blame")
        return [self._like_the_repair(culprit) for culprit in mended]

    def _follows_from_another(self, culprit: Culprit) -> bool:
        """Whether this is the backward of a mended op, which fails on the same elements when differentiated again."""
        return culprit.op == _INNER_GRADIENT and (culprit.shape, culprit.count) in self._mended_shapes_and_counts

    def _locate(self, culprit: Culprit) -> tuple[Source, ast.AST, Op | None]:
        """The culprit's file, node and op. There is no op where the node does not spell it, as in `self.layer(x)`."""
        if not (culprit.file and culprit.line and culprit.end_line):
            raise NoFix("the op's place in the source is not known")
        source = self._open(culprit.file)
        source.require_unchanged(culprit)
        node = source.node_at(culprit)
        if node is None or any(isinstance(outer, ast.JoinedStr) for outer in source.ancestors(node)):
            raise NoFix("the op is not a call or an operator in the source")
        op = op_at(source, node)
        if op and op.operands and op.name == plain_name(culprit.op or ""):
            return source, node, op
        return source, node, None

    def _without_a_repair(self, culprit: Culprit) -> list[Rewrite]:
        """For a step that was not repaired: an identity, which needs no replay to prove it, or an unproven guard."""
        source, node, op = self._locate(culprit)
        if op and (edits := identities.in_log_space(source, op)):
            # No replay has shown what else fails, and a `sign` or an `argmax` can hide that behind a finite gradient.
            formulas = dict.fromkeys(map(tuple, [edits, *identities.all_in_log_space(source, node)]))
            return [self._stable(source, list(formula), culprit) for formula in formulas]
        # Under a policy that tries no repair, a NaN that never reached the loss was most likely discarded.
        untried = self._incident.action != "skipped" and self._incident.symptoms == ("gradients",)
        if op and untried and culprit.phase == "forward":
            mask = mask_for(source, op)
            if mask and (edits := guards.by_the_selection(source, op, culprit, mask, twice=False)):
                return [Rewrite(source, node, tuple(edits), proven=False)]
        raise NoFix("no repair was proven, so a rewrite would be a guess")

    def _like_the_repair(self, culprit: Culprit) -> Rewrite:
        """The rewrite that does what the culprit's rule did."""
        if culprit.rule == "wider":
            return self._without_a_wider_type(culprit)
        if culprit.rule == "empty":
            return self._as_zero(culprit)
        if culprit.rule in STOPPING_RULES:
            return self._stopping_the_gradient(culprit)
        raise NoFix(f"the rule {str(culprit.rule).title()} does not say how the source should read")

    def _without_a_wider_type(self, culprit: Culprit) -> Rewrite:
        """For the rule Wider: the formula in a stable form."""
        source, node, _ = self._locate(culprit)
        self._require_all_failures_listed(source, node, culprit)
        if edits := stable_form(source, node):
            return self._stable(source, edits, culprit)
        raise NoFix(f"no stable form of it is known: compute {culprit.widened}")

    def _stopping_the_gradient(self, culprit: Culprit) -> Rewrite:
        """For `STOPPING_RULES`: a guard that passes no gradient through the bad elements."""
        source, node, op = self._locate(culprit)
        if _has_a_double(source, node, culprit):
            raise NoFix("its line has the same call twice, and the log lists only one")
        selection = self._selection(source, node, culprit) if culprit.rule == "discarded" else None
        # Only where the repair itself put a 0 in the product. Another product's NaN is for later code to discard.
        product = op_at(source, node) if selection is node else None
        if product and product.name == "mul":
            self._require_not_live(culprit.site)
            require_no_reliance(source, node, culprit, NAN_TESTS, self._open)
            edits = through_helper(source, product, helpers.MASKED_PRODUCT, pass_op=False)
        elif op is not None:
            edits = self._guard_for(source, op, culprit, selection)
        else:
            self._require_not_live(culprit.site, _line_of(culprit))
            edits = guards.around_a_module(source, node, culprit) if isinstance(node, ast.Call) else []
        if not edits:
            raise NoFix(f"no rewrite of `{culprit.op}` is known to be right for these operands")
        return Rewrite(source, node, tuple(edits))

    def _require_all_failures_listed(self, source: Source, node: ast.AST, culprit: Culprit) -> None:
        """Raise `NoFix` if the incident may have left a failing call out: it holds a limited number of culprits."""
        if _has_a_double(source, node, culprit) or len(self._incident.culprits) >= _FULL_LIST:
            raise NoFix(f"more calls may have failed than the log lists: compute {culprit.widened}")

    def _require_not_live(self, *sites: Site) -> None:
        if any(site in self._live for site in sites):
            raise NoFix("on another step its singular elements did matter")

    def _as_zero(self, culprit: Culprit) -> Rewrite:
        """For the rule Empty: a mean that is 0 over nothing."""
        source, node, op = self._locate(culprit)
        edits = empty_means.as_zero(source, op, culprit, self._incident)
        if culprit.site in self._live:
            raise NoFix("on another step that mean could not simply count as 0")
        require_no_reliance(source, node, culprit, NAN_TESTS, self._open)
        return Rewrite(source, node, tuple(edits))

    def _stable(self, source: Source, edits: list[Edit], culprit: Culprit) -> Rewrite:
        """The rewrite to a stable form, unless later code may notice that it is finite where the formula was not.

        The last of the edits replaces the logarithm.
        """
        require_no_reliance(source, _node_of(source, edits[-1]), culprit, INFINITY_TESTS, self._open)
        if culprit.site in self._inseparable:
            cast = f": compute {culprit.widened}" if culprit.widened else ""
            raise NoFix(f"it failed together with a call that gets no patch{cast}")
        return Rewrite(source, _node_of(source, edits[0]), tuple(edits))

    def _selection(self, source: Source, node: ast.AST, culprit: Culprit) -> ast.AST:
        """The node that discarded the culprit's bad elements. It must be in the same function."""
        site = culprit.discarded_by
        selection = source.node_at(site) if site and site.file == culprit.file else None
        if selection is None or source.function_of(selection) is not source.function_of(node):
            raise NoFix("the selection is in another function, and other callers may need this gradient")
        return selection

    def _guard_for(self, source: Source, op: Op, culprit: Culprit, selection: ast.AST | None) -> list[Edit]:
        """The edits of the first guard that fits, if any. Those under which a real fault still shows come first."""
        twice = self._has_inner_gradient or source.mentions_create_graph
        # In a step that also needed Immaterial, the selection may not cover all of this op's bad elements.
        mask = mask_for(source, op) if selection and self._incident.fidelity == "exact" else None
        if mask and mask.selection is selection:
            edits = guards.by_the_selection(source, op, culprit, mask, twice)
            if edits:
                return edits
        factor = None if twice else _factor_of(source, op, selection)
        if factor and culprit.shape and (edits := guards.by_the_domain(source, op, culprit, twice, factor)):
            return edits
        # The remaining rewrites stop the gradient at singular elements that a later step may read.
        self._require_not_live(culprit.site, _line_of(culprit))
        if culprit.rule == "immaterial" and not twice and culprit.operands[:1] == ("0",):
            edits = identities.as_norm(source, op)
            if edits:
                return edits
        if culprit.rule != "discarded" and _serves_several_callers(source, op):
            raise NoFix("the operand comes from several callers, and some may need this gradient")
        return (
            guards.by_the_domain(source, op, culprit, twice)
            or guards.by_the_base(source, op, culprit)
            or guards.by_the_result(source, op, culprit)
            or guards.by_masked_scores(source, op, culprit, twice)
            or guards.by_rows(source, op, culprit)
            or guards.by_points(source, op, culprit)
        )


def _has_a_double(source: Source, node: ast.AST, culprit: Culprit) -> bool:
    """Whether the line has another call that reads the same. An incident holds one culprit for all such calls."""
    return source.analysed(_calls_by_line, node)[culprit.line, ast.dump(node)] > 1


def _calls_by_line(_: Source, scope: Scope) -> Counter[tuple[int | None, str]]:
    """How often each call or operator stands on each line."""
    calls = (node for node in scope.nodes if isinstance(node, ast.Call | ast.BinOp))
    return Counter((call.lineno, ast.dump(call)) for call in calls)


def _line_of(culprit: Culprit) -> Site:
    """The culprit's site without its columns, which is all that is known of an op that passed a bad value on."""
    return Site(culprit.op or "", culprit.file or "", culprit.line or 0)


def _factor_of(source: Source, op: Op, selection: ast.AST | None) -> ast.expr | None:
    """The mask in `mask * op(x)`, if that product discards the result and the mask can be evaluated once more."""
    product = op_at(source, selection)
    if product is None or product.name != "mul" or not product.is_elementwise or op.node not in product.operands:
        return None
    if op.in_place:  # its operand cannot take the mask's shape
        return None
    factor = product.operands[1 - product.operands.index(op.node)]
    plain = ast.Name | ast.Constant | ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop | ast.Load
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(op.node)):  # it may rebind a name in the mask
        return None
    return factor if all(isinstance(node, plain) for node in ast.walk(factor)) else None


def _serves_several_callers(source: Source, op: Op) -> bool:
    """Whether the op's operand comes from outside its function, and the file names that function more than once."""
    function = source.function_of(op.node)
    operand = op.operands[0]
    if not isinstance(function, ast.FunctionDef) or not isinstance(operand, ast.Name):
        return False
    is_as_passed = operand.id not in source.analysed(_assigned_names, op.node)
    return is_as_passed and source.mention_counts[function.name] > 1


def _assigned_names(source: Source, scope: Scope) -> set[str]:
    """The names that the function itself binds, other than as arguments."""
    own = (node for node in scope.nodes if not isinstance(node, ast.arg))
    return {name for node in own for name, _ in names_bound_by(node) if source.function_of(node) is scope.root}


def _node_of(source: Source, edit: Edit) -> ast.expr:
    """The expression that the edit replaces."""
    return next(node for node in source.parents if isinstance(node, ast.expr) and source.span(node) == edit.span)
