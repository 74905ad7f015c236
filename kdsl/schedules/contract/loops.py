"""Arranges a GEMM launch's matmuls into K loops and dots."""

import functools
import itertools
from dataclasses import replace

from kdsl.analysis.lookup_tables import as_table
from kdsl.analysis.operands import element_in_dot, is_zero, stored, stored_choices, unwidened, when_i8
from kdsl.analysis.subscripts import flattened
from kdsl.schedules.contract.accumulator_init import with_accumulator_init, with_own_loops
from kdsl.schedules.contract.distances import Distance
from kdsl.schedules.contract.domain import stored_where, term_bounds, testable
from kdsl.schedules.contract.dual_gemm import concatenated
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.contract.exactness import RoundingError
from kdsl.schedules.contract.matmul import Matmul
from kdsl.schedules.contract.model import Axis, BlockLoop, Contraction, Dot, Factor, KLoop, Settings, spans
from kdsl.schedules.contract.packing import Packing
from kdsl.schedules.contract.roles import Roles, blocks_of
from kdsl.schedules.contract.tma import Tile, tma_load, tma_store
from kdsl.schedules.plan import Missed
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Const, Expr, Index, Reduce, Select, conjuncts, loads_in, walk
from kdsl.semantics.formula import fit, maximum
from kdsl.semantics.guards import guards_in
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

_FIRST_TAG = 1000  # clear of those that the checker gives out
_UNPROMOTED_TERMS = 128


def arrange(
    equations: Equations, roles: Roles, settings: Settings, rewriter: Rewriter, has_ring: bool = False
) -> Contraction:
    """Two matmuls that share their left operand have one dot, and a short loop beside another has shorter steps.

    Neither is so if the launch `has_ring` of slots, whose tiles are all alike.
    """
    equations = with_own_loops(equations, rewriter)
    guards, domain = guards_in(equations), stored_where(equations, roles)
    needed = {
        total: build.all_of(each for each in testable(guards[total], roles) if each not in conjuncts(domain))
        for total in topmost(*expressions_of(equations))
    }
    loop_of = {total: (type(total), total.indices, needed[total]) for total in needed}
    equations, inits, order = with_accumulator_init(equations, loop_of, rewriter)
    arranger = _Arranger(roles, settings, rewriter, has_ring or len(order) == 1, 1 if has_ring else 2)
    groups = ([total for total in loop_of if loop_of[total] == each] for each in order)
    loops = tuple(arranger.loop(totals, needed[totals[0]]) for totals in groups)
    tiles = (arranger.rows, settings.rows), (arranger.columns, settings.columns // settings.pieces)
    copies = tuple(tma_store(each, *tiles, settings.tma, rewriter.prover) for each in equations)
    axes = roles.batch, arranger.rows, arranger.columns
    return Contraction(*axes, domain, loops, equations, copies, settings, inits)


class _Arranger:
    def __init__(self, roles: Roles, settings: Settings, rewriter: Rewriter, same_depth: bool, in_a_dot: int) -> None:
        self._roles, self._settings, self._rewriter = roles, settings, rewriter
        self._tags, self._same_depth, self._in_a_dot = itertools.count(_FIRST_TAG), same_depth, in_a_dot
        self.rows, self.columns = Axis(roles.rows), Axis(roles.columns)

    def loop(self, totals: list[Reduce], needed: Expr) -> KLoop | BlockLoop:
        if matmuls := [each for each in totals if isinstance(each, Matmul)]:
            return self._k_loop(matmuls, needed, frozenset(self._roles.batch))
        (index,) = totals[0].indices
        counters = frozenset((*self._roles.batch, index))
        groups: dict[object, dict[Matmul, None]] = {}
        for matmul in (each for total in totals for each in blocks_of(total)):
            groups.setdefault(matmul.indices, {})[matmul] = None
        k_loops = tuple(self._k_loop(list(each), TRUE, counters) for each in groups.values())
        bodies = [build.select(total.predicate, total.body, ZERO) for total in totals]
        packing = self._packing(self.columns, counters)
        terms = tuple(zip(totals, map(packing.spread, bodies) if packing else bodies, strict=True))
        return BlockLoop(index, k_loops, terms, tuple(packing.lane_groups) if packing else (), needed)

    def _k_loop(self, matmuls: list[Matmul], needed: Expr, counters: frozenset[Index]) -> KLoop:
        axis, tile = Axis(matmuls[0].indices), self._settings.depth
        if not self._same_depth and not axis.is_ragged:
            tile = maximum(fit(axis.length, tile), 32)
        alike: dict[object, list[Matmul]] = {}
        for matmul in matmuls:
            left, right = self._sides(matmul)
            kind = (element_in_dot(right), isinstance(right, RoundingError), isinstance(matmul, Distance) and matmul)
            alike.setdefault((left, kind, matmul.predicate, matmul.fast), []).append(matmul)
        pairs = (
            each[at : at + self._in_a_dot] for each in alike.values() for at in range(0, len(each), self._in_a_dot)
        )
        dots = tuple(self._dot(pair, (axis, tile), counters) for pair in pairs)
        return KLoop(axis, tile, dots, needed, *(term_bounds(matmuls, each, self._roles) for each in (">=", "<")))

    def _dot(self, matmuls: list[Matmul], summed: Tile, counters: frozenset[Index]) -> Dot:
        settings, tag = self._settings, next(self._tags)
        left, right = self._sides(matmuls[0])
        selector = Index("half", ZERO, Const(2), tag) if len(matmuls) == 2 else None
        right = concatenated(right, self._sides(matmuls[1])[1], selector) if selector else right
        columns = Axis(tuple(replace(index, tag=tag) for index in self.columns.members))
        moved: dict[Index, Expr] = dict(zip(self.columns.members, columns.members, strict=True))
        conditions = conjuncts(matmuls[0].predicate)
        for condition in conditions:
            if not condition.axes.isdisjoint(self.rows.members) and not condition.axes.isdisjoint(moved):
                raise Missed(matmuls[0], "its condition depends on the row, the column and the summed index at once")
        left_live = build.all_of(each for each in conditions if each.axes.isdisjoint(moved))
        right_live = build.all_of(each for each in conditions if each.axes.isdisjoint(self.rows.members))
        right, right_live = (self._rewriter.substitute(each, moved) for each in (right, right_live))
        width = settings.columns
        joined = _interleaved(right, columns, selector) if selector else None
        if joined and columns.members[0] not in right_live.axes:
            (right, columns), selector, width = joined, None, 2 * width
        across = None if selector else self._packing(columns, counters, fields_only=True)
        packings = [each for each in (across, self._packing(summed[0], counters)) if each]

        def factor(value: Expr, live: Expr, own: Tile, selector: Index | None) -> Factor:
            # An operand that is the same for every block is loaded by pointers, which Triton can hoist.
            changes_with_block = counters.difference(self._roles.batch) <= value.reach
            value, live, kept = _masked(value, live, own[0], summed[0])
            copies = {}
            for condition, load in stored_choices(value) if live is TRUE and changes_with_block else ():
                if copy := tma_load(load, own, summed, selector, settings.tma & condition, self._rewriter.prover):
                    copies[load] = copy
            if (source := stored(value)) is None or as_table(source):
                spread = functools.reduce(lambda node, packing: packing.spread(node), packings, value)
                value = spread if source is None or stored(spread) is None else value
            return Factor(value, live, kept, tuple(copies.items()))

        is_short = isinstance(length := summed[0].length, Const) and int(length.value) <= _UNPROMOTED_TERMS
        return Dot(
            tuple(matmuls),
            factor(left, left_live, (self.rows, settings.rows), None),
            factor(right, right_live, (columns, width), selector),
            columns,
            selector,
            tuple(group for packing in packings for group in packing.lane_groups),
            TRUE if is_short else matmuls[0].fast,
            build.all_of(map(when_i8, (left, right))),
        )

    def _packing(self, axis: Axis, counters: frozenset[Index], fields_only: bool = False) -> Packing | None:
        index = axis.members[0]
        is_plain = len(axis.members) == 1 and index.is_rectangular and index.lo is ZERO
        return Packing(index, counters, self._rewriter.prover, self._tags, fields_only) if is_plain else None

    def _sides(self, matmul: Matmul) -> tuple[Expr, Expr]:
        sides = self._roles.sides(matmul)
        assert sides is not None, "a matmul of other roles has a launch of its own"
        return sides


def _masked(value: Expr, live: Expr, *axes: Axis) -> tuple[Expr, Expr, Expr]:
    """A `Factor`'s value, live and kept: its zero padding joins its mask, which is then parted around the load."""
    while isinstance(choice := unwidened(value), Select) and any(map(is_zero, choice.children[1:])):
        padded = is_zero(choice.otherwise)
        live = live & (choice.condition if padded else build.negate(choice.condition))
        value = choice.then if padded else choice.otherwise

    def is_tile(node: Expr) -> bool:
        return spans(node, *axes)

    along = frozenset().union(*(load.subscripts[-1].axes for _, load in stored_choices(value) if load.subscripts))
    kept = [each for each in conjuncts(live) if is_tile(each) and each.axes & along]
    tiles = list(filter(is_tile, loads_in(*kept)))
    if tiles and any(isinstance(node, Index) for node in walk(*kept, skipping=tiles)):
        kept = []  # Triton 3.6 fails to bring a mask to a dot if it has both a loaded tile and a value for each lane
    return value, build.all_of(each for each in conjuncts(live) if each not in kept), build.all_of(kept)


def _interleaved(right: Expr, columns: Axis, selector: Index) -> tuple[Expr, Axis] | None:
    """A dual GEMM's right operand as one matrix, if its two are that one's even and odd columns."""
    index = columns.members[0]
    if len(columns.members) > 1 or index.lo is not ZERO:
        return None
    both = replace(index, name=f"{index.name}_both", hi=2 * index.hi)
    joined = flattened(right, index, selector, both)
    return (joined, Axis((both,))) if joined.axes.isdisjoint((index, selector)) else None
