"""Cuts a matrix state that is read along both of its indices, as a gradient reads it and its adjoint.

Its sweep writes the sums down its columns, and saves the state as each chunk starts. With those sums known, no row
needs another. So one more launch takes all the chunks at once, and works out the sums along the rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kdsl.schedules.plan import knob_for
from kdsl.schedules.scan import readouts
from kdsl.schedules.scan.cuts import Cutter, Phase, is_heavy, phase_of
from kdsl.schedules.scan.linear import need
from kdsl.schedules.scan.matrix import F32_ELEMENT, Matrix, matrix_of
from kdsl.schedules.scan.slots import has_slots, slots_of
from kdsl.schedules.scan.sweep import Chunking, Sweep, outer_read
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import F32, TRUE, ZERO, Expr, Index, Op, Reduce, Tensor, Term, loads_in, reducers_in
from kdsl.semantics.formula import Substitution, equal, type_name, where
from kdsl.semantics.kernel import Equation
from kdsl.semantics.states import Recurrence, state_reads
from kdsl.transforms.normalise import Transform
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import layout


class Saved(NamedTuple):
    """A state whose sweep has been cut."""

    recurrence: Recurrence  # with its steps' sums loaded from scratch
    sweep: Sweep
    chunking: Chunking


def stored_type(operands: Element) -> tuple[Element, Substitution]:
    """For the states and sums in scratch, with the term that gives it. They may outgrow f16, so that gets f32."""
    if "f16" not in operands.choices or operands.is_fixed:
        return F32_ELEMENT if "f16" in operands.choices else operands, {}
    element = Element(f"{operands.name}_OR_F32", ("f32", "bf16"))
    return element, {Term(element.name, ValueType.CHOICE): where(equal(type_name(operands), "bf16"), "bf16", "f32")}


def matrix_to_save(
    recurrence: Recurrence, equations: Equations, normalise: Transform, rewriter: Rewriter
) -> Matrix | None:
    """The step alone as a matrix, if something sums it along its rows."""
    if not readouts.is_large(recurrence) or not has_slots(recurrence.time, recurrence.steps):
        return None
    alone, _ = Cutter(recurrence, recurrence.starts + recurrence.steps, normalise, rewriter).cut()
    if (matrix := matrix_of(alone, rewriter)) is None:
        return None
    sums = reducers_in(*(each.value for each in equations))
    place = alone.states[0].indices.index(matrix.columns)
    along_rows = (read.subscripts[place] in each.indices for each in sums for read in recurrence.reads_in(each))
    return matrix if any(along_rows) else None


class _MatrixCutter(Cutter):
    _chunking: Chunking

    def _nest_sums(self) -> None:
        """With the matrix's own indices inside."""
        own = {self._chunking.rows, self._chunking.columns}
        self._others = self._rewriter.apply(self._others, lambda node: readouts.split(node, self._recurrence, own))

    def _sweep(self, stores: Equations) -> Sweep:
        need(all(map(self._phase_of, stores)))
        sweep = super()._sweep(stores)
        need(has_slots(sweep.time, sweep.steps))
        return sweep

    def _element_for(self, readout: Expr) -> Element | None:
        is_vector = not readout.axes.isdisjoint((self._chunking.rows, self._chunking.columns))
        return stored_type(self._chunking.element)[0] if is_vector and readout.types == F32 else None


class ColumnCutter(_MatrixCutter):
    """Makes the state's own sweep."""

    def saved(self, matrix: Matrix) -> tuple[Saved, Equations]:
        time, rows = self._recurrence.time, matrix.rows
        chunk = Index("chunk", ZERO, time.hi - time.lo)
        self._chunking = Chunking(chunk, rows, matrix.columns, matrix.element)
        self._grid = tuple(each for each in self._grid if each is not rows)
        self._nest_sums()
        fused, rest = self._divided(self._down_a_column)
        known = replace(self._recurrence, steps=self._top_down(self._recurrence.steps, self._down_a_column))
        sweep = self._sweep((*fused, *self._results.stores.values()))
        sweep = replace(sweep, saving=(self._saving(sweep),), chunking=self._chunking)
        return Saved(known, sweep, self._chunking), rest

    def _down_a_column(self, node: Expr) -> Expr | None:
        """With what is added to it, as the delta rule's value is, which spares its readers a load."""
        _, rows, columns, _ = self._chunking
        is_sum = isinstance(node, Reduce) and node.indices == (rows,)
        is_offset = isinstance(node, Op) and node.op in ("+", "-") and columns in node.axes and rows not in node.axes
        if (is_sum or is_offset) and self._needs(node):
            return self._left_in_scratch(node)
        return self._unless_at_hand(node)

    def _saving(self, sweep: Sweep) -> Equation:
        (step,), (chunk, rows, columns, operands), prover = sweep.steps, self._chunking, self._rewriter.prover
        outer = (each for each in sweep.elements(step) if each not in (rows, columns))
        slots = slots_of(sweep, outer, knob_for("tile", sweep.time.name))
        places = slots.places(chunk, prover) | layout((columns, rows), prover)
        name = self._rewriter.reserve(f"{step.target.name}_checkpoints")
        target = Tensor(name, stored_type(operands)[0], tuple(places.values()), "scratch")
        indices = (*sweep.elements(step), chunk)
        return Equation(target, tuple(places), outer_read(step), indices, TRUE, False, step.span)


class RowCutter(_MatrixCutter):
    """Makes the sweep that starts each chunk from the checkpoints of one state, or of two."""

    def __init__(self, saved: Sequence[Saved], equations: Equations, normalise: Transform, rewriter: Rewriter) -> None:
        first, *others = (each.recurrence for each in saved)
        both = sum(others, first)
        super().__init__(both, (*both.starts, *both.steps, *equations), normalise, rewriter)
        self._saved, self._chunking = saved, saved[0].chunking
        if any(each.chunking.element != self._chunking.element for each in saved):
            self._chunking = self._chunking._replace(element=F32_ELEMENT)
        self._grid = tuple(each for each in self._grid if each not in (self._chunking.rows, self._chunking.columns))
        self._column_sums = {store.target for each in saved for store in each.sweep.during}

    def cut(self) -> tuple[Sweep, Equations]:
        self._nest_sums()
        fused, rest = self._divided(self._from_scratch)
        sweep = self._sweep((*fused, *self._results.stores.values()))
        checkpoints = (each.sweep.saving[0].destination for each in self._saved)
        starts = tuple(replace(start, value=load) for start, load in zip(sweep.starts, checkpoints, strict=True))
        return replace(sweep, starts=starts, chunking=self._chunking), rest

    def _needs(self, *parts: Expr) -> bool:
        """The sums down the columns are at hand too, so whatever sums those is worked out here."""
        return any(each.tensor in (*self._recurrence.states, *self._column_sums) for each in loads_in(*parts))

    def _phase_at(self, indices: frozenset[Index], *parts: Expr) -> Phase | None:
        """Rows are taken a block at a time, so what has their index cannot use a sum over them."""
        recurrence, rows, sums = self._recurrence, self._chunking.rows, reducers_in(*parts)
        fits = {*self._grid, recurrence.time} <= indices <= self._indices - {self._chunking.columns}
        if not fits or not self._needs(*parts) or any(map(is_heavy, sums)):
            return None
        if rows in indices and any(rows in each.indices and state_reads(each) for each in sums):
            return None
        is_at_hand = all(phase_of(each, recurrence, self._grid) == "during" for each in parts)
        return "during" if is_at_hand and state_reads(*parts) == recurrence.reads_in(*parts) else None
