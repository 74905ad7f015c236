"""Finds accesses to `2 * i` and `2 * i + 1`, or to `i, 0` and `i, 1`. Only as one access are they vectorised."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kdsl.schedules.plan import Tiling
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Load, Op, Option, Select, walk
from kdsl.semantics.ops import DIVISIONS
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover


@dataclass(frozen=True)
class Pair:
    """Under `condition`, the last subscripts are `base + 2 * index` and the one after it, and both are in range."""

    even: Load
    odd: Load
    index: Index
    base: Expr
    condition: Expr
    is_own_dimension: bool = False  # the subscripts end in `index, 0` and `index, 1` instead, as for complex numbers

    @property
    def row(self) -> Load:
        return Load(self.even.tensor, self.even.subscripts[: -2 if self.is_own_dimension else -1])


def find_pairs(accesses: Iterable[Load], tiling: Tiling, prover: Prover) -> list[Pair]:
    """No access is in two pairs."""
    rows: dict[object, list[Load]] = {}
    for access in accesses:
        tensor = access.tensor
        if len(tensor.shape) > tensor.folded and not tensor.optional and tensor.condition is TRUE:
            rows.setdefault((tensor, access.subscripts[:-1], access.reach), []).append(access)
    found: list[Pair] = []
    for row in rows.values():
        taken: set[Load] = set()
        for even, odd in itertools.permutations(row, 2):
            if taken.isdisjoint((even, odd)) and (pair := next(_pairings(even, odd, tiling, prover), None)):
                taken |= {even, odd}
                found.append(pair)
    return found


def _pairings(even: Load, odd: Load, tiling: Tiling, prover: Prover) -> Iterator[Pair]:
    index = next((each for each in even.reach if tiling.dimensions.get(each) == tiling.rank - 1), None)
    if index is None or not index.is_rectangular or index.lo is not ZERO:
        return
    if _are_components(even, odd, index):
        yield Pair(even, odd, index, ZERO, TRUE, is_own_dimension=True)
    if any(index in each.reach for each in (*even.subscripts[:-1], *even.reach - {index})):
        return
    seconds = _alternatives(odd.subscripts[-1])
    for condition, first in _alternatives(even.subscripts[-1]).items():
        if condition in seconds and polynomial(seconds[condition]) == polynomial(first + 1):
            base = build.refolded(first, {index: ZERO})
            steps_by_two = polynomial(first) == polynomial(base + 2 * index)
            if steps_by_two and index not in base.reach and _is_in_range(first, even.tensor.shape[-1], prover):
                yield Pair(even, odd, index, base, condition)


def _are_components(even: Load, odd: Load, index: Index) -> bool:
    tensor, others = even.tensor, (*even.subscripts[:-2], *even.reach - {index})
    if tensor.role == "scratch" or tensor.shape[tensor.folded :][-2:] != (index.hi, Const(2)):
        return False
    is_last = even.subscripts[-2:] == (index, ZERO) and odd.subscripts[-1] is ONE
    return is_last and not any(index in each.reach for each in others)


def _is_in_range(first: Expr, size: Expr, prover: Prover) -> bool:
    """A proof takes it that no divisor is 0, which only a mask could ensure."""
    divisors = (n.args[1] for n in walk(first) if isinstance(n, Op) and n.op in DIVISIONS)
    sure = all(isinstance(each, Const) for each in divisors)
    return sure and prover.nonnegative(first) and prover.less(first + 1, size)


def _alternatives(subscript: Expr) -> dict[Expr, Expr]:
    """The subscript under each setting of an option that picks it."""
    if isinstance(subscript, Select) and isinstance(subscript.condition, Option):
        return {subscript.condition: subscript.then, ~subscript.condition: subscript.otherwise}
    return {TRUE: subscript}
