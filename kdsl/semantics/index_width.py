"""Bounds on integers, which decide the index width. Each is an expression of the sizes, types and options.

Nothing is taken from `in lo..hi`, which only guides made-up inputs.
"""

import functools
import math
from collections import defaultdict

from kdsl.semantics import expr
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import BOOL, INT, ONE, ZERO, Const, Expr, Index, Load, Op, Reduce, Select, element_of, walk
from kdsl.semantics.ops import OPS, Trait, apply_on_host
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import PICKS, POSITIONS, SUMS
from kdsl.semantics.static import evaluate_or

_BEYOND_64_BITS = 2**100
_UNBOUNDED = Const(_BEYOND_64_BITS)
_LONGEST = 200  # nodes, written out
LONGEST_LOOP = 2**29  # the most steps of a loop whose bounds are loaded


@expr.cached_on_node
def magnitude(node: Expr) -> Expr:
    """An upper bound on the node's absolute value, in the calls where it is an integer."""
    found = _magnitude(node)
    is_long = found.length > _LONGEST or (isinstance(found, Const) and int(found.value) > _BEYOND_64_BITS)
    return _UNBOUNDED if is_long else found


def estimate(bound: Expr, size: int = 1) -> int:
    """A magnitude's value for the widest types, where every size is `size` and every option is 1."""
    match bound:
        case Select(_, then, otherwise):
            return max(estimate(then, size), estimate(otherwise, size))
        case Op(name, args) if name != "abs":
            values = [min(estimate(each, size), _BEYOND_64_BITS) for each in args]
            if name == "**":  # Python's limit on the bits of a result is lower than this needs
                return int(min(values[0] ** min(values[1], 100), _BEYOND_64_BITS))
            return int(apply_on_host(name, *values))
    sizes = {node.name: size for node in walk(bound) if isinstance(node, expr.Size)}
    return int(evaluate_or(1, bound, defaultdict(lambda: 1, sizes)))


def points(reducer: Reduce) -> Expr:
    """An upper bound on the number of points in the reducer's domain."""
    return functools.reduce(functools.partial(_of, "*"), (_length(each, reducer.body) for each in reducer.indices))


def _length(index: Index, body: Expr) -> Expr:
    terms = polynomial(index.hi) - polynomial(index.lo)
    if not terms.atoms:
        return Const(max(int(terms.offset), 0))
    if not index.is_rectangular and (size := _dimension_along(index, body)) is not None:
        return magnitude(size)
    length = _of("+", magnitude(index.hi), magnitude(index.lo))
    return length if estimate(length) < LONGEST_LOOP or index.is_rectangular else Const(LONGEST_LOOP)


def _dimension_along(index: Index, node: Expr, depth: int = 4) -> Expr | None:
    """The size of a dimension along which each value of the index reads another element."""
    if isinstance(node, Load):
        for subscript, size in zip(node.subscripts, node.tensor.shape, strict=True):
            if all(index not in atom.reach for atom in (polynomial(subscript) - polynomial(index)).atoms):
                return size
    elif depth and (element_of(node) or (isinstance(node, Op) and node.op not in ("and", "or"))):
        return next(filter(None, (_dimension_along(index, child, depth - 1) for child in node.children)), None)
    return None


def _magnitude(node: Expr) -> Expr:
    if node.types == BOOL:
        return ONE
    if node.types.isdisjoint((ValueType.INT, ValueType.I64)):
        return ZERO
    match node:
        case Const(value):
            return Const(abs(int(value)))
        case expr.Size():
            return node
        case Op("wide" | "saturate" | "int", (value,)):
            return magnitude(value)
        case _ if node.is_static:
            return Op("abs", (node,))
        case expr.Scalar():
            return Const(2**31 if node.types == INT else 2**63)
        case Load(tensor) if tensor.splits is not None:
            return magnitude(tensor.splits)
        case _ if (element := element_of(node)) is not None:
            return _of_element(element)
        case Index(_, lo, hi):
            end = magnitude(hi)
            if not hi.is_static and estimate(end) > LONGEST_LOOP:
                return _of("+", magnitude(lo), Const(LONGEST_LOOP))
            return _of("maximum", magnitude(lo), end)
        case Select(_, then, otherwise):
            return _of("maximum", magnitude(then), magnitude(otherwise))
        case Reduce():
            return _of_reducer(node)
        case Op(name, args):
            return _of_operation(name, args)
    return _UNBOUNDED


def _of_element(element: Element) -> Expr:
    limits = {name: DTYPES[name] for name in element.choices if DTYPES[name].value_type != ValueType.F32}
    bounds = {name: Const(int(max(-each.min, each.max))) for name, each in limits.items()}
    if element.is_fixed:
        return bounds[element.name]
    result: Expr = ZERO
    for name, bound in bounds.items():
        result = Select(Op("==", (expr.Option(element.name, ValueType.CHOICE), Const(name))), bound, result)
    return result


def _of_reducer(node: Reduce) -> Expr:
    if node.kind in SUMS:
        return _of("*", magnitude(node.body), points(node))
    if node.kind in POSITIONS:
        return _of("maximum", magnitude(node.value or node.indices[0]), ONE)
    if node.kind in PICKS:
        limit = Const(2**31 if node.body.types == INT else 2**63)  # what an empty domain gives
        return _of("maximum", magnitude(node.body), limit)
    return ONE if node.kind == "prod" and magnitude(node.body) in (ZERO, ONE) else _UNBOUNDED


def _of_operation(name: str, args: tuple[Expr, ...]) -> Expr:
    a, b = magnitude(args[0]), magnitude(args[-1])
    masks = [each for each in args if _is_mask(each)]
    match name, args[-1]:
        case "+" | "-" | "*" | "maximum" | "minimum", _:
            return _of({"-": "+", "minimum": "maximum"}.get(name, name), a, b)
        case "%", _:
            return _of("-", _of("maximum", b, ONE), ONE)
        case "order_key", _:
            return _of("maximum", a, Const(2**31))
        case "&", _ if masks:
            return magnitude(masks[0])
        case "&" | "|" | "^", _:
            return _of("+", a, b)
        case "~", _:
            return _of("+", a, ONE)
        case "//" | "cdiv", Const(int(divisor)) if divisor:
            return _of("cdiv", a, Const(abs(divisor)))
        case ">>", Const(int(bits)):
            return _of("cdiv", a, Const(1 << bits))
        case "<<" | "**", _:
            return _of(name, _of("maximum", a, ONE), _of("minimum", b, Const(64)))
    return _UNBOUNDED if Trait.GROWS in OPS[name].traits and name not in ("neg", "abs") else a


def _is_mask(node: Expr) -> bool:
    """Whether the node is surely not negative, so that an `&` with it is no greater."""
    match node:
        case Const(int(value)):
            return value >= 0
        case Op("-", (Op("<<" | "**", (Const(1 | 2), _)), Const(1))):
            return True
    return (element := element_of(node)) is not None and all(DTYPES[name].min == 0 for name in element.choices)


def _of(name: str, a: Expr, b: Expr) -> Expr:
    """An op on two bounds. Unlike `build.op`, it folds constants beyond 64 bits."""
    if isinstance(a, Const) and isinstance(b, Const):
        too_large = name == "**" and math.log2(int(a.value)) * int(b.value) > 100
        return _UNBOUNDED if too_large else Const(apply_on_host(name, a.value, b.value))
    neutral = {"+": ZERO, "maximum": ZERO, "*": ONE}.get(name)
    if b is neutral or (a is b and name == "maximum"):
        return a
    return b if a is neutral else Op(name, (a, b))
