"""Reverse-mode differentiation of the expression graph, from a kernel's outputs to its loads."""

import functools
import heapq
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from kdsl.analysis.operands import stored
from kdsl.diagnostics import error
from kdsl.gradients.algebra import NOTHING, UNIT, is_scale, negated, over, product, times
from kdsl.gradients.forward import Forward, logsumexp_of, place_in_window
from kdsl.gradients.rewriting import unlike
from kdsl.gradients.rounding import dot_type, rounded_adjoint
from kdsl.gradients.rules import FLAT, RULES, picks_first
from kdsl.gradients.scores import in_two_steps
from kdsl.gradients.sharing import Picks, by_groups, untransposed
from kdsl.gradients.storage import Storage
from kdsl.gradients.terms import Term, added, guarded, has_points, is_safe_anywhere, merged, summed
from kdsl.schedules.stream.factors import split_value
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import (
    TRUE,
    ZERO,
    Cast,
    Const,
    Expr,
    Given,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    Selection,
    Tensor,
    conjuncts,
    reduces,
    walk,
)
from kdsl.semantics.formula import type_name
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import Conditions
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.printing import show
from kdsl.semantics.states import State

_Flows = Iterator[tuple[Expr, Term]]  # operands, each with a term of its adjoint


class ReversePass:
    def __init__(self, forward: Forward, storage: Storage, inputs: Collection[str]) -> None:
        self._forward, self._storage, self._names = forward, storage, forward.names
        self._terms: dict[Expr, list[Term]] = {}
        self._queue: list[tuple[int, bool, int, Expr]] = []
        self._loads: dict[Tensor, list[tuple[Load, Term]]] = {}
        self._arrivals = itertools.count()
        self._inputs, self._picks = inputs, Picks(forward)
        self._deltas: set[Term] = set()  # what each `attend` sends to its logsumexp
        self._row_sums: dict[Expr, Expr] = {}  # for a softmax's weights, what its scores' adjoints add up to
        self._is_active = functools.cache(self._depends_on_an_input)

    def follows(self, equation: Equation) -> bool:
        """Whether a gradient passes from its target to an input."""
        value = equation.destination if isinstance(equation.target, State) else equation.value
        return self._is_active(value) and ValueType.F32 in equation.target.element.value_types

    def seed(self, equation: Equation, upstream: Tensor) -> None:
        """`upstream` is the gradient of the equation's target."""
        present = (Given(upstream.name),) if upstream.optional else ()
        term = Term(equation.indices, (*present, *conjuncts(equation.predicate)), Load(upstream, equation.subscripts))
        if not equation.accumulates:
            term = self._once_for_each_element(term, equation, upstream)
        self.send(equation.value, term)

    def terms_of(self, tensor: Tensor) -> list[tuple[Load, Term]]:
        """What has reached its loads so far."""
        return self._loads.get(tensor, [])

    def run(self) -> None:
        """Takes all that has been sent down to the loads. Each user of a value is taller, and so comes before it."""
        while self._queue:
            node = heapq.heappop(self._queue)[-1]
            terms = self._terms.pop(node)
            if isinstance(node, Reduce) and node in self._forward.totals:
                self._row_sums[self._forward.weights(node)] = self._own_adjoint(node, terms)
            matmuls = [each for each in terms if each.rounding and not node.reach.issuperset(each.indices)]
            terms = merged(each for each in terms if each not in matmuls) + matmuls  # each keeps its two operands
            if isinstance(node, Load):
                load = replace(node, subscripts=tuple(map(self._storage.loading, node.subscripts)))
                self._loads.setdefault(node.tensor, []).extend((load, self._storage.recalled(each)) for each in terms)
                continue
            for term in terms if self._defers_sums(node) else [self._adjoint(node, terms)]:
                for operand, flow in self._flows(node, term):
                    self.send(operand, flow)

    def _own_adjoint(self, total: Reduce, terms: list[Term]) -> Expr:
        """Of a logsumexp that the spec uses by itself, apart from its softmax."""
        if not (own := [each for each in terms if each not in self._deltas]):
            return NOTHING
        adjoint = self._added_up(total, own, must_know_if_empty=False)
        return guarded(adjoint.guard, adjoint.value)

    def _depends_on_an_input(self, node: Expr) -> bool:
        if isinstance(node, Load):
            sources = descend([node.tensor], self._forward.read_by)
            return ValueType.F32 in node.types and any(each.name in self._inputs for each in sources)
        is_flat = ValueType.F32 not in node.types or (isinstance(node, Op) and node.op in FLAT)
        return not is_flat and any(map(self._is_active, node.children))

    def send(self, node: Expr, term: Term) -> None:
        if not self._is_active(node):
            return
        node, term = untransposed(*self._picks.among_all(node, term), self._forward, self._storage)
        node, term = in_two_steps(node, term, self._row_sums, self._forward, self._storage)
        if not isinstance(node, Load) and (reduces(node) or self._forward.has_dot(term.value)):
            node, term = by_groups(node, term, self._forward, self._storage)
        if node not in self._terms:
            is_attend = isinstance(node, Reduce) and node.kind == "attend"  # it goes before its logsumexp
            heapq.heappush(self._queue, (-node.height, not is_attend, next(self._arrivals), node))
        self._terms.setdefault(node, []).append(term)

    def _once_for_each_element(self, term: Term, equation: Equation, upstream: Tensor) -> Term:
        """Several points may give an element one value, and its gradient must count once."""
        kept = determined_indices(equation, self._forward.prover)
        kept = frozenset().union(*(index.reach for index in kept))
        if not (loose := tuple(index for index in equation.indices if index not in kept)):
            return term
        indices, subscripts, reached = [index for index in term.indices if index in kept], [], equation.predicate
        for subscript, size in zip(equation.subscripts, upstream.shape, strict=True):
            if not subscript.reach <= kept:
                indices.append(element := unlike(Index("u", ZERO, size), *indices, *equation.expressions))
                subscript, reached = element, reached & build.op("==", subscript, element)
            subscripts.append(subscript)
        guard = (*(each for each in term.guard if each.is_static), has_points(Reduce("sum", loose, reached, UNIT)))
        return Term(tuple(indices), guard, Load(upstream, tuple(subscripts)))

    def _defers_sums(self, node: Expr) -> bool:
        """Whether it has one operand to pass its terms to, and gains nothing if they are summed first."""
        if isinstance(node, Reduce) or sum(map(self._is_active, node.children)) != 1:
            return False
        if not reduces(node) and self._forward.is_like_a_bias(node):
            return True
        is_product = isinstance(node, Op) and node.op == "*" and not reduces(node) and not self._forward.scores
        if is_product and any(self._is_active(each) and not each.axes for each in node.children):
            return True  # a learned scalar's gradient is then one sum, which can share a pass, and not two nested
        if isinstance(node, Op) and node.op in ("*", "/"):
            return is_scale(node.args[1]) or (node.op == "*" and is_scale(node.args[0]))
        return isinstance(node, Cast) or (isinstance(node, Op) and node.op in ("+", "-", "neg", "tf32"))

    def _added_up(self, node: Expr, terms: list[Term], must_know_if_empty: bool) -> Term:
        """All the terms as one, over the node's own indices."""
        parts = [summed(each, node.reach, self._forward.prover, self._names, must_know_if_empty) for each in terms]
        guard, value = added([(each.guard, each.value) for each in parts])
        return Term(parts[0].indices, guard, value, parts[0].rounding if len(parts) == 1 else None)

    def _adjoint(self, node: Expr, terms: list[Term]) -> Term:
        total = self._added_up(node, terms, must_know_if_empty=True)
        guard, value = total.guard, total.value
        if self._forward.has_dot(node):
            # A test of the node itself has evaluated it anyway, and as a mask it would cost the tensor cores.
            tested = next((at for at, each in enumerate(guard) if node in walk(each)), len(guard))
            masks = conjuncts(build.all_of(_without_tests_of(node, each) for each in guard[tested:]))
            guard, value = (*guard[:tested], *masks), guarded(guard[tested:], value)
        if node in self._names:
            self._names.named(value, f"d{self._names[node]}")
        return self._storage.shared(node, replace(total, guard=guard, value=value))

    def _flows(self, node: Expr, term: Term) -> _Flows:
        totals = self._forward.totals
        match node:
            case Cast(element, value):
                yield self._names.moved(node, value), term.where(_when_floating(element))
            case Select(condition, then, otherwise):
                yield from ((then, term.where(condition)), (otherwise, term.where(~condition)))
            case Op("maximum" | "minimum", (first, second)):
                is_first = picks_first(node, prefers_second=not self._is_active(second))  # a tie goes to a constant
                yield from ((first, term.where(is_first)), (second, term.where(~is_first)))
            case Op("exp", (power,)) if any(each in walk(node) and node.reach == each.reach for each in totals):
                # It may be infinite in a row that sees no key, which must have no gradient.
                yield power, replace(term.where(build.op("!=", term.value, ZERO)), value=times(term.value, node))
            case Op("*", (first, second)) if first is second:
                yield first, replace(term, value=product((term.value, first), 2))
            case Op(name, operands) if name in RULES:
                for operand, rule in zip(operands, RULES[name], strict=True):
                    if self._is_active(operand):
                        yield operand, replace(term, value=rule(term.value, node, *operands))
            case Reduce("attend"):
                yield from self._of_attend(node, term)
            case Selection():
                yield self._of_selection(node, term)
            case Reduce() if place := self._forward.pools.get(node):
                yield node.body, term.inside(node).where(build.op("==", place_in_window(node), place))
            case Reduce("max" | "min"):
                yield node.body, term.inside(node).where(_is_picked(node))
            case Reduce("sum" | "fast_sum" | "mean" | "logsumexp" | "prod"):
                inside = replace(term.inside(node), rounding=dot_type(node))
                yield node.body, replace(inside, value=self._of_term(node, term.value))
            case _:
                hint = "write detach(...) around it, or list the inputs that need gradients: grad NAME -> (x, w)"
                raise error(f"{show(node, depth=2)} has no derivative", self._forward.span_of(node), hint)

    def _of_term(self, node: Reduce, g: Expr) -> Expr:
        match node.kind:
            case "mean":
                return over(g, build.as_float(reducers.count_of(node, self._forward.prover)))
            case "logsumexp":
                return times(self._forward.weights(node), g)
            case "prod":
                return times(g, _product_of_the_others(node))
        return rounded_adjoint(g, dot_type(node))

    def _of_selection(self, node: Selection, term: Term) -> tuple[Expr, Term]:
        picked = reducers.picked_by(node)
        if not self._forward.scatters_to_picks(node):
            return node.body, term.inside(node).where(build.op("==", node.index, picked))
        picked = self._names.named(picked, "picked")
        return self._names.substituted(node.body, {node.index: picked}), term.where(picked >= 0)

    def _of_attend(self, node: Reduce, term: Term) -> _Flows:
        """As `sum(j: p * value)`, where `p = exp(score - logsumexp)`."""
        assert node.value is not None
        total, inside = logsumexp_of(node), replace(term.inside(node), rounding=dot_type(node))
        weights = self._forward.weights(total)
        value, kept, scale = self._without_dropout(node.value, node.reach - total.reach)
        yield value, replace(inside, value=product((guarded(kept, weights), scale, term.value)))
        self._deltas.add(delta := replace(term, value=negated(times(term.value, node)), rounding=None))
        yield total, delta
        of_weights = replace(inside, value=times(term.value, value))
        scored = total.reach.union(node.indices)
        of_weights = summed(of_weights, scored, self._forward.prover, self._names, must_know_if_empty=True)
        dp = self._names.named(guarded(kept, times(of_weights.value, scale)), "dp")
        yield node.body, replace(of_weights, value=times(weights, dp), rounding=None)

    def _without_dropout(self, value: Expr, features: frozenset[Index]) -> tuple[Expr, Conditions, Expr]:
        """A stored value, the weights that are kept, and their scale. As a guard, dropout would be taken for a mask."""
        parts = split_value(value, features)
        if parts.kept is None or not stored(parts.operand) or not is_safe_anywhere(parts.operand):
            return value, (), UNIT
        scale = parts.scale or UNIT
        return (value, (), UNIT) if self._is_active(scale) else (parts.operand, conjuncts(parts.kept), scale)


def _when_floating(element: Element) -> Expr:
    """A type variable may also stand for an integer type, and a cast to that passes no gradient."""
    others = (each for each in element.choices if DTYPES[each].value_type != ValueType.F32)
    return build.all_of(build.op("!=", type_name(element), Const(each)) for each in others)


def _without_tests_of(node: Expr, condition: Expr) -> Expr:
    """A condition that holds wherever this one does."""
    if node not in walk(condition):
        return condition
    if isinstance(condition, Op) and condition.op in ("and", "or"):
        parts = [_without_tests_of(node, each) for each in condition.args]
        if condition.op == "and":
            return build.all_of(parts)
        return TRUE if any(~each in parts for each in parts) else build.any_of(parts)
    return TRUE


def _is_picked(extreme: Reduce) -> Expr:
    """Whether a point is the first at which the term is greatest, or least."""
    tests = []
    for place, index in enumerate(extreme.indices, 1):
        rest = replace(extreme, indices=extreme.indices[place:])
        mask, best = extreme.predicate, extreme.body
        if rest.indices:
            is_whole = mask is TRUE and all(each.is_rectangular for each in rest.indices)
            mask, best = TRUE if is_whole else has_points(rest), rest
        tests.append(build.op("==", index, reducers.reduction(f"arg{extreme.kind}", (index,), mask, best)))
    return build.all_of(tests)


def _product_of_the_others(node: Reduce) -> Expr:
    """It divides by no zero."""
    is_zero = build.op("==", node.body, ZERO)
    nonzero = build.select(is_zero, Const(1.0), node.body)
    zeros = reducers.over(node, "sum", build.as_number(is_zero))
    return build.select(build.op("==", zeros, is_zero), replace(node, body=nonzero) / nonzero, NOTHING)
