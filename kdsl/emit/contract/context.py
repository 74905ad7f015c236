"""What the parts of one function's writer share: its parameters, scopes and values, and the lanes of its axes."""

from __future__ import annotations

from kdsl.diagnostics import Span
from kdsl.emit import steps
from kdsl.emit.bounds import ON_HOPPER, write_checkers
from kdsl.emit.contract.values import TileValues
from kdsl.emit.formula_text import formula
from kdsl.emit.function import BINDER_NAMES, RESERVED
from kdsl.emit.names import Namer
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.schedules.contract.model import Axis, Contraction, TmaAccess, points
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import build, printing
from kdsl.semantics.expr import ZERO, Const, Expr, Index
from kdsl.semantics.formula import Formula
from kdsl.semantics.printing import Text, call

MODULES = ("kp", "slabs")  # of the runtime, as generated code names them
_PLACEMENTS = ("[:, None]", "[None, :]")


class Context:
    VALUES = TileValues

    def __init__(self, plan: Plan, launch: Launch, body: Contraction) -> None:
        namer = Namer((*RESERVED, *BINDER_NAMES, *MODULES))
        self.launch, self.body = launch, body
        self.parameters = Parameters(plan.kernel, launch.fusion, namer)
        self.checkers = write_checkers(plan, launch, self.parameters, namer, ON_HOPPER)
        self.scopes = Scopes(namer)
        self.values = self.VALUES(plan, launch, self.parameters, self.scopes, body.lane_groups)
        self.counts: list[str] = []  # parameters that are not worth a compile of their own
        self.is_short: Text | None = None  # whether the tile has half the usual rows, if it can

    def constant(self, wanted: str, value: Formula | str) -> Text:
        return Text(self.parameters.constant(wanted, value))

    def count(self, wanted: str, value: Formula | str) -> Text:
        self.counts.append(self.parameters.value(wanted, value))
        return Text(self.counts[-1])

    def flatten(self) -> Text | None:
        """Whether the loop over tiles and the loop of the sums are pipelined as one, if they can be."""
        settings = self.body.settings
        is_wanted = f"{settings.resident} > 0 and {settings.split} == 1"
        return self.constant("FLATTEN", is_wanted) if self.body.is_flat else None

    def block(self, axis: Axis, tile: Formula) -> Text:
        return self.constant(f"BLOCK_{axis.name.upper()}", tile)

    def assign(self, wanted: str, value: Text, span: Span | None = None) -> Text:
        name = self.scopes.name(wanted)
        self.scopes.current.add(steps.Assign(name, value.text), span)
        return Text(name)

    def assign_several(self, wanted: tuple[str, ...], value: Text) -> list[Text]:
        names = [self.scopes.name(each) for each in wanted]
        self.scopes.current.add(steps.Assign(", ".join(names), value.text))
        return list(map(Text, names))

    def bind(self, index: Index, value: Text, mask: Text | None = None) -> None:
        self.scopes.current.masks[index] = None if mask is None else mask.text
        self.values.define(index, (value if value.text.isidentifier() else self.assign(index.name, value)).text)

    def arange(self, length: Text, dimension: int) -> Text:
        return Text(f"tl.arange(0, {length}).to({self.parameters.int_type}){_PLACEMENTS[dimension]}")

    def bind_axis(self, axis: Axis, positions: Text, even: Text | None = None, suffix: str = "") -> None:
        """Positions count from 0 along the axis, except that a ragged one's are its index's own values."""
        first = axis.members[0]
        is_shifted = len(axis.members) == 1 and first.is_rectangular and first.lo is not ZERO
        name = self.assign(axis.name + suffix, self.from_start(first, positions) if is_shifted else positions)
        in_range = printing.apply("<", name, self.values.text(first.hi if len(axis.members) == 1 else axis.length))
        mask = self.assign(f"{name}_mask", in_range if even is None else printing.apply("|", in_range, even))
        if len(axis.members) == 1:
            self.bind(first, name, mask)
            return
        is_summed = any(axis == k_loop.axis for k_loop in self.body.k_loops)  # so each step divides afresh
        for index, digit in self.digits(axis.members, name, is_fixed=is_summed).items():
            self.bind(index, self.assign(index.name + suffix, digit), mask)

    def even(self, axis: Axis, tile: Formula) -> Text | None:
        if axis.is_ragged:
            return None
        return self.constant(f"EVEN_{axis.name.upper()}", f"divides({tile}, {formula(axis.length)})")

    def digits(self, indices: tuple[Index, ...], position: Text, is_fixed: bool = False) -> dict[Index, Text]:
        """The point at a position, the last index running fastest. Fixed lengths are compiled in."""
        found = {}
        for index in indices[:0:-1]:
            length = f"max({formula(points(index))}, 1)"
            if is_fixed:
                size = self.constant(f"{index.name.upper()}_LENGTH", length)
            else:
                size = Text(self.parameters.value(f"{index.name}_length", length))
            found[index] = self.from_start(index, printing.apply("%", position, size))
            position = printing.apply("//", position, size)
        found |= {index: self.from_start(index, position) for index in indices[:1]}
        return {index: found[index] for index in indices}

    def from_start(self, index: Index, position: Text) -> Text:
        return position if index.lo is ZERO else printing.apply("+", self.values.text(index.lo), position)

    def bind_grain(self, group: LaneGroup, start: Text, block: Text, even: Text | None) -> None:
        lanes, dimension = self.values.tiles.block(group.coarse), self.launch.tiling.dimensions[group.coarse]
        start = start if group.base is ZERO else printing.apply("+", self.values.text(group.base), start)
        run: Expr = build.op("//", group.run, Const(group.inner))
        size = self.values.text(run) if isinstance(run, Const) else self.constant("RUN", formula(run))
        positions = call("kp.runs", start, size, block, lanes, self.parameters.int_type)
        name = self.assign(group.coarse.name, Text(f"{positions}{_PLACEMENTS[dimension]}"))
        in_range = printing.apply("<", name, self.values.text(group.coarse.hi))
        self.bind(group.coarse, name, self.assign(f"{name}_mask", printing.apply("|", in_range, even or Text("False"))))

    def coordinates(self, copy: TmaAccess, *last: Text | str) -> str:
        return f"({', '.join(map(str, (*map(self.values.text, copy.leading), *last)))})"
