"""Products taken apart: into a dot's two sides, and into a scale and the rest."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from kdsl.analysis.operands import element_of, stored_operand
from kdsl.semantics import build, reducers
from kdsl.semantics.expr import (
    F32,
    INT,
    ZERO,
    Cast,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    reducers_in,
    reduces,
    rewrite,
    substitute,
)
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import Rewriter

UNSCALED = Const(1.0)
_MOST_FACTORS = 16


def factors_of(node: Expr) -> list[Expr]:
    found, pending = list[Expr](), [node]
    while pending:
        match pending.pop():
            case factor if len(found) + len(pending) >= _MOST_FACTORS:
                found.append(factor)
            case Op("*", args) as product if product.types == F32 or all(map(_is_bytes, args)):
                pending += reversed(args)
            case Op("/", (a, b)) if a is not UNSCALED:
                pending += (Op("/", (UNSCALED, b)), a)
            case Select(condition, Op("*" | "/" as op, (a, b)), otherwise) if a is otherwise and a.types == F32:
                pending += (Select(condition, b if op == "*" else Op("/", (UNSCALED, b)), UNSCALED), a)
            case factor:
                found.append(factor)
    return found


def _is_bytes(node: Expr) -> bool:
    return element_of(node).choices == ("i8",)


def as_dot(node: Reduce, is_right: Callable[[Expr], bool], may_be_empty: bool) -> Expr:
    """A sum as `sum(left * right)`, times whatever does not change along it. It is left alone if a side is missing."""
    factors = factors_of(node.body)
    inside = [each for each in factors if not each.reach.isdisjoint(node.indices)]
    left, right = [each for each in inside if not is_right(each)], [each for each in inside if is_right(each)]
    if not left or not right:
        return node
    dot = Reduce("sum", node.indices, node.predicate, Op("*", (_product(left), _product(right))))
    scaled = _product([*(each for each in factors if each not in inside), dot])
    # An empty sum is 0 even if its scale, such as one over another empty sum, is infinite.
    return build.select(build.op("==", dot, ZERO), ZERO, scaled) if may_be_empty and scaled is not dot else scaled


def with_scale_outside(node: Reduce) -> Expr:
    """A value's factors that are the same for every key, such as a scale for each feature, multiply the result."""
    assert node.value is not None
    factors = factors_of(node.value)
    inside = [each for each in factors if not each.reach.isdisjoint(node.indices)]
    if len(inside) in (0, len(factors)) or _product(inside).axes <= node.body.reach:
        return node
    mixed = replace(node, value=_product(inside))
    scaled = _product([mixed, *(each for each in factors if each not in inside)])
    return build.select(build.op("==", mixed, ZERO), ZERO, scaled)


def masks_as_predicate(node: Reduce) -> Reduce:
    """`attend(j: s if c else -inf, ...)` as `attend(j if c: s, ...)`, and likewise a term that is 0 unless `c`."""
    conditions: list[Expr] = []
    nothing = Const(0.0) if node.kind == "sum" else Const(-math.inf)
    scored = frozenset().union(*(each.reach for each in reducers_in(node.body)))

    def is_mask(condition: Expr) -> bool:
        return not reduces(condition) and not condition.axes.isdisjoint(node.indices) and condition.axes <= scored

    def unmasked(part: Expr, depth: int = 4) -> Expr:
        match part:
            case Select(condition, then, otherwise) if nothing in (then, otherwise) and is_mask(condition):
                conditions.append(condition if otherwise is nothing else build.negate(condition))
                return unmasked(then if otherwise is nothing else otherwise, depth)
            case Cast(element, value) if depth and element.value_types == F32 and node.kind == "sum":
                return Cast(element, unmasked(value, depth - 1))
            case Op("*" | "+" as op, args) if depth and (op == "*") == (node.kind == "sum"):
                kept = [
                    each for each in (unmasked(arg, depth - 1) for arg in args) if each is not Const(float(op == "*"))
                ]
                return Op(op, tuple(kept)) if len(kept) == 2 else kept[0] if kept else part
        return part

    body = unmasked(node.body) if node.kind in ("sum", "max", "sum_of_exp") and node.types == F32 else node.body
    return replace(node, predicate=build.all_of((node.predicate, *conditions)), body=body) if conditions else node


def sides_of(node: Reduce) -> tuple[Expr, Expr] | None:
    return (node.body.args[0], node.body.args[1]) if isinstance(node.body, Op) and node.body.op == "*" else None


def split_scale(score: Expr, varying: frozenset[Index], rewriter: Rewriter) -> tuple[Expr, Expr]:
    """(scale, rest), where the scale is the same for a whole tile, and so can join the exponential's own factor."""
    done: dict[Expr, tuple[Expr, Expr]] = {}

    def is_uniform(node: Expr) -> bool:
        return node.reach.isdisjoint(varying) and not reduces(node)

    def visit(node: Expr) -> tuple[Expr, Expr]:
        if node not in done:
            done[node] = parts(node)
        return done[node]

    def parts(node: Expr) -> tuple[Expr, Expr]:
        match node:
            case _ if is_uniform(node):
                return node, UNSCALED
            case Op("*", (a, b)):
                (scale_a, rest_a), (scale_b, rest_b) = visit(a), visit(b)
                return _product([scale_a, scale_b]), _product([rest_a, rest_b])
            case Op("/", (a, b)) if is_uniform(b):
                return build.op("/", visit(a)[0], b), visit(a)[1]
            case Select(condition, then, otherwise) if condition.is_static:
                sides = zip(visit(then), visit(otherwise), strict=True)
                scale, rest = (build.select(condition, *pair) for pair in sides)
                return scale, rest
            case Op("+" | "-" | "tanh" | "fast_tanh", args):
                rest = Op(node.op, tuple(_product(list(visit(each))) for each in args))
                rewriter.moved(node, rest)
                return UNSCALED, rest
        return UNSCALED, node

    return visit(score)


def split_value(value: Expr, feature: Index) -> tuple[Expr, Expr | None]:
    """A value that is stored with a scale for each key, as those two. The scale then goes on the weights."""
    factors = factors_of(value)
    wide = [each for each in factors if feature in each.axes]
    if len(wide) != 1 or len(factors) == 1 or stored_operand(wide[0]) is None or reduces(value):
        return value, None
    return wide[0], _product([each for each in factors if each is not wide[0]])


def with_fast_tanh(score: Expr, rewriter: Rewriter) -> Expr:
    def swap(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Reduce | Index | Load):
            return old
        new = Op("fast_tanh", new.args) if isinstance(new, Op) and new.op == "tanh" else new
        rewriter.moved(old, new)
        return new

    return rewrite(score, swap)


def with_float_distances(score: Expr, column: Index, near: Expr, far: Expr, rewriter: Rewriter) -> Expr:
    """`float(i - j)` as `float(i - near) - far`, which spares each element its integer arithmetic and conversion."""

    def converted(node: Expr) -> Expr | None:
        if isinstance(node, Op) and node.op == "abs":
            inner = converted(node.args[0])
            return inner and Op("abs", (inner,))
        terms = polynomial(node)
        if node.types != INT or [atom for atom in terms.atoms if column in atom.axes] != [column]:
            return None
        slope = terms.split(column)[0] if terms.powers_of(column) == {1} else terms
        if slope.atoms or abs(slope.offset) != 1:
            return None
        return Op("+" if slope.offset > 0 else "-", (Op("float", (substitute(node, {column: near}),)), far))

    def swap(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Reduce | Index | Load):
            return old
        new = (converted(new.args[0]) if isinstance(new, Op) and new.op == "float" else None) or new
        rewriter.moved(old, new)
        return new

    return rewrite(score, swap)


def by_reciprocal(node: Expr) -> Expr:
    """One division for each row of a softmax, not for each element. Its total is 0, or at least about 1."""
    match node:
        case Op("/", (weighted, Reduce("sum_of_exp", value=reducers.UNWEIGHTED) as total)) if (
            total.axes < weighted.axes
        ):
            return Op("*", (weighted, Op("/", (UNSCALED, total))))
    return node


def _product(factors: list[Expr]) -> Expr:
    kept = [each for each in factors if each is not UNSCALED]
    return functools.reduce(functools.partial(build.op, "*"), kept) if kept else UNSCALED
