"""Sorts rows by a loaded key, so that `w[ids[m], n, k]` is a grouped GEMM and `m if ids[m] == e` a range of rows."""

import functools
from contextlib import suppress
from dataclasses import replace

from kdsl.analysis.contraction import product_of, summand_of
from kdsl.analysis.keys import Key, as_binned, gathering_keys
from kdsl.analysis.subscripts import as_division, certain_loads
from kdsl.diagnostics import Span
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.contract.matmul import matmuls_in, to_matmul
from kdsl.schedules.plan import Missed
from kdsl.schedules.plans.coordinates import Coordinates, sure_loads
from kdsl.schedules.plans.layouts import in_source_order
from kdsl.schedules.plans.sorting import Sort
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    TRUE,
    ZERO,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    axes_in_order,
    conjuncts,
    loads_in,
    reducers_in,
    reduces,
    rewrite,
    walk,
)
from kdsl.semantics.formula import Formula
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import guards_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element


class Router:
    """A routed value is one whose matmuls each take the matrix that a key picks."""

    def __init__(self, stores: Stores, rewriter: Rewriter) -> None:
        self._stores, self._rewriter = stores, rewriter
        self._key_of = functools.cache(self._find_key)
        self._sorts: dict[Key, Sort] = {}
        self.assumes: list[Formula] = []

    @property
    def stages(self) -> list[Equations]:
        """Those of the sorts so far."""
        return [stage for each in self._sorts.values() for stage in each.stages]

    def has_work(self, equations: Equations) -> bool:
        """Counts alone are not worth a sort, since atomic adds are quicker."""
        reducers = reducers_in(*expressions_of(self._rewriter.apply(equations, self._parted)))
        return any(self._key_of(each) or (_ranged(each) and each.types == F32) for each in reducers)

    def cuts(self, equations: Equations) -> tuple[list[Cut], Equations]:
        """The routed values that an equation cannot work out as it stores, and the equations that load them."""
        equations = self._rewriter.apply(equations, self._parted)
        nodes: dict[Expr, list[Index]] = {}
        for equation in equations:
            is_whole = self._key_of_store(equation) is not None
            parts = [each.body for each in topmost(equation.value)] if is_whole else [equation.value]
            for node in descend(parts, lambda each: () if self._key_of(each) else each.children):
                if key := self._key_of(node):
                    columns = [each for each in axes_in_order(node) if each not in key.indices]
                    nodes[node] = [*key.indices, *in_source_order(node, columns)]
        return self._cut(nodes, "routed", equations)

    def key_cuts(self, equations: Equations) -> tuple[list[Cut], Equations] | None:
        """A key that a reducer gives, such as a router's `argmax`, is stored before anything is sorted by it."""
        nodes = {each: list(axes_in_order(each)) for each in reduced_keys(equations)}
        return self._cut(nodes, "key", equations) if nodes else None

    def _cut(self, nodes: dict[Expr, list[Index]], name: str, equations: Equations) -> tuple[list[Cut], Equations]:
        """Each node has its indices, in the order that they should have in memory."""
        guards, cuts = guards_in(equations), dict[Expr, Cut]()
        for node, order in nodes.items():
            found, own = Coordinates({each: each for each in order}, node, TRUE), self._rewriter.let_name(node)
            cuts[node] = self._stores.cut(found, [*order], 1, own or name, guards.get(node, ()), equations[0].span)
        return list(cuts.values()), self._rewriter.replace(equations, {node: cut.load for node, cut in cuts.items()})

    def sorted(self, equations: Equations) -> Equations:
        """Over sorted rows wherever that helps. No routed value may be left inside another."""
        stores = tuple(map(self._sorted_store, equations))
        return self._rewriter.apply(stores, lambda node: self._sorted_reducer(node, equations[0].span))

    def _find_key(self, node: Expr) -> Key | None:
        """If the value's reducers are all matmuls once its rows are sorted by one key, which it always follows."""
        totals = topmost(node) if node.types == F32 and all(each.is_rectangular for each in node.reach) else []
        keys = {self._routing_key(each) if each.reach == node.reach else None for each in totals}
        if len(keys) != 1 or (key := keys.pop()) is None:
            return None
        return key if any(key.value in each.subscripts for each in sure_loads(node)) else None

    def _routing_key(self, total: Reduce) -> Key | None:
        is_box = total.predicate is TRUE and all(each.is_rectangular for each in total.indices)
        for key in gathering_keys(total.body) if total.kind in SUMS and is_box else ():
            grouped = replace(total, body=_with_subscript(total.body, key, ZERO))
            matrices = set(loads_in(grouped)).difference(loads_in(total))
            is_shared = all(each.reach.isdisjoint(key.indices) for each in (*matrices, *total.indices))
            if is_shared and not _is_in_blocks(key) and self._is_gemm(grouped) and not self._is_gemm(total):
                return key
        return None

    def _is_gemm(self, total: Reduce) -> bool:
        with suppress(Missed):
            return bool(matmuls_in(to_matmul(total, self._rewriter)))
        return False

    def _parted(self, node: Expr) -> Expr:
        """A routed matmul apart from a sum over its key's indices, such as a token's experts, and from their mask."""
        if not isinstance(node, Reduce) or node.kind not in SUMS or self._routing_key(node):
            return node
        for key in gathering_keys(node.body):
            outer = tuple(each for each in node.indices if each in key.indices)
            inner = tuple(each for each in node.indices if each not in outer)
            if not inner or not node.predicate.reach.isdisjoint(inner):
                continue
            summand = summand_of(replace(node, indices=inner))
            matmul = Reduce(node.kind, inner, TRUE, _distributed(summand.factors, key))
            if self._routing_key(matmul):
                self.assumes += [each.lo < each.hi for each in inner]
                term = summand.signed(product_of((self._rewriter.moved(node, matmul), *summand.scales)))
                return Reduce("sum", outer, node.predicate, term) if outer else build.select(node.predicate, term, ZERO)
        return node

    def _key_of_store(self, equation: Equation) -> Key | None:
        is_plain = not equation.accumulates and equation.target.role != "inout" and not reduces(equation.predicate)
        return self._key_of(equation.value) if is_plain and equation.value.reach == set(equation.indices) else None

    def _sorted_store(self, equation: Equation) -> Equation:
        if (key := self._key_of_store(equation)) is None:
            return equation
        self.assumes += [index.lo < index.hi for each in topmost(equation.value) for index in each.indices]
        group = key.group
        grouped = replace(equation, value=_with_subscript(equation.value, key, group))
        ragged = self._sort_by(key, equation.span).over_rows(grouped, group)
        return replace(ragged, indices=(group, *ragged.indices))

    def _sorted_reducer(self, node: Expr, span: Span) -> Expr:
        if not isinstance(node, Reduce) or not _ranged(node) or (binned := as_binned(node)) is None:
            return node
        plain = replace(node, predicate=binned.predicate, body=_with_subscript(binned.body, binned.key, binned.bin))
        return self._sort_by(binned.key, span).over_rows(plain, binned.bin)

    def _sort_by(self, key: Key, span: Span) -> Sort:
        if key not in self._sorts:
            self._sorts[key] = Sort(key, span, self._rewriter)
            self.assumes.append(self._sorts[key].assumes)
        return self._sorts[key]


def reduced_keys(equations: Equations) -> list[Expr]:
    """The integers with reducers by which a sum gathers its factors, or picks its terms."""
    found: list[Expr] = []
    for total in (each for each in reducers_in(*expressions_of(equations)) if each.kind in SUMS):
        tests = (each for each in conjuncts(total.predicate) if isinstance(each, Op) and each.op == "==")
        found += (part for each in (*certain_loads(total.body), *tests) for part in each.children)
    indices = {each: [node for node in walk(each) if isinstance(node, Index)] for each in found if reduces(each)}
    is_plain = (each for each, own in indices.items() if all(index.is_rectangular for index in own))
    return [each for each in is_plain if each.axes and each.is_integer and scratch_element(each)]


def _ranged(node: Reduce) -> bool:
    """Whether a sort would leave it one range of rows."""
    if (binned := as_binned(node)) is None or not set(binned.key.indices) <= set(node.indices):
        return False
    return binned.key.can_be_sorted and all(each.is_rectangular for each in node.indices)


def _is_in_blocks(key: Key) -> bool:
    """As in `expert[p // 64]`, whose rows are sorted already."""
    divisions = filter(None, map(as_division, (each for load in loads_in(key.value) for each in load.subscripts)))
    return any(op == "//" for op, *_ in divisions)


def _with_subscript(root: Expr, key: Key, group: Expr) -> Expr:
    """Only as a subscript, since arithmetic on an index may be narrower than on the key."""

    def rule(old: Expr, new: Expr) -> Expr:
        if not isinstance(new, Load) or old in captured:
            return new
        return replace(new, subscripts=tuple(group if each is key.value else each for each in new.subscripts))

    rebinding = (each for each in reducers_in(root) if not (key.value.reach | group.reach).isdisjoint(each.indices))
    captured = set(loads_in(*rebinding))
    return rewrite(root, rule)


def _distributed(factors: tuple[Expr, ...], key: Key) -> Expr:
    """`c * (a * w[e, f] + b * w[e, F + f])` as two products, each with one matrix."""
    for at, factor in enumerate(factors):
        if isinstance(factor, Op) and factor.op in ("+", "-") and all(key in gathering_keys(e) for e in factor.args):
            return build.op(factor.op, *(product_of((*factors[:at], each, *factors[at + 1 :])) for each in factor.args))
    return product_of(factors)
