"""States, and the recurrences that they form.

A state is a tensor that no caller sees. Two of a kernel's equations write it: its start, one step outside the range of
its time index, and its step. A read of it is a load.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kdsl.diagnostics import Span
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Load, Op, Reduce, Tensor, axes_in_order, substitute, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.polynomial import polynomial


@dataclass(frozen=True)
class State(Tensor):
    """Its subscripts run over the ranges of `indices`. `shape` has their ends, or 1 where the host knows none."""

    indices: tuple[Index, ...] = ()
    axis: int = 0  # of the time index
    direction: int = 1  # -1 if it runs in reverse
    implicit: int = 0  # how many leading subscripts the spec leaves to be bound where the state is read

    __hash__ = Tensor.__hash__

    @staticmethod
    def over(
        name: str, element: Element, indices: tuple[Index, ...], axis: int, direction: int, implicit: int = 0
    ) -> State:
        shape = tuple(each.hi if each.hi.is_static else ONE for each in indices)
        return State(name, element, shape, "state", indices=indices, axis=axis, direction=direction, implicit=implicit)

    @property
    def time(self) -> Index:
        return self.indices[self.axis]

    @property
    def start_time(self) -> Expr:
        return self.time.lo - 1 if self.direction > 0 else self.time.hi

    @property
    def last_time(self) -> Expr:
        return self.time.hi - 1 if self.direction > 0 else self.time.lo

    @property
    def previous(self) -> Load:
        """The same element, a step earlier."""
        return self.at(self.time - 1 if self.direction > 0 else self.time + 1)

    def at(self, time: Expr) -> Load:
        return Load(self, (*self.indices[: self.axis], time, *self.indices[self.axis + 1 :]))

    def as_read(self, node: Expr, read: Load) -> Expr:
        """An expression of the state's indices, at a read's subscripts."""
        pairs = zip(self.indices, read.subscripts, strict=True)
        return substitute(node, {index: at for index, at in pairs if index is not at})

    def with_elements_of(self, read: Load, node: Expr) -> Expr:
        """As `as_read`, but the time stays as it is. So do its bounds, whichever sequence is read."""
        pairs = zip(self.indices, read.subscripts, strict=True)
        return substitute(node, {**{index: at for index, at in pairs if index is not at}, self.time: self.time})

    def is_read_at(self, time: Expr, read: Load) -> bool:
        """Whether a read is of the step `time`, which may use the state's other indices."""
        return polynomial(read.subscripts[self.axis]) == polynomial(self.as_read(time, read))

    def lag(self, read: Load, time: Index) -> int | None:
        """0 if the read is of the step `time`, 1 if it is of the one before, and otherwise None."""
        gap = (polynomial(time) - polynomial(read.subscripts[self.axis])) * self.direction
        return int(gap.offset) if not gap.atoms and gap.offset in (0, 1) else None

    def equations(self, start: Expr, step: Expr, span: Span) -> tuple[Equation, Equation]:
        domain = axes_in_order(*self.indices)
        others = tuple(each for each in domain if each is not self.time)
        first = Equation(self, self.at(self.start_time).subscripts, start, others, TRUE, False, span)
        return first, Equation(self, self.indices, step, domain, TRUE, False, span)


def state_of(access: Load) -> State:
    assert isinstance(access.tensor, State)
    return access.tensor


def state_reads(*roots: Expr) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load) and isinstance(node.tensor, State)]


def extents_of(access: Load) -> list[tuple[Expr, Expr]]:
    """For each dimension, the subscript's distance from the first element, and the number of elements."""
    state = access.tensor
    if not isinstance(state, State):
        return list(zip(access.subscripts, state.shape, strict=True))
    found = []
    for index, subscript in zip(state.indices, access.subscripts, strict=True):
        lo, hi = (state.as_read(bound, access) for bound in (index.lo, index.hi))
        if index is not state.time:
            found.append((subscript - lo, hi - lo))
        elif any(state.is_read_at(each, access) for each in (state.start_time, state.last_time)):
            found.append((ZERO, ONE))  # even an empty range has these two
        else:
            steps = hi - lo if (hi - lo).is_static else Op("maximum", (hi - lo, ZERO))  # a loaded end may be too low
            found.append((subscript - lo + int(state.direction > 0), steps + 1))
    return found


@dataclass(frozen=True)
class Recurrence:
    """States that step together. Each step comes after those whose current values it reads."""

    starts: tuple[Equation, ...]
    steps: tuple[Equation, ...]

    @cached_property
    def states(self) -> tuple[State, ...]:
        return tuple(state_of(each.destination) for each in self.steps)

    @property
    def time(self) -> Index:
        return self.states[0].time

    @property
    def direction(self) -> int:
        return self.states[0].direction

    def __add__(self, later: Recurrence) -> Recurrence:
        return Recurrence(self.starts + later.starts, self.steps + later.steps)

    def reads_in(self, *roots: Expr) -> list[Load]:
        return [each for each in state_reads(*roots) if each.tensor in self.states]

    @cached_property
    def independent(self) -> tuple[Index, ...]:
        """The subscripts along which no element reads another."""
        shared = set.intersection(*(set(each.indices) for each in self.states)) - {self.time}
        values = [each.value for each in self.steps]
        for read in self.reads_in(*values):
            shared -= {own for own, at in zip(state_of(read).indices, read.subscripts, strict=True) if own is not at}
        for node in walk(*values):
            if isinstance(node, Reduce) and self.reads_in(node):
                shared -= set(node.indices)
        return tuple(each for each in self.steps[0].indices if each in shared)


def recurrences_in(equations: Sequence[Equation]) -> list[Recurrence]:
    """The smallest sets of states that need one another. Each comes after those that it reads."""
    steps: dict[Tensor, Equation] = {each.target: each for each in equations if is_step(each)}
    starts = {each.target: each for each in equations if each.target in steps and not is_step(each)}
    needs = {state: read_states([starts[state], step]) for state, step in steps.items()}
    found = []
    for group in components(needs):
        order = (state for each in components(current_reads([steps[each] for each in group])) for state in each)
        found.append(Recurrence(*zip(*((starts[each], steps[each]) for each in order), strict=True)))
    return found


def is_step(equation: Equation) -> bool:
    return isinstance(equation.target, State) and equation.subscripts == equation.target.indices


def read_states(equations: Iterable[Equation]) -> list[Tensor]:
    return list(dict.fromkeys(each.tensor for each in state_reads(*expressions_of(equations))))


def current_reads(steps: Sequence[Equation]) -> dict[Tensor, list[Tensor]]:
    """For each of these states, those of them that its step reads at its own time."""
    found: dict[Tensor, list[Tensor]] = {each.target: [] for each in steps}
    for step in steps:
        reads = (each for each in state_reads(step.value) if each.tensor in found)
        time = state_of(step.destination).time
        found[step.target] += [each.tensor for each in reads if state_of(each).lag(each, time) == 0]
    return found


def components(needs: Mapping[Tensor, Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
    """The strongly connected components of a graph, each after those that it needs."""
    reached = {node: set(descend([node], needs.__getitem__)) for node in needs}
    groups = dict.fromkeys(tuple(other for other in needs if reached[other] == reached[node]) for node in needs)
    return sorted(groups, key=lambda group: len(reached[group[0]]))
