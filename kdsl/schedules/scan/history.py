"""Scratch for what a sweep leaves to later launches, or takes from earlier ones."""

from collections.abc import Iterable
from dataclasses import replace

from kdsl.analysis.subscripts import certain_loads, expression_from, linear_in
from kdsl.diagnostics import Span, error
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, Expr, Index, Load, Tensor, axes_in_order, loads_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.reducers import points_in
from kdsl.semantics.states import State, state_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import has_layout, layout, scratch_element

Places = dict[Expr, Expr]  # a buffer's subscripts, each with its size


class Histories:
    """Makes one recurrence's scratch. `equations` are its steps and their readers, whose accesses bound its length."""

    def __init__(self, time: Index, equations: Equations, rewriter: Rewriter) -> None:
        self._time, self._equations, self._rewriter = time, equations, rewriter
        self._span = equations[0].span
        self.stores: dict[Expr, Equation] = {}  # by value

    def can_store(self, value: Expr) -> bool:
        return scratch_element(value) is not None and self._places(axes_in_order(value)) is not None

    def stored(self, value: Expr, name: str, element: Element | None = None) -> Load:
        """The load that gives a value back, at any point of its indices. It is exact unless a type is given."""
        if value not in self.stores:
            indices, element = axes_in_order(value), element or scratch_element(value)
            places = self._places(indices)
            assert places is not None and element is not None
            self.stores[value] = self._equation(name, element, places, value)
        return self.stores[value].destination

    def added_up(self, total: Expr, term: Expr, shared: tuple[Index, ...], name: str) -> Load:
        """As `stored`, for a sum of terms over indices that programs share out."""
        place = self.stored(total, name)
        indices = (*axes_in_order(total), *shared)
        self.stores[total] = replace(self.stores[total], value=term, indices=indices, accumulates=True)
        return place

    def read_back(self, read: Load) -> Expr:
        """Any read of a state: from its last step if that will do, and otherwise from all its steps."""
        state = state_of(read)
        for time, name in ((state.last_time, "last"), (state.start_time, "first")):
            if state.is_read_at(time, read):
                return state.as_read(self._one_step(state.at(time), f"{state.name}_{name}"), read)
        return state.as_read(self._all_steps(state), read)

    def _one_step(self, value: Load, name: str) -> Load:
        state = state_of(value)
        if value not in self.stores:
            places = layout(tuple(each for each in state.indices if each is not state.time), self._rewriter.prover)
            self.stores[value] = self._equation(name, state.element, places, value)
        return self.stores[value].destination

    def _all_steps(self, state: State) -> Load:
        value, start = state.at(state.time), state.at(state.start_time)
        if value not in self.stores:
            if (places := self._rows(state.indices, int(state.direction > 0))) is None:
                message = f"every step of '{state.name}' has to be kept, but no shape bounds how many there are"
                hint = f"let {state.time.name} run to a size, and test its end: for {state.time.name} < N if ..."
                raise error(message, self._span, hint)
            store = self.stores[value] = self._equation(f"{state.name}_steps", state.element, places, value)
            first = tuple(state.as_read(each, start) for each in store.subscripts)
            self.stores[store.destination] = replace(store, subscripts=first, value=start, indices=axes_in_order(start))
        return self.stores[value].destination

    def _equation(self, name: str, element: Element, places: Places, value: Expr) -> Equation:
        target = Tensor(self._rewriter.reserve(name), element, tuple(places.values()), "scratch")
        span: Span = origin.span if (origin := self._rewriter.origins.get(value)) else self._span
        return Equation(target, tuple(places), value, axes_in_order(value), TRUE, False, span)

    def _places(self, indices: tuple[Index, ...]) -> Places | None:
        if has_layout(indices):
            return layout(indices, self._rewriter.prover)
        return self._rows(indices, 0) if all(each.is_rectangular or each is self._time for each in indices) else None

    def _rows(self, indices: Iterable[Index], first: int) -> Places | None:
        """With one row more than the steps of each sequence, whose first step is in row `first`."""
        time, prover = self._time, self._rewriter.prover
        row, batch = time - time.lo + first, None
        if (offsets := offsets_of(time)) is not None and offsets.tensor.splits is not None:
            (batch,), rows = offsets.subscripts, offsets.tensor.splits + offsets.tensor.shape[0]
            row = expression_from(polynomial(offsets + batch + row), widens=False)
        elif (
            most := points_in(time, prover) if time.has_static_range else most_steps(time, self._equations)
        ) is not None:
            rows = most + 1
        else:
            return None
        kept = (each for each in indices if each is not batch)
        return dict((row, rows) if each is time else (each - each.lo, points_in(each, prover)) for each in kept)


def most_steps(time: Index, equations: Equations) -> Expr | None:
    """The time's length, or else the size of a dimension along which every step has an element of its own."""
    if time.has_static_range:
        return build.length(time)
    for equation in (each for each in equations if each.predicate is TRUE and time in each.indices):
        for access in (*certain_loads(equation.value), equation.destination):
            sizes = () if isinstance(access.tensor, State) else access.tensor.shape
            for subscript, size in zip(access.subscripts, sizes, strict=False):
                linear = linear_in(subscript, time)
                if linear and linear[0] in (polynomial(ONE), -polynomial(ONE)) and equation.target.condition is TRUE:
                    return size
    return None


def offsets_of(time: Index) -> Load | None:
    """`cu[b]`, if there are `cu[b + 1] - cu[b]` steps."""
    for load in loads_in(time):
        if load.tensor.splits is None or not isinstance(batch := load.subscripts[0], Index):
            continue
        if polynomial(build.length(time)) == polynomial(Load(load.tensor, (batch + 1,)) - load):
            return load
    return None
