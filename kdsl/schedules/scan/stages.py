"""Cuts a kernel with states into sweeps and ordinary stages, one recurrence after another."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import cast

from kdsl.schedules.nest.fusion import outermost_reducers
from kdsl.schedules.plan import Scratch
from kdsl.schedules.scan import readouts
from kdsl.schedules.scan.checkpoints import has_bounded_length
from kdsl.schedules.scan.cuts import Cutter, phase_of
from kdsl.schedules.scan.history import Histories
from kdsl.schedules.scan.linear import need
from kdsl.schedules.scan.matrix_cuts import ColumnCutter, RowCutter, Saved, matrix_to_save
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Expr, Index, Load, Tensor, rewrite
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.states import Recurrence, State, is_step, read_states, recurrences_in, state_of
from kdsl.transforms.normalise import Transform
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class Stages:
    earlier: tuple[Sweep | Equations, ...]  # in order
    rest: Equations  # for the launches after the last sweep

    @property
    def sweeps(self) -> list[Sweep]:
        return [each for each in self.earlier if isinstance(each, Sweep)]

    @property
    def main(self) -> Sweep:
        """The one that starts from checkpoints, or else the last."""
        return next((each for each in self.sweeps if each.resumes), self.sweeps[-1])

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        """What one stage leaves for another."""
        stores = (store for each in self.earlier for store in (each.equations if isinstance(each, Sweep) else each))
        zeroed = {each.target: each.accumulates for each in stores if each.target.role == "scratch"}
        return tuple(Scratch(*each) for each in zeroed.items())


def stages_of(equations: Equations, normalise: Transform, rewriter: Rewriter, in_checkpoints: bool = False) -> Stages:
    """`normalise` readies a sweep's values for lowering. The other stages' equations are left as they were given."""
    stages, pending = _first_stages(equations, rewriter)
    while recurrences := recurrences_in(pending):
        first = _next(recurrences, ())
        assert first is not None
        cutter = Cutter(first, pending, normalise, rewriter, whole=equations)
        if in_checkpoints and _runs_back_over(first, _next(recurrences, first.states), pending):
            checkpoints, sweep, pending = cutter.cut_to_checkpoints()
            stages += [*cutter.inputs, sweep]
            second = _next(recurrences_in((*cutter.own, *pending)), first.states)
            assert second is not None
            cutter = Cutter(second, pending, normalise, rewriter, checkpoints)
        sweep, pending = cutter.cut()
        stages += [*cutter.inputs, sweep]
    return Stages(tuple(stages), pending)


def stages_in_chunks(equations: Equations, normalise: Transform, rewriter: Rewriter) -> Stages:
    """With checkpoints for a matrix that is summed along its rows, and for one that runs back over it."""
    stages, pending = _first_stages(equations, rewriter)
    saved: list[Saved] = []
    while True:
        known = [each.recurrence for each in saved]
        found = recurrences_in((*(own for each in known for own in each.starts + each.steps), *pending))
        waiting = [each for each in found if all(each.states != other.states for other in known)]
        first, partners = _next(waiting, ()), [each for each in waiting if len(known) == 1 and _mirrors(known[0], each)]
        if saved and (first is None or not partners):
            cutter: Cutter = RowCutter(saved, pending, normalise, rewriter)
            (sweep, pending), saved = cutter.cut(), []
        elif first is None:
            return Stages(tuple(stages), pending)
        elif (not saved or first in partners) and (matrix := matrix_to_save(first, pending, normalise, rewriter)):
            cutter = ColumnCutter(first, pending, normalise, rewriter)
            state, pending = cutter.saved(matrix)
            need(all(each.chunking[:3] == state.chunking[:3] for each in saved))
            sweep, saved = state.sweep, [*saved, state]
        else:
            cutter = Cutter(first, pending, normalise, rewriter)
            sweep, pending = cutter.cut()
        stages += [*cutter.inputs, sweep]


def _first_stages(equations: Equations, rewriter: Rewriter) -> tuple[list[Sweep | Equations], Equations]:
    bounds, pending = _with_bounds_in_scratch(equations, rewriter)
    return [(each,) for each in bounds], readouts.with_state_for_each_reader(pending, rewriter)


def _with_bounds_in_scratch(equations: Equations, rewriter: Rewriter) -> tuple[Equations, Equations]:
    """A loop's bounds are scalars, so their reducers are worked out ahead. Gives those stores, and the rest."""
    stores, loads = list[Equation](), dict[Expr, Expr]()
    for step in filter(is_step, equations):
        time = state_of(step.destination).time
        scratch = Histories(time, (step,), rewriter)
        loads |= {
            each: scratch.stored(each, "length") for each in outermost_reducers(*time.children) if each not in loads
        }
        stores += scratch.stores.values()

    def moved(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, State):
            return tensor
        return replace(tensor, indices=tuple(cast(Index, rewrite(each, loads.get)) for each in tensor.indices))

    def rule(old: Expr, new: Expr) -> Expr:
        return loads.get(old) or (replace(new, tensor=moved(new.tensor)) if isinstance(new, Load) else new)

    rewritten = rewriter.rewrite(equations, rule) if loads else equations
    return tuple(stores), tuple(replace(each, target=moved(each.target)) for each in rewritten)


def _next(recurrences: list[Recurrence], done: Collection[State]) -> Recurrence | None:
    """The next to run, with those that can step beside it and lose no parallelism by that.

    The smallest goes first, so that what reads two of them takes the smaller one from scratch.
    """
    waiting = [each for each in recurrences if each.states[0] not in done]
    ready = (each for each in waiting if set(read_states(each.starts + each.steps)) <= {*each.states, *done})
    first = min(ready, key=lambda each: max(len(state.indices) for state in each.states), default=None)
    for other in [each for each in waiting if each is not first]:
        if first is not None and _can_join(first, other, done):
            first = first + other
    return first


def _can_join(first: Recurrence, other: Recurrence, done: Collection[State]) -> bool:
    both = first + other
    is_ready = set(read_states(other.steps)) <= {*both.states, *done} and not read_states(other.starts)
    return is_ready and other.direction == first.direction and _can_step_in(first, other)


def _can_step_in(first: Recurrence, later: Recurrence) -> bool:
    """Whether the states have the same indices, and the later ones read the others only at the step in hand."""
    both = first + later
    is_alike = _have_one_domain(both) and set(first.independent) == set(later.independent) == set(both.independent)
    return is_alike and all(phase_of(each.value, both, both.independent) == "during" for each in later.steps)


def _have_one_domain(recurrence: Recurrence) -> bool:
    return len({(each.time, frozenset(each.indices)) for each in recurrence.states}) == 1


def _mirrors(first: Recurrence, second: Recurrence) -> bool:
    return first.direction != second.direction and _have_one_domain(first + second)


def _runs_back_over(first: Recurrence, second: Recurrence | None, equations: Equations) -> bool:
    """Whether the second goes the other way, and is read together with a first that is too large to keep."""
    if second is None or second.direction == first.direction or not _can_step_in(first, second):
        return False
    current = (
        e for e in first.reads_in(*expressions_of(first.steps + second.steps)) if state_of(e).lag(e, first.time) == 0
    )
    is_shared = any(first.reads_in(*each.expressions) and second.reads_in(*each.expressions) for each in equations)
    is_plain = all(each.subscripts == state_of(each).indices for each in current)
    return is_shared and is_plain and readouts.is_large(first) and has_bounded_length(first)
