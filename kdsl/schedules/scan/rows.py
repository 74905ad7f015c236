"""Recognises the sums along the rows of one or two matrix states, whose steps have no correction.

Each is multiplied out into reads, `sum(e: vector * S)`, and the product `sum(e: S * G)` of two states that run opposite
ways. All are of the states' previous steps, so that the sums share as many as they can.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kdsl.analysis.contraction import product_of
from kdsl.schedules.scan.linear import factored, factors_of, linear_form, need, products_in, total_of
from kdsl.schedules.scan.matrix import Matrix, matrix_along, widest_span
from kdsl.schedules.scan.sweep import Carried, Sweep, carried_in
from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, ZERO, Expr, Op, Reduce, reducers_in, rewrite, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter


class RowRead(NamedTuple):
    state: int
    vector: Expr


class ScaledWrite(NamedTuple):
    key: Expr
    scale: Expr
    vector: Expr


@dataclass(frozen=True)
class Rows:
    matrices: tuple[Matrix, ...]
    reads: dict[Expr, RowRead]  # by the node that stands for each in `stores`
    product: Reduce | None  # with one decay, it is summed over the rows too
    sums: tuple[Expr, ...]  # in terms of those
    stores: Equations

    @property
    def has_row_decays(self) -> bool:
        """Or a product for each row, which is worked out in the same way."""
        is_by_rows = self.product is not None and self.matrices[0].rows in self.product.axes
        return is_by_rows or any(each.has_row_decays for each in self.matrices)

    @property
    def writes(self) -> list[list[ScaledWrite]]:
        return [[ScaledWrite(key, *_scaled(value, each)) for key, value in each.writes] for each in self.matrices]

    @property
    def all_reads(self) -> list[RowRead]:
        """A product reads each state by the values that the other writes."""
        crossed = (RowRead(1 - at, each.vector) for at, own in enumerate(self.writes) for each in own)
        return list(dict.fromkeys((*self.reads.values(), *(crossed if self.product else ()))))

    @property
    def vectors(self) -> list[Expr]:
        """Those along the columns, which dots take."""
        written = (each.vector for own in self.writes for each in own)
        return list(dict.fromkeys((*written, *(each.vector for each in self.reads.values()))))

    @property
    def totals(self) -> list[Reduce]:
        """The sums over the rows of what reads a state."""
        found = walk(*expressions_of(self.stores), skipping=self.primitives)
        return [each for each in found if isinstance(each, Reduce) and carried_in(each)]

    @property
    def primitives(self) -> list[Expr]:
        return [*self.reads, *filter(None, [self.product])]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """All that is worked out elementwise."""
        parts = (part for own in self.writes for each in own for part in each)
        steps = (each for matrix in self.matrices for each in matrix.expressions)
        return *steps, *parts, *(each.vector for each in self.reads.values()), *expressions_of(self.stores)


def rows_of(sweep: Sweep, rewriter: Rewriter) -> Rows:
    """Raises `NotLinear` if the sweep has anything else."""
    return _Recogniser(sweep, rewriter).rows()


def _scaled(value: Expr, matrix: Matrix) -> tuple[Expr, Expr]:
    factors = factors_of(value)
    along = [each for each in factors if matrix.columns in each.axes]
    return product_of(each for each in factors if each not in along), product_of(along)


def _terms_of(total: Expr) -> Counter[Expr]:
    def terms(node: Expr) -> tuple[Expr, ...]:
        return node.args if isinstance(node, Op) and node.op == "+" else ()

    return Counter(each for each in descend([total], terms) if not terms(each))


class _Recogniser:
    def __init__(self, sweep: Sweep, rewriter: Rewriter) -> None:
        assert sweep.chunking is not None
        self._sweep, self._rewriter = sweep, rewriter
        _, self._rows, self._columns, element = sweep.chunking
        alone = (replace(sweep, starts=(), steps=(each,), during=()) for each in sweep.steps)
        matrices = (matrix_along(each, self._rows, self._columns, rewriter) for each in alone)
        self._matrices = tuple(replace(each, element=element) for each in matrices)
        self._previous = [Carried(each.target, each.subscripts, 1) for each in sweep.steps]
        self._reads: dict[Expr, RowRead] = {}
        self._product: Reduce | None = None

    def rows(self) -> Rows:
        sweep = self._sweep
        need(not any(each.correction for each in self._matrices))
        need(all(each.target.role in ("output", "scratch") for each in sweep.during))  # a chunk may be done again
        reducers = reducers_in(*expressions_of(sweep.during))
        sums = {each: self._expanded(each) for each in reducers if self._columns in each.indices and carried_in(each)}
        stores = self._rewriter.replace(sweep.during, sums)
        stores = self._rewriter.apply(stores, lambda node: factored(node, set(sweep.inner)))
        found = Rows(self._matrices, self._reads, self._product, tuple(sums.values()), stores)
        elementwise = list(walk(*found.expressions, skipping=found.primitives))
        need(not any(isinstance(each, Carried) for each in elementwise))
        need(widest_span(elementwise, set(sweep.inner)) <= 1)
        for total in found.totals:
            is_plain = total.kind == "sum" and total.indices == (self._rows,)
            need(is_plain and set(walk(total.body)).isdisjoint(found.totals))
        if self._product is not None:
            need(sweep.states[0].direction != sweep.states[1].direction)
            decays = [_terms_of(each.log_decay) for each in self._matrices]
            need(self._rows not in self._product.axes or decays[0] == decays[1])
        return found

    def _expanded(self, total: Reduce) -> Expr:
        need(total.kind == "sum" and total.types == F32 and set(total.indices) <= {self._rows, self._columns})
        coefficients: dict[Expr, list[Expr]] = {}
        for states, coefficient in self._terms(build.select(total.predicate, total.body, ZERO)):
            for factors in products_in(coefficient, lambda each: {self._rows, self._columns} <= each.axes):
                along = [each for each in factors if self._columns in each.axes]
                outside = product_of(each for each in factors if each not in along)
                need(all(self._rows not in each.axes for each in along))
                if len(states) == 2:
                    need(not along)
                    node = self._product_in(total, outside)
                else:
                    node = self._read(states, product_of(along))
                coefficients.setdefault(node, []).append(outside)
        terms = {node: total_of([self._times(node, each) for each in own]) for node, own in coefficients.items()}
        if self._rows not in total.indices:
            return total_of(list(terms.values()))
        whole = [terms.pop(self._product)] if self._product in terms and self._rows in self._product.indices else []
        by_rows = [Reduce("sum", (self._rows,), TRUE, total_of(list(terms.values())))] if terms else []
        return total_of(whole + by_rows)

    def _times(self, node: Expr, coefficient: Expr) -> Expr:
        """A key comes last, so that Triton brings just that to the dot's layout, and not each of its multiples."""
        factors = factors_of(coefficient)
        scale = product_of(each for each in factors if self._rows not in each.axes)
        return product_of((node, scale, *(each for each in factors if self._rows in each.axes)))

    def _terms(self, body: Expr) -> list[tuple[tuple[int, ...], Expr]]:
        """The coefficient of each set of the states' previous values."""
        stepped: dict[Any, Expr] = {Carried(each.target, each.subscripts, 0): each.value for each in self._sweep.steps}
        terms: list[tuple[tuple[int, ...], Expr]] = [((), rewrite(body, stepped.get))]
        for at, (state, previous) in enumerate(zip(self._sweep.states, self._previous, strict=True)):
            forms = [(states, linear_form(each, state)) for states, each in terms]
            need(all(form.keys() <= {None, previous} for _, form in forms))
            terms = [((*states, at) if key else states, each) for states, form in forms for key, each in form.items()]
        return terms

    def _read(self, states: tuple[int, ...], vector: Expr) -> Expr:
        if not states:
            return Reduce("sum", (self._columns,), TRUE, vector)
        node = Reduce("sum", (self._columns,), TRUE, Op("*", (vector, self._previous[states[0]])))
        self._reads[node] = RowRead(states[0], vector)
        return node

    def _product_in(self, total: Reduce, coefficient: Expr) -> Expr:
        has_rows = self._rows in coefficient.axes or any(each.has_row_decays for each in self._matrices)
        indices = (self._columns,) if has_rows or self._rows not in total.indices else (self._rows, self._columns)
        product = Reduce("sum", indices, TRUE, Op("*", tuple(self._previous)))
        need(self._product in (None, product))
        self._product = product
        return product
