"""The weights of attention's backward, arranged so that a tile of them takes few instructions and few registers."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from kdsl.analysis.contraction import UNSCALED, flatten_summand, product_of
from kdsl.analysis.operands import is_zero
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.factors import split_scale, with_op_replaced
from kdsl.schedules.stream.spans import Local
from kdsl.semantics import build
from kdsl.semantics.expr import BOOL, Const, Expr, Index, Op, Reduce, Select, loads_in, reduces, walk
from kdsl.semantics.graph import descend
from kdsl.transforms.rewriter import Rewriter

_LOG2_E = Const(math.log2(math.e))


def with_quick_weights(loop: Reduce, rewriter: Rewriter) -> Reduce:
    """With the forward's own instructions: its tanh, and one multiply-add ahead of each exponential."""
    varying = frozenset(loop.indices)

    def tanh(value: Expr) -> Expr:
        return Op("fast_tanh", (product_of(split_scale(value, varying, rewriter)),))

    def exp(value: Expr) -> Expr | None:
        if not isinstance(value, Op) or value.op != "-" or reduces(shift := value.args[1]):
            return None
        scale, rest = split_scale(value.args[0], varying, rewriter)
        before, after = _if_scaled(scale, _LOG2_E, UNSCALED), _if_scaled(scale, UNSCALED, _LOG2_E)
        exponent = product_of([product_of([scale, before]), rest]) - product_of([shift, before])
        return build.op("exp2", product_of([exponent, after]))

    body = with_op_replaced(loop.body, "tanh", tanh, rewriter)
    return replace(loop, body=with_op_replaced(body, "exp", exp, rewriter))


def _if_scaled(scale: Expr, then: Expr, otherwise: Expr) -> Expr:
    """A score with no scale of its own has a bias, which may be huge, and must cancel before it is rounded again."""
    if isinstance(scale, Select) and scale.condition.is_static:
        return build.select(scale.condition, *(_if_scaled(each, then, otherwise) for each in scale.children[1:]))
    return otherwise if scale is UNSCALED else then


def split_factors(weights: Expr, late: Reduce, stream: Stream) -> tuple[Expr, Expr] | None:
    """The weights as a tile that does not need the `late` dot, times one that needs no other tile of numbers."""
    summand = flatten_summand(weights, (stream.row, stream.column))
    early, later = summand.operands(lambda factor: late in walk(factor))
    at_hand = [late, *(each for each in walk(*later) if each.types == BOOL)]
    tiles = (each for each in walk(*later, skipping=at_hand) if each.reach >= {stream.row, stream.column})
    if not any(map(reduces, early)) or any(late not in walk(each) for each in tiles):
        return None
    return product_of([*summand.scales, *early]), summand.signed(product_of(later))


def tiles_to_mask(first: Expr, second: Expr, stream: Stream) -> tuple[Expr, ...]:
    """A factor that both have, or else each. Should 0 then meet an infinity, the NaN has the results redone."""

    def factors(node: Expr) -> Iterator[Expr]:
        for each in flatten_summand(node, (stream.row, stream.column)).factors:
            yield from factors(each.then) if isinstance(each, Select) and is_zero(each.otherwise) else (each,)

    return next(((each,) for each in factors(first) if reduces(each) and each in factors(second)), (first, second))


def random_tests(weights: Expr) -> list[Expr]:
    """The largest conditions that draw random numbers and need no dot, such as which weights dropout keeps."""

    def is_random_test(node: Expr) -> bool:
        draws = any(isinstance(each, Op) and each.op == "uniform" for each in walk(node))
        return node.types == BOOL and draws and not reduces(node)

    return _largest(is_random_test, [weights])


def column_values(roots: Iterable[Expr], stream: Stream) -> list[Expr]:
    """The largest parts that load something for each column, and are the same in every row."""

    def is_column_value(node: Expr) -> bool:
        is_own = stream.row not in node.axes and not any(isinstance(each, Local) for each in walk(node))
        return is_own and any(stream.column in each.axes for each in loads_in(node))

    return _largest(is_column_value, roots)


def _largest(is_wanted: Callable[[Expr], bool], roots: Iterable[Expr]) -> list[Expr]:
    """Outside the dots."""
    found = descend(roots, lambda node: () if isinstance(node, Reduce | Index) or is_wanted(node) else node.children)
    return list(filter(is_wanted, found))
