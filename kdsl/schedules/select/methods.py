"""The methods for long rows. Each adds its launches, and gives a selection's value in terms of their scratch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from kdsl.analysis.range_tests import range_tests
from kdsl.schedules.nest.selection import shared_reach
from kdsl.schedules.select.batches import Batch, batch_of, packed_rows
from kdsl.schedules.select.best import best_by_groups, best_by_threshold
from kdsl.schedules.select.counting import Counted, counting_sort, likely_range
from kdsl.schedules.select.merging import Sorted, merge_sort
from kdsl.schedules.select.radix import radix_select
from kdsl.schedules.select.sampled import sampled_select
from kdsl.schedules.select.steps import LONGEST_SORTED, Steps, rows_of
from kdsl.schedules.select.weighted import rank_of_cutoff
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Op, Selection
from kdsl.semantics.formula import Formula, maximum
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import count_of
from kdsl.transforms.selection import (
    NO_KEY,
    Nth,
    Packed,
    as_nth,
    as_own_type,
    can_pack,
    halves,
    rank_axes,
    ranks_needed,
    sorts_it_all,
    value_at,
)

_ANY_RANK = Const(-1)  # in a selection that stands for its row


class Method(ABC):
    name: str
    summary: str
    shortest = LONGEST_SORTED  # the estimate weighs it for longer rows than this
    takes_loaded_ranges = False

    def __init__(self, steps: Steps) -> None:
        self.steps, self.prover = steps, steps.prover
        # Selections from one row share its launches.
        self.once = functools.cache(lambda function, *args: function(steps, *args))

    @staticmethod
    @abstractmethod
    def suits(node: Selection, prover: Prover) -> bool: ...

    @abstractmethod
    def select(self, node: Selection, needs_position: bool) -> Expr: ...

    @classmethod
    def takes(cls, node: Selection, prover: Prover) -> bool:
        is_plain = all(index.is_rectangular for index in (node.index, *shared_reach(node)))
        return (is_plain or cls.takes_loaded_ranges) and cls.suits(node, prover)

    def shortened(self, node: Expr) -> Expr:
        """Another of the kernel's values, from the method's scratch if that has it."""
        return node

    def is_below(self, rank: Expr, count: Expr) -> Expr:
        return build.all_of(range_tests(rank, count, self.prover))

    def among_best(self, node: Selection, function: Callable[[Steps, Selection, Formula], Sorted]) -> Expr:
        count = _few_ranks(node, self.prover)
        assert count is not None
        best: Sorted = self.once(function, _row(node), count)
        return Packed(node).result(build.select(self.is_below(node.rank, count), best(node.rank), NO_KEY))


class Groups(Method):
    name, summary = "groups", "the maxima of a row's groups show which groups have its best keys"

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        return _few_ranks(node, prover) is not None

    def select(self, node: Selection, needs_position: bool) -> Expr:
        return self.among_best(node, best_by_groups)


class Counting(Method):
    name, summary, shortest = "counting", "programs count the keys of each value, and then place them", 1024

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._sorts: list[Counted] = []

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        return node.has_own_ranks and likely_range(node.body) is not None

    def select(self, node: Selection, needs_position: bool) -> Expr:
        self._sorts.append(self.once(counting_sort, _row(node), likely_range(node.body)))
        offset = self._sorts[-1].order(node.rank)
        is_found = self.is_below(node.rank, count_of(node, self.prover))
        if node.kind == "argtop":
            return build.select(is_found, node.index.lo + offset, Const(-1))
        return value_at(node, is_found, self.steps.at(node, offset, node.body)[1])

    def shortened(self, node: Expr) -> Expr:
        return next(filter(None, (each.known(node, self.prover) for each in self._sorts)), node)


class Filtered(Method):
    name, summary = "filtered", "programs share each row and list its likely keys, and one selects among those"

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        if node.has_own_ranks:
            return _few_ranks(node, prover) is not None
        return node.value is None or can_pack(node)

    def select(self, node: Selection, needs_position: bool) -> Expr:
        if node.has_own_ranks:
            return self.among_best(node, best_by_threshold)
        return as_nth(node, needs_position, self.prover, functools.partial(self.once, sampled_select))


class Radix(Method):
    name, summary = "radix", "programs share each row, and find the key at a rank one digit at a time"

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        return not node.has_own_ranks

    def select(self, node: Selection, needs_position: bool) -> Expr:
        return as_nth(node, needs_position, self.prover, functools.partial(self.once, radix_select))


class Merged(Method):
    name, summary = "merged", "programs sort runs of each row, which are then merged"
    takes_loaded_ranges = True

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        return bool(rank_axes(node) or packed_rows(node.index))

    def select(self, node: Selection, needs_position: bool) -> Expr:
        batch: Batch = self.once(batch_of, node.index, rows_of(node), self.steps.length(node))
        found = self._from_sorted(batch, node, needs_position)
        if batch.fits is TRUE:
            return found
        # A row that found no room is searched for each rank.
        again = self.steps.index("again", build.select(batch.fits, ZERO, self.steps.length(node)))
        inside, key, weight = self.steps.at(node, again, node.body, node.value or ONE)
        inside &= node.rank >= 0 if node.has_own_ranks else TRUE  # so that programs can still divide up the ranks
        searched: Expr = replace(node, indices=(again,), predicate=inside, body=key, value=node.value and weight)
        return build.select(batch.fits, found, _position(node, searched) if node.kind == "argtop" else searched)

    def _from_sorted(self, batch: Batch, node: Selection, needs_position: bool) -> Expr:
        is_plain = node.kind == "top" and node.body.is_integer and not batch.has_segments
        if node.value is None and (can_pack(node) or is_plain):
            return as_nth(node, needs_position, self.prover, functools.partial(self._key_at, batch, node))
        order = functools.partial(self._offset_at, batch, replace(node, value=None))
        offset = order(node.rank if node.value is None else rank_of_cutoff(self.steps, batch, node, order))
        if node.kind == "argtop":
            return _position(node, offset)
        return value_at(node, offset >= 0, self.steps.at(node, offset, node.body)[1])

    def _key_at(self, batch: Batch, node: Selection, nth: Nth) -> Expr:
        at_rank = self.once(merge_sort, batch, _row(node), replace(nth, rank=_ANY_RANK, count=None))
        is_found = self.is_below(nth.rank, self.steps.length(nth))
        return as_own_type(build.select(is_found, Op("wide", (at_rank(nth.rank),)), NO_KEY), nth)

    def _offset_at(self, batch: Batch, node: Selection, rank: Expr) -> Expr:
        """Of the point at a rank, or -1. Keys that are too wide to pack take two sorts."""
        if can_pack(node):
            packed = Packed(node)
            key = self._key_at(batch, node, replace(packed.nth(self.prover), rank=rank))
            return build.select(key > NO_KEY, packed.offset(key), Const(-1))
        low, high = halves(node.body)
        by_low = functools.partial(self._offset_at, batch, replace(node, body=low))
        offset = by_low(node.index - node.index.lo)
        moved = replace(node, predicate=offset >= 0, body=self.steps.at(node, offset, high)[1])
        return by_low(self._offset_at(batch, moved, rank))


METHODS: tuple[type[Method], ...] = (Groups, Counting, Filtered, Radix, Merged)


def _few_ranks(node: Selection, prover: Prover) -> Formula | None:
    count = ranks_needed(node, prover)
    return maximum(count, 1) if count is not None and can_pack(node) and not sorts_it_all(node, count) else None


def _position(node: Selection, offset: Expr) -> Expr:
    return build.select(offset >= 0, node.index.lo + offset, Const(-1))


def _row(node: Selection) -> Selection:
    return replace(node, kind="top", rank=_ANY_RANK)
