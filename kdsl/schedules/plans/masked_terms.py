"""A GEMM whose terms a loaded mask picks, as a plain GEMM of operands that are 0 where the mask fails.

A load that waits for its mask cannot be pipelined or made by TMA. Either operand may hold NaN, so both get zeros.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kdsl.analysis.contraction import is_matmul, product_of, streams_in, summand_of
from kdsl.schedules.plans.coordinates import coordinates_of
from kdsl.schedules.plans.layouts import dot_of
from kdsl.schedules.plans.operands import narrowest
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, Cast, Const, Expr, Load, Reduce, conjuncts, loads_in, reducers_in, reduces
from kdsl.semantics.guards import guards_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element


@dataclass
class Unmasked:
    rest: Equations
    cuts: list[Cut] = field(default_factory=list)
    refilled: dict[Equation, Equation] = field(default_factory=dict)  # earlier stores, which now write the zeros too


def without_masked_terms(
    equations: Equations, earlier: Iterable[Equation], stores: Stores, rewriter: Rewriter
) -> Unmasked:
    """`earlier` has the stores of the stages before these equations."""
    result, writers, guards = Unmasked(equations), {each.target: each for each in earlier}, guards_in(equations)

    def zero_filled(operand: Expr, mask: Expr, total: Reduce) -> Expr | None:
        if isinstance(operand, Load) and (store := writers.get(operand.tensor)):
            places = dict(zip(store.subscripts, operand.subscripts, strict=True))
            if rewriter.substitute(store.predicate, places) is mask:
                result.refilled[store] = replace(store, value=_masked(store.value, store.predicate), predicate=TRUE)
                return operand
        value, dot = _masked(narrowest(operand), mask), dot_of(total)
        if scratch_element(value) is None or (found := coordinates_of(value, rewriter)) is None:
            return None
        name = f"{loads_in(operand)[-1].tensor.name}_masked"
        order = dot.order(value, found.indices, is_elementwise=True)
        result.cuts.append(stores.cut(found, order, 1, name, guards[total], equations[0].span))
        return result.cuts[-1].load

    for total in () if streams_in(equations) else filter(_is_gemm_of_two, reducers_in(*expressions_of(equations))):
        masks = [each for each in conjuncts(total.predicate) if _picks_terms(each, total)]
        summand = summand_of(total)
        operands = [zero_filled(each, build.all_of(masks), total) for each in summand.factors if masks]
        if len(filled := list(filter(None, operands))) == len(summand.factors):
            others = build.all_of(each for each in conjuncts(total.predicate) if each not in masks)
            plain = replace(total, predicate=others, body=summand.signed(product_of([*filled, *summand.scales])))
            result.rest = rewriter.replace(equations, {total: rewriter.moved(total, plain)})
            return result
    return Unmasked(equations)


def _is_gemm_of_two(total: Reduce) -> bool:
    factors = summand_of(total).factors if is_matmul(total) else ()
    is_plain = all(each.types == F32 and loads_in(each) and not reduces(each) for each in factors)
    return len(factors) == 2 and is_plain and all(index.is_rectangular for index in total.reach.union(total.indices))


def _picks_terms(condition: Expr, total: Reduce) -> bool:
    """Whether it loads something for each term, and is the same for every result."""
    is_loaded = any(each.axes for each in loads_in(condition))
    return is_loaded and condition.axes.issubset(total.indices) and not reduces(condition)


def _masked(value: Expr, mask: Expr) -> Expr:
    if isinstance(value, Cast):
        return Cast(value.element, _masked(value.value, mask))
    return build.select(mask, value, Const(0.0))
