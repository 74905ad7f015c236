"""The methods for long rows. Each adds its launches, and gives a selection's value in terms of their scratch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from kdsl.analysis.range_tests import range_tests
from kdsl.schedules.select.best import best_by_groups, best_by_threshold
from kdsl.schedules.select.counting import counting_sort, likely_range
from kdsl.schedules.select.merging import Sorted, merge_sort, merge_sort_segments, packed_rows
from kdsl.schedules.select.radix import radix_select
from kdsl.schedules.select.sampled import sampled_select
from kdsl.schedules.select.steps import LONGEST_SORTED, Steps
from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Op, Selection
from kdsl.semantics.formula import Formula, maximum
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import count_of
from kdsl.transforms.selection import NO_KEY, Nth, Packed, as_nth, as_own_type, can_pack, ranks_needed, sorts_it_all

_ANY_RANK = Const(-1)  # in a selection that stands for its row


class Method(ABC):
    name: str
    summary: str
    shortest = LONGEST_SORTED  # the estimate weighs it for longer rows than this
    takes_segments = False  # of a packed batch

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
        return (node.index.is_rectangular or cls.takes_segments) and cls.suits(node, prover)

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

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        return node.has_own_ranks and likely_range(node.body) is not None

    def select(self, node: Selection, needs_position: bool) -> Expr:
        offset = self.once(counting_sort, _row(node), likely_range(node.body))(node.rank)
        is_found = self.is_below(node.rank, count_of(node, self.prover))
        if node.kind == "argtop":
            return build.select(is_found, node.index.lo + offset, Const(-1))
        _, key = self.steps.at(node, offset, node.body)
        return as_own_type(build.select(is_found, Op("wide", (key,)), NO_KEY), node)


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
    takes_segments = True

    @staticmethod
    def suits(node: Selection, prover: Prover) -> bool:
        if packed_rows(node):
            return node.value is None and can_pack(node)
        return node.has_own_ranks and (can_pack(node) or (node.kind == "top" and node.body.is_integer))

    def select(self, node: Selection, needs_position: bool) -> Expr:
        def look_up(nth: Nth) -> Expr:
            row = replace(nth, rank=_ANY_RANK, count=None)
            is_packed = packed_rows(node) is not None
            at_rank = self.once(merge_sort_segments, _row(node), row) if is_packed else self.once(merge_sort, row)
            is_found = self.is_below(nth.rank, self.steps.length(nth))
            return as_own_type(build.select(is_found, Op("wide", (at_rank(nth.rank),)), NO_KEY), nth)

        return as_nth(node, needs_position, self.prover, look_up)


METHODS: tuple[type[Method], ...] = (Groups, Counting, Filtered, Radix, Merged)


def _few_ranks(node: Selection, prover: Prover) -> Formula | None:
    count = ranks_needed(node, prover)
    return maximum(count, 1) if count is not None and can_pack(node) and not sorts_it_all(node, count) else None


def _row(node: Selection) -> Selection:
    return replace(node, kind="top", rank=_ANY_RANK)
