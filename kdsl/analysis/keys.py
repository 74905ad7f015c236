"""Keys that are loaded for each point: the expert in `w[ids[m], n, k]`, or the bin in `sum(m if ids[m] == e: ...)`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kdsl.analysis.operands import is_zero
from kdsl.analysis.subscripts import certain_loads
from kdsl.semantics import build
from kdsl.semantics.expr import (
    ONE,
    ZERO,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    axes_in_order,
    conjuncts,
    loads_in,
    reduces,
)


@dataclass(frozen=True)
class Key:
    value: Expr
    count: Expr  # of the values that it may have, from 0

    @property
    def indices(self) -> tuple[Index, ...]:
        return axes_in_order(self.value)

    @property
    def group(self) -> Index:
        """An index over its values."""
        return Index(f"{self.indices[0].name}_group", ZERO, self.count)

    @property
    def can_be_sorted(self) -> bool:
        return all(map(_is_from_zero, self.indices))

    @property
    def is_valid(self) -> Expr:
        return build.op("<=", ZERO, self.value) & (self.value < self.count)


@dataclass(frozen=True)
class Binned:
    """A reducer over the points whose key is `bin`."""

    key: Key
    bin: Index
    predicate: Expr  # its other conditions
    body: Expr


def _is_key(node: Expr) -> bool:
    is_loaded = node.is_integer and any(each.axes for each in loads_in(node, skipping=node.axes))
    return is_loaded and not reduces(node) and not node.optionals


def gathering_keys(body: Expr) -> Iterator[Key]:
    """Those that are a subscript at every point, and so are in range wherever the body is used."""
    for load in certain_loads(body):
        yield from keys_of(load)


def keys_of(access: Load) -> list[Key]:
    """Its subscripts that are keys by which points can be sorted."""
    keys = (Key(*pair) for pair in zip(access.subscripts, access.tensor.shape, strict=True) if _is_key(pair[0]))
    return [each for each in keys if each.can_be_sorted]


def as_binned(node: Expr) -> Binned | None:
    if not isinstance(node, Reduce) or not node.HAS_MERGE:
        return None
    conditions, body = conjuncts(node.predicate), node.body
    if node.kind == "sum" and (counted := _counted(body)) is not None:
        conditions, body = (*conditions, *conjuncts(counted[0])), counted[1]
    for test, key, index in equalities(conditions):
        if index not in node.indices and not key.value.reach.isdisjoint(node.indices):
            return Binned(key, index, build.all_of(each for each in conditions if each is not test), body)
    return None


def equalities(conditions: Iterable[Expr]) -> Iterator[tuple[Expr, Key, Index]]:
    """Each condition that a key equals an index, with those two."""
    for test in (each for each in conditions if isinstance(each, Op) and each.op == "=="):
        for value, index in (test.args, test.args[::-1]):
            if isinstance(index, Index) and _is_from_zero(index) and _is_key(value) and index not in value.reach:
                yield test, Key(value, index.hi), index


def _is_from_zero(index: Index) -> bool:
    return index.is_rectangular and index.lo is ZERO


def _counted(term: Expr) -> tuple[Expr, Expr] | None:
    """The condition of a term that is a truth value, and the 1 that it adds."""
    match term:
        case Op("int", (condition,)):
            return condition, ONE
        case Op("float" | "wide" as op, (whole,)) if found := _counted(whole):
            return found[0], build.op(op, found[1])
        case Select(condition, then, otherwise) if is_zero(otherwise):
            return condition, then
    return None
