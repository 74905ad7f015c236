"""The loops that work out one tile's sums."""

from kdsl.emit import steps
from kdsl.emit.contract.context import Context
from kdsl.emit.contract.factors import FactorWriter
from kdsl.emit.formula_text import formula
from kdsl.emit.operands import Operands
from kdsl.emit.operators import both
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.model import Axis, BlockLoop, Dot, KLoop
from kdsl.semantics import build, printing
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Load, Reduce, conjuncts, walk
from kdsl.semantics.printing import Text, call


def sum_type(total: Reduce, context: Context) -> str:
    """The type in which a sum is accumulated."""
    dot = next((dot for dot in context.body.dots if total in dot.matmuls), None)
    if dot is None:
        return context.values.dtype(total)
    fixed: dict[Expr, str] = {TRUE: "tl.int32", FALSE: "tl.float32"}
    return fixed.get(dot.is_integer) or context.constant("SUM", f"dtype('i32' if {dot.is_integer} else 'f32')").text


def as_value(total: Reduce, tile: Text, context: Context) -> Text:
    """In the type that the language gives the sum."""
    wanted = context.values.dtype(total)
    return tile if sum_type(total, context) == wanted else call(f"{tile}.to", wanted)


class Loops:
    def __init__(self, context: Context, row: Text, height: Text, column: Text, part: Text) -> None:
        self._context, self._body, self._values = context, context.body, context.values
        self._row, self._height, self._column, self._part = row, height, column, part
        settings = context.body.settings
        self._width = context.block(self._body.columns, settings.columns)
        self._swap = context.constant("SWAP", settings.swap)

    def write(self) -> dict[Reduce, Text]:
        """Returns each sum's tile, with its rows first."""
        context, body = self._context, self._body
        even = context.even(body.rows, body.settings.rows) if self._are_rows_contiguous() else None
        context.bind_axis(body.rows, printing.apply("+", self._row, context.arange(self._height, 0)), even)
        for dot in body.dots:
            self._bind_columns(dot)
        totals: dict[Reduce, Text] = {}
        for loop in body.loops:
            totals |= self._blocks(loop) if isinstance(loop, BlockLoop) else self._k_loop(loop, is_outermost=True)
            if body.inits and loop is body.loops[0]:
                self._bind_columns_across()
                for total, tile in totals.items():
                    self._values.define(total, context.assign("earlier", as_value(total, tile, context)).text)
        return {total: totals[total] for total in body.totals}

    def _are_rows_contiguous(self) -> bool:
        """Only then is it worth a compile to know that tiles divide them."""
        loads = (
            node
            for node in walk(*(dot.left.value for dot in self._body.dots))
            if isinstance(node, Load) and len(node.subscripts) > 1
        )
        return any(self._body.rows.members[-1] in load.subscripts[-1].axes for load in loads)

    def _bind_columns(self, dot: Dot) -> None:
        context = self._context
        even = context.even(self._body.columns, self._body.settings.columns)
        start, width = self._start_of(dot), self._width_of(dot)
        offsets = context.arange(width, 0)
        if dot.selector is not None:
            lanes = context.assign("lanes", offsets)
            context.bind(dot.selector, printing.apply("//", lanes, self._width))
            offsets = printing.apply("%", lanes, self._width)
        context.bind_axis(dot.columns, printing.apply("+", start, offsets), even)
        for group in dot.lane_groups:
            if group.fine in dot.columns.members:
                context.bind_grain(group, start, width, even)

    def _start_of(self, dot: Dot) -> Text:
        return printing.apply("*", Text("2"), self._column) if dot.is_interleaved else self._column

    def _width_of(self, dot: Dot) -> Text:
        return printing.apply("*", Text("2"), self._width) if len(dot.matmuls) == 2 else self._width

    def _k_loop(self, k_loop: KLoop, is_outermost: bool) -> dict[Reduce, Text]:
        context, axis = self._context, k_loop.axis
        block = context.block(axis, k_loop.tile)
        sums = [self._start(dot) for dot in k_loop.dots]
        bounds = (axis.members[0].lo, axis.members[0].hi) if axis.is_ragged else (ZERO, axis.length)
        if is_outermost:
            first, end = self._share(axis.name, bounds, block, k_loop.needed)
        elif axis.is_ragged:
            first, end = map(self._values.text, bounds)
        else:  # so that a block of one tile has no loop, which would keep the one around it from loading ahead
            first, end = Text("0"), context.constant(f"{axis.name.upper()}_LENGTH", formula(axis.length))
        with context.scopes.loop(is_last_pass=False) as scope:
            start, even = Text(context.scopes.name(f"{axis.name}_start")), context.even(axis, k_loop.tile)
            context.bind_axis(axis, printing.apply("+", start, context.arange(block, 1)), even)
            for group in (group for dot in k_loop.dots for group in dot.lane_groups if group.fine in axis.members):
                context.bind_grain(group, start, block, even)
            for dot, total in zip(k_loop.dots, sums, strict=True):
                self._multiply(dot, axis, start, total)
        stages = self._stages() if is_outermost else None
        loop: steps.Step = steps.Loop(start.text, first.text, end.text, block.text, stages, scope.body)
        if is_outermost:
            # Without the test, the assembler sees a way round the loop to its last wait, and waits after every dot.
            flatten = context.flatten()
            loop = steps.When(f"{f'{flatten} or ' if flatten else ''}{first} < {end}", [loop])
        self._add_loop(loop, k_loop.needed)
        totals: dict[Reduce, Text] = {}
        for dot, total in zip(k_loop.dots, sums, strict=True):
            totals |= self._finish(dot, total)
            for product in dot.matmuls if self._body.may_hide_nan(dot) else ():
                self._add_loop(self._redo(product, totals[product], axis, first, end), k_loop.needed)
        return totals

    def _redo(self, product: Reduce, total: Text, axis: Axis, first: Text, end: Text) -> steps.Step:
        """A NaN may come from a term that the condition leaves out, so such a tile is summed again term by term.

        Only its NaNs are replaced, or a row's bits would depend on the other rows of its tile.
        """
        context, values = self._context, self._values
        self._bind_columns_across()
        again = Text(context.scopes.name("again"))
        with context.scopes.loop(is_last_pass=False) as scope:
            counter = Text(context.scopes.name(f"{axis.name}_term"))
            point = (
                {axis.members[0]: counter} if axis.is_ragged else context.digits(axis.members, counter, is_fixed=True)
            )
            for index, digit in point.items():
                context.bind(index, digit)
            term = values.text(build.select(product.predicate, product.body, ZERO))
            scope.add(steps.Assign(again.text, f"({printing.apply('+', again, term)}).to({total}.dtype)"))
        loop = steps.Loop(counter.text, first.text, end.text, "1", None, scope.body)
        inside = values.mask(self._body.rows.members + self._body.columns.members)
        # Plain zeros would get a layout in which each thread has an address for every row.
        zero = "0.0" if sum_type(product, context) == "tl.float32" else "0"
        start = steps.Assign(again.text, f"tl.where({total} != {total}, {zero}, {total})")
        mend = steps.Assign(total.text, f"tl.where({total} != {total}, {again}, {total})")
        return steps.When(f"kp.has_nan({total}, {inside})", [start, loop, mend])

    def _bind_columns_across(self) -> None:
        """As a result has them."""
        context, columns = self._context, self._body.columns
        if columns.members[0] not in context.scopes.current.masks:
            positions = printing.apply("+", self._column, context.arange(self._width, 1))
            context.bind_axis(columns, positions, context.even(columns, self._body.settings.columns), "_across")

    def _start(self, dot: Dot) -> Text:
        width = self._width_of(dot)
        zeros = call("kp.zeros", self._height, width, sum_type(dot.matmuls[0], self._context), self._swap)
        if (start := self._body.inits.get(dot.matmuls[0])) is not None:
            zeros = call("kp.starting_at", self._values.text(start), self._height, width, self._swap)
        return self._context.assign("acc", zeros, self._values.span_of(dot.matmuls[0]))

    def _multiply(self, dot: Dot, summed: Axis, start: Text, total: Text) -> None:
        context = self._context
        writers = (
            FactorWriter(context, dot.left, self._body.rows, summed, (self._row, start)),
            FactorWriter(
                context, dot.right, dot.columns, summed, (*["0"] * bool(dot.selector), self._start_of(dot), start)
            ),
        )
        left, right = (context.assign(each.name, each.text()) for each in writers)
        precision = Operands(context.parameters, self._values).precision(dot.left.value, dot.right.value)
        fast = (
            self._values.text(dot.fast)
            if self._values.is_compile_time(dot.fast)
            else context.constant("FAST", formula(dot.fast))
        )
        first = footprint.is_first_in_registers(dot, self._body)
        waits = [] if first is FALSE else [context.constant("WAIT", f"gpu.reuses_registers and ({first})")]
        update = call("kp.multiply", left, right, total, self._swap, precision, fast, *waits)
        context.scopes.current.add(steps.Assign(total.text, update.text))

    def _finish(self, dot: Dot, total: Text) -> dict[Reduce, Text]:
        upright = call("kp.upright", total, self._swap)
        names = tuple(f"{self._values.name_for(each)}_tile" for each in dot.matmuls)
        parted = call("kp.halves" if dot.selector else "kp.turns_of", upright)
        tiles = self._context.assign_several(names, parted if len(names) == 2 else upright)
        return dict(zip(dot.matmuls, tiles, strict=True))

    def _blocks(self, blocks: BlockLoop) -> dict[Reduce, Text]:
        context, values, body = self._context, self._values, self._body
        even = context.even(body.columns, body.settings.columns)
        self._bind_columns_across()
        for group in blocks.lane_groups:
            context.bind_grain(group, self._column, self._width, even)
        totals = {}
        for total in blocks.totals:
            zeros = call("tl.zeros", f"({self._height}, {self._width})", values.dtype(total))
            totals[total] = context.assign(f"{values.name_for(total)}_tile", zeros, values.span_of(total))
        index = blocks.index
        first, end = self._share(index.name, (index.lo, index.hi), Text("1"), blocks.needed)
        with context.scopes.loop(is_last_pass=False) as scope:
            counter = Text(context.scopes.name(index.name))
            context.bind(index, counter)
            for k_loop in blocks.k_loops:
                for product, tile in self._k_loop(k_loop, is_outermost=False).items():
                    value = as_value(product, tile, context)
                    values.define(product, (value if value == tile else context.assign("block", value)).text)
            for total, term in blocks.terms:
                scope.add(steps.Assign(totals[total].text, printing.apply("+", totals[total], values.text(term)).text))
        self._add_loop(steps.Loop(counter.text, first.text, end.text, "1", self._stages(), scope.body), blocks.needed)
        return totals

    def _share(self, name: str, bounds: tuple[Expr, Expr], step: Text, needed: Expr) -> list[Text]:
        """This program's part of a range. It is empty if no result of the tile uses the sums."""
        context, values = self._context, self._values
        lo, hi = map(values.text, bounds)
        if condition := both([values.text(each) for each in conjuncts(needed) if not values.is_compile_time(each)]):
            hi = call("tl.where", condition, hi, lo)
        parts = context.constant("SPLIT", self._body.settings.split)
        return context.assign_several(
            (f"{name}_first", f"{name}_end"), call("kp.share", lo, hi, self._part, parts, step)
        )

    def _add_loop(self, loop: steps.Step, needed: Expr) -> None:
        condition = build.all_of(filter(self._values.is_compile_time, conjuncts(needed)))
        step = loop if condition is TRUE else steps.When(self._values.text(condition).text, [loop])
        self._context.scopes.current.add(step)

    def _stages(self) -> str:
        return self._context.constant("STAGES", self._body.settings.stages).text
