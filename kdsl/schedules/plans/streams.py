"""Tells attention from a chain of GEMMs. The stream schedule can run both, but only a chain's scores may be stored."""

from kdsl.analysis.contraction import query_and_key, summand_of
from kdsl.analysis.operands import element_in_attention
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.stream.factors import masks_as_predicate
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import TRUE, Cast, Expr, Index, Reduce, loads_in, reducers_in
from kdsl.semantics.primitives import SUMS
from kdsl.semantics.reducers import over, shift_of


def dots_of(stream: Reduce, part: Expr) -> list[Reduce]:
    """The dots in a part of the stream's term that give a score for each key, and are inside no other reducer."""
    return [each for each in topmost(part) if query_and_key(each, stream.indices)]


def weights_and_values(stream: Reduce) -> tuple[list[Expr], list[Expr]]:
    """The factors that come from the scores, and those that have features."""
    if stream.kind not in SUMS:
        return [stream.body], [each for each in filter(None, [stream.value]) if each.axes - stream.body.axes]
    factors, mask = summand_of(stream).factors, _mask_indices(stream)
    scored = (each for each in factors if dots_of(stream, each))
    scores = max(scored, key=lambda each: len(each.axes & mask), default=stream.body)
    values = [each for each in factors if not each.axes <= scores.reach]
    return [each for each in factors if each not in values], values


def is_attention(stream: Reduce) -> bool:
    """Whether it weighs values by a softmax, or under a mask that differs from row to row."""
    has_values = bool(weights_and_values(stream)[1] and dots_of(stream, stream.body))
    return has_values and (stream.kind not in SUMS or not _mask_indices(stream).isdisjoint(rows_of(stream)))


def with_plain_weights(node: Expr) -> Expr:
    """Attention with no mask as a sum of weights times values. `attend` may round its weights to the values' type."""
    if not isinstance(node, Reduce) or node.kind != "sum_of_exp" or node.value is None or not is_attention(node):
        return node
    is_ragged = not all(index.is_rectangular for index in node.reach.union(node.indices))
    if is_ragged or masks_as_predicate(node).predicate is not TRUE:
        return node
    weight, element = build.op("exp", node.body - shift_of(node)), element_in_attention(node.value)
    is_half = set(element.choices) <= set(TYPE_CLASSES["half"])
    return over(node, "sum", (Cast(element, weight) if is_half else weight) * node.value)


def rows_of(stream: Reduce) -> frozenset[Index]:
    weights, values = weights_and_values(stream)
    return frozenset().union(*(each.axes for each in weights)).difference(*map(with_owners, values))


def with_owners(node: Expr) -> frozenset[Index]:
    """The node's axes, and the indices that pick their ranges, as a ragged batch does for its rows."""
    return node.axes.union(*(load.axes for load in loads_in(*node.axes)))


def _mask_indices(reducer: Reduce) -> frozenset[Index]:
    """A mask may also be a term of 0, or a score of -inf, which the softmax's maximum then shows."""
    masks = (masks_as_predicate(each).predicate for each in reducers_in(reducer) if each.indices == reducer.indices)
    return frozenset().union(*(each.axes for each in masks), *(index.reach for index in reducer.indices))
