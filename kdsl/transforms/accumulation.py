"""`+=` in terms of sums and plain stores, or else of atomic sums in 32 bits or more."""

import functools
import operator
from dataclasses import replace

from kdsl.analysis.subscripts import every_element, is_dense
from kdsl.semantics import build
from kdsl.semantics.accesses import reads_of
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import F32, ONE, TRUE, ZERO, Cast, Const, Expr, Load, Reduce, Tensor, axes_in_order, conjuncts
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_like

_F32, _I32, _I64 = map(Element.fixed, ("f32", "i32", "i64"))


def lower_accumulation(equations: Equations, rewriter: Rewriter) -> Equations:
    """A `+=` whose targets cannot collide becomes a sum. The others add atomically, some to zeroed scratch."""
    result: list[Equation] = []
    for target in dict.fromkeys(equation.target for equation in equations):
        own = [equation for equation in equations if equation.target == target]
        adding = {equation: _accumulator(equation) for equation in own if equation.accumulates}
        needs_totals = any(each.choices != target.element.choices for each in adding.values())
        reads = (access.tensor for equation in equations for access in reads_of(equation))
        if (plain := _as_one_store(list(adding), rewriter)) is not None:
            result += dict.fromkeys(plain if equation.accumulates else equation for equation in own)
        elif not adding or not (needs_totals or target in reads):
            result += own
        else:
            elements = sorted(set(adding.values()), key=lambda element: element.name, reverse=True)  # floats last
            totals = {each: scratch_like(target, rewriter.reserve(f"{target.name}_total"), each) for each in elements}
            result += [replace(equation, target=totals[element]) for equation, element in adding.items()]
            result += [*(each for each in own if not each.accumulates), _store_totals(list(totals.values()), own)]
    return tuple(result)


def _accumulator(equation: Equation) -> Element:
    """The type of an atomic total. A target that wraps needs only its own bits, and one that saturates needs all."""
    element = equation.target.element
    if ValueType.F32 in element.value_types | equation.value.types:
        return _F32
    return _I32 if set(element.choices) <= {"i16", "u16", "i32"} else _I64


def _as_one_store(equations: list[Equation], rewriter: Rewriter) -> Equation | None:
    """If each is a sum, and all reach the same elements."""
    sums = [found for each in equations if (found := _as_sum(each, rewriter)) is not None]
    kinds = {(each.subscripts, each.predicate, each.value.types) for each in sums}
    if len(sums) < len(equations) or len(kinds) != 1:
        return None
    first, total = sums[0], functools.reduce(operator.add, (each.value for each in sums))
    if first.target.role == "inout":
        total = _added(first.destination, total, first.target.element)
    return replace(first, value=total)


def _as_sum(equation: Equation, rewriter: Rewriter) -> Equation | None:
    """An equation that stores what this one adds."""
    kept = axes_in_order(*equation.subscripts)
    if not determined_indices(equation, rewriter.prover).issuperset(kept):
        return None
    summed = tuple(index for index in equation.indices if index not in kept)
    conditions = conjuncts(equation.predicate)
    inner = [condition for condition in conditions if not condition.reach.isdisjoint(summed)]
    if inner and not is_dense(equation.subscripts, equation.target):
        return None  # the condition may be what keeps the targets apart, or in range
    value = build.as_number(equation.value)
    value = build.as_float(value) if equation.target.element.value_types == F32 else value
    value = Reduce("sum", summed, build.all_of(inner), value) if summed else value
    indices = tuple(index for index in equation.indices if index in kept)
    predicate = build.all_of(condition for condition in conditions if condition not in inner)
    return replace(equation, value=value, indices=indices, predicate=predicate, accumulates=False)


def _store_totals(totals: list[Tensor], equations: list[Equation]) -> Equation:
    """Rounds the totals into their tensor, leaving alone what an `=` may have written."""
    target = equations[0].target
    indices = every_element(target)
    parts = [Load(total, indices) for total in totals]
    alone = target.role == "output" and all(equation.accumulates for equation in equations)
    predicate = TRUE if alone else build.any_of(build.op("!=", part, ZERO) for part in parts)
    terms: list[Expr] = [Load(target, indices), *parts] if target.role == "inout" else [*parts]
    value = functools.reduce(lambda old, total: _added(old, total, target.element), terms)
    return Equation(target, indices, value, indices, predicate, False, equations[0].span)


def _added(old: Expr, total: Expr, element: Element) -> Expr:
    """`old + total`. f32 does not hold every i32, so a float total is rounded first, with ties to the even result."""
    if not old.is_integer or total.is_integer or all(DTYPES[name].size < 4 for name in element.choices):
        return old + total
    rounded = build.op("round", total)
    rest = total - rounded
    is_tie = build.op("==", build.op("abs", rest), Const(0.5))
    step = build.select(rest > 0, ONE, Const(-1))
    return build.total((old, Cast(_I64, rounded), build.select(is_tie, build.op("&", old, ONE) * step, ZERO)))
