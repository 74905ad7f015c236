"""A sweep: one pass along a time index, with its states and the equations that are written on the way."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kdsl.schedules.scan.history import most_steps
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ZERO, Expr, Index, Load, Select, conjuncts, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.printing import show_domain
from kdsl.semantics.states import State, state_of
from kdsl.transforms.rewriter import Equations
from kdsl.transforms.segments import Segments


class Carried(Load):
    """A state as its own sweep reads it: now, or with a `lag` of 1 a step earlier. Its time says nothing more."""

    lag: int


class Replay(NamedTuple):
    """States that run the other way. Each chunk of their steps is run again, into scratch, just before it is read."""

    sweep: "Sweep"  # its starts have the time, which is to be a chunk's first
    bits: Expr  # of a chunk's length


class Chunking(NamedTuple):
    """Of a matrix state that has a checkpoint for each chunk."""

    chunk: Index  # counts a sequence's chunks
    rows: Index
    columns: Index
    element: Element  # of the dots' operands


@dataclass(frozen=True, eq=False)
class Sweep:
    starts: Equations
    steps: Equations  # each after those whose current values it reads
    before: Equations  # these read the starts
    during: Equations
    after: Equations  # these read the last step
    grid: tuple[Index, ...]  # along which no value needs another, so that programs may share them out
    segments: Segments | None
    tailed: Equations  # those of `during` whose rows past the last segment are to be zeroed
    replay: Replay | None = None
    chunking: Chunking | None = None
    saving: Equations = ()  # as each chunk starts

    @cached_property
    def states(self) -> tuple[State, ...]:
        return tuple(state_of(each.destination) for each in self.steps)

    @property
    def time(self) -> Index:
        time = self.steps[0].subscripts[self.states[0].axis]
        assert isinstance(time, Index)
        return time

    @property
    def is_reversed(self) -> bool:
        return self.states[0].direction < 0

    @property
    def resumes(self) -> bool:
        """Whether each chunk starts from checkpoints that earlier sweeps have saved."""
        return self.chunking is not None and not self.saving

    @property
    def stores(self) -> Equations:
        return (*self.before, *self.during, *self.after)

    @property
    def each_step(self) -> Equations:
        """What is worked out once for each step."""
        return (*self.steps, *self.during, *(self.replay.sweep.steps if self.replay else ()))

    @property
    def recalled(self) -> tuple[Load, ...]:
        """The places in scratch of the states that are run again, before the step in hand."""
        return tuple(each.destination for each in self.replay.sweep.during) if self.replay else ()

    @property
    def equations(self) -> Equations:
        replayed = self.replay.sweep.equations if self.replay else ()
        return (*self.starts, *self.steps, *self.stores, *self.saving, *replayed)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk(*expressions_of(self.equations)))

    @cached_property
    def inner(self) -> tuple[Index, ...]:
        """The indices that each program goes through at each step."""
        outer = (*self.grid, self.time, self.chunking and self.chunking.chunk)
        return tuple(each for each in self.nodes if isinstance(each, Index) and each not in outer)

    @property
    def most_steps(self) -> Expr | None:
        return most_steps(self.time, self.steps)

    @property
    def needed_if(self) -> tuple[Expr, ...]:
        """Conditions on a sequence without which no step changes a state or writes. Its bounds may then be junk."""
        guards = [set(conjuncts(each.predicate)) for each in self.during]
        for step in self.steps:
            holds = isinstance(step.value, Select) and step.value.otherwise is Carried(step.target, step.subscripts, 1)
            guards.append(set(conjuncts(step.value.children[0]) if holds else ()))
        shared = set.intersection(*guards)
        return tuple(each for each in self.nodes if each in shared and each.reach <= self.time.reach - {self.time})

    def elements(self, step: Equation) -> tuple[Index, ...]:
        """The indices of a state but for its time."""
        return tuple(each for each in step.subscripts if isinstance(each, Index) and each is not self.time)

    def step_of(self, read: Load) -> Equation:
        return next(each for each in self.equations if each.target == read.tensor and self.time in each.indices)

    def describe(self, manner: str) -> Iterator[str]:
        names = ", ".join(each.name for each in self.states)
        yield f"launch over {', '.join(each.name for each in self.grid) or 'one program'}"
        yield f"  {'backwards' if self.is_reversed else 'forwards'} along {show_domain((self.time,))}: {names} {manner}"
        if self.replay is not None:
            again = ", ".join(each.name for each in self.replay.sweep.states)
            yield f"  before each chunk, run {again} again from a checkpoint"
        times = "at the start", "before each chunk", "at each step", "at the end"
        for when, stores in zip(times, (self.before, self.saving, self.during, self.after), strict=True):
            yield from (f"  {when}, write {name}" for name in dict.fromkeys(each.target.name for each in stores))


def carried_in(*roots: Expr) -> list[Carried]:
    return [node for node in walk(*roots) if isinstance(node, Carried)]


def outer_read(step: Equation) -> Carried:
    """A state as it stands between two loops over its steps."""
    subscripts = list(step.subscripts)
    subscripts[state_of(step.destination).axis] = ZERO
    return Carried(step.target, tuple(subscripts), 0)


def moved_subscripts(own: tuple[Expr, ...], read: Load) -> dict[Index, Expr]:
    """The indices of a state, other than its time, for which a read has something else."""
    axis, pairs = state_of(read).axis, enumerate(zip(own, read.subscripts, strict=True))
    return {index: at for place, (index, at) in pairs if isinstance(index, Index) and index is not at and place != axis}


def is_permutation(own: tuple[Expr, ...], read: Load) -> bool:
    """Whether a read only puts other indices, with the same ranges, in the places of the state's own."""
    moved = moved_subscripts(own, read)
    is_whole = all(isinstance(at, Index) and at.children == index.children for index, at in moved.items())
    return is_whole and len(set(read.subscripts)) == len(read.subscripts)


def suits_registers(own: tuple[Expr, ...], read: Load, outer: tuple[Index, ...]) -> bool:
    """Whether a tile gives the read by a transpose, or a gather along one dimension. It lacks the `outer` indices."""
    moved = moved_subscripts(own, read)
    is_transpose = is_permutation(own, read) and set(moved.values()).isdisjoint(outer)
    return moved.keys().isdisjoint(outer) and (is_transpose or len(moved) == 1)
