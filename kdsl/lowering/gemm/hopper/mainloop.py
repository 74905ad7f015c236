"""A Hopper consumer's K loop.

An iteration may take two steps, so that one's wgmmas run while the other's operand is prepared or its product added.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kdsl.ir import ops
from kdsl.ir.values import F32, FALSE, ZERO, Type, Value, Variable
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.hopper.registers import RegisterOperand
from kdsl.lowering.gemm.hopper.shared import Shared, Steps
from kdsl.lowering.gemm.hopper.subtiles import Lookahead, Subtiles
from kdsl.lowering.gemm.mainloop import Totals, accumulator_type, define_total
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.parameters import INT, constant, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import HOPPER, Operand, Sum
from kdsl.schedules.contract.hopper.operands import scales_of
from kdsl.schedules.contract.matmul import matmuls_in
from kdsl.semantics.formula import config


class Mainloop:
    def __init__(self, shared: Shared, subtiles: Subtiles) -> None:
        self._shared, self._subtiles = shared, subtiles
        self._gemm, self._body, self._builder = shared.gemm, shared.body, shared.scope.builder
        self._promotes, self._unroll = flag("PROMOTES", self._gemm.promotes), constant("UNROLL", config.unroll)
        if self._promotes is not FALSE or self._body.inits:
            self._shapes = subtiles.shapes("", subtiles.widths)

    def run(self, scope: Scope, tile: Tile, loops: Sequence[Steps], step: Variable) -> Totals:
        """Returns each sum's subtiles."""
        self._tile, self._step, done = tile, step, Totals()
        for steps in loops:
            self._totals = {each: self._start(scope, each, done) for each in self._gemm.sums_in(steps.loop)}
            self._k_loop(scope, steps)
            done |= {each.total: variable.value for each, variable in self._totals.items()}
        return {total: done[total] for total in self._body.totals}

    def _k_loop(self, scope: Scope, steps: Steps) -> None:
        builder, carries = self._builder, [self._step, *self._totals.values()]
        is_computed = any(each.in_registers for each in self._gemm.operands_in(steps.loop))
        accumulate = self._accumulate_from_registers if is_computed else self._accumulate
        with builder.loop("COUNT", self._unroll, 0, -1, carries=carries, unroll=True) as count:
            share = ops.call(Type(), "hopper.steps_in_groups", *steps.range, count, self._unroll)
            first, end = ops.results(share, [(name, Type(INT)) for name in ("first", "end")])
            own = steps._replace(first=first, end=end)

            def unpromoted() -> None:
                split, plain = (partial(each, scope.inner(), own, count) for each in (self._add_3xtf32, accumulate))
                builder.when(self._shared.splits_f32, split, plain)

            builder.when(self._promotes, lambda: self._add_blocks(scope.inner(), own, count), unpromoted)

    def _start(self, scope: Scope, total: Sum, done: Totals) -> Variable:
        """A sum starts from 0, or from a function of the sums of the loops before."""
        builder, variable = self._builder, self._zeros(scope, total)
        if (init := self._body.inits.get(total.total)) is not None:
            with builder.loop("subtile", self._subtiles.count, carries=[variable], unroll=True) as at:
                inner, type = self._in_subtile(scope, at)
                for earlier in done.keys() & matmuls_in(init):
                    own = type._replace(dtype=accumulator_type(self._body, earlier))
                    define_total(inner, earlier, ops.item(done[earlier], at, own), "first_total")
                builder.assign(variable, ops.effect("hopper.add_to", variable, at, inner(init)))
        return variable

    def _zeros(self, scope: Scope, total: Sum) -> Variable:
        subtiles, dtype = self._subtiles, accumulator_type(self._body, total.total)
        shape = subtiles.stacked, self._shared.of_parts(subtiles.widths), self._shared.swap
        zeros = ops.call(Type(), "hopper.zero_totals", dtype, *shape)
        return self._builder.variable(f"{scope.name(total.total, 'total')}_acc", zeros, scope.comment(total.total))

    @contextmanager
    def _iterations(self, scope: Scope, steps: Steps, count: Value, aheads: Sequence[Lookahead]) -> Iterator[Value]:
        """Each takes `count` steps, and has waited for the first. The other consumer's turn starts after the last."""
        builder, stride = self._builder, count * steps.size
        for each in aheads:
            each.fetch(steps.first)
        carries = [self._step, *self._totals.values(), *(each.next for each in aheads)]
        with builder.loop("k_tile", steps.first, steps.end, stride, carries=carries) as at:
            for each in aheads:
                each.take(self._step)
            self._shared.wait_full(self._step.value)  # its branch keeps the next loads below the copies of these
            for each in aheads:
                each.fetch(at + stride)
            yield at
            builder.assign(self._step, self._step + count)
        if steps.loop is self._body.k_loops[-1]:
            with builder.only_if(ops.both(self._shared.pingpong, count.eq(1))):
                builder.call("hopper.give_turn", self._subtiles.other_consumer)

    def _accumulate(self, scope: Scope, steps: Steps, count: Value) -> None:
        """The wgmmas run on into the next step, which then releases their slot."""
        shared, builder, totals = self._shared, self._builder, self._totals
        with self._iterations(scope, steps, count, ()) as start, self._stacks(count) as (step, chunk, stack):
            for place, (total, variable) in enumerate(totals.items()):
                self._multiply(variable, stack, *self._operands(total, step, stack), stack * len(totals) + (place + 1))
                if place == 0:
                    with builder.only_if(stack.eq(0)):
                        builder.call("hopper.release_if", shared.ring, step - 1, start + chunk > steps.first)
        for variable in totals.values():
            builder.assign(variable, ops.effect("hopper.finished", variable, shared.swap))
        builder.call("hopper.release_if", shared.ring, self._step - 1, steps.end > steps.first)

    def _accumulate_from_registers(self, scope: Scope, steps: Steps, count: Value) -> None:
        """One operand is worked out while the one before is multiplied.

        The last wgmmas end with their iteration. If they ran on, ptxas would wait for every one.
        """
        shared, builder, totals, stacked = self._shared, self._builder, self._totals, self._subtiles.stacked
        context = shared, self._subtiles, scope, self._tile, count
        computed = {e: RegisterOperand(e, *context) for e in self._gemm.operands_in(steps.loop) if e.in_registers}
        with self._iterations(scope, steps, count, [each.ahead for each in computed.values() if each.ahead]) as start:
            with self._stacks(count) as (step, chunk, stack):
                for place, (total, variable) in enumerate(totals.items()):
                    first, other = (total.left, total.right) if total.left.in_registers else (total.right, total.left)
                    a, b = computed[first].value(step, start, chunk, stack, other), self._seconds(other, step)
                    is_last = (chunk * stacked + stack).eq(count * stacked - 1) if place == len(totals) - 1 else FALSE
                    self._multiply(variable, stack, a, b, ops.choose(is_last, 0, 1))
                    if place == 0:
                        with builder.only_if(ops.both(stack.eq(0), chunk > 0)):
                            builder.call("hopper.release", shared.ring, step - 1)
            builder.call("hopper.release", shared.ring, self._step + (count - 1))

    def _add_3xtf32(self, scope: Scope, steps: Steps, count: Value) -> None:
        """The producer has split the second operands, and a consumer splits its own rows of the first."""
        shared, builder = self._shared, self._builder
        with self._iterations(scope, steps, count, ()):
            step = self._step.value
            builder.call("hopper.wait_full", shared.errors, step, True)
            for total, variable in self._totals.items():
                a, b = self._operands(total, step, ZERO)
                tiles = ops.named("a", a), ops.named("b", b), ops.named("b_error", shared.error_in_slot(total, step))
                builder.assign(variable, ops.effect("hopper.add_3xtf32", variable, *tiles, shared.swap))
            builder.call("hopper.release", shared.ring, step)

    @contextmanager
    def _stacks(self, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Unrolls an iteration. Gives a step's number, its place in the iteration, and a slice of its first operand."""
        builder, carries = self._builder, self._totals.values()
        with builder.loop("chunk", count, carries=carries, unroll=True) as chunk:
            step = builder.let("number", self._step + chunk)
            with builder.only_if(chunk > 0):
                self._shared.wait_full(step)
            with builder.loop("stack", self._subtiles.stacked, carries=carries, unroll=True) as stack:
                yield step, chunk, stack

    def _multiply(self, totals: Variable, stack: Value, a: Value, b: Value, running: Value) -> None:
        arguments = stack, ops.named("a", a), ops.named("b", b), self._shared.swap, running, self._shared.joined
        self._builder.assign(totals, ops.effect("hopper.multiply_into", totals, *arguments))

    def _add_blocks(self, scope: Scope, steps: Steps, count: Value) -> None:
        """Each step's product is added to its sum outside the tensor cores, while they work on another."""
        shared, builder, subtiles, totals = self._shared, self._builder, self._subtiles, self._totals
        blocks = [loop.index for loop in self._body.block_loops]
        scales = list(dict.fromkeys(load for index in blocks for each in totals for load in scales_of(each, index)))
        is_eager, products = constant("EAGER", HOPPER.is_eager), count * subtiles.count

        def in_subtile(start: Value, at: Value) -> tuple[Scope, Type]:
            inner, type = self._in_subtile(scope, at % subtiles.count)
            for index in blocks:
                block = ops.named(index.name, start + at // subtiles.count)
                inner.bind(index, block, block < steps.end)
            return inner, type

        def started(total: Sum, at: Value) -> Value:
            a, b = self._operands(total, self._step + at // subtiles.count, at % subtiles.count // subtiles.parts)
            return ops.effect(
                "hopper.wgmma", ops.hinted("a", a), ops.item(ops.hinted("b", b), at % subtiles.parts, Type())
            )

        def wait_for_step(at: Value) -> None:
            with builder.only_if(at.eq(subtiles.count)):
                shared.wait_full(self._step + 1)

        ahead = Lookahead(builder, products, lambda start, at: list(map(in_subtile(start, at)[0].tensor, scales)))
        with self._iterations(scope, steps, count, [ahead] if scales else []) as start:
            pending = builder.variable("pending", ())
            with builder.loop("product", ops.choose(is_eager, products, 0), carries=[pending], unroll=True) as at:
                wait_for_step(at)
                for total in totals:
                    builder.assign(pending, pending + (started(total, at),))  # noqa: RUF005 (a tuple of Triton's)
            with builder.loop("product", products, carries=totals.values(), unroll=True) as at:
                inner, type = in_subtile(start, at)
                with builder.only_if(ops.negated(is_eager)):
                    wait_for_step(at)
                for place, load in enumerate(scales):
                    inner.define(load, ops.named(load.tensor.name, ahead.item(at, place, inner.inner()(load).type)))
                for place, (total, variable) in enumerate(totals.items()):
                    number = at * len(totals) + place
                    product = ops.choose(is_eager, ops.item(pending.value, number, Type()), started(total, at))
                    later = ops.choose(is_eager, products * len(totals) - number - 1, 0)
                    done = ops.effect("hopper.block_product", product, later, shared.swap, type=type)
                    inner.define(total.dot.matmuls[0], builder.variable("block", done))
                    if place == len(totals) - 1:
                        with builder.only_if((at % subtiles.count).eq(subtiles.count - 1)):
                            builder.call("hopper.release", shared.ring, self._step + at // subtiles.count)
                    builder.assign(
                        variable, ops.effect("hopper.add_to", variable, at % subtiles.count, inner(total.term))
                    )

    def _in_subtile(self, outer: Scope, at: Value) -> tuple[Scope, Type]:
        """Binds its rows and columns, and gives the type of its sums."""
        scope, body = outer.inner(), self._body
        own, layout = self._subtiles.located(self._tile, at, self._shapes)
        own.bind(scope, body, axes.is_even(body.columns, body.settings.columns), layout=layout, pins=False)
        for group in (group for loop in body.block_loops for group in loop.lane_groups):
            run = ops.named(group.coarse.name, own.column // scope(group.run))
            scope.bind(group.coarse, run, own.column < scope(body.columns.length))
        return scope, Type(F32, (own.height, own.width), layout)

    def _operands(self, total: Sum, step: Value, stack: Value) -> tuple[Value, Value]:
        """wgmma's first operand, and its second for each part."""
        shared, start = self._shared, self._subtiles.start(stack)
        firsts = (shared.first_operand(each.buffers[0], step, start) for each in (total.right, total.left))
        seconds = (self._seconds(each, step) for each in (total.left, total.right))
        return ops.choose(shared.swap, *firsts), ops.choose(shared.swap, *seconds)

    def _seconds(self, operand: Operand, step: Value) -> Value:
        shared, (buffer,) = self._shared, operand.buffers
        return ops.call(Type(), "hopper.second_operands", shared.parts_in_slot(buffer, step), shared.transposed(buffer))
