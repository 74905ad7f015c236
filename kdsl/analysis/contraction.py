"""Contraction analysis: flattens a summand into its sign, scales and factors.

Every question of whether a sum is a matmul is answered here, so that all spellings of one sum are treated alike.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from kdsl.analysis.operands import element_in_dot
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import F32, INT, Const, Expr, Index, Op, Reduce, Select, reducers_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS

Indices = frozenset[Index]

UNSCALED = Const(1.0)
_MOST_FACTORS = 16  # shared values could double their number with each multiplication


@dataclass(frozen=True)
class Summand:
    """The term of a sum, as the product of a sign, its scales and its factors."""

    summed: Indices
    is_negated: bool
    scales: tuple[Expr, ...]  # they have no summed index, so they can multiply the whole sum
    factors: tuple[Expr, ...]

    def signed(self, total: Expr) -> Expr:
        """The sign is kept apart from the scales, since attention masks every tile if its scale is negative."""
        return -total if self.is_negated else total

    def is_matmul(self, batch: Iterable[Index] = ()) -> bool:
        """Whether its factors have rows and columns, apart from `batch`, that no one factor spans."""
        return len(widest(each.axes.difference(self.summed, batch) for each in self.factors)) > 1

    def operands(self, is_right: Callable[[Expr], bool]) -> tuple[list[Expr], list[Expr]]:
        """The factors of a dot's left operand, and those of its right."""
        return [each for each in self.factors if not is_right(each)], list(filter(is_right, self.factors))


def flatten_summand(term: Expr, summed: Iterable[Index], unwrap: Callable[[Expr], Expr] = lambda x: x) -> Summand:
    """`unwrap` may put another value in the place of each part before it is taken apart."""
    found, pending, is_negated = list[Expr](), [term], False
    while pending:
        match node := unwrap(pending.pop()):
            case Op("neg", (a,)):
                pending.append(a)
                is_negated = not is_negated
            case _ if len(found) + len(pending) + 1 >= _MOST_FACTORS:
                found.append(node)
            case Op("*", (a, b)):
                pending += (b, a)
            case Op("/", (a, b)) if not a.axes <= b.axes:
                pending += (build.op("/", UNSCALED, b), a)
            case Op("float", (Op("*" | "neg") as product,)) if _is_made_of_bytes(product):  # f32 holds it exactly
                pending.append(product.map_children(build.as_float))
            case Select(condition, Op("*" | "/" as op, (a, b)), otherwise) if a is otherwise and a.types == F32:
                pending += (Select(condition, b if op == "*" else Op("/", (UNSCALED, b)), UNSCALED), a)
            case _:
                found.append(node)
    summed = frozenset(summed)
    scales = tuple(each for each in found if summed.isdisjoint(each.axes))
    return Summand(summed, is_negated, scales, tuple(each for each in found if each not in scales))


def _is_made_of_bytes(node: Expr) -> bool:
    if isinstance(node, Op) and node.op in ("*", "neg"):
        return node.length < 256 and all(map(_is_made_of_bytes, node.args))
    return isinstance(node, Const) or all(DTYPES[choice].size == 1 for choice in element_in_dot(node).choices)


def summand_of(total: Reduce) -> Summand:
    return flatten_summand(total.body, total.indices)


def product_of(factors: Iterable[Expr]) -> Expr:
    """It leaves out each 1.0, which would hide the type that a lone factor was loaded as."""
    return functools.reduce(operator.mul, [each for each in factors if each is not UNSCALED] or [UNSCALED])


def is_matmul(reducer: Reduce) -> bool:
    return reducer.kind in SUMS and summand_of(reducer).is_matmul()


def free_indices(factor: Expr, summed: Collection[Index]) -> Indices:
    """The factor's indices that are not summed, and those that their ranges depend on."""
    return frozenset().union(*(index.reach for index in factor.axes.difference(summed)))


def widest(sets: Iterable[Indices]) -> list[Indices]:
    """The sets of indices that no other contains. A matmul's factors have two: one for each operand."""
    distinct = dict.fromkeys(sets)
    return [each for each in distinct if not any(each < other for other in distinct)]


def query_and_key(total: Reduce, columns: Collection[Index]) -> tuple[list[Expr], list[Expr]] | None:
    """If the sum is a score for each key, its factors that lack the keys' indices, and those that have one."""
    if total.kind != "sum":
        return None
    summand = summand_of(total)
    query, key = summand.operands(lambda factor: not factor.axes.isdisjoint(columns))
    is_i8 = total.types == INT and [element_in_dot(each).choices for each in summand.factors] == [("i8",)] * 2
    return (query, key) if query and key and (total.types == F32 or is_i8) else None


def scores_in(reducer: Reduce) -> dict[Reduce, tuple[list[Expr], list[Expr]]]:
    """The sums inside that are a score for each of its points, with their queries and keys."""
    return {each: found for each in reducers_in(reducer.body) if (found := query_and_key(each, reducer.indices))}


def streams_in(equations: Sequence[Equation]) -> list[Reduce]:
    """The reducers over scores that come from a dot, as attention's are."""
    return list(filter(_is_stream, reducers_in(*expressions_of(equations))))


def _is_stream(reducer: Reduce) -> bool:
    """Without values to weigh, it is worth streaming only if the queries have rows of their own."""
    dots = scores_in(reducer)
    has_values = bool(dots) and bool(reducer.axes.difference(*(each.reach for each in dots)))
    rows = (each.axes.difference(dot.indices, *(k.axes for k in key)) for dot, (q, key) in dots.items() for each in q)
    return has_values or any(rows)
