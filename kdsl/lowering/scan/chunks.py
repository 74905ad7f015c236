"""A matrix state, a chunk of steps at a time.

With `S` the state on entry, a readout of step `i` is `S` decayed to `i` and read by the query, plus each earlier
value of the chunk, weighted by its key's score. A correction is a readout that goes into its own step's value, so the
values of a chunk solve a triangular system. The state then takes in all of them with one more dot.
"""

from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Return, Store
from kdsl.ir.values import F32, ONE, TRUE, ZERO, Type, Value, Variable
from kdsl.lowering import dots
from kdsl.lowering.parameters import INT, constant, element_type, pointer, stride
from kdsl.lowering.scan import program
from kdsl.lowering.scan.factors import Factors
from kdsl.lowering.scan.loop import add_steps
from kdsl.lowering.scope import Scope
from kdsl.schedules.scan.bodies import Chunked, Preparation
from kdsl.schedules.scan.factors import Factor
from kdsl.semantics.expr import Index, reducers_in
from kdsl.semantics.formula import gpu


def lower_chunked(scope: Scope, body: Chunked) -> None:
    sweep, matrix, builder = body.sweep, body.matrix, scope.builder
    (start,) = sweep.starts
    program.begin(scope, sweep, lambda tail: program.zero_rows(_by_rows(tail, body), sweep))
    inside = scope.mask((matrix.rows, matrix.columns))
    state = builder.variable(start.target.name, ops.where(inside, program.state_value(scope, sweep, start), 0.0))
    states = {start.target: state}
    program.add_outer_stores(scope, sweep, states, sweep.before)
    probe = builder.variable("probe", ops.full((scope.block(sweep.time), ONE), 0, F32))
    rows, count = _by_rows(scope, body), program.tile_count(scope, sweep)
    with builder.loop("chunk", 0, count, carries=(state, probe), num_stages=program.stages(sweep)) as number:
        _Chunk(_at_chunk(rows, body, number), body, number, state).add(probe)
    comment = "A dot spreads NaN and infinity to steps that never see them, so such a sequence is redone step by step."
    with builder.only_if(ops.call(Type(), "kl.has_nonfinite", state, probe), comment):
        builder.call("tl.debug_barrier")
        again = scope.inner()
        # With lanes of its own, the start is loaded again and not kept in registers all along.
        again.bind(matrix.rows, builder.define(matrix.rows.name, scope(matrix.rows)), scope.masks[matrix.rows])
        builder.assign(state, program.state_value(again, sweep, start))
        add_steps(again, sweep, states, None)
    program.add_outer_stores(scope, sweep, states, sweep.after)


def lower_preparation(scope: Scope, body: Preparation) -> None:
    chunked, builder, time = body.chunked, scope.builder, body.chunked.sweep.time
    program.begin(scope, chunked.sweep, None)
    number = scope(body.slot)
    if body.offsets is not None:
        offsets, (batch,) = body.offsets.tensor, body.offsets.axes
        assert offsets.splits is not None
        segments = pointer(offsets), stride(offsets, 0), scope(offsets.shape[0] - 1), scope(offsets.splits)
        found = ops.read(Type(), "kl.find_segment", *segments, number, 1, scope.block(time), False)
        segment, number = ops.results(found, [(batch.name, number.type), ("chunk", number.type)])
        scope.bind(batch, segment)
        with builder.only_if(number * scope.block(time) >= scope(time.hi) - scope(time.lo)):
            builder.add(Return())
    scope, rest = _at_chunk(scope, chunked, number), list(chunked.prepared)
    factors = Factors(scope, chunked)
    if chunked.matrix.has_row_decays:
        factors.scores = _by_blocks(scope, body, number)
        rest = [each for each in rest if chunked.matrix.rows not in each.sides(chunked.sweep, chunked.matrix)]
    _store(factors, rest, scope, chunked, number)


def _by_blocks(scope: Scope, body: Preparation, number: Value) -> dict[tuple[int, int], Value]:
    """Stores the factors along the rows a block of those at a time, and adds up the scores. Whole, they would spill."""
    chunked, builder = body.chunked, scope.builder
    matrix, rows, steps = chunked.matrix, chunked.matrix.rows, scope.block(chunked.sweep.time)
    builder.pin(*map(scope, reducers_in(*matrix.vectors, matrix.log_decay, matrix.signed or matrix.log_decay)))
    totals = {pair: builder.variable("scores", ops.full((steps, steps), 0, F32)) for pair in matrix.pairs}
    inner = scope.inner()
    inner.launch = replace(scope.launch, tiles={**scope.launch.tiles, rows: body.block})
    blocks = 0, scope.block(rows), inner.block(rows)
    with builder.loop("first", *blocks, carries=totals.values(), disable_licm=True) as first:  # its masks are large
        inner.bind_lanes(rows, scope(rows.lo) + first + inner.lanes(rows), scope(rows.hi))
        factors = Factors(inner, chunked)
        along = [each for each in chunked.prepared if rows in each.sides(chunked.sweep, matrix)]
        _store(factors, along, inner, chunked, number, first)
        for pair, total in totals.items():
            builder.assign(total, total + factors.scores[pair])
    return {pair: total.value for pair, total in totals.items()}


def _store(
    factors: Factors, kept: list[Factor], scope: Scope, body: Chunked, number: Value, first: Value = ZERO
) -> None:
    for factor in kept:
        pointers = _pointers(scope, body, factor, number, first)
        scope.builder.add(Store(pointers, ops.broadcast_to(factors[factor], pointers.shape), TRUE))


def _by_rows(scope: Scope, body: Chunked) -> Scope:
    """A scope whose tiles have a row for each step."""
    inner = scope.inner()
    inner.launch = replace(scope.launch, tiling=body.chunk)
    inner.values = {node: value for node, value in scope.values.items() if not value.shape or isinstance(node, Index)}
    program.bind_held(inner)
    return inner


def _at_chunk(scope: Scope, body: Chunked, number: Value) -> Scope:
    time, (lo, hi) = body.sweep.time, program.time_range(scope, body.sweep)
    inner, taken = scope.inner(), ops.named("steps", number * scope.block(time) + scope.lanes(time))
    position = scope.builder.let(time.name, hi - 1 - taken if body.sweep.is_reversed else lo + taken)
    inner.bind(time, position, scope.builder.let(f"{time.name}_mask", taken < hi - lo))
    return inner


def _pointers(scope: Scope, body: Chunked, factor: Factor, number: Value, first_row: Value = ZERO) -> Value:
    """Of a factor's tile in scratch."""
    place = body.prepared[factor]
    tensor, (first, *others) = place.tensor, map(scope, place.subscripts)
    lanes = [
        ops.lanes(scope.block(each) if each else ONE, INT, at, 2) + (first_row if each is body.matrix.rows else ZERO)
        for at, each in enumerate(factor.sides(body.sweep, body.matrix))
    ]
    offsets = (each * stride(tensor, at) for at, each in enumerate((first + number, *others, *lanes)))
    return ops.hinted(f"{tensor.name}_ptrs", sum(offsets, pointer(tensor)))


class _Chunk:
    def __init__(self, scope: Scope, body: Chunked, number: Value, state: Variable) -> None:
        self._scope, self._body, self._matrix, self._number, self._state = scope, body, body.matrix, number, state
        self._factors = Factors(scope, body)
        self._entering = ops.named(f"{state.name}_in", self._factors.rounded(state.value))

    def add(self, probe: Variable) -> None:
        scope, matrix, builder = self._scope, self._matrix, self._scope.builder
        for number, total in enumerate(matrix.sums):
            scope.define(total, self._factor("sum", number))
        values = [ops.named("value", self._factors.tile(each.value, matrix.columns)) for each in matrix.writes]
        if matrix.correction is not None:
            inverse = builder.define("inverse", self._factor("inverse"))
            scale = ops.named("scale", self._factors.tile(matrix.correction[0], None))
            known = builder.define("known", values[0] + scale * self._read(0, values, 1))
            values[0] = builder.define("corrected", self._dot(inverse, known, None))
        for number, node in enumerate(matrix.readouts, matrix.correction is not None):
            result = builder.define("readout", self._read(number, values, 0))
            builder.assign(probe, probe + ops.reduce("tl.sum", result, 1, keep=True))
            scope.define(node, result)
        program.add_stores(scope, matrix.stores)
        self._advance(values)

    def _read(self, reader: int, values: list[Value], first: int) -> Value:
        """From the state on entry, and from the writes that start at the `first`."""
        total = self._dot(self._factor("query", reader), self._entering, None)
        if not self._matrix.has_row_decays:
            total = total * self._factor("from_start", reader)
        for write, value in list(enumerate(values))[first:]:
            total = self._dot(self._factor("scores", reader, write), value, total)
        return total

    def _advance(self, values: list[Value]) -> None:
        state, builder = self._state, self._scope.builder
        builder.assign(state, state * self._factor("decay"))
        for write, value in enumerate(values):
            decayed = value if self._matrix.has_row_decays else value * self._factor("to_end")
            builder.assign(state, self._dot(ops.transposed(self._factor("key", write)), decayed, state.value))
        builder.assign(state, ops.apply("kl.wait_for_dot", state, constant("WAIT", gpu.reuses_registers)))

    def _factor(self, kind: str, *numbers: int) -> Value:
        factor = Factor(kind, numbers)
        if factor not in self._body.prepared:
            return self._factors[factor]
        dtype = element_type(self._body.prepared[factor].tensor.element)
        return ops.named(kind, ops.load(_pointers(self._scope, self._body, factor, self._number), TRUE, dtype))

    def _dot(self, a: Value, b: Value, total: Value | None) -> Value:
        return dots.dot(self._factors.rounded(a), self._factors.rounded(b), total, self._factors.precision)
