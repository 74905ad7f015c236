"""Which of a kernel's types torch.autocast lowers: those of the factors of a matrix product."""

import itertools
from collections.abc import Iterator

from kdsl.semantics import Kernel
from kdsl.semantics.expr import Cast, Expr, Op, Reduce, Select, loads_in, reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name
from kdsl.semantics.reducers import ADDITIVE


def multiplied_types(kernel: Kernel) -> tuple[str, ...]:
    factors = (each for reducer in reducers_in(*expressions_of(kernel.equations)) for each in _matrix_factors(reducer))
    elements = {load.tensor.element for load in loads_in(*factors)}
    return tuple(python_name(each.name) for each in kernel.type_variables if each in elements and "f32" in each.choices)


def _matrix_factors(reducer: Reduce) -> Iterator[Expr]:
    """A scale that could as well stand outside the sum is not one of them."""
    if reducer.kind not in ADDITIVE:
        return
    summed = set(reducer.indices)
    pending = [reducer.body if reducer.value is None else Op("*", (Op("exp", (reducer.body,)), reducer.value))]
    seen = set(pending)
    while pending:
        factors = [each for each in _factors(pending.pop()) if each.axes & summed]
        if any(a.axes - b.axes - summed and b.axes - a.axes - summed for a, b in itertools.combinations(factors, 2)):
            yield from factors
        else:
            terms = {term for each in factors for term in _terms(each)} - seen
            seen |= terms
            pending += terms


def _factors(product: Expr) -> set[Expr]:
    factors, seen, pending = set(), set(), [product]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            match node:
                case Op("*" | "/" | "neg" | "float" | "tf32", parts):
                    pending += parts
                case Cast(_, value):
                    pending.append(value)
                case Op("**", (base, exponent)) if not exponent.axes:
                    pending.append(base)
                case _:
                    factors.add(node)
    return factors


def _terms(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Op("+" | "-", terms):
            return terms
        case Select(_, then, otherwise):
            return then, otherwise
    return ()
