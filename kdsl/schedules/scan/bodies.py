"""What each way of running a sweep hands to its lowering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kdsl.schedules.plan import Launch, Tiling
from kdsl.schedules.scan.factors import Factor
from kdsl.schedules.scan.fetching import Fetched
from kdsl.schedules.scan.linear import Combine
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.rows import Rows
from kdsl.schedules.scan.slots import Slots
from kdsl.schedules.scan.sweep import Sweep
from kdsl.schedules.stream.body import TmaLoad
from kdsl.schedules.tma import View
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Knob, Load
from kdsl.semantics.formula import Formula

CONSUMER_COLUMNS = 64  # of the state, which are the rows of a wgmma


@dataclass(frozen=True, eq=False)
class Loop:
    sweep: Sweep

    def describe(self) -> Iterable[str]:
        return self.sweep.describe("in registers, a step at a time")


@dataclass(frozen=True, eq=False)
class HopperLoop:
    sweep: Sweep
    across: Index  # counts the state's lines, which need nothing of one another
    held: Index  # runs along a line
    sharers: Knob  # the threads that share one
    unrolled: Formula  # steps
    vectors: Mapping[Index, tuple[Expr, ...]]  # what is worked out for a tile of steps at once, by its other index

    def shared_bytes(self, tiles: Mapping[Index, Formula]) -> Formula:
        """For the vectors, and for the states of a chunk that is run again."""
        vectors = build.total(tiles[index] * len(own) for index, own in self.vectors.items())
        states = tiles[self.across] * tiles[self.held] * len(self.sweep.recalled)
        return 4 * tiles[self.sweep.time] * (vectors + states)

    def describe(self) -> Iterable[str]:
        return self.sweep.describe(f"in registers, a step at a time, with all of {self.held.name} in one warp")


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
    exponent: Load | None  # of the decay, if that is a float
    keeps: Load | None

    @property
    def places(self) -> list[Load]:
        return [each for each in (self.term, self.decay, self.exponent, self.keeps) if each is not None]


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
    """The launch's own tiling is that of the state's transpose."""

    sweep: Sweep
    matrix: Matrix
    keys: Tiling  # with a row for each step
    values: Tiling  # with a column for each step
    prepared: Mapping[Factor, Load]  # what an earlier launch leaves in scratch, each at a sequence's first chunk
    offsets: Mapping[Factor, Formula]  # of those with one column, which lie end to end in one tensor

    @property
    def vectors(self) -> Load:
        return self.prepared[Factor("decay")]

    def describe(self) -> Iterable[str]:
        decay = f"a decay for each {self.matrix.rows.name}" if self.matrix.has_row_decays else "one decay"
        correction = " and a rank-one correction" if self.matrix.correction else ""
        return self.sweep.describe(f"in chunks on the tensor cores, with {decay}{correction}")


@dataclass(frozen=True, eq=False)
class HopperChunks:
    chunked: Chunked
    loads: Mapping[Load, TmaLoad]
    factors: Mapping[Load, View]  # by their places in scratch
    stores: Mapping[Load, TmaLoad]  # those that TMA makes, by their destinations
    checkpoints: View | None
    flags: Load  # whether each consumer's work is to be redone, which is one subscript more

    def describe(self) -> Iterable[str]:
        return self.chunked.describe()


@dataclass(frozen=True, eq=False)
class ChunkRedo:
    chunked: Chunked
    flags: Load

    def describe(self) -> Iterable[str]:
        return ["launch to redo, a step at a time, the sequences that met NaN or infinity"]


@dataclass(frozen=True, eq=False)
class Preparation:
    chunked: Chunked
    slots: Slots
    block: Formula  # the rows that it takes at a time, if each has a decay
    fetched: Fetched | None = None  # in Gluon

    def describe(self) -> Iterable[str]:
        kinds = dict.fromkeys(each.kind for each in self.chunked.prepared)
        return [f"launch over all the chunks at once, for their {', '.join(kinds)}"]


@dataclass(frozen=True, eq=False)
class RowSums:
    """Its tiles have a row for each step of one chunk."""

    sweep: Sweep
    rows: Rows
    slots: Slots
    block: Formula  # the state's rows that it takes at a time
    flag: Load  # whether the chunk is to be redone
    fetched: Fetched | None = None  # in Gluon

    def describe(self) -> Iterable[str]:
        names, written = (
            dict.fromkeys(each.target.name for each in own) for own in (self.sweep.steps, self.rows.stores)
        )
        yield f"launch over all the chunks at once, from the checkpoints of {' and '.join(names)}"
        yield f"  sum along {self.rows.matrices[0].columns.name} on the tensor cores, and write {', '.join(written)}"


@dataclass(frozen=True, eq=False)
class RowRedo:
    sweep: Sweep
    flag: Load

    def describe(self) -> Iterable[str]:
        return ["launch to redo, a step at a time, the chunks that met NaN or infinity"]
