"""Tells attention from a chain of GEMMs. The stream schedule can run both, but only a chain's scores may be stored."""

from kdsl.analysis.contraction import query_and_key, summand_of
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.semantics.expr import Expr, Index, Reduce, loads_in
from kdsl.semantics.primitives import SUMS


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


def rows_of(stream: Reduce) -> frozenset[Index]:
    weights, values = weights_and_values(stream)
    return frozenset().union(*(each.axes for each in weights)).difference(*map(with_owners, values))


def with_owners(node: Expr) -> frozenset[Index]:
    """The node's axes, and the indices that pick their ranges, as a ragged batch does for its rows."""
    return node.axes.union(*(load.axes for load in loads_in(*node.axes)))


def _mask_indices(reducer: Reduce) -> frozenset[Index]:
    return reducer.predicate.axes.union(*(index.reach for index in reducer.indices))
