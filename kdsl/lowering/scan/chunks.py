"""A matrix state, a chunk of steps at a time.

With `S` the state on entry, a readout of step `i` is `S` decayed to `i` and read by the query, plus each earlier
value of the chunk, weighted by its key's score. A correction is a readout that goes into its own step's value, so the
values of a chunk solve a triangular system. The state then takes in all of them with one more dot.

The tiles of the state and the values are transposed. So whatever depends on the state is the left operand of its dots,
which stays in registers from one to the next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import F32, I32, ONE, TRUE, ZERO, Type, Value, Variable
from kdsl.lowering import memory
from kdsl.lowering.parameters import constant, element_type, pointer, stride
from kdsl.lowering.scan import chunking, program
from kdsl.lowering.scan.factors import Factors
from kdsl.lowering.scan.loop import add_steps
from kdsl.lowering.scan.scopes import ChunkScope, HopperScope
from kdsl.lowering.scope import Scope
from kdsl.schedules.plan import Tiling
from kdsl.schedules.scan.bodies import Chunked, ChunkRedo, Preparation
from kdsl.schedules.scan.factors import Factor
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Index, reducers_in
from kdsl.semantics.formula import gpu


def lower_chunked(scope: Scope, body: Chunked) -> None:
    sweep, matrix, builder = body.sweep, body.matrix, scope.builder
    (start,) = sweep.starts
    program.begin(scope, sweep, lambda tail: program.zero_rows(_retiled(tail, body.values), sweep), matrix.columns)
    inside = scope.mask((matrix.rows, matrix.columns))
    state = builder.variable(start.target.name, ops.where(inside, program.state_value(scope, sweep, start), 0.0))
    states = {start.target: state}
    program.add_outer_stores(scope, sweep, states, sweep.before)
    probe = builder.variable("probe", ops.full((scope.block(matrix.columns), ONE), 0, F32))
    tilings = _retiled(scope, body.keys), _retiled(scope, body.values)
    with _each_chunk(scope, sweep, states, (probe,), program.stages(sweep)) as number:
        keys, values = (chunking.with_lanes(each, sweep, number) for each in tilings)
        _Chunk(keys, values, body, number, state).add(probe)
    comment = "A dot spreads NaN and infinity to steps that never see them, so such a sequence is redone step by step."
    with builder.only_if(
        ops.call(Type(), "kl.has_nonfinite", ops.reduce("tl.sum", state.value, 1, keep=True) + probe), comment
    ):
        builder.call("tl.debug_barrier")
        again = scope.inner()
        # With lanes of its own, the start is loaded again and not kept in registers all along.
        again.bind(matrix.rows, builder.define(matrix.rows.name, scope(matrix.rows)), scope.masks[matrix.rows])
        builder.assign(state, program.state_value(again, sweep, start))
        _add_steps(again, sweep, states)
    program.add_outer_stores(scope, sweep, states, sweep.after)


def lower_chunk_redo(scope: Scope, body: ChunkRedo) -> None:
    sweep, columns, flags = body.chunked.sweep, body.chunked.matrix.columns, body.flags.tensor
    program.begin(scope, sweep, lambda tail: program.zero_rows(_retiled(tail, body.chunked.values), sweep))
    part = (scope.tile_starts[columns] - scope(columns.lo)) // scope.block(columns)
    pointers = memory.access(scope, body.flags)[0] + part * stride(flags, len(flags.shape) - 1)
    with scope.builder.only_if(ops.load(pointers, TRUE, I32) > 0):
        states = program.start_states(scope, sweep)
        _add_steps(scope, sweep, states)
        program.add_outer_stores(scope, sweep, states, sweep.after)


def _add_steps(scope: Scope, sweep: Sweep, states: program.States) -> None:
    if not sweep.saving:
        add_steps(scope, sweep, states, None)
        return
    with _each_chunk(scope, sweep, states, (), None) as number:
        add_steps(scope, sweep, states, None, chunking.bounds(scope, sweep, number))


@contextmanager
def _each_chunk(
    scope: Scope, sweep: Sweep, states: program.States, carries: tuple[Variable, ...], depth: Value | None
) -> Iterator[Value]:
    """A loop that saves any checkpoints, with each chunk's number."""
    with chunking.each_chunk(scope, sweep, carries=(*states.values(), *carries), num_stages=depth) as (_, number):
        program.add_outer_stores(chunking.numbered(scope, sweep, number), sweep, states, sweep.saving)
        yield number


def lower_preparation(outer: Scope, body: Preparation) -> None:
    chunked, sweep = body.chunked, body.chunked.sweep
    scope = HopperScope(outer, body.fetched) if body.fetched else ChunkScope(outer)
    program.begin(scope, sweep, None)
    number = chunking.number_in_sequence(scope, sweep, body.slots)
    scope, rest = scope.at_chunk(sweep, number), list(chunked.prepared)
    factors = Factors(scope, chunked)
    if chunked.matrix.has_row_decays:
        factors.scores = _by_blocks(scope, body, number)
        rest = [each for each in rest if chunked.matrix.rows not in each.sides(chunked.sweep, chunked.matrix)]
    _store(factors, rest, scope, chunked, number)
    scope.close()


def _by_blocks(scope: ChunkScope, body: Preparation, number: Value) -> dict[tuple[int, int], Value]:
    """Stores the factors along the rows a block of those at a time, and adds up the scores. Whole, they would spill."""
    chunked, builder = body.chunked, scope.builder
    matrix, rows, steps = chunked.matrix, chunked.matrix.rows, scope.block(chunked.sweep.time)
    scope.add_up(reducers_in(*matrix.vectors, *matrix.scalars, matrix.log_decay, matrix.signed or matrix.log_decay))
    totals = {pair: builder.variable("scores", scope.zeros(steps, steps)) for pair in matrix.pairs}
    with scope.blocks(rows, body.block, totals.values()) as (inner, first):
        factors = Factors(inner, chunked)
        along = [each for each in chunked.prepared if rows in each.sides(chunked.sweep, matrix)]
        _store(factors, along, inner, chunked, number, first)
        for pair, total in totals.items():
            builder.assign(total, total + factors.scores[pair])
    return {pair: total.value for pair, total in totals.items()}


def _store(
    factors: Factors, kept: list[Factor], scope: ChunkScope, body: Chunked, number: Value, first_row: Value = ZERO
) -> None:
    for factor in kept:
        first, strides, shape = _place(scope, body, factor, number, first_row)
        scope.store_tile(first, strides, factors[factor], shape)


def _retiled(scope: Scope, tiling: Tiling) -> ChunkScope:
    inner = ChunkScope(scope).inner()
    inner.launch = replace(scope.launch, tiling=tiling)
    inner.values = {node: value for node, value in scope.values.items() if not value.shape or isinstance(node, Index)}
    program.bind_held(inner)
    return inner


def _place(
    scope: Scope, body: Chunked, factor: Factor, number: Value, first_row: Value = ZERO
) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
    """Of a factor's tile in scratch: its first element, its strides and its shape."""
    place, sides = body.prepared[factor], factor.sides(body.sweep, body.matrix)
    tensor, (first, *others) = place.tensor, map(scope, place.subscripts)
    top, left = (first_row if each is body.matrix.rows else ZERO for each in sides)
    top += constant("AT", body.offsets[factor]) if factor in body.offsets else ZERO
    offsets = (each * stride(tensor, at) for at, each in enumerate((first + number, *others, top, left)))
    height, width = (scope.block(each) if each else ONE for each in sides)
    strides = stride(tensor, len(others) + 1), stride(tensor, len(others) + 2)
    return ops.hinted(f"{tensor.name}_first", sum(offsets, pointer(tensor))), strides, (height, width)


class _Chunk:
    def __init__(self, keys: ChunkScope, values: ChunkScope, body: Chunked, number: Value, state: Variable) -> None:
        self._scope, self._body, self._matrix, self._number, self._state = values, body, body.matrix, number, state
        self._factors = Factors(keys, body)
        self._entering = ops.named(f"{state.name}_in", self._factors.rounded(state.value))

    def add(self, probe: Variable) -> None:
        scope, matrix, builder = self._scope, self._matrix, self._scope.builder
        for number, node in enumerate(matrix.scalars):
            scope.define(node, self._row("scalar", number))
        indices = matrix.columns, matrix.time
        values = [ops.named("value", program.padded(scope, each.value, indices)) for each in matrix.writes]
        if matrix.correction is not None:
            inverse = self._factor("inverse")
            builder.pin(inverse)
            scale = ops.named("scale", program.padded(scope, matrix.correction[0], (matrix.time,)))
            known = builder.define("known", values[0] + scale * self._read(0, values, 1))
            values[0] = builder.define("corrected", self._factors.dot(known, ops.transposed(inverse), None))
        for node, readout in matrix.readouts.items():
            result = builder.define("readout", self._read(matrix.readers.index(readout), values, 0))
            builder.assign(probe, probe + ops.reduce("tl.sum", result, 1, keep=True))
            scope.define(node, result)
        program.add_stores(scope, matrix.stores)
        self._advance(values)

    def _read(self, reader: int, values: list[Value], first: int) -> Value:
        """From the state on entry, and from the writes that start at the `first`. The corrected one comes last."""
        total = self._factors.dot(self._entering, ops.transposed(self._factor("query", reader)), None)
        if not self._matrix.has_row_decays:
            total = total * self._row("from_start", reader)
        for write in reversed(range(first, len(values))):
            total = self._factors.dot(values[write], ops.transposed(self._factor("scores", reader, write)), total)
        return total

    def _advance(self, values: list[Value]) -> None:
        state, builder = self._state, self._scope.builder
        builder.assign(state, state * self._row("decay"))
        for write, value in enumerate(values):
            decayed = value if self._matrix.has_row_decays else value * self._row("to_end")
            builder.assign(state, self._factors.dot(decayed, self._factor("key", write), state.value))
        builder.assign(state, ops.apply("kl.wait_for_dot", state, constant("WAIT", gpu.reuses_registers)))

    def _factor(self, kind: str, *numbers: int) -> Value:
        factor = Factor(kind, numbers)
        return self._loaded(factor, False) if factor in self._body.prepared else self._factors[factor]

    def _row(self, kind: str, *numbers: int) -> Value:
        """The transpose of a factor with one column."""
        factor = Factor(kind, numbers)
        return self._loaded(factor, True) if factor in self._body.prepared else ops.transposed(self._factors[factor])

    def _loaded(self, factor: Factor, as_row: bool) -> Value:
        first, strides, shape = _place(self._scope, self._body, factor, self._number)
        pointers = self._scope.pointers(first, *((each[::-1] if as_row else each) for each in (strides, shape)))
        return ops.named(
            factor.kind, ops.load(pointers, TRUE, element_type(self._body.prepared[factor].tensor.element))
        )
