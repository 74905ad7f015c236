"""The adjoint of a recurrence, which is a recurrence in the other direction.

At step `t` it holds the adjoint of the forward state as that step found it, so all its operands are those of step `t`.
"""

from collections.abc import Iterator, Sequence

from kdsl.gradients.adjoints import ReversePass
from kdsl.gradients.algebra import NOTHING
from kdsl.gradients.forward import Forward
from kdsl.gradients.inversion import Inverter
from kdsl.gradients.terms import Term, guarded, merged
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Load
from kdsl.semantics.kernel import Equation
from kdsl.semantics.states import Recurrence, State, recurrences_in


def adjoint_states(forward: Forward, reverse: ReversePass, inverter: Inverter) -> Iterator[Equation]:
    """Carries the reverse pass through each recurrence, the last first, and gives the states that this takes."""
    for recurrence in reversed(recurrences_in(forward.equations)):
        reverse.run()
        if any(reverse.terms_of(state) for state in recurrence.states):
            yield from _Adjoint(recurrence, forward, reverse, inverter).equations()


class _Adjoint:
    def __init__(self, recurrence: Recurrence, forward: Forward, reverse: ReversePass, inverter: Inverter) -> None:
        self._recurrence, self._forward, self._reverse, self._inverter = recurrence, forward, reverse, inverter

    def equations(self) -> Iterator[Equation]:
        recurrence, reverse, adjoints = self._recurrence, self._reverse, dict[State, State]()
        # A step may read the current value of an earlier state, whose adjoint is whole only once that is counted.
        for state, step in reversed(list(zip(recurrence.states, recurrence.steps, strict=True))):
            if reverse.follows(step):
                name = self._forward.claim(f"d{state.name}")
                adjoints[state] = State.over(name, state.element, state.indices, state.axis, -state.direction)
                for term in (Term(step.indices, (), adjoints[state].previous), *self._of_current_reads(state)):
                    reverse.send(step.value, term)
                reverse.run()
        for state, start in zip(recurrence.states, recurrence.starts, strict=True):
            if (adjoint := adjoints.get(state)) is not None:
                last, earlier = self._of_last_reads(state), self._of_previous_reads(state)
                yield from adjoint.equations(_total(last), _total(earlier), self._forward.span)
                for term in (Term(start.indices, (), adjoint.at(adjoint.last_time)), *self._of_start_reads(state)):
                    reverse.send(start.value, term)

    def _reads(self, state: State, kind: str) -> Iterator[tuple[Load, Term]]:
        return (each for each in self._reverse.terms_of(state) if _kind_of(state, *each) == kind)

    def _of_current_reads(self, state: State) -> Iterator[Term]:
        for read, term in (*self._reads(state, "current"), *self._reads(state, "any")):
            yield self._inverter.onto(state.indices, read.subscripts, term)

    def _of_previous_reads(self, state: State) -> Iterator[Term]:
        for read, term in self._reads(state, "previous"):
            subscripts = list(read.subscripts)
            subscripts[state.axis] = next(each for each in term.indices if state.lag(read, each) == 1)
            yield self._inverter.onto(state.indices, tuple(subscripts), term)

    def _of_last_reads(self, state: State) -> Iterator[Term]:
        return (self._but_for_time(state, *each) for each in self._reads(state, "last"))

    def _of_start_reads(self, state: State) -> Iterator[Term]:
        for read, term in self._reads(state, "any"):
            is_start = build.op("==", read.subscripts[state.axis], state.as_read(state.start_time, read))
            yield self._but_for_time(state, read, term.where(is_start))

    def _but_for_time(self, state: State, read: Load, term: Term) -> Term:
        others = (pair for pair in zip(state.indices, read.subscripts, strict=True) if pair[0] is not state.time)
        pairs = dict(others)
        return self._inverter.onto(tuple(pairs), tuple(pairs.values()), term)


def _kind_of(state: State, read: Load, term: Term) -> str:
    """Which step a read is of: the last, the current or the previous one of an index over all steps, or any."""
    if state.is_read_at(state.last_time, read):
        return "last"
    steps = tuple(state.as_read(bound, read) for bound in state.time.children)
    lags = {state.lag(read, index) for index in term.indices if index.children == steps}
    return "current" if 0 in lags else "previous" if 1 in lags else "any"


def _total(terms: Iterator[Term]) -> Expr:
    joined: Sequence[Term] = merged(terms)
    return guarded(joined[0].guard, joined[0].value) if joined else NOTHING
