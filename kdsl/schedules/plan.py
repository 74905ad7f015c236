"""What a schedule hands to the lowering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from kdsl.cost.model import Estimate
from kdsl.diagnostics import Diagnostic
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Knob, Load, Reduce, Tensor, Term, walk
from kdsl.semantics.formula import Formula, Substitution, config, dotted_name, equal, gpu, num_tiles, replaced, where
from kdsl.semantics.kernel import Equation, Kernel, Origin, Requirement, Value, expressions_of
from kdsl.semantics.prover import Prover
from kdsl.transforms.flattening import Flat

THREADS = config.warps * gpu.warp_size
IS_DYNAMIC = equal(config.grid, "dynamic")  # programs take their tiles from a counter
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each program
SLAB_NUMBER = Term("slab.number")  # the runtime sets it for each of a variant's slabs


class Strided(Index):
    """The points of an index that one program visits, when the programs that `part` counts take its tiles in turn."""

    part: Expr = ZERO


class _StridedFlat(Strided, Flat):
    pass


def part_of(index: Index) -> Index:
    return Index(f"{index.name}_part", ZERO, knob_for("split", index.name), index.tag)


def strided(index: Index) -> Strided:
    kind = _StridedFlat if isinstance(index, Flat) else Strided
    return kind(index.name, index.lo, index.hi, index.tag, part_of(index))


def is_part(index: Index) -> bool:
    """Whether the index counts the programs among which a loop is split, or their partial results."""
    return isinstance(index.hi, Knob)


def knob_for(kind: str, index_name: str) -> Knob:
    """Such as `tile.m` or `split.k`."""
    return Knob(dotted_name(f"{kind}.{index_name}"))


@dataclass(frozen=True)
class BoundsCheck(Equation):
    """Asserts that `value` is false at each point. It stores nothing, and its target's condition says when it runs."""

    message: str


@dataclass(frozen=True)
class Fusion:
    """The equations of one launch. Programs divide up `grid`. Another index is `held` whole in a tile, or looped."""

    purpose: str
    equations: tuple[Equation, ...]
    grid: tuple[Index, ...]
    held: frozenset[Index] = frozenset()
    derived: tuple[Expr, ...] = ()  # what a launch's body works out beside the equations, such as loop bounds

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*expressions_of(self.equations), *self.derived)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk(*self.expressions))

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Index))

    @cached_property
    def reducers(self) -> tuple[Reduce, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Reduce))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Load))

    @cached_property
    def accesses(self) -> tuple[Load, ...]:
        return (*self.loads, *(equation.destination for equation in self.equations))

    @property
    def is_merge(self) -> bool:
        return self.purpose == "merge"

    @property
    def has_loops(self) -> bool:
        return any(map(self.looped, self.equations)) or any(map(self.looped, self.reducers))

    def looped(self, binder: Equation | Reduce) -> tuple[Index, ...]:
        """A reducer loops even over an index of the grid, since it needs all of it."""
        given = self.held.union(self.grid) if isinstance(binder, Equation) else self.held
        return tuple(index for index in binder.indices if index not in given)


@dataclass(frozen=True)
class Tiling:
    """How a fusion's indices map to tiles. An index that has no dimension is a scalar."""

    dimensions: Mapping[Index, int]
    # The sets of indices that some one value spans, which decide the registers needed.
    footprints: tuple[tuple[Index, ...], ...] = ()
    contiguous: frozenset[Index] = frozenset()

    @property
    def rank(self) -> int:
        return 1 + max(self.dimensions.values(), default=-1)


@dataclass(frozen=True)
class Peeling:
    """The tiles of `index` start at the multiple of `vector` elements before each row of these accesses."""

    index: Index
    accesses: tuple[Load, ...]
    vector: Formula  # 1 in a call that has no use for it


class Body(Protocol):
    """The work of a launch that is not a plain loop nest."""

    def describe(self) -> Iterable[str]:
        """Lines for `kdsl explain`."""


class Missed(Exception):
    """A kernel has the look of a fast schedule's work, but cannot use it."""

    def __init__(self, node: Expr, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Launch:
    fusion: Fusion
    tiling: Tiling
    tiles: Mapping[Index, Formula]
    warps: Formula
    knobs: frozenset[str] = frozenset()  # which of stages, cache and order it obeys
    overlap: Formula = config.overlap  # where its code waits for the launch before, and lets the next start (PDL)
    starts_early: Formula = ~equal(config.overlap, "none") & ~equal(config.overlap, "within")
    body: Body | None = None  # None for the loop nest of the map and reduce schedules
    programs: Formula | None = None  # if not one for each tile of the grid
    when: Formula = TRUE  # it may run only under some settings of the knobs
    options: tuple[tuple[str, Formula], ...] = ()  # for Triton's compiler
    renames: Substitution = field(default_factory=dict)  # for all its formulas, its function's arguments included
    checks: tuple[BoundsCheck, ...] = ()  # for extra programs at the front of its grid
    once: bool = False  # a check that depends on sizes alone, so that only the first call with them needs it
    estimate: Estimate | None = None
    peeling: Peeling | None = None
    passed: Mapping[str, str] = field(default_factory=dict)  # the tensors that it gets in place of its function's own
    owner: "Variant | None" = None  # the variant of an earlier stage that it belongs to

    @property
    def code(self) -> object:
        """The same for the launches of different plans that can share a function."""
        return self.fusion, id(self.body), tuple(self.tiles.items()), self.knobs, self.overlap, self.checks

    @property
    def is_needed(self) -> Formula:
        return self.when & build.any_of(equation.target.condition for equation in self.fusion.equations)

    def tile_count(self, index: Index) -> Formula:
        return num_tiles(build.length(index) + self.margin(index), self.tiles.get(index, 1))

    def margin(self, index: Index) -> Formula:
        """The most lanes that may come before the index's first point."""
        return self.peeling.vector - 1 if self.peeling and self.peeling.index is index else ZERO

    def grid_size(self, has_work: Iterable[Formula]) -> Formula:
        """Without the programs that make bounds checks. It is 0 if the call has no use for the launch."""
        count = build.product(map(self.tile_count, self.fusion.grid)) if self.programs is None else self.programs
        return where(build.all_of((self.is_needed, *has_work)), count, 0)


@dataclass(frozen=True)
class KnobRange:
    knob: Knob
    values: tuple[Value, ...]
    default: Formula
    is_fragile: bool = False  # its best value on one shape says nothing about the next
    splits_batch: bool = False  # a split that leaves each row's sums whole
    alternatives: tuple[Formula, ...] = ()  # to the default, for the estimate to pick among
    group: str = ""  # the estimate picks among one group's alternatives at a time

    @property
    def name(self) -> str:
        return dotted_name(self.knob.name)

    def renamed(self, names: Substitution) -> "KnobRange":
        default, *alternatives = (replaced(each, names) for each in (self.default, *self.alternatives))
        knob = names.get(self.knob, self.knob)
        assert isinstance(knob, Knob)
        return replace(self, knob=knob, default=default, alternatives=tuple(alternatives))


@dataclass(frozen=True)
class Scratch:
    tensor: Tensor
    zeroed: bool = False
    otherwise: Tensor | None = None  # what launches get in its place, in a call in which it does not exist
    renames: Substitution = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    name: str
    summary: str
    launches: tuple[Launch, ...]
    scratch: tuple[Scratch, ...]
    knobs: tuple[KnobRange, ...]
    terms: Substitution  # names for formulas that the others use
    legal: tuple[Formula, ...]  # a configuration that fails one cannot run
    sensible: tuple[Formula, ...]  # one that fails these is not worth timing
    preferred: Formula = TRUE  # when an untuned call weighs this variant
    applies: Formula = TRUE  # whether it can serve a call at all, whatever the knobs
    is_portable: bool = True  # or else it needs one kind of GPU, and the interpreter cannot run it
    checks: tuple[Launch, ...] = ()  # bounds checks that run ahead of the launches
    schedule: str = ""  # the fast schedule that offers it, if any
    estimate: Formula | None = None  # microseconds for all its launches
    slabs: Formula = ONE  # how many times they run

    @property
    def main(self) -> Launch:
        """The first launch that is neither an earlier stage's nor a copy of an operand."""
        return next(each for each in self.launches if each.owner is None and each.fusion.purpose != "align")


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    schedule: str
    variants: tuple[Variant, ...]
    zeroed: Mapping[str, Formula]  # when an output has elements that no store reaches
    magnitudes: tuple[Formula, ...]  # bounds on integers that may outgrow the addresses
    origins: Mapping[Expr, Origin]
    prover: Prover
    warnings: tuple[Diagnostic, ...]
    requirements: tuple[Requirement, ...]  # the bounds checks that the host can make
