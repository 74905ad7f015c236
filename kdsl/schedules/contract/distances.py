"""Squared distances between all pairs of two sets of vectors, which are a matmul and two sums of squares."""

from kdsl.analysis.operands import element_in_dot, without_tf32
from kdsl.schedules.contract.matmul import Matmul
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import F32, TRUE, Const, Expr, Op, Reduce, reducers_in, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

FEWEST_TERMS = 16  # that are worth a dot


class Distance(Matmul):
    """A sum of `(a - b) ** 2`. Where its expansion would cancel, it is summed again term by term."""

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.body.children[0].children


def with_distances(equations: Equations, rewriter: Rewriter) -> Equations:
    """One that weighs values is left alone, since all its pairs would go through scratch."""
    reducers = reducers_in(*expressions_of(equations))

    def weighs_values(node: Reduce) -> bool:
        around = (each for each in reducers if node in walk(each.body, *filter(None, [each.value])))
        return any(not each.reach <= node.reach for each in around)

    found: dict[Expr, Expr] = {}
    for reducer in reducers:
        if (distance := _as_distance(reducer)) and not weighs_values(reducer):
            found[reducer] = distance
            rewriter.moved(reducer, distance)
    return rewriter.replace(equations, found) if found else equations


def _as_distance(node: Reduce) -> Distance | None:
    match node.body:
        case Op("**", (Op("-", sides), Const(2))):
            pass
        case Op("*", (Op("-", sides) as first, second)) if first is second:
            pass
        case _:
            return None
    if node.kind != "sum" or node.predicate is not TRUE or len(node.indices) > 1 or reducers_in(node.body):
        return None
    (index,) = node.indices
    is_short = isinstance(index.hi, Const) and int(index.hi.value) < FEWEST_TERMS
    distance = Distance("sum", node.indices, TRUE, node.body)
    is_plain = index.is_rectangular and not is_short and all(index in e.axes and _is_exact_in_a_dot(e) for e in sides)
    return distance if is_plain and distance.has_rows_and_columns() else None


def _is_exact_in_a_dot(side: Expr) -> bool:
    is_float = side.types == F32 and set(element_in_dot(side).choices) <= set(TYPE_CLASSES["float"])
    return is_float and without_tf32(side) is side
