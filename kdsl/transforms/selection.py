"""`top`, `argtop` and `cutoff` in terms of one primitive, which selects among integer keys.

`nth` is the greatest key such that the weights of the points at or above it exceed the rank. Without weights each point
counts 1. If there is none, it is the lowest integer. `best` is the same without weights, worked out by keeping the
greatest keys in order, and so for all ranks at once.

Where a position is wanted, it is packed into the low bits of the key. No two such keys are equal, so ties need no care.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import cast

from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, INT_ELEMENT, Element, ValueType
from kdsl.semantics.expr import (
    F32,
    I64,
    INT,
    ONE,
    TRUE,
    ZERO,
    Bitcast,
    Cast,
    Const,
    Expr,
    Index,
    Op,
    Option,
    Reduce,
    Selection,
    Size,
    element_of,
    substitute,
    walk,
)
from kdsl.semantics.formula import Formula, equal, maximum, minimum, type_name
from kdsl.semantics.index_width import estimate, magnitude
from kdsl.semantics.kernel import Kernel, Requirement, expressions_of
from kdsl.semantics.ops import COMPARISONS
from kdsl.semantics.primitives import SELECTIONS
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import over
from kdsl.transforms.canonical.binders import captures
from kdsl.transforms.rewriter import Equations, Rewriter

Select = Callable[["Nth"], Expr]  # gives the value of an `nth`

NO_KEY = Const(-(2**63))
_LAST_POSITION = Const(2**31 - 1)
_LOWEST_I32 = NO_FLOAT = Const(-(2**31))  # below the key of any float
_I32, _F32 = Element.fixed("i32"), Element.fixed("f32")


class Nth(Selection):
    """Of the kind `nth` or `best`."""

    count: Formula | None = None  # every rank is below it
    has_distinct_keys: bool = False


def selections_in(equations: Equations) -> list[Selection]:
    return [node for node in walk(*expressions_of(equations)) if isinstance(node, Selection)]


def to_nth(equations: Equations, rewriter: Rewriter) -> Equations:
    written = [each for each in selections_in(equations) if each.kind in SELECTIONS]
    packed = needing_positions(equations) if written else set()

    def rule(old: Expr, new: Expr) -> Expr:
        return as_nth(cast(Selection, new), old in packed, rewriter.prover) if old in written else new

    return rewriter.rewrite(equations, rule) if written else equations


def requirements_of(kernel: Kernel) -> Iterator[Requirement]:
    """A key has 31 bits for its position."""
    for node in selections_in(kernel.equations):
        if node.index.has_static_range:
            message = f"'{node.kind}' takes at most 2 ** 31 values of '{node.index.name}'"
            span = kernel.origins[node].span if node in kernel.origins else kernel.span
            yield Requirement(build.length(node.index) <= 2**31, message, span)


def needing_positions(equations: Equations) -> Collection[Selection]:
    """Each `argtop`, each `top` that can share its work, and each that could show the sign of a zero."""
    nodes, found = list(walk(*expressions_of(equations))), selections_in(equations)
    compared = (node for node in nodes if isinstance(node, Op) and node.op in COMPARISONS)
    shown = {child for node in set(nodes).difference(compared) for child in node.children}
    shown.update(expressions_of(equations))
    placed = {replace(each, kind="top") for each in found if each.kind == "argtop"}
    tops = (each for each in found if each.kind == "top")
    signed = {each for each in tops if each in placed or (each in shown and not each.is_integer)}
    return signed.union(each for each in found if each.kind == "argtop")


def as_nth(node: Selection, needs_position: bool, prover: Prover, select: Select = lambda nth: nth) -> Expr:
    if needs_position and can_pack(node):
        packed = Packed(node)
        return packed.result(select(packed.nth(prover)))
    plain = _on_plain_keys(node, prover)
    if not needs_position or (node.kind == "top" and node.body.is_integer):
        return _value_of(node, select(plain))
    position = _position_among_equals(plain, select)
    if node.kind == "argtop":
        return position
    return over(replace(node, predicate=node.predicate & _equal(node.index, position)), "max", node.body)


def can_pack(node: Selection) -> bool:
    return fits_33_bits(node.body) if node.body.is_integer else node.body.types == F32


def fits_33_bits(key: Expr) -> bool:
    """Whatever the call, as even a negated i32 does."""
    bound = magnitude(key)
    varies = any(isinstance(each, Size | Option) and each.is_integer for each in walk(bound))
    return not varies and estimate(bound) < 2**32


def as_own_type(key: Expr, node: Selection) -> Expr:
    """An integer result that was worked out in 64 bits."""
    if node.types == I64:
        return key
    result = build.select(_equal(key, NO_KEY) & ~_when_64_bit(node.body), _LOWEST_I32, key)
    return Cast(INT_ELEMENT, result) if node.types == INT else result


def _when_64_bit(value: Expr) -> Formula:
    """Under which choices of its type variables an integer is an i64."""
    if len(value.types) == 1:
        return Const(value.types == I64)
    if (element := element_of(value)) is None:
        return build.any_of(map(_when_64_bit, value.children))
    wide = (name for name in element.choices if DTYPES[name].value_type is ValueType.I64)
    return build.any_of(equal(type_name(element), name) for name in wide)


def halves(key: Expr) -> tuple[Expr, Expr]:
    """A stable sort by the first and then by the second is a sort by the key."""
    wide = _wide(order_key(key))
    return Cast(Element.fixed("u32"), wide), Cast(_I32, build.op(">>", wide, Const(32)))


def by_halves(node: Selection) -> Expr | None:
    """An `argtop` of wide keys as two of narrow ones."""
    is_wide = node.kind == "argtop" and node.body.is_integer and not can_pack(node)
    if not is_wide or not node.has_own_ranks or not node.index.is_rectangular:
        return None
    low, high = halves(node.body)
    place = Index(f"{node.index.name}_by_low", ZERO, build.length(node.index), node.height)
    point = replace(node, body=low, rank=place)
    if captures(node, node.index, point):
        return None
    high = substitute(high, {node.index: point})
    by_high = Selection(
        "argtop", (place,), place < over(node, "sum", ONE) if node.predicate is not TRUE else TRUE, high
    )
    return replace(point, rank=replace(by_high, rank=node.rank))


@dataclass(frozen=True)
class Packed:
    """A selection whose keys have the position below them, counted down so that the first point is the greatest.

    Below that, a float has a bit that is set for -0.
    """

    node: Selection

    @property
    def key(self) -> Expr:
        body, index = self.node.body, self.node.index
        label = _LAST_POSITION - (index - index.lo)
        if not body.is_integer:
            is_minus_zero = _equal(Bitcast(_I32, _F32, body), _LOWEST_I32)
            label = build.op("|", build.op("<<", _wide(label), ONE), is_minus_zero)
        return build.op("|", build.op("<<", _wide(order_key(body)), self._label_bits), label)

    def nth(self, prover: Prover) -> Nth:
        return replace(_on_plain_keys(self.node, prover), body=self.key, has_distinct_keys=True)

    @property
    def _label_bits(self) -> Expr:
        return Const(31 if self.node.body.is_integer else 32)

    def offset(self, found: Expr) -> Expr:
        """The position in a key, counted from the range's start."""
        label = found if self.node.body.is_integer else build.op(">>", found, ONE)
        return Cast(INT_ELEMENT, build.op("&", build.op("~", label), _LAST_POSITION))

    def result(self, found: Expr) -> Expr:
        node, is_none, key = self.node, _equal(found, NO_KEY), build.op(">>", found, self._label_bits)
        if node.kind == "argtop":
            return build.select(is_none, Const(-1), node.index.lo + self.offset(found))
        if not node.body.is_integer:
            sign = build.select(_equal(build.op("&", found, ONE), ZERO), Const(1.0), Const(-1.0))
            return Op("from_order_key", (key,)) * sign
        return as_own_type(build.select(is_none, NO_KEY, key), node)


def order_key(value: Expr) -> Expr:
    if value.is_integer:
        return value
    key = Op("order_key", (_on_the_gpu(value),))
    return key if value.types == F32 else _wide(key)  # a type variable may make it an i64


def _on_plain_keys(node: Selection, prover: Prover) -> Nth:
    plain = Nth("nth", node.indices, node.predicate, order_key(node.body), None, node.rank, ranks_needed(node, prover))
    if node.value is None:
        return plain
    return replace(plain, value=fixed_weight(node.value, node.rank), rank=rank_of_mass(node))


def counts_exactly(weight: Expr, mass: Expr) -> bool:
    return weight.is_integer and mass.is_integer


def fixed_weight(weight: Expr, mass: Expr) -> Expr:
    """As an integer, in units that suit the mass."""
    if counts_exactly(weight, mass):
        return build.select(mass > 0, minimum(maximum(_wide(weight), 0), mass), ONE)
    return Op("fixed_point", (build.as_float(weight), _on_the_gpu(build.as_float(mass))))


def rank_of_mass(node: Selection) -> Expr:
    """The most that a cutoff's fixed weights can add up to without reaching its mass."""
    assert node.value is not None
    mass = node.rank
    if not counts_exactly(node.value, mass):
        mass = fixed_weight(_on_the_gpu(build.as_float(mass)), mass)
    return maximum(mass, 1) - 1


def value_at(node: Selection, is_found: Expr, value: Expr) -> Expr:
    """The result of a `top` or a `cutoff` that may have picked a point with this value."""
    if node.is_integer:
        return as_own_type(build.select(is_found, _wide(value), NO_KEY), node)
    if node.types == F32:
        unsigned_zero = Op("from_order_key", (order_key(value),))
        return build.select(is_found, unsigned_zero if node.kind == "cutoff" else value, Const(-math.inf))
    return Reduce("max", (Index("picked", ZERO, ONE),), is_found, value)  # which has the lowest of any type


def _value_of(node: Selection, key: Expr) -> Expr:
    if node.is_integer:
        return key if len(node.types) == 1 else as_own_type(_wide(key), node)
    if node.types == F32:
        return Op("from_order_key", (key,))
    return over(replace(node, predicate=node.predicate & _equal(order_key(node.body), key)), "max", node.body)


def _position_among_equals(node: Nth, select: Select) -> Expr:
    """For keys that are too wide to pack: finds the key, and then the right one of the points that have it."""
    found, index = select(node), node.index
    ahead = over(replace(node, predicate=node.predicate & (node.body > found)), "sum", ONE)
    ties = replace(node, predicate=node.predicate & _equal(node.body, found), rank=node.rank - ahead)
    offset = build.op("~", select(replace(ties, body=build.op("~", index - index.lo), has_distinct_keys=True)))
    return build.select(offset < build.length(index), index.lo + offset, Const(-1))


def when_found(node: Reduce, prover: Prover) -> Formula | None:
    """A condition under which an `argmax` or `argtop` over a plain range always picks a point, if there is one."""
    (index,) = node.indices
    if not isinstance(node, Selection):
        return index.lo < index.hi
    count = ranks_needed(node, prover)
    return count <= build.length(index) if count is not None and prover.nonnegative(node.rank) else None


def rank_axes(node: Selection) -> frozenset[Index]:
    """The indices along which one row has several ranks or masses."""
    return node.reach - node.row_reach


def sorts_it_all(node: Selection, count: Formula) -> bool:
    """Whether the ranks grow with the row, as those of a sort or a median do."""
    sizes = {each for each in walk(build.length(node.index)) if isinstance(each, Size)}
    return bool(sizes) and sizes.issubset(walk(count))


def ranks_needed(node: Selection, prover: Prover) -> Formula | None:
    """A number that every rank is below, if the host knows one. A selection with weights has none."""
    if node.value is not None:
        return None
    greatest = build.refolded(node.rank, {axis: axis.hi - 1 for axis in node.rank.axes})
    parts = (each for each in reversed(list(walk(node.rank))) if each.is_integer)
    ends = (axis.hi for axis in node.rank.axes if axis is node.rank)
    bounds = (*ends, greatest + 1, *(bound for each in parts for bound in (each, each + 1)))
    return next((each for each in bounds if each.is_static and prover.less(node.rank, each)), None)


def _on_the_gpu(value: Expr) -> Expr:
    """A float that the host will not work out, since formulas lack these ops."""
    return Cast(_F32, value) if value.is_static else value


def _equal(a: Expr, b: Expr) -> Expr:
    return build.op("==", a, b)


def _wide(value: Expr) -> Expr:
    return Op("wide", (value,))
