"""Canonical arithmetic: powers, square roots, terms that cancel, and operands in either order."""

import math
from collections.abc import Hashable

from kdsl.analysis.subscripts import expression_of
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Const, Expr, Index, Load, Op
from kdsl.semantics.ops import COMPARISONS
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import facts_of
from kdsl.transforms.rewriter import Equations, Rewriter

_COMMUTATIVE = ("+", "*", "maximum", "minimum", "&", "|", "^", "==", "!=")
_MIRRORED = {">": "<", ">=": "<="}
_ORDERINGS = ("<", "<=", ">", ">=")
_LINEAR = ("+", "-", "*", "neg")
_HIGHEST_POWER = 8  # a power is written out as a product, and each squaring doubles it


def canonical_arithmetic(equations: Equations, rewriter: Rewriter) -> Equations:
    return rewriter.apply(equations, lambda node: without_cancelling_terms(_without_power(node)))


def _without_power(node: Expr) -> Expr:
    match node:
        case _ if node.is_static or node.types != F32:
            return node
        case Op("**", (base, Const(2))):
            return base * base
        case Op("**", (base, Const(0.5 | -0.5 as exponent))):
            # Unlike a root, a power of -0 or of -inf is that of its magnitude.
            root = build.op("sqrt", build.select(base > -math.inf, base + 0.0, -base))
            return root if exponent == 0.5 else 1.0 / root
    return node


def with_rsqrt(node: Expr) -> Expr:
    """`a / sqrt(b)` as `a * rsqrt(b)`, which takes one special function in place of two.

    A size's power, such as `D ** -0.5`, is a root too. `pow` branches, so Triton would not hoist it from a loop.
    """
    match node:
        case Op("**", (Op("float") as size, Const(-0.5))):
            return Op("rsqrt", (size,))
        case Op("/", (value, Op("**", (Op("float") as size, Const(0.5))))):
            return with_rsqrt(Op("/", (value, Op("sqrt", (size,)))))
        case Op("/", (Const(1), Op("sqrt", (square,)))):
            return Op("rsqrt", (square,))
        case Op("/", (value, Op("sqrt", (square,)))) if not square.is_static:
            return Op("*", (value, Op("rsqrt", (square,))))
    return node


def cancelled(value: Expr) -> Expr:
    """An integer without the terms that cancel, as in `cu[b] + (t - cu[b])`."""
    if not isinstance(value, Op) or value.op not in _LINEAR or not value.is_integer or value.is_static:
        return value
    terms = polynomial(value)
    if any(power > _HIGHEST_POWER for monomial in terms.terms for _, power in monomial):
        return value
    simpler = expression_of(terms)
    return simpler if simpler is not None and simpler.length < value.length else value


def without_cancelling_terms(node: Expr) -> Expr:
    """Only a subscript or a bound may lose the width that a cancelled term gave it."""
    match node:
        case Load() | Index():
            return node.map_children(cancelled)
        case Op("-", (whole, Op("%", (dividend, divisor)))) if whole is dividend and node.is_integer and whole.axes:
            return whole // divisor * divisor
    simpler = cancelled(node)
    return simpler if simpler.types == node.types else node


def share_equal_values(equations: Equations, rewriter: Rewriter) -> Equations:
    """Makes `a * b` and `b * a` one node, and likewise `j <= i` and `i + 1 > j`. The first spelling stands for all."""
    first: dict[Hashable, Expr] = {}

    def shared(node: Expr) -> Expr:
        if isinstance(node, Op) and node.op in COMPARISONS:  # so that `not` turns one that stands for all into another
            first.setdefault(_meaning(opposite := ~node), opposite)
        return first.setdefault(_meaning(node), node)

    return rewriter.apply(equations, shared)


def _meaning(node: Expr) -> Hashable:
    if not isinstance(node, Op) or node.is_static:  # a range must stay the very node that a shape has
        return node
    if all(each.is_integer for each in node.args) and node.op in (*_LINEAR, *_ORDERINGS):
        terms = polynomial(node) if node.is_integer else facts_of(node)[0]
        return terms, node.types, node.axes, frozenset(node.optionals)
    if node.op in _MIRRORED:
        return Op(_MIRRORED[node.op], node.args[::-1])
    return (node.op, frozenset(node.args)) if node.op in _COMMUTATIVE else node
