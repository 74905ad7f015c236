"""A state that a sweep in the other direction reads, as a gradient does, is kept only at the start of each chunk.

That sweep runs each chunk again from its checkpoint, into scratch that every chunk of the sequence reuses. Chunks are
about the root of the length, so both buffers are, but those of a narrow state are short.
"""

from dataclasses import dataclass, replace

from kdsl.schedules.scan.history import offsets_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Load, Tensor
from kdsl.semantics.kernel import Equation
from kdsl.semantics.reducers import points_in
from kdsl.semantics.states import Recurrence, State
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import layout

_BITS = (2, 3, 4, 5, 6)  # of a chunk's length
_SHORT_BITS = 4  # whose states leave room in shared memory for several programs


@dataclass(frozen=True)
class Checkpoints:
    recurrence: Recurrence
    bits: Expr
    saving: Equations  # for its own sweep
    keeping: Equations  # for the sweep that runs it again: each state as it is before each step of a chunk

    @property
    def resumed(self) -> Equations:
        """Its starts, from the checkpoint of the step in hand."""
        pairs = zip(self.recurrence.starts, self.saving, strict=True)
        return tuple(replace(start, value=store.destination) for start, store in pairs)

    def recalled(self, read: Load, rewriter: Rewriter) -> Expr:
        """A current value, which must be at the state's own indices, is worked out from the one before."""
        at = self.recurrence.states.index(read.tensor)
        state, step = self.recurrence.states[at], self.recurrence.steps[at]
        if state.lag(read, state.time) == 0:
            return rewriter.apply((step,), lambda node: self.recall(node, rewriter))[0].value
        return state.with_elements_of(read, self.keeping[at].destination)

    def recall(self, node: Expr, rewriter: Rewriter) -> Expr:
        return (
            self.recalled(node, rewriter) if isinstance(node, Load) and node.tensor in self.recurrence.states else node
        )


def has_bounded_length(recurrence: Recurrence) -> bool:
    return recurrence.time.has_static_range or offsets_of(recurrence.time) is not None


def checkpoints_of(recurrence: Recurrence, rewriter: Rewriter) -> Checkpoints:
    time, prover = recurrence.time, rewriter.prover
    first: Expr = ZERO
    sequences: Expr = ONE
    batch = None
    if (offsets := offsets_of(time)) is not None and offsets.tensor.splits is not None:
        (batch,), sequences, steps = offsets.subscripts, offsets.tensor.shape[0] - 1, offsets.tensor.splits
    else:
        steps = points_in(time, prover)
    bits: Expr = Const(_BITS[0])
    # A chunk as long as a state is narrow already makes the checkpoints about as small as an input.
    widths = [points_in(each, prover) for each in recurrence.states[0].indices if each is not time][-2:]
    for each in _BITS[1:]:
        are_wide = [width >= 2**each for width in widths if each > _SHORT_BITS]
        is_long = build.apply(">>", steps, 2 * each - 1) >= sequences
        bits = build.select(build.all_of((is_long, *are_wide)), Const(each), bits)
    if offsets is not None and batch is not None:
        first = build.op(">>", offsets, bits) + batch
    number = time - time.lo if recurrence.direction > 0 else time.hi - 1 - time
    length = build.op("<<", ONE, bits)
    chunk, row = first + build.op(">>", number, bits), build.op("&", number, length - 1)

    def store(state: State, step: Equation, name: str, leading: dict[Expr, Expr], without: Expr | None) -> Equation:
        elements = tuple(each for each in state.indices if each not in (time, without))
        places = leading | layout(elements, prover)
        target = Tensor(rewriter.reserve(f"{state.name}_{name}"), state.element, tuple(places.values()), "scratch")
        return Equation(target, tuple(places), state.previous, step.indices, TRUE, False, step.span)

    pairs = list(zip(recurrence.states, recurrence.steps, strict=True))
    chunks = {chunk: build.op(">>", steps, bits) + sequences}
    saving = (
        replace(store(*each, "checkpoints", chunks, batch), predicate=build.op("==", row, ZERO)) for each in pairs
    )
    return Checkpoints(
        recurrence, bits, tuple(saving), tuple(store(*each, "chunk", {row: length}, None) for each in pairs)
    )
