"""One rank of a few points, as a median filter wants, by a sorting network that each thread runs in its registers."""

import itertools
from collections.abc import Iterator

from kdsl.semantics import build
from kdsl.semantics.expr import F32, Const, Expr, Selection, reducers_in
from kdsl.semantics.formula import maximum, minimum
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.selection import NO_FLOAT, NO_KEY, order_key, rank_axes, value_at

_MOST_POINTS = 49


def written_out(node: Selection, rewriter: Rewriter) -> Expr:
    """Only if the spec gives the range as numbers. Comparators that the rank does not depend on drop out."""
    bounds = [int(each.value) for each in node.index.children if isinstance(each, Const)]
    points = [Const(each) for each in range(*bounds)[: _MOST_POINTS + 1]] if len(bounds) == 2 else []
    is_plain = node.value is None and not rank_axes(node) and not reducers_in(node.predicate, node.body)
    if not is_plain or not 0 < len(points) <= _MOST_POINTS:
        return node

    def at_points(part: Expr) -> list[Expr]:
        return [rewriter.substitute(part, {node.index: each}) for each in points]

    key, none = order_key(node.body), NO_FLOAT if node.body.types == F32 else NO_KEY
    keys = at_points(build.select(node.predicate, key, none))
    in_order = list(keys)
    for high, low in _comparators(len(points)):
        in_order[high], in_order[low] = (pick(in_order[high], in_order[low]) for pick in (maximum, minimum))
    found = _last_chosen(none, ((build.op("==", node.rank, Const(at)), each) for at, each in enumerate(in_order)))

    # Of the points that have that key, the first few take the ranks ahead of this one.
    are_equal = [
        inside & build.op("==", each, found) for inside, each in zip(at_points(node.predicate), keys, strict=True)
    ]
    greater = build.total(build.as_number(each > found) for each in keys)
    ranks = itertools.accumulate(map(build.as_number, are_equal), initial=greater)
    are_picked = [is_equal & build.op("==", rank, node.rank) for is_equal, rank in zip(are_equal, ranks, strict=False)]
    if node.kind == "argtop":
        return _last_chosen(Const(-1), zip(are_picked, points, strict=True))
    is_found = (node.rank >= 0) & (node.rank < build.total(map(build.as_number, at_points(node.predicate))))
    values = at_points(node.body)
    value = found if node.is_integer else _last_chosen(values[0], zip(are_picked, values, strict=True))
    return value_at(node, is_found, value)


def _last_chosen(otherwise: Expr, choices: Iterator[tuple[Expr, Expr]]) -> Expr:
    for condition, value in choices:
        otherwise = build.select(condition, value, otherwise)
    return otherwise


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort: runs double in length, and each merge halves the distance that it compares."""
    for run in (2**bit for bit in range((count - 1).bit_length())):
        for distance in (run >> bit for bit in range(run.bit_length())):
            for first in range(count - distance):
                starts_pair = first // distance % 2 == (distance < run)
                if starts_pair and first // (2 * run) == (first + distance) // (2 * run):
                    yield first, first + distance
