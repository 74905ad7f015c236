"""What a launch of the contract schedule does, for the lowering."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kdsl.analysis.operands import is_as_loaded, without_tf32
from kdsl.schedules.contract.distances import Distance
from kdsl.schedules.contract.epilogue_reduction import TileReduce
from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.schedules.tma import View
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Const, Expr, Index, Load, Op, Reduce, Size, loads_in, walk
from kdsl.semantics.formula import Formula, Terms, config, equal
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.printing import show, show_domain

TUNED = Terms("launch")  # those of the one GEMM in a variant that has knobs
HAS_TAIL = equal(config.tail, "halved")


@dataclass(frozen=True)
class Axis:
    """One dimension of a tile. It runs through every point of its indices, the last fastest."""

    members: tuple[Index, ...]

    @property
    def name(self) -> str:
        return "".join(index.name for index in self.members)

    @property
    def is_ragged(self) -> bool:
        return not self.members[0].is_rectangular

    @property
    def length(self) -> Expr:
        return build.product(map(points, self.members))

    @property
    def bounds(self) -> tuple[Expr, Expr]:
        """Positions count from 0, except that a ragged axis's are its index's own values."""
        return (self.members[0].lo, self.members[0].hi) if self.is_ragged else (ZERO, self.length)


def spans(node: Expr, *axes: Axis) -> bool:
    """Whether the node varies along each of the axes."""
    return not any(node.axes.isdisjoint(axis.members) for axis in axes)


def points(index: Index) -> Expr:
    length = build.length(index)
    return length if _is_count(length) else build.op("maximum", length, ZERO)


def _is_count(node: Expr) -> bool:
    """Whether the length is plainly never negative."""
    if isinstance(node, Op) and node.op in ("*", "+", "exact_div", "cdiv", "//"):
        return all(map(_is_count, node.args))
    return isinstance(node, Size) or (isinstance(node, Const) and int(node.value) >= 0)


@dataclass(frozen=True)
class TmaAccess:
    """How TMA moves a tile: `leading` are its first coordinates, and the tile's two come last."""

    view: View
    when: Formula
    leading: tuple[Expr, ...]
    transposed: Formula = FALSE  # whether those two change places


@dataclass(frozen=True)
class Factor:
    value: Expr
    live: Expr  # where this fails it is not loaded, and counts as 0
    kept: Expr  # where this fails it is zeroed after the load, which such a mask would have kept from vectorising
    copies: tuple[tuple[Load, TmaAccess], ...]

    @property
    def is_computed(self) -> bool:
        return not is_as_loaded(self.value) or self.kept is not TRUE

    @property
    def transposed(self) -> Formula:
        """When TMA loads it with its own axis contiguous, and not the summed one."""
        return build.any_of(copy.transposed for _, copy in self.copies)


@dataclass(frozen=True)
class Dot:
    """Both factors have the summed axis last.

    In a dual GEMM `selector` picks one of the two matmuls. Without it their columns are interleaved, as in memory.
    """

    matmuls: tuple[Matmul, ...]
    left: Factor
    right: Factor
    columns: Axis  # the right factor's own
    selector: Index | None
    lane_groups: tuple[LaneGroup, ...]
    fast: Expr
    is_integer: Formula  # whether it adds up in i32

    @property
    def is_tf32(self) -> bool:
        """Whether the spec lets it round both factors to tf32."""
        return all(without_tf32(each.value) is not each.value for each in (self.left, self.right))

    @property
    def is_interleaved(self) -> bool:
        return len(self.matmuls) == 2 and self.selector is None


@dataclass(frozen=True)
class KLoop:
    """A loop along the summed axis."""

    axis: Axis
    tile: Formula
    dots: tuple[Dot, ...]
    needed: Expr  # where this fails, no result uses the sums
    starts: tuple[Expr, ...]  # a lane has no terms before any of these positions
    ends: tuple[Expr, ...]  # nor from any of these on

    @property
    def totals(self) -> tuple[Reduce, ...]:
        return tuple(matmul for dot in self.dots for matmul in dot.matmuls)

    def describe(self) -> Iterator[str]:
        yield f"loop over {show_domain(self.axis.members)}{_proviso(self.needed)}"
        for dot in self.dots:
            kind = "one wide dot for" if len(dot.matmuls) == 2 else "dot"
            yield f"  {kind} {' and '.join(show(each.body) for each in dot.matmuls)}"
            if copied := dict.fromkeys(load.tensor.name for load, _ in dot.left.copies + dot.right.copies):
                yield f"    TMA can load {' and '.join(copied)}"
            for run, axis in dict.fromkeys((show(group.run), group.fine.name) for group in dot.lane_groups):
                yield f"    what {run} values of {axis} share is loaded once"


@dataclass(frozen=True)
class BlockLoop:
    """A loop over blocks of K, as with block scales, that adds up a function of each block's matmuls."""

    index: Index
    k_loops: tuple[KLoop, ...]
    terms: tuple[tuple[Reduce, Expr], ...]  # each sum, with what one block adds to it
    lane_groups: tuple[LaneGroup, ...]
    needed: Expr

    @property
    def totals(self) -> tuple[Reduce, ...]:
        return tuple(total for total, _ in self.terms)

    def describe(self) -> Iterator[str]:
        yield f"loop over the blocks {show_domain((self.index,))}{_proviso(self.needed)}"
        yield from (f"  {line}" for k_loop in self.k_loops for line in k_loop.describe())


def _proviso(needed: Expr) -> str:
    return "" if needed is TRUE else f", if {show(needed)}"


@dataclass(frozen=True)
class Settings:
    """A GEMM's configuration. The defaults are those of the one that is tuned."""

    rows: Formula
    columns: Formula
    depth: Formula
    split: Formula
    warps: Formula = config.warps
    stages: Formula = config.stages
    tma: Formula = TUNED.tma
    swap: Formula = TUNED.swap  # whether the right factor is the dot's first operand
    resident: Formula = TUNED.resident  # programs on each SM if they are persistent, or else 0
    pieces: Formula = config.pieces  # the epilogue's subtiles
    group: Formula = config.group
    first_tile: Formula = TUNED.first_tile  # along the columns
    column_tiles: Formula = TUNED.column_tiles
    halved_tail: Formula = HAS_TAIL


@dataclass(frozen=True)
class Contraction:
    """Each program takes tiles of rows by columns, for one point of the batch and one part of the sums at a time."""

    batch: tuple[Index, ...]
    rows: Axis
    columns: Axis
    domain: Expr  # a tile with no lane in it is skipped
    loops: tuple[KLoop | BlockLoop, ...]
    equations: tuple[Equation, ...]
    copies: tuple[TmaAccess | None, ...]  # for each equation's store
    settings: Settings
    inits: Mapping[Reduce, Expr]  # what a sum starts from, which takes in a sum of an earlier loop
    part: Index | None = None  # counts the split-K partials
    partials: tuple[Load, ...] = ()  # for each sum, where a split-K partial goes

    @property
    def k_loops(self) -> tuple[KLoop, ...]:
        return tuple(each for loop in self.loops for each in (loop.k_loops if isinstance(loop, BlockLoop) else (loop,)))

    @property
    def block_loops(self) -> tuple[BlockLoop, ...]:
        return tuple(loop for loop in self.loops if isinstance(loop, BlockLoop))

    @property
    def dots(self) -> tuple[Dot, ...]:
        return tuple(dot for k_loop in self.k_loops for dot in k_loop.dots)

    @property
    def totals(self) -> tuple[Reduce, ...]:
        """The sums that the equations use."""
        taken_in = set(matmuls_in(*self.inits.values()))
        return tuple(total for loop in self.loops for total in loop.totals if total not in taken_in)

    @property
    def lane_groups(self) -> tuple[LaneGroup, ...]:
        owners: tuple[Dot | BlockLoop, ...] = (*self.dots, *self.block_loops)
        return tuple(group for each in owners for group in each.lane_groups)

    @property
    def epilogue_loads(self) -> list[Load]:
        return loads_in(*expressions_of(self.equations), skipping=self.totals)

    @property
    def has_tma(self) -> bool:
        return any(self.copies) or any(dot.left.copies or dot.right.copies for dot in self.dots)

    @cached_property
    def tile_reductions(self) -> tuple[TileReduce, ...]:
        """The epilogue's reductions that a later launch merges."""
        nodes = walk(*expressions_of(self.equations))
        return tuple(node for node in nodes if isinstance(node, TileReduce) and node.tiles)

    @cached_property
    def row_reductions(self) -> tuple[TileReduce, ...]:
        """Those that the epilogue finishes."""
        nodes = walk(*expressions_of(self.equations))
        return tuple(node for node in nodes if isinstance(node, TileReduce) and not node.tiles)

    @property
    def has_whole_rows(self) -> bool:
        """Whether a tile must have all the columns, since the epilogue reduces along them."""
        return bool(self.row_reductions)

    @property
    def has_pieces(self) -> bool:
        """Whether the epilogue may take a few columns at a time."""
        reduces = self.tile_reductions or self.has_whole_rows
        return not (self.block_loops or self.inits or reduces)

    def may_hide_nan(self, dot: Dot) -> bool:
        """Whether a term that its condition leaves out is 0 times something, which is NaN if that is not finite."""
        matmul, axes = dot.matmuls[0], self.rows.members + self.columns.members
        return not matmul.is_integer and not matmul.predicate.axes.isdisjoint(axes)

    @property
    def may_redo_sums(self) -> bool:
        """Whether a tile may have to add some of its terms again, one by one."""
        return any(self.may_hide_nan(dot) or isinstance(dot.matmuls[0], Distance) for dot in self.dots)

    @property
    def is_flat(self) -> bool:
        """Whether every tile runs the same one loop, so that its loads can start while the tile before is stored."""
        loop = self.loops[0]
        if len(self.loops) > 1 or isinstance(loop, BlockLoop) or self.domain is not TRUE:
            return False
        if not loop.needed.is_static or loop.starts or loop.ends:
            return False
        return not (self.rows.is_ragged or loop.axis.is_ragged or self.may_redo_sums)

    @property
    def owner(self) -> Index | None:
        """The index that picks the rows' range, if they are ragged."""
        return next((index for index in self.batch if index in self.rows.members[0].reach), None)

    @property
    def outer(self) -> tuple[Index, ...]:
        return tuple(index for index in self.batch if index is not self.owner)

    def describe(self) -> Iterator[str]:
        roles = {"rows": self.rows.members, "columns": self.columns.members, "batch": self.batch}
        yield "launch over " + "; ".join(f"{role} {show_domain(each)}" for role, each in roles.items() if each)
        if self.domain is not TRUE:
            yield f"  skip a tile that has no point with {show(self.domain)}"
        yield from (f"  {line}" for loop in self.loops for line in loop.describe())
        for equation, copy in zip(self.equations, self.copies, strict=True):
            action = "add atomically to" if equation.accumulates else "store"
            yield f"  {action} {equation.target.name}" + ", by TMA where it is aligned" * (copy is not None)


@dataclass(frozen=True)
class SplitKMerge:
    """Adds up the split-K partials in order, and then runs the epilogue."""

    contraction: Contraction

    def describe(self) -> Iterator[str]:
        yield "launch to merge the parts, if the sums are split"
