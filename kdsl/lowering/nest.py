"""A launch of the map and reduce schedules: its grid, loops and stores."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import error
from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import FALSE, TRUE, ZERO, Type, Value
from kdsl.lowering import latency, memory, pairs, reducers, selection, stores, tiles, windows
from kdsl.lowering.checks import add_checkers
from kdsl.lowering.parameters import INT, constant, presence, size
from kdsl.lowering.scope import Scope
from kdsl.schedules.nest import loops
from kdsl.schedules.nest.empty_tiles import EmptyTiles, empty_tiles
from kdsl.schedules.nest.padding import live_rows
from kdsl.schedules.nest.pairs import find_pairs
from kdsl.schedules.nest.selection import is_search
from kdsl.schedules.nest.taps import clamped_loads, unrolled_steps
from kdsl.schedules.plan import BoundsCheck, Launch, Strided
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Index, Load, Reduce, reduces
from kdsl.semantics.formula import config, equal, gpu, where
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.limits import MOST_LOOPS
from kdsl.transforms.loaded_bounds import may_be_any
from kdsl.transforms.segments import offsets_of

_Accumulators = dict[Reduce, reducers.Accumulator]
_RESIDENT_WARPS = 64  # of an SM


def lower_nest(scope: Scope, _: None) -> None:
    launch = scope.launch
    if clamped := clamped_loads(launch.fusion, launch.tiling):
        scope.rule = functools.partial(windows.lower_clamped, clamped, scope.rule)
    if found := find_pairs(launch.fusion.loads, launch.tiling, scope.plan.prover):
        scope.rule = functools.partial(pairs.lower_paired, found, scope.rule)
    program = add_checkers(scope)
    memory.align_rows(scope)
    scope.live_rows = live_rows(launch.fusion)
    positions = bind_grid(scope, program)
    for index in (each for each in launch.fusion.indices if each in launch.fusion.held):
        tiles.bind_tile(scope, index, scope(index.lo), scope(index.hi))
    block, empty = loops.build_nest(launch.fusion), empty_tiles(launch.fusion)
    # All that needs no memory comes first, since it can be done while the previous launch still runs.
    if empty is None:
        prefetches = constant("OVERLAP", launch.overlap).eq("prefetch")
        with scope.builder.only_if(prefetches), scope.builder.only_if(_may_start_early(scope, program)):
            _prefetch(scope.inner(), block, positions)
    scope.wait_for_previous_launch()
    if empty is not None:
        _return_if_empty(scope, empty)
    add_block(scope, block)


def add_block(scope: Scope, block: loops.Block) -> None:
    """A whole nest, inside whatever indices the scope has bound."""
    _block(scope, block, {}, True, 0)


def bind_grid(scope: Scope, program: Value) -> dict[Index, Value]:
    """Returns this program's position along each index. The last runs fastest, unless `order` is `outer`."""
    launch, grid = scope.launch, scope.launch.fusion.grid
    pid = ops.named("pid", program) if grid[1:] else program
    counts = {index: size(f"{index.name}_tiles", launch.tile_count(index)) for index in grid}
    positions = ops.unravel(pid, counts)
    if "order" in launch.knobs:
        outer = ops.unravel(pid, dict(reversed(counts.items())))
        is_outer = constant("OUTER_FIRST", equal(config.order, "outer"))
        positions = {index: ops.choose(is_outer, outer[index], each) for index, each in positions.items()}
    for index in grid:
        is_tiled = index in launch.tiling.dimensions
        name = f"pid_{index.name}" if is_tiled or index.lo is not expr.ZERO else index.name
        position = positions[index] = scope.builder.let(name, positions[index])
        if is_tiled:
            tiles.bind_tile(scope, index, scope.from_start(index, position * scope.block(index)), scope(index.hi))
        else:
            scope.bind(index, scope.builder.let(index.name, scope.from_start(index, position)))
    return positions


def _return_if_empty(scope: Scope, empty: EmptyTiles) -> None:
    live = scope.mask(frozenset().union(*(each.reach for each in empty.conditions)), empty.conditions)
    with scope.builder.only_if(~(ops.any(live) if live.shape else live), "No point of this tile is in the domain."):
        if empty.fusion.equations:
            inner = scope.inner()
            inner.launch = replace(scope.launch, fusion=empty.fusion)
            add_block(inner, loops.build_nest(empty.fusion))
        scope.builder.add(Return())


def _may_start_early(scope: Scope, program: Value) -> Value:
    """Programs past the first wave wait for nothing, so a map's would only ask twice for what they load at once."""
    if scope.launch.fusion.reducers:
        return TRUE
    return program < constant("FIRST_WAVE", gpu.sms * (_RESIDENT_WARPS // scope.launch.warps))


def _prefetch(scope: Scope, block: loops.Block, positions: dict[Index, Value]) -> None:
    guards = guards_in(scope.launch.fusion.equations)

    def prefetch(loads: list[Load]) -> None:
        for load in latency.worth_prefetching(loads, scope.launch):
            pointers, mask = memory.access(tiles.by_sectors(scope, load), load)
            is_first = (positions[index].eq(0) for index in latency.rows_that_share(load, scope.launch))
            with scope.builder.only_if(ops.both(presence(load.tensor), scope(static_part(guards.get(load, ()))))):
                scope.builder.call("kl.prefetch", pointers, ops.all_of((mask, *is_first)))

    prefetch(latency.direct_loads(block, scope.launch.fusion))
    for loop in block.loops[:1]:
        index, loads = loop.index, latency.direct_loads(loop.body, scope.launch.fusion)
        if any(index in load.reach for load in loads) and index.has_static_range:
            tiles.bind_tile(scope, index, _first_tile(scope, index, scope(index.lo)), scope(index.hi))
            prefetch(loads)


def _first_tile(scope: Scope, index: Index, lo: Value) -> Value:
    """Where this program's first tile starts."""
    return lo + scope(index.part) * scope.block(index) if isinstance(index, Strided) else lo


def _block(scope: Scope, block: loops.Block, outer: _Accumulators, is_last_pass: bool, depth: int) -> None:
    fusion = scope.launch.fusion
    scope.builder.pin(*map(scope, latency.early_loads(block, fusion)))
    for pair in latency.paired_sums(block, fusion):
        reducers.sum_together(scope, *pair)

    def add_loops(only_store: bool) -> None:
        for loop in (each for each in block.loops if only_store == (each.stores and not each.reducers)):
            _loop(scope, loop, outer, is_last_pass and loop is block.loops[-1], depth + 1)

    add_loops(only_store=False)
    for accumulator in dict.fromkeys(outer[each] for each in block.updates):
        accumulator.update(scope)
    # A loop that only stores may overwrite what this block's own stores read, so their loads go ahead of it.
    waiting = stores.after_loads(scope, block.stores, pairs.paired_stores(scope, block.stores))
    add_loops(only_store=True)
    scope.builder.add(*waiting)


def _updated(block: loops.Block) -> Iterator[Reduce]:
    yield from block.updates
    for loop in block.loops:
        yield from (each for each in _updated(loop.body) if each not in loop.reducers)


def _loop(scope: Scope, loop: loops.Loop, outer: _Accumulators, is_last_pass: bool, depth: int) -> None:
    if depth > MOST_LOOPS:
        hint = "each index of a reducer is a loop; write an inner result to a tensor, and go on in another kernel"
        raise error(f"this kernel's loops nest more than {MOST_LOOPS} deep", None, hint)
    index, launch = loop.index, scope.launch
    lo, hi = scope.local(index.lo, f"{index.name}_lo"), scope.local(index.hi, f"{index.name}_hi")
    # Each segment of a tile starts at its own first row, since no two have a row in common.
    is_relative = offsets_of(index) is not None and _is_tile(scope, index.lo)
    bounds = _share(scope, index, *(_longest(scope, loop, hi - lo) if is_relative else _range(scope, loop, lo, hi)))
    scope.builder.pin(lo, hi, *bounds)
    stages = (
        _stages(launch)
        if "stages" in launch.knobs and all(isinstance(each.index, Strided) for each in loop.body.loops)
        else None
    )
    unroll, is_whole = None, FALSE
    if (steps := unrolled_steps(index, launch)) is not None:
        unroll = constant(f"UNROLL_{index.name.upper()}", steps)
        is_whole = unroll > 1
        bounds = bounds[0], ops.choose(is_whole, bounds[0] + unroll, bounds[1]), bounds[2]
    name = f"{index.name}_start"
    is_last_pass &= not any(map(is_search, loop.reducers))
    with selection.accumulating(scope, loop.reducers) as own:
        accumulators = outer | own
        carries = dict.fromkeys(variable for each in _updated(loop.body) for variable in accumulators[each].carries)
        with scope.builder.loop(name, *bounds, carries=carries, num_stages=stages, loop_unroll_factor=unroll) as start:
            inner = scope.inner()
            inner.reread = scope.reread - {index} if is_last_pass else scope.reread | {index}
            if is_relative:
                tiles.bind_tile(inner, index, lo + start, hi)
            else:
                tiles.bind_tile(inner, index, start, hi, lo if _is_tile(scope, index.lo) else None, is_whole)
            _block(inner, loop.body, accumulators, is_last_pass, depth)


def _stages(launch: Launch) -> Value:
    """For AMD, Triton 3.6 fails to pipeline a loop that has an assertion."""
    checks = (each for each in launch.fusion.equations if isinstance(each, BoundsCheck))
    has_assertion = any(map(launch.fusion.looped, checks))
    return constant("STAGES", where(gpu.capability > 0, config.stages, 1) if has_assertion else config.stages)


def _range(scope: Scope, loop: loops.Loop, lo: Value, hi: Value) -> tuple[Value, Value]:
    """Where lanes have bounds of their own, the loop covers them all, and each lane is masked by its own."""
    index = loop.index
    if index.has_static_range:
        return lo, tiles.with_margin(scope, index, hi)
    live = scope.mask(index.lo.reach | index.hi.reach, loop.conditions)
    if _is_tile(scope, index.lo):
        lo = ops.named(f"{index.name}_first", ops.call(Type(INT), "kl.loop_start", lo, live, INT))
    if live is not TRUE or index.hi.types != expr.INT or _is_tile(scope, index.hi):
        hi = hi if index.hi.types == expr.INT else ops.apply("kl.saturate", scope.tensor(index.hi), INT)
        hi = ops.named(f"{index.name}_end", ops.call(Type(INT), "kl.loop_end", lo, hi, live, INT))
    return lo, hi


def _longest(scope: Scope, loop: loops.Loop, lengths: Value) -> tuple[Value, Value]:
    live = scope.mask(loop.index.lo.reach, loop.conditions)
    return ZERO, ops.named(f"{loop.index.name}_longest", ops.call(Type(INT), "kl.loop_end", ZERO, lengths, live, INT))


def _share(scope: Scope, index: Index, start: Value, end: Value) -> tuple[Value, Value, Value]:
    """This program's start, end and step. Where each has one tile, the compiler is shown that there is no loop."""
    block = scope.block(index)
    if not isinstance(index, Strided):
        return start, end, block
    assert isinstance(index.part, Index)
    first, step = _first_tile(scope, index, start), scope(index.part.hi) * block
    if may_be_any(index.lo):  # an empty range may start at the greatest integer, where an offset would wrap
        first = ops.where(start < end, first, start)
    first = ops.named(f"{index.name}_first", first)
    if not index.has_static_range:
        return first, end, step
    once = constant(f"ONE_{index.name.upper()}_TILE", equal(scope.launch.tile_count(index), index.part.hi))
    end = ops.named(f"{index.name}_end", ops.choose(once, first + block, end))
    return first, end, ops.named(f"{index.name}_step", ops.choose(once, block, step))


def _is_tile(scope: Scope, node: Expr) -> bool:
    return reduces(node) or not node.reach.isdisjoint(scope.launch.tiling.dimensions)
