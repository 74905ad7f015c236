"""What a schedule hands to the emitter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from kdsl.diagnostics import Diagnostic
from kdsl.semantics.expr import ZERO, Expr, Index, Knob, Load, Reduce, Tensor, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation, Kernel, Origin, Requirement, Value, expressions_of
from kdsl.semantics.prover import Prover

Formula = str  # evaluated on the host for each new call; see kdsl.runtime.formula


@dataclass(frozen=True, eq=False)
class Strided(Index):
    """The points of an index that one program visits, when its tiles are dealt out in turn to `part`."""

    part: Expr = ZERO


def is_part(index: Index) -> bool:
    """Whether it counts the programs that share a loop, or their results."""
    return isinstance(index.hi, Knob)


@dataclass(frozen=True)
class BoundsCheck(Equation):
    """Asserts that `value` is false at each point. It stores nothing, and its target's condition says when it runs."""

    message: str


@dataclass(frozen=True)
class Fusion:
    """One launch. Programs divide up `grid`. Any other index is `held` whole in a tile, or else looped over."""

    purpose: str
    equations: tuple[Equation, ...]
    grid: tuple[Index, ...]
    held: frozenset[Index] = frozenset()
    derived: tuple[Expr, ...] = ()  # what a launch's body works out beside the equations, such as loop bounds

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return (*expressions_of(self.equations), *self.derived)

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(node for node in walk(*self.expressions) if isinstance(node, Index))

    @cached_property
    def reducers(self) -> tuple[Reduce, ...]:
        return tuple(reducers_in(*self.expressions))

    @cached_property
    def accesses(self) -> tuple[Load, ...]:
        """What it reads, then what it writes."""
        return (*loads_in(*self.expressions), *(equation.destination for equation in self.equations))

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
    footprints: tuple[tuple[Index, ...], ...]
    contiguous: frozenset[Index]

    @property
    def rank(self) -> int:
        return 1 + max(self.dimensions.values(), default=-1)


class Body(Protocol):
    """The work of a launch that has a template of its own."""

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
    knobs: frozenset[str]  # which of stages, cache and order it obeys
    overlap: Formula = "config.overlap"  # what its code does about overlapping
    starts_early: Formula = "config.overlap != 'none' and config.overlap != 'within'"
    body: Body | None = None  # None for the loop nest of the map and reduce schedules
    programs: Formula | None = None  # if not one for each tile of the grid
    when: Formula | None = None  # if it runs only under some settings of the knobs
    options: tuple[tuple[str, Formula], ...] = ()  # for Triton's compiler
    renames: Mapping[str, str] = field(default_factory=dict)  # of the variables in all its formulas
    checks: tuple[BoundsCheck, ...] = ()  # for extra programs at the front of its grid
    once: bool = False  # a check that depends on sizes alone, so that only the first call with them needs it


@dataclass(frozen=True)
class KnobRange:
    name: str
    values: tuple[Value, ...]
    default: Formula
    is_fragile: bool = False  # its best value on one shape says nothing about the next


@dataclass(frozen=True)
class Scratch:
    tensor: Tensor
    zeroed: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    name: str
    summary: str
    launches: tuple[Launch, ...]
    scratch: tuple[Scratch, ...]
    knobs: tuple[KnobRange, ...]
    terms: Mapping[str, Formula]  # names for formulas that the others use
    legal: tuple[Formula, ...]  # a configuration that fails one cannot run
    sensible: tuple[Formula, ...]  # one that fails these is not worth timing
    preferred: Formula  # when an untuned call should take this variant
    applies: Formula = "True"  # whether it can serve a call at all, whatever the knobs
    needs_table: bool = False  # it runs only where a table has verified it
    checks: tuple[Launch, ...] = ()  # bounds checks that run ahead of the launches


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
