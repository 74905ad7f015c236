"""Evaluates states, one step after another, at just those values of their independent indices that are read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kdsl.reference.approx import Approx, as_float, greatest, total, unknown_where
from kdsl.reference.arithmetic import select
from kdsl.reference.binding import Binding
from kdsl.reference.drift import Drift, Rounding
from kdsl.semantics.expr import F32, ZERO, Expr, Index, Load, Reduce
from kdsl.semantics.states import Recurrence, State, extents_of, recurrences_in, state_of

if TYPE_CHECKING:
    from kdsl.reference.frames import Frame

_REPLICA = Index("replica", ZERO, ZERO, tag=-1)
_FEW_ELEMENTS = 2**14  # of one step, below which a sample would save nothing
_LONGEST_CHECKED = 2**16  # steps, after which a fault is reported even if nothing reads it
_MOST_KEPT = 2**24  # elements of all the steps

Coordinates = dict[Index, Tensor]  # each sorted


@dataclass(frozen=True)
class _Run:
    """A state's elements have a dimension for each index but its time, in the order of `_layout`."""

    coordinates: Coordinates
    steps: Tensor | None  # those that are kept, where the start is 0, or None for all
    history: dict[State, Approx]  # with the steps along a new first dimension

    def covers(self, coordinates: Coordinates, steps: Tensor) -> bool:
        pairs = [(each, self.coordinates[index]) for index, each in coordinates.items()]
        pairs += [] if self.steps is None else [(steps, self.steps)]
        return all(bool(torch.isin(wanted, kept).all()) for wanted, kept in pairs)


@dataclass
class _Running:
    coordinates: Coordinates
    drift: Drift
    values: dict[tuple[State, int | None], Approx]  # each state's replicas, by their lag
    frame: Frame | None = None  # of the step in hand. A reducer has one of its own.


class States:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._recurrences = {state: each for each in recurrences_in(binding.kernel.equations) for state in each.states}
        self._runs: dict[Recurrence, _Run] = {}
        self._running: dict[Recurrence, _Running] = {}

    def recurrence_of(self, read: Load) -> Recurrence:
        return self._recurrences[state_of(read)]

    def rounding_in(self, total: Reduce) -> Rounding | None:
        """If it sums the elements of a state that dots may round, outside that state's own step."""
        if not self._recurrences:
            return None
        terms = self._binding.nodes(total.body, below=lambda node: () if isinstance(node, Reduce) else node.children)
        reads = (each for each in terms if isinstance(each, Load) and isinstance(each.tensor, State))
        summed = (each for each in reads if not each.axes.isdisjoint(total.indices))
        recurrences = {state_of(each): self.recurrence_of(each) for each in summed}
        settled = ((state, each) for state, each in recurrences.items() if each not in self._running)
        return max(
            filter(None, (Drift(each, self._binding).rounding_of(state) for state, each in settled)), default=None
        )

    def read(self, frame: Frame, node: Load, live: Tensor | None) -> Approx:
        state, recurrence = state_of(node), self.recurrence_of(node)
        subscripts = dict(zip(state.indices, (frame.value(each, live) for each in node.subscripts), strict=True))
        if recurrence in self._running:
            running = self._running[recurrence]
            coordinates, source = running.coordinates, running.values[state, state.lag(node, state.time)]
            source = source if frame is running.frame else running.drift.in_a_sum(state, source)
            outer, inner = [], [frame.indices[_REPLICA]]
        else:
            step = self._step_number(frame, node, live)
            run = self._run_for(frame, recurrence, subscripts, step)
            coordinates, source = run.coordinates, run.history[state]
            place = step.clamp(max=len(source.value) - 1) if run.steps is None else _place(run.steps, step)
            outer, inner = [place], []
        places = (_place(coordinates[index], subscripts[index].value) for index in _layout(recurrence, state))
        at = (*outer, *places, *inner)
        found = source.map(lambda part: part.expand(source.value.shape)[at])
        doubt = total(*(each.error for each in subscripts.values()))
        error = total(found.error, None if doubt is None else unknown_where(doubt > 0))
        faults = (*(each.fault for each in subscripts.values()), *_range_faults(frame, node, live))
        return Approx(found.value, error, greatest(found.fault, *faults))

    def _step_number(self, frame: Frame, read: Load, live: Tensor | None) -> Tensor:
        state = state_of(read)
        time, start = read.subscripts[state.axis], state.as_read(state.start_time, read)
        return (frame.value(time - start, live).value * state.direction).clamp(min=0)

    def _run_for(self, frame: Frame, recurrence: Recurrence, subscripts: dict[Index, Approx], step: Tensor) -> _Run:
        whole = {index: self._all_of(index) for each in recurrence.states for index in _layout(recurrence, each)}
        wanted = {}
        if math.prod(map(len, whole.values())) > _FEW_ELEMENTS:
            for index in recurrence.independent:
                wanted[index] = whole[index][_place(whole[index], subscripts[index].value.unique())].unique()
        steps, run = step.unique(), self._runs.get(recurrence)
        if run is None or not run.covers(wanted, steps):
            root = type(frame)(frame.context)
            run = self._runs[recurrence] = self._run(root, recurrence, whole | wanted, steps)
        return run

    def _all_of(self, index: Index) -> Tensor:
        """An empty range gets one point, which only a faulty read can reach."""
        lo, hi = self._binding.static(index.lo), self._binding.static(index.hi)
        return torch.arange(lo, max(hi, lo + 1), device=self._binding.device)

    def _run(self, root: Frame, recurrence: Recurrence, coordinates: Coordinates, wanted: Tensor) -> _Run:
        drift, time = Drift(recurrence, self._binding), recurrence.time
        replicas = {_REPLICA: torch.arange(drift.replicas, device=self._binding.device)}
        frame = _bound(root, replicas | {index: coordinates[index] for index in recurrence.independent})
        first, length = frame.value(recurrence.states[0].start_time), frame.value(time.hi - time.lo)
        lengths = length.value if length.fault is None else torch.where(length.fault > 0, 0, length.value)
        longest = max(int(lengths.max()), 0)
        # Another recurrence would come back for each of its steps.
        keeps_all = bool(self._running) or longest * math.prod(map(len, coordinates.values())) <= _MOST_KEPT
        steps = None if keeps_all else wanted.clamp(max=longest).unique()
        kept = None if steps is None else set(steps.tolist())

        running = _Running(coordinates, drift, {})
        values = running.values

        def evaluated(value: Expr, state: State, at: Frame, live: Tensor | None) -> Approx:
            own = (index for index in reversed(_layout(recurrence, state)) if index not in recurrence.independent)
            inner = running.frame = _bound(at, {index: coordinates[index] for index in own})
            result = inner.value(value, live)
            result = as_float(result) if state.element.value_types == F32 else result
            return result.map(lambda part: part.expand(inner.shape))

        starts = zip(recurrence.states, recurrence.starts, strict=True)
        values |= {
            (state, 0): drift.started(evaluated(each.value, state, frame, None).with_faults(length.fault))
            for state, each in starts
        }
        history: dict[State, list[Approx]] = {state: [] for state in recurrence.states}
        self._running[recurrence] = running
        try:
            for number in range(1 + (longest if kept is None else max(kept))):
                is_active = lengths >= number
                # The time adds no dimension, since it has one value for each of the independent indices'.
                at = frame.alongside({time: first.value + number * recurrence.direction})
                values |= {(state, 1): values[state, 0] for state in recurrence.states}
                for state, step in zip(recurrence.states, recurrence.steps, strict=True) if number else ():
                    before = values[state, 1]
                    now = drift.disturbed(state, evaluated(step.value, state, at, is_active), before)
                    values[state, 0] = now if is_active.all() else select(Approx(is_active), now, before)
                for state in recurrence.states if kept is None or number in kept else ():
                    history[state].append(drift.settled(state, values[state, 0]))
                if number == _LONGEST_CHECKED:  # a wild bound could loop for hours
                    frame.context.faults.raise_if_any(values[recurrence.states[-1], 0].fault)
        finally:
            del self._running[recurrence]
        return _Run(coordinates, steps, {state: _stacked(each) for state, each in history.items()})


def _layout(recurrence: Recurrence, state: State) -> list[Index]:
    """As a frame has them, with the last that it binds first."""
    own = (each for each in state.indices if each is not state.time and each not in recurrence.independent)
    return [*recurrence.independent, *own][::-1]


def _bound(frame: Frame, coordinates: Coordinates) -> Frame:
    for index, values in coordinates.items():
        frame = frame.bind({index: frame.along_new_dimension(values)}, len(values))
    return frame


def _place(kept: Tensor, wanted: Tensor) -> Tensor:
    return torch.searchsorted(kept, wanted.contiguous()).clamp(max=len(kept) - 1)


def _range_faults(frame: Frame, read: Load, live: Tensor | None) -> list[Tensor | None]:
    found = []
    for dimension, extent in enumerate(extents_of(read)):
        offset, size, subscript = (frame.value(each, live).value for each in (*extent, read.subscripts[dimension]))
        found.append(frame.context.faults.outside_state(read, dimension, (offset < 0) | (offset >= size), subscript))
    return found


def _stacked(steps: list[Approx]) -> Approx:
    def stack(parts: list[Tensor | None]) -> Tensor | None:
        known = next((each for each in parts if each is not None), None)
        if known is None:
            return None
        return torch.stack([(known.new_zeros(()) if each is None else each).expand(shape) for each in parts])

    shape = steps[0].value.shape
    values = torch.stack([each.value for each in steps])
    return Approx(values, stack([each.error for each in steps]), stack([each.fault for each in steps]))
