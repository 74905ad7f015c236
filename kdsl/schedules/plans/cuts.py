"""Finds the values that an earlier stage could leave in scratch, and rewrites a kernel to load them."""

import enum
import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul, product_of, query_and_key, streams_in, summand_of
from kdsl.analysis.operands import element_in_dot, is_as_loaded, is_zero
from kdsl.schedules.contract.exactness import is_exact
from kdsl.schedules.plans.coordinates import Coordinates, coordinates_of
from kdsl.schedules.plans.layouts import Dot, dot_of, in_source_order
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.schedules.plans.streams import dots_of, is_attention, rows_of, weights_and_values, with_owners
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import (
    BOOL,
    F32,
    Cast,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    axes_in_order,
    loads_in,
    reducers_in,
    reduces,
    walk,
)
from kdsl.semantics.guards import Conditions, guards_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element


class Reason(enum.Enum):
    NESTED = "a reducer that tiles would work out again, such as a norm or a projection inside an operand"
    OPERAND = "an operand that is computed elementwise, or an operand or a result in a layout that does not suit"
    SCORES = "a matmul that the stream schedule would hold in registers, as it does attention's scores"


def find_cuts(
    equations: Equations, wanted: Collection[Reason], stores: Stores, rewriter: Rewriter
) -> tuple[list[Cut], Equations]:
    """The outermost values that are worth storing for one of these reasons, and the equations that load them."""
    finder = _Finder(equations, wanted, stores, rewriter)
    for equation in equations:
        finder.search(equation)
    loads = {node: cut.load for node, cut in finder.cuts.items()}
    rest = rewriter.replace(rewriter.replace(equations, finder.regrouped), loads)
    used = {load.tensor for load in loads_in(*expressions_of(rest))}
    return [cut for cut in finder.cuts.values() if cut.store.target in used], rest


@dataclass(frozen=True)
class _Place:
    """Where a value is used."""

    span: frozenset[Index]  # the indices of the equation, or of the term of the reducer around it
    dot: Dot | None = None  # which it is an operand of, or a factor of one
    stream: Reduce | None = None  # whose scores it is a part of


class _Finder:
    def __init__(self, equations: Equations, wanted: Collection[Reason], stores: Stores, rewriter: Rewriter) -> None:
        self._equations, self._wanted, self._stores, self._rewriter = equations, wanted, stores, rewriter
        self._roots = expressions_of(equations)
        self._reducers = reducers_in(*self._roots)
        keys = {each.indices for each in streams_in(equations)}
        self._streams = {each for each in self._reducers if each.indices in keys and dots_of(each, each.body)}
        scores = (dot for each in self._streams for dot in dots_of(each, each.body))
        self._dots = {*filter(is_matmul, self._reducers), *self._streams, *scores}
        self._seen: set[tuple[Expr, _Place]] = set()
        self.cuts: dict[Expr, Cut] = {}
        self.regrouped: dict[Expr, Expr] = {}  # sums, with the factors that are stored together as one

    def search(self, equation: Equation) -> None:
        if not (Reason.OPERAND in self._wanted and self._cut_result(equation)):
            self._visit(equation.value, _Place(frozenset(equation.indices)))

    def _visit(self, node: Expr, place: _Place) -> None:
        if isinstance(node, Index) or node.is_static or node in self.cuts or (node, place) in self._seen:
            return
        self._seen.add((node, place))
        is_transparent = place.dot is not None and _is_transparent(node)
        may_cut = not is_transparent or self._dots_in(node)
        dot = place.dot or self._score_tile(node, place)
        if may_cut and self._reason(node, place, dot) in self._wanted and self._cut(node, dot):
            return
        if isinstance(node, Reduce):
            self._enter(node, place)
        elif not isinstance(node, Load):
            for child in node.children:
                is_factor = is_transparent and child.types != BOOL
                self._visit(child, place if is_factor else replace(place, dot=None))

    def _score_tile(self, node: Expr, place: _Place) -> Dot | None:
        """A bias or a matmul that has an element for each of attention's scores should have the keys last."""
        if (stream := place.stream) is None or not self._is_attention(stream) or node.axes.isdisjoint(rows_of(stream)):
            return None
        is_bias = isinstance(node, Load) and stream.indices[-1] in node.subscripts
        return Dot(stream.indices[-1:]) if is_bias or self._dots_in(node) else None

    def _enter(self, reducer: Reduce, place: _Place) -> None:
        span, stream = reducer.axes.union(reducer.indices), place.stream
        if stream is not None and query_and_key(reducer, stream.indices):
            self._visit(reducer.body, _Place(span, dot_of(reducer, may_transpose=not self._is_attention(stream))))
        elif reducer in self._streams:
            self._enter_stream(reducer, span)
        else:
            dot = dot_of(reducer, may_transpose=True) if is_matmul(reducer) else None
            for part in filter(None, (reducer.body, reducer.value)):
                self._visit(part, _Place(span, dot))

    def _enter_stream(self, stream: Reduce, span: frozenset[Index]) -> None:
        weights, values = weights_and_values(stream)
        scored = frozenset().union(stream.indices, *(each.axes for each in weights))
        dot = dot_of(stream, may_transpose=True)
        if self._is_attention(stream):
            features = in_source_order(product_of(values), sorted(span - scored, key=lambda index: index.name))
            dot = Dot(tuple(features[-1:]))
        if values and Reason.SCORES in self._wanted and self._cut_weights(stream, weights, values):
            return
        for each in weights:
            self._visit(each, _Place(scored, stream=stream))
        for each in values:
            self._visit(each, _Place(span, dot if dot.inner else None))
        for each in summand_of(stream).scales if stream.kind in SUMS else ():
            self._visit(each, _Place(span))

    def _is_attention(self, stream: Reduce) -> bool:
        """A softmax's total, which weighs no values, goes with the reducer that does."""
        return any(each.indices == stream.indices and is_attention(each) for each in self._streams)

    def _cut_weights(self, stream: Reduce, weights: list[Expr], values: list[Expr]) -> bool:
        """Leaves a plain GEMM of the weights and the values."""
        product, dot = product_of(weights), dot_of(stream, may_transpose=True)
        if self._is_attention(stream) or not self._cut(product, dot, used_in=stream if len(weights) > 1 else None):
            return False
        if len(weights) > 1:
            summand = summand_of(stream)
            body = summand.signed(product_of([product, *values, *summand.scales]))
            self.regrouped[stream] = replace(stream, body=body)
        return True

    def _cut_result(self, equation: Equation) -> bool:
        """A GEMM whose result has a batch index last writes a tensor of its own, which a later stage transposes."""
        last = equation.subscripts[-1].axes if equation.subscripts else frozenset()
        matmuls = [each for each in reducers_in(equation.value) if is_matmul(each) and each.axes == {*equation.indices}]
        if not matmuls or not last or matmuls[-1] in self._streams:
            return False
        if not last <= (batch := dot_of(matmuls[-1], may_transpose=True).batch):
            return False
        # The epilogue goes with the GEMM, unless it loads tiles in the result's layout.
        loads, element = loads_in(equation.value, skipping=matmuls), equation.target.element
        is_float = element.value_types == equation.value.types == F32
        is_whole = is_float and not any(each.axes == matmuls[-1].axes for each in loads)
        node, stored = (equation.value, Cast(element, equation.value)) if is_whole else (matmuls[-1], None)
        written = [index for index in walk(*equation.subscripts) if isinstance(index, Index) and index in node.axes]
        dot = Dot(tuple(index for index in written if index not in batch)[-1:], batch, may_transpose=True)
        return bool(dot.inner) and self._cut(node, dot, stored)

    def _reason(self, node: Expr, place: _Place, dot: Dot | None) -> Reason | None:
        if node.types != F32 and not (place.dot is not None and isinstance(node, Cast | Load)):
            return None
        if not reduces(node):
            return Reason.OPERAND if dot is not None and _is_slow_operand(node, dot) else None
        is_repeated = self._is_repeated(node)
        if not is_repeated and place.span <= with_owners(node):
            return None
        if not (dots := self._dots_in(node)):
            return Reason.NESTED if self._dots or is_repeated or self._crosses_another(node) else None
        if place.dot is None and not set(dots).isdisjoint(walk(*self._roots, skipping=[node])):
            return None  # a statistic of a matmul that the kernel needs anyway, such as a softmax's total
        if place.stream is None or node.axes.isdisjoint(place.stream.indices):
            return Reason.NESTED
        found = self._coordinates(node)
        return Reason.SCORES if not self._is_attention(place.stream) or (found and found.has_reuse) else None

    def _is_repeated(self, node: Expr) -> bool:
        """Whether a reducer is read at several subscripts, or at one that several points share."""
        reducer = node.value if isinstance(node, Cast) else node
        if not isinstance(reducer, Reduce) or (found := self._coordinates(reducer)) is None:
            return False
        return found.has_reuse or self._reads[found.identity] > 1

    def _crosses_another(self, node: Expr) -> bool:
        """A loop nest shares a reducer along the index that it reduces, and among reducers that have its indices."""
        own = reducers_in(node)
        bound = {index for each in own for index in each.indices}
        users = (each for each in self._equations if node in walk(each.value))
        others = (each for equation in users for each in reducers_in(equation.value) if each not in own)
        return any(not node.axes <= each.axes and not each.axes <= node.axes | bound for each in others)

    def _cut(self, node: Expr, dot: Dot | None, stored: Expr | None = None, used_in: Expr | None = None) -> bool:
        stored = stored or _narrowest(node)
        if scratch_element(stored) is None:
            return False
        if (found := coordinates_of(stored, self._rewriter, dot.batch if dot else frozenset())) is None:
            return False
        if dot is None and self._dots_in(node):  # its operands have no order for both its rows and its columns
            dot = Dot(tuple(in_source_order(self._equations[0].destination, axes_in_order(node)))[-1:])
        if dot is None:
            order, row = in_source_order(node, found.indices), 0
        else:
            order = dot.order(stored, found.indices, is_elementwise=not self._dots_in(node))
            row = len(dot.inner) if tuple(order[-len(dot.inner) :]) == dot.inner else 1
        name = self._rewriter.let_name(node) or _name_for(node, bool(self._dots_in(node)))
        guards = self._guards.get(node, ()) if used_in is None else self._guards[used_in]
        self.cuts[node] = self._stores.cut(found, order, row, name, guards, self._equations[0].span)
        return True

    def _dots_in(self, node: Expr) -> list[Reduce]:
        return [each for each in reducers_in(node) if each in self._dots]

    def _coordinates(self, node: Expr) -> Coordinates | None:
        return coordinates_of(node, self._rewriter)

    @functools.cached_property
    def _reads(self) -> Counter[tuple[Expr, ...]]:
        return Counter(found.identity for found in map(self._coordinates, self._reducers) if found)

    @functools.cached_property
    def _guards(self) -> dict[Expr, Conditions]:
        return guards_in(self._equations)


def _is_transparent(node: Expr) -> bool:
    """Whether a dot takes the node apart by itself: into factors, a mask, or the loads that options choose between."""
    match node:
        case Select(_, then, otherwise):
            return is_zero(then) or is_zero(otherwise) or is_as_loaded(node)
        case Cast(element, Load(tensor)):
            return element == tensor.element
    return isinstance(node, Op) and node.op in ("*", "/", "neg", "tf32", "float")


def _is_slow_operand(node: Expr, dot: Dot) -> bool:
    if node.axes.isdisjoint(dot.inner) or node.axes <= dot.batch.union(dot.inner):
        return False
    if isinstance(node, Load):
        return node.tensor.role != "scratch" and not dot.suits(node)
    # A GEMM keeps small integers and lookup tables narrow, where scratch would hold them as f32.
    has_floats = any(each.types == F32 and each.axes == node.axes for each in loads_in(node))
    return has_floats or isinstance(_narrowest(node), Cast)


def _narrowest(node: Expr) -> Expr:
    """The node, cast to a narrow type if that holds it exactly. A cast to e5m2 would lose an infinity."""
    if isinstance(node, Load):
        return Cast(node.tensor.element, node)
    if isinstance(node, Cast) or node.types != F32:
        return node
    own = element_in_dot(node)
    if own.value_types == F32 and own.choices != ("f32",) and "e5m2" not in own.choices:
        return Cast(own, node)
    halves = (
        each.tensor.element for each in loads_in(node) if {*each.tensor.element.choices} <= {*TYPE_CLASSES["half"]}
    )
    return next((Cast(element, node) for element in halves if is_exact(node, element)), node)


def _name_for(node: Expr, has_matmul: bool) -> str:
    loads = loads_in(node, skipping=node.axes)
    if has_matmul or not loads:
        return "product"
    source = max(loads, key=lambda each: len(each.axes)).tensor.name
    return f"{source}_{'copy' if isinstance(node, Load) else 'staged'}"
