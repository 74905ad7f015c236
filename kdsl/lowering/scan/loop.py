"""Sweeps that take one step at a time, with their states in registers or in scratch."""

from collections.abc import Iterable

from kdsl.ir.values import Value
from kdsl.lowering.nest import add_block
from kdsl.lowering.scan import program
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.nest.loops import build_nest
from kdsl.schedules.plan import Launch
from kdsl.schedules.scan.bodies import Loop, Stepwise
from kdsl.schedules.scan.sweep import Sweep


def lower_loop(scope: Scope, body: Loop) -> None:
    sweep = body.sweep
    program.begin(scope, sweep, lambda tail: program.zero_rows(tail, sweep))
    states = program.start_states(scope, sweep)
    program.add_outer_stores(scope, sweep, states, sweep.before)
    add_steps(scope, sweep, states, program.stages(sweep))
    program.add_outer_stores(scope, sweep, states, sweep.after)


def add_steps(scope: Scope, sweep: Sweep, states: program.States, depth: Value | None) -> None:
    with program.each_step(scope, sweep, states, depth) as inner:
        for step in sweep.steps:
            program.carry(inner, sweep, step, 1, states[step.target].value)
        results = []
        for step in sweep.steps:
            value = program.state_value(inner, sweep, step)
            results.append(scope.builder.define(f"{step.target.name}_next", value, spec_line(step.span)))
            program.carry(inner, sweep, step, 0, results[-1])
        program.add_stores(inner, sweep.during)
        for step, result in zip(sweep.steps, results, strict=True):
            scope.builder.assign(states[step.target], result)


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
