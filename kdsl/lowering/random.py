"""`uniform`. A Philox call gives four numbers, which neighbouring lanes share wherever that is provably right."""

import math

from kdsl.ir import ops
from kdsl.ir.values import F32, I64, NONE, Value, broadcast
from kdsl.lowering.parameters import flag
from kdsl.lowering.scope import Scope
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Load, Op, Select
from kdsl.semantics.formula import Formula, equal, where
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key

_WORDS = 4  # of one call
_UNUSED_KEY = -(2**63)


def uniform(scope: Scope, node: Op) -> Value:
    *leading, last = map(scope.tensor, node.args)
    seed, *others = leading or [ops.full((), _UNUSED_KEY, I64)]
    arguments, type = (seed, last, tuple(reversed(others))), broadcast((seed, last, *others), F32)
    axis, dimensions = NONE, scope.launch.tiling.dimensions
    for index in sorted(node.args[-1].axes & dimensions.keys(), key=sort_key):
        shares_calls = flag(f"{index.name.upper()}_IN_FOURS", _shares_calls(scope, node, index))
        axis = ops.choose(shares_calls, dimensions[index], axis)
    if axis is NONE:
        return ops.call(type, "kl.uniform", *arguments)
    return ops.call(type, "kl.uniform4x" if type.layout is None else "hopper.uniform4x", *arguments, axis)


def _shares_calls(scope: Scope, node: Op, index: Index) -> Formula:
    """When each four lanes along the index need just the four words of one call."""
    dimensions, peeling = scope.launch.tiling.dimensions, scope.launch.peeling
    origins = scope.tile_origins.get(index)
    if not origins or any(each is not index and dimensions.get(each) == dimensions[index] for each in node.reach):
        return FALSE
    *leading, last = node.args
    conditions = [equal(peeling.vector, 1)] if peeling and peeling.index is index else []

    def from_origin(origin: Expr) -> Formula:
        if isinstance(origin, Select) and origin.condition.is_static:
            return where(origin.condition, from_origin(origin.then), from_origin(origin.otherwise))
        fours = _Fours(index, origin)
        return build.all_of((fours.counts_up(last), *map(fours.stays, leading)))

    return build.all_of((*conditions, *map(from_origin, origins)))


class _Fours:
    """How integers change within each four lanes of an index, whose tiles start whole tiles past `origin`."""

    def __init__(self, index: Index, origin: Expr) -> None:
        self._index, self._origin = index, origin

    def counts_up(self, node: Expr) -> Formula:
        """When the node is a multiple of 4 in the first lane, and one more in each of the others."""
        terms = polynomial(node)
        if self._index in terms.atoms:
            return self._is_aligned(terms - Polynomial.atom(self._index) + polynomial(self._origin))
        for atom in sorted(terms.atoms, key=sort_key):
            if isinstance(atom, Op) and atom.op == "%" and self._index in atom.reach:  # as of a flattened index
                return self._divides_evenly(*atom.args) & self._is_aligned(terms - Polynomial.atom(atom))
        return FALSE

    def stays(self, node: Expr) -> Formula:
        """When the node is the same in all four lanes."""
        if self._index not in node.reach:
            return TRUE
        if isinstance(node, Op) and node.op == "//" and (evenly := self._divides_evenly(*node.args)) is not FALSE:
            return evenly
        return build.all_of(map(self.stays, node.children)) if isinstance(node, Op | Load) else FALSE

    def _divides_evenly(self, dividend: Expr, divisor: Expr) -> Formula:
        """When no multiple of the divisor falls inside the four."""
        if not divisor.is_static or not divisor.is_integer:
            return FALSE
        return self.counts_up(dividend) & self._is_aligned(polynomial(divisor)) & (divisor > 0)

    def _is_aligned(self, terms: Polynomial) -> Formula:
        """When a sum is the same multiple of 4 in all four lanes."""
        if not terms.is_integral:
            return FALSE
        conditions = [self.stays(atom) for atom in sorted(terms.atoms, key=sort_key)]
        for monomial, factor in terms.terms.items():
            if (needed := _WORDS // math.gcd(_WORDS, int(factor))) > 1:
                known = build.product(sorted((atom for atom, _ in monomial if atom.is_static), key=sort_key))
                conditions.append(equal(known % Const(needed), 0))
        return build.all_of(conditions)
