"""The state that reducers carry through a loop."""

from kdsl.emit import steps
from kdsl.emit.operators import ATOM
from kdsl.emit.scopes import Scopes
from kdsl.emit.values import Values
from kdsl.semantics import reducers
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
        self._exponentials = {each: self._start_exponentials(each) for each in started if self._is_plain(each)}
        their_maxima = set(map(reducers.maximum_of, self._exponentials))
        self._others = [each for each in started if each not in self._exponentials and each not in their_maxima]
        for reducer in self._others:
            if reducer.kind == "sum_of_exp":
                self._start_softmax(reducers.maximum_of(reducer))
        for reducer in self._others:
            if reducer not in self._softmaxes:
                self._start(reducer)

    def __contains__(self, reducer: Reduce) -> bool:
        return reducer in self._started

    def update(self, reducer: Reduce) -> None:
        values, scope = self._values, self._scopes.current
        mask = values.reducer_mask(reducer).text
        if reducer in self._exponentials:
            score = values.text(reducer.body).text
            scope.add(steps.UpdateExponentials(self._exponentials[reducer], mask, score), values.span_of(reducer))
        if reducer not in self._others:
            return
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
        for reducer, state in self._exponentials.items():
            self._scopes.current.add(steps.FinishExponentials(state))
            self._values.define(reducer, state.total)
            self._values.define(reducers.maximum_of(reducer), state.peak)
        for reducer in self._others:
            if reducer in self._states:
                self._scopes.current.add(steps.Finish(self._states[reducer]))
            result = self._states[reducer].result if reducer in self._states else self._softmaxes[reducer].peak
            self._values.define(reducer, result)

    def _is_plain(self, reducer: Reduce) -> bool:
        """Whether it sums unweighted exponentials along memory, and no other sum shares its maximum."""
        if reducer.kind != "sum_of_exp" or reducer.value is not reducers.UNWEIGHTED:
            return False
        peaks = [reducers.maximum_of(each) for each in self._started if each.kind == "sum_of_exp"]
        return peaks.count(reducers.maximum_of(reducer)) == 1 and self._values.tiles.runs_along_memory(reducer)

    def _start_exponentials(self, reducer: Reduce) -> steps.Exponentials:
        values, (index,) = self._values, reducer.indices
        peaks, total = values.tiles.peaks(index), self._scopes.name(values.name_for(reducer))
        totals = f"{values.tiles.block(index)} if {peaks} == 1 else {peaks}"
        state = steps.Exponentials(
            **{role: self._scopes.name(role) for role in ("peaks", "totals", "score", "peak")},
            total=total,
            peaks_shape=values.tiles.shape(reducer.reach, last=peaks),
            totals_shape=values.tiles.shape(reducer.reach, last=totals),
        )
        self._scopes.current.add(steps.StartExponentials(state))
        return state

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
