"""The Hopper variant as Gluon functions: the kernel, its loader, and the work of each warp group that multiplies."""

from __future__ import annotations

from typing import Any

from kdsl.emit.contract.context import Context
from kdsl.emit.contract.function import Walk, render
from kdsl.emit.contract.results import ResultWriter
from kdsl.emit.contract.values import TileValues
from kdsl.emit.written import Written
from kdsl.schedules.contract.hopper import WGMMA_ROWS, WIDTH, HopperGemm
from kdsl.schedules.contract.model import BlockLoop
from kdsl.schedules.contract.packing import Repeat
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import printing
from kdsl.semantics.expr import ZERO, Load, walk
from kdsl.semantics.printing import Text, call

_NAMES = ("ring", "outbox", "step", "totals", "slab", "HALF", "counter")


class _SlabValues(TileValues):
    def repeated(self, node: Repeat, value: Text) -> Text:
        return value  # a run covers the tile


class _SlabContext(Context):
    VALUES = _SlabValues

    def arange(self, length: Text, dimension: int) -> Text:
        return call("slabs.lanes", length, str(dimension), self.parameters.int_type)


def write_specialised(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    assert isinstance(launch.body, HopperGemm)
    return _Writer(_SlabContext(plan, launch, launch.body.contraction), launch.body).write(name, summary)


class _Writer:
    def __init__(self, context: Context, specialised: HopperGemm) -> None:
        self._context, self._specialised, self._body = context, specialised, context.body
        settings = self._body.settings
        self._walk = Walk(context, settings.rows, settings.columns, is_split=False, has_tail=False)
        self._names = {each: Text(context.scopes.name(each)) for each in _NAMES}
        self._slabs = context.constant("SLABS", f"{settings.rows} // {2 * WGMMA_ROWS}")

    def write(self, name: str, summary: str) -> Written:
        context, specialised, loop = self._context, self._specialised, self._body.loops[0]
        copies = (specialised.left, specialised.right, specialised.result)
        descriptors = [context.parameters.descriptor(each.view, "True") for each in copies]
        with context.scopes.loop(is_last_pass=False) as scope:
            tile = self._walk.find_tile(context.constant("GROUP", self._body.settings.group))
            is_blocked, counter = isinstance(loop, BlockLoop), self._names["counter"]
            bounds = (loop.index.lo, loop.index.hi) if isinstance(loop, BlockLoop) else (ZERO, loop.axis.length)
            with context.scopes.loop(is_last_pass=False) as step:
                if isinstance(loop, BlockLoop):
                    context.bind(loop.index, counter)
                depth = "0" if is_blocked else counter
                at = [
                    context.coordinates(copy, start, depth)
                    for copy, start in zip(copies, (tile.row, tile.column), strict=False)
                ]
                adding = self._add(tile.row, tile.column)
            storing = self._store(tile.row, tile.column)
            span = [*map(context.values.text, bounds), "1" if is_blocked else str(WIDTH)]
        fields = {
            "walk": self._walk,
            "names": self._names,
            "slabs": self._slabs,
            "stages": context.constant("STAGES", self._body.settings.stages),
            "descriptors": descriptors,
            "find_tile": scope.body,
            "span": span,
            "each_step": step.body,
            "at": at,
            "adding": adding,
            "storing": storing,
        }
        return render(
            "contract_hopper.jinja", "kernel", context, name, summary, **fields, arguments=context.parameters.names()
        )

    def _add(self, row: Text, column: Text) -> dict[str, Any]:
        context, values, loop = self._context, self._context.values, self._body.loops[0]
        term, product = self._specialised.term, self._body.dots[0].matmuls[0]
        with context.scopes.loop(is_last_pass=False) as scope:
            if isinstance(loop, BlockLoop):
                self._bind_slab(row, column, "")
                for group in loop.lane_groups:
                    context.bind(group.coarse, printing.apply("//", column, values.text(group.run)))
                for node in walk(term, skipping=[product]):  # so that they arrive while the product runs
                    if isinstance(node, Load) and product not in walk(node):
                        values.text(node)
            names = self._names
            block = context.assign(
                "block", call("slabs.multiply", names["ring"], names["step"], names["HALF"], names["slab"], self._slabs)
            )
            if isinstance(loop, BlockLoop):
                values.define(product, block.text)
            value = values.text(term) if isinstance(loop, BlockLoop) else block
        return {"steps": scope.body, "value": value}

    def _store(self, row: Text, column: Text) -> dict[str, Any]:
        context, equation, total = self._context, self._body.equations[0], self._body.totals[0]
        with context.scopes.loop(is_last_pass=False) as scope:
            start = self._bind_slab(row, column, "_out")
            name = context.assign(
                context.values.name_for(total), Text(f"{self._names['totals']}[{self._names['slab']}]")
            )
            context.values.define(total, name.text)
            value = ResultWriter(context, start, Text(str(WGMMA_ROWS))).rounded(equation)
            at = context.coordinates(self._specialised.result, start, column)
        return {"steps": scope.body, "at": at, "value": value}

    def _bind_slab(self, row: Text, column: Text, suffix: str) -> Text:
        context, body, names = self._context, self._body, self._names
        start = context.assign(
            f"slab{suffix}_start", Text(f"{row} + ({names['HALF']} * {self._slabs} + {names['slab']}) * {WGMMA_ROWS}")
        )
        context.bind_axis(body.rows, printing.apply("+", start, context.arange(Text(str(WGMMA_ROWS)), 0)), None, suffix)
        even = context.even(body.columns, body.settings.columns)
        context.bind_axis(body.columns, printing.apply("+", column, context.arange(self._walk.width, 1)), even, suffix)
        return start
