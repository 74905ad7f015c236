"""The sums along a matrix state's rows, for one chunk of steps.

With `S` the chunk's checkpoint, a read by the vector `y` is `S y` decayed to the step, plus each earlier key of the
chunk, weighted by the dot of its value with `y`. A state that runs backwards takes the later keys.

The product of two such states at a step adds up every pair of a write before that step and one after it. Each
checkpoint counts as a write.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from kdsl.ir import ops
from kdsl.ir.statements import Return, Store
from kdsl.ir.values import F32, I32, ONE, ZERO, Type, Value, Variable, lift
from kdsl.lowering import memory
from kdsl.lowering.parameters import presence, stride
from kdsl.lowering.scan import chunking, program
from kdsl.lowering.scan.factors import Operands, SplitDecays
from kdsl.lowering.scan.loop import add_step, add_steps
from kdsl.lowering.scan.scopes import ChunkScope, HopperScope
from kdsl.lowering.scope import Scope
from kdsl.schedules.scan.bodies import RowRedo, RowSums
from kdsl.schedules.scan.factors import loads_along
from kdsl.schedules.scan.rows import ScaledWrite
from kdsl.semantics.expr import Expr, Load, reducers_in, walk
from kdsl.semantics.states import state_reads
from kdsl.transforms.rewriter import Equations

_Scores = dict[tuple[int, Expr, ScaledWrite], Value]  # by the state, the vector that reads it, and the write


def lower_row_sums(outer: Scope, body: RowSums) -> None:
    sweep, found, builder = body.sweep, body.rows, outer.builder
    scope = HopperScope(outer, body.fetched) if body.fetched else ChunkScope(outer)
    program.begin(scope, sweep, None)
    scope = scope.at_chunk(sweep, chunking.number_in_sequence(scope, sweep, body.slots))
    rows, column = found.matrices[0].rows, scope.zeros(scope.block(sweep.time), ONE)
    sums = _DecayForEachRow(scope, body) if found.has_row_decays else _OneDecay(scope, body)
    totals = {each: builder.variable("total", column) for each in found.totals}
    probe = builder.variable("probe", column)
    carries = *totals.values(), *sums.carries, probe
    depth = None if found.has_row_decays else program.stages(sweep)
    with scope.blocks(rows, body.block, carries, depth) as (inner, _):
        sums.define_in_block(inner)
        _add_stores(inner, body, tuple(each for each in found.stores if rows in each.indices), probe)
        for node, total in totals.items():
            builder.assign(total, total + inner(node))
    sums.define_at_end()
    for node, total in totals.items():
        scope.define(node, total.value)
    _add_stores(scope, body, tuple(each for each in found.stores if rows not in each.indices), probe)
    pointers, mask = memory.access(scope, body.flag)
    comment = "A dot spreads NaN and infinity to steps that never see them, so a later launch redoes such a chunk."
    builder.add(Store(pointers, ops.call(Type(), "kl.has_nonfinite", probe).to(I32), mask, comment=comment))
    scope.close()


def _add_stores(scope: ChunkScope, body: RowSums, equations: Equations, probe: Variable) -> None:
    """The probe takes in each sum that they use."""
    found, time, rows = body.rows, body.sweep.time, body.rows.matrices[0].rows
    for equation in equations:
        scope.store(equation)
        indices = (time, rows) if rows in equation.indices else (time,)
        used = (each for each in walk(*equation.expressions) if each in (*found.sums, *found.totals))
        with scope.builder.only_if(presence(equation.target)):
            for node in (each for each in used if rows in indices or rows not in each.axes):
                tile = program.padded(scope, node, indices)
                scope.builder.assign(probe, probe + (_along_rows(tile) if rows in indices else tile))


def lower_row_redo(scope: Scope, body: RowRedo) -> None:
    """Each step runs the states again from their checkpoints, so it needs no scratch."""
    sweep, builder = body.sweep, scope.builder
    program.begin(scope, sweep, lambda tail: program.zero_rows(tail, sweep))
    count = program.tile_count(scope, sweep)
    flags, _ = memory.access(chunking.numbered(scope, sweep, ops.cast(0, I32)), body.flag)
    with builder.only_if(ops.read(Type(), "kl.are_all_zero", flags, stride(body.flag.tensor, 0), count)):
        builder.add(Return())
    with builder.loop("chunk", 0, count) as number:
        chunk = chunking.numbered(scope, sweep, number)
        with builder.only_if(chunk(body.flag) > 0):
            first, end = chunking.bounds(chunk, sweep, number)
            with program.each_step(chunk, sweep, {}, None, (first, end)) as inner:
                now, states = builder.let("now", inner(sweep.time)), program.start_states(chunk, sweep)
                for step, state in zip(sweep.steps, sweep.states, strict=True):
                    alone, earlier = replace(sweep, steps=(step,), during=()), (first, now)
                    add_steps(
                        chunk, alone, {state: states[state]}, None, (now + 1, end) if alone.is_reversed else earlier
                    )
                add_step(inner, sweep, states)


def _along_rows(tile: Value) -> Value:
    return ops.reduce("tl.sum", tile, 1, keep=True)


def _along_columns(tile: Value) -> Value:
    return ops.reduce("tl.sum", tile, 0, keep=True)


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


class _State(Operands):
    """One state's tiles, in a scope that has all of its rows or a block of them."""

    def __init__(self, scope: ChunkScope, body: RowSums, number: int) -> None:
        is_reversed = body.sweep.states[number].direction < 0
        super().__init__(scope, body.sweep, body.rows.matrices[number], body.rows.has_row_decays, is_reversed)
        self.number, self.writes, self._start = number, body.rows.writes[number], body.sweep.starts[number].value
        self._keep_as_stored(loads_along(body.rows.vectors, {self._time, self._matrix.columns}))
        self._cancels = body.rows.has_row_decays and body.rows.product is not None
        if self._cancels:
            self.logs = ops.named("logs", ops.apply("kl.divisible_decays", self.logs))

    @property
    def mild_block(self) -> Value:
        if not self._cancels:
            return super().mild_block
        return ops.named("size", ops.call(Type(I32), "kl.cancelling_block", self.logs, self.dtype))

    @property
    def checkpoint(self) -> Value:
        assert isinstance(self._start, Load)
        return self._scope.checkpoint(self._start, self._matrix)

    @property
    def since_checkpoint(self) -> Value:
        """The decay from there to just before each step."""
        return ops.named("from_start", ops.call(self.logs.type, "kl.decay_from_start", self.logs, 1, self.is_reversed))

    def value(self, vector: Expr) -> Value:
        return self._stored.get(vector) or ops.named("value", self.rounded(self.tile(vector, self._matrix.columns)))

    def scale(self, write: ScaledWrite) -> Value:
        return ops.named("scale", self.tile(write.scale, None))

    def scales_as_a_row(self, write: ScaledWrite) -> Value:
        return ops.named("scales", self._scope.transposed(self.scale(write)))

    def weigh(self, scores: Value, keys: Value, total: Value | None = None) -> Value:
        """Of operands that have their type already."""
        return self._scope.dot(scores, keys, total, self.precision)

    def keys(self, write: ScaledWrite) -> Value:
        return ops.hinted("keys", self.vector(write.key, 0) * self.scale(write))

    def products(self, vector: Expr, write: ScaledWrite) -> Value:
        return ops.named("products", self.dot(self.value(vector), ops.transposed(self.value(write.vector))))

    def read_checkpoint(self, vector: Expr) -> Value:
        return ops.named("entering", self.dot(self.value(vector), self.checkpoint))


class _Sums:
    def __init__(self, scope: ChunkScope, body: RowSums) -> None:
        self._scope, self._body, self._found, self._builder = scope, body, body.rows, scope.builder
        self._scores: _Scores = {}
        self.carries: tuple[Variable, ...] = ()
        self._whole = self._states(scope)
        scope.add_up(each for each in reducers_in(*body.rows.expressions) if not state_reads(each))

    def _states(self, scope: ChunkScope) -> list[_State]:
        return [_State(scope, self._body, number) for number in range(len(self._found.matrices))]

    def define_in_block(self, scope: ChunkScope) -> None:
        """Gives the reads their values, for the rows that are bound."""
        raise NotImplementedError

    def define_at_end(self) -> None:
        """Once all the rows have been taken."""

    @staticmethod
    def _overlap(ahead: _State, behind: _State) -> Value:
        """The products of the two checkpoints' elements."""
        return ahead.checkpoint.to(F32) * behind.checkpoint.to(F32)

    def _define_product(self, scope: ChunkScope, product: Value, *states: _State) -> None:
        assert self._found.product is not None
        for state in states:
            product = state.with_signs(product, 1)
        scope.define(self._found.product, ops.named("product", product))

    @staticmethod
    def _with_checkpoint(writer: _State, other: _State) -> Value:
        """The product of each step's writes with the other state's checkpoint, not yet decayed."""
        return _total(
            other.read_checkpoint(each.vector) * writer.vector(each.key, 0) * writer.scale(each)
            for each in writer.writes
        )


class _OneDecay(_Sums):
    """The decays go into the scores, so the keys stay as they were loaded."""

    def __init__(self, scope: ChunkScope, body: RowSums) -> None:
        super().__init__(scope, body)
        states = sorted(self._whole, key=lambda each: each.is_reversed)
        if self._found.product is None:
            for state in states:
                self._add_scores(state)
            return
        ahead, behind = self._pair = states
        self._add_scores(ahead)
        pairs = _total(self._pairs(ahead, early, behind, late) for early in ahead.writes for late in behind.writes)
        args = pairs, ahead.decays_between(1), behind.decays_between(1), ahead.dtype, ahead.precision
        self._inside = self._builder.define("inside", ops.call(ahead.logs.type, "kl.pairs_around", *args))
        self._add_scores(behind)
        sides = (self._builder.variable(name, scope.zeros(*ahead.logs.shape)) for name in ("earlier", "later"))
        self.carries = self._builder.variable("overlap", scope.zeros(ONE, ONE)), *sides

    def _add_scores(self, state: _State) -> None:
        for vector in (each.vector for each in self._found.reads.values() if each.state == state.number):
            for write in state.writes:
                scores = state.products(vector, write) * state.decays_between(1) * state.scales_as_a_row(write)
                self._scores[state.number, vector, write] = self._builder.define("scores", state.rounded(scores))

    @staticmethod
    def _pairs(ahead: _State, early: ScaledWrite, behind: _State, late: ScaledWrite) -> Value:
        keys = ahead.dot(behind.vector(late.key, 0), ops.transposed(ahead.vector(early.key, 0)))
        return ahead.products(late.vector, early) * keys * behind.scale(late) * ahead.scales_as_a_row(early)

    def define_in_block(self, scope: ChunkScope) -> None:
        states = self._states(scope)
        if self._found.product is not None:
            ahead, behind = sorted(states, key=lambda each: each.is_reversed)
            shares = (
                _along_columns(_along_rows(self._overlap(ahead, behind))),
                _along_rows(self._with_checkpoint(ahead, behind)),
                _along_rows(self._with_checkpoint(behind, ahead)),
            )
            for carried, share in zip(self.carries, shares, strict=True):
                self._builder.assign(carried, carried + share)
        for node, (number, vector) in self._found.reads.items():
            state = states[number]
            total = state.read_checkpoint(vector) * state.since_checkpoint
            for write in state.writes:
                total = state.dot(self._scores[number, vector, write], state.vector(write.key, 0), total)
            scope.define(node, self._builder.define("read", state.with_signs(total, 1)))

    def define_at_end(self) -> None:
        if self._found.product is None:
            return
        (ahead, behind), (overlap, earlier, later) = self._pair, self.carries
        before = ops.call(ahead.logs.type, "kl.decayed_before", earlier, 0.0, ahead.logs, False)
        after = ops.call(ahead.logs.type, "kl.decayed_before", later, overlap, behind.logs, True)
        product = self._inside + behind.since_checkpoint * before + ahead.since_checkpoint * after
        self._define_product(self._scope, product, ahead, behind)


class _DecayForEachRow(_Sums):
    """The decays are split between the keys and the results."""

    def __init__(self, scope: ChunkScope, body: RowSums) -> None:
        super().__init__(scope, body)
        for number, vector in self._found.all_reads:
            state = self._whole[number]
            for write in state.writes:
                products = state.products(vector, write)
                seen = ops.call(products.type, "kl.only_seen", products, 1, state.is_reversed)
                self._scores[number, vector, write] = self._builder.define("scores", _with_range(seen, state))

    def define_in_block(self, scope: ChunkScope) -> None:
        """A chunk that is mild as a whole has a branch of its own, which the other's registers do not weigh on."""
        states, builder, found = self._states(scope), self._builder, self._found
        size = builder.define("size", functools.reduce(ops.minimum, dict.fromkeys(each.mild_block for each in states)))
        results = [
            builder.declare("read" if each in found.reads else "product", states[0].logs.type)
            for each in found.primitives
        ]
        if found.product is not None:  # first, while the registers are free for two checkpoints
            whole = ops.apply("tl.exp2", _along_columns(states[0].logs))
            overlap = ops.named("overlap", _along_columns(self._overlap(*states)))
            builder.assign(results[-1], ops.broadcast_to(overlap * whole, states[0].logs.shape))
        builder.when(
            size.eq(scope.block(self._body.sweep.time)),
            lambda: self._work_out(states, size, True, results),
            lambda: self._work_out(states, size, False, results),
        )
        for (node, read), result in zip(found.reads.items(), results, strict=False):
            scope.define(node, states[read.state].with_signs(result.value, 1))
        if found.product is not None:
            self._define_product(scope, results[-1] * ops.apply("tl.exp2", states[0].logs * -1), *states)

    def _work_out(self, states: list[_State], size: Value, is_whole: bool, results: list[Variable]) -> None:
        """The product gets each step's own decay too."""
        block = _MildBlocks(self._scores, size, is_whole)
        ahead, *behind = sorted(states, key=lambda each: each.is_reversed)
        for state in (ahead, *behind):
            for (number, vector), result in zip(self._found.reads.values(), results, strict=False):
                if number == state.number:
                    self._builder.assign(result, block.read(state, vector))
            if self._found.product is not None:
                self._add_pairs(block, state, ahead, behind[0], results[-1])
        if is_whole:
            return
        half, steps = self._builder.variable("half", size), states[0].logs.shape[0]
        with self._builder.loop_while(
            lambda: ops.call(Type(), "tl.condition", half < steps, disable_licm=True), (half, *results)
        ):
            self._add_halves(states, half.value, results)
            self._builder.assign(half, half * 2)

    def _add_pairs(self, block: "_MildBlocks", read: _State, ahead: _State, behind: _State, product: Variable) -> None:
        """Those that take a read of one state: of the first, the later writes, and of the second, the earlier ones.

        In a mild block, a pair is added after its first step and taken away at its second. It has the same rounded
        operands both times, so it cancels to f32's precision.
        """
        pairs, writer = list(itertools.product(ahead.writes, behind.writes)), behind if read is ahead else ahead
        endings = (block.weighted_keys(ahead, late.vector, early) * block.keys(behind, late) for early, late in pairs)
        ending = ops.named("ending", _total(endings))
        terms = self._with_checkpoint(writer, read) * block.since_checkpoint(read)
        total = product - ending if read is ahead else product.value
        if read is behind:
            starts = (
                block.weighted_keys(behind, early.vector, late) * block.keys(ahead, early) for early, late in pairs
            )
            terms += _total(starts) - ending
        ones = writer.triangle(1, writer.is_reversed, "bf16")
        self._builder.assign(product, ops.call(terms.type, "kl.add_rows", ones, ops.named("terms", terms), total))

    def _add_halves(self, states: list[_State], half: Value, results: list[Variable]) -> None:
        """Takes in the pairs of steps that lie in opposite halves of a block."""

        def decays(state: _State) -> Value:
            return ops.named("decays", ops.call(state.logs.type, "kl.decays_to_middle", state.logs, half, 1, False))

        def across(state: _State, vector: Expr) -> Value:
            total = None
            for write in state.writes:
                scores = _in_blocks(self._scores[state.number, vector, write], half, half)
                total = state.weigh(scores, _with_range(state.keys(write) * decays(state), state), total)
            return ops.named("across", total * decays(state))

        for (number, vector), result in zip(self._found.reads.values(), results, strict=False):
            self._builder.assign(result, result + across(states[number], vector))
        if self._found.product is not None:
            sides = zip(states, reversed(states), strict=True)
            pairs = _total(
                across(other, write.vector) * own.keys(write) for own, other in sides for write in own.writes
            )
            product = results[-1]
            self._builder.assign(product, ops.call(pairs.type, "kl.add_around", product, pairs, half))


class _MildBlocks(NamedTuple):
    """The blocks of `size` steps, within which the keys and the results can be scaled apart."""

    scores: _Scores
    size: Value
    is_whole: bool

    def _decays(self, state: _State) -> SplitDecays:
        return state.split_decays(self.size, lift(self.is_whole), 1, False)

    def since_checkpoint(self, state: _State) -> Value:
        return self._decays(state).to_end if state.is_reversed else self._decays(state).from_start

    def keys(self, state: _State, write: ScaledWrite) -> Value:
        scale = self._decays(state).late if state.is_reversed else self._decays(state).early
        return ops.named("scaled_keys", _with_range(state.keys(write) * scale, state))

    def weighted_keys(self, state: _State, vector: Expr, write: ScaledWrite) -> Value:
        scores = self.scores[state.number, vector, write]
        scores = scores if self.is_whole else _in_blocks(scores, self.size, ZERO)
        return ops.named("weighted", state.weigh(scores, self.keys(state, write)))

    def read(self, state: _State, vector: Expr) -> Value:
        scale = self._decays(state).early if state.is_reversed else self._decays(state).late
        inside = (self.weighted_keys(state, vector, write) * scale for write in state.writes)
        return sum(inside, state.read_checkpoint(vector) * self.since_checkpoint(state))


def _in_blocks(scores: Value, size: Value, apart: Value) -> Value:
    return ops.call(scores.type, "kl.in_blocks", scores, size, apart)


def _with_range(tile: Value, state: _State) -> Value:
    return ops.call(Type(None, tile.shape), "kl.with_range", tile, state.dtype)
