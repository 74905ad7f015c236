"""A contraction's launches as Triton functions: how programs find their tiles."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from kdsl.emit.contract.context import Context
from kdsl.emit.contract.loops import Loops
from kdsl.emit.contract.results import ResultWriter
from kdsl.emit.formula_text import formula
from kdsl.emit.scopes import Scope
from kdsl.emit.templates import template
from kdsl.emit.written import Written, written
from kdsl.schedules.contract.model import Contraction, SplitKMerge, points
from kdsl.schedules.contract.wave_tail import backs_up, can_halve_rows, can_have_tail
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import build, printing
from kdsl.semantics.expr import FALSE
from kdsl.semantics.formula import Formula
from kdsl.semantics.printing import Text, call


def write_contraction(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    assert isinstance(launch.body, Contraction)
    body, settings = launch.body, launch.body.settings
    context = Context(plan, launch, body)
    walk = Walk(context, settings.rows, settings.columns, is_split=True, has_tail=can_have_tail(body))
    turn = context.scopes.name("turn")
    with context.scopes.loop(is_last_pass=False) as scope:
        tile = walk.find_tile(context.constant("GROUP", settings.group))
        heights = _heights(context, tile) if can_halve_rows(body) else None
        height = heights.height if heights else walk.height
        with context.scopes.loop(is_last_pass=False) if heights else nullcontext(Scope()) as sized:
            totals = Loops(context, tile.row, height, tile.column, tile.part).write()
            results = ResultWriter(context, tile.row, height)
            piece, pieces = Text(context.scopes.name("piece")), context.constant("PIECES", settings.pieces)
            parts = results.parts(totals, tile.column, walk.width) if body.partials else None
            whole = results.piece(totals, tile.column, walk.width, piece, pieces)
    fields = {
        "turn": turn,
        "persistent": None if body.rows.is_ragged else context.constant("PERSISTENT", f"{settings.resident} > 0"),
        "flatten": context.flatten(),
        "split": context.constant("SPLIT", settings.split),
    }
    return render(
        "contract.jinja",
        "contraction",
        context,
        name,
        summary,
        walk=walk,
        body=scope.body,
        heights=heights,
        sized=sized.body,
        parts=parts,
        whole=whole,
        piece=piece,
        pieces=pieces,
        **fields,
    )


def write_merge(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    assert isinstance(launch.body, SplitKMerge)
    body = launch.body.contraction
    context = Context(plan, launch, body)
    walk = Walk(
        context,
        launch.tiles[body.rows.members[0]],
        launch.tiles[body.columns.members[0]],
        is_split=False,
        has_tail=False,
    )
    with context.scopes.loop(is_last_pass=False) as scope:
        tile = walk.find_tile(Text("1"))
        whole = ResultWriter(context, tile.row, walk.height).merged(tile.column, walk.width)
    return render(
        "contract.jinja",
        "merge",
        context,
        name,
        summary,
        walk=walk,
        body=scope.body,
        whole=whole,
        is_ragged=body.rows.is_ragged,
    )


def render(file: str, macro: str, context: Context, name: str, summary: str, **fields: Any) -> Written:
    parameters = context.parameters
    function = {
        "name": name,
        "summary": summary,
        "parameter_groups": parameters.groups(),
        "unspecialized": list(dict.fromkeys(parameters.unspecialized() + context.counts)),
        "checkers": context.checkers,
        "int_type": parameters.int_type,
        "setup": context.scopes.current.body,
    }
    return written(name, getattr(template(file).module, macro)(function | fields), parameters)


@dataclass(frozen=True)
class Tile:
    row: Text
    column: Text
    part: Text


@dataclass(frozen=True)
class Heights:
    """The names with which a tile's work is compiled once for each height."""

    halves: Text
    rows_left: Text
    is_short: Text
    height: Text


def _heights(context: Context, tile: Tile) -> Heights:
    rows = context.body.rows.members[0]
    left = context.assign(f"{rows.name}_left", printing.apply("-", context.values.text(rows.hi), tile.row))
    context.is_short, height = Text(context.scopes.name("short")), context.scopes.name("HEIGHT")
    context.values.tiles.resized[rows] = height
    return Heights(context.constant("HALVES", context.body.settings.halved_tail), left, context.is_short, Text(height))


class Walk:
    """Numbers the tiles: by batch, then by part, then by row and column."""

    def __init__(self, context: Context, rows: Formula, columns: Formula, is_split: bool, has_tail: bool) -> None:
        self._context, body = context, context.body
        self.program, self.number = context.scopes.name("pid"), context.scopes.name("tile")
        self.overlap = context.constant("OVERLAP", context.launch.overlap)
        self.height, self.width = context.block(body.rows, rows), context.block(body.columns, columns)
        self._parts = context.constant("SPLIT", body.settings.split) if is_split else None
        across = body.settings.column_tiles if has_tail else f"tiles({formula(body.columns.length)}, {columns})"
        self._columns = context.count(f"{body.columns.name}_tiles", across)
        self._first: Text | None = None
        if has_tail:
            self._first = context.count(f"first_{body.columns.name}_tile", body.settings.first_tile)
        self._ends: Text | None = None
        if body.rows.is_ragged:
            self._rows = self._count_ragged_tiles()
        else:
            self._rows = context.count(f"{body.rows.name}_tiles", f"tiles({formula(body.rows.length)}, {rows})")
        batches = build.product(map(points, body.outer))
        self._batches = context.count("batches", batches) if body.outer else None
        self.count = " * ".join(map(str, filter(None, (self._batches, self._parts, self._rows, self._columns))))

    def find_tile(self, group: Text) -> Tile:
        context, body = self._context, self._context.body
        names = ("matrix", f"{body.rows.name}_tile", f"{body.columns.name}_tile")
        place = call("kp.place", self.number, self._rows, self._columns, group)
        if body.has_whole_rows and self._batches is not None:
            place = call("kp.place_whole_rows", self.number, self._rows, self._batches, self._parts or "1", group)
        matrix, row, column = context.assign_several(names, place)
        part = Text("0")
        if self._parts is not None:
            part = context.assign("part", printing.apply("%", matrix, self._parts))
            matrix = printing.apply("//", matrix, self._parts)
            for index in body.partials[0].subscripts[1].axes if body.partials else ():
                context.bind(index, part)
        for index, digit in context.digits(body.outer, matrix).items():
            context.bind(index, digit)
        if body.owner is not None and self._ends is not None:
            owner, row = context.assign_several((body.owner.name, "own_tile"), call("kp.find_owner", row, self._ends))
            context.bind(body.owner, context.from_start(body.owner, owner))
        start = printing.apply("*", row, self.height)
        if body.rows.is_ragged:
            start = context.from_start(body.rows.members[0], start)
        elif not isinstance(context.launch.body, SplitKMerge) and (when := backs_up(body)) is not FALSE:
            length = context.values.text(body.rows.length)
            start = call("kp.tile_start", row, self.height, length, context.constant("BACKS_UP", when))
        column = column if self._first is None else printing.apply("+", self._first, column)
        return Tile(
            context.assign(f"{body.rows.name}_start", start),
            context.assign(f"{body.columns.name}_start", printing.apply("*", column, self.width)),
            part,
        )

    def _count_ragged_tiles(self) -> Text:
        context, body, scopes = self._context, self._context.body, self._context.scopes
        rows, owner, int_type = body.rows.members[0], body.owner, context.parameters.int_type
        if owner is None:
            bounds = map(context.values.text, rows.children[:2])
            return context.assign(f"{rows.name}_tiles", call("kp.count_tiles", *bounds, "True", self.height, int_type))
        lanes = context.constant(f"{owner.name.upper()}_LANES", f"next_power_of_2({formula(points(owner))})")
        with scopes.branch() as scope:
            every = context.assign(
                f"every_{owner.name}", context.from_start(owner, Text(f"tl.arange(0, {lanes}).to({int_type})"))
            )
            mask = context.assign(f"{every}_mask", printing.apply("<", every, context.values.text(owner.hi)))
            context.bind(owner, every, mask)
            bounds = map(context.values.text, rows.children[:2])
            counts = context.assign("counts", call("kp.count_tiles", *bounds, mask, self.height, int_type))
        scopes.current.body += scope.body
        self._ends = context.assign("ends", call("tl.cumsum", counts, "0"))
        return context.assign(f"{rows.name}_tiles", call("tl.sum", counts, "0"))
