"""Steps that are linear in their state, however they are spelt."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from kdsl.analysis.contraction import flatten_summand, product_of
from kdsl.schedules.scan.sweep import Carried, Sweep, carried_in, moved_subscripts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Index, Op, Reduce, Select
from kdsl.semantics.kernel import Equation
from kdsl.semantics.states import State

# The coefficient of each read of the state, and of each sum over one. Under None is what is left.
Linear = dict[Expr | None, Expr]

_MOST_TERMS = 8


class NotLinear(Exception):
    pass


def need(condition: bool) -> None:
    if not condition:
        raise NotLinear


def linear_form(root: Expr, state: State) -> Linear:
    """A sum over the state is left as `sum(d: vector * state)`, with no factor inside that could be outside."""

    @functools.cache
    def reads(node: Expr) -> bool:
        return (isinstance(node, Carried) and node.tensor == state) or any(map(reads, node.children))

    @functools.cache
    def form(node: Expr) -> Linear:
        match node:
            case _ if not reads(node):
                return {None: node}
            case Carried() if not any(map(reads, node.subscripts)):
                return {node: ONE}
            case Op("neg", (a,)):
                return _scaled(form(a), lambda each: -each)
            case Op("+", (a, b)):
                return _added(form(a), form(b))
            case Op("-", (a, b)):
                return _added(form(a), _scaled(form(b), lambda each: -each))
            case Op("*", (a, b)) if not reads(b):
                return _scaled(form(a), lambda each: times(each, b))
            case Op("*", (a, b)) if not reads(a):
                return _scaled(form(b), lambda each: times(each, a))
            case Op("/", (a, b)) if not reads(b):
                return _scaled(form(a), lambda each: each / b)
            case Select(condition, then, otherwise) if not reads(condition):
                x, y = form(then), form(otherwise)
                return {key: build.select(condition, x.get(key, ZERO), y.get(key, ZERO)) for key in x | y}
            case Reduce("sum", _, predicate) if not reads(predicate):
                parts = (_summed(node, key, each) for key, each in form(node.body).items())
                return functools.reduce(_added, parts)
        raise NotLinear

    return form(root)


def times(a: Expr, b: Expr) -> Expr:
    return b if _is(a, 1) else a if _is(b, 1) else a * b


def total_of(terms: list[Expr]) -> Expr:
    return sum(terms[1:], terms[0]) if terms else Const(0.0)


def _is(node: Expr, number: int) -> bool:
    return isinstance(node, Const) and node.value == number


def _scaled(form: Linear, scale: Callable[[Expr], Expr]) -> Linear:
    return {key: scale(each) for key, each in form.items()}


def _added(a: Linear, b: Linear) -> Linear:
    if len(a | b) > _MOST_TERMS:
        raise NotLinear
    return a | {key: a[key] + each if key in a else each for key, each in b.items()}


def _summed(total: Reduce, key: Expr | None, coefficient: Expr) -> Linear:
    """One term of a sum's body, summed."""
    sums: list[Linear] = []
    is_inside = key is not None and not key.axes.isdisjoint(total.indices)
    if is_inside and not isinstance(key, Carried):
        raise NotLinear
    if total.is_integer:
        raise NotLinear
    for factors in products_in(coefficient, lambda part: key is None and not part.axes.isdisjoint(total.indices)):
        inside = [each for each in factors if not each.axes.isdisjoint(total.indices)]
        outside, vector = product_of(each for each in factors if each not in inside), product_of(inside)
        if is_inside:
            assert key is not None
            sums.append({Reduce("sum", total.indices, total.predicate, Op("*", (vector, key))): outside})
        else:
            sums.append({key: times(outside, Reduce("sum", total.indices, total.predicate, vector))})
    return functools.reduce(_added, sums, {})


def factored(node: Expr, indices: set[Index]) -> Expr:
    """A sum that reads no state, and whose terms have several of these indices, with all that it can have outside."""
    if not isinstance(node, Reduce) or node.kind != "sum" or carried_in(node) or len(indices & node.body.axes) < 2:
        return node
    return _summed(node, None, node.body).get(None, Const(0.0))


def factors_of(product: Expr) -> list[Expr]:
    """A sign is a factor of -1, and `a if c else 0` has one of 1 or 0."""

    def unwrapped(node: Expr) -> Expr:
        match node:
            case Select(condition, then, otherwise) if _is(otherwise, 0) and not _is(then, 1):
                return then * Select(condition, Const(1.0), Const(0.0))
            case Select(condition, then, otherwise) if _is(then, 0) and not _is(otherwise, 1):
                return otherwise * Select(condition, Const(0.0), Const(1.0))
        return node

    summand = flatten_summand(build.as_float(product), (), unwrapped)
    return [each for each in summand.scales if not _is(each, 1)] + [Const(-1.0)] * summand.is_negated


def products_in(node: Expr, must_split: Callable[[Expr], bool]) -> list[list[Expr]]:
    """The node as a sum of products, multiplied out wherever a factor that must be split is a sum or a choice."""
    products: list[list[Expr]] = [[]]
    for factor in factors_of(node):
        terms = (
            [each for term in _terms_of(factor) for each in products_in(term, must_split)] if must_split(factor) else []
        )
        products = [each + other for each in products for other in terms or [[factor]]]
        if len(products) > _MOST_TERMS:
            raise NotLinear
    return [each for each in products if not any(_is(factor, 0) for factor in each)]


def _terms_of(node: Expr) -> list[Expr]:
    match node:
        case Op("+", (a, b)):
            return [a, b]
        case Op("-", (a, b)):
            return [a, -b]
        case Select(condition, then, otherwise) if not isinstance(then, Const) or not isinstance(otherwise, Const):
            return [build.select(condition, then, ZERO), build.select(condition, ZERO, otherwise)]
    return []


@dataclass(frozen=True)
class Combine:
    """A step as `merge(decay * previous, term)`, which is associative. It is skipped unless `when` holds."""

    merge: str  # an op
    term: Expr
    decay: Expr | None = None
    keeps: Expr = TRUE  # where this fails the previous value is dropped, even if it is NaN
    when: Expr = TRUE


def combines_of(sweep: Sweep) -> tuple[Combine, ...] | None:
    """If each state reads itself at its own element only, in an associative way, and reads no later state."""
    found = []
    for place, (state, step) in enumerate(zip(sweep.states, sweep.steps, strict=True)):
        reads = [each for each in carried_in(step.value) if each.tensor not in sweep.states[:place]]
        if any(each.tensor != state or moved_subscripts(step.subscripts, each) for each in reads):
            return None
        if (combine := _combine(step, Carried(state, step.subscripts, 1), state)) is None:
            return None
        found.append(combine)
    return tuple(found)


def _combine(step: Equation, previous: Carried, state: State) -> Combine | None:
    when: Expr = TRUE
    value = step.value
    if isinstance(value, Select) and value.otherwise is previous and previous not in carried_in(value.condition):
        when, value = value.condition, value.then
    match value:
        case Op("+" | "*" | "maximum" | "minimum" as merge, args) if previous in args:
            term = args[args[0] is previous]
            if previous not in carried_in(term):
                return Combine(merge, term, when=when)
    try:
        form = linear_form(value, state)
    except NotLinear:
        return None
    if not form.keys() <= {previous, None}:
        return None
    return Combine("+", form.get(None, ZERO), form.get(previous, ZERO), _when_read(previous, value), when)


def _when_read(read: Carried, root: Expr) -> Expr:
    @functools.cache
    def when(node: Expr) -> Expr:
        if isinstance(node, Select):
            return build.select(node.condition, when(node.then), when(node.otherwise))
        return TRUE if node is read else build.any_of(map(when, node.args)) if isinstance(node, Op) else FALSE

    return when(root)
