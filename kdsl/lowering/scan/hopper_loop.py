"""A loop in Gluon. It works out the vectors of a tile of steps at once, and each step reads them from shared memory."""

from collections.abc import Callable
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import F32, I32, ZERO, Type, Value, lift
from kdsl.lowering import memory, tiles
from kdsl.lowering.casts import widened
from kdsl.lowering.parameters import INT, constant, element_type, presence
from kdsl.lowering.scan import chunking, program
from kdsl.lowering.scan.loop import take_step
from kdsl.lowering.scan.scopes import GluonScope
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.scan.bodies import HopperLoop
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Index, Load, loads_in


def lower_hopper_loop(outer: Scope, body: HopperLoop) -> None:
    sweep, scope, builder = body.sweep, GluonScope(outer), outer.builder
    warps, dimensions = constant("WARPS", scope.launch.warps), scope.launch.tiling.dimensions
    args = *_shape(scope, body), lift(dimensions[body.held]), constant("LANES", body.sharers), warps
    scope.layout = builder.let("LAYOUT", ops.constexpr("hopper.state_layout", *args))
    points = ops.constexpr("hopper.points_layout", warps)
    program.begin(scope, sweep, lambda tail: program.zero_rows(tail, sweep), check_layout=points)
    states = _start_states(scope, body, sweep)
    program.add_outer_stores(scope, sweep, states, sweep.before)
    groups = [_Vectors(scope, body, index) for index in body.vectors]
    carries = *states.values(), *(variable for each in groups for variable in each.loaded.values())
    with chunking.each_chunk(scope, sweep, carries=carries) as (taken, number):
        shared = {node: tile for each in groups for node, tile in each.share(number).items()}
        for each in groups:
            each.load(taken + 1)
        _Tile(scope, body, shared, number).add(states)
    program.add_outer_stores(scope, sweep, states, sweep.after)


def _shape(scope: Scope, body: HopperLoop) -> tuple[Value, ...]:
    """Of a state's tile."""
    return tuple(map(scope.block, sorted((body.across, body.held), key=scope.launch.tiling.dimensions.__getitem__)))


def _start_states(scope: GluonScope, body: HopperLoop, sweep: Sweep) -> program.States:
    """Even a constant gets the layout."""
    states, shape = {}, _shape(scope, body)
    for start in sweep.starts:
        type = Type(element_type(start.target.element), shape, scope.layout)
        value = ops.call(type, "hopper.spread", program.in_state_type(scope, start, start.value), shape, scope.layout)
        states[start.target] = scope.builder.variable(start.target.name, value, spec_line(start.span))
    return states


def _name(scope: Scope, node: Expr) -> str:
    return scope.name(node, node.tensor.name if isinstance(node, Load) else "vector")


class _Vectors:
    """Those along one index, with a row for each step. Their loads are a tile ahead of the steps."""

    def __init__(self, state: GluonScope, body: HopperLoop, index: Index) -> None:
        self._sweep, self._nodes, time = body.sweep, body.vectors[index], body.sweep.time
        self._scope = scope = state.inner()
        scope.launch = replace(state.launch, tiling=replace(state.launch.tiling, dimensions={time: 0, index: 1}))
        sizes = scope.block(time), scope.block(index), constant("WARPS", scope.launch.warps)
        scope.layout = scope.builder.let(f"{index.name.upper()}_LAYOUT", ops.constexpr("hopper.vectors_layout", *sizes))
        tiles.bind_tile(scope, index, state.tile_starts[index], scope(index.hi))
        loads = (each for each in loads_in(*self._nodes) if time in each.axes and each.types == expr.F32)
        first = self._at(ZERO)
        self.loaded = {each: scope.builder.variable(f"{each.tensor.name}_ahead", _load(first, each)) for each in loads}

    def load(self, taken: Value) -> None:
        scope = self._at(taken)
        for load, variable in self.loaded.items():
            scope.builder.assign(variable, _load(scope, load))

    def share(self, number: Value) -> dict[Expr, Value]:
        scope, shared = chunking.with_lanes(self._scope, self._sweep, number), {}
        for load, variable in self.loaded.items():
            scope.define(load, ops.named(load.tensor.name, widened(variable.value, load.tensor.element)))
        for node in self._nodes:
            tile = ops.effect("hopper.share_steps", scope.tensor(node), scope.block(self._sweep.time))
            shared[node] = scope.builder.define(f"{_name(scope, node)}_steps", tile)
        return shared

    def _at(self, taken: Value) -> Scope:
        """After so many tiles, which may be all of them."""
        scope, sweep = self._scope, self._sweep
        number = ops.maximum(program.tile_count(scope, sweep) - 1 - taken, 0) if sweep.is_reversed else taken
        return chunking.with_lanes(scope, sweep, number)


def _load(scope: Scope, load: Load) -> Value:
    absent = ops.cast(0.0, element_type(load.tensor.element))
    return ops.choose(presence(load.tensor), memory.load_as_stored(scope, load), absent)


class _Tile:
    """Of steps, whose vectors are in shared memory."""

    def __init__(self, scope: GluonScope, body: HopperLoop, vectors: dict[Expr, Value], number: Value) -> None:
        self._scope, self._body, self._vectors, self._builder = scope, body, vectors, scope.builder
        self._first, end = chunking.bounds(scope, body.sweep, number)
        self._count = scope.builder.let("count", ops.cast(end - self._first, I32))

    def add(self, states: program.States) -> None:
        sweep, shape, layout = self._body.sweep, _shape(self._scope, self._body), self._scope.layout
        kept = {} if sweep.replay is None else self._replay(sweep.replay.sweep)

        def recall(scope: Scope, at: Value) -> None:
            for place, buffer in kept.items():
                type = Type(element_type(place.tensor.element), shape, layout)
                scope.define(place, ops.named("recalled", ops.read(type, ".load", _row(buffer, at), layout)))

        self._add_steps(sweep, states, recall)

    def _replay(self, again: Sweep) -> dict[Load, Value]:
        """Keeps the states before each step in shared memory. Gives those buffers, by their places in scratch."""
        resuming, steps = self._scope.inner(), self._scope.block(again.time)
        resuming.bind(again.time, self._first)
        states = _start_states(resuming, self._body, again)
        kept = {
            keeping.destination: self._builder.define(
                keeping.target.name, ops.effect("hopper.allocate_steps", state, steps)
            )
            for keeping, state in zip(again.during, states.values(), strict=True)
        }

        def keep(scope: Scope, at: Value) -> None:
            for buffer, state in zip(kept.values(), states.values(), strict=True):
                scope.builder.call(".store", _row(buffer, at), state)

        self._add_steps(replace(again, during=()), states, keep)
        return kept

    def _add_steps(self, sweep: Sweep, states: program.States, prepare: Callable[[Scope, Value], None]) -> None:
        """Several are unrolled, so that one need not wait for the sums of the one before."""
        builder, count, unrolled = self._builder, self._count, constant("UNROLLED", self._body.unrolled)

        def add_step(taken: Value) -> None:
            at = ops.named("at", count - 1 - taken if sweep.is_reversed else taken)
            prepare(scope := self._at(at), at)
            take_step(scope, sweep, states)

        whole = builder.let("whole", count // unrolled * unrolled)
        with (
            builder.loop("group", 0, whole, unrolled, carries=states.values()) as group,
            builder.loop("step", unrolled, carries=states.values(), unroll=True) as step,
        ):
            add_step(group + step)
        with builder.only_if(unrolled > 1), builder.loop("step", whole, count, carries=states.values()) as step:
            add_step(step)

    def _at(self, step: Value) -> Scope:
        scope, time = self._scope.inner(), self._body.sweep.time
        scope.bind(time, ops.named(time.name, ops.cast(self._first + step, INT)))
        for index, nodes in self._body.vectors.items():
            for node in nodes:
                type = Type(F32, scope.shape(node.axes & {index}), scope.layout)
                args = self._vectors[node], step, scope.launch.tiling.dimensions[index], scope.layout
                scope.define(node, ops.named(_name(scope, node), ops.read(type, "hopper.load_step", *args)))
        return scope


def _row(buffer: Value, at: Value) -> Value:
    return ops.call(Type(), ".index", buffer, at)
