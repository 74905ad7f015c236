"""Makes the sweep of one recurrence.

An equation that reads a state at the step in hand, or at its last, is written by the sweep. Any other reads scratch
that the sweep leaves: a readout if it can, the last step, or else every step.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from kdsl.analysis.contraction import is_matmul
from kdsl.schedules.nest.hazards import conflicts
from kdsl.schedules.scan import readouts
from kdsl.schedules.scan.alignment import aligned, apart_from
from kdsl.schedules.scan.checkpoints import Checkpoints, checkpoints_of
from kdsl.schedules.scan.history import Histories
from kdsl.schedules.scan.sweep import Carried, Replay, Sweep, suits_registers
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ZERO, Expr, Index, Load, Reduce, Selection, Tensor, reducers_in
from kdsl.semantics.kernel import Equation, expressions_of, map_equation
from kdsl.semantics.states import Recurrence, State, state_of, state_reads
from kdsl.transforms.normalise import Transform
from kdsl.transforms.online import to_two_passes
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import fills_segments, segments_of
from kdsl.transforms.selection import to_nth

Phase = Literal["before", "during", "after"]
_Rule = Callable[[Expr], Expr | None]
_PHASES: tuple[Phase, ...] = ("before", "during", "after")


def phase_of(value: Expr, recurrence: Recurrence, grid: tuple[Index, ...]) -> Phase | None:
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


def is_heavy(reducer: Reduce) -> bool:
    """A matmul is better off on the tensor cores, and a selection done once. A range that varies cannot be held."""
    is_apart = (is_matmul(reducer) or isinstance(reducer, Selection)) and not state_reads(reducer)
    return is_apart or not all(each.is_rectangular for each in reducer.indices)


class Cutter:
    """`replayed` are states that run the other way, and that the sweep can read at the step in hand too."""

    def __init__(
        self,
        recurrence: Recurrence,
        equations: Equations,
        normalise: Transform,
        rewriter: Rewriter,
        replayed: Checkpoints | None = None,
        whole: Equations = (),
    ) -> None:
        """`whole` is the kernel before any cut. What an earlier sweep took from it may still bound the time."""
        self._normalise, self._rewriter, self._replayed = normalise, rewriter, replayed
        self._recurrence, self._is_large = recurrence, readouts.is_large(recurrence)
        self._indices = {index for state in recurrence.states for index in state.indices}
        equations = aligned(equations, self._visible, rewriter)
        own = {each.destination: each for each in equations if each.target in recurrence.states}
        self._others = tuple(each for each in equations if each.target not in recurrence.states)
        self._inputs, self._results = (Histories(recurrence.time, equations + whole, rewriter) for _ in range(2))
        groups = (tuple(own[each.destination] for each in group) for group in (recurrence.starts, recurrence.steps))
        self._recurrence = Recurrence(*(self._top_down(group, self._hoisted) for group in groups))
        self._grid, self._shared = self._visible.independent, set[Index]()

    @property
    def own(self) -> Equations:
        return self._recurrence.starts + self._recurrence.steps

    @property
    def inputs(self) -> list[Equations]:
        """The stages that run ahead of the sweep."""
        return [(each,) for each in self._inputs.stores.values()]

    @property
    def _visible(self) -> Recurrence:
        return self._recurrence + self._replayed.recurrence if self._replayed else self._recurrence

    def cut(self) -> tuple[Sweep, Equations]:
        """With the equations that are left."""
        if self._is_large:
            self._others = self._rewriter.apply(self._others, lambda node: readouts.nested(node, self._visible))
            self._hold_what_readouts_sum()
            self._others = self._top_down(self._others, self._from_running_sum)
        elif not (time := self._recurrence.time).has_static_range:  # a later launch could not split a ragged sum
            self._others = self._rewriter.apply(self._others, lambda node: readouts.split(node, self._visible, {time}))
            self._others = self._top_down(self._others, self._from_running_sum)
        fused, rest = self._divided(self._from_scratch)
        return self._sweep((*fused, *self._results.stores.values())), rest

    def cut_to_checkpoints(self) -> tuple[Checkpoints, Sweep, Equations]:
        """Leaves the reads of the step in hand to the sweep that runs the states again."""
        rest = self._top_down(self._others, self._unless_at_hand)
        checkpoints = checkpoints_of(self._recurrence, self._rewriter)
        return checkpoints, self._sweep((*checkpoints.saving, *self._results.stores.values())), rest

    def _divided(self, rule: _Rule) -> tuple[Equations, Equations]:
        """The equations that the sweep writes, and the others with the rule applied."""
        kept = set(filter(self._can_write, dict.fromkeys(each.target for each in self._others)))
        rest = tuple(each for each in self._others if each.target not in kept)
        return tuple(each for each in self._others if each.target in kept), self._top_down(rest, rule)

    def _unless_at_hand(self, node: Expr) -> Expr | None:
        """From scratch, for a read of any other step than the one in hand."""
        if not isinstance(node, Load) or node.tensor not in self._recurrence.states:
            return None
        return self._from_scratch(node) if state_of(node).lag(node, self._recurrence.time) is None else None

    def _hoisted(self, node: Expr) -> Expr | None:
        if not isinstance(node, Reduce) or state_reads(node):
            return None
        time = self._recurrence.time
        is_start = self._is_large and node.reach == self._indices - {time}  # its tile would be larger still
        is_shared = not self._is_large and time in node.axes and node.reach < self._indices  # each tile would repeat it
        if (is_start or is_shared or any(map(is_heavy, reducers_in(node)))) and self._inputs.can_store(node):
            return self._inputs.stored(node, self._rewriter.let_name(node) or "input")
        return None

    def _hold_what_readouts_sum(self) -> None:
        """If they sum along several indices, programs still share out one, and add up their sums atomically."""
        visible, summed = self._visible, set[Index]()
        for node in filter(visible.reads_in, reducers_in(*expressions_of(self._others))):
            is_innermost = not any(map(visible.reads_in, reducers_in(*node.children)))
            own, _ = readouts.at_own_indices(node, visible, self._rewriter)
            if is_innermost and visible.time in own.axes and own.reach <= self._indices:
                summed.update(set(node.indices) - visible.time.reach)
        if len(summed) > 1 and self._replayed:
            self._shared = set(
                [each for each in visible.states[0].indices if each in summed and each in self._grid][:1]
            )
        self._grid = tuple(each for each in self._grid if each not in summed - self._shared)

    def _from_running_sum(self, node: Expr) -> Expr | None:
        if not isinstance(node, Reduce) or not readouts.is_sum_over_time(node, self._recurrence):
            return None
        if self._phase_at(node.reach.union(node.indices), node.predicate, node.body) != "during":
            return None
        running = readouts.as_running_sum(node, self._recurrence, self._rewriter)
        self._recurrence += running
        return running.states[0].at(running.states[0].last_time)

    def _phase_at(self, indices: frozenset[Index], *parts: Expr) -> Phase | None:
        """When the sweep can work these out at every point of the indices."""
        visible, reads = self._visible, state_reads(*parts)
        phases = {phase_of(each, visible, self._grid) for each in parts if visible.reads_in(each)}
        if len(phases) != 1 or any(map(is_heavy, reducers_in(*parts))) or not all(map(self._can_read, reads)):
            return None
        (phase,) = phases
        fits = set(self._grid) <= indices <= self._indices and (visible.time in indices) == (phase == "during")
        return phase if fits else None

    def _can_read(self, read: Load) -> bool:
        state = state_of(read)
        is_recalled = state.lag(read, state.time) == 1 or read.subscripts == state.indices
        return state in self._recurrence.states or (state in self._visible.states and is_recalled)

    def _phase_of(self, equation: Equation) -> Phase | None:
        return self._phase_at(frozenset(equation.indices), *equation.expressions)

    def _can_write(self, target: Tensor) -> bool:
        """A tensor's equations stay together. An `inout` may overwrite only what the same program has read by then."""
        writers = tuple(each for each in self._others if each.target == target)
        if isinstance(target, State) or any(each.accumulates or self._phase_of(each) is None for each in writers):
            return False
        starts = self._recurrence.starts
        for read, shared in conflicts((*starts, *self._visible.steps, *self._others), writers, self._rewriter.prover):
            is_last = all(self._phase_of(each) == "after" for each in writers) and read.equation in writers
            if not (read.equation in starts or is_last) or not shared.issuperset(self._grid):
                return False
        return True

    def _from_scratch(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self._visible.states:
            state, read = state_of(node), node.map_children(self._replacer(self._from_scratch))
            assert isinstance(read, Load)
            # Among packed rows, the step in hand needs no place for the start, and so no segment in its subscript.
            is_packed = segments_of(state.time) is not None and state.lag(read, state.time) is not None
            if state in self._recurrence.states and not is_packed:
                return self._results.read_back(read)
            step = state.previous if state.lag(read, state.time) else state.at(state.time)
            return state.with_elements_of(read, self._results.stored(step, f"{state.name}_steps"))
        if not isinstance(node, Reduce) or not self._needs(node):
            return None
        return self._left_in_scratch(node)

    def _left_in_scratch(self, node: Expr) -> Expr | None:
        own, back = readouts.at_own_indices(node, self._visible, self._rewriter)
        stored = self._readout(own) if self._results.can_store(own) else None
        return stored and self._rewriter.substitute(stored, back)

    def _needs(self, *parts: Expr) -> bool:
        return bool(self._visible.reads_in(*parts))

    def _element_for(self, readout: Expr) -> Element | None:
        """Of its scratch, if it may be rounded."""
        return None

    def _readout(self, node: Expr) -> Load | None:
        name = self._rewriter.let_name(node) or "readout"
        if self._phase_at(node.reach, node):
            return self._results.stored(node, name, self._element_for(node))
        if not isinstance(node, Reduce) or node.kind != "sum" or node.types != F32:
            return None
        if (held := tuple(each for each in node.indices if each not in self._shared)) == node.indices:
            return None
        term = replace(node, indices=held) if held else build.select(node.predicate, node.body, ZERO)
        is_ready = self._phase_at(node.reach | self._shared, term) == "during"
        return self._results.added_up(node, term, tuple(self._shared), name) if is_ready else None

    def _sweep(self, stores: Equations) -> Sweep:
        recurrence, rewriter, replayed = self._recurrence, self._rewriter, self._replayed
        phases = [tuple(each for each in stores if self._phase_of(each) == phase) for phase in _PHASES]
        assert sum(map(len, phases)) == len(stores)
        groups = [recurrence.starts, recurrence.steps, *phases]
        if replayed is not None:
            groups = [rewriter.apply(each, lambda node: replayed.recall(node, rewriter)) for each in groups]
            groups += [replayed.resumed, replayed.recurrence.steps, replayed.keeping]
        equations = tuple(map(self._carrying, (each for group in groups for each in group)))
        equations = self._normalise(apart_from((*self._grid, recurrence.time), equations, rewriter), rewriter)
        remaining = iter(rewriter.apply(to_nth(equations, rewriter), _for_a_tile))
        starts, steps, before, during, after, *again = (tuple(next(remaining) for _ in group) for group in groups)
        now = dict(zip(recurrence.steps[0].indices, steps[0].indices, strict=True))
        grid, segments = tuple(map(now.__getitem__, self._grid)), segments_of(now[recurrence.time])
        tailed = tuple(each for each in during if segments and fills_segments(each, segments, equations))
        replay = None
        if replayed is not None:
            replay = Replay(Sweep(again[0], again[1], (), again[2], (), grid, None, ()), replayed.bits)
        return Sweep(starts, steps, before, during, after, grid, segments, tailed, replay)

    def _carrying(self, equation: Equation) -> Equation:
        time = self._recurrence.time

        def carried(node: Expr) -> Expr:
            if not isinstance(node, Load) or not isinstance(state := node.tensor, State):
                return node
            subscripts = list(node.subscripts)
            subscripts[state.axis], lag = (time, state.lag(node, time) or 0) if time in equation.indices else (ZERO, 0)
            return Carried(state, tuple(subscripts), lag)

        return self._rewriter.apply((equation,), carried)[0]

    def _replacer(self, rule: _Rule) -> Callable[[Expr], Expr]:
        """Replaces the outermost nodes for which the rule has an answer."""

        @functools.cache
        def visit(node: Expr) -> Expr:
            return node if node.is_static else rule(node) or self._rewriter.moved(node, node.map_children(visit))

        return visit

    def _top_down(self, equations: Equations, rule: _Rule) -> Equations:
        visit = self._replacer(rule)
        return tuple(map_equation(each, visit) for each in equations)


def _for_a_tile(node: Expr) -> Expr:
    is_held = isinstance(node, Reduce) and all(each.is_rectangular for each in node.indices)
    return to_two_passes(node) if is_held else node
