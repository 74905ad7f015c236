"""The Hopper variant of attention's backward, which has five matmuls for each tile of scores.

Keys are its rows, and queries its columns. dk and dv stay in registers, and each step adds its part of dq to f32
scratch. A dot gives 0 * NaN to what a mask hides, so if any sum is not finite, portable launches redo all three.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.operands import stored_operand
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import Launch, Missed, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import HEAD_MULTIPLE, head_multiple
from kdsl.schedules.stream.backward_weights import column_values, split_factors, tiles_to_mask, with_quick_weights
from kdsl.schedules.stream.body import Dot, GluonStream, PortableStream, Stream, TmaLoad
from kdsl.schedules.stream.estimates import backward_estimate, redo_estimate
from kdsl.schedules.stream.geometry import COLUMNS, ROWS, Tiles
from kdsl.schedules.stream.roles import find_roles
from kdsl.schedules.stream.tiling import Tiler
from kdsl.schedules.stream.tma import tma_load
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build, formula
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import TRUE, Cast, Const, Expr, Index, Load, Reduce, Tensor, Term, reducers_in, walk
from kdsl.semantics.formula import Formula, equal, gpu, minimum, type_name, where
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

CONSUMERS = 2
PADDED = Term("stream.padded")  # the features of every tile
_CONSUMER_ROWS = Const(64)  # of a wgmma
_MOST_FEATURES = 128  # dk and dv then take half of a consumer's registers
_PREPASS_TILE = Const(1024)  # the producer has few registers
_REDO_ROWS, _REDO_COLUMNS = Const(64), Const(32)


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
    element: Element
    dk: Pair
    dv: Pair
    early: Expr  # dk's weights, or a factor of them that is worked out while the second dot runs
    late: Expr | None  # the other factor
    masked: tuple[Expr, ...]
    column_values: tuple[Expr, ...]  # such as lse and delta, which the producer leaves in shared memory
    dq: TmaLoad  # where a step adds its part
    progress: Tensor  # the tiles that programs have taken, and whether a sum was not finite

    def describe(self) -> Iterator[str]:
        yield from self.stream.describe()
        yield f"each step adds its weights, transposed, times its rows into {self.dq.view.tensor.name}"


@dataclass(frozen=True)
class RedoStream(PortableStream):
    """All the tiles are redone, or none."""

    def describe(self) -> Iterator[str]:
        yield "launch to redo every tile, if a sum was not finite"


def backward_variant(dq: Equations, dk_dv: Equations, queries: Tensor, dq_sum: Tensor, rewriter: Rewriter) -> Variant:
    """Its first launch leaves in `dq_sum` the sums of dq, at the subscripts of the `queries`. Raises `Missed`."""
    stream, members = _by_member(dk_dv, rewriter)
    tiles = _tiles(stream)
    progress = Tensor(rewriter.fresh_name("progress"), Element.fixed("i32"), (Const(2),), "scratch")
    body = _body(stream, members, tiles, queries, dq_sum, progress)
    works = geometry.tile_count(stream, tiles[stream.rows.each]) * geometry.batch_count(stream)
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, gpu.sms))
    fusion = replace(launch.fusion, equations=(*launch.fusion.equations, _adding(body, dq_sum)))
    estimate = backward_estimate(stream, tiles, Const(1), build.product(map(build.length, members)), dq_sum)
    main = replace(launch, fusion=fusion, options=(("maxnreg", Const(168)),), estimate=estimate)
    group, distinct_groups = geometry.group_knob(stream, 8)
    longest = formula.largest(map(build.length, stream.features))
    terms = geometry.terms(stream, tiles, {}, with_rest=False) | {PADDED: where(longest > 64, _MOST_FEATURES, 64)}
    name = type_name(body.element)
    copies = (body.dk.rows, body.dk.columns, body.dv.rows, body.dv.columns, body.dq)
    conditions = [equal(gpu.capability, 90), equal(name, "f16") | equal(name, "bf16"), longest <= _MOST_FEATURES]
    conditions += [stream.assumptions, *(build.length(each) > 0 for each in members), *(each.legal for each in copies)]
    return Variant(
        "hopper",
        "one warp group loads, and two take a tile of keys through its queries, with five matmuls a step",
        (main, *(_redo_launch(_stream_of(each, rewriter), progress) for each in (dq, dk_dv))),
        (Scratch(dq_sum, zeroed=True), Scratch(progress, zeroed=True)),
        (group, overlap_knob()),
        {**scratch_facts([dq_sum], with_spans=True), **terms, **work.terms(stream)},
        (OVERLAP_IS_LEGAL,),
        (distinct_groups,),
        preferred=(ROWS > _CONSUMER_ROWS) & (COLUMNS > 32),
        applies=formula.replaced(build.all_of(conditions), scratch_facts([dq_sum], with_spans=True)),
        is_portable=False,
        schedule="stream",
    )


def _stream_of(equations: Equations, rewriter: Rewriter) -> Stream:
    if (roles := find_roles(equations, rewriter)) is None:
        raise Missed(equations[0].value, "it has no loop over scores")
    return replace(Tiler(roles, rewriter).stream(), split_kv=None)


def _by_member(equations: Equations, rewriter: Rewriter) -> tuple[Stream, tuple[Index, ...]]:
    """The stream of one head of a group, whose tiles of queries TMA can load, and the indices that it leaves out."""
    loops = [each for each in reducers_in(*expressions_of(equations)) if reducers_in(each.body)]
    first = loops[0]
    subscripts = {at for each in walk(first.body) if isinstance(each, Load) for at in each.subscripts}

    def is_like_a_position(index: Index) -> tuple[bool, bool]:
        return not index.is_rectangular or index in first.predicate.axes, index in subscripts

    column = max(first.indices, key=is_like_a_position)
    members = tuple(each for each in first.indices if each is not column)
    is_bounded = not (first.predicate.reach | column.reach).isdisjoint(members)
    if is_bounded or not all(each.is_rectangular for each in members) or any(e.indices != first.indices for e in loops):
        raise Missed(first, "the heads of a group do not see the same keys")
    varying = frozenset((column, *(index for each in equations for index in each.indices[-2:])))

    def alone(loop: Reduce) -> Reduce:
        return with_quick_weights(replace(loop, indices=(column,)), varying, rewriter)

    parts = (replace(each, indices=(*members, *each.indices)) for each in rewriter.apply_to(loops, equations, alone))
    stream = _stream_of(tuple(parts), rewriter)

    def others(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(each for each in indices if each not in members)

    whole = tuple(replace(each, indices=others(each.indices)) for each in stream.equations)
    return replace(stream, batch=others(stream.batch), equations=whole), members


def _tiles(stream: Stream) -> Tiles:
    """Narrow heads leave room for twice the columns."""
    tiles = geometry.tile_sizes(stream, CONSUMERS * _CONSUMER_ROWS, with_rest=False) | {stream.row: _CONSUMER_ROWS}
    tiles |= dict.fromkeys((stream.column, stream.key), 64 * _MOST_FEATURES // PADDED)
    tiles |= dict.fromkeys((*stream.features, *(dot.main.feature for dot in stream.dots)), PADDED)
    return tiles | ({stream.spans.prepass.index: _PREPASS_TILE} if stream.spans.prepass else {})


def _body(
    stream: Stream, members: tuple[Index, ...], tiles: Tiles, queries: Tensor, dq_sum: Tensor, progress: Tensor
) -> HopperBackward:
    missed = Missed(stream.dots[0].node, "it is not two dots and two sums over tiles that TMA can load")
    is_plain = len(stream.rows.indices) == 1 and not stream.held and stream.spans.blocks is None
    if not is_plain or any(len(each) != 2 for each in (stream.dots, stream.products, stream.weights)):
        raise missed
    prover, pairs, by_key = stream.rows.prover, list[Pair](), {each.main.key: each for each in stream.dots}
    dots = {value: by_key[key] for value, (key, _) in geometry.shared_keys(stream, tiles).items()}
    for weights in stream.weights:
        total, *others = weights.sums
        dot = total.value and dots.get(total.value)
        if others or dot is None or not isinstance(weights.rest, Cast):
            raise missed
        feature = dot.main.feature
        rows = tma_load(dot.main.query, stream.row, feature, prover, tiles | {stream.row: tiles[stream.rows.each]})
        columns = tma_load(dot.main.key, stream.key, feature, prover, tiles)
        if not rows or not columns or {each.view.tensor.element for each in (rows, columns)} != {weights.rest.element}:
            raise missed
        pairs.append(Pair(dot, total.node, weights.rest.value, rows, columns))
    dk, dv = sorted(pairs, key=lambda each: each.columns.view.tensor != queries)
    element, feature = queries.element, dk.dot.main.feature
    part = tiles | {stream.key: _CONSUMER_ROWS, feature: _CONSUMER_ROWS}
    dq = tma_load(_place_in(dq_sum, dk), stream.key, feature, prover, part)
    if not dq or dk.dot is dv.dot or dk.columns.view.tensor != queries or dv.rows.view.tensor.element != element:
        raise missed
    factors = None if dv.dot.node in walk(dv.weights) else split_factors(dk.weights, dv.dot.node, stream)
    early, late = factors or (dk.weights, None)
    loaded = tuple(column_values((*(factors or [early]), dv.weights, stream.mask), stream))
    masked = tiles_to_mask(dv.weights, early, stream)
    return HopperBackward(stream, members, element, dk, dv, early, late, masked, loaded, dq, progress)


def _place_in(dq_sum: Tensor, dk: Pair) -> Load:
    query = stored_operand(dk.dot.main.key)
    assert query is not None
    return replace(query, tensor=dq_sum)


def _adding(body: HopperBackward, dq_sum: Tensor) -> Equation:
    """What the launch does to the scratch, for the analyses that go by a launch's equations."""
    stream, term = body.stream, body.dk.weights * body.dk.dot.main.query
    indices = (*stream.batch, *body.members, stream.row, stream.key, body.dk.dot.main.feature)
    return Equation(dq_sum, _place_in(dq_sum, body.dk).subscripts, term, indices, TRUE, True, stream.equations[0].span)


def _redo_launch(stream: Stream, progress: Tensor) -> Launch:
    tiles = geometry.tile_sizes(stream, _REDO_ROWS, with_rest=True)
    tiles |= dict.fromkeys((stream.column, stream.key), _REDO_COLUMNS)
    works: Formula = geometry.tile_count(stream, _REDO_ROWS) * geometry.batch_count(stream)
    body = RedoStream(stream, {}, redo_flags=progress, is_redo=True)
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, 2 * gpu.sms))
    renames: dict[Formula, Formula] = {HEAD_MULTIPLE: head_multiple(stream)}
    return replace(launch, fusion=replace(launch.fusion, purpose="redo"), renames=renames, estimate=redo_estimate())
