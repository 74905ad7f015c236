"""Scratch with a place for each chunk of each sequence."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.schedules.scan.history import Places, most_steps, offsets_of
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load
from kdsl.semantics.formula import Formula, cdiv, maximum
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Equations
from kdsl.transforms.scratch import layout


@dataclass(frozen=True)
class Slots:
    """They count the chunks, through all the segments if there are any, as `kl.find_segment` does."""

    index: Index
    first: Expr  # a sequence's own
    offsets: Load | None  # where a segment starts
    outer: tuple[Index, ...]  # the other indices that tell sequences apart

    @property
    def exist(self) -> Formula:
        return TRUE if self.offsets is None else self.offsets.tensor.shape[0] > 1

    def places(self, chunk: Expr, prover: Prover) -> Places:
        return {self.first + chunk: self.index.hi, **layout(self.outer, prover)}


def has_slots(time: Index, steps: Equations) -> bool:
    """Whether shapes bound the number of chunks."""
    return offsets_of(time) is not None or most_steps(time, steps) is not None


def slots_of(sweep: Sweep, outer: Iterable[Index], length: Formula) -> Slots:
    """In chunks of so many steps."""
    offsets = offsets_of(sweep.time)
    if offsets is None or offsets.tensor.splits is None:
        assert sweep.most_steps is not None
        return Slots(Index("slot", ZERO, cdiv(maximum(sweep.most_steps, 0), length)), ZERO, None, tuple(outer))
    (batch,), segments = offsets.subscripts, offsets.tensor.shape[0] - 1
    slot = Index("slot", ZERO, offsets.tensor.splits // length + segments)
    return Slots(slot, offsets // length + batch, offsets, tuple(each for each in outer if each is not batch))
