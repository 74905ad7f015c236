"""What each way of running a sweep hands to its lowering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kdsl.schedules.plan import Launch, Tiling
from kdsl.schedules.scan.factors import Factor
from kdsl.schedules.scan.linear import Combine
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Index, Load
from kdsl.semantics.formula import Formula


@dataclass(frozen=True, eq=False)
class Loop:
    sweep: Sweep

    def describe(self) -> Iterable[str]:
        return self.sweep.describe("in registers, a step at a time")


@dataclass(frozen=True, eq=False)
class Stepwise:
    """Each of its launches is a loop nest that one program runs by itself, with a barrier after it."""

    sweep: Sweep
    before: tuple[Launch, ...]
    during: tuple[Launch, ...]
    after: tuple[Launch, ...]
    tail: tuple[Launch, ...]

    def describe(self) -> Iterable[str]:
        return self.sweep.describe("in scratch, a step at a time")


@dataclass(frozen=True)
class Totals:
    """Where each part of a split scan leaves its own steps, combined into one."""

    term: Load
    decay: Load | None
    keeps: Load | None

    @property
    def places(self) -> list[Load]:
        return [each for each in (self.term, self.decay, self.keeps) if each is not None]


@dataclass(frozen=True, eq=False)
class Scan:
    sweep: Sweep
    combines: tuple[Combine, ...]
    part: Index | None  # counts the programs that share a sequence, in the order of the steps
    earlier: Index | None  # runs over those too, for a part to take in the totals before its own
    totals: tuple[Totals, ...]
    totalled: int | None = None  # the state whose totals are all that this launch works out

    def describe(self) -> Iterable[str]:
        if self.totalled is not None:
            return [f"launch to total each part of {self.sweep.states[self.totalled].name}, if the scan is split"]
        return self.sweep.describe("by a scan of each tile")


@dataclass(frozen=True, eq=False)
class Chunked:
    """The launch's own tiling is that of the state. `chunk` is that of the values with a row for each step."""

    sweep: Sweep
    matrix: Matrix
    chunk: Tiling
    prepared: Mapping[Factor, Load]  # what an earlier launch leaves in scratch, each at a sequence's first chunk

    def describe(self) -> Iterable[str]:
        decay = f"a decay for each {self.matrix.rows.name}" if self.matrix.has_row_decays else "one decay"
        correction = " and a rank-one correction" if self.matrix.correction else ""
        return self.sweep.describe(f"in chunks on the tensor cores, with {decay}{correction}")


@dataclass(frozen=True, eq=False)
class Preparation:
    chunked: Chunked
    slot: Index  # counts the chunks, through all the segments if there are any
    offsets: Load | None  # where a segment starts
    block: Formula  # the rows that it takes at a time, if each has a decay

    def describe(self) -> Iterable[str]:
        kinds = dict.fromkeys(each.kind for each in self.chunked.prepared)
        return [f"launch over all the chunks at once, for their {', '.join(kinds)}"]
