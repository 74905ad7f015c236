"""A matrix state, a chunk of steps at a time.

With `S` the state on entry, a readout of step `i` is `S` decayed to `i` and read by the query, plus each earlier
value of the chunk, weighted by its key's score. A correction is a readout that goes into its own step's value, so the
values of a chunk solve a triangular system. The state then takes in all of them with one more dot.
"""

from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import F32, ONE, Type, Value, Variable
from kdsl.lowering import dots, memory
from kdsl.lowering.parameters import constant, element_type
from kdsl.lowering.scan import program
from kdsl.lowering.scan.loop import add_steps
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.scan.bodies import Chunked
from kdsl.schedules.scan.matrix import Readout
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Load
from kdsl.semantics.formula import gpu


def lower_chunked(scope: Scope, body: Chunked) -> None:
    sweep, matrix, builder = body.sweep, body.matrix, scope.builder
    (start,), time = sweep.starts, sweep.time
    program.begin(scope, sweep, lambda tail: program.zero_rows(_by_rows(tail, body), sweep))
    inside = scope.mask((matrix.rows, matrix.columns))
    state = builder.variable(start.target.name, ops.where(inside, program.state_value(scope, sweep, start), 0.0))
    states = {start.target: state}
    program.add_outer_stores(scope, sweep, states, sweep.before)
    (lo, hi), block = program.time_range(scope, sweep), scope.block(time)
    rows = _by_rows(scope, body)
    probe = builder.variable("probe", ops.full((block, ONE), 0, F32))
    with builder.loop("chunk", lo, hi, block, carries=(state, probe), num_stages=program.stages(sweep)) as first:
        inner, steps = rows.inner(), ops.named("step" if sweep.is_reversed else time.name, first + rows.lanes(time))
        position = builder.let(time.name, hi - 1 - (steps - lo) if sweep.is_reversed else steps)
        inner.bind(time, position, builder.let(f"{time.name}_mask", steps < hi))
        _Chunk(inner, body, state).add(probe)
    comment = "A dot spreads NaN and infinity to steps that never see them, so such a sequence is redone step by step."
    with builder.only_if(ops.call(Type(), "kl.has_nonfinite", state, probe), comment):
        builder.call("tl.debug_barrier")
        again = scope.inner()
        # With lanes of its own, the start is loaded again and not kept in registers all along.
        again.bind(matrix.rows, builder.define(matrix.rows.name, scope(matrix.rows)), scope.masks[matrix.rows])
        builder.assign(state, program.state_value(again, sweep, start))
        add_steps(again, sweep, states, None)
    program.add_outer_stores(scope, sweep, states, sweep.after)


def _by_rows(scope: Scope, body: Chunked) -> Scope:
    """A scope whose tiles have a row for each step."""
    inner = scope.inner()
    inner.launch = replace(scope.launch, tiling=body.chunk)
    inner.values = {node: value for node, value in scope.values.items() if not value.shape or isinstance(node, Index)}
    program.bind_held(inner)
    return inner


class _Chunk:
    def __init__(self, scope: Scope, body: Chunked, state: Variable) -> None:
        self._scope, self._sweep, self._matrix, self._state = scope, body.sweep, body.matrix, state
        matrix = self._matrix
        self._dtype = element_type(matrix.element)
        self._precision = dots.precision(matrix.log_decay, matrix.log_decay)
        along = matrix.rows if matrix.has_row_decays else None
        logs = ops.apply("kl.log2_decays", self._tile(matrix.log_decay, along))
        self._logs = ops.named("logs", logs, spec_line(self._sweep.steps[0].span))
        self._signs = None
        if matrix.signed is not None:
            self._signs = ops.named("signs", ops.where(self._tile(matrix.signed, along) < 0, -1.0, 1.0))
        self._keys = [self._vector(each.key, 0, "key") for each in matrix.writes]
        self._entering = ops.named(f"{state.name}_in", self._rounded(state.value))

    def add(self, probe: Variable) -> None:
        scope, matrix, builder = self._scope, self._matrix, self._scope.builder
        values = [ops.named("value", self._tile(each.value, matrix.columns)) for each in matrix.writes]
        if matrix.correction is not None:
            values[0] = builder.define("corrected", self._corrected(values, *matrix.correction))
        for node, readout in matrix.readouts.items():
            result = builder.define("readout", self._read(readout, values, 0))
            builder.assign(probe, probe + ops.reduce("tl.sum", result, 1, keep=True))
            scope.define(node, result)
        program.add_stores(scope, matrix.stores)
        self._advance(values)

    def _corrected(self, values: list[Value], scale: Expr, readout: Readout) -> Value:
        factor = ops.named("scale", self._tile(scale, None))
        known = self._scope.builder.define("known", values[0] + factor * self._read(readout, values, 1))
        coupling = ops.named("coupling", factor * self._scores(self._vector(*readout, "query"), self._keys[0], 1))
        inverse = ops.call(coupling.type, "kl.invert_unit_lower", coupling, self._dtype, self._precision)
        return self._dot(ops.named("inverse", inverse), known, None)

    def _read(self, readout: Readout, values: list[Value], first: int) -> Value:
        """From the state on entry, and from the writes that start at the `first`."""
        query = self._vector(*readout, "query")
        decays = ops.named("from_start", ops.call(self._logs.type, "kl.decay_from_start", self._logs, readout.lag))
        if self._matrix.has_row_decays:
            total = self._dot(query * decays, self._entering, None)
        else:
            total = self._dot(query, self._entering, None) * decays
        for key, value in list(zip(self._keys, values, strict=True))[first:]:
            total = self._dot(ops.named("scores", self._scores(query, key, readout.lag)), value, total)
        return total

    def _advance(self, values: list[Value]) -> None:
        state, builder, logs = self._state, self._scope.builder, self._logs
        to_end = ops.named("to_end", ops.call(logs.type, "kl.decay_to_end", logs))
        whole = ops.apply("tl.exp2", ops.reduce("tl.sum", logs, 0, keep=True))
        builder.assign(state, state * ops.transposed(ops.named("chunk_decay", whole)))
        for key, value in zip(self._keys, values, strict=True):
            key, value = (key * to_end, value) if self._matrix.has_row_decays else (key, value * to_end)
            builder.assign(
                state, self._dot(ops.transposed(ops.named("written", self._rounded(key))), value, state.value)
            )
        waited = ops.apply("kl.wait_for_dot", state, constant("WAIT", gpu.reuses_registers))
        if self._signs is not None:
            waited = waited * ops.transposed(ops.named("chunk_sign", ops.reduce("kl.prod", self._signs, 0, keep=True)))
        builder.assign(state, waited)

    def _scores(self, query: Value, key: Value, lag: int) -> Value:
        steps = self._scope.block(self._sweep.time)
        args = query, key, self._logs, lag, self._dtype, self._precision
        return ops.call(Type(F32, (steps, steps)), "kl.decayed_scores", *args)

    def _vector(self, node: Expr, lag: int, name: str) -> Value:
        """A key or a query. The signs of the decays so far go into it, which leaves the decays positive."""
        scope, matrix = self._scope, self._matrix
        is_stored = isinstance(node, Load) and node.tensor.element == matrix.element and not node.tensor.optional
        if isinstance(node, Load) and is_stored and node.axes >= {self._sweep.time, matrix.rows}:
            name, tile = node.tensor.name, memory.load_as_stored(scope, node)
        else:
            tile = self._tile(node, matrix.rows)
        if self._signs is not None:
            running = ops.named("signs_so_far", ops.call(self._signs.type, "tl.cumprod", self._signs, 0))
            tile = tile * (running * self._signs if lag else running)
        return ops.named(scope.name(node, name), tile)

    def _tile(self, node: Expr, along: Index | None) -> Value:
        """In f32, with a row for each step, and with 0 in the lanes that are out of range."""
        indices = (self._sweep.time, *([along] if along else []))
        value = ops.where(self._scope.mask(indices), self._scope.tensor(build.as_float(node)), 0.0)
        return program.whole(self._scope, value, indices)

    def _rounded(self, tile: Value) -> Value:
        return tile if tile.type.dtype is self._dtype else tile.to(self._dtype)

    def _dot(self, a: Value, b: Value, total: Value | None) -> Value:
        return dots.dot(self._rounded(a), self._rounded(b), total, self._precision)
