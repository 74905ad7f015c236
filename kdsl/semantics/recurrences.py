"""Checks `state` lines: finds each state's type, its time index and its direction, and refuses what has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kdsl.diagnostics import Span, SpecError, error
from kdsl.semantics import build
from kdsl.semantics.accesses import reads_of
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import F32, ZERO, Expr, Index, Load, Tensor, axes_in_order, conjuncts
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.printing import show
from kdsl.semantics.states import State, components, current_reads, read_states, state_of, state_reads

Locate = Callable[[Expr, Equation], Span]


class Timing(NamedTuple):
    time: str
    direction: int


@dataclass(frozen=True)
class Form:
    """What a `state` line leaves to be inferred. A read needs it, so the kernel is read again as it becomes known."""

    is_float: bool = False
    implicit: tuple[str, ...] = ()  # the indices that it uses but does not list
    timing: Timing | None = None

    def state(self, name: str, indices: tuple[Index, ...]) -> State:
        time, direction = self.timing or (indices[0].name, 1)
        axis, element = [each.name for each in indices].index(time), Element.fixed("f32" if self.is_float else "i64")
        return State.over(name, element, indices, axis, direction, len(self.implicit))


@dataclass(frozen=True)
class Definition:
    """A `state` line. The step's predicate is that of the blocks around it."""

    step: Equation
    start: Expr

    @property
    def state(self) -> State:
        return state_of(self.step.destination)

    def form(self, before: Form) -> Form:
        values = (self.step.value, self.start)
        if any(ValueType.F32 in each.types and each.types != F32 for each in values):
            message = f"state '{self.state.name}' is a float for some types and an integer for others"
            raise error(message, self.step.span, "cast it: f32(...) or i64(...)")
        listed = {each.name for each in self.state.indices}
        free = (each.name for each in axes_in_order(*self.step.expressions, self.start) if each.name not in listed)
        return Form(before.is_float or any(each.types == F32 for each in values), (*before.implicit, *free))

    def equations(self) -> tuple[Equation, Equation]:
        """Where the predicate fails, the state keeps its previous value. If it fails for every step, that is 0."""
        state, predicate = self.state, self.step.predicate
        typed = build.as_float if state.element.value_types == F32 else build.as_number
        exists = build.all_of(each for each in conjuncts(predicate) if state.time not in each.reach)
        start = build.select(exists, typed(self.start), typed(ZERO))
        return state.equations(start, build.select(predicate, typed(self.step.value), state.previous), self.step.span)


def infer_timings(
    definitions: Sequence[Definition], equations: Sequence[Equation], locate: Locate
) -> dict[str, Timing]:
    by_state: dict[Tensor, Definition] = {each.state: each for each in definitions}
    timings: dict[str, Timing] = {}
    unlinked: list[State] = []
    for group in _groups(definitions):
        reads = [(read, by_state[each].step) for each in group for read in _reads_within(group, by_state[each].step)]
        if reads:
            timings |= dict.fromkeys((each.name for each in group), _timing(group, reads, locate))
        else:
            unlinked += group
    everywhere = state_reads(*expressions_of((*equations, *(each.step for each in definitions))))
    return timings | {each.name: _timing_from_uses(each, everywhere, timings) for each in unlinked}


def check_states(definitions: Sequence[Definition], locate: Locate) -> None:
    """Once every range and timing is known."""
    by_state: dict[Tensor, Definition] = {each.state: each for each in definitions}
    for group in _groups(definitions):
        for state in group:
            _check_ranges(by_state[state], group[0])
            _check_reads(by_state[state], group, locate)
        needs = current_reads([by_state[each].equations()[1] for each in group])
        for circle in (each for each in components(needs) if set(needs[each[0]]).intersection(each)):
            names = " and ".join(f"'{each.name}'" for each in circle)
            hint = f"read one of them a step earlier, as in {show(by_state[circle[0]].state.previous)}"
            raise error(f"the current steps of {names} need each other", by_state[circle[0]].step.span, hint)


def _groups(definitions: Sequence[Definition]) -> list[list[State]]:
    states: dict[Tensor, State] = {each.state: each.state for each in definitions}
    needs: dict[Tensor, list[Tensor]] = {
        each.state: read_states([each.step, replace(each.step, value=each.start)]) for each in definitions
    }
    return [[states[each] for each in group] for group in components(needs)]


def _reads_within(group: Sequence[State], step: Equation) -> list[Load]:
    return [each for each in state_reads(step.predicate, step.value) if each.tensor in group]


def _offset(read: Load, name: str) -> int | None:
    """How far the read's subscript is from the index of this name, in that index's own place."""
    subscript = polynomial(read.subscripts[[each.name for each in state_of(read).indices].index(name)])
    gaps = (subscript - polynomial(atom) for atom in subscript.atoms if isinstance(atom, Index) and atom.name == name)
    return next((int(gap.offset) for gap in gaps if not gap.atoms), None)


def _timing(group: Sequence[State], reads: Sequence[tuple[Load, Equation]], locate: Locate) -> Timing:
    shared = [i.name for i in group[0].indices if all(i.name in (j.name for j in each.indices) for each in group)]
    if not shared:
        names = " and ".join(f"'{each.name}'" for each in group)
        raise error(f"{names} read each other, but share no index", reads[0][1].span, "step them along one index")

    def misfits(timing: Timing) -> list[tuple[Load, Equation]]:
        def fits(read: Load, step: Equation) -> bool:
            offset = _offset(read, timing.time)
            return offset == -timing.direction or (offset == 0 and read.tensor != step.target)

        return [each for each in reads if not fits(*each)]

    # An index that a condition tests, as in `s[t - 1, d - 1] if d > 0`, is kept in range and needs no start.
    guards = (
        guard for _, step in reads for access in reads_of(step) if access.tensor in group for guard in access.guards
    )
    tested = {index.name for guard in guards for index in guard.axes}

    def rank(timing: Timing) -> tuple[bool, int, bool]:
        offsets = [_offset(read, timing.time) for read, _ in reads]
        return all(each == 0 for each in offsets), len(misfits(timing)), timing.time in tested

    best = min((Timing(name, direction) for direction in (1, -1) for name in shared), key=rank)
    for read, step in misfits(best):
        raise _illegal_read(read, step, best, locate)
    return best


def _illegal_read(read: Load, step: Equation, timing: Timing, locate: Locate) -> SpecError:
    name, time, offset = step.target.name, timing.time, _offset(read, timing.time)
    hint = f"a step may read {time} - 1 throughout, or {time} + 1 to run in reverse"
    if offset == 0:
        message = f"state '{name}' reads its own current step"
    elif offset == timing.direction:
        message = f"state '{name}' reads both the step before and the step after"
    else:
        message = f"state '{name}' reads {show(read)}, which is not one step away along {time}"
        hint += "; keep an older value in a second state"
    return error(message, locate(read, step), hint)


def _timing_from_uses(state: State, reads: Sequence[Load], known: dict[str, Timing]) -> Timing:
    """For a state that no step of its own reads. The timing then says only where its start lies."""
    names = [each.name for each in state.indices]
    offsets = ((name, _offset(read, name)) for read in reads if read.tensor == state for name in names)
    shifted = [Timing(name, -offset) for name, offset in offsets if offset in (1, -1)]
    varying = [Timing(each.name, 1) for each in state.indices if not each.is_rectangular]
    return [*shifted, *(each for each in known.values() if each.time in names), *varying, Timing(names[-1], 1)][0]


def _check_ranges(definition: Definition, first: State) -> None:
    state, span, time = definition.state, definition.step.span, definition.state.time
    if time is not first.time:
        message = f"'{state.name}' and '{first.name}' read each other, but '{time.name}' has two ranges"
        raise error(message, span, "put both in one for")
    for index in (each for each in state.indices if each is not time and not each.is_rectangular):
        message = f"the range of '{index.name}' varies, but state '{state.name}' steps along '{time.name}'"
        raise error(message, span, f"give {index.name} a fixed range, and test it in the step")
    if time in definition.start.reach:
        message = f"the start of '{state.name}' uses '{time.name}', along which it steps"
        raise error(message, span, f"the start is one value for all of {time.name}; use a bound of its range")


def _check_reads(definition: Definition, group: Sequence[State], locate: Locate) -> None:
    step, time = definition.step, definition.state.time
    for read in (each for each in state_reads(definition.start) if each.tensor in group):
        message = f"the start of '{step.target.name}' reads '{read.tensor.name}', which needs it"
        raise error(message, locate(read, step), "start from an argument, or from a state that ends before this one")
    for access in (each for each in reads_of(step) if each.tensor in group):
        read, state = access.load, state_of(access.load)
        moved = [own for own, at in zip(state.indices, read.subscripts, strict=True) if own is not at]
        for index in (each for each in state.indices if each in time.reach):
            is_elsewhere = state.lag(read, time) is None if index is time else index in moved
            if is_elsewhere or index in access.inner:
                message = f"state '{step.target.name}' reads {show(read)} at another '{index.name}' than its own"
                hint = f"it sets the range of '{time.name}'" if index is not time else "a step reads only its neighbour"
                raise error(message, locate(read, step), hint)
