"""Sweeps that take one step at a time, with their states in registers or in scratch."""

from collections.abc import Iterable

from kdsl.ir import ops
from kdsl.ir.values import Value, operator
from kdsl.lowering.nest import add_block
from kdsl.lowering.parameters import INT
from kdsl.lowering.scan import program
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.nest.loops import build_nest
from kdsl.schedules.plan import Launch
from kdsl.schedules.scan.bodies import Loop, Stepwise
from kdsl.schedules.scan.sweep import Replay, Sweep, carried_in
from kdsl.semantics.expr import loads_in
from kdsl.semantics.kernel import expressions_of


def lower_loop(scope: Scope, body: Loop) -> None:
    sweep = body.sweep
    program.begin(scope, sweep, lambda tail: program.zero_rows(tail, sweep))
    states = program.start_states(scope, sweep)
    program.add_outer_stores(scope, sweep, states, sweep.before)
    if sweep.replay is None:
        add_steps(scope, sweep, states, program.stages(sweep))
    else:
        _add_replayed_chunks(scope, sweep, sweep.replay, states)
    program.add_outer_stores(scope, sweep, states, sweep.after)


def _add_replayed_chunks(scope: Scope, sweep: Sweep, replay: Replay, states: program.States) -> None:
    """The replayed states' chunks, from their last to their first."""
    (lo, hi), builder, again = program.time_range(scope, sweep), scope.builder, replay.sweep
    length = builder.let("chunk_length", operator("<<", ops.cast(1, INT), scope(replay.bits)))
    count = builder.let("chunks", ops.apply("tl.cdiv", ops.cast(hi - lo, INT), length))
    with builder.loop("chunk", 0, count, carries=states.values()) as chunk:
        taken = builder.let("taken", (count - 1 - chunk) * length)
        if again.is_reversed:
            first, end = ops.maximum(hi - taken - length, lo), hi - taken
        else:
            first, end = lo + taken, ops.minimum(lo + taken + length, hi)
        bounds, resuming = (builder.let("first", first), builder.let("end", end)), scope.inner()
        resuming.bind(sweep.time, bounds[1] - 1 if again.is_reversed else bounds[0])
        add_steps(scope, again, program.start_states(resuming, again), None, bounds)
        builder.call("tl.debug_barrier", comment="The chunk's states are in scratch.")
        add_steps(scope, sweep, states, None, bounds)
        builder.call("tl.debug_barrier", comment="The next chunk may overwrite them.")


def add_steps(
    scope: Scope, sweep: Sweep, states: program.States, depth: Value | None, bounds: program.Bounds | None = None
) -> None:
    with program.each_step(scope, sweep, states, depth, bounds) as inner:
        take_step(inner, sweep, states)


def take_step(scope: Scope, sweep: Sweep, states: program.States) -> None:
    for step, result in zip(sweep.steps, add_step(scope, sweep, states), strict=True):
        scope.builder.assign(states[step.target], result)


def add_step(scope: Scope, sweep: Sweep, states: program.States) -> list[Value]:
    """Makes the stores of the step that is bound, and gives the states after it."""
    for step in sweep.steps:
        program.carry(scope, sweep, step, 1, states[step.target].value)
    # Triton moves no load across the barriers of a sum, so each would be waited for in turn.
    loads = loads_in(*expressions_of((*sweep.steps, *sweep.during)))
    scope.builder.pin(*(scope(each) for each in loads if sweep.time in each.axes and not carried_in(each)))
    results = []
    for step in sweep.steps:
        value = program.state_value(scope, sweep, step)
        results.append(scope.builder.define(f"{step.target.name}_next", value, spec_line(step.span)))
        program.carry(scope, sweep, step, 0, results[-1])
    program.add_stores(scope, sweep.during)
    return results


def lower_stepwise(scope: Scope, body: Stepwise) -> None:
    def zero_tail(tail: Scope) -> None:
        with program.each_step(tail, body.sweep, {}, None) as inner:
            _add_nests(inner, body.tail)

    program.begin(scope, body.sweep, zero_tail)
    _add_nests(scope, body.before)
    with program.each_step(scope, body.sweep, {}, None) as inner:
        _add_nests(inner, body.during)
    _add_nests(scope, body.after)


def _add_nests(scope: Scope, nests: Iterable[Launch]) -> None:
    for nest in nests:
        inner = scope.inner()
        inner.launch = nest
        add_block(inner, build_nest(nest.fusion))
        scope.builder.call(
            "tl.debug_barrier", comment="The program's other threads read this, or overwrite what it read."
        )
