"""Accumulation and unwritten elements, in terms of plain stores where that is possible."""

from dataclasses import replace

from kdsl.schedules.formulas import formula
from kdsl.schedules.plan import Formula, Scratch
from kdsl.schedules.reducers import points_in
from kdsl.schedules.rewriter import Equations, Rewriter, map_equation
from kdsl.schedules.simplify import inside_range
from kdsl.semantics import build
from kdsl.semantics.accesses import reads_of
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Reduce, Tensor, axes_in_order, conjuncts, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.polynomial import polynomial

_ACCUMULATOR = {ValueType.INT: "i32", ValueType.I64: "i64", ValueType.F32: "f32"}


def lower_accumulation(equations: Equations, rewriter: Rewriter) -> tuple[Equations, tuple[Scratch, ...]]:
    """A `+=` whose targets cannot collide becomes a sum. The others add atomically, in 32 bits or more."""
    result: list[Equation] = []
    scratch: list[Scratch] = []
    read = {access.tensor for equation in equations for access in reads_of(equation)}
    for target in dict.fromkeys(equation.target for equation in equations):
        own = [equation for equation in equations if equation.target == target]
        adding = [equation for equation in own if equation.accumulates]
        if not adding:
            result += own
        elif len(adding) == 1 and (plain := _as_sum(adding[0], rewriter)) is not None:
            result += [plain if equation.accumulates else equation for equation in own]
        else:
            widest = max(*target.element.value_types, *(each for equation in adding for each in equation.value.types))
            element = Element.fixed(_ACCUMULATOR[max(widest, ValueType.INT)])
            if target.element.choices == element.choices and target not in read:
                result += own
                continue
            name = rewriter.reserve(f"{target.name}_total")
            total = Tensor(name, element, target.shape, "scratch", condition=target.condition)
            scratch.append(Scratch(total, zeroed=True))
            result += [replace(equation, target=total) for equation in adding]
            result += [*(equation for equation in own if not equation.accumulates), _settle(total, own)]
    return tuple(result), tuple(scratch)


def _as_sum(equation: Equation, rewriter: Rewriter) -> Equation | None:
    kept = axes_in_order(*equation.subscripts)
    if not determined_indices(equation, rewriter.prover).issuperset(kept):
        return None
    summed = tuple(index for index in equation.indices if index not in kept)
    conditions = conjuncts(equation.predicate)
    if any(not each.reach.isdisjoint(summed) for each in conditions) and not is_dense(
        equation.subscripts, equation.target
    ):
        return None  # the condition may be what keeps the targets apart, or in range
    inner = [condition for condition in conditions if not condition.reach.isdisjoint(summed)]
    value = build.as_number(equation.value)
    if equation.target.element.value_types == {ValueType.F32}:
        value = build.as_float(value)
    if summed:
        value = Reduce("sum", summed, build.all_of(inner), value)
    if equation.target.role == "inout":
        value = build.op("+", equation.destination, value)
    indices = tuple(index for index in equation.indices if index in kept)
    predicate = build.all_of(condition for condition in conditions if condition not in inner)
    return replace(equation, value=value, indices=indices, predicate=predicate, accumulates=False)


def _settle(total: Tensor, equations: list[Equation]) -> Equation:
    """Rounds the totals into their tensor, leaving alone what an `=` may have written."""
    target = equations[0].target
    indices = every_element(target)
    value: Expr = Load(total, indices)
    alone = target.role == "output" and all(equation.accumulates for equation in equations)
    predicate = TRUE if alone else build.op("!=", value, ZERO)
    if target.role == "inout":
        value = build.op("+", Load(target, indices), value)
    return Equation(target, indices, value, indices, predicate, False, equations[0].span)


def every_element(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(Index(f"i{position}", ZERO, size) for position, size in enumerate(tensor.shape))


def store_zeros_inline(equations: Equations, rewriter: Rewriter) -> Equations:
    """Where its domain is all that leaves an output's elements out, storing 0 there saves clearing it first."""

    def fold(equation: Equation) -> Equation:
        alone = sum(other.target == equation.target for other in equations) == 1
        if not alone or equation.target.role != "output" or equation.accumulates:
            return equation
        if set(equation.indices) != set(equation.subscripts):
            return equation
        whole = _over_whole_rows(equation, rewriter)
        if not is_dense(whole.subscripts, whole.target):
            return equation
        return replace(whole, value=build.select(whole.predicate, whole.value, ZERO), predicate=TRUE)

    return tuple(map(fold, equations))


def _over_whole_rows(equation: Equation, rewriter: Rewriter) -> Equation:
    """`for n < lens[m]` as `for n < N if n < lens[m]`, unless that would add reductions."""
    index = equation.indices[-1] if equation.indices else None
    if index is None or index.is_rectangular:
        return equation
    whole = Index(index.name, ZERO, equation.target.shape[equation.subscripts.index(index)])
    reduces = any(isinstance(node, Reduce) and index in node.reach for node in walk(*equation.expressions))
    if reduces or whole in equation.indices:
        return equation
    widened = map_equation(equation, lambda part: rewriter.substitute(part, {index: whole}))
    return replace(widened, predicate=build.all_of((*inside_range(whole, index), widened.predicate)))


def is_dense(subscripts: tuple[Expr, ...], tensor: Tensor) -> bool:
    return len(set(subscripts)) == len(subscripts) and all(
        isinstance(index, Index) and index.lo is ZERO and index.hi is size
        for index, size in zip(subscripts, tensor.shape, strict=True)
    )


def when_to_clear(output: Tensor, equations: Equations, rewriter: Rewriter) -> Formula | None:
    """Stores never collide, so they cover an output just when there are as many of them as it has elements."""
    counts = []
    for equation in (equation for equation in equations if equation.target == output):
        if equation.accumulates or equation.predicate is not TRUE:
            return "True"
        if not is_dense(equation.subscripts, output) or set(equation.indices) != set(equation.subscripts):
            rectangular = all(index.is_rectangular for index in equation.indices)
            if not rectangular or len(determined_indices(equation, rewriter.prover)) < len(equation.indices):
                return "True"
        counts.append(build.product(points_in(index, rewriter.prover) for index in equation.indices))
    stores, elements = build.total(counts), build.product(output.shape)
    return None if polynomial(stores) == polynomial(elements) else formula(build.op("!=", stores, elements))
