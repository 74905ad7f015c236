"""The loops that work out one tile's sums."""

from kdsl.ir import ops
from kdsl.ir.values import F32, FALSE, I32, TRUE, Type, Value, Variable, lift
from kdsl.lowering import dots
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.gemm import axes, operands
from kdsl.lowering.gemm.distances import Squares, distances
from kdsl.lowering.gemm.redo import WHY_REDONE, without_false_nans
from kdsl.lowering.gemm.scheduler import Tile, split_range
from kdsl.lowering.parameters import INT, constant, flag
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import is_compile_time
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.distances import Distance
from kdsl.schedules.contract.model import Axis, BlockLoop, Contraction, Dot, KLoop
from kdsl.semantics import build, expr, formula
from kdsl.semantics.expr import Expr, Reduce, conjuncts, loads_in
from kdsl.semantics.formula import gpu

Totals = dict[Reduce, Value]


def accumulator_type(body: Contraction, total: Reduce) -> Value:
    dot = next((dot for dot in body.dots if total in dot.matmuls), None)
    if dot is None:
        return dtype_of(total)
    if dot.is_integer in (expr.TRUE, expr.FALSE):
        return I32 if dot.is_integer is expr.TRUE else F32
    return constant("ACC", formula.dtype(formula.where(dot.is_integer, "i32", "f32")))


def define_total(scope: Scope, total: Reduce, tile: Value, name: str = "total") -> None:
    """Defines a sum as this tile, in the type that the language gives it."""
    value = tile if tile.type.dtype is dtype_of(total) else tile.to(dtype_of(total))
    scope.define(total, ops.named(scope.name(total, name), value))


def flatten(body: Contraction) -> Value:
    """Whether the loop over tiles and the K loop are pipelined as one."""
    is_wanted = (body.settings.resident > 0) & formula.equal(body.settings.split, 1)
    return constant("FLATTEN", is_wanted) if body.is_flat else FALSE


class Mainloop:
    def __init__(self, body: Contraction, tile: Tile) -> None:
        self._body, self._tile = body, tile
        self._swap, self._stages = constant("SWAP", body.settings.swap), constant("STAGES", body.settings.stages)
        self._even = axes.is_even(body.columns, body.settings.columns)

    def run(self, scope: Scope) -> Totals:
        """Returns each sum's tile, with its rows first."""
        body, tile = self._body, self._tile
        # Only where rows are contiguous is it worth a compile to know that tiles divide them.
        loads = (each for each in loads_in(*(dot.left.value for dot in body.dots)) if each.subscripts[1:])
        is_contiguous = any(body.rows.members[-1] in each.subscripts[-1].axes for each in loads)
        even = axes.is_even(body.rows, body.settings.rows) if is_contiguous else FALSE
        axes.bind_axis(scope, body.rows, axes.lanes(tile.row, tile.height, 0), even)
        for dot in body.dots:
            self._bind_columns(scope, dot)
        axes.bind_axis(scope, body.columns, axes.lanes(tile.column, tile.width, 1), self._even, "_across")
        totals: Totals = {}
        for loop in body.loops:
            totals |= self._block_loop(scope, loop) if isinstance(loop, BlockLoop) else self._k_loop(scope, loop, True)
            for total in (each for each in loop.totals if each not in body.totals):
                define_total(scope, total, totals[total], "first_total")
        return {total: totals[total] for total in body.totals}

    def _columns_of(self, dot: Dot) -> tuple[Value, Value]:
        """The start and width of the right operand's tile."""
        column, width = self._tile.column, self._tile.width
        return 2 * column if dot.is_interleaved else column, 2 * width if dot.matmuls[1:] else width

    def _bind_columns(self, scope: Scope, dot: Dot) -> None:
        start, width = self._columns_of(dot)
        offsets = ops.lanes(width, INT, 0, 2)
        if dot.selector is not None:
            offsets = ops.named("lanes", offsets)
            scope.bind(dot.selector, ops.named(dot.selector.name, offsets // self._tile.width))
            offsets = offsets % self._tile.width
        axes.bind_axis(scope, dot.columns, start + offsets, self._even)
        for group in (each for each in dot.lane_groups if each.fine in dot.columns.members):
            axes.bind_lane_group(scope, group, start, width, self._even)

    def _k_loop(self, scope: Scope, loop: KLoop, is_outermost: bool) -> Totals:
        axis, builder, block = loop.axis, scope.builder, axes.block_of(loop.axis, loop.tile)
        accumulators = [self._start(scope, dot) for dot in loop.dots]
        squares = {dot: Squares(scope, self._tile) for dot in loop.dots if isinstance(dot.matmuls[0], Distance)}
        carries = [*accumulators, *(total for each in squares.values() for total in each.sums)]
        (first, end), has_steps = map(scope, axis.bounds), TRUE
        if is_outermost:
            first, end = axes.narrowed_range(scope, self._body, loop, first, end)
            first, end = self._share(scope, axis.name, first, end, block, loop.needed)
            # Without the test, ptxas sees a way round the loop to its last wait, and waits after every dot.
            has_steps = ops.either(flatten(self._body), first < end)
        elif not axis.is_ragged:
            # A block of one tile then has no loop, which would keep the one around it from loading ahead.
            end = constant(f"{axis.name.upper()}_LENGTH", axis.length)
        stages, even = self._stages if is_outermost else None, axes.is_even(axis, loop.tile)
        with (
            builder.only_if(_is_needed(scope, loop.needed)),
            builder.only_if(has_steps),
            builder.loop(f"{axis.name}_start", first, end, block, carries=carries, num_stages=stages) as start,
        ):
            inner = scope.inner()
            axes.bind_axis(inner, axis, axes.lanes(start, block, 1), even, is_summed=True)
            for group in (each for dot in loop.dots for each in dot.lane_groups if each.fine in axis.members):
                axes.bind_lane_group(inner, group, start, block, even)
            for dot, acc in zip(loop.dots, accumulators, strict=True):
                tiles = self._multiply(inner, dot, axis, start, acc)
                if dot in squares:
                    squares[dot].add(inner, *tiles)
        totals: Totals = {}
        for dot, acc in zip(loop.dots, accumulators, strict=True):
            totals |= self._finish(scope, dot, acc)
            if isinstance(node := dot.matmuls[0], Distance):
                totals[node] = distances(scope, self._body, self._tile, node, totals[node], squares[dot], first, end)
            for matmul in dot.matmuls if self._body.may_hide_nan(dot) else ():
                totals[matmul] = self._redo(scope, loop, matmul, totals[matmul], (first, end))
        return totals

    def _swapped(self, tile: Value) -> Value:
        return ops.choose(self._swap, ops.transposed(tile), tile)

    def _start(self, scope: Scope, dot: Dot) -> Variable:
        """With `SWAP` the operands change places, so the accumulator is transposed."""
        matmul, shape = dot.matmuls[0], (self._tile.height, self._columns_of(dot)[1])
        dtype = accumulator_type(self._body, matmul)
        start = ops.choose(self._swap, ops.full(shape[::-1], 0, dtype), ops.full(shape, 0, dtype))
        if not self._body.inits.keys().isdisjoint(dot.matmuls):
            zeros = ops.full((self._tile.height, self._tile.width), 0, F32)
            first, *second = (zeros + scope(self._body.inits.get(each, expr.ZERO)) for each in dot.matmuls)
            join = "kl.join_columns" if dot.selector else "tl.interleave"
            both = ops.call(Type(F32, shape), join, first, *second) if second else first
            start = self._swapped(ops.named("acc", both))
        return scope.builder.variable("acc", start, scope.comment(matmul))

    def _multiply(self, scope: Scope, dot: Dot, summed: Axis, start: Value, acc: Variable) -> tuple[Value, Value]:
        """Returns the operands' tiles."""
        half = (0,) if dot.selector else ()
        left = operands.load(scope, dot.left, self._body.rows, summed, (self._tile.row, start), self._tile.fits_tma)
        right = operands.load(scope, dot.right, dot.columns, summed, (*half, self._columns_of(dot)[0], start), TRUE)
        a, b = dots.promoted(left, right, (operands.name_of(dot.left), operands.name_of(dot.right)))
        scope.builder.pin(a, b)
        is_fast = scope(dot.fast) if is_compile_time(dot.fast) else constant("FAST", dot.fast)
        precision = dots.precision(dot.left.value, dot.right.value)
        sides = (dots.dot(x, ops.transposed(y), acc.value, precision, is_fast) for x, y in ((b, a), (a, b)))
        scope.builder.assign(acc, ops.choose(self._swap, *sides))
        waits = flag("WAIT", footprint.is_first_in_registers(dot, self._body) & gpu.reuses_registers)
        if waits is not FALSE:
            scope.builder.assign(acc, ops.apply("kl.wait_for_dot", acc, waits))
        return a, b

    def _finish(self, scope: Scope, dot: Dot, acc: Variable) -> Totals:
        type = Type(accumulator_type(self._body, dot.matmuls[0]), (self._tile.height, self._tile.width))
        upright = ops.named("acc", self._swapped(acc.value))
        if not dot.matmuls[1:]:
            return {dot.matmuls[0]: scope.builder.let("acc", upright)}
        split = ops.call(Type(), "kl.split_columns" if dot.selector else "kl.deinterleave", upright)
        tiles = ops.results(split, [(f"{scope.name(each, 'total')}_acc", type) for each in dot.matmuls])
        scope.builder.pin(*tiles)
        return dict(zip(dot.matmuls, tiles, strict=True))

    def _redo(self, scope: Scope, loop: KLoop, matmul: Reduce, tile: Value, bounds: tuple[Value, Value]) -> Value:
        """It takes a few columns at a time, since a branch that spills slows the whole kernel."""
        body, builder = self._body, scope.builder
        total, count = builder.variable("total", tile), constant("REDONE_PIECES", footprint.redone_pieces(body))
        has_nan = ops.any(total.ne(total) & scope.mask(body.rows.members + body.columns.members))
        with (
            builder.only_if(_is_needed(scope, loop.needed)),
            builder.only_if(has_nan, WHY_REDONE),
            builder.loop("piece", count, carries=[total], unroll=True) as piece,
        ):
            inner, width = scope.inner(), self._tile.width // count
            columns = axes.lanes(self._tile.column + piece * width, width, 1)
            axes.bind_axis(inner, body.columns, columns, self._even, "_again")
            type = Type(tile.type.dtype, (self._tile.height, width))
            old = builder.let("old", ops.call(type, "kl.subtile", total, piece, count))
            new = without_false_nans(inner, loop.axis, matmul, old, bounds)
            builder.assign(total, ops.call(tile.type, "kl.with_subtile", total, new, piece, count))
        return total.value

    def _block_loop(self, scope: Scope, loop: BlockLoop) -> Totals:
        builder, tile, index = scope.builder, self._tile, loop.index
        for group in loop.lane_groups:
            axes.bind_lane_group(scope, group, tile.column, tile.width, self._even)
        totals = {}
        for total in loop.totals:
            zeros = ops.full((tile.height, tile.width), 0, dtype_of(total))
            totals[total] = builder.variable(f"{scope.name(total, 'total')}_acc", zeros, scope.comment(total))
        bounds = self._share(scope, index.name, scope(index.lo), scope(index.hi), lift(1), loop.needed)
        with (
            builder.only_if(_is_needed(scope, loop.needed)),
            builder.loop(index.name, *bounds, carries=totals.values(), num_stages=self._stages) as at,
        ):
            inner = scope.inner()
            inner.bind(index, at)
            for k_loop in loop.k_loops:
                for matmul, product in self._k_loop(inner, k_loop, False).items():
                    define_total(inner, matmul, product, "block")
            for total, term in loop.terms:
                builder.assign(totals[total], totals[total] + inner(term))
        return {total: each.value for total, each in totals.items()}

    def _share(self, scope: Scope, name: str, lo: Value, hi: Value, step: Value, needed: Expr) -> list[Value]:
        """This split's part of a range. It is empty if no result of the tile uses the sums."""
        if conditions := [each for each in conjuncts(needed) if not is_compile_time(each)]:
            hi = ops.where(axes.in_any_lane(scope, (self._body.rows, self._body.columns), conditions), hi, lo)
        return split_range(scope, self._body, self._tile, name, lo, hi, step)


def _is_needed(scope: Scope, needed: Expr) -> Value:
    """The part of the condition that is known at compile time."""
    return scope(build.all_of(filter(is_compile_time, conjuncts(needed))))
