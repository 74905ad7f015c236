"""The state that reducers carry through a loop."""

from kdsl.emit import steps
from kdsl.emit.operators import ATOM
from kdsl.emit.scopes import Scopes
from kdsl.emit.values import Values
from kdsl.schedules import reducers
from kdsl.semantics.expr import F32, Reduce
from kdsl.semantics.printing import call


class Accumulators:
    """For the reducers that one loop starts and finishes."""

    def __init__(self, started: tuple[Reduce, ...], values: Values, scopes: Scopes) -> None:
        self._values = values
        self._scopes = scopes
        self._started = started
        self._softmaxes: dict[Reduce, steps.Softmax] = {}
        self._states: dict[Reduce, steps.Accumulator] = {}
        self._advanced: set[Reduce] = set()
        for reducer in started:
            if reducer.kind == "sum_of_exp":
                self._start_softmax(reducers.maximum_of(reducer))
        for reducer in started:
            if reducer not in self._softmaxes:
                self._start(reducer)

    def __contains__(self, reducer: Reduce) -> bool:
        return reducer in self._started

    def update(self, reducer: Reduce) -> None:
        values, scope = self._values, self._scopes.current
        mask = values.reducer_mask(reducer).text
        peak = reducers.maximum_of(reducer) if reducer.kind in ("max", "sum_of_exp") else reducer
        if peak in self._softmaxes and peak not in self._advanced:
            self._advanced.add(peak)
            score = values.text(reducer.body).text
            scope.add(steps.UpdateSoftmax(self._softmaxes[peak], mask, score), values.span_of(reducer))
        if reducer not in self._states:
            return
        state = self._states[reducer]
        if reducer.value is None:
            update = steps.Update(state, mask, values.masked_body(reducer).text)
        elif reducer.kind == "sum_of_exp":
            weight = "" if reducer.value is reducers.UNWEIGHTED else values.variable(reducer.value).at_least(ATOM)
            update = steps.Update(state, mask, weight, softmax=self._softmaxes[peak])
        else:
            body = (
                call("tl.cast", values.text(reducer.body), state.best_dtype)
                if reducer.body.types != F32
                else values.tensor(reducer.body)
            )
            update = steps.Update(state, mask, values.text(reducer.value).text, body.text)
        scope.add(update, values.span_of(reducer))

    def finish(self) -> None:
        for reducer in self._started:
            if reducer in self._states:
                self._scopes.current.add(steps.Finish(self._states[reducer]))
            result = self._states[reducer].result if reducer in self._states else self._softmaxes[reducer].peak
            self._values.define(reducer, result)

    def _start_softmax(self, peak: Reduce) -> None:
        if peak not in self._softmaxes:
            names = {role: self._scopes.name(role) for role in ("peak", "score", "rescale", "weight")}
            shape, dimensions = self._values.tiles.shape(peak.reach), self._values.tiles.reduced_dimensions(peak)
            self._softmaxes[peak] = steps.Softmax(**names, shape=shape, dimensions=dimensions)
            self._scopes.current.add(steps.StartSoftmax(self._softmaxes[peak]))

    def _start(self, reducer: Reduce) -> None:
        values = self._values
        result = self._scopes.name(values.name_for(reducer))
        tracks_best = reducer.kind == "first_at_max"
        self._states[reducer] = steps.Accumulator(
            kind=reducer.kind,
            name=self._scopes.name(f"{result}_acc"),
            result=result,
            shape=values.tiles.shape(reducer.reach.union(reducer.indices)),
            dtype=values.dtype(reducer),
            identity=values.identity(reducer),
            dimensions=values.tiles.reduced_dimensions(reducer),
            best=self._scopes.name("best") if tracks_best else "",
            best_dtype=values.dtype(reducer.body) if tracks_best else "",
        )
        self._scopes.current.add(steps.Start(self._states[reducer]))
