"""Which of a kernel's types torch.autocast lowers: those of a matmul's factors."""

from collections.abc import Iterator

from kdsl.analysis.contraction import flatten_summand
from kdsl.semantics.expr import Cast, Expr, Op, Reduce, Select, loads_in, reducers_in
from kdsl.semantics.kernel import Kernel, expressions_of
from kdsl.semantics.names import python_name
from kdsl.semantics.reducers import ADDITIVE


def multiplied_types(kernel: Kernel) -> tuple[str, ...]:
    sums = (each for each in reducers_in(*expressions_of(kernel.equations)) if each.kind in ADDITIVE)
    elements = {load.tensor.element for each in sums for load in loads_in(*_matmul_factors(each))}
    return tuple(python_name(each.name) for each in kernel.type_variables if each in elements and "f32" in each.choices)


def _matmul_factors(reducer: Reduce) -> Iterator[Expr]:
    """A summand that is no matmul may have one as a term, or on one side of a condition."""
    terms: list[Expr] = [reducer.body if reducer.value is None else Op("exp", (reducer.body,)) * reducer.value]
    for term in terms:
        summand = flatten_summand(term, reducer.indices, _unwrapped)
        if summand.is_matmul():
            yield from summand.factors
            continue
        for each in (term, *summand.factors):
            if isinstance(each, Select) or (isinstance(each, Op) and each.op in ("+", "-")):
                terms += set(each.children[-2:]).difference(terms)


def _unwrapped(node: Expr) -> Expr:
    """Only the indices matter here, and conversions, powers and reciprocals leave them alone."""
    match node:
        case Cast(_, value) | Op("float" | "tf32", (value,)):
            return _unwrapped(value)
        case Op("**", (base, exponent)) if not exponent.axes:
            return _unwrapped(base)
        case Op("/", args):
            return Op("*", args)
    return node
