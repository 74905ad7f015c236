"""What the Hopper variant of attention's backward hands to the lowering. Keys are its rows, and queries its columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.schedules.plan import Missed
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.backward_weights import column_values, split_factors, tiles_to_mask, with_quick_weights
from kdsl.schedules.stream.body import Dot, GluonStream, PortableStream, SplitKV, Stream, Sum, TmaLoad, Weights
from kdsl.schedules.stream.geometry import Tiles
from kdsl.schedules.stream.roles import find_roles
from kdsl.schedules.stream.spans import Local
from kdsl.schedules.stream.tiling import Tiler
from kdsl.schedules.stream.tma import tma_load
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, ZERO, Cast, Expr, Index, Load, Op, Reduce, Tensor, loads_in, reducers_in, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.ops import DIVISIONS
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class Pair:
    """A dot, and the sum whose values are that dot's columns: the scores with dk, or their adjoint's dot with dv."""

    dot: Dot
    total: Reduce
    weights: Expr  # before they are rounded
    rows: TmaLoad
    columns: TmaLoad


@dataclass(frozen=True)
class HopperBackward(GluonStream):
    members: tuple[Index, ...]  # such as the heads of a group, for each of which a tile of columns takes a step
    dk: Pair
    dv: Pair
    early: Expr  # dk's weights, or a factor of them that is worked out while the second dot runs
    late: Expr | None  # the other factor
    masked: tuple[Expr, ...]
    column_values: tuple[Expr, ...]  # such as lse and delta, which the producer leaves in shared memory
    dq_place: Load  # where a step adds its part
    dq: TmaLoad
    progress: Tensor  # the tiles that programs have taken, and whether a sum was not finite

    @property
    def element(self) -> Element:
        return self.dk.columns.view.tensor.element

    @property
    def slides(self) -> bool:
        """Whether the end of a tile's columns may move in step with its rows, as in a sliding window."""
        stream, (span, *others) = self.stream, self.stream.spans.looped
        if others or stream.spans.prepass or isinstance(stream.column.hi, Local):
            return False
        moving = [each for each in walk(span.hi) if stream.rows.last in walk(each)]
        return bool(moving) and not any(map(_jumps, moving))

    def describe(self) -> Iterator[str]:
        yield from self.stream.describe()
        yield f"each step adds its weights, transposed, times its rows into {self.dq_place.tensor.name}"


@dataclass(frozen=True)
class RedoStream(PortableStream):
    """All the tiles are redone, or none."""

    def describe(self) -> Iterator[str]:
        yield "launch to redo every tile, if a sum was not finite"


def _jumps(node: Expr) -> bool:
    return isinstance(node, Load) or (isinstance(node, Op) and node.op in DIVISIONS)


def stream_of(equations: Equations, rewriter: Rewriter) -> Stream:
    if (roles := find_roles(equations, rewriter)) is None:
        raise Missed(equations[0].value, "it has no loop over scores")
    return Tiler(roles, rewriter).stream()


def by_member(equations: Equations, whole: Stream, rewriter: Rewriter) -> tuple[Stream, tuple[Index, ...]]:
    """The stream for one head of a group, whose tiles of queries TMA can load, and the indices that it leaves out."""
    loops = [each for each in reducers_in(*expressions_of(equations)) if reducers_in(each.body)]
    column, members = _column_and_members(loops)

    def alone(loop: Reduce) -> Reduce:
        return with_quick_weights(replace(loop, indices=(column,)), rewriter)

    def others(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(each for each in indices if each not in members)

    parts = (replace(each, indices=(*members, *each.indices)) for each in rewriter.apply_to(loops, equations, alone))
    stream = stream_of(tuple(parts), rewriter)
    stores = tuple(replace(each, indices=others(each.indices)) for each in stream.equations)
    return replace(stream, batch=others(stream.batch), equations=stores, split_kv=_split_of(whole, stream)), members


def _column_and_members(loops: list[Reduce]) -> tuple[Index, tuple[Index, ...]]:
    first = loops[0]
    subscripts = {subscript for each in loads_in(first.body) for subscript in each.subscripts}

    def is_like_a_position(index: Index) -> tuple[bool, bool]:
        return not index.is_rectangular or index in first.predicate.axes, index in subscripts

    column = max(first.indices, key=is_like_a_position)
    members = tuple(each for each in first.indices if each is not column)
    are_alike = all(each.is_rectangular and each not in first.predicate.reach | column.reach for each in members)
    if not are_alike or any(each.indices != first.indices for each in loops):
        raise Missed(first, "the heads of a group do not see the same keys")
    return column, members


def _split_of(whole: Stream, of_a_member: Stream) -> SplitKV | None:
    """A part has all of a group's heads, so its partial sums are those of the whole stream."""
    if whole.split_kv is None or len(of_a_member.spans.looped) > 1:
        return None

    def operands(total: Sum) -> tuple[Tensor, ...]:
        return tuple(each.tensor for each in loads_in(total.value or ONE) if not each.is_integer)

    own = {operands(each): each.node for each in of_a_member.products}
    totals: dict[Expr, Reduce] = {each.node: own[operands(each)] for each in whole.products}
    stores = tuple(replace(each, value=totals[each.value]) for each in whole.split_kv.stores)
    return replace(whole.split_kv, stores=stores)


def find_body(
    stream: Stream, members: tuple[Index, ...], tiles: Tiles, queries: Tensor, dq_sum: Tensor, progress: Tensor
) -> HopperBackward:
    is_plain = len(stream.rows.indices) == 1 and not stream.held and stream.spans.blocks is None
    if not is_plain or any(len(each) != 2 for each in (stream.dots, stream.products, stream.weights)):
        raise Missed(stream.dots[0].node, "it is not two dots and two sums over whole tiles")
    pairs = (_pair(each, stream, tiles, queries.element) for each in stream.weights)
    dk, dv = sorted(pairs, key=lambda each: each.columns.view.tensor != queries)
    query, feature, side = stored_operand(dk.dot.main.key), dk.dot.main.feature, tiles[stream.row]
    if query is None or query.tensor != queries or dk.dot is dv.dot or dv.columns.view.tensor == queries:
        raise Missed(dk.total, "its values are not the queries")
    place = place_of_sum(query, dq_sum)
    dq = _by_tma(place, stream.key, feature, stream, tiles | {stream.key: side, feature: side})
    factors = None if dv.dot.node in walk(dv.weights) else split_factors(dk.weights, dv.dot.node, stream)
    early, late = factors or (dk.weights, None)
    loaded = tuple(column_values((*(factors or [early]), dv.weights, stream.mask), stream))
    masked = tiles_to_mask(dv.weights, early, stream)
    return HopperBackward(stream, members, dk, dv, early, late, masked, loaded, place, dq, progress)


def place_of_sum(query: Load, dq_sum: Tensor) -> Load:
    """It has one element along each dimension in which the queries are a slice."""
    return Load(dq_sum, tuple(ZERO if each.is_static else each for each in query.subscripts))


def _pair(weights: Weights, stream: Stream, tiles: Tiles, element: Element) -> Pair:
    (total, *others), shared = weights.sums, geometry.shared_keys(stream, tiles)
    key = shared[total.value][0] if total.value in shared else None
    dot = next((each for each in stream.dots if each.main.key is key), None)
    if others or dot is None or not isinstance(weights.rest, Cast):
        raise Missed(total.node, "it is not rounded weights times the columns of a dot")
    height, main = {stream.row: tiles[stream.rows.each]}, dot.main
    rows = _by_tma(main.query, stream.row, main.feature, stream, tiles | height)
    columns = _by_tma(main.key, stream.key, main.feature, stream, tiles)
    in_dots = map(element_in_attention, (main.query, main.key, weights.rest))
    if {*in_dots, rows.view.tensor.element, columns.view.tensor.element} != {element}:
        raise Missed(total.node, "its operands have several types")
    return Pair(dot, total.node, weights.rest.value, rows, columns)


def _by_tma(operand: Expr, along: Index, feature: Index, stream: Stream, tiles: Tiles) -> TmaLoad:
    if (found := tma_load(operand, along, feature, stream.rows.prover, tiles)) is None:
        raise Missed(operand, "TMA cannot move its tiles")
    return found
