"""What a launch of the Hopper GEMM does, for the lowering."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kdsl.schedules.contract.model import TUNED, Axis, Contraction, Dot, Factor, KLoop, Settings, TmaAccess, spans
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import FALSE, TRUE, Expr, Load, Reduce, Tensor, reduces
from kdsl.semantics.formula import Formula, Terms, equal, gpu, minimum, type_bytes, where

WGMMA_ROWS, CONSUMERS = 64, 2
SWIZZLE_BYTES = 128  # of a row in shared memory
STAGING_BUFFERS = 2  # through which a result's parts are stored in turn
HOPPER = Terms("hopper")
PART_SUFFIXES = ("", "_rest", "_rest_2", "_rest_3")  # of their descriptors and constants
WIDTHS = (HOPPER.main, HOPPER.rest, HOPPER.rest_2, HOPPER.rest_3)


@dataclass(frozen=True)
class Geometry:
    """How wgmmas cover a tile. Their first operand has the rows, or the columns if the operands are swapped.

    Each consumer has `stacked` slices of 64 along that side. The other side has up to four parts, each a power of two,
    as 176 is 128, 32 and 16. A subtile is a slice by a part.
    """

    settings: Settings
    pingpong: Formula  # whether the consumers take whole tiles in turn, so that each one's epilogue is hidden
    widths: tuple[Formula, ...]  # of the parts, widest first; those that a tile lacks are 0

    @property
    def first(self) -> Formula:
        return where(self.settings.swap, self.settings.columns, self.settings.rows)

    @property
    def second(self) -> Formula:
        return where(self.settings.swap, self.settings.rows, self.settings.columns)

    @property
    def stacked(self) -> Formula:
        return self.first // (where(self.pingpong, 1, CONSUMERS) * WGMMA_ROWS)

    @property
    def main(self) -> Formula:
        return self.widths[0]

    @property
    def parts(self) -> Formula:
        return 1 + build.total(minimum(each, 1) for each in self.widths[1:])

    @property
    def narrowest(self) -> Formula:
        return minimum(build.op("&", self.second, -self.second), self.main)

    def pieces(self, count: Formula) -> list[Formula]:
        """The width in which the epilogue takes each part, if it takes the main one in so many pieces."""
        return [minimum(each, self.main // count) for each in self.widths]

    def is_first(self, is_left: bool) -> Formula:
        return ~self.settings.swap if is_left else self.settings.swap

    def sizes(self, is_left: bool) -> list[Formula]:
        """Those of the parts of an operand's own axis. The first operand has one."""
        return [where(self.is_first(is_left), 0 if at else self.first, each) for at, each in enumerate(self.widths)]

    def extents(self, second: Formula) -> tuple[Formula, Formula]:
        """The rows and columns of a result that has so many lanes of the second operand."""
        return where(self.settings.swap, second, WGMMA_ROWS), where(self.settings.swap, WGMMA_ROWS, second)


@dataclass(frozen=True)
class Buffer:
    """A tile that each step brings to shared memory, by TMA or else by the producer's gathers."""

    load: Load
    element: Element
    copies: tuple[TmaAccess, ...]  # the call's options pick one
    transposed: Formula  # whether its own axis is the contiguous one
    live: Expr = TRUE  # where this fails, a gather leaves 0
    words: LaneGroup | None = None  # if an element holds several terms
    fields: int = 1  # the lanes along its own axis that an element holds

    def depth(self, terms: Formula) -> Formula:
        return terms if self.words is None else terms // self.words.run


@dataclass(frozen=True)
class Operand:
    factor: Factor
    own: Axis
    summed: Axis
    is_left: bool
    buffers: tuple[Buffer, ...]
    in_registers: bool = False  # it is worked out from its buffers, and must be wgmma's first operand
    words: tuple[LaneGroup, ...] = ()  # those that are packed along its own axis
    # What else that takes at each step, such as scales, each with the lanes that share an element.
    side_loads: tuple[tuple[Load, LaneGroup | None], ...] = ()

    @property
    def is_gathered(self) -> bool:
        return not self.buffers[0].copies


@dataclass(frozen=True)
class Sum:
    total: Reduce
    loop: KLoop
    dot: Dot
    left: Operand
    right: Operand
    term: Expr  # what one step adds to it


TmaStore = tuple[TmaAccess, ...]  # for a piece of each part


@dataclass(frozen=True)
class HopperGemm:
    contraction: Contraction
    geometry: Geometry
    sums: tuple[Sum, ...]
    stores: tuple[TmaStore | None, ...]  # for each equation
    promotes: Formula  # whether each step's sum is added outside the tensor cores
    splits_f32: Formula  # whether each product takes three of tf32
    may_permute: Formula  # whether 4-bit codes may be taken in the order that is quickest to unpack
    tile_counter: Tensor | None  # from which programs may take their tiles, if some take longer than others

    @property
    def operands(self) -> list[Operand]:
        """Those that TMA loads come first."""
        distinct = dict.fromkeys(operand for each in self.sums for operand in (each.left, each.right))
        return sorted(distinct, key=lambda each: each.is_gathered)

    @property
    def buffers(self) -> dict[Buffer, Operand]:
        """In the ring's order, each with an operand that takes it."""
        return {buffer: operand for operand in self.operands for buffer in operand.buffers}

    def sums_in(self, loop: KLoop) -> list[Sum]:
        return [each for each in self.sums if each.loop is loop]

    def operands_in(self, loop: KLoop) -> list[Operand]:
        return [each for each in self.operands if each.summed == loop.axis]

    def buffers_in(self, loop: KLoop) -> dict[Buffer, Operand]:
        return {buffer: each for buffer, each in self.buffers.items() if each.summed == loop.axis}

    @cached_property
    def hosts(self) -> dict[Buffer, Buffer]:
        """For each buffer, the one whose shared memory it has. A K loop takes over those of the loops before it."""
        found: dict[Buffer, Buffer] = {}
        kinds = {e: (operand.is_left, e.element, e.words, e.fields) for e, operand in self.buffers.items()}
        for loop in self.contraction.k_loops:
            free = list(dict.fromkeys(found.values()))
            for buffer in self.buffers_in(loop):
                found[buffer] = next((each for each in free if kinds[each] == kinds[buffer]), buffer)
                free = [each for each in free if each is not found[buffer]]
        return found

    @property
    def allocated(self) -> dict[Buffer, Operand]:
        return {buffer: operand for buffer, operand in self.buffers.items() if self.hosts[buffer] == buffer}

    def tile_bytes(self, buffer: Buffer) -> Formula:
        s = self.contraction.settings
        lanes = s.rows if self.buffers[buffer].is_left else s.columns
        return lanes // buffer.fields * buffer.depth(s.depth) * type_bytes(buffer.element)

    @property
    def gathers(self) -> bool:
        return any(each.is_gathered for each in self.operands)

    @property
    def in_registers(self) -> list[Operand]:
        return [each for each in self.operands if each.in_registers]

    @property
    def adds_steps(self) -> Formula:
        """Whether a consumer waits for each step's product, and adds it to the sum itself."""
        return self.promotes | self.splits_f32

    @property
    def permutes(self) -> Formula:
        """The producer then permutes the other operand, so that must have few rows."""
        return self.may_permute & (self.geometry.second <= 16) & (self.contraction.settings.depth >= 128)

    @property
    def may_join(self) -> Formula:
        """Whether one wgmma can take all the parts. Their rows must follow each other, each as wide as the swizzle."""
        s, g = self.contraction.settings, self.geometry
        lies_across = (~g.is_first(operand.is_left) & buffer.transposed for buffer, operand in self.buffers.items())
        has_whole_rows = equal(s.depth * TUNED.bytes, SWIZZLE_BYTES) & ~build.any_of(lies_across)
        return gpu.joins_tiles & ~self.adds_steps & (g.parts > 1) & has_whole_rows

    @property
    def is_joined(self) -> Formula:
        return FALSE if self.promotes is TRUE else HOPPER.is_joined > 0

    @property
    def consumer_registers(self) -> Formula:
        """The producer has the rest of the program's, and needs more if it has pointers or tiles."""
        is_busy = self.splits_f32 | self.gathers
        return where(self.contraction.settings.resident > 1, where(is_busy, 96, 104), where(is_busy, 216, 232))

    @property
    def vector_loads(self) -> list[tuple[Load, Axis]]:
        """Those of the epilogue that run along just one axis, such as a bias's."""
        body = self.contraction
        loads = (
            e
            for e in body.epilogue_loads
            if not reduces(e) and e.tensor.splits is None and not spans(e, body.rows, body.columns)
        )
        return [(load, axis) for load in loads for axis in (body.rows, body.columns) if spans(load, axis)]

    @property
    def tile_loads(self) -> list[Load]:
        """Those of the epilogue that have an element for each lane, such as a residual's."""
        body = self.contraction
        spanning = (each for each in body.epilogue_loads if spans(each, body.rows, body.columns))
        return [each for each in spanning if not reduces(each) and each.tensor.splits is None]

    def describe(self) -> Iterator[str]:
        yield "launch with a warp group that loads, and two that multiply"
        for operand in self.operands:
            names = " and ".join(each.load.tensor.name for each in operand.buffers)
            how = "gather" if operand.is_gathered else "TMA loads"
            yield f"  {how} {names}" + ", and the consumers work out the operand in registers" * operand.in_registers
