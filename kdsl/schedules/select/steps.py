"""The launches that work out selections from long rows ahead of the equations, with scratch between them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TypeVar, cast

from kdsl.analysis.subscripts import load_along, whole_dimension
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds
from kdsl.diagnostics import Span
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.nest.estimate import with_estimate
from kdsl.schedules.nest.extents import footprints
from kdsl.schedules.nest.fusion import holding, unsplit_reducers
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.selection import is_search
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.nest.variants import Arrangement, arrangements
from kdsl.schedules.plan import Fusion, KnobRange, Launch, Scratch, Variant
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Index,
    Load,
    Op,
    Operand,
    Selection,
    Size,
    Tensor,
    axes_in_order,
    loads_in,
    rewrite,
    substitute,
    walk,
)
from kdsl.semantics.formula import Formula, cdiv, fit, gpu, largest, minimum, next_power_of_2
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.reducers import points_in
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, layout, scratch_element, scratch_limit
from kdsl.transforms.segments import segments_of
from kdsl.transforms.selection import rank_axes, selections_in

S = TypeVar("S", bound=Selection)
I64 = Element.fixed("i64")
LONGEST_SORTED = 4096  # keys of 64 bits that one program sorts without spilling
_WARPS, _MOST_WARPS = 4, 32
_MOST_OF_KNOBS = {"tile": 2048, "split": 128}  # along a long row

Expansion = Callable[[Launch], Iterable[Launch]]  # what runs in place of a step's launch


@dataclass(frozen=True)
class Table:
    """Scratch that has some elements for each row."""

    tensor: Tensor
    rows: tuple[Index, ...]

    def __call__(self, *subscripts: Expr) -> Load:
        return Load(self.tensor, (*(each - each.lo for each in self.rows), *subscripts))


@dataclass(frozen=True)
class Tiles:
    """A row's index as the number of a tile, and a lane in that."""

    tile: Index
    lane: Index

    @property
    def offset(self) -> Expr:
        return self.tile * self.lane.hi + self.lane


class Steps:
    """Collects one variant."""

    def __init__(self, equations: Equations, rewriter: Rewriter) -> None:
        self.rewriter, self.prover, self.applies = rewriter, rewriter.prover, list[Formula]()
        self.when: Formula = TRUE  # the options under which the selection in hand is used
        self.needed: dict[Expr, Formula] = {}  # the same for the reducers in it
        self._span: Span = equations[0].span
        self._steps: list[tuple[Fusion, Expansion]] = []
        self._scratch: list[Scratch] = []
        self._tables: list[Tensor] = []
        accesses = loads_in(*expressions_of(equations), *(each.destination for each in equations))
        tensors = dict.fromkeys(load.tensor for load in accesses)
        sizes = [build.product(each.shape) for each in tensors if not each.optional]
        self.largest_argument = largest(sizes)  # in elements
        self._most_scratch = scratch_limit(sizes)  # many short rows would have histograms far larger than themselves
        self._sizes: dict[Formula, Formula] = {}
        self._stored: dict[Expr, Expr] = {}
        self._long = set[Index]()  # of the rows
        self._names = {node.name for node in walk(*expressions_of(equations)) if isinstance(node, Index)}

    def index(self, name: str, length: Expr | int) -> Index:
        """One whose name the spec does not use, so that it has a tile of its own."""
        while name in self._names:
            name += "_"
        return Index(name, ZERO, build.as_node(length))

    def size(self, name: str, value: Formula) -> Size:
        """One that the host works out for each call."""
        size = Size(self.rewriter.reserve(name))
        self._sizes[size] = value
        return size

    def length(self, node: Selection) -> Formula:
        return self.points(node.index)

    def points(self, index: Index) -> Formula:
        return points_in(index, self.prover)

    def tiles(self, node: Selection, kind: str, size: Expr | int) -> Tiles:
        name, count = node.index.name, cdiv(self.length(node), size)
        return Tiles(self.index(f"{name}_{kind}", count), self.index(f"{name}_in_{kind}", size))

    def at(self, node: Selection, offset: Expr, *parts: Expr) -> list[Expr]:
        """Whether the point so far along the row is in the domain, and then these parts of the selection there."""
        changes = {node.index: node.index.lo + offset}
        predicate, *moved = (self.rewriter.substitute(each, changes) for each in (node.predicate, *parts))
        return [(offset < self.length(node)) & predicate, *moved]

    def table(self, name: str, element: Element, rows: tuple[Index, ...], *sizes: Expr, zeroed: bool = False) -> Table:
        shape = (*layout(rows, self.prover).values(), *sizes)
        tensor = Tensor(self.rewriter.reserve(name), element, shape, "scratch", condition=self.when)
        self._scratch.append(Scratch(tensor, zeroed))
        self._tables.append(tensor)
        return Table(tensor, rows)

    def store(
        self, place: Load, value: Expr, indices: Iterable[Index], when: Expr = TRUE, adds: bool = False
    ) -> Equation:
        return Equation(place.tensor, place.subscripts, value, tuple(indices), when, adds, self._span)

    def launch(
        self, *equations: Equation, held: Iterable[Index] = (), purpose: str = "", then: Expansion = lambda one: [one]
    ) -> None:
        """Programs divide up the indices that are not held. A `merge` has no knobs of its own."""
        whole = frozenset(held)
        grid = tuple(index for index in equations[0].indices if index not in whole and index.is_rectangular)
        self._steps.append((holding(Fusion(purpose, equations, grid), whole.__contains__, self.rewriter), then))

    def by_program(
        self,
        *equations: Equation,
        held: Iterable[Index] = (),
        step: Operand = 1,
        warps: int = _WARPS,
        likely: Mapping[str, Formula] = MappingProxyType({}),
        estimate: Estimate | None = None,
        purpose: str = "",
        then: Expansion = lambda one: [one],
    ) -> None:
        """A launch with no knobs. Each point of its grid has a program, and its loops take `step` points at a time.

        Unless it is given an estimate, that goes by the `likely` lengths of loaded ranges, by name.
        """

        def settled(launch: Launch, fusion: Fusion) -> Launch:
            fusion, tiling = tile_fusion(replace(fusion, purpose=purpose))
            known = {index: next_power_of_2(build.length(index)) for index in fusion.held}
            known |= dict.fromkeys(fusion.grid, ONE)
            tiles = {index: known.get(index, build.as_node(step)) for index in tiling.dimensions}
            count = fit(warps, largest(footprints(tiling, tiles)) // gpu.warp_size)
            return replace(launch, fusion=fusion, tiling=tiling, tiles=tiles, warps=count)

        def as_usual(node: Expr) -> Expr:
            if isinstance(node, Index) and not node.is_rectangular:
                return replace(node, hi=likely.get(node.name.rstrip("_"), node.hi))
            return node

        def expansion(launch: Launch) -> Iterable[Launch]:
            usual = replace(launch.fusion, equations=self.rewriter.apply(launch.fusion.equations, as_usual))
            time = estimate or with_estimate(settled(launch, usual)).estimate
            # Programs that start early crowd onto the first SMs to have room, which a long search would pay for.
            starts_early = FALSE if any(map(is_search, launch.fusion.reducers)) else launch.starts_early
            return then(replace(settled(launch, launch.fusion), estimate=time, starts_early=starts_early))

        self.launch(*equations, held=held, purpose="merge", then=expansion)

    # A program for each row. Its time is all latency, since ptxas does not interleave the shuffles of a thread's keys.
    merge = functools.partialmethod(by_program, warps=_MOST_WARPS, purpose="merge")

    def selected(self, node: Selection, select: Callable[[Selection], Expr]) -> Expr:
        """What `select` gives for the node, which it gets with plain rows and no reducers."""
        node = self.prepared(node)
        wholes, changes = self._whole_rows(node)
        found = select(self.prepared(self.on_plain_rows(node)))
        for each in topmost(*node.children):
            if stored := self._stored.get(substitute(each, changes)):
                self._stored[each] = substitute(stored, wholes)
        return self.rewriter.substitute(found, wholes)

    def on_plain_rows(self, node: Selection) -> Selection:
        """Scratch has a row for every token of a packed or a padded batch, whichever of them are used."""
        row = self.rewriter.substitute(replace(node, rank=ZERO), self._whole_rows(node)[1])
        return self.rewriter.moved(node, replace(cast(Selection, row), rank=node.rank))

    def _whole_rows(self, node: Selection) -> tuple[dict[Index, Index], dict[Index, Expr]]:
        """The ragged index that each whole one stands for, and the substitution that brings those in."""
        wholes, changes = dict[Index, Index](), dict[Index, Expr]()
        for index in (each for each in rows_of(node) if not each.is_rectangular):
            if segments := segments_of(index):
                whole = self.index(f"any_{index.name}", segments.total)
                changes[segments.batch] = Op("segment_of", (Load(segments.offsets, (segments.count,)), whole))
            elif load := load_along(node.body, index):
                whole = self.index(f"any_{index.name}", whole_dimension(index, load).hi)
            else:
                continue
            wholes[whole], changes[index] = index, whole
        return wholes, changes

    def prepared(self, node: S) -> S:
        """With the reducers in it loaded from scratch, so that every launch sees the very same keys."""
        self._long.add(node.index)
        values = Materialiser(self.rewriter)
        for each in topmost(*node.children):
            indices = axes_in_order(each)
            if each not in self._stored and scratch_element(each) and all(index.is_rectangular for index in indices):
                ordered = tuple(sorted(indices, key=lambda index: index is node.index))
                name, when = self.rewriter.let_name(each) or f"row_{each.kind}", self.needed.get(each, self.when)
                store = values.store(each, name, ordered, self._span, when)
                self.rewriter.reserve(store.target.name)
                self._stored[each] = store.destination
        if values.stores:
            self._scratch += map(Scratch, values.tensors)
            self._tables += values.tensors
            stores = values.stores.values()
            for indices in dict.fromkeys(each.indices for each in stores):
                self._add(tuple(each for each in stores if each.indices == indices))
        return self.rewriter.moved(node, cast(S, node.map_children(lambda part: rewrite(part, self._stored.get))))

    def variant(self, name: str, summary: str, equations: Equations, preferred: Formula) -> Variant:
        self.applies.append(build.total(build.product(each.shape) for each in self._tables) <= self._most_scratch)
        self._add(self.rewriter.replace(equations, self._stored))
        fusions, expansions = zip(*self._steps, strict=True)
        variant = make_variant(Arrangement(name, summary, fusions, tuple(self._scratch)))
        launches = tuple(new for old, then in zip(variant.launches, expansions, strict=True) for new in then(old))
        variant = replace(variant, launches=launches, applies=build.all_of(self.applies), preferred=preferred)
        terms = {**self._sizes, **scratch_facts(self._tables), **variant.terms}
        return replace(variant, terms=terms, knobs=tuple(map(self._capped, variant.knobs)))

    def _capped(self, knob: KnobRange) -> KnobRange:
        """What follows a selection is often heavy, as a random draw for each key is, and large tiles of it spill."""
        kind, _, index = knob.name.partition(".")
        if kind not in _MOST_OF_KNOBS or index not in (each.name for each in self._long):
            return knob
        return replace(knob, default=minimum(knob.default, _MOST_OF_KNOBS[kind]), alternatives=())

    def _add(self, equations: Equations) -> None:
        """Equations of the general schedule. Programs share a row if it is one of the long ones."""
        indices = (node for node in walk(*expressions_of(equations)) if isinstance(node, Index))
        lengths = set(map(build.length, self._long))
        is_long = any(build.length(each) in lengths for each in indices) or has_other_rows(equations)
        offered = {each.name: each for each in arrangements(equations, self.rewriter)}
        held = [index for fusion in offered["row"].fusions for index in fusion.held] if "row" in offered else []
        selects_again = bool(selections_in(equations)) and not any(map(has_sizes, held))  # among the best, say
        wanted = ["split"] * is_long + ["row"] * selects_again + ["tokens", "tiled", "looped"]
        chosen = next((offered[name] for name in wanted if name in offered), list(offered.values())[-1])
        for scratch in chosen.scratch:
            self.rewriter.reserve(scratch.tensor.name)
        self._scratch += chosen.scratch
        when = build.any_of(each.target.condition for each in equations)
        self._steps += [(fusion, lambda one: [replace(one, when=when)]) for fusion in chosen.fusions]


def has_other_rows(equations: Equations) -> bool:
    """Whether a reducer runs along something else than a selection's row or ranks, so that a split could pay."""
    selections = selections_in(equations)
    own = {each.index for each in selections}.union(*map(rank_axes, selections))
    return any(
        not own.issuperset(each.indices) for each in unsplit_reducers(equations) if any(map(has_sizes, each.indices))
    )


def has_sizes(index: Index) -> bool:
    """Whether its range may be long. One that numbers and options decide seldom is."""
    return any(isinstance(node, Size) for node in walk(index))


def rows_of(node: Selection, with_ranks: bool = False) -> tuple[Index, ...]:
    return tuple(index for index in axes_in_order(node) if with_ranks or index in node.row_reach)


def in_caches(rows: Iterable[Index], latency: Formula, for_a_row: Formula) -> Estimate:
    """For work on lists that stay in the caches, which a loop nest's estimate overrates. Both are in cycles."""
    work = in_microseconds(build.product(map(build.length, rows)) * for_a_row / gpu.sms)
    limit = Limit("its selection has many keys to gather, scatter or search", work)
    return Estimate(in_microseconds(fitted.nest_launch + latency) + work, (limit,))


def costing_as(stand_in: Equation) -> Expansion:
    """For a launch that does most of its work only on rare data, the estimate of one that has none of that work."""

    def estimated(launch: Launch) -> list[Launch]:
        usual = replace(launch, fusion=replace(launch.fusion, equations=(stand_in,)))
        return [replace(launch, estimate=with_estimate(usual).estimate)]

    return estimated
