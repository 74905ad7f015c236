"""Recognises a matrix state, which can run in chunks on the tensor cores.

    S[t] = diag(decay) S[t - 1] + sum of key valueᵀ

The first value may have a correction, `scale * S[t - 1]ᵀ vector`, as the delta rule's has. Readouts have that form too.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kdsl.analysis.contraction import product_of
from kdsl.analysis.subscripts import certain_loads
from kdsl.schedules.scan.linear import NotLinear, factored, factors_of, linear_form, need, products_in, times, total_of
from kdsl.schedules.scan.sweep import Carried, Sweep, carried_in, moved_subscripts
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, TRUE, ZERO, Const, Expr, Index, Op, Reduce, Select, reducers_in, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

F32_ELEMENT = Element.fixed("f32")
_MOST_WRITES = 3
_LONGEST_CHOICE = 256  # nodes, written out


class Write(NamedTuple):
    key: Expr
    value: Expr


class Readout(NamedTuple):
    """`sum(d: vector * S[t - lag])`."""

    vector: Expr
    lag: int


@dataclass(frozen=True)
class Matrix:
    time: Index
    rows: Index  # of the state, along which keys run
    columns: Index
    outer: frozenset[Index]  # the time, and the indices that have one value in a program
    log_decay: Expr  # of its magnitude
    signed: Expr | None  # what has the decay's sign, if that may be negative
    writes: tuple[Write, ...]
    correction: tuple[Expr, Readout] | None  # with its scale. It never sees its own step's write, even with no lag.
    readouts: dict[Expr, Readout]  # by the node that stands for each in `stores`
    stores: Equations  # those of each step
    element: Element = F32_ELEMENT  # of the dots' operands

    @property
    def has_row_decays(self) -> bool:
        return any(self.rows in each.axes for each in (self.log_decay, self.signed or ZERO))

    @property
    def readers(self) -> list[Readout]:
        """The correction's comes first."""
        return list(dict.fromkeys([*([self.correction[1]] if self.correction else []), *self.readouts.values()]))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Each reader's number with each write's."""
        return list(itertools.product(range(len(self.readers)), range(len(self.writes))))

    @property
    def vectors(self) -> list[Expr]:
        """The keys and the queries."""
        return [*(each.key for each in self.writes), *(each.vector for each in self.readers)]

    @property
    def operands(self) -> list[Expr]:
        return [*self.vectors, *(each.value for each in self.writes)]

    @property
    def scalars(self) -> list[Expr]:
        """The floats with one value for each step, such as a gate or a key's norm, that the values and stores need."""

        def is_scalar(node: Expr) -> bool:
            return node.types == F32 and self.time in node.axes and node.axes <= self.outer

        def below(node: Expr) -> tuple[Expr, ...]:
            return () if node in self.readouts or is_scalar(node) else node.children

        roots = (*(each.value for each in self.writes), *(self.correction or ())[:1], *expressions_of(self.stores))
        return list(filter(is_scalar, descend(roots, below)))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """All that a chunk works out elementwise, but for its stores."""
        return self.log_decay, self.signed or ZERO, *self.operands, *(self.correction or (ZERO,))[:1]


def matrix_of(sweep: Sweep, rewriter: Rewriter) -> Matrix | None:
    elements = [each for each in reversed(sweep.elements(sweep.steps[0])) if each not in sweep.time.reach]
    for columns, rows in itertools.permutations(elements, 2):
        if set(sweep.grid) >= set(elements) - {rows}:
            with contextlib.suppress(NotLinear):
                return matrix_along(sweep, rows, columns, rewriter)
    return None


def matrix_along(sweep: Sweep, rows: Index, columns: Index, rewriter: Rewriter) -> Matrix:
    """Raises `NotLinear` if there is none."""
    need(len(sweep.steps) == 1 and sweep.steps[0].value.types == F32)
    # A chunk with NaN in it is done again from the start, which must then still be there.
    need(not any(each.target.role == "inout" or each.accumulates for each in (*sweep.before, *sweep.during)))
    need(not any(moved_subscripts(sweep.steps[0].subscripts, each) for each in carried_in(*sweep.nodes)))
    return _Recogniser(sweep, rows, columns, rewriter).matrix()


class _Recogniser:
    def __init__(self, sweep: Sweep, rows: Index, columns: Index, rewriter: Rewriter) -> None:
        self._sweep, self._rows, self._columns, self._rewriter = sweep, rows, columns, rewriter
        self._readouts: dict[Expr, Readout] = {}

    def matrix(self) -> Matrix:
        (state,), (step,) = self._sweep.states, self._sweep.steps
        form = dict(linear_form(step.value, state))
        decay, written = form.pop(Carried(state, step.subscripts, 1), ZERO), form.pop(None, ZERO)
        writes = self._outer_products(written)
        correction = None
        if form:
            key, correction = self._correction(form)
            writes = {key: ZERO} | writes
            if len(writes) == 1:
                correction = self._after_decay(*correction, decay)
        need(self._columns not in decay.axes and 0 < len(writes) <= _MOST_WRITES)
        need(any(each for each in writes) and any(self._columns in each.axes for each in writes.values()))
        pairs = tuple(Write(key.product, writes[key]) for key in writes)
        found = Matrix(
            self._sweep.time,
            self._rows,
            self._columns,
            frozenset((self._sweep.time, *self._sweep.grid)) - {self._rows, self._columns},
            *_logarithm(decay),
            pairs,
            correction,
            self._readouts,
            self._stores(),
        )
        self._check_tiles(found)
        return replace(found, element=self._element(found))

    def _split(self, factors: Iterable[Expr]) -> tuple["_Key", Expr]:
        """The factors along the rows, and the product of the others."""
        factors = list(factors)
        along = Counter(each for each in factors if self._rows in each.axes)
        need(all(self._columns not in each.axes for each in along))
        others = (each for each in factors if each not in along)  # the scalars among them are to be one factor
        return _Key(along.items()), product_of(sorted(others, key=lambda each: self._columns in each.axes))

    def _outer_products(self, total: Expr) -> dict["_Key", Expr]:
        """Each key, with the sum of its values."""
        writes: dict[_Key, Expr] = {}
        for factors in products_in(total, lambda each: {self._rows, self._columns} <= each.axes):
            key, value = self._split(factors)
            writes[key] = writes[key] + value if key in writes else value
        return writes

    def _correction(self, sums: dict[Expr | None, Expr]) -> tuple["_Key", tuple[Expr, Readout]]:
        """Several sums over the state add up to one, if they go to one key."""
        terms = [(*self._split(factors_of(each)), self._readout(total)) for total, each in sums.items()]
        need(len({key for key, _, _ in terms}) == 1 and all(self._columns not in each.axes for _, each, _ in terms))
        (key, scale, readout), *others = terms
        if others:
            vector = total_of([times(each, own.vector) for _, each, own in terms])
            return key, (Const(1.0), readout._replace(vector=vector))
        return key, (scale, readout)

    def _after_decay(self, scale: Expr, readout: Readout, decay: Expr) -> tuple[Expr, Readout]:
        """A correction that has the step's decay as a factor can share the decays of a readout of that step."""
        factors, own = Counter([*factors_of(scale), *factors_of(readout.vector)]), Counter(factors_of(decay))
        if not own <= factors:
            return scale, readout
        key, rest = self._split((factors - own).elements())
        return rest, Readout(key.product, 0)

    def _readout(self, total: Expr | None) -> Readout:
        match total:
            case Reduce("sum", indices, predicate, Op("*", (vector, Carried() as read))) if indices == (self._rows,):
                vector = vector if predicate is TRUE else build.select(predicate, vector, ZERO)
                need(self._columns not in vector.axes)
                return Readout(vector, read.lag)
        raise NotLinear

    def _stores(self) -> Equations:
        """With each sum over the state as readouts that have their scales outside."""
        (state,), during = self._sweep.states, self._sweep.during

        def expanded(total: Reduce) -> Expr:
            form = dict(linear_form(total, state))
            rest = [form.pop(None)] if None in form else []
            self._readouts |= {key: self._readout(key) for key in form if key is not None}
            return total_of([*(times(each, key) for key, each in form.items() if key is not None), *rest])

        changes = {each: expanded(each) for each in reducers_in(*expressions_of(during)) if carried_in(each)}
        tiled = {*self._sweep.inner, self._rows, self._columns}
        stores = self._rewriter.apply(self._rewriter.replace(during, changes), lambda node: factored(node, tiled))
        need(not any(isinstance(each, Carried) for each in walk(*expressions_of(stores), skipping=self._readouts)))
        return stores

    def _check_tiles(self, found: Matrix) -> None:
        """Each value has to fit in two dimensions: the time and one more in a chunk, or the columns and one more."""
        held = {*self._sweep.inner, self._rows} - {self._columns}
        in_chunks = walk(*found.expressions, *expressions_of(found.stores), skipping=found.readouts)
        need(widest_span(self._sweep.nodes, held) <= 1 and widest_span(in_chunks, held | {self._columns}) <= 1)
        need(all(held.isdisjoint(each.indices) for each in found.stores))

    def _element(self, found: Matrix) -> Element:
        """A floating type that every operand is loaded in."""
        features, time = {self._rows, self._columns}, self._sweep.time
        loaded = [
            [
                each.tensor.element
                for each in certain_loads(operand)
                if time in each.axes and len(each.axes & features) == 1
            ]
            for operand in found.operands
            if not operand.axes.isdisjoint(features)
        ]
        shared = (each for each in loaded[0] if all(each in own for own in loaded))
        return next(
            (each for each in shared if each != F32_ELEMENT and set(each.choices) <= {"f32", "f16", "bf16"}),
            F32_ELEMENT,
        )


class _Key(tuple[tuple[Expr, int], ...]):
    """Factors with their powers. Two keys are equal whatever their order."""

    __slots__ = ()

    @property
    def product(self) -> Expr:
        return product_of(each for each, power in self for _ in range(power))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and set(self) == set(other)

    def __hash__(self) -> int:
        return hash(frozenset(self))


def widest_span(nodes: Iterable[Expr], indices: set[Index]) -> int:
    """The most of these indices that one value's tile has."""
    spans = (each.axes.union(each.indices) if isinstance(each, Reduce) else each.axes for each in nodes)
    return max(len(each & indices) for each in spans)


def _logarithm(decay: Expr) -> tuple[Expr, Expr | None]:
    """Of a decay's magnitude, and the product of its factors that may be negative."""
    logs, signed = list[Expr](), list[Expr]()
    for factor in factors_of(decay):
        match factor:
            case Op("exp", (exponent,)):
                logs.append(exponent)
            case Op("exp2", (exponent,)):
                logs.append(exponent * math.log(2))
            case Const(value) if float(value) >= 0:
                logs.append(Const(math.log(float(value)) if value else -math.inf))
            case Select(Op("not", (condition,)), then, otherwise):  # so that an adjoint's decay is its state's
                log, sign = _logarithm(Select(condition, otherwise, then))
                logs.append(log)
                signed += [sign] if sign else []
            case Select(condition, then, otherwise) if factor.length <= _LONGEST_CHOICE:
                (a, first), (b, second) = _logarithm(then), _logarithm(otherwise)
                logs.append(build.select(condition, a, b))
                signed += [factor] * (first is not None or second is not None)
            case Op("sigmoid" | "abs" | "sqrt"):
                logs.append(build.op("log", factor))
            case _:
                logs.append(build.op("log", build.op("abs", factor)))
                signed.append(factor)
    return total_of(logs), product_of(signed) if signed else None
