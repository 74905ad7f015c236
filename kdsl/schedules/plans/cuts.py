"""Finds the values that an earlier stage could leave in scratch, and rewrites a kernel to load them."""

import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul, product_of, query_and_key, streams_in, summand_of
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.plans.coordinates import coordinates_of
from kdsl.schedules.plans.layouts import Dot, dot_of, in_source_order
from kdsl.schedules.plans.operands import in_f16, is_slow_operand, is_taken_apart, narrowest
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.schedules.plans.streams import dots_of, is_attention, rows_of, weights_and_values, with_owners
from kdsl.semantics import expr
from kdsl.semantics.expr import BOOL, F32, Cast, Expr, Index, Load, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.guards import Conditions, either, guards_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element


class Reason(enum.Enum):
    NESTED = "a reducer that tiles would work out again, such as a norm or a projection inside an operand"
    OPERAND = "an operand that is computed elementwise, or an operand or a result in a layout that does not suit"
    SCORES = "a matmul that the stream schedule would hold in registers, or that several loops need"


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
        self._coordinates = functools.cache(functools.partial(coordinates_of, rewriter=rewriter))
        self._reducers = reducers_in(*expressions_of(equations))
        keys = {each.indices for each in streams_in(equations)}
        self._streams = {each for each in self._reducers if each.indices in keys and dots_of(each, each.body)}
        # A softmax's total weighs no values, and goes with the reducer that does.
        attended = {each.indices for each in self._streams if is_attention(each)}
        self._attention = {each for each in self._streams if each.indices in attended}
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
        has_factors, dot = place.dot is not None and is_taken_apart(node), place.dot or self._score_tile(node, place)
        may_cut = not has_factors or self._dots_in(node)
        if may_cut and self._reason(node, place, dot) in self._wanted and self._cut(node, narrowest(node), dot):
            return
        if Reason.SCORES in self._wanted and self._cut_pooled(node, place):
            return
        if isinstance(node, Reduce):
            self._enter(node, place)
        elif not isinstance(node, Load):
            for child in node.children:
                self._visit(child, place if has_factors and child.types != BOOL else replace(place, dot=None))

    def _score_tile(self, node: Expr, place: _Place) -> Dot | None:
        """A bias or a matmul that has an element for each of attention's scores should have the keys last."""
        if (stream := place.stream) is None or stream not in self._attention or node.axes.isdisjoint(rows_of(stream)):
            return None
        is_bias = isinstance(node, Load) and stream.indices[-1] in node.subscripts
        return Dot(stream.indices[-1:]) if is_bias or self._dots_in(node) else None

    def _enter(self, reducer: Reduce, place: _Place) -> None:
        span, stream = reducer.axes.union(reducer.indices), place.stream
        if stream is not None and query_and_key(reducer, stream.indices):
            self._visit(reducer.body, _Place(span, dot_of(reducer, may_transpose=stream not in self._attention)))
        elif reducer in self._streams:
            self._enter_stream(reducer, span)
        else:
            dot = dot_of(reducer) if is_matmul(reducer) else None
            for part in filter(None, (reducer.body, reducer.value)):
                self._visit(part, _Place(span, dot))

    def _enter_stream(self, stream: Reduce, span: frozenset[Index]) -> None:
        weights, values = weights_and_values(stream)
        scored, dot = frozenset().union(stream.indices, *(each.axes for each in weights)), dot_of(stream)
        if stream in self._attention:
            features = [index for index in expr.axes_in_order(*values) if index in span - scored]
            dot = Dot(tuple(in_source_order(product_of(values), features)[-1:]))
        elif values and Reason.SCORES in self._wanted and self._cut_weights(stream, product_of(weights), values):
            return
        for each in weights:
            self._visit(each, _Place(scored, stream=stream))
        for each in values:
            wide = in_f16(each) if Reason.OPERAND in self._wanted and stream.kind not in SUMS and dot.inner else None
            if wide is None or not self._cut(wide.value, wide, dot):
                self._visit(each, _Place(span, dot if dot.inner else None))
        for each in summand_of(stream).scales if stream.kind in SUMS else ():
            self._visit(each, _Place(span))

    def _cut_weights(self, stream: Reduce, weights: Expr, values: list[Expr]) -> bool:
        """Leaves a plain GEMM of the weights and the values."""
        if is_cut := self._cut(weights, narrowest(weights), dot_of(stream), stream.body):
            summand = summand_of(stream)
            body = summand.signed(product_of([weights, *values, *summand.scales]))
            self.regrouped[stream] = self._rewriter.moved(stream, replace(stream, body=body))
        return is_cut

    def _cut_pooled(self, node: Expr, place: _Place) -> bool:
        """A matmul whose rows a reducer picks by subscripts, as a pooling or a graph's edges do, is a plain GEMM."""
        stream = place.stream
        if stream is None or stream in self._attention or not (isinstance(node, Cast | Reduce) and self._dots_in(node)):
            return False
        found = self._coordinates(node, pooled=stream.indices)
        if found is None or node.axes.isdisjoint(stream.indices) or not found.indices.keys().isdisjoint(stream.indices):
            return False
        columns = in_source_order(self._equations[0].destination, expr.axes_in_order(node))[-1:]
        return self._cut(node, node, Dot(tuple(columns)), pooled=stream.indices)

    def _cut_result(self, equation: Equation) -> bool:
        """A GEMM whose result has a batch index last writes a tensor of its own, which a later stage transposes."""
        value, element, indices = equation.value, equation.target.element, set(equation.indices)
        matmuls = [each for each in reducers_in(value) if is_matmul(each) and each.axes == indices]
        written = [index for index in walk(*equation.subscripts) if isinstance(index, Index) and index in indices]
        if not matmuls or not written or matmuls[-1] in self._streams:
            return False
        batch = dot_of(matmuls[-1]).batch
        if written[-1] not in batch or not (columns := [index for index in written if index not in batch][-1:]):
            return False
        dot = Dot(tuple(columns), batch, may_transpose=True)
        # The epilogue goes with the GEMM, unless it has reducers, or loads tiles in the result's layout.
        beside = walk(value, skipping=matmuls)
        has_more = any(isinstance(each, Reduce) or (isinstance(each, Load) and each.axes == indices) for each in beside)
        if has_more or not element.value_types == value.types == F32:
            return self._cut(matmuls[-1], matmuls[-1], dot)
        return self._cut(value, Cast(element, value), dot)

    def _reason(self, node: Expr, place: _Place, dot: Dot | None) -> Reason | None:
        if node.types != F32 and not (place.dot is not None and isinstance(node, Cast | Load)):
            return Reason.NESTED if node.is_integer and self._is_a_long_count(node) else None
        if not expr.reduces(node):
            return Reason.OPERAND if dot is not None and is_slow_operand(node, dot) else None
        if self._meets_a_total(node):
            return Reason.NESTED
        is_repeated = self._is_repeated(node)
        if not is_repeated and place.span <= with_owners(node):
            return Reason.SCORES if self._is_needed_twice(node) else None
        if not (dots := self._dots_in(node)):
            return Reason.NESTED if self._dots or is_repeated or self._crosses_another(node) else None
        if place.dot is None and not dots.isdisjoint(walk(*expressions_of(self._equations), skipping=[node])):
            return None  # a statistic of a matmul that the kernel needs anyway, such as a softmax's total
        if place.stream is None or node.axes.isdisjoint(place.stream.indices):
            return Reason.NESTED
        found = self._coordinates(node)
        return Reason.SCORES if place.stream not in self._attention or (found and found.has_reuse) else None

    def _is_repeated(self, node: Expr) -> bool:
        """Whether a reducer is read at several subscripts, or at one that several points share."""
        reducer = node.value if isinstance(node, Cast) else node
        if not isinstance(reducer, Reduce) or (found := self._coordinates(reducer)) is None:
            return False
        return found.has_reuse or self._reads[found.identity] > 1

    def _meets_a_total(self, node: Expr) -> bool:
        """Whether it has a result for each row and is inside a reducer over those rows, or is a total beside them.

        The rows may be too few to share the first's work out. And a total is best known before any row is held.
        """
        if self._dots or not isinstance(node, Reduce):
            return False
        if node.axes:
            return any(each and each.axes < node.axes for each in self._users[node])
        users = (each for each in self._equations if each.indices and node in walk(each.value))
        return any(
            isinstance(each, Reduce) and each.axes for user in users for each in walk(user.value, skipping=[node])
        )

    def _is_a_long_count(self, node: Expr) -> bool:
        """Such as each class's pixels, in a mean over classes."""
        return isinstance(node, Reduce) and node.kind == "sum" and bool(node.axes) and self._meets_a_total(node)

    def _is_needed_twice(self, node: Expr) -> bool:
        """Whether a matmul is used in loops over different indices, as logits are by a softmax and by its result."""
        matmul = node.value if isinstance(node, Cast) else node
        if matmul not in self._dots or matmul in self._streams or not self._attention.isdisjoint(self._users[matmul]):
            return False
        return len({each and each.indices for each in self._users[matmul]}) > 1

    def _crosses_another(self, node: Expr) -> bool:
        """A loop nest shares a reducer along the index that it reduces, and among reducers that have its indices."""
        own = reducers_in(node)
        bound = {index for each in own for index in each.indices}
        users = (each for each in self._equations if node in walk(each.value))
        others = (each for equation in users for each in reducers_in(equation.value) if each not in own)
        return any(not node.axes <= each.axes and not each.axes <= node.axes | bound for each in others)

    def _cut(self, node: Expr, stored: Expr, dot: Dot | None, *parts_of: Expr, pooled: tuple[Index, ...] = ()) -> bool:
        """`stored` is the node in the type that scratch should have. It may be new, and a part of other values."""
        if node in self.cuts:
            return True
        found = self._coordinates(stored, batch=dot.batch if dot else frozenset(), pooled=pooled)
        if found is None or scratch_element(stored) is None:
            return False
        has_matmul, first = bool(self._dots_in(node)), self._equations[0]
        guards = either([self._guards[each] for each in (node, *parts_of) if each in self._guards] or [()], longest=0)
        if has_matmul and dot is not None and dot.may_transpose:  # a GEMM skips the tiles that have only padding
            found = found.only_where(guards)
        if has_matmul and dot is None:  # what a reducer runs along goes last, or else what the result has last
            ordered = in_source_order(first.destination, expr.axes_in_order(node))
            dot = Dot(tuple(sorted(ordered, key=lambda index: index not in first.destination.reach))[-1:])
        if dot is None:
            order, row = in_source_order(node, found.indices), 0
        else:
            order = dot.order(stored, found.indices, is_elementwise=not has_matmul)
            row = len(dot.inner) if tuple(order[-len(dot.inner) :]) == dot.inner else 1
        name = self._rewriter.let_name(node) or ("product" if has_matmul else _name_for(node))
        self.cuts[node] = self._stores.cut(found, order, row, name, guards, first.span)
        return True

    def _dots_in(self, node: Expr) -> set[Reduce]:
        return self._dots.intersection(reducers_in(node))

    @functools.cached_property
    def _reads(self) -> Counter[tuple[Expr, ...]]:
        return Counter(found.identity for found in map(self._coordinates, self._reducers) if found)

    @functools.cached_property
    def _users(self) -> defaultdict[Expr, list[Reduce | None]]:
        """For each reducer, those that it is directly inside. None stands for an equation."""
        users = defaultdict[Expr, list[Reduce | None]](list)
        for user in (None, *self._reducers):
            for each in topmost(*(user.children if user else expressions_of(self._equations))):
                users[each].append(user)
        return users

    @functools.cached_property
    def _guards(self) -> dict[Expr, Conditions]:
        return guards_in(self._equations)


def _name_for(node: Expr) -> str:
    """After the largest tensor that it reads."""
    source = max(loads_in(node, skipping=node.axes), key=lambda each: len(each.axes), default=None)
    return "staged" if source is None else f"{source.tensor.name}_{'copy' if source is node else 'staged'}"
