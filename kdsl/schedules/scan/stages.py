"""Cuts a kernel with states into sweeps and ordinary stages.

An equation that reads a state at the step in hand, or at its last, is written by the sweep. Any other reads scratch
that the sweep leaves: a readout if it can, the last step, or else every step.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kdsl.analysis.contraction import is_matmul
from kdsl.schedules.nest.hazards import conflicts
from kdsl.schedules.scan.alignment import aligned, apart_from
from kdsl.schedules.scan.history import Histories
from kdsl.schedules.scan.sweep import Carried, Sweep, suits_registers
from kdsl.semantics.expr import ZERO, Expr, Index, Load, Reduce, Tensor, loads_in, reducers_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.states import Recurrence, State, read_states, recurrences_in, state_of, state_reads
from kdsl.transforms.normalise import Transform
from kdsl.transforms.online import to_two_passes
from kdsl.transforms.rewriter import Equations, Rewriter, map_equation
from kdsl.transforms.segments import fills_segments, segments_of

Phase = Literal["before", "during", "after"]
_PHASES: tuple[Phase, ...] = ("before", "during", "after")


@dataclass(frozen=True)
class Stages:
    earlier: tuple[Sweep | Equations, ...]  # in order
    rest: Equations  # for the launches after the last sweep
    scratch: tuple[Tensor, ...]


def stages_of(equations: Equations, normalise: Transform, rewriter: Rewriter) -> Stages:
    """`normalise` readies a sweep's values for lowering. The other stages' equations are left as they were given."""
    stages: list[Sweep | Equations] = []
    scratch: list[Tensor] = []
    pending = equations
    while recurrences := recurrences_in(pending):
        cutter = _Cutter(_merged(recurrences), pending, rewriter)
        ahead, sweep, pending = cutter.cut(normalise)
        stages += [*((each,) for each in ahead), sweep]
        scratch += dict.fromkeys(each.target for each in (*ahead, *sweep.stores) if each.target.role == "scratch")
    return Stages(tuple(stages), pending, tuple(scratch))


def _merged(recurrences: list[Recurrence]) -> Recurrence:
    """The next to run, with those that can step beside it and lose no parallelism by that.

    The smallest goes first, so that what reads two of them takes the smaller one from scratch.
    """
    ready = (each for each in recurrences if set(read_states(each.starts + each.steps)) <= set(each.states))
    first = min(ready, key=lambda each: max(len(state.indices) for state in each.states))
    for other in [each for each in recurrences if each is not first]:
        both = Recurrence(first.starts + other.starts, first.steps + other.steps)
        is_alike = (other.time, other.direction) == (first.time, first.direction)
        is_alike &= len({frozenset(each.indices) for each in both.states}) == 1
        is_alike &= set(first.independent) == set(other.independent) == set(both.independent)
        is_ready = set(read_states(other.steps)) <= set(both.states) and not read_states(other.starts)
        if (
            is_alike
            and is_ready
            and all(_phase(each.value, both, both.independent) == "during" for each in other.steps)
        ):
            first = both
    return first


def _phase(value: Expr, recurrence: Recurrence, grid: tuple[Index, ...]) -> Phase | None:
    """When a program that has one tile of the grid can work the value out, if it ever can."""
    time, reads = recurrence.time, recurrence.reads_in(value)
    outer = (*grid, time)
    if any(recurrence.reads_in(each) and not set(each.indices).isdisjoint(outer) for each in reducers_in(value)):
        return None
    if not all(suits_registers(state_of(each).indices, each, outer) for each in reads):
        return None
    if all(state_of(each).lag(each, time) is not None for each in reads):
        return "during"
    if all(state_of(each).is_read_at(state_of(each).last_time, each) for each in reads):
        return "after"
    return "before" if all(state_of(each).is_read_at(state_of(each).start_time, each) for each in reads) else None


def _is_heavy(reducer: Reduce) -> bool:
    """A matmul is better off on the tensor cores, and a range that varies cannot be held in a tile."""
    return (is_matmul(reducer) and not state_reads(reducer)) or not all(each.is_rectangular for each in reducer.indices)


class _Cutter:
    def __init__(self, recurrence: Recurrence, equations: Equations, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        equations = aligned(equations, recurrence, rewriter)
        own = tuple(each for each in equations if each.target in recurrence.states)
        self._others = tuple(each for each in equations if each not in own)
        self._inputs, self._results = (Histories(recurrence.time, own + self._others, rewriter) for _ in range(2))
        own = _top_down(own, self._hoisted, rewriter)
        steps = (next(e for e in own if e.destination is each.destination) for each in recurrence.steps)
        starts = (next(e for e in own if e.destination is each.destination) for each in recurrence.starts)
        self._recurrence = Recurrence(tuple(starts), tuple(steps))
        self._indices = {index for state in recurrence.states for index in state.indices}
        self._grid = tuple(each for each in self._recurrence.independent if each not in self._summed_by_readouts())

    def cut(self, normalise: Transform) -> tuple[Equations, Sweep, Equations]:
        """The stores of earlier launches, the sweep, and the equations that are left."""
        targets = dict.fromkeys(each.target for each in self._others)
        kept = {target for target in targets if self._can_write(target)}
        fused = tuple(each for each in self._others if each.target in kept)
        rest = _top_down(tuple(each for each in self._others if each not in fused), self._from_scratch, self._rewriter)
        sweep = self._sweep((*fused, *self._results.stores.values()), normalise)
        return tuple(self._inputs.stores.values()), sweep, rest

    def _hoisted(self, node: Expr) -> Expr | None:
        is_input = isinstance(node, Reduce) and not state_reads(node) and any(map(_is_heavy, reducers_in(node)))
        if is_input and self._inputs.can_store(node):
            return self._inputs.stored(node, self._rewriter.let_name(node) or "input")
        return None

    def _summed_by_readouts(self) -> set[Index]:
        """A state that is larger than its inputs must not be stored, so a program holds what a readout sums over."""
        recurrence, summed = self._recurrence, set[Index]()
        inputs = [each for each in loads_in(*expressions_of(recurrence.steps)) if not isinstance(each.tensor, State)]
        if any(each.reach >= self._indices for each in inputs):
            return summed
        for node in filter(recurrence.reads_in, reducers_in(*expressions_of(self._others))):
            is_innermost = not any(map(recurrence.reads_in, reducers_in(*node.children)))
            if is_innermost and recurrence.time in node.axes and node.reach <= self._indices:
                summed.update(node.indices)
        return summed - recurrence.time.reach

    def _phase_at(self, indices: frozenset[Index], *parts: Expr) -> Phase | None:
        """When the sweep can work these out at every point of the indices."""
        recurrence = self._recurrence
        phases = {_phase(each, recurrence, self._grid) for each in parts if recurrence.reads_in(each)}
        has_other_states = not {each.tensor for each in state_reads(*parts)} <= set(recurrence.states)
        if len(phases) != 1 or has_other_states or any(map(_is_heavy, reducers_in(*parts))):
            return None
        (phase,) = phases
        fits = set(self._grid) <= indices <= self._indices and (recurrence.time in indices) == (phase == "during")
        return phase if fits else None

    def _phase_of(self, equation: Equation) -> Phase | None:
        return self._phase_at(frozenset(equation.indices), *equation.expressions)

    def _can_write(self, target: Tensor) -> bool:
        """A tensor's equations stay together. An `inout` may overwrite only what the same program has read by then."""
        writers = tuple(each for each in self._others if each.target == target)
        if isinstance(target, State) or any(each.accumulates or self._phase_of(each) is None for each in writers):
            return False
        starts, readers = self._recurrence.starts, (*self._recurrence.starts, *self._recurrence.steps, *self._others)
        for read, shared in conflicts(readers, writers, self._rewriter.prover):
            is_last = all(self._phase_of(each) == "after" for each in writers) and read.equation in writers
            if not (read.equation in starts or is_last) or not shared.issuperset(self._grid):
                return False
        return True

    def _from_scratch(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self._recurrence.states:
            return self._results.read_back(node.map_children(self._cut_inside))
        if isinstance(node, Reduce) and self._phase_at(node.reach, node) and self._results.can_store(node):
            return self._results.stored(node, self._rewriter.let_name(node) or "readout")
        return None

    def _cut_inside(self, node: Expr) -> Expr:
        return _replacer(self._from_scratch, self._rewriter)(node)

    def _sweep(self, stores: Equations, normalise: Transform) -> Sweep:
        recurrence, rewriter = self._recurrence, self._rewriter
        phases = {phase: [each for each in stores if self._phase_of(each) == phase] for phase in _PHASES}
        assert sum(map(len, phases.values())) == len(stores)
        groups = [recurrence.starts, recurrence.steps, *phases.values()]
        is_stepping = [False, True, *(phase == "during" for phase in phases)]
        carrying = (self._carrying(tuple(group), flag) for group, flag in zip(groups, is_stepping, strict=True))
        equations = tuple(each for group in carrying for each in group)
        equations = normalise(apart_from((*self._grid, recurrence.time), equations, rewriter), rewriter)
        remaining = iter(rewriter.apply(equations, _for_a_tile))
        starts, steps, before, during, after = (tuple(next(remaining) for _ in group) for group in groups)
        now = dict(zip(recurrence.steps[0].indices, steps[0].indices, strict=True))
        segments = segments_of(now[recurrence.time])
        tailed = tuple(each for each in during if segments and fills_segments(each, segments, equations))
        return Sweep(starts, steps, before, during, after, tuple(map(now.__getitem__, self._grid)), segments, tailed)

    def _carrying(self, equations: Equations, is_stepping: bool) -> Equations:
        time = self._recurrence.time

        def carried(node: Expr) -> Expr:
            if not isinstance(node, Load) or not isinstance(state := node.tensor, State):
                return node
            subscripts = list(node.subscripts)
            subscripts[state.axis] = time if is_stepping else ZERO
            return Carried(state, tuple(subscripts), state.lag(node, time) or 0 if is_stepping else 0)

        return self._rewriter.apply(equations, carried)


def _for_a_tile(node: Expr) -> Expr:
    is_held = isinstance(node, Reduce) and all(each.is_rectangular for each in node.indices)
    return to_two_passes(node) if is_held else node


def _replacer(rule: Callable[[Expr], Expr | None], rewriter: Rewriter) -> Callable[[Expr], Expr]:
    """Replaces the outermost nodes for which the rule has an answer."""

    @functools.cache
    def visit(node: Expr) -> Expr:
        return node if node.is_static else rule(node) or rewriter.moved(node, node.map_children(visit))

    return visit


def _top_down(equations: Equations, rule: Callable[[Expr], Expr | None], rewriter: Rewriter) -> Equations:
    visit = _replacer(rule, rewriter)
    return tuple(map_equation(each, visit) for each in equations)
